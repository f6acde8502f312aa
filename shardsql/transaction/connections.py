"""The server connections of one logical connection. They outlive its transactions."""

import functools
from collections.abc import Callable

from shardsql.cluster.cluster import Cluster
from shardsql.error_codes import CR_SERVER_LOST
from shardsql.errors import OperationalError
from shardsql.transport.connection import ServerConnection
from shardsql.transport.keepalive import Activity


class SessionConnections(dict[str, ServerConnection]):
    """A session's connections: to primaries by datanode name, and to replicas by member key."""

    def __init__(self, cluster: Cluster, found_rows: bool, acquire: Callable[[str], ServerConnection] | None) -> None:
        """Create an empty set, which opens its own connections unless `acquire` provides pooled ones."""
        super().__init__()
        self._cluster = cluster
        self._connect = acquire or functools.partial(cluster.connect, found_rows=found_rows)
        self._is_pooled = acquire is not None
        self.activity = Activity()
        self.is_bound_to_home = False
        """Whether the home connection holds named locks or temporary tables, so that it can't be replaced silently."""

    @property
    def has_pending_results(self) -> bool:
        return any(connection.has_pending_results for connection in self.values())

    def bind_to_home(self) -> None:
        """Record that the home connection has session state, so that its loss is reported."""
        self.is_bound_to_home = True

    def reconnect(self, datanode: str) -> ServerConnection:
        """Open and return a connection to `datanode`, replacing the disconnected one if there is one."""
        if self.discard(datanode) and self.is_bound_to_home and datanode == self._cluster.placement.home:
            self.is_bound_to_home = False
            raise OperationalError(CR_SERVER_LOST, f"datanode {datanode}: the connection was lost")
        return self.add(datanode, self._connect(datanode))

    def add[C: ServerConnection](self, key: str, connection: C) -> C:
        self[key] = connection
        if not self._is_pooled:
            connection.activity = self.activity
        return connection

    def discard(self, key: str) -> bool:
        """Remove and close the disconnected connection `key`, and return whether there was one."""
        if (connection := self.pop(key, None)) is not None:
            connection.close(send_quit=False)
        return connection is not None

    def close_all(self) -> None:
        """Close every connection, but keep the entries so that the loss of home's session state is detected."""
        for connection in self.values():
            connection.close()
