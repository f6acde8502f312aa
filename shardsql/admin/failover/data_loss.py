"""Why a promotion could lose acknowledged transactions. Each function returns an empty string if it finds no risk."""

from shardsql.admin.failover.replication_admin import ReplicationAdmin
from shardsql.cluster.replication.replica_set import ReplicaSet
from shardsql.cluster.replication.status import read_semi_sync


def describe_data_loss_risk(replica_set: ReplicaSet, replicas: list[ReplicationAdmin]) -> str:
    """Return why the reachable `replicas` may lack a transaction that the old primary confirmed."""
    risk, epoch = describe_recorded_risk(replica_set), replica_set.epoch
    if risk or epoch is None:
        return risk
    semi_sync_count = sum(
        admin.state.source is not None
        and admin.state.source.server_id == epoch.server_id
        and read_semi_sync(admin.connection).values.get("replica_enabled") == "ON"
        for admin in replicas
    )
    if semi_sync_count < (quorum := epoch.promotion_quorum):
        return (
            f"it had {epoch.ack_replica_count} semi-synchronous replicas,"
            f" of which {quorum} must answer and {semi_sync_count} do"
        )
    return replica_set.witnesses.describe_missing_quorum(epoch)


def describe_recorded_risk(replica_set: ReplicaSet) -> str:
    """Read the witnesses' epochs, and return the durability risk that the newest epoch records."""
    replica_set.read_witness_epochs()
    epoch = replica_set.epoch
    if epoch is None:
        return "nothing records whether its replication was semi-synchronous"
    return f"when it was last seen, {epoch.durability_risk}" if epoch.durability_risk else ""


def describe_missing_epoch(replica_set: ReplicaSet, new_primary: ReplicationAdmin) -> str:
    """Return a risk if `new_primary` lacks the newest record. Only with it does it have every earlier commit."""
    epoch, record = replica_set.epoch, new_primary.state.epochs.get(replica_set.datanode)
    if epoch and record and record.serial >= epoch.serial:
        return ""
    return "no replica received the record that its replication is semi-synchronous"
