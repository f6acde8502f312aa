"""Inspects the named lock on the home datanode that serializes DDL, moves and adoption."""

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.locks import build_holder_query, get_cluster_lock_name


def is_cluster_locked(cluster: Cluster) -> bool:
    """Return whether a live process holds the lock under which definitions and libraries change."""
    placement = cluster.placement
    return cluster.pool.execute(placement.home, build_holder_query(get_cluster_lock_name(placement))).value is not None
