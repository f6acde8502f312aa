"""Which replicas may be promoted, and in which order."""

from collections.abc import Callable

from shardsql.admin.failover.replication_admin import ReplicationAdmin
from shardsql.errors import ClusterError


def list_candidates(
    datanode: str,
    replicas: list[ReplicationAdmin],
    target: str | None,
    is_suitable: Callable[[ReplicationAdmin], bool] = lambda _: True,
) -> list[ReplicationAdmin]:
    """Return the `replicas` that may be promoted, in order of preference, or raise ClusterError if there is none.

    `target` is the address of the only replica to consider, or None for all.
    """
    exclusions = {
        admin: _get_exclusion_reason(admin, target) or ("" if is_suitable(admin) else "is not applying")
        for admin in replicas
    }
    eligible = [admin for admin in replicas if not exclusions[admin] and target in (None, str(admin.address))]
    if not eligible:
        requested = [admin for admin in replicas if target in (None, str(admin.address))]
        reasons = "; ".join(f"{admin.address} {exclusions[admin]}" for admin in requested)
        default_reason = f"{target} is not a replica that answers" if target else "no replica answers"
        raise ClusterError(f"datanode {datanode} has no replica to promote: {reasons or default_reason}")
    return sorted(eligible, key=_rank_candidate)


def _get_exclusion_reason(admin: ReplicationAdmin, target: str | None) -> str:
    state = admin.state
    if not (state.is_promotable and state.source and state.source.uses_gtid):
        return "needs GTID replication, the binary log and log_replica_updates"
    return "" if admin.member.preference.priority or target else "has priority 0"


def _rank_candidate(admin: ReplicationAdmin) -> tuple[bool, int, int]:
    state = admin.state
    return bool(state.source and state.source.delay), admin.member.preference.priority, state.server_id
