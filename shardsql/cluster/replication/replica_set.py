"""The replication topology of a datanode: its current primary, and the replicas that can serve reads.

There is no monitoring thread. A caller refreshes the topology in the background when it is due, and waits for the
refresh when the topology has expired.
"""

import itertools
import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

from shardsql.cluster.replication import epochs
from shardsql.cluster.replication.durability import confirm_replication
from shardsql.cluster.replication.epoch_revisions import build_epoch, revise_epoch
from shardsql.cluster.replication.epochs import Epoch
from shardsql.cluster.replication.lease import LEASE_SECONDS, Evidence
from shardsql.cluster.replication.member import Member, open_probe_connection, probe_members
from shardsql.cluster.replication.roles import get_identity_error, get_read_exclusion_reason, get_rejection_reason
from shardsql.cluster.replication.status import ServerState
from shardsql.cluster.replication.witnesses import MAX_WITNESSES, Witnesses
from shardsql.cluster.state import ClusterState
from shardsql.error_codes import CR_CONN_HOST_ERROR
from shardsql.errors import ClusterError, Error, OperationalError, get_error_message
from shardsql.metadata.catalog import quote_ident
from shardsql.metadata.placement import build_meta_database_name
from shardsql.metadata.schema import Address, MemberPreference, Schema
from shardsql.transport import waiting

log = logging.getLogger("shardsql")

REFRESH_INTERVAL = 0.5


class ReadRotation(NamedTuple):
    """The replicas that are eligible for reads."""

    replicas: Sequence[Member]
    version: int
    """The oldest placement version among the replicas."""


class ReplicaSetDirectory(Protocol):
    """What a replica set needs from the topology of the whole cluster."""

    def get_configured_address(self, datanode: str) -> Address: ...
    def get_replica_set(self, datanode: str) -> ReplicaSet: ...


class ReplicaSet:
    """The servers of one datanode, and this process's view of their roles."""

    def __init__(self, cluster_state: ClusterState, directory: ReplicaSetDirectory, datanode: str) -> None:
        self._cluster_state, self._directory, self.datanode = cluster_state, directory, datanode
        self.meta = quote_ident(build_meta_database_name(self.schema.name))
        self.members: list[Member] = []
        self.primary: Member | None = None
        """The current primary. An unresponsive primary keeps the role until another is found."""
        self.primary_error: Error = self.build_switchover_error()
        """The reason that there is no primary."""
        self.epoch: Epoch | None = None
        self.epoch_number = 0
        """The number of `epoch`, or 0 without one."""
        self.rotation = ReadRotation((), 0)
        self.read_counter = itertools.count()
        self.next_refresh = self.expires_at = 0.0
        self._last_served = time.monotonic()
        self.witnesses = Witnesses(datanode, self._list_other_datanodes)
        self._unconfirmed: tuple[float, str] | None = None
        """Since when the primary has had no lease, and why."""
        self._previous_state: ServerState | None = None
        """The primary's state at the previous refresh."""
        self._update_members()

    @property
    def schema(self) -> Schema:
        return self._cluster_state.schema

    def schedule_refresh(self) -> None:
        """Refresh the topology: in the background, or synchronously if it has expired.

        Call this once `next_refresh` has passed.
        """
        now = time.monotonic()
        if now > self.expires_at:
            self.refresh_topology()
        else:
            self.next_refresh = min(now + REFRESH_INTERVAL, self.expires_at)
            threading.Thread(target=self.refresh_topology, name="shardsql-members", daemon=True).start()

    def refresh_topology(self) -> None:
        """Probe the members, identify the primary, update the read rotation and record any new epoch."""
        start_time = time.monotonic()
        probe_members(self.members)
        self.identify_primary()
        if not self._is_topology_complete():
            self._cluster_state.reload_schema()
            self.read_witness_epochs()
            if new := self._update_members():
                probe_members(new)
            self.identify_primary()
        self._update_rotation()
        self._renew_lease()
        self.expires_at = max(self.expires_at, start_time + LEASE_SECONDS)
        self.next_refresh = min(time.monotonic() + REFRESH_INTERVAL, self.expires_at)
        if (
            (epoch := self._get_pending_epoch())
            and self._may_record()
            and self.primary
            and self.write_epoch(self.primary, epoch)
        ):
            self.update_epoch(epoch)
            self.witnesses.publish(epoch)
            self._renew_lease()
        elif self.epoch and not self.epoch.promotion_pending and self.witnesses.is_behind(self.epoch, since=start_time):
            self.witnesses.publish(self.epoch)

    def wait_for_lease(self, member: Member) -> None:
        """Wait until `member` has a lease or is no longer the primary. Raise after `timeouts.connect` without one."""
        while self.primary is member and time.monotonic() > member.lease_expiry:
            self.refresh_topology()
            if self._unconfirmed and self.primary is member:
                since, reason = self._unconfirmed
                if time.monotonic() > since + self.schema.timeouts.connect:
                    raise OperationalError(
                        CR_CONN_HOST_ERROR,
                        f"datanode {self.datanode} ({member.address}): {reason}; if its replicas are gone for good,"
                        " remove them from the schema file and turn semi-synchronous replication off",
                    )
                waiting.sleep(0.05)

    def get_expected_primary(self) -> Member:
        """Return the primary; without one, the member that the epoch or else the schema file names as primary."""
        return self.primary or self.get_recorded_primary() or self.members[0]

    def find_primary(self) -> Member:
        """Return the primary.

        Wait up to the connect timeout for a switchover in progress, or for an unresponsive primary to recover or be
        replaced.
        """
        if time.monotonic() > self.next_refresh:
            self.schedule_refresh()
        if primary := self._get_leased_primary():
            return primary
        deadline = time.monotonic() + self.schema.timeouts.connect
        while True:
            self.refresh_topology()
            if primary := self._get_leased_primary():
                return primary
            primary = self.primary
            expected = primary or self.get_recorded_primary() or self.members[0]
            # A primary being demoted closes client connections, so it may only have missed one probe.
            is_alive = expected.state or time.monotonic() - expected.last_response_at < REFRESH_INTERVAL
            switching = is_alive and not isinstance(self.primary_error, ClusterError)
            wait_deadline = self._last_served + self.schema.timeouts.connect if switching else deadline
            if not (switching or expected.is_hung) or time.monotonic() > wait_deadline:
                raise type(error := primary.error if primary else self.primary_error)(*error.args)
            waiting.sleep(0.05)

    def _get_leased_primary(self) -> Member | None:
        if (primary := self.primary) and primary.state:
            self.wait_for_lease(primary)
            if self.primary is primary:
                return primary
        return None

    def build_switchover_error(self) -> Error:
        return OperationalError(CR_CONN_HOST_ERROR, f"datanode {self.datanode} is changing its primary")

    def get_recorded_primary(self) -> Member | None:
        """Return the member that the newest epoch names as primary."""
        if (epoch := self.epoch) is None:
            return None
        matches = (member for member in self.members if member.state and member.state.server_id == epoch.server_id)
        location = epoch.unix_socket or f"{epoch.host}:{epoch.port}"
        return next(matches, None) or next((member for member in self.members if str(member.address) == location), None)

    def get_epoch_number(self, state: ServerState) -> int:
        """Return this datanode's epoch number as stored in `state`, or 0."""
        epoch = state.epochs.get(self.datanode)
        return epoch.number if epoch else 0

    def _is_outdated(self, state: ServerState) -> bool:
        return self.get_epoch_number(state) < self.epoch_number

    def get_states(self) -> dict[Member, ServerState]:
        """Return the state of each member that responded."""
        return {member: state for member in self.members if (state := member.state)}

    def update_epoch(self, epoch: Epoch | None) -> None:
        """Use `epoch` if it is newer than the known one."""
        if epoch and (self.epoch is None or epoch.serial > self.epoch.serial):
            self.epoch, self.epoch_number = epoch, epoch.number

    def exclude_from_reads(self, member: Member) -> None:
        """Remove `member` from the read rotation until it has caught up."""
        member.is_excluded = True
        replicas, version = self.rotation
        self.rotation = ReadRotation([other for other in replicas if other is not member], version)

    def _update_members(self) -> list[Member]:
        """Update the members from the schema file, plus a recorded primary that the file doesn't list.

        Return the new members.
        """
        schema, first = self.schema, self._directory.get_configured_address(self.datanode)
        node = schema.datanodes.get(self.datanode)
        existing = {member.address: member for member in self.members}
        addresses = [first, *(node.replicas if node else ())]
        if (
            (epoch := self.epoch)
            and epoch.number
            and not ((member := self.get_recorded_primary()) and member.address in addresses)
        ):
            addresses.append(replace(first, host=epoch.host, port=epoch.port, unix_socket=epoch.unix_socket))
        self.members = [
            existing.get(address) or Member(schema, self.datanode, address) for address in dict.fromkeys(addresses)
        ]
        for member in self.members:
            member.preference = node.preferences.get(member.address, MemberPreference()) if node else MemberPreference()
        return [member for member in self.members if member.address not in existing]

    def _is_topology_complete(self) -> bool:
        """Return whether the members' states rule out an unknown promotion, so that no witness need be asked."""
        states, primary = self.get_states(), self.primary
        if primary not in states or len(states) < len(self.members):
            return False
        evidence = self.get_evidence()
        is_followed = any(state.is_receiving_from(states[primary]) for state in states.values())
        return is_followed and evidence is not None and bool(evidence.get_replica_confirmation())

    def get_evidence(self) -> Evidence | None:
        """Return what the members last said about the primary, or None if there is no primary."""
        primary = self.primary
        if primary is None or primary.last_state is None:
            return None
        replicas = [state for member, state in self.get_states().items() if member is not primary]
        return Evidence(self.datanode, primary.last_state, self.epoch, replicas, len(self.members) - 1)

    def _get_confirmation_time(self, evidence: Evidence, require_record: bool = True) -> float:
        # A promotion may pass over a witness whose own primary is away, so that witness must be confirmed too.
        states = self.witnesses.get_states(only_confirmed=evidence.may_be_replaced and evidence.replica_count > 0)
        return max(
            evidence.get_replica_confirmation(require_record),
            evidence.get_witness_confirmation(states, self.witnesses.count, require_record),
        )

    def _renew_lease(self) -> None:
        primary, evidence = self.primary, self.get_evidence()
        if primary is None or evidence is None:
            return
        reason = self._find_durability_gap(primary, evidence)
        if reason or evidence.primary is primary.last_state:  # Otherwise a concurrent refresh has newer evidence.
            primary.lease_expiry = 0.0 if reason else self._get_confirmation_time(evidence) + LEASE_SECONDS
        if primary.lease_expiry > (now := time.monotonic()):
            self._unconfirmed = None
        else:
            reason = reason or "neither its replicas nor other datanodes confirm that it is still the primary"
            self._unconfirmed = self._unconfirmed[0] if self._unconfirmed else now, reason

    def _find_durability_gap(self, primary: Member, evidence: Evidence) -> str:
        """Return why a promotion could lose what `primary` shows or acknowledges although the epoch allows one."""
        semi_sync = evidence.primary.semi_sync
        if not evidence.is_protected:
            return ""
        if semi_sync.durability_risk:
            return f"{semi_sync.durability_risk}, and neither its replicas nor other datanodes can be told"
        if not semi_sync.acknowledged_count:
            try:
                with open_probe_connection(self.schema, self.datanode, primary.address) as connection:
                    confirm_replication(connection, self.meta)
            except Error:
                return "no replica has acknowledged a commit since it started"
        return ""

    def _may_record(self) -> bool:
        """Return whether the primary is confirmed. A write on a replaced one would keep it from rejoining."""
        evidence = self.get_evidence()
        if evidence is None:
            return False
        return self._get_confirmation_time(evidence, require_record=False) + LEASE_SECONDS > time.monotonic()

    def identify_primary(self) -> None:
        for member, state in self.get_states().items():
            if problem := get_identity_error(state, self.datanode, self._cluster_state.find_placement()):
                member.mark_unavailable(
                    ClusterError(f"datanode {self.datanode} ({member.address}) {problem}; check its URL")
                )
            else:
                self.update_epoch(state.epochs.get(self.datanode))
        states, current = self.get_states(), self.primary
        rejections = {
            member: get_rejection_reason(state, states.values(), len(self.members), self._is_outdated(state))
            for member, state in states.items()
        }
        # Two files may have different names for one server.
        candidates = list({states[m].server_id: m for m in reversed(states) if not rejections[m]}.values())
        if len(candidates) == 1:
            self.primary, self._last_served = candidates[0], time.monotonic()
            self.primary_error = self.build_switchover_error()
            if current and current is not candidates[0]:
                log.warning("datanode %s: the primary is now %s", self.datanode, candidates[0].address)
        elif candidates:
            addresses = " and ".join(str(member.address) for member in reversed(candidates))
            self.primary = None
            self.primary_error = ClusterError(
                f"datanode {self.datanode} has {len(candidates)} writable members, {addresses},"
                f" and nothing to choose between"
                " them; make all but the true primary read-only"
            )
        elif (
            current in states
            or current not in self.members
            or (self.epoch_number and self.get_recorded_primary() is not current)
            or not current
        ):
            self.primary, self.primary_error = None, self._build_no_primary_error(rejections)

    def _build_no_primary_error(self, rejections: dict[Member, str]) -> Error:
        expected = self.get_recorded_primary() or self.members[0]
        if expected not in rejections and not expected.is_unreachable:
            return expected.error
        reasons = [f"{member.address} {rejections.get(member, 'does not answer')}" for member in self.members]
        return OperationalError(CR_CONN_HOST_ERROR, f"datanode {self.datanode} has no primary: {'; '.join(reasons)}")

    def _update_rotation(self) -> None:
        primary, states = self.primary, self.get_states()
        primary_state = states.get(primary) if primary else None
        for member, state in states.items():
            member.update_lag(state, primary_state)
        eligible = [member for member in states if not self.get_exclusion_reason(member)]
        self.rotation = ReadRotation(eligible, min((states[member].version for member in eligible), default=0))

    def get_exclusion_reason(self, member: Member) -> str:
        """Return the reason that `member` can't serve replica reads, or an empty string if it can."""
        state = member.state
        if state is None:
            return get_error_message(member.error)
        if member is self.primary:
            return "it is the primary"
        return get_read_exclusion_reason(member, state, self.schema.reads.max_lag, self._is_outdated(state))

    def _get_pending_epoch(self) -> Epoch | None:
        """Return the epoch to record after an external promotion or a change in semi-synchronous settings, or None."""
        primary, old, previous = self.primary, self.epoch, self._previous_state
        state = self._previous_state = primary.state if primary else None
        if not (primary and state and state.identity) or state.semi_sync.is_stalled:
            return None
        if len(self.members) < 2 and not (old and not old.is_risk_published and state.semi_sync.durability_risk):
            return None
        if old is None:
            return build_epoch(primary.address, state, int(primary is not self.members[0]))
        if old.server_id != state.server_id:
            return build_epoch(primary.address, state, old.number + 1)
        return revise_epoch(old, previous, state, self.get_states().values(), primary.lease_expiry > time.monotonic())

    def _list_other_datanodes(self) -> list[ReplicaSet]:
        placement = self._cluster_state.find_placement()
        names = placement.datanodes if placement else self.schema.datanodes
        witnesses = []
        for name in sorted(set(names) - {self.datanode})[:MAX_WITNESSES]:
            with suppress(Error):
                witnesses.append(self._directory.get_replica_set(name))
        return witnesses

    def read_witness_epochs(self) -> None:
        """Update the epoch from the copies on other datanodes."""
        self.update_epoch(self.witnesses.refresh())

    def write_epoch(self, member: Member, epoch: Epoch, datanode: str = "", max_serial: int | None = None) -> bool:
        """Write the epoch of `datanode`, by default this one, on `member`. Return whether that was acknowledged."""
        datanode = datanode or self.datanode
        try:
            with open_probe_connection(self.schema, member.datanode, member.address) as connection:
                epochs.write_epoch(connection, self.meta, datanode, epoch, max_serial=max_serial)
        except Error as error:
            log.debug("could not record the epoch of %s: %s", datanode, error)
            return False
        return True
