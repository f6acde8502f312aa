"""Opening consistent snapshots on several datanodes, at a point at which no commit is partially applied.

Every cross-datanode commit writes to a decision table, so locking those tables blocks them all. The locks are write
locks, because a steady flow of commits would starve a read lock. Callers are serialized, so the commits queued behind
one pause proceed before the next.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.locks import acquire_named_lock, build_release_statement
from shardsql.cluster.pool import NO_SETTINGS
from shardsql.cluster.xa import recovery
from shardsql.cluster.xa.recovery import STALL_TIMEOUT
from shardsql.error_codes import ER_LOCK_WAIT_TIMEOUT
from shardsql.errors import Error, build_retryable_error, get_error_code
from shardsql.transport import waiting
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result

_PAUSE_TIMEOUT = 10
_DRAIN_TIMEOUT = 0.5
# Other routers' commits queue behind this wait. If this process stalls holding the locks, the server disconnects it.
_SETTINGS = {"lock_wait_timeout": "1", "wait_timeout": "3"}
_START_SNAPSHOT = ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "START TRANSACTION WITH CONSISTENT SNAPSHOT"]


def open_snapshots(
    cluster: Cluster,
    connections: Sequence[ServerConnection],
    get_statements: Callable[[ServerConnection], list[str]] = lambda _: _START_SNAPSHOT,
    writes_blocked: bool = False,
) -> list[Result]:
    """Open one consistent snapshot on `connections` with `get_statements`, and return each connection's last result.

    `writes_blocked` means that nothing can write to the relevant tables, so commits need not be paused.
    """
    with _pause_commits(cluster) if len(connections) > 1 and not writes_blocked else nullcontext():
        try:
            return _execute_on_all(connections, get_statements)
        except Error:
            for connection in connections:
                connection.close()  # It is not known which statements ran.
            raise


@contextmanager
def _pause_commits(cluster: Cluster) -> Iterator[None]:
    """Block new cross-datanode commit decisions, and wait for decided commits to complete. The body must be brief."""
    deadline = time.monotonic() + _PAUSE_TIMEOUT
    lock_name = f"{cluster.placement.name}:snapshot"
    release = f"UNLOCK TABLES;{build_release_statement(lock_name)}"
    while True:
        with ExitStack() as stack:
            connections = [
                stack.enter_context(cluster.pool.use_auxiliary(library.datanode))
                for library in cluster.placement.broadcast_libraries
            ]
            cluster.pool.apply_settings(connections[0], _SETTINGS)
            if not acquire_named_lock(connections[0], lock_name, _PAUSE_TIMEOUT):
                raise build_retryable_error("too many transactions are waiting for a snapshot of the cluster")
            paused = _lock_decision_tables(cluster, connections) and waiting.wait_until(
                partial(_is_drained, cluster, connections), _DRAIN_TIMEOUT, interval=0.0005, max_interval=_DRAIN_TIMEOUT
            )
            if paused:
                yield
            # This fails if a lock was lost, and with it the snapshot.
            _execute_on_all(
                connections, lambda connection: [release, cluster.pool.build_set_statement(connection, NO_SETTINGS)]
            )
        if paused:
            return
        _wait_for_stalled_commits(cluster, deadline)


def _execute_on_all(
    connections: Sequence[ServerConnection], get_statements: Callable[[ServerConnection], list[str]]
) -> list[Result]:
    """Execute statements on all `connections` concurrently. Every response is read before the first error is raised."""
    for connection in connections:
        connection.send(";".join(filter(None, get_statements(connection))))
    results, failures = [], []
    for connection in connections:
        try:
            results.append(connection.receive_all())
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return results


def _lock_decision_tables(cluster: Cluster, connections: Sequence[ServerConnection]) -> bool:
    lock = f"LOCK TABLES {cluster.placement.meta_database}.decisions WRITE"
    try:
        _execute_on_all(connections, lambda connection: [cluster.pool.build_set_statement(connection, _SETTINGS), lock])
    except Error as error:
        if get_error_code(error) != ER_LOCK_WAIT_TIMEOUT:
            raise
        return False
    return True


def _is_drained(cluster: Cluster, connections: Sequence[ServerConnection]) -> bool:
    """Return whether no prepared branch belongs to a decided commit. An undecided commit is blocked by the table locks.

    An application's XA transaction can be partially committed only while it is prepared on home, the first connection.
    """
    xid_lists = [
        recovery.parse_xids(cluster.pool, result.rows)
        for result in _execute_on_all(connections, lambda _: [recovery.build_xa_recover(cluster.pool)])
    ]
    branches = [*recovery.filter_router_xids(cluster.pool, xids) for xids in xid_lists]
    if recovery.filter_application_xids(cluster.pool, xid_lists[0]) or {xid.first_datanode for xid in branches} - {
        connection.datanode for connection in connections
    }:
        return False
    return not any(
        recovery.is_any_committed(
            cluster.pool, connection, [xid.transaction for xid in branches if xid.first_datanode == connection.datanode]
        )
        for connection in connections
    )


def _wait_for_stalled_commits(cluster: Cluster, deadline: float) -> None:
    """Wait until `deadline` for the commits in progress to end. No lock is held, so other commits proceed meanwhile."""
    start_time, stalled = time.monotonic(), _list_pending_commits(cluster)
    while stalled and time.monotonic() < deadline:
        cluster.recovery.run_recovery_pass()
        waiting.sleep(0.05)
        stalled &= _list_pending_commits(cluster)
        if time.monotonic() - start_time >= STALL_TIMEOUT:
            # Recovery ignores a router that stalled before preparing a branch, but it blocks this pause.
            for datanode, commit in stalled:
                if isinstance(commit, str):
                    recovery.abort_undecided(cluster.pool, datanode, commit)
    if time.monotonic() > deadline:
        raise build_retryable_error(
            "a commit in doubt keeps the cluster from taking a snapshot (see `shardsql status`)"
        )


def _list_pending_commits(cluster: Cluster) -> set[tuple[str, str | recovery.Xid | recovery.RawXid]]:
    """Return each datanode's uncommitted decisions and prepared branches."""
    pending: set[tuple[str, str | recovery.Xid | recovery.RawXid]] = set()
    for datanode in cluster.placement.datanodes:
        xids = recovery.list_all_xids(cluster.pool, datanode)
        pending.update((datanode, xid) for xid in recovery.filter_router_xids(cluster.pool, xids))
        if datanode == cluster.placement.home:
            pending.update((datanode, xid) for xid in recovery.filter_application_xids(cluster.pool, xids))
        pending.update((datanode, name) for name in recovery.list_undecided(cluster.pool, datanode))
    return pending
