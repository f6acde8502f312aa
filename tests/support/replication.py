"""Sets up, inspects and resets GTID replication between test servers."""

import pymysql

from shardsql.embedded.installation import find_program
from tests.support.server import HOST, wait_until

HOUR_MS = 3_600_000


def get_replication_flags():
    """Return the server flags for GTID replication. Semi-synchronous mode is off until a primary enables it."""
    if find_program().kind == "mariadb":
        return (
            "--log-bin=binlog",
            "--log-slave-updates",
            "--binlog-format=ROW",
            "--rpl-semi-sync-slave-enabled",
            f"--rpl-semi-sync-master-timeout={HOUR_MS}",
            "--rpl-semi-sync-master-wait-point=AFTER_SYNC",
            "--rpl-semi-sync-slave-kill-conn-timeout=1",
        )
    return (
        "--log-bin=binlog",
        "--gtid-mode=ON",
        "--enforce-gtid-consistency",
        "--plugin-load-add=semisync_source.so",
        "--plugin-load-add=semisync_replica.so",
        "--rpl-semi-sync-replica-enabled=ON",
        f"--rpl-semi-sync-source-timeout={HOUR_MS}",
    )


def start_replication(replica, source, delay=0):
    replica.run("STOP REPLICA")
    if replica.kind == "mariadb":
        source_options = f"MASTER_HOST = '{HOST}', MASTER_PORT = {source.port}, MASTER_USER = 'root'"
        replica.run(f"CHANGE MASTER TO {source_options}, MASTER_USE_GTID = slave_pos, MASTER_DELAY = {delay}")
    else:
        source_options = f"SOURCE_HOST = '{HOST}', SOURCE_PORT = {source.port}, SOURCE_USER = 'root'"
        replica.run(
            f"CHANGE REPLICATION SOURCE TO {source_options}, SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1,"
            f" SOURCE_DELAY = {delay}"
        )
    set_read_only(replica)
    replica.run("START REPLICA")
    wait_until(lambda: get_source_port(replica) == source.port)


def set_read_only(server):
    server.run(f"SET GLOBAL {'read_only' if server.kind == 'mariadb' else 'super_read_only'} = 1")


def is_writable(server):
    return server.run("SELECT @@read_only") == [(0,)]


def get_source_port(server):
    """Return the port that `server` is replicating from, or None."""
    with server.connect(cursorclass=pymysql.cursors.DictCursor) as connection, connection.cursor() as cursor:
        cursor.execute("SHOW REPLICA STATUS")
        status = cursor.fetchone() or {}
    is_receiving = "Yes" in (status.get("Slave_IO_Running"), status.get("Replica_IO_Running"))
    return status.get("Master_Port", status.get("Source_Port")) if is_receiving else None


def set_semi_sync(primary, enabled, replicas=0):
    role = "master" if primary.kind == "mariadb" else "source"
    primary.run(f"SET GLOBAL rpl_semi_sync_{role}_enabled = {int(enabled)}")
    wait_until(lambda: int(primary.run(f"SHOW STATUS LIKE 'rpl_semi_sync_{role}_clients'")[0][1]) >= replicas)


def get_gtid_position(server):
    return server.run("SELECT @@gtid_binlog_pos" if server.kind == "mariadb" else "SELECT @@GLOBAL.gtid_executed")[0][0]


def wait_for_replicas(primary, *replicas):
    function = "MASTER_GTID_WAIT" if primary.kind == "mariadb" else "WAIT_FOR_EXECUTED_GTID_SET"
    for replica in replicas:
        assert replica.run(f"SELECT {function}(%s, 30)", [get_gtid_position(primary)]) == [(0,)]


def reset_replication(primary, *replicas):
    """Reset all replication state, and make `replicas` replicate from `primary`.

    Existing databases must not be reused.
    """
    for server in (primary, *replicas):
        server.run("STOP REPLICA")
    for server in (primary, *replicas):
        set_semi_sync(server, False)
        server.run("RESET REPLICA ALL")
        server.run("SET GLOBAL read_only = 0")
        if server.kind == "mariadb":
            server.run("RESET MASTER")
            server.run("SET GLOBAL gtid_slave_pos = '', GLOBAL rpl_semi_sync_slave_enabled = 1")
        else:
            server.run("RESET BINARY LOGS AND GTIDS")
            server.run("SET GLOBAL rpl_semi_sync_replica_enabled = 1")
    for replica in replicas:
        start_replication(replica, primary)
