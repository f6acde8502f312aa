"""Makes a replica the primary: by a planned switchover if the old primary is reachable, or else by a promotion."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

from shardsql.admin.failover.candidates import list_candidates
from shardsql.admin.failover.data_loss import describe_data_loss_risk, describe_missing_epoch, describe_recorded_risk
from shardsql.admin.failover.failover_lock import acquire_failover_lock
from shardsql.admin.failover.rejoin import make_replica
from shardsql.admin.failover.replication_admin import FOLLOW_SECONDS, ReplicationAdmin
from shardsql.admin.failover.replication_preflight import find_replication_obstacle
from shardsql.cluster.replication import epochs
from shardsql.cluster.replication.epoch_revisions import build_epoch
from shardsql.cluster.replication.epochs import Epoch
from shardsql.cluster.replication.lease import LEASE_SECONDS
from shardsql.cluster.replication.replica_set import ReplicaSet
from shardsql.cluster.replication.status import GtidSet, read_semi_sync
from shardsql.errors import ClusterError, Error, get_error_message
from shardsql.transport.waiting import map_in_parallel, wait_until

_PUBLISH_TIMEOUT = 5.0
_DRAIN_TIMEOUT = 1.0
"""Seconds for open transactions to get a retryable error from the read-only primary, before they are killed."""


@dataclass
class FailoverResult:
    """The result of a failover."""

    primary: str
    previous: str
    epoch: int
    planned: bool
    repointed_replicas: list[str] = field(default_factory=list)
    """The members that were configured to replicate from the new primary."""
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Why members that were replicating, or were the primary, could not follow the new primary."""


def fail_over(
    replica_set: ReplicaSet,
    *,
    target: str | None = None,
    accept_data_loss: bool = False,
    timeout: float = 30,
    is_still_needed: Callable[[], bool] = lambda: True,
) -> FailoverResult | None:
    """Make `target`, or the best replica, the primary of `replica_set`.

    `timeout` limits the wait for it to catch up. `is_still_needed` is called once the failover lock is held; if it
    returns False, nothing changes and the result is None.
    """
    if len(replica_set.members) < 2:
        raise ClusterError(f"datanode {replica_set.datanode} has no replicas in {replica_set.schema.path}")
    if target and target not in (str(member.address) for member in replica_set.members):
        addresses = ", ".join(str(member.address) for member in replica_set.members)
        raise ClusterError(f"{target} is not a member of datanode {replica_set.datanode}, which has {addresses}")
    with acquire_failover_lock(replica_set) as admins:
        return (
            _Failover(replica_set, admins, target, accept_data_loss, timeout).execute() if is_still_needed() else None
        )


class _Failover:
    def __init__(
        self,
        replica_set: ReplicaSet,
        admins: list[ReplicationAdmin],
        target: str | None,
        accept_data_loss: bool,
        timeout: float,
    ):
        self.replica_set, self.admins, self.target = replica_set, admins, target
        self.accept_data_loss, self.timeout = accept_data_loss, timeout
        self.old_member = replica_set.get_expected_primary()
        self.old_primary = next((admin for admin in admins if admin.member is self.old_member), None)
        self.replicas = [admin for admin in admins if admin is not self.old_primary and admin.state.source]
        self.warnings: list[str] = []
        self.required_acks = replica_set.epoch.required_acks if replica_set.epoch else 0
        self.failures: list[str] = []

    def execute(self) -> FailoverResult:
        replica_set, old_primary, epoch = self.replica_set, self.old_primary, self.replica_set.epoch
        if isinstance(replica_set.primary_error, ClusterError) and not replica_set.primary:
            raise replica_set.primary_error
        if old_primary is None and not self.old_member.is_unreachable:
            raise self.old_member.error
        if self.admins and not any(admin.state.identity for admin in self.admins):
            raise ClusterError(f"datanode {replica_set.datanode} holds no part of the cluster yet; connect to it first")
        if unprivileged := [admin for admin in self.admins if admin.state.is_status_denied]:
            raise ClusterError(f"the login may not see the replication status of {unprivileged[0].address}")
        if old_primary and epoch and epoch.promotion_pending and old_primary.state.read_only:
            return self._finish_promotion(old_primary, epoch, planned=False)
        if old_primary and old_primary.state.source and replica_set.primary is None:
            raise ClusterError(f"{replica_set.primary_error.args[-1]}; make the true primary writable")
        for admin in self.replicas:
            # A restart can leave one writable, and routers would mistake it for a primary once it stops replicating.
            if not admin.state.read_only:
                admin.set_read_only(True)
        with ExitStack() as rollback:
            new_primary = self._switch_over(old_primary, rollback) if old_primary else self._prepare_promotion(rollback)
            new_epoch = self._begin_epoch(new_primary, rollback)
        return self._finish_promotion(new_primary, new_epoch, planned=old_primary is not None)

    def _switch_over(self, old_primary: ReplicationAdmin, rollback: ExitStack) -> ReplicationAdmin:
        """Make the reachable `old_primary` read-only, and return a replica that has applied all its transactions.

        Writes pause once it is read-only, so the replica first catches up as far as it can.
        """
        new_primary = list_candidates(
            self.replica_set.datanode,
            self.replicas,
            self.target,
            lambda admin: admin.state.source is not None and admin.state.source.is_applying,
        )[0]
        self._wait_for_position(new_primary, old_primary.refresh_state().applied)
        self._check_followers(new_primary)
        self.required_acks = read_semi_sync(old_primary.connection).required_acks
        if not old_primary.state.read_only:
            rollback.callback(_try_to_make_writable, old_primary)
        old_primary.set_read_only(True)
        wait_until(lambda: not self._is_draining(old_primary), _DRAIN_TIMEOUT)
        old_primary.kill_clients_and_wait()  # On MariaDB a privileged client could still write.
        self._wait_for_position(new_primary, old_primary.refresh_state().applied)
        return new_primary

    def _check_followers(self, new_primary: ReplicationAdmin) -> None:
        """Raise, before any role changes, if a member would be unable to replicate from `new_primary`."""
        for admin in self.admins:
            is_repointed = admin is self.old_primary or (
                admin in self.replicas and not self._is_chained(admin, new_primary)
            )
            if (
                is_repointed
                and admin is not new_primary
                and (obstacle := find_replication_obstacle(admin, new_primary))
            ):
                raise ClusterError(
                    f"{admin.address} could not replicate from {new_primary.address}: {obstacle}; no role was changed"
                )

    def _is_chained(self, admin: ReplicationAdmin, new_primary: ReplicationAdmin) -> bool:
        """Return whether `admin` follows another replica, and so keeps its source."""
        relays = {other.state.server_id for other in self.admins if other is not new_primary and other.state.source}
        return admin.state.source is not None and admin.state.source.server_id in relays

    @staticmethod
    def _is_draining(old_primary: ReplicationAdmin) -> bool:
        time.sleep(0.11)  # InnoDB refreshes its transaction list only after 0.1 s without a read.
        return old_primary.has_open_transactions()

    def _prepare_promotion(self, rollback: ExitStack) -> ReplicationAdmin:
        if self.replica_set.epoch:  # This shows which witnesses can be written to.
            self.replica_set.witnesses.publish(self.replica_set.epoch)
        risk = self._accept_risk(describe_data_loss_risk(self.replica_set, self.replicas))
        list_candidates(self.replica_set.datanode, self.replicas, self.target)
        for admin in self.replicas:
            if admin.state.source and admin.state.source.receiver_state != "No":
                rollback.callback(_execute_ignoring_errors, admin, "START REPLICA IO_THREAD")
        # With no replica to acknowledge it, the old primary can confirm no more commits, even if it is only paused.
        map_in_parallel(ReplicationAdmin.stop_receiver, self.replicas)
        new_primary = self._choose_new_primary()
        for admin in self.replicas:  # The last that they received may say that the primary became asynchronous.
            self.replica_set.update_epoch(admin.refresh_state().epochs.get(self.replica_set.datanode))
        if risk := risk or self._accept_risk(
            describe_recorded_risk(self.replica_set) or describe_missing_epoch(self.replica_set, new_primary)
        ):
            self.warnings.append(f"acknowledged transactions may have been lost: {risk}")
        return new_primary

    def _accept_risk(self, risk: str) -> str:
        """Return `risk`. Raise if there is one and `--accept-data-loss` was not given."""
        if risk and not self.accept_data_loss:
            raise ClusterError(self._format_data_loss_error(risk))
        return risk

    def _format_data_loss_error(self, risk: str) -> str:
        return (
            f"{self.old_member.address} does not answer, and promoting a replica could lose acknowledged transactions:"
            f" {risk}. Bring it back, or run `shardsql failover {self.replica_set.datanode} --accept-data-loss`"
        )

    def _choose_new_primary(self) -> ReplicationAdmin:
        """Return the preferred candidate among those that have received every transaction.

        If there is none, the preferred candidate first replicates from the most advanced replica.
        """
        for admin in self.replicas:
            admin.refresh_state()
        local_origins = [admin.state.origin for admin in self.replicas]  # Errant local transactions are ignored.

        def has_all_transactions(admin: ReplicationAdmin) -> bool:
            return all(admin.state.received.is_superset(other.state.received, local_origins) for other in self.replicas)

        candidates = list_candidates(self.replica_set.datanode, self.replicas, self.target)
        most_advanced = next(filter(has_all_transactions, [*candidates, *self.replicas]), None)
        if most_advanced is None:
            self.warnings.append(self._accept_risk("each replica lacks something that another has"))
            most_advanced = max(candidates, key=lambda admin: admin.state.received.count_transactions())
        position = most_advanced.state.received
        self._wait_for_position(most_advanced, position)
        if most_advanced in candidates:
            return most_advanced
        candidates[0].replicate_from(most_advanced)
        self._wait_for_position(candidates[0], position)
        return candidates[0]

    def _wait_for_position(self, admin: ReplicationAdmin, position: GtidSet) -> None:
        def has_caught_up() -> bool:
            for other in self.admins:
                other.execute("DO 0")  # An idle connection would time out and release its lock.
            source = admin.refresh_state().source
            if admin.state.applied.is_superset(position):
                return True
            if source and not source.is_applying:
                raise ClusterError(f"{admin.address} has stopped applying transactions: {source.error}")
            return False

        if not wait_until(has_caught_up, self.timeout):
            raise ClusterError(f"{admin.address} has not caught up in {self.timeout:g} s; try a longer --timeout")

    def _begin_epoch(self, new_primary: ReplicationAdmin, rollback: ExitStack) -> Epoch:
        """Record a new, unfinished epoch on `new_primary`, after which the failover can't be rolled back.

        It stays read-only, and routers wait for it.
        """
        replica_set = self.replica_set
        rollback.callback(_execute_ignoring_errors, new_primary, "START REPLICA")
        new_primary.execute("STOP REPLICA")
        new_primary.set_semi_sync(source_enabled=0)
        new_primary.disable_super_read_only()
        epoch = build_epoch(new_primary.address, new_primary.state, replica_set.epoch_number + 1)
        epoch = replace(
            epoch,
            required_acks=self.required_acks,
            promotion_pending=True,
            durability_risk="its promotion had not finished",
        )
        # The revision tells a second attempt what was applied.
        if record := new_primary.state.epochs.get(replica_set.datanode):
            epoch = replace(epoch, revision=record.revision)
        rollback.pop_all()
        epochs.write_epoch(new_primary.connection, replica_set.meta, replica_set.datanode, epoch, promoting=True)
        replica_set.update_epoch(epoch)
        return epoch

    def _finish_promotion(self, new_primary: ReplicationAdmin, epoch: Epoch, planned: bool) -> FailoverResult:
        """Repoint the replicas, make `new_primary` writable and record `epoch` as finished.

        Every step is idempotent.
        """
        replica_set = self.replica_set
        self._publish_promotion(new_primary, epoch, planned)
        new_primary.execute("STOP REPLICA;RESET REPLICA ALL")
        start_time = time.monotonic()
        repointed = self._repoint_replicas(new_primary, epoch)
        self._restore_semi_sync(new_primary, epoch, len(repointed))
        if not planned:  # The old primary may still serve routers, until their leases run out.
            time.sleep(max(0.0, start_time + LEASE_SECONDS - time.monotonic()))
        semi_sync = read_semi_sync(new_primary.connection)
        final_epoch = build_epoch(new_primary.address, replace(new_primary.state, semi_sync=semi_sync), epoch.number)
        final_epoch = replace(final_epoch, revision=epoch.revision + 1)
        new_primary.set_read_only(False)
        epochs.write_epoch(new_primary.connection, replica_set.meta, replica_set.datanode, final_epoch)
        replica_set.update_epoch(final_epoch)
        replica_set.witnesses.publish(final_epoch)
        self.warnings += [
            f"{member.address} does not answer; when it does, a sentinel or `shardsql failover {replica_set.datanode}"
            " --rejoin` will make it a replica"
            for member in replica_set.members
            if member.state is None
        ]
        addresses = str(new_primary.address), str(self.old_member.address)
        return FailoverResult(*addresses, epoch.number, planned, repointed, self.warnings, self.failures)

    def _publish_promotion(self, new_primary: ReplicationAdmin, epoch: Epoch, planned: bool) -> None:
        """Record `epoch` on the witnesses, so that they stop confirming the old primary."""
        replica_set = self.replica_set
        fenced = [admin for admin in self.admins if admin.state.read_only]
        is_lossless = planned or (
            len(fenced) == len(replica_set.members) and all(map(new_primary.has_all_transactions_of, fenced))
        )
        is_forced = is_lossless or self.accept_data_loss
        # A witness accepts either the promotion or a later record of the old primary, whichever reaches it first.
        last_applied = replace(epoch, number=epoch.number - 1)

        def try_to_publish() -> bool:
            replica_set.witnesses.publish(epoch, max_serial=None if is_forced else last_applied.serial)
            return is_forced or not replica_set.witnesses.describe_missing_quorum(epoch)

        if not wait_until(try_to_publish, _PUBLISH_TIMEOUT, interval=0.2):
            risk = replica_set.witnesses.describe_missing_quorum(epoch)
            raise ClusterError(
                f"the promotion in datanode {replica_set.datanode} can't be finished safely: {risk}. Run `shardsql"
                f" failover {replica_set.datanode}` again, with --accept-data-loss if that persists"
            )

    def _repoint_replicas(self, new_primary: ReplicationAdmin, epoch: Epoch) -> list[str]:
        """Make the other members replicate from `new_primary`, and return their addresses.

        A replica of a replica keeps its source.
        """
        others = [admin for admin in self.admins if admin is not new_primary]
        chained = [admin for admin in others if self._is_chained(admin, new_primary)]
        position = new_primary.refresh_state().applied
        repointed = []
        for admin in others:
            checked = admin is self.old_primary or admin.state.source is not None
            try:
                if admin in chained:
                    admin.execute("START REPLICA")
                    continue
                make_replica(admin, new_primary, bool(epoch.required_acks), checked)
                admin.wait_until_following(position)
                repointed.append(str(admin.address))
            except Error as error:
                (self.failures if checked else self.warnings).append(get_error_message(error))
        return sorted(repointed)

    def _restore_semi_sync(self, new_primary: ReplicationAdmin, epoch: Epoch, replica_count: int) -> None:
        """Enable semi-synchronous replication on `new_primary` if `epoch` requires it and enough replicas connect.

        Without replicas to acknowledge them, it would block every commit.
        """
        if not epoch.required_acks:
            return
        acks = min(epoch.required_acks, replica_count)
        if acks:
            new_primary.set_semi_sync(source_wait_for_replica_count=acks, source_enabled=1)
            wait_until(lambda: read_semi_sync(new_primary.connection).client_count >= replica_count, FOLLOW_SECONDS)
        if not acks or read_semi_sync(new_primary.connection).client_count < acks:
            new_primary.set_semi_sync(source_enabled=0)
        if not read_semi_sync(new_primary.connection).required_acks:
            self.warnings.append(
                f"semi-synchronous replication is off on {new_primary.address}, since no replica can acknowledge;"
                " turn it on when there is one"
            )


def _execute_ignoring_errors(admin: ReplicationAdmin, sql: str) -> None:
    with suppress(Error):
        admin.execute(sql)


def _try_to_make_writable(admin: ReplicationAdmin) -> None:
    with suppress(Error):
        admin.set_read_only(False)
