"""The connection backend that sends queries over a socket authenticated by PyMySQL.

No other module uses PyMySQL's connection internals. PyMySQL's own reader is slower, and can't send without waiting,
wait on an event loop, or invoke a callback while it waits.
"""

import functools
import ssl
import struct
from contextlib import suppress
from typing import Any

import pymysql
from pymysql.constants import CLIENT, COMMAND
from pymysql.err import raise_mysql_exception
from pymysql.protocol import MysqlPacket

from shardsql.bounded_cache import BoundedCache
from shardsql.error_codes import CR_CONN_HOST_ERROR
from shardsql.errors import OperationalError
from shardsql.metadata.schema import Address
from shardsql.transport.packets import PacketStream, WaitCallbackRef
from shardsql.transport.result import Result, ResultMetadata, Row
from shardsql.transport.row_decoder import (
    ERROR,
    MORE_RESULTS,
    NULL,
    OK,
    parse_metadata,
    parse_packed_result,
    read_row_packets,
)
from shardsql.transport.session_variables import build_pin_statement
from shardsql.transport.values import Decoder

_COM_QUERY, _COM_QUIT = bytes([COMMAND.COM_QUERY]), bytes([COMMAND.COM_QUIT])
_COM_STMT_PREPARE, _COM_STMT_CLOSE = bytes([COMMAND.COM_STMT_PREPARE]), bytes([COMMAND.COM_STMT_CLOSE])
_PING = _COM_STMT_CLOSE + bytes(4)
"""Closes a prepared statement that does not exist. Unlike COM_PING, it has no reply."""
_METADATA_CACHE_SIZE = 256


@functools.lru_cache(maxsize=64)
def create_tls_context(mode: str, ca_file: str | None, cert_file: str | None, key_file: str | None) -> ssl.SSLContext:
    """Return a cached client SSLContext for the ssl_mode `mode` and the given certificate files."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "verify_identity"
    try:
        if not mode.startswith("verify"):
            context.verify_mode = ssl.CERT_NONE
        elif ca_file:
            context.load_verify_locations(ca_file)
        else:
            context.load_default_certs()
        if cert_file:
            context.load_cert_chain(cert_file, key_file)
    except OSError as error:
        files = ", ".join(filter(None, (ca_file, cert_file, key_file)))
        raise OperationalError(CR_CONN_HOST_ERROR, f"cannot load the TLS files {files}: {error}") from None
    return context


class PyMySQLBackend:
    """A backend that connects with PyMySQL and then reads and writes the protocol's packets itself."""

    def __init__(
        self,
        address: Address,
        timeout: float,
        database: str | None = None,
        found_rows: bool = False,
        multi_statements: bool = False,
    ) -> None:
        tls = address.ssl_mode != "disabled"
        connection: Any = pymysql.Connection(
            host=address.host,
            port=address.port,
            unix_socket=address.unix_socket,
            user=address.user,
            password=address.password.encode(),
            database=database,
            charset="utf8mb4",
            autocommit=None,
            client_flag=CLIENT.MULTI_STATEMENTS * multi_statements | CLIENT.FOUND_ROWS * found_rows,
            connect_timeout=timeout,
            read_timeout=timeout,
            write_timeout=timeout,
            ssl=create_tls_context(address.ssl_mode, address.ssl_ca, address.ssl_cert, address.ssl_key)
            if tls
            else None,
            ssl_disabled=not tls,
            program_name="shardsql",
            defer_connect=True,
        )
        connection._ssl_required = tls and address.ssl_mode != "preferred"
        if not connection._ssl_required:
            connection.client_flag &= ~CLIENT.SSL  # The handshake adds it if the server offers TLS.
        connection.connect()
        connection.query(build_pin_statement(connection.server_version))
        self._packets = PacketStream(connection._sock)
        connection._rfile.close()
        connection._sock = connection._rfile = None
        self._decoders: tuple[Decoder, ...] = ()
        self._metadata_cache: BoundedCache[tuple[int, bytes], tuple[bytes, ResultMetadata, tuple[Decoder, ...]]] = (
            BoundedCache(_METADATA_CACHE_SIZE)
        )
        self.has_more_results = False
        self.thread_id: int = connection.thread_id()
        self.version: str = connection.server_version

    def set_wait_callback(self, callback_ref: WaitCallbackRef) -> None:
        self._packets.callback_ref = callback_ref

    @property
    def connected(self) -> bool:
        return self._packets.connected

    def is_readable(self) -> bool:
        return self._packets.is_readable()

    def send(self, sql: bytes) -> None:
        self._packets.send(_COM_QUERY + sql)

    def send_ping(self, is_busy: bool) -> bool:
        """Restart the server's idle timer, and return whether a ping was sent.

        Even with `is_busy` the server is idle, if it has sent all its results and they are unread.
        """
        return self._packets.try_send(_PING)

    def discard_ping_reply(self) -> None:
        """Do nothing: `send_ping` has no reply."""

    def read_result_header(self) -> Result:
        """Read an OK packet, or the metadata of a result set whose rows are still to be read."""
        read = self._packets.read
        data = read()
        if data[0] == OK and data[1] < NULL and data[2] < NULL:
            self.has_more_results = data[3] & MORE_RESULTS != 0
            return Result(data[1], data[2], data[5] | data[6] << 8, info=data[7:])
        if data[0] == ERROR:
            raise_mysql_exception(data)
        if OK < data[0] < NULL:
            return Result(0, None, 0, self._read_metadata(data[0]))
        packet: Any = MysqlPacket(data, "utf8")
        if column_count := packet.read_length_encoded_integer():
            return Result(0, None, 0, self._read_metadata(column_count))
        affected_rows, insert_id = packet.read_length_encoded_integer(), packet.read_length_encoded_integer()
        status, warnings = packet.read_struct("<HH")
        self.has_more_results = status & MORE_RESULTS != 0
        return Result(affected_rows, insert_id, warnings, info=packet.read_all())

    def _read_metadata(self, column_count: int) -> ResultMetadata:
        """Read the definitions of `column_count` columns.

        The first packet is the cache key. Comparing the other packets with the cached bytes is faster than reading
        them.
        """
        packets = self._packets
        first_packet = packets.read()
        cached = self._metadata_cache.get((column_count, first_packet))
        if cached is None or not packets.skip_bytes(cached[0]):
            other_packets, raw = packets.read_with_raw_bytes(column_count)
            entry = raw, *parse_metadata((first_packet, *other_packets[:-1]))
            cached = self._metadata_cache.put((column_count, first_packet), entry)
        _, metadata, self._decoders = cached
        return metadata

    def read_rows(self, result: Result, max_rows: int) -> tuple[list[Row], bool]:
        """Return up to `max_rows` rows, and whether the result set has ended."""
        rows, eof_packet = read_row_packets(self._packets.read, None if result.packed else self._decoders, max_rows)
        if eof_packet:
            result.warnings, self.has_more_results = (
                eof_packet[1] | eof_packet[2] << 8,
                eof_packet[3] & MORE_RESULTS != 0,
            )
        return rows, bool(eof_packet)

    def read_packed_result(self) -> Result | None:
        """Return a short result with undecoded rows if the receive buffer holds exactly that, or else None."""
        buffered = self._packets.peek()
        if result := parse_packed_result(buffered):
            self._packets.skip_bytes(buffered)
        return result

    def describe_statement(self, sql: bytes) -> ResultMetadata | None:
        """Prepare `sql` on the server and return its result metadata, or None if it returns no rows."""
        read = self._packets.read
        self._packets.send(_COM_STMT_PREPARE + sql)
        data = read()
        if data[0] == ERROR:
            raise_mysql_exception(data)
        column_count, parameter_count = struct.unpack_from("<HH", data, 5)
        for _ in range(parameter_count and parameter_count + 1):
            read()
        definitions = [read() for _ in range(column_count and column_count + 1)]
        self._packets.send(_COM_STMT_CLOSE + data[1:5])
        return parse_metadata(tuple(definitions[:-1]))[0] if column_count else None

    def close(self, send_quit: bool) -> None:
        if send_quit and self.connected:
            with suppress(pymysql.Error):
                self._packets.send(_COM_QUIT)
        self._packets.close()
