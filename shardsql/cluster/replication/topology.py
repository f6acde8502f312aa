"""Which server is the primary of each datanode, followed across failovers, and connections to it and its replicas."""

import time
from contextlib import closing, suppress
from dataclasses import replace

from shardsql.cluster.identity import (
    build_empty_datanode_error,
    build_identity_query,
    close_on_error,
    initialize_connection,
)
from shardsql.cluster.replication.connections import PrimaryConnection, ReplicaConnection
from shardsql.cluster.replication.durability import is_waiting_for_replica
from shardsql.cluster.replication.member import PROBE_TIMEOUT, Member, TimeoutConnection
from shardsql.cluster.replication.replica_set import ReplicaSet
from shardsql.cluster.state import ClusterState
from shardsql.embedded import server
from shardsql.error_codes import CR_CONN_HOST_ERROR, CR_SERVER_LOST, MISSING_OBJECT_CODES
from shardsql.errors import ClusterError, Error, OperationalError, get_error_code
from shardsql.metadata.catalog import quote_ident
from shardsql.metadata.placement import build_meta_database_name
from shardsql.metadata.schema import Address, Embedded
from shardsql.metadata.server_flavor import KillScope
from shardsql.transport.connection import ServerConnection
from shardsql.transport.waiting import map_in_parallel, run_blocking

_DISCOVERY_INTERVAL = 1.0


class _StaleTopologyError(Exception):
    """The server that a connection reached may not be the primary."""


class ReplicaTopology:
    """The replica set of each datanode. It opens every connection to a datanode, because it knows the address."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._replica_sets: dict[str, ReplicaSet] = {}
        self.replicated = {name for name, datanode in state.schema.datanodes.items() if datanode.replicas}
        """The datanodes that have replicas, whether listed in the schema file or discovered.

        Only these have their topology refreshed.
        """
        self._next_discovery: dict[str, float] = {}

    def get_replica_set(self, datanode: str) -> ReplicaSet:
        return self._replica_sets.get(datanode) or self._replica_sets.setdefault(
            datanode, ReplicaSet(self._state, self, datanode)
        )

    def record_initial_epochs(self) -> None:
        """Make each replicated datanode record its first epoch, which it could not do before the cluster existed."""
        for replica_set in map(self.get_replica_set, tuple(self.replicated)):
            if replica_set.primary and replica_set.epoch is None:
                replica_set.refresh_topology()

    def refresh_primaries(self) -> None:
        """Detect any promotion that has already happened."""
        map_in_parallel(
            ReplicaSet.refresh_topology,
            [self.get_replica_set(name) for name in self._state.placement.datanodes if name in self.replicated],
        )

    def get_configured_address(self, datanode: str) -> Address:
        """Return the address of `datanode` in the schema file.

        If the file does not list it, return its stored address with the home datanode's credentials.
        """
        state = self._state
        if datanode not in state.schema.datanodes:
            state.reload_schema()
        if datanode in state.schema.datanodes:
            location = state.schema.datanodes[datanode].primary
        elif stored := state.placement.datanodes.get(datanode):
            home = state.placement.home
            home_address = self.resolve_address(
                home if home in state.schema.datanodes else next(iter(state.schema.datanodes))
            )
            return replace(home_address, host=stored.host, port=stored.port, unix_socket=stored.unix_socket)
        else:
            siblings = [node.primary for node in state.schema.datanodes.values() if isinstance(node.primary, Embedded)]
            if not siblings or not (siblings[0].directory.parent / datanode).exists():
                raise ClusterError(f"the cluster uses datanode {datanode}, which {state.schema.path} does not list")
            location = Embedded(siblings[0].directory.parent / datanode)
        return (
            run_blocking(lambda: server.start_server(location.directory))
            if isinstance(location, Embedded)
            else location
        )

    def resolve_address(self, datanode: str) -> Address:
        """Return the address of the current primary of `datanode`."""
        if datanode in self.replicated:
            return self.get_replica_set(datanode).find_primary().address
        return self.get_configured_address(datanode)

    def open_connection(
        self, datanode: str, database: str | None = None, found_rows: bool = False, multi_statements: bool = True
    ) -> ServerConnection:
        """Open a connection to the current primary of `datanode`, without initializing or verifying it."""
        if datanode not in self.replicated:
            schema = self._state.schema
            try:
                address = self.resolve_address(datanode)
                return ServerConnection(
                    datanode, address, schema.timeouts, database, found_rows, multi_statements, schema.driver
                )
            except Error as error:
                if get_error_code(error) != CR_CONN_HOST_ERROR or not self._discover_replicas(datanode):
                    raise
        replica_set, schema = self.get_replica_set(datanode), self._state.schema
        options = schema.timeouts, database, found_rows, multi_statements, schema.driver
        primary = replica_set.find_primary()
        try:
            connection = PrimaryConnection(replica_set, primary, *options)
        except Error:
            replica_set.refresh_topology()
            if replica_set.primary is primary and not primary.is_hung:
                raise
            connection = PrimaryConnection(replica_set, replica_set.find_primary(), *options)
        if connection.member.may_have_restarted:  # A restart can turn semi-synchronous replication off.
            replica_set.refresh_topology()
        return connection

    def _discover_replicas(self, datanode: str) -> bool:
        """Return whether `datanode` turns out to be replicated.

        The schema file may predate its replicas and a promotion.
        """
        now = time.monotonic()
        if now < self._next_discovery.get(datanode, 0):
            return False
        self._next_discovery[datanode] = now + _DISCOVERY_INTERVAL
        self._state.reload_schema()
        replica_set, configured = self.get_replica_set(datanode), self._state.schema.datanodes.get(datanode)
        replica_set.read_witness_epochs()
        if replica_set.epoch or (configured and configured.replicas):
            self.replicated.add(datanode)
        return datanode in self.replicated

    def connect_primary(self, datanode: str, found_rows: bool = False) -> ServerConnection:
        """Open a connection to the logical database on the primary of `datanode`, and verify its identity and role."""
        with suppress(_StaleTopologyError):
            return self._connect_known_primary(datanode, found_rows)
        self.replicated.add(datanode)
        self.get_replica_set(datanode).refresh_topology()
        try:
            return self._connect_known_primary(datanode, found_rows)
        except _StaleTopologyError:
            raise self.get_replica_set(datanode).build_switchover_error() from None

    def _connect_known_primary(self, datanode: str, found_rows: bool) -> ServerConnection:
        """Connect to the server that is believed to be the primary. Raise _StaleTopologyError if it may not be."""
        name = self._state.schema.name
        meta = quote_ident(build_meta_database_name(name))
        query = (
            f"SELECT cluster, datanode, @@read_only, (SELECT serial >> 32 FROM {meta}.epochs e"
            f" WHERE e.datanode = p.datanode) FROM {meta}.placement p"
        )
        try:
            with close_on_error(self.open_connection(datanode, name, found_rows)) as connection:
                self._check_role(connection, *initialize_connection(self._state, connection, query)[2:])
        except Error as error:
            if get_error_code(error) in MISSING_OBJECT_CODES:
                raise build_empty_datanode_error(name, datanode) from None
            raise
        return connection

    def _check_role(self, connection: ServerConnection, read_only: str, epoch: str | None) -> None:
        if isinstance(connection, PrimaryConnection):
            if read_only or int(epoch or 0) != self.get_replica_set(connection.datanode).epoch_number:
                raise _StaleTopologyError
        elif epoch is not None:
            raise _StaleTopologyError

    def connect_replica(self, member: Member, found_rows: bool) -> ReplicaConnection:
        """Open a read-only connection to `member`.

        A privileged account could otherwise write, creating an errant transaction on the replica.
        """
        schema = self._state.schema
        replica_set = self.get_replica_set(member.datanode)
        connection = ReplicaConnection(
            replica_set, member, schema.timeouts, schema.name, found_rows, True, schema.driver
        )
        query = f"SET SESSION TRANSACTION READ ONLY;{build_identity_query(schema.name)}"
        with close_on_error(connection):
            initialize_connection(self._state, connection, query)
        return connection

    def send_kill(self, connection: PrimaryConnection | ReplicaConnection, scope: KillScope) -> None:
        """Send KILL to the member of `connection`. A connection id is valid only on the server that issued it."""
        schema = self._state.schema
        with closing(TimeoutConnection(schema, connection.datanode, connection.address, PROBE_TIMEOUT)) as killer:
            killer.execute(connection.flavor.build_kill_statement(scope, connection.id))
            if scope == "QUERY" and is_waiting_for_replica(killer, connection.id):
                raise OperationalError(CR_SERVER_LOST, f"connection {connection.id} is waiting for a replica")

    def close_idle_connections(self) -> None:
        """Close the connections that probe the members."""
        for replica_set in list(self._replica_sets.values()):
            for member in replica_set.members:
                member.close()
