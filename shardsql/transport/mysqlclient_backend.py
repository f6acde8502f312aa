"""The connection backend for mysqlclient, which decodes rows in C. It has the same interface as PyMySQLBackend.

A call into C can't be monitored or interrupted. It is therefore made directly only when its reply has already arrived
in full; any other call runs on a worker thread while the caller waits through `waiting`.
"""

import datetime
import functools
import math
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any
lazy from concurrent.futures import ThreadPoolExecutor

import MySQLdb
from MySQLdb import _mysql
from pymysql import converters, err
from pymysql.constants import CLIENT, FIELD_TYPE, FLAG

from shardsql.error_codes import CR_CONN_HOST_ERROR, CR_CONNECTION_ERROR, CR_SERVER_LOST
from shardsql.metadata.schema import Address
from shardsql.transport import waiting
from shardsql.transport.packets import WaitCallbackRef, wait_with_callback
from shardsql.transport.result import UNKNOWN_COUNT, Field, Result, ResultMetadata, Row
from shardsql.transport.row_decoder import EOF, ERROR, OK
from shardsql.transport.session_variables import build_pin_statement
from shardsql.transport.values import BINARY_CHARSET, build_date_decoder

_SMALL_MESSAGE_BYTES = 8192
_PING = b"SHOW ERRORS LIMIT 0"
"""A diagnostic statement, which keeps the warnings of the statement before it."""
_TLS_RECORD_PREFIX = b"\x17\x03\x03"
_UTF8MB4, _TLS_FAILED = 45, 2026
_STRING_TYPES = (
    FIELD_TYPE.STRING, FIELD_TYPE.VAR_STRING, FIELD_TYPE.VARCHAR,
    FIELD_TYPE.TINY_BLOB, FIELD_TYPE.BLOB, FIELD_TYPE.MEDIUM_BLOB, FIELD_TYPE.LONG_BLOB,
)  # fmt: skip
_CONVERTERS = {
    **{code: convert for code, convert in converters.decoders.items() if convert in (int, float)},
    **dict.fromkeys(
        _STRING_TYPES, ((FLAG.BINARY, bytes), (None, str))
    ),  # Here the flag means the binary character set.
    FIELD_TYPE.JSON: str,
    **dict.fromkeys((FIELD_TYPE.DECIMAL, FIELD_TYPE.NEWDECIMAL), Decimal),
    **dict.fromkeys((FIELD_TYPE.DATETIME, FIELD_TYPE.TIMESTAMP), build_date_decoder(datetime.datetime.fromisoformat)),
    FIELD_TYPE.DATE: build_date_decoder(datetime.date.fromisoformat),
    FIELD_TYPE.TIME: converters.convert_timedelta,
}


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(4096, thread_name_prefix="shardsql-mysqlclient")


os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


@functools.lru_cache(maxsize=8192)
def _build_metadata(columns: tuple[tuple[Any, ...], ...], flags: tuple[int, ...]) -> ResultMetadata:
    """Build the result metadata from mysqlclient's description of `columns` and their `flags`.

    mysqlclient does not report a column's character set, so it is inferred from the BINARY flag. It is meaningful only
    for text columns.
    """
    fields = tuple(
        Field(name, code, length % 2**32, scale, flag, BINARY_CHARSET if flag & FLAG.BINARY else _UTF8MB4)
        for (name, code, _, length, _, scale, _), flag in zip(columns, flags, strict=True)
    )
    description = tuple((f.name, f.type_code, None, f.length, f.length, f.scale, f.flags % 2 == 0) for f in fields)
    return ResultMetadata(fields, description)


def _is_complete_result(received: bytes) -> bool:
    """Return whether `received` extends to the end of a result.

    Its length alone can't show that, since the network may split a reply anywhere.
    """
    if not 5 < len(received) < _SMALL_MESSAGE_BYTES:
        return False
    if received.startswith(_TLS_RECORD_PREFIX):  # A server sends part of a result only when its 16 KB buffer is full.
        return 5 + int.from_bytes(received[3:5]) <= len(received)
    if received[4] in (OK, ERROR) and received[1:3] == b"\0\0":
        return 4 + received[0] <= len(received)
    # The EOF packet has five bytes, or seven for MySQL's own C library.
    return any(received[-size - 4 : -size - 1] == bytes((size, 0, 0)) and received[-size] == EOF for size in (5, 7))


def _to_pymysql_error(error: Exception, sqlstate: str | None = None) -> err.MySQLError:
    code = error.args[0] if error.args and isinstance(error.args[0], int) else 0
    error_class = err.error_map.get(code) or (err.InternalError if code < 1000 else err.OperationalError)
    return error_class(
        CR_CONN_HOST_ERROR if code == CR_CONNECTION_ERROR else code, str(error.args[-1]), sqlstate=sqlstate
    )


def _open_connection(address: Address, ssl_mode: str, **options: Any) -> Any:
    files = {"ca": address.ssl_ca, "cert": address.ssl_cert, "key": address.ssl_key}
    options |= {
        "unix_socket": address.unix_socket,
        # To the C library, exactly `localhost` means a socket file.
        "host": "Localhost" if address.host == "localhost" and not address.unix_socket else address.host,
        "ssl": {name: path for name, path in files.items() if path and ssl_mode != "disabled"},
    }
    connection = _mysql.connection(
        port=address.port,
        user=address.user,
        password=address.password,
        charset="utf8mb4",
        conv=_CONVERTERS,
        local_infile=0,
        ssl_mode=ssl_mode.upper(),
        **{name: value for name, value in options.items() if value},
    )
    connection.query(build_pin_statement(connection.get_server_info()).encode())
    if ssl_mode != "disabled":  # Some of MariaDB's C libraries would continue without TLS.
        connection.query(b"SHOW SESSION STATUS LIKE 'Ssl_cipher'")
        if not connection.store_result().fetch_row()[0][1]:
            raise MySQLdb.OperationalError(_TLS_FAILED, "SSL is required but the server doesn't support it")
    return connection


class MysqlclientBackend:
    """A backend that uses mysqlclient's C library."""

    connected = False
    """False also for an instance whose `__init__` failed."""

    def __init__(
        self, address: Address, timeout: float, database: str | None, found_rows: bool, multi_statements: bool
    ) -> None:
        flags = CLIENT.MULTI_RESULTS | CLIENT.MULTI_STATEMENTS * multi_statements | CLIENT.FOUND_ROWS * found_rows
        # MariaDB's C library takes `preferred` to mean no TLS.
        for mode in ("required", "disabled") if address.ssl_mode == "preferred" else (address.ssl_mode,):
            try:
                self._connection = _open_connection(
                    address, mode, database=database, client_flag=flags, connect_timeout=math.ceil(timeout)
                )
                break
            except MySQLdb.Error as error:
                if error.args[0] != _TLS_FAILED or (address.ssl_mode, mode) != ("preferred", "required"):
                    raise _to_pymysql_error(error) from None
        # The C library closes its descriptor when the connection is lost, and the number may then be reused.
        self._client_descriptor: int = self._connection.fileno()
        self._socket = socket.socket(fileno=os.dup(self._client_descriptor))
        self._descriptor = self._socket.fileno()
        self._callback_ref: WaitCallbackRef = lambda: None
        self._result_set: Any = None
        self._row_bytes = 1
        self._is_first_result = self._is_fully_received = self._is_ping_pending = False
        self.connected, self.has_more_results = True, False
        self.thread_id: int = self._connection.thread_id()
        self.version: str = self._connection.get_server_info()

    def set_wait_callback(self, callback_ref: WaitCallbackRef) -> None:
        self._callback_ref = callback_ref

    def is_readable(self) -> bool:
        return waiting.is_readable_now(self._descriptor)

    def send(self, sql: bytes) -> None:
        if self._is_ping_pending:
            self._read_ping_reply()
        if not self.connected:
            raise err.InterfaceError(0, "")
        self._is_first_result = True
        self._call_client(lambda: self._connection.send_query(sql), inline=len(sql) < _SMALL_MESSAGE_BYTES)

    def send_ping(self, is_busy: bool) -> bool:
        """Restart the server's idle timer, and return whether a ping was sent.

        The C library can't send while results are unread (`is_busy`).
        """
        if is_busy:
            return False
        self.discard_ping_reply()
        if self._is_ping_pending or self.is_readable():
            return False
        with suppress(err.Error):
            self.send(_PING)
            self._is_ping_pending = True
        return self._is_ping_pending

    def discard_ping_reply(self) -> None:
        """Read the reply to the last ping, if it has arrived."""
        if self._is_ping_pending and self.connected and self.is_readable():
            self._read_ping_reply()

    def _read_ping_reply(self) -> None:
        self._is_ping_pending = False
        with suppress(err.Error):  # The next statement reports a lost connection.
            if self.connected and (result := self.read_result_header()).metadata:
                self.read_rows(result, UNKNOWN_COUNT)

    def read_result_header(self) -> Result:
        """Read an OK packet, or the metadata of a result set whose rows are still to be read."""
        is_first, self._is_first_result = self._is_first_result, False
        if is_first:
            self._run_with_hang_check(lambda: wait_with_callback(self._descriptor, False, self._callback_ref))
        try:
            self._is_fully_received = (is_first or self.is_readable()) and _is_complete_result(
                self._socket.recv(_SMALL_MESSAGE_BYTES, socket.MSG_PEEK)
            )
        except OSError:  # The C library will get the same error, and report it.
            self._is_fully_received = False
        connection = self._connection
        self._call_client(connection.read_query_result if is_first else connection.next_result, self._is_fully_received)
        if not connection.field_count():
            self.has_more_results = bool(connection.more_results())
            summary = (connection.info() or "").encode()
            info = bytes([len(summary)]) + summary if summary else b""
            return Result(connection.affected_rows(), connection.insert_id(), connection.warning_count(), info=info)
        self._result_set, self._row_bytes = connection.use_result(), 2**16
        return Result(0, None, 0, _build_metadata(self._result_set.describe(), self._result_set.field_flags()))

    def read_rows(self, result: Result, max_rows: int) -> tuple[list[Row], bool]:
        """Return up to `max_rows` rows, and whether the result set has ended.

        A limited read is also capped at about `max_rows` kilobytes, estimated from the size of the last row read.
        """
        count = 0 if max_rows == UNKNOWN_COUNT else max(1, min(max_rows, max_rows * 1024 // self._row_bytes))
        rows = list(self._call_client(lambda: self._result_set.fetch_row(count), self._is_fully_received))
        if rows:
            self._row_bytes = sum(map(sys.getsizeof, rows[-1]))
        if done := not count or len(rows) < count:
            self._result_set = None
            result.warnings, self.has_more_results = (
                self._connection.warning_count(),
                bool(self._connection.more_results()),
            )
        return rows, done

    def _call_client[T](self, operation: Callable[[], T], inline: bool) -> T:
        """Call `operation` directly if `inline`, or else on a worker thread, and convert its errors to PyMySQL's."""
        try:
            return operation() if inline else self._run_with_hang_check(lambda: self._run_in_thread(operation))
        except MySQLdb.Error as error:
            self._result_set = None
            raise _to_pymysql_error(error, self._connection.sqlstate()) from None

    def _run_in_thread[T](self, operation: Callable[[], T]) -> T:
        read_end, write_end = os.pipe()
        future = _get_thread_pool().submit(operation)
        future.add_done_callback(lambda _: os.close(write_end))
        try:
            wait_with_callback(read_end, False, self._callback_ref)
        except BaseException:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            future.exception()
            raise
        finally:
            os.close(read_end)
        return future.result()

    def _run_with_hang_check[T](self, wait: Callable[[], T]) -> T:
        """Call `wait`, and close the connection if the wait callback raises TimeoutError for a hung server."""
        try:
            return wait()
        except TimeoutError as error:
            self.close(send_quit=False)
            raise err.OperationalError(
                CR_SERVER_LOST, f"Lost connection to MySQL server during query ({error})"
            ) from None

    def close(self, send_quit: bool) -> None:
        self.connected = False
        if not self._connection.open:
            return
        # The C library always reads any remaining rows and sends COM_QUIT, so it is given a disconnected socket.
        # A socket that was never connected doesn't work: TLS retries it indefinitely.
        with self._socket, suppress(OSError):
            if not send_quit and os.path.sameopenfile(self._client_descriptor, self._socket.fileno()):
                peer, replacement = socket.socketpair()
                with peer, replacement:
                    os.dup2(replacement.fileno(), self._client_descriptor, inheritable=False)
        self._result_set = None
        self._connection.close()

    def __del__(self) -> None:
        if self.connected:
            self.close(send_quit=False)
