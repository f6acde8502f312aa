"""Making a member a replica of the current primary, during a failover or after it has missed one."""

from shardsql.admin.failover.failover_lock import acquire_failover_lock
from shardsql.admin.failover.replication_admin import ReplicationAdmin
from shardsql.cluster.replication.replica_set import ReplicaSet
from shardsql.errors import ClusterError, Error, get_error_message


def make_replica(admin: ReplicationAdmin, primary: ReplicationAdmin, semi_sync: bool, is_consistent: bool) -> None:
    """Make the member of `admin` a replica of `primary`.

    Unless `is_consistent`, it may be a former primary that has diverged, so it is fenced and its history is checked
    first.
    """
    if not is_consistent:
        if not admin.state.read_only:
            admin.fence_primary()
        if not primary.has_all_transactions_of(admin):
            raise ClusterError(
                f"{admin.address} has transactions that the primary, {primary.address}, lacks;"
                " it is now read-only, and must be rebuilt from a copy of the primary"
            )
    if admin.state.source is None:
        admin.set_semi_sync(source_enabled=0, replica_enabled=int(semi_sync))
    admin.replicate_from(primary)


def find_detached_members(replica_set: ReplicaSet) -> list[str]:
    """Return the addresses of members that missed a promotion and follow neither the primary nor its replicas."""
    states, primary = replica_set.get_states(), replica_set.primary
    if primary not in states or not replica_set.epoch_number:
        return []
    sources = {state.server_id for member, state in states.items() if state.source or member is primary}
    endpoint = primary.address.host, primary.address.port
    return [
        str(member.address)
        for member, state in states.items()
        if state.identity
        and not state.is_status_denied
        and replica_set.get_epoch_number(state) < replica_set.epoch_number
        if not (
            state.source and (state.source.server_id in sources or (state.source.host, state.source.port) == endpoint)
        )
    ]


def rejoin_members(replica_set: ReplicaSet) -> tuple[list[str], list[str]]:
    """Make the detached members read-only replicas.

    Return the addresses that rejoined, and the errors of the others.
    """
    joined, problems = [], []
    with acquire_failover_lock(replica_set) as admins:
        primary = next((admin for admin in admins if admin.member is replica_set.primary), None)
        if primary is None:
            raise replica_set.primary.error if replica_set.primary else replica_set.primary_error
        detached = find_detached_members(replica_set)
        for admin in (admin for admin in admins if str(admin.address) in detached):
            try:
                make_replica(
                    admin, primary, bool(replica_set.epoch and replica_set.epoch.required_acks), is_consistent=False
                )
                admin.wait_until_following(primary.refresh_state().applied)
                joined.append(str(admin.address))
            except Error as error:
                problems.append(get_error_message(error))
    return joined, problems
