"""Which roles a member's state allows: member of the datanode, primary, or replica that serves reads."""

from collections.abc import Collection

from shardsql.cluster.replication.member import Member
from shardsql.cluster.replication.status import ServerState
from shardsql.metadata.placement import Placement


def get_identity_error(state: ServerState, datanode: str, placement: Placement | None) -> str:
    """Return why the server with `state` is no member of `datanode`, or an empty string."""
    if state.identity is None:
        return ""
    if placement and state.identity[0] != placement.id:
        return f"holds another cluster that is also named '{placement.name}'"
    if state.identity[1] != datanode:
        return f"is a server that the cluster knows as {state.identity[1]}"
    return ""


def get_rejection_reason(
    state: ServerState, states: Collection[ServerState], member_count: int, is_outdated: bool
) -> str:
    """Return the reason that the member with `state` is not the primary, or an empty string if it can be.

    `states` are those of the members that responded, out of `member_count`. `is_outdated` means that `state` lacks the
    newest epoch number.
    """
    source = state.source
    if state.read_only:
        return "is read-only"
    if is_outdated:
        return "has been replaced by a later primary"
    if state.identity is None and any(other.identity for other in states):
        return "is empty"
    if source and source.receiver_state != "No":
        # A primary may itself replicate from its own read-only replica, or from a server outside the datanode.
        upstream = next((other for other in states if other.server_id == source.server_id), None)
        is_external = upstream is None and source.receiver_state == "Yes" and len(states) == member_count
        is_mutual = upstream and upstream.read_only and upstream.source and upstream.source.server_id == state.server_id
        return "" if is_external or is_mutual else "is a replica"
    if source and source.is_applying and not state.applied.is_superset(state.received):
        return "has yet to apply what it received as a replica"
    return ""


def get_read_exclusion_reason(member: Member, state: ServerState, max_lag: float, is_outdated: bool) -> str:
    """Return the reason that the replica `member`, whose state is `state`, can't serve reads, or an empty string."""
    source = state.source
    if state.is_status_denied:
        return "the login may not see its replication status"
    if source is None or not source.is_applying or source.receiver_state == "No" or member.lag is None:
        return f"it is not replicating{f': {source.error}' if source and source.error else ''}"
    if not source.uses_gtid:
        return "it does not replicate by GTID"
    if member.lag > max_lag:
        return "it lags by more than reads.max_lag"
    if member.is_excluded or is_outdated:
        return "it is catching up"
    return "" if member.preference.weight else "its weight is 0"
