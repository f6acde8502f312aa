"""The fence operations that routers need: detecting a move's fences, and removing those of an abandoned move."""

import hashlib
from contextlib import closing, suppress

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.locks import acquire_named_lock, find_lock_holder, get_cluster_lock_name
from shardsql.errors import ClusterError, Error
from shardsql.metadata.placement import Move, Placement
from shardsql.transport.connection import ServerConnection

_FENCE_LOCK_TIMEOUT = 30


def build_fenced_name(table: str) -> str:
    """Return the name that `table` has while it is fenced.

    It is a hash, since a suffix could make the name too long.
    """
    return "_fenced_" + hashlib.sha256(table.encode()).hexdigest()[:16]


def acquire_fence_lock(connection: ServerConnection, placement: Placement) -> None:
    """Make `connection` the only one that may run a move's DDL on its datanode, killing any previous lock holder.

    A dead mover's RENAME or CREATE TRIGGER may still be queued there, and must not run after the state has been read.
    """
    lock = f"{placement.name}:fence"
    if holder := find_lock_holder(connection, lock):
        with suppress(Error):  # It has just closed, or is another user's and ends with its lock_wait_timeout.
            connection.execute(connection.flavor.build_kill_statement("CONNECTION", holder))
    if not acquire_named_lock(connection, lock, _FENCE_LOCK_TIMEOUT):
        raise ClusterError(
            f"connection {holder} of an earlier move still holds the fence lock on {connection.datanode}; kill it"
        )


def build_fence_rename(connection: ServerConnection, move: Move, enable: bool) -> str:
    """Build the RENAME that sets this datanode's fences if `enable`, or else removes them.

    Return "" if none is needed.
    """
    tables = [
        (library, table)
        for fence in move.fences
        for library in fence.libraries
        if library.datanode == connection.datanode
        for table in fence.tables
    ]
    fenced = {
        (library, name)
        for library in {library for library, _ in tables}
        for (name,) in connection.execute(f"SHOW TABLES FROM `{library.database}` LIKE '\\_fenced\\_%'").rows
    }
    pairs = [
        (library.qualify_table(table), library.qualify_table(build_fenced_name(table)))
        for library, table in tables
        if ((library, build_fenced_name(table)) in fenced) != enable
    ]
    renames = [" TO ".join(pair if enable else reversed(pair)) for pair in pairs]
    return f"RENAME TABLE {', '.join(renames)}" if renames else ""


def remove_fences(connection: ServerConnection, move: Move) -> None:
    if sql := build_fence_rename(connection, move, enable=False):
        connection.execute(sql)


def abort_abandoned_move(cluster: Cluster) -> None:
    """Abort the recorded move, making the old copies available again, unless a live process holds the cluster lock."""
    with closing(cluster.pool.connect_unverified(cluster.placement.home)) as home:
        if (
            acquire_named_lock(home, get_cluster_lock_name(cluster.placement), 0)
            and cluster.refresh_placement().home == home.datanode
        ):
            abort_move(cluster)


def abort_move(cluster: Cluster) -> None:
    """Remove the fences of a move that has not switched. The caller must hold the cluster lock."""
    placement = cluster.placement
    move = placement.move
    if move is None or move.switched:
        return
    # The mover may have lost only its lock. Incrementing the version prevents it from switching.
    cluster.publish_placement(placement, placement)
    failures = []
    for datanode in move.fenced_datanodes:
        try:
            with closing(cluster.pool.connect_unverified(datanode)) as connection:
                acquire_fence_lock(connection, placement)
                connection.execute("SET sql_mode = '', lock_wait_timeout = 10")
                remove_fences(connection, move)
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
