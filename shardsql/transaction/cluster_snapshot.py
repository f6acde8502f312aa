"""Deciding when a transaction needs one snapshot of all datanodes, and opening it.

There are three occasions, with a function for each: START TRANSACTION WITH CONSISTENT SNAPSHOT and, at the isolation
level CLUSTER_SNAPSHOT, a transaction's first table access and a distributed read in autocommit.
"""

from collections.abc import Callable

from shardsql.cluster import snapshots
from shardsql.sql.command_parser import CLUSTER_SNAPSHOT
from shardsql.transaction.transaction import Transaction
from shardsql.transport.connection import ServerConnection


def begin_with_snapshot(transaction: Transaction, isolation: str | None, read_only: bool | None) -> None:
    """Begin `transaction` WITH CONSISTENT SNAPSHOT. As on a server, the clause needs repeatable reads."""
    if (isolation or transaction.variables.isolation) in ("REPEATABLE-READ", CLUSTER_SNAPSHOT):
        transaction.begin(CLUSTER_SNAPSHOT, read_only)
        _open_snapshot(transaction)
    else:
        transaction.begin(isolation, read_only)


def begin_table_access(transaction: Transaction) -> None:
    """Prepare `transaction` for its first statement on a table, opening a snapshot if its isolation level has one."""
    transaction.begin_table_access()
    if transaction.isolation_level == CLUSTER_SNAPSHOT:
        _open_snapshot(transaction)


def execute_distributed_read[T](transaction: Transaction, read: Callable[[bool], T], stream: bool) -> T:
    """Call `read` with `stream`. In autocommit it is a transaction, so it may need a snapshot, and then buffers."""
    if transaction.is_open or transaction.isolation_level != CLUSTER_SNAPSHOT:
        return read(stream)
    with transaction.atomic():
        _open_snapshot(transaction)
        return read(False)


def _open_snapshot(transaction: Transaction) -> None:
    """Open a snapshot on every datanode, and open it again if it shows that the set of datanodes has changed."""
    cluster = transaction.cluster
    with transaction.begin_snapshot():
        while _start_snapshot_branches(transaction) > cluster.placement.version:
            previous = cluster.placement
            if cluster.refresh_placement().datanodes.keys() == previous.datanodes.keys():
                break
            transaction.restart()


def _start_snapshot_branches(transaction: Transaction) -> int:
    """Start a branch with a snapshot on every datanode, and return the highest placement version visible in them."""
    placement, branches = transaction.cluster.placement, transaction.branches
    connections = [
        (branches.get(name) or transaction.start_branch(name)).connection for name, _ in placement.broadcast_libraries
    ]
    first_read = f"SELECT version FROM {placement.meta_database}.placement LIMIT 1"

    def build_statements(connection: ServerConnection) -> list[str]:
        return [*transaction.build_setup_statements(connection, branches[connection.datanode], ()), first_read]

    results = snapshots.open_snapshots(transaction.cluster, connections, build_statements)
    return max(int(result.value) for result in results)
