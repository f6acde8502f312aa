"""Stopping the queries that a session has running on datanodes."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from shardsql.error_codes import (
    ER_CHECKREAD,
    ER_LOCK_DEADLOCK,
    ER_LOCK_TABLE_FULL,
    ER_XA_RBDEADLOCK,
    ER_XA_RBROLLBACK,
    ER_XA_RBTIMEOUT,
    UNREACHABLE_CODES,
)
from shardsql.errors import Error, get_error_code
from shardsql.metadata.server_flavor import KillScope
from shardsql.transaction.transaction import Transaction
from shardsql.transport.connection import ServerConnection

# After these a server has rolled back its whole transaction: a changed row under MariaDB's snapshot isolation, a full
# lock table, a deadlock, and the XA forms of these.
ROLLBACK_CODES = (
    ER_CHECKREAD,
    ER_LOCK_TABLE_FULL,
    ER_LOCK_DEADLOCK,
    ER_XA_RBROLLBACK,
    ER_XA_RBTIMEOUT,
    ER_XA_RBDEADLOCK,
)


class QueryCanceller:
    """Kills the queries on a transaction's connections, and on the auxiliary connections of its current statement."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self.is_draining = False
        """Whether killed queries' results are being read. A kill can miss, so the caller repeats it while it waits."""
        self._auxiliary_connections: list[ServerConnection] = []
        self._unresponsive: weakref.WeakSet[ServerConnection] = weakref.WeakSet()
        """The connections whose datanode did not answer a KILL."""

    @contextmanager
    def register_auxiliary(self, connection: ServerConnection) -> Iterator[None]:
        """Include the auxiliary `connection` in cancellations, and kill it if the body is interrupted."""
        self._auxiliary_connections.append(connection)
        try:
            yield
        except Error:
            raise
        except BaseException:
            if connection.has_pending_results:
                connection.interrupt()
            if connection.is_interrupted:
                self._send_kill(connection, "CONNECTION")
                connection.is_interrupted = False
            raise
        finally:
            self._auxiliary_connections.remove(connection)

    def raise_if_unresponsive(self, connection: ServerConnection) -> None:
        """Raise TimeoutError if the datanode of `connection` did not answer the last KILL."""
        if connection in self._unresponsive:
            self._unresponsive.remove(connection)
            raise TimeoutError("no answer to the request to cancel the statement")

    def abandon(self, was_begun: bool) -> None:
        """Close every connection and stop the statements on them, after an exception that is not a database error.

        Such an exception can be raised between any two instructions, so no connection's state can be relied on.
        """
        try:
            self._close_all(was_begun)
            self._kill_interrupted()
        except BaseException:
            # A second exception, such as another Ctrl-C: the caller must not wait for the datanodes again.
            self._close_all(was_begun)
            threading.Thread(target=self._kill_interrupted, name="shardsql-kill", daemon=True).start()
            raise

    def _close_all(self, was_begun: bool) -> None:
        for connection in self._auxiliary_connections:
            connection.interrupt()
        self._transaction.abandon(was_begun)
        self.is_draining = False

    def _kill_interrupted(self) -> None:
        """Kill the interrupted connections on their servers, which notice a closed socket only when they write."""
        for connection in (*self._transaction.connections.values(), *self._auxiliary_connections):
            if connection.is_interrupted and connection.on_wait:  # A committing connection has no `on_wait`.
                self._send_kill(connection, "CONNECTION")
            connection.is_interrupted = False

    def cancel_queries(self) -> None:
        """Kill the queries that are still running or sending rows, and discard their results."""
        self.kill_queries()
        self.is_draining = True
        try:
            for connection in self._transaction.connections.values():
                try:
                    if connection.has_pending_results:
                        connection.drain()
                except Error as error:
                    if get_error_code(error) in ROLLBACK_CODES:
                        connection.close()
        finally:
            self.is_draining = False

    def _send_kill(self, connection: ServerConnection, scope: KillScope) -> None:
        try:
            self._transaction.cluster.pool.send_kill(connection, scope)
        except Error as error:
            if get_error_code(error) in UNREACHABLE_CODES:
                self._unresponsive.add(connection)

    def kill_queries(self) -> None:
        """Send KILL QUERY for every connection that has pending results."""
        for connection in (*self._transaction.connections.values(), *self._auxiliary_connections):
            if connection.has_pending_results and connection not in self._unresponsive:
                self._send_kill(connection, "QUERY")
