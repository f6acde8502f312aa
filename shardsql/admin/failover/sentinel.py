"""Monitors primaries, agrees with other sentinels that one is down, and promotes a replica.

A vote is a named lock on each reachable member. It needs no write, so replicas can hold it, and it is released when the
sentinel that cast it exits.
"""

import logging
import threading
import time
from contextlib import suppress

from shardsql.admin.failover import promotion
from shardsql.admin.failover.failover_lock import FailoverInProgressError, get_failover_lock_name
from shardsql.admin.failover.rejoin import find_detached_members, rejoin_members
from shardsql.cluster.locks import acquire_named_lock, build_holder_query, find_lock_holder
from shardsql.cluster.replication.member import PROBE_TIMEOUT, Member, TimeoutConnection
from shardsql.cluster.replication.replica_set import ReplicaSet
from shardsql.cluster.replication.topology import ReplicaTopology
from shardsql.cluster.state import ClusterState
from shardsql.errors import ClusterError, Error, get_error_message
from shardsql.metadata.schema import Schema
from shardsql.transport.connection import ServerConnection

log = logging.getLogger("shardsql.sentinel")

_PING_INTERVAL = 0.2
_RETRY_INTERVAL = 1.0
_VOTE_TIMEOUT = 5
"""Seconds after which the servers release the vote of an unresponsive sentinel."""


class FailureVote:
    """One sentinel's vote that a datanode's primary is down, and the count of all sentinels' votes."""

    def __init__(self, replica_set: ReplicaSet, sentinel_id: int) -> None:
        self._replica_set, self._sentinel_id = replica_set, sentinel_id
        self._connections: dict[Member, ServerConnection] = {}

    def _get_lock_name(self, sentinel_id: int) -> str:
        """Return the name of the vote lock of `sentinel_id`.

        It includes the epoch, so that a vote against one primary never counts against the next.
        """
        replica_set = self._replica_set
        return f"{replica_set.schema.name}:down:{replica_set.datanode}:{replica_set.epoch_number}:{sentinel_id}"

    def cast_vote(self) -> set[int]:
        """Vote that the primary is down, and return the ids of all sentinels that currently do."""
        schema = self._replica_set.schema
        sentinel_ids = range(1, schema.sentinels.count + 1)
        query = build_holder_query(*map(self._get_lock_name, sentinel_ids))
        votes: set[int] = set()
        reachable = self._replica_set.get_states()
        for member in self._connections.keys() - reachable:
            self._connections.pop(member).close(send_quit=False)
        for member in reachable:
            with suppress(Error):
                connection = self._connections.get(member)
                if connection is None or connection.is_disconnected():
                    connection = self._connections[member] = TimeoutConnection(
                        schema, member.datanode, member.address, PROBE_TIMEOUT
                    )
                    connection.execute(f"SET wait_timeout = {_VOTE_TIMEOUT}")
                acquire_named_lock(connection, self._get_lock_name(self._sentinel_id), 0)
                votes.update(
                    other
                    for other, holder in zip(sentinel_ids, connection.execute(query).rows[0], strict=True)
                    if holder
                )
        return votes

    def is_failover_running(self) -> bool:
        """Return whether another process holds the failover lock.

        Checking is cheaper than trying to acquire it, and does not interfere with that process.
        """
        lock_name = get_failover_lock_name(self._replica_set)
        return any(
            find_lock_holder(connection, lock_name)
            for connection in self._connections.values()
            if not connection.is_disconnected()
        )

    def withdraw_vote(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()


class DatanodeMonitor:
    """One sentinel's monitor of one datanode."""

    def __init__(self, replica_set: ReplicaSet, sentinel_id: int) -> None:
        self._replica_set, self._vote = replica_set, FailureVote(replica_set, sentinel_id)
        self._last_alive_time = self._last_check_time = time.monotonic()
        self._next_attempt_time = 0.0
        self._last_messages: dict[str, str] = {}

    def check_primary(self) -> None:
        """Probe the members once.

        If the primary has been down long enough, vote, and fail over once a majority agrees.
        """
        replica_set, settings = self._replica_set, self._replica_set.schema.sentinels
        if time.monotonic() - self._last_check_time > settings.down_after + PROBE_TIMEOUT:
            self._last_alive_time = time.monotonic()  # This process was paused, so no ping has failed.
        replica_set.refresh_topology()
        now = time.monotonic()
        if self._is_primary_alive():
            self._last_alive_time = now
        if now - self._last_alive_time < settings.down_after:
            self._vote.withdraw_vote()
            self._maintain_replicas()
        elif len(votes := self._vote.cast_vote()) > settings.count // 2:
            self._log_if_changed(
                "state", f"the primary is objectively down, say sentinels {', '.join(map(str, sorted(votes)))}"
            )
            self._try_failover()
        else:
            self._log_if_changed(
                "state", f"the primary is subjectively down; {len(votes)} of {settings.count} sentinels say so"
            )
        self._last_check_time = time.monotonic()

    def close(self) -> None:
        self._vote.withdraw_vote()

    def _is_primary_alive(self) -> bool:
        """Return whether the primary counts as alive.

        An error reply shows that it is, and it may be read-only on purpose.
        """
        replica_set = self._replica_set
        if replica_set.primary is None and isinstance(replica_set.primary_error, ClusterError):
            return True
        expected = replica_set.get_expected_primary()
        unfinished = (
            replica_set.primary is None and replica_set.epoch is not None and replica_set.epoch.promotion_pending
        )
        return not (expected.is_unreachable or unfinished)

    def _try_failover(self) -> None:
        replica_set, epoch_number = self._replica_set, self._replica_set.epoch_number
        if time.monotonic() < self._next_attempt_time or self._vote.is_failover_running():
            return
        try:
            result = promotion.fail_over(
                replica_set,
                is_still_needed=lambda: replica_set.epoch_number == epoch_number and not self._is_primary_alive(),
            )
        except FailoverInProgressError:
            return
        except Error as error:
            self._log_if_changed("refusal", f"not promoting: {get_error_message(error)}")
            self._next_attempt_time = time.monotonic() + _RETRY_INTERVAL
            return
        if result:
            self._log_if_changed("state", f"promoted {result.primary} in place of {result.previous}")
            for warning in (*result.warnings, *result.failures):
                self._log_if_changed("warning", warning)

    def _maintain_replicas(self) -> None:
        replica_set = self._replica_set
        primary, epoch = replica_set.primary, replica_set.epoch
        if primary is None:
            self._log_if_changed("state", get_error_message(replica_set.primary_error))
        if primary is None or primary.state is None:
            return
        risk_note = (
            f"; it can't be replaced without risk, since {epoch.durability_risk}"
            if epoch and epoch.durability_risk
            else ""
        )
        self._log_if_changed("state", f"the primary is {primary.address}{risk_note}")
        self._last_messages.pop("refusal", None)
        if find_detached_members(replica_set) and time.monotonic() >= self._next_attempt_time:
            self._next_attempt_time = time.monotonic() + _RETRY_INTERVAL
            with suppress(FailoverInProgressError):
                joined, problems = rejoin_members(replica_set)
                if messages := [*(f"{address} has rejoined as a replica" for address in joined), *problems]:
                    self._log_if_changed("rejoin", "; ".join(messages))

    def _log_if_changed(self, topic: str, message: str) -> None:
        if self._last_messages.get(topic) != message:
            self._last_messages[topic] = message
            log.warning("%s: %s", self._replica_set.datanode, message)

    def run_loop(self, stop: threading.Event) -> None:
        """Check the primary repeatedly until `stop` is set."""
        while not stop.is_set():
            try:
                self.check_primary()
            except Error as error:
                self._log_if_changed("failure", get_error_message(error))
            stop.wait(_PING_INTERVAL)
        self.close()


def run_sentinel(schema: Schema, sentinel_id: int, stop: threading.Event) -> None:
    """Monitor every datanode that has replicas until `stop` is set.

    Each has its own thread, so that a failure of one does not delay the others.
    """
    state = ClusterState(schema)
    topology = ReplicaTopology(state)
    threads: dict[str, threading.Thread] = {}
    while not stop.is_set():
        state.reload_schema()
        for name, datanode in state.schema.datanodes.items():
            if datanode.replicas and not (name in threads and threads[name].is_alive()):
                threads[name] = threading.Thread(
                    target=DatanodeMonitor(topology.get_replica_set(name), sentinel_id).run_loop, args=(stop,)
                )
                threads[name].start()
        stop.wait(_RETRY_INTERVAL)
    for thread in threads.values():
        thread.join()
