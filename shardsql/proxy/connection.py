"""One client connection, from the handshake to the last command."""

import logging
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from shardsql.error_codes import (
    ER_MAX_PREPARED_STMT_COUNT_REACHED,
    ER_NEED_REPREPARE,
    ER_NET_PACKET_TOO_LARGE,
    ER_PS_MANY_PARAM,
    ER_QUERY_INTERRUPTED,
    ER_SERVER_SHUTDOWN,
    ER_SP_NOT_VAR_ARG,
    ER_UNKNOWN_COM_ERROR,
    ER_UNKNOWN_STMT_HANDLER,
    ER_WRONG_ARGUMENTS,
)
from shardsql.errors import Error, OperationalError, build_unsupported_error, get_error_code
from shardsql.metadata.catalog import quote_ident
from shardsql.proxy.client import Client
from shardsql.proxy.commands.dispatch import describe_statement, execute_statement, split_statements
from shardsql.proxy.connection_slots import ConnectionSlot
from shardsql.proxy.protocol import responses
from shardsql.proxy.protocol.charsets import UTF8
from shardsql.proxy.protocol.handshake import FOUND_ROWS, MULTI_STATEMENTS, Handshake, Login
from shardsql.proxy.protocol.packets import PacketChannel, PacketReader, ProtocolError
from shardsql.proxy.protocol.prepared_statements import PreparedStatement, encode_binary_rows
from shardsql.proxy.worker_context import CACHE_ENTRY_BYTES, WorkerContext
from shardsql.transport.packets import frame_payload
from shardsql.transport.result import Field, Result
from shardsql.transport.row_decoder import PackedRows
from shardsql.transport.values import BINARY_CHARSET, FIELD_TYPE

log = logging.getLogger("shardsql.proxy")

_QUIT, _QUERY = 1, 3
_MAX_STATEMENTS = 4096
_LAST_STATEMENT_ID = 2**32 - 1
"""The id by which MariaDB clients may refer to the most recently prepared statement."""
_PARAMETER_FIELD = Field("?", FIELD_TYPE.VAR_STRING, 0, 0, 128, BINARY_CHARSET)
_POLL_DISCONNECT = getattr(select, "POLLRDHUP", select.POLLHUP)


class ClientConnection:
    """Reads and handles the commands of one client, on its own thread."""

    def __init__(self, sock: socket.socket, host: str, slot: ConnectionSlot, worker: WorkerContext) -> None:
        sock.setblocking(True)
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _enable_keepalive(sock)
        self._channel, self._host, self._slot, self._worker = PacketChannel(sock), host, slot, worker
        self._handshake = Handshake(
            self._channel, worker.settings, host, worker.cluster.server_properties.flavor.is_mariadb
        )
        self._client: Client
        self._login: Login
        self._logged_in = self._closed = self._multi_statements = False
        self._close_lock = threading.Lock()
        self._statements: dict[int, PreparedStatement] = {}
        self._last_statement_id = self._long_data_size = 0

    def serve_client(self) -> None:
        """Authenticate the client, then handle its commands until the connection ends."""
        channel, worker = self._channel, self._worker
        try:
            self._start_session(self._handshake.authenticate(self._slot.id, worker.server_info.version, worker.tls))
            while self._handle_next_command():
                pass
        except ProtocolError as error:
            log.info("closing the connection from %s: %s", self._host, error.text)
            with suppress(OSError):
                channel.write(responses.build_error(error.code, error.text))
                channel.flush()
        except OSError as error:
            log.debug("lost the connection from %s: %s", self._host, error)
        except Exception:
            log.exception("closing the connection from %s after an internal error in shardsql", self._host)
        finally:
            self.close()

    def close(self) -> None:
        try:
            self._end_session()
        finally:
            with self._close_lock:
                self._closed, self._slot.worker = True, 0
                self._channel.close()

    def enforce_timeouts(self, now: float) -> bool:
        """Shut down the connection if it has timed out or been killed, and return whether it is still open.

        The worker's main thread calls this.
        """
        slot, settings = self._slot, self._worker.settings
        if slot.is_busy:
            overdue = False
        elif self._logged_in:
            overdue = now - slot.since > settings.idle_timeout or self._is_drained()
        else:
            overdue = now - slot.since > settings.login_timeout or self._worker.draining
        if overdue or slot.killed_id == slot.id:
            self.shutdown(reading_only=overdue and self._logged_in)
        return not self._closed

    def shutdown(self, reading_only: bool = False) -> None:
        """Shut down the socket. With `reading_only`, a command that has just arrived is still answered."""
        with self._close_lock:
            if not self._closed:
                self._channel.shutdown(socket.SHUT_RD if reading_only else socket.SHUT_RDWR)
                if not reading_only:
                    self._slot.killed_id = self._slot.id

    def _is_drained(self) -> bool:
        return self._worker.draining and not self._client.get_status_flags() & responses.IN_TRANSACTION

    def _is_killed(self) -> bool:
        slot = self._slot
        return slot.killed_command == slot.command or slot.killed_id == slot.id

    def _is_cancelled(self) -> bool:
        """Return whether the command was killed or the client has disconnected.

        A drain's shutdown of the socket looks like a disconnect, and is ignored.
        """
        if self._closed or self._is_killed():
            return True
        poll = select.poll()
        poll.register(self._channel.fileno(), _POLL_DISCONNECT)
        return not self._worker.draining and bool(poll.poll(0))

    def _start_session(self, login: Login) -> None:
        flags, worker = self._handshake.flags, self._worker
        self._end_session()
        self._login, self._statements, self._long_data_size = login, {}, 0
        try:
            client = Client(worker, self._slot, login.user, self._host, self._channel.cipher)
            client.open_session(login.database, login.collation, bool(flags & FOUND_ROWS), self._is_cancelled)
        except Error as error:
            raise ProtocolError(*error.args) from None
        self._client, self._multi_statements = client, bool(flags & MULTI_STATEMENTS)
        self._slot.user, self._slot.since = list(worker.settings.users).index(login.user), time.monotonic()
        self._logged_in = True
        self._write_ok()
        self._channel.flush()

    def _end_session(self) -> None:
        if self._logged_in:
            self._logged_in = False
            with suppress(Error):
                self._client.session.close()

    def _handle_next_command(self) -> bool:
        channel, slot = self._channel, self._slot
        packet = channel.read_command(self._worker.settings.max_packet)
        if not packet:
            raise ProtocolError
        if packet[0] == _QUIT or slot.killed_id == slot.id:
            return False
        if self._worker.draining and self._is_drained():
            raise ProtocolError(ER_SERVER_SHUTDOWN, "Server shutdown in progress")
        slot.command += 1
        slot.since, slot.info = time.monotonic(), packet[1:101] if packet[0] == _QUERY else b""
        try:
            _COMMAND_HANDLERS.get(packet[0], ClientConnection._handle_unknown_command)(self, packet)
        except Error as error:
            self._client.cancel_stream()
            channel.write(responses.encode_exception(error, self._client.database, self._client.result_charset))
        channel.flush()
        slot.since = time.monotonic()
        slot.command += 1
        return True

    def _handle_query(self, packet: bytes) -> None:
        client = self._client
        text = client.charset.decode(packet[1:])
        if self._multi_statements and ";" in text:
            for sql, has_more in split_statements(client, text):
                self._send_results(execute_statement(client, sql), has_more)
                if has_more:
                    self._channel.flush()
                    self._raise_if_killed()
            return
        result = execute_statement(client, text)
        if type(rows := result.rows) is PackedRows and client.result_charset is UTF8:
            self._relay_rows(result, rows)
        else:
            self._send_results(result)

    def _relay_rows(self, result: Result, rows: PackedRows) -> None:
        """Forward the undecoded `rows` of a short result, between the proxy's own header and EOF packet."""
        assert result.metadata is not None
        status, cache = self._client.get_status_flags(), self._worker.framing_cache
        key = rows.definitions, status, result.rowcount, result.warnings
        cached = cache.get(key)
        if cached is None or cached[0] is not result.metadata:
            fields = result.metadata.fields
            eof = frame_payload(responses.build_eof(status, result.warnings), (len(fields) + len(rows) + 3) % 256)
            cached = result.metadata, responses.build_result_header(fields, self._client.database, UTF8, 1, status), eof
            cache.put(key, cached, CACHE_ENTRY_BYTES + len(rows.definitions))
        self._channel.send(cached[1] + rows.framed + cached[2])

    def _send_results(self, first: Result, has_more: bool = False, statement: PreparedStatement | None = None) -> None:
        result: Result | None = first
        while result:
            status = self._client.get_status_flags() | (responses.MORE_RESULTS if has_more or result.next_result else 0)
            if result.metadata:
                self._send_rows(result, result.metadata.fields, status, statement)
            else:
                ok_packet = responses.build_ok(status, result.rowcount, result.lastrowid or 0, result.warnings)
                self._channel.write(ok_packet + result.info)
            result = result.next_result

    def _send_rows(
        self, result: Result, fields: tuple[Field, ...], status: int, statement: PreparedStatement | None
    ) -> None:
        channel, client = self._channel, self._client
        charset = client.result_charset
        if statement and statement.labels:
            fields = tuple(field._replace(name=statement.labels.get(i, field.name)) for i, field in enumerate(fields))
        channel.write_framed(
            responses.build_result_header(fields, client.database, charset, channel.sequence_id, status),
            len(fields) + 2,
        )
        # Only a routed statement streams directly from the server connection, with no step that decodes the rows.
        result.packed = result.stream is not None and client.session.strategy == "route" and charset is UTF8
        blocks: Iterable[Sequence[Any]] = result.iter_blocks() if result.stream else [result.rows]
        if type(result.rows) is PackedRows and charset is UTF8:
            blocks = [result.rows.get_payloads()]
        for block_index, rows in enumerate(blocks):
            if block_index:
                channel.flush()
                self._raise_if_killed()
            packets = (
                responses.encode_text_rows(rows, fields, charset) if rows and not isinstance(rows[0], bytes) else rows
            )
            channel.write(*(encode_binary_rows(packets, fields) if statement else packets))
        if client.session.statement.timed_out:  # An interrupted SLEEP() returns without an error.
            self._raise_if_killed()
        channel.write(responses.build_eof(status, result.warnings))

    def _raise_if_killed(self) -> None:
        if self._is_killed():
            raise OperationalError(ER_QUERY_INTERRUPTED, "Query execution was interrupted")

    def _handle_prepare(self, packet: bytes) -> None:
        client, channel = self._client, self._channel
        if len(self._statements) >= _MAX_STATEMENTS:
            raise OperationalError(
                ER_MAX_PREPARED_STMT_COUNT_REACHED, f"Can't have more than {_MAX_STATEMENTS} prepared statements"
            )
        sql = client.unwrap_comments(client.charset.decode(packet[1:]))
        statement = PreparedStatement.from_sql(
            sql, client.session.variables.lexer, self._worker.cluster.server_properties.flavor.is_mariadb
        )
        if statement.parameter_count > 0xFFFF:
            raise OperationalError(ER_PS_MANY_PARAM, "Prepared statement contains too many placeholders")
        fields = describe_statement(client, sql, "0".join(statement.fragments))
        statement.labels = {index: field.name for index, field in enumerate(fields) if "?" in field.name}
        self._last_statement_id = statement_id = self._last_statement_id % (_LAST_STATEMENT_ID - 1) + 1
        self._statements[statement_id] = statement
        channel.write(struct.pack("<xIHHxH", statement_id, len(fields), statement.parameter_count, 0))
        for group in filter(None, ((_PARAMETER_FIELD,) * statement.parameter_count, fields)):
            channel.write(
                *(responses.build_column_definition(field, client.database, client.result_charset) for field in group)
            )
            channel.write(responses.build_eof(client.get_status_flags()))

    def _get_statement(self, reader: PacketReader) -> PreparedStatement:
        statement_id = reader.read_integer(4)
        statement = self._statements.get(
            self._last_statement_id if statement_id == _LAST_STATEMENT_ID else statement_id
        )
        if statement is None:
            raise OperationalError(ER_UNKNOWN_STMT_HANDLER, f"Unknown prepared statement handler ({statement_id})")
        return statement

    def _handle_execute(self, packet: bytes) -> None:
        reader, client = PacketReader(packet, 1), self._client
        statement, variables = self._get_statement(reader), client.session.variables
        reader.read_bytes(5)  # Skip the cursor flags: a server may send all the rows instead of opening a cursor.
        self._long_data_size -= statement.long_data_size
        sql = statement.bind_parameters(reader, variables.escaper, client.charset)
        if statement.lexer is not variables.lexer:
            raise OperationalError(
                ER_NEED_REPREPARE, "sql_mode has changed how quotes are read; prepare the statement again"
            )
        try:
            result = execute_statement(client, sql)
        except Error as error:
            if get_error_code(error) == ER_SP_NOT_VAR_ARG and statement.parameter_count:
                raise build_unsupported_error(
                    "a placeholder for an OUT parameter", "pass a user variable, and select it"
                ) from None
            raise
        self._send_results(result, statement=statement)

    def _handle_long_data(self, packet: bytes) -> None:
        """Handle COM_STMT_SEND_LONG_DATA. It has no response, so an error can only close the connection."""
        reader = PacketReader(packet, 1)
        statement, index = self._statements.get(reader.read_integer(4)), reader.read_integer(2)
        if statement is None or index >= statement.parameter_count:
            raise ProtocolError(ER_WRONG_ARGUMENTS, "Incorrect arguments to COM_STMT_SEND_LONG_DATA")
        data = reader.read_remaining()
        self._long_data_size += len(data)
        if self._long_data_size > self._worker.settings.max_packet:
            raise ProtocolError(
                ER_NET_PACKET_TOO_LARGE, "Parameters sent in pieces are bigger than 'max_allowed_packet' bytes"
            )
        statement.long_data.setdefault(index, bytearray()).extend(data)

    def _handle_statement_reset(self, packet: bytes) -> None:
        statement = self._get_statement(PacketReader(packet, 1))
        self._long_data_size -= statement.long_data_size
        statement.long_data = {}
        self._write_ok()

    def _handle_statement_close(self, packet: bytes) -> None:
        if statement := self._statements.pop(PacketReader(packet, 1).read_integer(4), None):
            self._long_data_size -= statement.long_data_size

    def _handle_field_list(self, packet: bytes) -> None:
        client = self._client
        sql = f"SELECT * FROM {quote_ident(client.charset.decode(PacketReader(packet, 1).read_null_terminated()))}"
        for field in describe_statement(client, sql, sql):
            self._channel.write(
                responses.build_column_definition(field, client.database, client.result_charset) + responses.NULL
            )
        self._channel.write(responses.build_eof(client.get_status_flags()))

    def _handle_init_db(self, packet: bytes) -> None:
        self._client.use_database(self._client.charset.decode(packet[1:]))
        self._write_ok()

    def _handle_ping(self, _: bytes) -> None:
        self._client.session.ping()
        self._write_ok()

    def _handle_kill(self, packet: bytes) -> None:
        self._client.kill_connection(PacketReader(packet, 1).read_integer(4), only_query=False)
        self._write_ok()

    def _handle_statistics(self, _: bytes) -> None:
        status = self._client.get_server_status()
        self._channel.write(f"Uptime: {status['Uptime']}  Threads: {status['Threads_connected']}".encode())

    def _handle_set_option(self, packet: bytes) -> None:
        self._multi_statements = PacketReader(packet, 1).read_integer(2) == 0
        self._channel.write(responses.build_eof(self._client.get_status_flags()))

    def _handle_change_user(self, packet: bytes) -> None:
        self._start_session(self._handshake.change_user(PacketReader(packet, 1)))

    def _handle_reset_connection(self, _: bytes) -> None:
        self._start_session(self._login)

    def _handle_unknown_command(self, _: bytes) -> None:
        raise OperationalError(ER_UNKNOWN_COM_ERROR, "Unknown command")

    def _write_ok(self) -> None:
        self._channel.write(responses.build_ok(self._client.get_status_flags()))


_COMMAND_HANDLERS: dict[int, Callable[[ClientConnection, bytes], None]] = {
    2: ClientConnection._handle_init_db,
    _QUERY: ClientConnection._handle_query,
    4: ClientConnection._handle_field_list,
    9: ClientConnection._handle_statistics,
    12: ClientConnection._handle_kill,
    14: ClientConnection._handle_ping,
    17: ClientConnection._handle_change_user,
    22: ClientConnection._handle_prepare,
    23: ClientConnection._handle_execute,
    24: ClientConnection._handle_long_data,
    25: ClientConnection._handle_statement_close,
    26: ClientConnection._handle_statement_reset,
    27: ClientConnection._handle_set_option,
    31: ClientConnection._handle_reset_connection,
}


def _enable_keepalive(sock: socket.socket) -> None:
    """Enable TCP keepalive, so that an unreachable client is detected in about a minute and its locks are released."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
