"""The statements that make one server a primary or a replica, for MySQL and MariaDB."""

import time
from contextlib import suppress

from shardsql.cluster.replication.lease import LEASE_SECONDS
from shardsql.cluster.replication.member import Member, TimeoutConnection
from shardsql.cluster.replication.replica_set import ReplicaSet
from shardsql.cluster.replication.status import GtidSet, ServerState, read_semi_sync, read_state
from shardsql.error_codes import (
    CR_SERVER_LOST,
    ER_KILL_DENIED_ERROR,
    ER_LOCK_WAIT_TIMEOUT,
    ER_NO_SUCH_THREAD,
    ER_TABLEACCESS_DENIED_ERROR,
)
from shardsql.errors import ClusterError, Error, get_error_code, get_error_message
from shardsql.metadata.schema import Address
from shardsql.transport.values import Escaper
from shardsql.transport.waiting import wait_until

_STATEMENT_TIMEOUT = 20
FOLLOW_SECONDS = 5.0
_CLIENTS_QUERY = (
    "SELECT id FROM information_schema.processlist WHERE id <> CONNECTION_ID() AND command NOT LIKE 'Binlog Dump%'"
    " AND command <> 'Daemon' AND user NOT IN ('system user', 'event_scheduler', 'unauthenticated user')"
)
_quote_string = Escaper(backslashes=True).quote_string


class ReplicationAdmin:
    """An administrative connection to one member of a replica set."""

    def __init__(self, replica_set: ReplicaSet, member: Member) -> None:
        self.member, self.address, self._meta_database = member, member.address, replica_set.meta
        self.connection = TimeoutConnection(replica_set.schema, member.datanode, member.address, _STATEMENT_TIMEOUT)
        # If this process freezes, the server closes the connection, which releases the failover lock.
        self.execute("SET sql_mode = '', lock_wait_timeout = 2, innodb_lock_wait_timeout = 2, wait_timeout = 60")
        self.state = self.refresh_state()

    def refresh_state(self) -> ServerState:
        """Read the member's replication state into `state`, and return it."""
        self.state = read_state(self.connection, self._meta_database)
        return self.state

    def execute(self, sql: str) -> None:
        """Execute `sql`. Errors other than a lost connection or a lock wait timeout are raised as ClusterError."""
        try:
            self.connection.execute(sql)
        except Error as error:
            if get_error_code(error) not in (CR_SERVER_LOST, ER_LOCK_WAIT_TIMEOUT):
                raise ClusterError(
                    f"{self.address} refused {sql.partition('=')[0].strip()}: {get_error_message(error)}"
                ) from None
            raise

    def close(self) -> None:
        self.connection.close()

    def set_read_only(self, enabled: bool) -> None:
        for name in ("super_read_only", "read_only") if self.connection.flavor.has_super_read_only else ("read_only",):
            self._set_role_variable(name, int(enabled))

    def _set_role_variable(self, name: str, value: int) -> None:
        """Set a global variable, so that it survives a restart if the server can persist it. MariaDB can't."""
        self.execute(f"SET {self.connection.flavor.durable_variable_scope} {name} = {value}")

    def disable_super_read_only(self) -> None:
        if self.connection.flavor.has_super_read_only:
            self.execute("SET GLOBAL super_read_only = 0")

    def set_semi_sync(self, **values: int) -> None:
        """Set the semi-synchronous replication variables in `values`, in order, skipping those that the server lacks.

        The keys are the names that `read_semi_sync` reports.
        """
        names = read_semi_sync(self.connection).names
        for name, value in values.items():
            if name in names:
                self._set_role_variable(names[name], value)

    def has_open_transactions(self) -> bool:
        query = "SELECT 1 FROM information_schema.innodb_trx WHERE trx_mysql_thread_id IN"
        return bool(self.connection.execute(f"{query} ({_CLIENTS_QUERY})").rows)

    def kill_clients(self) -> set[int]:
        """Close every client connection, and return their ids. A commit that waits for a replica goes on waiting."""
        clients = self._list_client_ids()
        for client in tuple(clients):
            try:
                self.connection.execute(self.connection.flavor.build_kill_statement("CONNECTION", client))
            except Error as error:
                if get_error_code(error) == ER_KILL_DENIED_ERROR and self.connection.flavor.has_super_read_only:
                    clients.remove(client)  # A system account, which super_read_only also blocks.
                elif get_error_code(error) != ER_NO_SUCH_THREAD:
                    raise
        return set(clients)

    def kill_clients_and_wait(self) -> None:
        killed = self.kill_clients()
        if not wait_until(lambda: killed.isdisjoint(self._list_client_ids()), _STATEMENT_TIMEOUT):
            raise ClusterError(f"{self.address} is still rolling back its clients' transactions")

    def _list_client_ids(self) -> list[int]:
        return [client for (client,) in self.connection.execute(_CLIENTS_QUERY).rows]

    def fence_primary(self) -> None:
        """Make a replaced primary read-only, and kill its clients.

        Commits that wait for a replica would block that. Their clients are killed first, so that they never see those
        commits confirmed. But anyone can read the commits once they are released, so they stay blocked until no router
        can still treat this server as the primary.
        """
        if read_semi_sync(self.connection).required_acks:
            time.sleep(LEASE_SECONDS)
        self.kill_clients()
        with suppress(Error):
            self.execute("SET lock_wait_timeout = 1")
            self.set_read_only(True)
        self.kill_clients()
        self.set_semi_sync(source_enabled=0)
        self.set_read_only(True)
        self.kill_clients_and_wait()

    def stop_receiver(self) -> None:
        """Stop the replica's receiver thread.

        MariaDB discards the relay log if both threads stop, so the applier is started first.
        """
        source = self.state.source
        if (
            source
            and not source.is_applying
            and (source.receiver_state != "No" or not self.connection.flavor.is_mariadb)
        ):
            self.execute("START REPLICA SQL_THREAD")
        self.execute("STOP REPLICA IO_THREAD")

    def replicate_from(self, primary: ReplicationAdmin) -> None:
        """Make this member replicate from `primary`.

        A replica keeps its replication account. A former primary has none, and uses the credentials in the URL of
        `primary`.
        """
        address, mariadb = primary.get_replication_address(), self.connection.flavor.is_mariadb
        options = {"HOST": _quote_string(address.host), "PORT": str(address.port)}
        if (source := self.refresh_state().source) is None:
            options |= {
                "USER": _quote_string(address.user),
                "PASSWORD": _quote_string(address.password),
                "CONNECT_RETRY": "1",
            }
            options |= {"SSL": str(int(primary.is_encrypted()))}
            if mariadb:
                self.execute("SET GLOBAL gtid_slave_pos = @@gtid_current_pos")
        else:
            if not source.uses_tls and primary.requires_tls(source.user):
                options |= {"SSL": "1"}
            self.execute("STOP REPLICA")
        if mariadb:
            assignments = ", ".join(f"MASTER_{name} = {value}" for name, value in options.items())
            self.execute(f"CHANGE MASTER TO {assignments}, MASTER_USE_GTID = slave_pos")
        else:
            assignments = ", ".join(f"SOURCE_{name} = {value}" for name, value in options.items())
            self.execute(
                f"CHANGE REPLICATION SOURCE TO {assignments}, SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1"
            )
        self.execute("START REPLICA")

    def wait_until_following(self, leader_position: GtidSet) -> None:
        """Raise unless this replica receives `leader_position`, or is still receiving when the wait for it ends."""

        def is_settled() -> bool:
            source = self.refresh_state().source
            return source is None or bool(source.error) or self.state.received.is_superset(leader_position)

        wait_until(lambda: is_settled() and self._get_receiver_state() != "Connecting", FOLLOW_SECONDS)
        source = self.state.source
        if source is None or source.error or source.receiver_state != "Yes":
            cause = (source and source.error) or f"it has not connected in {FOLLOW_SECONDS:g} s"
            raise ClusterError(f"{self.address} does not replicate from the primary: {cause}")

    def _get_receiver_state(self) -> str:
        return self.state.source.receiver_state if self.state.source else "No"

    def is_encrypted(self) -> bool:
        return bool(self.connection.execute("SHOW SESSION STATUS LIKE 'Ssl_cipher'").rows[0][1])

    def requires_tls(self, user: str) -> bool:
        """Return whether this server refuses unencrypted connections from `user`."""
        accounts = self.read_replication_accounts(user)
        return bool(self.connection.execute("SELECT @@require_secure_transport").value or (accounts and all(accounts)))

    def read_replication_accounts(self, user: str) -> list[str] | None:
        """Return the `ssl_type` of each account named `user`, or None if the login may not read accounts."""
        try:
            rows = self.connection.execute(f"SELECT ssl_type FROM mysql.user WHERE user = {_quote_string(user)}").rows
        except Error as error:
            if get_error_code(error) == ER_TABLEACCESS_DENIED_ERROR:
                return None
            raise
        return [ssl_type for (ssl_type,) in rows]

    def get_replication_address(self) -> Address:
        """Return the TCP address at which replicas can reach this member."""
        if not self.address.unix_socket:
            return self.address
        host, port = self.connection.execute("SELECT @@hostname, @@port").rows[0]
        return Address(host, port, self.address.user, self.address.password)

    def has_all_transactions_of(self, other: ReplicationAdmin) -> bool:
        """Return whether this member has applied every transaction that `other` has."""
        if not self.connection.flavor.is_mariadb:
            return self.refresh_state().applied.is_superset(other.refresh_state().applied)
        # Two primaries continue from the same sequence number, so the servers' ids must be compared too.
        binlog_state = self.connection.execute("SELECT @@gtid_binlog_state").value
        own_position, other_position = (
            GtidSet.parse(",".join(":1-".join(gtid.rsplit("-", 1)) for gtid in text.split(",") if gtid))
            for text in (binlog_state, other.refresh_state().applied.text)
        )
        return own_position.is_superset(other_position)
