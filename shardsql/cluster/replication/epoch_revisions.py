"""The epoch that describes a primary's state, and when a change of that state needs a new revision."""

from collections.abc import Iterable
from dataclasses import replace

from shardsql.cluster.replication.epochs import Epoch
from shardsql.cluster.replication.status import ServerState
from shardsql.metadata.schema import Address


def build_epoch(address: Address, state: ServerState, number: int) -> Epoch:
    """Return the first revision of epoch `number`, whose primary has `address` and `state`."""
    semi_sync = state.semi_sync
    location = address.host, address.port, address.unix_socket
    ack_count = 0 if semi_sync.durability_risk else semi_sync.client_count
    return Epoch(number, state.server_id, *location, 0, semi_sync.durability_risk, semi_sync.required_acks, ack_count)


def revise_epoch(
    old: Epoch, previous: ServerState | None, state: ServerState, states: Iterable[ServerState], has_lease: bool
) -> Epoch | None:
    """Return the revision of `old` that records the semi-synchronous settings in `state`, or None if it has them.

    `previous` and `state` are the primary's last two states, and `states` are those of all members that responded.
    """
    semi_sync = state.semi_sync
    if semi_sync.durability_risk:  # With a risk on record, a lease shows that a quorum holds that record.
        is_published = old.is_risk_published or (old.durability_risk and has_lease)
        ack_count = 0 if is_published else max(1, old.ack_replica_count)
    else:
        ack_count = (
            semi_sync.client_count
            if _are_replicas_caught_up(previous, state, states)
            else max(old.ack_replica_count, semi_sync.client_count)
        )
    new = replace(
        old,
        durability_risk=semi_sync.durability_risk,
        required_acks=semi_sync.required_acks,
        ack_replica_count=ack_count,
        promotion_pending=False,
    )
    return None if new == old else replace(new, revision=old.revision + 1)


def _are_replicas_caught_up(previous: ServerState | None, state: ServerState, states: Iterable[ServerState]) -> bool:
    """Return whether the connected replicas have every transaction that a disconnected replica may have had."""
    if previous is None or previous.semi_sync.client_count != state.semi_sync.client_count:
        return False
    direct = [other for other in states if other.source and other.source.server_id == state.server_id]
    return sum(other.received.is_superset(previous.applied) for other in direct) >= max(1, state.semi_sync.client_count)
