"""The lock that lets only one process at a time change the roles of a datanode's members."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from shardsql.admin.failover.replication_admin import ReplicationAdmin
from shardsql.cluster.locks import acquire_named_lock
from shardsql.cluster.replication.replica_set import ReplicaSet
from shardsql.errors import ClusterError


class FailoverInProgressError(ClusterError):
    """Another process is changing the datanode's roles."""


def get_failover_lock_name(replica_set: ReplicaSet) -> str:
    return f"{replica_set.schema.name}:failover:{replica_set.datanode}"


@contextmanager
def acquire_failover_lock(replica_set: ReplicaSet) -> Iterator[list[ReplicationAdmin]]:
    """Provide a ReplicationAdmin for every reachable member, each holding the lock that excludes other failovers.

    Commands use the connections that hold the locks, so a process that has lost a lock can no longer change that
    member.
    """
    replica_set.refresh_topology()
    with ExitStack() as stack:
        admins = [
            stack.enter_context(closing(ReplicationAdmin(replica_set, member))) for member in replica_set.get_states()
        ]
        admins = sorted(
            {admin.state.server_id: admin for admin in admins}.values(), key=lambda admin: admin.state.server_id
        )
        for admin in admins:
            if not acquire_named_lock(admin.connection, get_failover_lock_name(replica_set), 0):
                raise FailoverInProgressError(f"another failover of datanode {replica_set.datanode} is under way")
        epoch_number = replica_set.epoch_number
        for admin in admins:
            replica_set.update_epoch(admin.refresh_state().epochs.get(replica_set.datanode))
        if replica_set.epoch_number != epoch_number:
            raise FailoverInProgressError(f"another failover of datanode {replica_set.datanode} has just ended")
        yield admins
