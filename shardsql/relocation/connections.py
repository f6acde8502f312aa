"""The server connections of an administrative operation, such as a move or a load."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

from shardsql.cluster import snapshots
from shardsql.cluster.cluster import Cluster
from shardsql.cluster.connection_cache import ConnectionCache
from shardsql.error_codes import (
    ER_QUERY_INTERRUPTED,
    ER_SPECIFIC_ACCESS_DENIED_ERROR,
)
from shardsql.errors import ClusterError, Error, get_error_code
from shardsql.metadata.schema import Address
from shardsql.relocation import ddl_runner, fences
from shardsql.relocation.bulk_io import COPY_SETTINGS
from shardsql.transport.connection import ServerConnection

_RETRY_TIMEOUT = 600
_SETTINGS = {**COPY_SETTINGS, "wait_timeout": "604800"}


class AdminConnections:
    """The server connections of one administrative operation.

    A broken connection is never replaced silently: a server that has restarted may have lost copied rows.
    """

    def __init__(self, cluster: Cluster, nonmember_datanodes: Mapping[str, Address | None] | None = None) -> None:
        self.cluster = cluster
        self._nonmember_pool = cluster.create_pool(nonmember_datanodes or {})
        self._connections: list[ServerConnection] = []
        self._cache = ConnectionCache(self.open_connection)
        self._control_connections: dict[str, ServerConnection] = {}
        self._poll_lock = threading.Lock()

    def open_connection(self, datanode: str) -> ServerConnection:
        """Open a connection to the current primary of `datanode`. After a failover, its URL names another server."""
        cluster = self.cluster
        connection = (
            cluster.connect(datanode)
            if datanode in cluster.placement.datanodes
            else self._nonmember_pool.connect_unverified(datanode)
        )
        self._connections.append(connection)
        cluster.pool.apply_settings(connection, _SETTINGS)
        return connection

    def acquire(self, datanode: str) -> AbstractContextManager[ServerConnection]:
        """Provide a pooled connection to `datanode` for the block. It is closed if the block raises."""
        return self._cache.use(datanode)

    @contextmanager
    def acquire_many(self, datanodes: Iterable[str]) -> Iterator[dict[str, ServerConnection]]:
        """Provide one pooled connection for each of `datanodes`."""
        with ExitStack() as stack:
            yield {name: stack.enter_context(self.acquire(name)) for name in sorted(set(datanodes))}

    @contextmanager
    def open_snapshot(
        self, datanodes: Iterable[str], writes_blocked: bool = False
    ) -> Iterator[dict[str, ServerConnection]]:
        """Provide connections to `datanodes` that all read one consistent snapshot.

        `writes_blocked` means that nothing can write to the relevant tables, so commits need not be paused.
        """
        with self.acquire_many(datanodes) as connections:
            snapshots.open_snapshots(self.cluster, list(connections.values()), writes_blocked=writes_blocked)
            yield connections
            for connection in connections.values():
                connection.execute("COMMIT")

    def get_control_connection(self, datanode: str) -> ServerConnection:
        """Return the connection for DDL on `datanode`. A process that takes over the move kills it."""
        if datanode not in self._control_connections:
            connection = self.open_connection(datanode)
            fences.acquire_fence_lock(connection, self.cluster.placement)
            # Only MariaDB takes 0, and only its DDL waits for the row locks of a prepared branch.
            connection.execute(
                f"SET lock_wait_timeout = 1, innodb_lock_wait_timeout = {int(not connection.flavor.is_mariadb)}"
            )
            self._control_connections[datanode] = connection
        return self._control_connections[datanode]

    def check_control_connection(self, datanode: str) -> None:
        """Raise ClusterError if the control connection to `datanode` was lost.

        A mover that resumes after another has taken over must not write to the new tables of the same names.
        """
        with self._poll_lock:
            disconnected = self._control_connections[datanode].is_disconnected()
        if disconnected:
            raise ClusterError(f"datanode {datanode} has restarted, or another process has taken this move over")

    def try_ddl(self, datanode: str, sql: str, lock_timeout: float) -> bool:
        """Run the DDL `sql` on the control connection, and return False if it was cancelled."""
        connection = self.get_control_connection(datanode)
        with self.acquire(datanode) as monitor_connection:
            try:
                return ddl_runner.try_ddl(connection, sql, lock_timeout, monitor_connection.execute)
            except Error as error:
                if get_error_code(error) != ER_QUERY_INTERRUPTED:  # Another process's KILL QUERY doesn't end a move.
                    raise
                return False

    def run_ddl_with_retry(self, datanode: str, sql: str) -> None:
        """Run the DDL `sql` on `datanode`, retrying with backoff while it is blocked by locks."""
        retry_move_step(lambda timeout: self.try_ddl(datanode, sql, timeout), datanode)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        self._nonmember_pool.close_idle_connections()


def retry_move_step(attempt: Callable[[float], bool], datanode_names: str) -> None:
    """Retry `attempt` with backoff, and raise ClusterError after `_RETRY_TIMEOUT` seconds."""
    if not ddl_runner.retry_with_backoff(attempt, _RETRY_TIMEOUT):
        raise ClusterError(
            f"transactions on {datanode_names} have blocked the move's DDL for {_RETRY_TIMEOUT} seconds; end them"
        )


def flush_redo_logs(connections: AdminConnections, datanodes: Iterable[str]) -> None:
    """Make committed changes on `datanodes` durable. A server may be configured to flush its log only once a second."""
    for connection in map(connections.get_control_connection, datanodes):
        if connection.execute("SELECT @@innodb_flush_log_at_trx_commit").value != 1:
            try:
                connection.execute("FLUSH NO_WRITE_TO_BINLOG ENGINE LOGS")
            except Error as error:
                if get_error_code(error) != ER_SPECIFIC_ACCESS_DENIED_ERROR:
                    raise
                time.sleep(1.1)
