"""Connections to the datanodes: new connections, pooled auxiliary connections, and their session variables."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardsql.cluster.connection_cache import ConnectionCache
from shardsql.cluster.identity import build_identity_query, check_identity, close_on_error
from shardsql.cluster.replication.connections import PrimaryConnection, ReplicaConnection
from shardsql.cluster.replication.topology import ReplicaTopology
from shardsql.cluster.server_properties import ServerProperties, configure_connection, read_globals
from shardsql.cluster.state import ClusterState
from shardsql.errors import Error
from shardsql.metadata.placement import Placement
from shardsql.metadata.server_flavor import KillScope
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result
from shardsql.transport.session_variables import get_variable_name

Settings = dict[str, str]
"""Variable names, as written in SET, and their values as SQL. Never mutated, so identity is a fast equality test."""


NO_SETTINGS: Settings = {}
_MAX_IDLE_CONNECTIONS = 4


class ConnectionPool:
    """Opens verified connections to the datanodes, and pools the auxiliary ones used outside user transactions."""

    def __init__(self, state: ClusterState, topology: ReplicaTopology | None = None) -> None:
        self.state, self.topology = state, topology or ReplicaTopology(state)
        self.unreachable: frozenset[str] = frozenset()
        """The datanodes that have not responded since the last recovery pass.

        Operations that have a choice avoid them.
        """
        self._cache = ConnectionCache(self.topology.connect_primary, _MAX_IDLE_CONNECTIONS, replaces_disconnected=True)

    @property
    def placement(self) -> Placement:
        return self.state.placement

    @property
    def server_properties(self) -> ServerProperties:
        return self.state.server_properties

    def mark_unreachable(self, datanode: str) -> None:
        self.unreachable |= {datanode}

    def set_unreachable(self, datanodes: frozenset[str]) -> None:
        """Record that exactly `datanodes` did not respond to a recovery pass."""
        self.unreachable = datanodes

    def connect(self, datanode: str, found_rows: bool = False) -> ServerConnection:
        """Open an autocommit connection to the logical database on `datanode`, and verify the server's identity."""
        return self.topology.connect_primary(datanode, found_rows)

    def connect_unverified(self, datanode: str, multi_statements: bool = True) -> ServerConnection:
        """Open a connection to a server that may not belong to the cluster yet."""
        with close_on_error(self.topology.open_connection(datanode, multi_statements=multi_statements)) as connection:
            configure_connection(connection, self.state.find_server_properties())
        return connection

    def connect_single_statement(self, datanode: str) -> ServerConnection:
        """Open a verified connection that accepts one statement at a time, so that a user's SQL can't add another."""
        with close_on_error(self.connect_unverified(datanode, multi_statements=False)) as connection:
            rows = connection.execute(build_identity_query(self.placement.name)).rows
            self.check_identity(connection, rows[0] if rows else None)
        return connection

    def check_identity(self, connection: ServerConnection, identity: tuple[str, ...] | None) -> None:
        """Raise ClusterError unless `identity`, a (cluster id, datanode) row, is the expected one for `connection`."""
        check_identity(self.state, connection, identity)

    def acquire(self, datanode: str) -> ServerConnection:
        """Return an auxiliary connection to `datanode`: autocommit, READ COMMITTED and outside any user transaction."""
        return self._cache.acquire(datanode)

    def release(self, connection: ServerConnection) -> None:
        """Return `connection` to the pool, or close it if it is unusable or the pool is full."""
        self._cache.release(connection)

    @contextmanager
    def use_auxiliary(self, datanode: str, settings: Settings = NO_SETTINGS) -> Iterator[ServerConnection]:
        """Acquire an auxiliary connection with `settings` for the block.

        On any exception it is closed, which releases its locks and transaction.
        """
        with self._cache.use(datanode) as connection:
            self.apply_settings(connection, settings)
            yield connection

    def execute(self, datanode: str, sql: str, settings: Settings = NO_SETTINGS) -> Result:
        """Execute `sql` on an auxiliary connection to `datanode`."""
        with self.use_auxiliary(datanode, settings) as connection:
            return connection.execute(sql)

    def execute_anywhere(self, sql: str, settings: Settings = NO_SETTINGS) -> Result:
        """Execute `sql`, which any server can answer, on the first datanode where it succeeds."""
        names = sorted(
            self.placement.datanodes, key=lambda name: (name in self.unreachable, not self._cache.has_idle(name))
        )
        for name in names[:-1]:
            with suppress(Error):
                return self.execute(name, sql, settings)
        return self.execute(names[-1], sql, settings)

    def refresh_session_defaults(self) -> None:
        """Apply any SET GLOBAL on the home datanode to new logical connections. Skipped while it is unreachable."""
        if self.placement.home not in self.unreachable:
            with suppress(Error), self.use_auxiliary(self.placement.home) as connection:
                self.server_properties.update_session_defaults(read_globals(connection))

    def send_kill(self, connection: ServerConnection, scope: KillScope) -> None:
        """Kill the statement or the session of `connection`. `scope` is QUERY or CONNECTION."""
        if isinstance(connection, PrimaryConnection | ReplicaConnection):
            self.topology.send_kill(connection, scope)
        else:
            self.execute(connection.datanode, connection.flavor.build_kill_statement(scope, connection.id))

    def apply_settings(self, connection: ServerConnection, settings: Settings) -> None:
        if statement := self.build_set_statement(connection, settings):
            connection.execute(statement)

    def build_set_statement(self, connection: ServerConnection, settings: Settings) -> str:
        """Return the SET statement that gives `connection` these `settings`, or an empty string.

        They are recorded as applied.
        """
        previous, connection.settings = connection.settings, settings
        if previous is settings:
            return ""
        assignments = [self._get_default(name) for name in previous if name not in settings]
        assignments += [(name, value) for name, value in settings.items() if previous.get(name) != value]
        rendered = (
            f"{get_variable_name(name, connection.version)} = {self.state.server_properties.get_value_sql(name, value)}"
            for name, value in assignments
        )
        return "SET " + ", ".join(rendered) if assignments else ""

    def _get_default(self, name: str) -> tuple[str, str]:
        """Return the name and value of the assignment that resets a variable."""
        if name == "character_set_connection":
            name = "collation_connection"
        if name == "last_insert_id":
            return name, "0"
        return name, "NULL" if name.startswith("@") else self.server_properties.connection_defaults.get(name, "DEFAULT")

    def close_idle_connections(self) -> None:
        self._cache.close_idle_connections()
        self.topology.close_idle_connections()
