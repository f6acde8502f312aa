"""The differences between MySQL and MariaDB."""

from dataclasses import dataclass
from typing import Literal

KillScope = Literal["QUERY", "CONNECTION"]


@dataclass(frozen=True, slots=True, eq=False)
class ServerFlavor:
    """The syntax and capabilities of one kind of server.

    A workaround for one server's quirk tests `is_mariadb` where it applies, and says what the quirk is.
    """

    name: str
    is_mariadb: bool
    share_lock_clause: str
    kill_keyword: str
    """On MariaDB a hard KILL ends a commit's wait for a semi-synchronous replica, and the commit is acknowledged."""
    min_version: int
    """Before MySQL 8.0.30, XA COMMIT is not durable."""
    fresh_statistics_settings: dict[str, str]
    """The session variables under which information_schema reports current table statistics."""
    gtid_query: str
    gtid_wait_function: str
    xa_recover_statement: str
    """Without CONVERT XID, MySQL would send the bytes of an xid as text."""
    explain_connection_prefix: str
    durable_variable_scope: str
    """The SET scope that lasts longest. MariaDB can't persist a variable."""
    max_replication_password_bytes: int
    has_durable_one_phase_commit: bool
    """MariaDB can lose an acknowledged XA COMMIT ONE PHASE in a crash."""
    has_super_read_only: bool
    """Without it, a privileged account can write on a read-only server."""
    hard_kill_ends_replica_wait: bool
    has_set_statement: bool
    """Whether SET STATEMENT ... FOR exists."""
    has_rownum: bool
    sorts_groups: bool
    """Whether GROUP BY implies ORDER BY."""
    qualifies_key_names: bool
    """Whether a duplicate-key message names the key as `table.key`."""
    can_reopen_temporary_tables: bool
    """Whether one query may refer to a temporary table twice."""

    def build_kill_statement(self, scope: KillScope, connection_id: int) -> str:
        return f"{self.kill_keyword} {scope} {connection_id}"


MYSQL = ServerFlavor(
    name="MySQL",
    is_mariadb=False,
    share_lock_clause="FOR SHARE",
    kill_keyword="KILL",
    min_version=80030,
    fresh_statistics_settings={"information_schema_stats_expiry": "0"},
    gtid_query="SELECT @@GLOBAL.gtid_executed",
    gtid_wait_function="WAIT_FOR_EXECUTED_GTID_SET",
    xa_recover_statement="XA RECOVER CONVERT XID",
    explain_connection_prefix="EXPLAIN FOR CONNECTION",
    durable_variable_scope="PERSIST",
    max_replication_password_bytes=32,
    has_durable_one_phase_commit=True,
    has_super_read_only=True,
    hard_kill_ends_replica_wait=False,
    has_set_statement=False,
    has_rownum=False,
    sorts_groups=False,
    qualifies_key_names=True,
    can_reopen_temporary_tables=False,
)
MARIADB = ServerFlavor(
    name="MariaDB",
    is_mariadb=True,
    share_lock_clause="LOCK IN SHARE MODE",
    kill_keyword="KILL SOFT",
    min_version=100600,
    fresh_statistics_settings={},
    gtid_query="SELECT @@gtid_current_pos",
    gtid_wait_function="MASTER_GTID_WAIT",
    xa_recover_statement="XA RECOVER",
    explain_connection_prefix="SHOW EXPLAIN FOR",
    durable_variable_scope="GLOBAL",
    max_replication_password_bytes=96,
    has_durable_one_phase_commit=False,
    has_super_read_only=False,
    hard_kill_ends_replica_wait=True,
    has_set_statement=True,
    has_rownum=True,
    sorts_groups=True,
    qualifies_key_names=False,
    can_reopen_temporary_tables=True,
)


def get_flavor(server_version: str) -> ServerFlavor:
    return MARIADB if "MariaDB" in server_version else MYSQL
