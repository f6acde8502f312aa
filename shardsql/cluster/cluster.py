"""One process's view of a cluster, shared by all its connections."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shardsql.cluster import bootstrap
from shardsql.cluster.ids import IdRegistry
from shardsql.cluster.key_normalizer import KeyNormalizer
from shardsql.cluster.placement_store import PlacementStore, list_schema_differences
from shardsql.cluster.pool import ConnectionPool
from shardsql.cluster.replication.topology import ReplicaTopology
from shardsql.cluster.server_properties import ServerProperties
from shardsql.cluster.state import ClusterState
from shardsql.cluster.xa import deadlocks
from shardsql.cluster.xa.recovery import Recovery
from shardsql.config import load_schema
from shardsql.errors import ClusterError, Error
from shardsql.metadata.placement import Placement
from shardsql.metadata.schema import Address, Driver, Schema
from shardsql.transport.connection import ServerConnection
from shardsql.transport.waiting import run_blocking

log = logging.getLogger("shardsql")

_RECOVERY_INTERVAL = 2.0
_RECOVERY_WAIT_TIMEOUT = 0.5
_open_clusters: dict[tuple[str, Driver | None], Cluster] = {}


class Cluster:
    """The topology, connection pool, placement store, id generators and XA recovery of one cluster in this process.

    `driver` overrides the driver that `schema` names.
    """

    def __init__(self, schema: Schema, driver: Driver | None = None) -> None:
        self.state = ClusterState(schema, driver)
        self.topology = ReplicaTopology(self.state)
        self.pool = ConnectionPool(self.state, self.topology)
        self.placement_store = PlacementStore(self.pool)
        bootstrap.load_placement(self.pool)
        self.topology.record_initial_epochs()
        self.key_normalizer = KeyNormalizer(self.pool)
        self.ids = IdRegistry(self.pool)
        self.recovery = Recovery(self.pool)
        self.clients: weakref.WeakSet[object] = weakref.WeakSet()
        """The open connections and other users of the cluster. The maintenance thread runs while there are any."""
        self._singletons: dict[Callable[[], Any], Any] = {}
        self._maintenance_thread: threading.Thread | None = None
        self._last_recovery_pid = 0
        """The id of the process that last started a recovery pass."""
        self.initial_schema = schema
        self.can_read_lock_waits: bool | None = None
        """Whether the datanode account may read the servers' lock waits; None until first needed."""
        if differences := list_schema_differences(schema, self.placement):
            log.warning(
                "%s differs from the cluster (%s); using the cluster's placement. Run `shardsql plan` to see how.",
                schema.path,
                ", ".join(differences),
            )

    @property
    def schema(self) -> Schema:
        return self.state.schema

    @property
    def placement(self) -> Placement:
        return self.state.placement

    @property
    def server_properties(self) -> ServerProperties:
        return self.state.server_properties

    def get_singleton[T](self, factory: Callable[[], T]) -> T:
        """Return this cluster's single instance from `factory`.

        Higher layers keep shared state here, such as the plan cache.
        """
        value: T = self._singletons.get(factory) or self._singletons.setdefault(factory, factory())
        return value

    def refresh_placement(self) -> Placement:
        """Read the newest placement from the datanodes, and return it."""
        return self.placement_store.refresh()

    def publish_placement(self, old: Placement, new: Placement) -> Placement:
        """Store `new` as the successor of `old`, and return it with its version."""
        return self.state.update_placement(self.placement_store.publish(old, new))

    def detect_lock_wait_access(self, datanode: str) -> None:
        """Set `can_read_lock_waits` by asking `datanode`."""
        self.can_read_lock_waits = deadlocks.can_read_lock_waits(self.pool, datanode)

    def record_lock_waits_denied(self) -> None:
        self.can_read_lock_waits = False

    def connect(self, datanode: str, found_rows: bool = False) -> ServerConnection:
        self.start_maintenance_thread()
        return self.pool.connect(datanode, found_rows)

    def create_pool(self, nonmember_datanodes: Mapping[str, Address | None]) -> ConnectionPool:
        """Return a separate pool that can also reach `nonmember_datanodes`, which the placement does not list."""
        state, placement = ClusterState(self.schema), self.placement
        state.update_placement(replace(placement, datanodes={**placement.datanodes, **nonmember_datanodes}))
        state.set_server_properties(self.server_properties)
        return ConnectionPool(state)

    def start_maintenance_thread(self) -> None:
        """Start the maintenance thread unless it is running.

        It is not running on first use, after a period without clients, or after a fork.
        """
        if not (self._maintenance_thread and self._maintenance_thread.is_alive()):
            self._maintenance_thread = threading.Thread(
                target=self._run_maintenance_loop, name="shardsql-maintenance", daemon=True
            )
            self._maintenance_thread.start()

    def _run_maintenance_loop(self) -> None:
        current_thread = threading.current_thread()
        while self._maintenance_thread is current_thread:
            time.sleep(_RECOVERY_INTERVAL)
            self._run_maintenance()
            if not self.clients:
                self._maintenance_thread = None
                self.pool.close_idle_connections()
        if self.clients:  # A client connected while this thread was exiting.
            self.start_maintenance_thread()

    def _run_maintenance(self) -> None:
        self._last_recovery_pid = os.getpid()
        try:
            self.recovery.run_recovery_pass()
            self.pool.refresh_session_defaults()
            if self.recovery.placement_versions - {self.placement.version}:
                self.placement_store.propagate(self.refresh_placement())
        except Error as error:
            log.debug("maintenance failed and will be retried: %s", error)

    def trigger_recovery(self) -> None:
        """Run a recovery pass on a new thread. Wait only briefly for it, since a datanode may be unresponsive."""
        self._last_recovery_pid = os.getpid()
        thread = threading.Thread(target=self._run_maintenance, name="shardsql-recovery", daemon=True)
        thread.start()
        run_blocking(lambda: thread.join(_RECOVERY_WAIT_TIMEOUT))

    def ensure_recovery_ran(self) -> None:
        """Run a recovery pass if this process has not yet run one.

        A short-lived process may exit before its first scheduled pass, and must still clean up after earlier processes.
        """
        if self._last_recovery_pid != os.getpid():
            self.trigger_recovery()


def open_cluster(path: str | os.PathLike[str], driver: Driver | None = None) -> Cluster:
    """Return this process's Cluster for the schema file `path`. It is reopened if the file has changed.

    `driver` overrides the driver that the file names.
    """
    return run_blocking(lambda: _open_cluster(load_schema(path), driver))


def _open_cluster(schema: Schema, driver: Driver | None) -> Cluster:
    key = str(schema.path), driver
    cluster = cached = _open_clusters.get(key)
    if cluster is None or cluster.initial_schema != schema or not (cluster.clients or _has_same_identity(cluster)):
        cluster = Cluster(schema, driver)
        latest = _open_clusters.get(key)
        if latest is not None and latest is not cached and latest.initial_schema == schema:
            cluster = latest  # Threads that start together share the first one opened.
        _open_clusters[key] = cluster
    if cluster.placement.awaits_adoption and cluster.refresh_placement().awaits_adoption:
        raise ClusterError(
            f"the databases that {schema.path} names hold tables that are not yet the cluster's;"
            " run `shardsql adopt` to audit and adopt them"
        )
    cluster.start_maintenance_thread()
    return cluster


def _has_same_identity(cluster: Cluster) -> bool:
    """Return whether the servers still hold `cluster`.

    They are not monitored after the last connection closes, and tests replace them.
    """
    placement = cluster.placement
    cluster.pool.refresh_session_defaults()
    try:
        return bool(
            cluster.pool.execute_anywhere(f"SELECT cluster FROM {placement.meta_database}.placement").value
            == placement.id
        )
    except Error:
        return False
