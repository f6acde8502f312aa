"""Connections to a replicated datanode, whose primary may change while they are open."""

import re
import time
from typing import Any

from shardsql.cluster.replication.durability import confirm_replication
from shardsql.cluster.replication.member import Member, open_probe_connection
from shardsql.cluster.replication.replica_set import ReplicaSet
from shardsql.error_codes import CR_SERVER_LOST, ER_OPTION_PREVENTS_STATEMENT, ER_READ_ONLY_MODE
from shardsql.errors import Error, OperationalError, build_retryable_error, get_error_code, get_error_message
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result

_READ_ONLY_CODES = (ER_OPTION_PREVENTS_STATEMENT, ER_READ_ONLY_MODE)
_SLOW_WRITE_SECONDS = 0.1
_COMMIT = re.compile(r"(?:^|\n;)(COMMIT)$|^XA END [^;]*;(XA PREPARE [^;]*)$")
_UNLESS_READ_ONLY = (
    "IF @@read_only THEN SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1290, MESSAGE_TEXT = 'read-only'; ELSE {}; END IF"
)


class DemotedError(OperationalError):
    """The server is no longer the primary, so the statement was not run and its transaction is rolled back."""


class PrimaryConnection(ServerConnection):
    """A connection to a primary. It sends nothing after a demotion, and accepts replies only under a lease."""

    def __init__(self, replica_set: ReplicaSet, member: Member, *arguments: Any, **options: Any) -> None:
        self._replica_set, self.member, self._epoch_number = replica_set, member, replica_set.epoch_number
        self._sent_at, self._state_at_send, self._is_committing = 0.0, member.last_state, False
        super().__init__(member.datanode, member.address, *arguments, **options)

    def is_disconnected(self) -> bool:
        return self._has_lost_primary_role() or super().is_disconnected()

    def send(self, sql: str) -> None:
        self._sent_at, self._state_at_send = time.monotonic(), self.member.last_state
        if self._sent_at > self.member.lease_expiry:
            self._wait_for_lease()
        if self._has_lost_primary_role():
            raise self._close_as_demoted()
        match = _COMMIT.search(sql) if sql.endswith("COMMIT") or sql.startswith("XA END") else None
        self._is_committing = match is not None
        if match and not self.flavor.has_super_read_only:  # A privileged account could write on a read-only server.
            statement = match[1] or match[2]
            sql = sql.removesuffix(statement) + _UNLESS_READ_ONLY.format(statement)
        super().send(sql)

    def receive(self, stream: bool = False) -> Result:
        try:
            result = super().receive(stream)
        except Error as error:
            if get_error_code(error) in _READ_ONLY_CODES and re.search("read.only", get_error_message(error)):
                self.close()
                self._replica_set.refresh_topology()
                raise self._close_as_demoted() from None
            raise
        if not self.has_pending_results:
            if self.flavor.hard_kill_ends_replica_wait and self._may_have_committed(result):
                self._check_acknowledgement()
            if time.monotonic() > self.member.lease_expiry:
                self._wait_for_lease()
            if self._is_replaced():
                raise self._close_as_lost(f"datanode {self.datanode} ({self.address}): it has been replaced")
        return result

    def _wait_for_lease(self) -> None:
        try:
            self._replica_set.wait_for_lease(self.member)
        except Error as error:
            raise self._close_as_lost(get_error_message(error)) from None

    def _may_have_committed(self, result: Result) -> bool:
        """Return whether `result` is that of a commit, a write in autocommit, or a slow statement such as DDL."""
        if self._is_committing:
            return True
        if result.metadata is not None:
            return False
        is_autocommit_write = result.rowcount > 0 and self.settings.get("autocommit") != "0"
        return is_autocommit_write or time.monotonic() > self._sent_at + _SLOW_WRITE_SECONDS

    def _check_acknowledgement(self) -> None:
        """Raise if the last statement may have been acknowledged without a replica.

        On MariaDB someone else's hard KILL ends the wait for a replica, for every commit in the victim's group, and
        each of them reports success. Only a server-wide counter shows that.
        """
        state, replica_set = self._state_at_send, self._replica_set
        if state is None or state.semi_sync.durability_risk:
            return
        try:
            count = self.member.read_unacknowledged_count()
            # A restart resets the counter, and also closes this connection.
            if count != state.semi_sync.unacknowledged_count or super().is_disconnected():
                with open_probe_connection(replica_set.schema, self.datanode, self.address) as connection:
                    confirm_replication(connection, replica_set.meta)
        except Error as error:
            raise self._close_as_lost(f"the outcome of the commit is unknown ({get_error_message(error)})") from None

    def _close_as_lost(self, message: str) -> Error:
        self.close(send_quit=False)
        return OperationalError(CR_SERVER_LOST, message)

    def is_demoted(self) -> bool:
        """Return whether the server is running and read-only, as opposed to having crashed."""
        self._replica_set.refresh_topology()
        return self.member.state is not None and self.member.state.read_only

    def _check_liveness(self, elapsed_seconds: float) -> None:
        if self._is_replaced():
            raise TimeoutError("it has been replaced")
        super()._check_liveness(elapsed_seconds)

    def _has_lost_primary_role(self) -> bool:
        replica_set = self._replica_set
        if time.monotonic() > replica_set.next_refresh:
            replica_set.schedule_refresh()
        return replica_set.primary is not self.member

    def _is_replaced(self) -> bool:
        return self._has_lost_primary_role() and self._replica_set.epoch_number != self._epoch_number

    def _close_as_demoted(self) -> Error:
        """Close the connection and return a DemotedError."""
        self.close()
        return DemotedError(
            *build_retryable_error(f"{self.address} is no longer the primary of datanode {self.datanode}").args
        )


class ReplicaConnection(ServerConnection):
    """A connection to a replica, for reads."""

    def __init__(self, replica_set: ReplicaSet, member: Member, *arguments: Any, **options: Any) -> None:
        self.replica_set, self.member = replica_set, member
        super().__init__(member.datanode, member.address, *arguments, **options)

    def _check_liveness(self, elapsed_seconds: float) -> None:
        """Time out on an unresponsive replica sooner than on a primary, because another member can serve the read."""
        if time.monotonic() > self.replica_set.next_refresh:
            self.replica_set.schedule_refresh()
        if self.member.is_hung and time.monotonic() - self.member.last_response_at > self.timeouts.hung / 4:
            raise TimeoutError("the replica does not answer")
        super()._check_liveness(elapsed_seconds)
