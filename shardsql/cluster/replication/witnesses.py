"""The other datanodes that keep a copy of a datanode's epoch, and so can confirm or expose its primary."""

from collections.abc import Callable, Sequence
from typing import Protocol

from shardsql.cluster.replication.epochs import Epoch
from shardsql.cluster.replication.lease import Evidence, get_witness_majority
from shardsql.cluster.replication.member import Member, probe_members
from shardsql.cluster.replication.status import ServerState

MAX_WITNESSES = 3


class Witness(Protocol):
    """The members of a datanode that serves as a witness."""

    datanode: str
    members: list[Member]
    primary: Member | None
    epoch: Epoch | None

    def identify_primary(self) -> None: ...
    def get_states(self) -> dict[Member, ServerState]: ...
    def get_evidence(self) -> Evidence | None: ...
    def write_epoch(self, member: Member, epoch: Epoch, datanode: str = "", max_serial: int | None = None) -> bool: ...


class Witnesses:
    def __init__(self, datanode: str, list_witnesses: Callable[[], Sequence[Witness]]) -> None:
        self._datanode, self._list_witnesses = datanode, list_witnesses

    @property
    def count(self) -> int:
        return len(self._list_witnesses())

    def refresh(self) -> Epoch | None:
        """Ask every member of every witness for its state, and return the newest epoch that one holds."""
        witnesses = self._list_witnesses()
        probe_members(member for witness in witnesses for member in witness.members)
        records = []
        for witness in witnesses:
            witness.identify_primary()
            records += [state.epochs.get(self._datanode) for state in witness.get_states().values()]
        return max(filter(None, records), key=lambda epoch: epoch.serial, default=None)

    def get_states(self, only_confirmed: bool) -> list[ServerState]:
        """Return the last states of the witnesses' primaries.

        With `only_confirmed`, leave out a primary that could have been replaced without its replicas' saying so.
        """
        return [
            state
            for witness in self._list_witnesses()
            if (state := _get_primary_state(witness)) and (evidence := witness.get_evidence())
            if not (only_confirmed and evidence.may_be_replaced and evidence.replica_count)
            or evidence.get_replica_confirmation(require_record=False)
        ]

    def is_behind(self, epoch: Epoch, since: float) -> bool:
        """Return whether a witness that has answered after `since` lacks `epoch`, and could store it."""
        states = (state for witness in self._list_witnesses() if (state := _get_writable_state(witness)))
        return any(state.probed_at >= since and not self._has_epoch(state, epoch) for state in states)

    def publish(self, epoch: Epoch, max_serial: int | None = None) -> None:
        """Store `epoch` on each witness that lacks it, unless its record is newer than `max_serial`."""
        self.refresh()
        for witness in self._list_witnesses():
            primary, state = witness.primary, _get_writable_state(witness)
            if primary and state and not self._has_epoch(state, epoch):
                witness.write_epoch(primary, epoch, self._datanode, max_serial)
        self.refresh()

    def describe_missing_quorum(self, epoch: Epoch) -> str:
        """Return why a majority of the witnesses could still confirm a primary older than `epoch`, or "" if not."""
        witnesses = self._list_witnesses()
        missing = [
            witness.datanode
            for witness in witnesses
            if not ((state := _get_primary_state(witness)) and self._has_epoch(state, epoch))
            if not _is_unable_to_confirm(witness)
        ]
        if len(missing) < get_witness_majority(len(witnesses)):
            return ""
        return (
            f"its epoch can't be recorded on {', '.join(missing)}, where routers may still find the old primary"
            " confirmed"
        )

    def _has_epoch(self, state: ServerState, epoch: Epoch) -> bool:
        record = state.epochs.get(self._datanode)
        return record is not None and record.serial >= epoch.serial


def _get_primary_state(witness: Witness) -> ServerState | None:
    return witness.primary.state if witness.primary else None


def _get_writable_state(witness: Witness) -> ServerState | None:
    state = _get_primary_state(witness)
    return state if state and state.identity and not state.semi_sync.is_stalled else None


def _is_unable_to_confirm(witness: Witness) -> bool:
    """Return whether the witness's primary is apart from its replicas, so that `get_states` leaves it out.

    Without this, two datanodes that lose their primaries together would each wait for the other.
    """
    if (
        witness.epoch is None
        or (witness.epoch.is_risk_published and not witness.epoch.promotion_pending)
        or len(witness.members) < 2
    ):
        return False
    if state := _get_primary_state(witness):
        return state.semi_sync.is_stalled
    return len(witness.get_states()) >= max(1, witness.epoch.promotion_quorum)
