"""The connection handshake: TLS negotiation, and password authentication against `proxy.users`."""

import hashlib
import hmac
import secrets
import ssl
import struct
from dataclasses import dataclass

from shardsql.error_codes import ER_ACCESS_DENIED_ERROR, ER_NOT_SUPPORTED_AUTH_MODE, ER_SECURE_TRANSPORT_REQUIRED
from shardsql.errors import SchemaError
from shardsql.metadata.schema import ProxySettings
from shardsql.proxy.protocol import responses
from shardsql.proxy.protocol.charsets import UTF8
from shardsql.proxy.protocol.packets import PacketChannel, PacketReader, ProtocolError

FOUND_ROWS, MULTI_STATEMENTS = 1 << 1, 1 << 16
_WITH_DATABASE, _PROTOCOL_41, _TLS, _SECURE, _PLUGINS, _LENENC_AUTH = 1 << 3, 1 << 9, 1 << 11, 1 << 15, 1 << 19, 1 << 21
# Long passwords and column flags, interactive clients, transactions, and several results for either protocol.
_BASE_FLAGS = 1 | 1 << 2 | 1 << 10 | 1 << 13 | 1 << 17 | 1 << 18
_SERVER_FLAGS = (
    _BASE_FLAGS | FOUND_ROWS | MULTI_STATEMENTS | _WITH_DATABASE | _PROTOCOL_41 | _SECURE | _PLUGINS | _LENENC_AUTH
)
_SHA2, _NATIVE = b"caching_sha2_password", b"mysql_native_password"
_FAST_PATH_SUCCEEDED = b"\x01\x03"
_MAX_HANDSHAKE_BYTES = 2**14


@dataclass(frozen=True)
class Login:
    """The authenticated user, with the database and collation that the client requested."""

    user: str
    database: str
    collation: int


def create_tls_context(settings: ProxySettings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise SchemaError(f"cannot load proxy.tls_cert ({settings.tls_cert}) and its key: {error}") from None
    return context


def compute_scramble(password: bytes, nonce: bytes, plugin: bytes) -> bytes:
    """Return the authentication response that a client sends for `password` and `nonce` under `plugin`."""
    digest = hashlib.sha256 if plugin == _SHA2 else hashlib.sha1
    stage1 = digest(password).digest()
    stage2 = digest(stage1).digest()
    mask = digest(stage2 + nonce if plugin == _SHA2 else nonce + stage2).digest()
    return bytes(a ^ b for a, b in zip(stage1, mask, strict=True))


class Handshake:
    """The authentication exchange of one connection.

    Every failure raises ProtocolError, which closes the connection.
    """

    def __init__(self, channel: PacketChannel, settings: ProxySettings, host: str, mariadb: bool) -> None:
        self._channel, self._settings, self._host = channel, settings, host
        self._plugin = _NATIVE if mariadb else _SHA2
        self._nonce = secrets.token_urlsafe(15).encode()
        self.flags = 0

    def authenticate(self, connection_id: int, version: str, tls: ssl.SSLContext | None) -> Login:
        """Send the server greeting, start TLS if the client requests it, and verify the client's credentials."""
        channel, nonce, offered = self._channel, self._nonce, _SERVER_FLAGS | (_TLS if tls else 0)
        header = struct.pack(
            "<I8sxHBHHB10x",
            connection_id,
            nonce,
            offered & 0xFFFF,
            UTF8.collation,
            responses.AUTOCOMMIT,
            offered >> 16,
            21,
        )
        reader = self._exchange_packet(
            b"\x0a" + version.encode() + b"\0" + header + nonce[8:] + b"\0" + self._plugin + b"\0"
        )
        flags = reader.read_integer(4)
        if not (flags & _PROTOCOL_41 and flags & _SECURE):
            raise ProtocolError(ER_NOT_SUPPORTED_AUTH_MODE, "The client must speak the protocol of MySQL 4.1 or later")
        if tls and flags & _TLS:
            channel.start_tls(tls)
            reader = PacketReader(channel.read_packet(_MAX_HANDSHAKE_BYTES))
            flags = reader.read_integer(4)
        elif self._settings.require_tls:
            raise ProtocolError(
                ER_SECURE_TRANSPORT_REQUIRED, "Connections using insecure transport are prohibited (proxy.require_tls)"
            )
        self.flags = flags = flags & offered
        collation, user = reader.read_bytes(28)[4], reader.read_null_terminated()
        scramble = reader.read_length_encoded() if flags & _LENENC_AUTH else reader.read_bytes(reader.read_integer(1))
        database = reader.read_null_terminated() if flags & _WITH_DATABASE and not reader.at_end else b""
        return Login(self._verify_password(user, scramble, reader), UTF8.decode(database), collation)

    def change_user(self, reader: PacketReader) -> Login:
        """Verify the credentials in a COM_CHANGE_USER packet."""
        user, scramble, database = (
            reader.read_null_terminated(),
            reader.read_bytes(reader.read_integer(1)),
            reader.read_null_terminated(),
        )
        collation = UTF8.collation if reader.at_end else reader.read_integer(2)
        return Login(self._verify_password(user, scramble, reader), UTF8.decode(database), collation)

    def _verify_password(self, name: bytes, scramble: bytes, reader: PacketReader) -> str:
        plugin = reader.read_remaining().partition(b"\0")[0] if self.flags & _PLUGINS else _NATIVE
        # A client that prefers a different plugin may wait for an authentication switch request.
        if self.flags & _PLUGINS and (plugin not in (_SHA2, _NATIVE) or (not scramble and plugin != self._plugin)):
            plugin = plugin if plugin in (_SHA2, _NATIVE) else self._plugin
            scramble = self._exchange_packet(b"\xfe" + plugin + b"\0" + self._nonce + b"\0").read_remaining()
        user = UTF8.decode(name)
        # An unknown user costs the same work as a known one, and gets the same answer.
        password = self._settings.users.get(user, secrets.token_hex())
        if not hmac.compare_digest(scramble, compute_scramble(UTF8.encode(password), self._nonce, plugin)):
            has_password = "YES" if scramble else "NO"
            raise ProtocolError(
                ER_ACCESS_DENIED_ERROR,
                f"Access denied for user {user[:64]!r}@'{self._host}' (using password: {has_password})",
            )
        if plugin == _SHA2:
            self._channel.write(_FAST_PATH_SUCCEEDED)
        return user

    def _exchange_packet(self, payload: bytes) -> PacketReader:
        self._channel.write(payload)
        self._channel.flush()
        return PacketReader(self._channel.read_packet(_MAX_HANDSHAKE_BYTES, no_read_ahead=True))
