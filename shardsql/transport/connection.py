"""A connection to one server.

Sending and receiving are separate calls, so that several servers can work concurrently.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from shardsql.error_codes import (
    CR_COMMANDS_OUT_OF_SYNC,
    CR_CONN_HOST_ERROR,
    CR_SERVER_GONE_ERROR,
    CR_SERVER_LOST,
    ER_CLIENT_INTERACTION_TIMEOUT,
    ER_CONNECTION_KILLED,
    ER_NET_PACKET_TOO_LARGE,
    ER_SERVER_SHUTDOWN,
)
from shardsql.errors import Error, OperationalError, SchemaError, get_error_code, get_error_message
from shardsql.metadata.schema import Address, Driver, Timeouts
from shardsql.metadata.server_flavor import get_flavor
from shardsql.transport import keepalive
from shardsql.transport.pymysql_backend import PyMySQLBackend
from shardsql.transport.result import UNKNOWN_COUNT, Result, ResultMetadata, Row
from shardsql.transport.waiting import run_blocking

if TYPE_CHECKING:
    from shardsql.transport.mysqlclient_backend import MysqlclientBackend

# Client errors, and server errors that end a connection: shutdown, packet too large, killed (MariaDB), idle (MySQL).
_FATAL_ERROR_CODES = frozenset(
    {
        ER_SERVER_SHUTDOWN,
        ER_NET_PACKET_TOO_LARGE,
        ER_CONNECTION_KILLED,
        CR_SERVER_GONE_ERROR,
        CR_SERVER_LOST,
        CR_COMMANDS_OUT_OF_SYNC,
        ER_CLIENT_INTERACTION_TIMEOUT,
    }
)
_ROWS_PER_BLOCK = 1000
_open_connections: weakref.WeakSet[ServerConnection] = weakref.WeakSet()


def _load_mysqlclient_backend() -> type[PyMySQLBackend | MysqlclientBackend]:
    """Import and return the backend class for `driver: mysqlclient`."""
    try:
        from shardsql.transport.mysqlclient_backend import MysqlclientBackend
    except ImportError as error:
        raise SchemaError(f"`driver: mysqlclient` needs shardsql's `fast` extra to be installed ({error})") from None
    return MysqlclientBackend


class ServerConnection:
    """A connection to one server, whose connection errors name the datanode.

    With `multi_statements`, one `send` may contain several statements.
    """

    def __init__(
        self,
        datanode: str,
        address: Address,
        timeouts: Timeouts,
        database: str | None = None,
        found_rows: bool = False,
        multi_statements: bool = True,
        driver: Driver = "pymysql",
    ) -> None:
        self.datanode = datanode
        self.address = address
        self.timeouts = timeouts
        self.on_wait: Callable[[ServerConnection], None] | None = None
        """A callback that is invoked a few times per second while a reply is pending."""
        self.settings: dict[str, str] = {}
        """The session variables that differ from a new connection's. The code that sets a variable updates this."""
        self.logs_statements = False
        """Whether the server may write statements to its binary log in statement format."""
        self.has_pending_results = False
        """Whether there are results that have not been read yet."""
        self.is_interrupted = False
        """It was closed in the middle of a statement, which its server may still be running."""
        self.activity = keepalive.ALWAYS_ACTIVE
        self._relays_rows = driver == "relay"
        self._lock = threading.RLock()
        """Held while the socket is in use, to exclude the keep-alive thread."""
        self._last_probe_time, self._pinged_at = 0.0, time.monotonic()
        self._stream: Iterator[list[Row]] = iter(())
        # MariaDB's C library can't check a certificate without also checking the host's name.
        backend_class = (
            PyMySQLBackend
            if driver != "mysqlclient" or address.ssl_mode == "verify_ca"
            else run_blocking(_load_mysqlclient_backend)
        )
        try:
            self._backend = run_blocking(
                lambda: backend_class(address, timeouts.connect, database, found_rows, multi_statements)
            )
            self._backend.set_wait_callback(weakref.WeakMethod(self._check_liveness))
            self.closed = False
            self.id = self._backend.thread_id
            self.version = self._backend.version
            self.flavor = get_flavor(self.version)
            _open_connections.add(self)
            self._idle_timeout = self._read_idle_timeout()
        except Error as error:
            code = CR_CONN_HOST_ERROR if get_error_code(error) in _FATAL_ERROR_CODES else get_error_code(error)
            raise OperationalError(code, f"datanode {datanode} ({address}): {get_error_message(error)}") from None
        keepalive.register_connection(self)

    def _read_idle_timeout(self) -> int:
        """Return the fewest seconds of inactivity after which the server may close this connection."""
        self._backend.send(keepalive.build_timeout_query(self.flavor.is_mariadb).encode())
        rows, _ = self._backend.read_rows(self._backend.read_result_header(), UNKNOWN_COUNT)
        return min(int(seconds) for seconds in rows[0] if seconds)

    def send(self, sql: str) -> None:
        """Send `sql` without waiting for its result."""
        data = sql.encode(errors="surrogateescape")
        if self.has_pending_results:  # The unread results would be taken for this statement's.
            self.interrupt()
        self.has_pending_results = True
        try:
            with self._lock:
                self._backend.send(data)
        except BaseException as error:
            raise self._handle_error(error) from None

    def receive(self, stream: bool = False) -> Result:
        """Read the next statement's result, with its rows as an iterator of blocks if `stream` is true.

        An error ends the batch: the statements after it were not executed.
        """
        backend = self._backend
        try:
            with self._lock:
                if (
                    stream
                    and self._relays_rows
                    and isinstance(backend, PyMySQLBackend)
                    and (packed_result := backend.read_packed_result())
                ):
                    self.has_pending_results = False
                    return packed_result
                result = backend.read_result_header()
                if result.metadata is not None:
                    if stream:
                        result.rowcount = UNKNOWN_COUNT
                        result.stream = self._stream = self._iter_row_blocks(result)
                        return result
                    result.rows, _ = backend.read_rows(result, UNKNOWN_COUNT)
                    result.rowcount = len(result.rows)
        except BaseException as error:
            raise self._handle_error(error) from None
        self.has_pending_results = backend.has_more_results
        return result

    def _iter_row_blocks(self, result: Result) -> Iterator[list[Row]]:
        done = False
        while not done:
            try:
                with self._lock:
                    rows, done = self._backend.read_rows(result, _ROWS_PER_BLOCK)
            except BaseException as error:
                raise self._handle_error(error) from None
            if done:
                self.has_pending_results = self._backend.has_more_results
            yield rows

    def receive_all(self) -> Result:
        """Read all pending results and return the last one."""
        result = self.receive()
        while self.has_pending_results:
            result = self.receive()
        return result

    def drain(self) -> None:
        """Read and discard all pending rows and results."""
        for _ in self._stream:
            pass
        if self.has_pending_results:
            self.receive_all()

    def execute(self, sql: str) -> Result:
        """Send `sql` and return the result of its last statement."""
        self.send(sql)
        return self.receive_all()

    def describe_statement(self, sql: str) -> ResultMetadata | None:
        """Return the result metadata of `sql`, which may have `?` placeholders, without executing it."""
        assert isinstance(self._backend, PyMySQLBackend)
        try:
            with self._lock:
                return self._backend.describe_statement(sql.encode(errors="surrogateescape"))
        except BaseException as error:
            raise self._handle_error(error) from None

    def is_disconnected(self) -> bool:
        """Return whether this idle connection was closed by either side. Needs no round trip."""
        if self.closed or not self._backend.is_readable():
            return self.closed
        with self._lock:
            self._backend.discard_ping_reply()
            return self._backend.is_readable()

    def ping_if_due(self, now: float) -> None:
        """Restart the server's idle timer, if the connection's owner has been active since the last ping.

        Called on the keep-alive thread. It never waits for the server.
        """
        if self.activity.until < self._pinged_at:
            return
        if self.activity is keepalive.ALWAYS_ACTIVE and "wait_timeout" in self.settings:
            return  # Its owner set wait_timeout so that a stall releases its locks.
        texts = filter(None, map(self.settings.get, keepalive.TIMEOUT_NAMES))
        own_timeouts = [int(text) for text in texts if text.isdigit()]
        timeout = min([self._idle_timeout, *filter(None, own_timeouts)])
        if now < self._pinged_at + timeout / keepalive.PINGS_PER_TIMEOUT:
            return
        if self._lock.acquire(blocking=False):
            try:
                with keepalive.ping_lock:
                    if not self.closed and self._backend.send_ping(self.has_pending_results):
                        self._pinged_at = now
            finally:
                self._lock.release()

    def interrupt(self) -> None:
        """Close the connection without waiting, and set `is_interrupted` if results were still due."""
        self.is_interrupted |= self.has_pending_results and not self.closed
        self.close(send_quit=False)

    def close(self, send_quit: bool = True) -> None:
        """Close the socket. A second call completes one that an exception cut short."""
        with keepalive.ping_lock:
            send_quit, self.closed, self.has_pending_results = (
                send_quit and not (self.closed or self.has_pending_results),
                True,
                False,
            )
        self._backend.close(send_quit)

    def _handle_error(self, error: BaseException) -> BaseException:
        """Return the exception to raise for `error`, and close the connection unless it is still usable."""
        if isinstance(error, Error) and self._backend.connected and get_error_code(error) not in _FATAL_ERROR_CODES:
            self.has_pending_results = False
            return error
        if not isinstance(error, Error):
            self.interrupt()
            return error
        self.close(send_quit=False)
        cause = get_error_message(error) or "the connection is closed"
        return OperationalError(CR_SERVER_LOST, f"datanode {self.datanode} ({self.address}): {cause}")

    def _check_liveness(self, elapsed_seconds: float) -> None:
        """Call `on_wait`, and raise TimeoutError if the server is hung.

        A server that still accepts a new connection is not hung; the statement is only slow.
        """
        if self.on_wait:
            self.on_wait(self)
        probe_interval = self.timeouts.hung / 2
        if elapsed_seconds >= probe_interval and time.monotonic() >= self._last_probe_time + probe_interval:
            try:
                run_blocking(lambda: PyMySQLBackend(self.address, probe_interval)).close(True)
            except Error as error:
                if get_error_code(error) in (CR_CONN_HOST_ERROR, *_FATAL_ERROR_CODES):
                    raise TimeoutError(f"no answer for {self.timeouts.hung:g} s") from None
            self._last_probe_time = time.monotonic()


def _close_inherited_connections() -> None:
    """Close the connections that a forked child inherited, without sending anything.

    The sockets belong to the parent: any packet from the child, even COM_QUIT, would end the parent's session.
    """
    for connection in list(_open_connections):
        with suppress(Exception):
            connection.close(send_quit=False)


os.register_at_fork(after_in_child=_close_inherited_connections)
