"""Deciding until when a router may use a primary, from what other servers have said about it.

A promotion changes a quorum of the replicas and of the witnesses, and then waits for LEASE_SECONDS before its winner
takes a write. Each set of servers that is accepted here overlaps those quorums. So if such a set knew of no promotion
at some moment, the primary is the only writable member for LEASE_SECONDS after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shardsql.cluster.replication.epochs import Epoch
from shardsql.cluster.replication.status import ServerState

LEASE_SECONDS = 1.5


def get_witness_majority(witness_count: int) -> int:
    return witness_count // 2 + 1


@dataclass(frozen=True, slots=True)
class Evidence:
    """A primary's state, the newest epoch known of its datanode, and the other members' answers."""

    datanode: str
    primary: ServerState
    epoch: Epoch | None
    replicas: Sequence[ServerState]
    replica_count: int
    """The number of other members that the schema lists, including those that did not answer."""

    @property
    def is_protected(self) -> bool:
        """Whether the epoch allows a promotion without `--accept-data-loss`."""
        return self.epoch is not None and not self.epoch.durability_risk

    @property
    def may_be_replaced(self) -> bool:
        """Whether some quorum of servers may still allow a promotion without `--accept-data-loss`."""
        return self.epoch is not None and not self.epoch.is_risk_published

    def get_replica_confirmation(self, require_record: bool = True) -> float:
        """Return the time at which the replicas ruled out a promotion, or 0."""
        replicas = self._filter_current(self.replicas) if require_record else self.replicas
        epoch = self.epoch
        if len(replicas) == self.replica_count >= max(1, epoch.ack_replica_count if epoch else 0):
            return min(state.probed_at for state in replicas)
        followers = [state for state in replicas if state.is_receiving_from(self.primary)]
        if epoch is None or epoch.is_risk_published:
            return _get_quorum_time(followers, 1)
        if epoch.durability_risk:  # A promotion that has seen only an earlier record may need none of these followers.
            return 0.0
        followers = [state for state in followers if state.semi_sync.is_acknowledging]
        return _get_quorum_time(followers, max(1, epoch.ack_replica_count - epoch.promotion_quorum + 1))

    def get_witness_confirmation(
        self, witnesses: Sequence[ServerState], witness_count: int, require_record: bool = True
    ) -> float:
        """Return the time at which `witnesses`, of `witness_count` in all, ruled out a promotion, or 0."""
        voter_kinds = bool(witness_count) + bool(self.replica_count)
        if voter_kinds < (1 if self.may_be_replaced else 2):
            # There is nobody to ask; or only `--accept-data-loss` replaces it, and one failure must not stop it.
            return self.primary.probed_at
        states = self._filter_current(witnesses) if require_record else witnesses
        return _get_quorum_time(states, get_witness_majority(witness_count))

    def _filter_current(self, states: Sequence[ServerState]) -> list[ServerState]:
        """Return the states that count. For an asynchronous primary, they must hold the record that says so."""
        if (
            self.epoch is None
            or self.epoch.is_risk_published
            or not (self.epoch.durability_risk or self.primary.semi_sync.durability_risk)
        ):
            return list(states)
        serial = self.epoch.serial
        return [state for state in states if (record := state.epochs.get(self.datanode)) and record.serial >= serial]


def _get_quorum_time(states: Sequence[ServerState], quorum: int) -> float:
    times = sorted((state.probed_at for state in states), reverse=True)
    return times[quorum - 1] if len(times) >= quorum else 0.0
