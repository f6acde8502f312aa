"""Choosing which replica serves a read."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Sequence

from shardsql.cluster.replication.member import Member
from shardsql.metadata.schema import Balancer

ReplicaSelector = Callable[[Sequence[Member], int, str], Member]
"""Selects a replica, given the eligible replicas, the number of reads so far and the statement's key."""


def select_round_robin(replicas: Sequence[Member], read_count: int, key: str) -> Member:
    return replicas[read_count % len(replicas)]


def select_weighted(replicas: Sequence[Member], read_count: int, key: str) -> Member:
    cumulative_weights = list(itertools.accumulate(replica.preference.weight for replica in replicas))
    return replicas[bisect.bisect(cumulative_weights, read_count % cumulative_weights[-1])]


def select_least_connections(replicas: Sequence[Member], read_count: int, key: str) -> Member:
    """Select the replica with the fewest of this process's active statements and transactions. Ties go round robin."""
    first = read_count % len(replicas)
    return min((*replicas[first:], *replicas[:first]), key=Member.count_active_readers)


def select_fastest(replicas: Sequence[Member], read_count: int, key: str) -> Member:
    return min(replicas, key=lambda replica: replica.response_time)


def select_by_hash(replicas: Sequence[Member], read_count: int, key: str) -> Member:
    """Select by rendezvous hashing of `key`.

    When a replica leaves, only its keys move, so the others' caches stay warm.
    """
    return max(replicas, key=lambda replica: hashlib.blake2s(f"{replica.key} {key}".encode(errors="replace")).digest())


BALANCERS: dict[Balancer, ReplicaSelector] = {
    "round_robin": select_round_robin,
    "weighted": select_weighted,
    "least_connections": select_least_connections,
    "fastest": select_fastest,
    "hash": select_by_hash,
}
