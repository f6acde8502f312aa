"""Checking, before a switch changes any role, that a member will be able to replicate from the new primary."""

import re

from shardsql.admin.failover.replication_admin import ReplicationAdmin
from shardsql.cluster.replication.status import GtidSet

_REPLICATION_GRANT = re.compile(r"GRANT .*(?:ALL PRIVILEGES|REPLICATION (?:SLAVE|REPLICA)(?:,| ON)).* ?\*\.\* TO ")


def find_replication_obstacle(replica: ReplicationAdmin, primary: ReplicationAdmin) -> str:
    """Return why `replica` could not replicate from `primary`, or "" if no reason is known."""
    source = replica.refresh_state().source
    if not primary.connection.flavor.is_mariadb:
        purged = GtidSet.parse(primary.connection.execute("SELECT @@GLOBAL.gtid_purged").value)
        if not replica.state.received.is_superset(purged):
            return f"{primary.address} has purged binary logs that it still needs"
    if source is None:
        return _find_login_obstacle(primary)
    accounts = primary.read_replication_accounts(source.user)
    if accounts == []:
        return f"its replication account '{source.user}' does not exist there"
    if not source.uses_tls and accounts and all(ssl_type in ("X509", "SPECIFIED") for ssl_type in accounts):
        return f"its replication account '{source.user}' needs a client certificate there"
    return ""


def _find_login_obstacle(primary: ReplicationAdmin) -> str:
    """Return why a former primary could not replicate with the login in the URL of `primary`."""
    address, flavor = primary.address, primary.connection.flavor
    length, limit = len(address.password.encode()), flavor.max_replication_password_bytes
    if length > limit:
        return f"the password of '{address.user}' has {length} bytes, and {flavor.name} replicates with at most {limit}"
    if not any(_REPLICATION_GRANT.match(grant) for (grant,) in primary.connection.execute("SHOW GRANTS").rows):
        return f"'{address.user}' lacks the privilege REPLICATION SLAVE"
    if address.ssl_cert and re.search(
        r" REQUIRE (?:X509|SUBJECT|ISSUER)", primary.connection.execute("SHOW CREATE USER CURRENT_USER").value
    ):
        return f"'{address.user}' needs a client certificate, which one server can't pass to another"
    return ""
