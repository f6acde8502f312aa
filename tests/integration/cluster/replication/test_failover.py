"""Switches, promotions and sentinels, on real replication."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import pymysql
import pytest

import shardsql
from shardsql.admin.failover.promotion import fail_over
from shardsql.admin.failover.replication_admin import ReplicationAdmin
from shardsql.cluster.replication.topology import ReplicaTopology
from shardsql.cluster.state import ClusterState
from tests.integration.admin.migration.conftest import assert_success, invoke_cli
from tests.integration.cluster.replication.conftest import ACCOUNT_COUNT
from tests.integration.transaction.bank import signal_routers_in_commit
from tests.support import query, wait_until
from tests.support.replication import (
    get_gtid_position,
    get_source_port,
    is_writable,
    set_read_only,
    start_replication,
    wait_for_replicas,
)
from tests.support.resharding import run_apply

SERVER_ID_SQL = "SELECT @@server_id FROM accounts WHERE id = 0"


def format_address(server):
    return f"127.0.0.1:{server.port}"


def get_primary_port(connection):
    with suppress(pymysql.OperationalError):
        return query(connection, SERVER_ID_SQL)[0][0]


def promote_manually(replica):
    for statement in ("STOP REPLICA", "RESET REPLICA ALL", "SET GLOBAL read_only = 0"):
        replica.run(statement)


@contextmanager
def run_transfers(bank, pair_count=1):
    """Run writers that insert pairs of rows, with generated ids, across the datanodes.

    Yield the set of their error codes.
    """
    with bank.connect() as connection:
        query(connection, "CREATE TABLE entries (id BIGINT AUTO_INCREMENT PRIMARY KEY, account INT, transfer INT)")
    numbers, acknowledged, codes, stop = itertools.count(), [], set(), threading.Event()

    def write_transfers(accounts):
        connection = bank.connect()
        while not stop.wait(0.005) and (number := next(numbers)) < 50_000:
            try:
                for account in accounts:
                    query(connection, "INSERT INTO entries (account, transfer) VALUES (%s, %s)", [account, number])
                connection.commit()
                acknowledged.append(number)
            except pymysql.Error as error:
                codes.add(error.args[0])
                connection.rollback()

    def wait_for_progress():
        count = len(acknowledged)
        wait_until(lambda: len(acknowledged) > count + 10)

    with ThreadPoolExecutor(2 * pair_count) as threads:
        writers = [threads.submit(write_transfers, accounts) for accounts in ((0, 1), (1, 0)) * pair_count]
        try:
            wait_for_progress()
            yield codes
            wait_for_progress()
        finally:
            stop.set()
    assert [writer.result() for writer in writers] == [None, None] * pair_count
    assert bank.cli("recover").returncode == 0
    row_counts = dict(query(bank.connect(), "SELECT transfer, COUNT(DISTINCT id) FROM entries GROUP BY transfer"))
    assert set(row_counts.values()) == {2}
    assert set(acknowledged) <= set(row_counts)


def test_planned_switches_lose_nothing(open_bank):
    bank = open_bank()
    old, first, second = bank.primary, *bank.replicas
    idle, reader = bank.connect(autocommit=True), bank.connect()
    assert get_primary_port(idle) == get_primary_port(reader) == old.port
    with run_transfers(bank) as codes:
        outcome = bank.fail_over()
        assert (outcome["primary"], outcome["planned"], outcome["warnings"]) == (format_address(first), True, [])
        assert list(map(get_source_port, (old, first, second))) == [first.port, None, first.port]
        query(idle, "UPDATE accounts SET balance = 1 WHERE id = 0")
        with pytest.raises(pymysql.OperationalError, match="1213"):
            query(reader, SERVER_ID_SQL)
        bank.set_replicas(first.url, {"url": second.url, "priority": 5})
        assert bank.fail_over()["primary"] == format_address(second)
    assert codes <= {1213, 2013}  # The second only for a commit that was cut off.
    assert list(map(is_writable, (old, first, second))) == [False, False, True]
    wait_for_replicas(second, old, first)


def test_after_a_switch_dumps_and_moves_use_the_new_primary(open_bank):
    bank = open_bank(semi_sync=False)
    old, new = bank.primary, bank.replicas[0]
    fail_over(ReplicaTopology(ClusterState(shardsql.load_schema(bank.cluster.path))).get_replica_set("dn1"))
    wait_for_replicas(new, old)
    old.run("STOP REPLICA")  # The server in dn1's URL now falls behind.
    before, connection = get_gtid_position(old), bank.connect(autocommit=True)
    query(connection, "UPDATE accounts SET balance = 77")
    assert assert_success(invoke_cli(bank.cluster, "dump")).count(",77)") == ACCOUNT_COUNT
    bank.cluster.schema["rules"]["bank"]["libraries"] = ["dn2", "dn1"]
    run_apply(bank.cluster)
    assert query(connection, "SELECT COUNT(*) FROM accounts WHERE balance = 77") == [(ACCOUNT_COUNT,)]
    assert get_gtid_position(old) == before


def test_a_writable_replica_is_not_taken_for_the_primary_during_a_promotion(open_bank, monkeypatch):
    bank = open_bank()
    candidate, writable_replica = bank.replicas
    writable_replica.run("SET GLOBAL read_only = 0")  # As a former primary is after a restart.
    router, operator = (
        ReplicaTopology(ClusterState(shardsql.load_schema(bank.cluster.path))).get_replica_set("dn1") for _ in range(2)
    )
    router.refresh_topology()
    wait_for_replicas(bank.primary, candidate, writable_replica)
    bank.primary.pause()
    stop_receiving, primary_ports = ReplicationAdmin.stop_receiver, []

    def stop_and_refresh(admin):
        stop_receiving(admin)
        router.refresh_topology()
        primary_ports.append(router.primary.address.port)

    monkeypatch.setattr(ReplicationAdmin, "stop_receiver", stop_and_refresh)
    assert fail_over(operator).primary == format_address(candidate)
    assert set(primary_ports) == {bank.primary.port}
    assert not is_writable(writable_replica)


def test_a_switch_that_cannot_be_made_changes_nothing(open_bank):
    bank = open_bank(semi_sync=False)
    delayed, ineligible = bank.replicas
    bank.set_replicas(delayed.url, {"url": ineligible.url, "priority": 0})
    start_replication(delayed, bank.primary, delay=100)
    query(bank.connect(autocommit=True), "UPDATE accounts SET balance = 1")
    assert "has not caught up in 0.2 s" in bank.cli("failover", "dn1", "--timeout", 0.2).stderr
    assert "is not a member of datanode dn1" in bank.cli("failover", "dn1", "--to", "db9:3306").stderr
    assert "has no replicas" in bank.cli("failover", "dn2").stderr
    assert is_writable(bank.primary)


def test_routers_follow_an_external_promotion(open_bank):
    bank = open_bank(semi_sync=False)
    old, new, other = bank.primary, *bank.replicas
    idle, in_transaction = bank.connect(autocommit=True), bank.connect()
    assert get_primary_port(idle) == old.port
    query(in_transaction, "UPDATE accounts SET balance = 9 WHERE id = 0")
    query(in_transaction, "UPDATE accounts SET balance = 9 WHERE id = 1")
    set_read_only(old)
    with pytest.raises(pymysql.OperationalError, match=r"1213.*no longer the primary"):
        in_transaction.commit()
    assert old.run(f"SELECT balance FROM {bank.accounts} WHERE id = 0") == [(0,)]
    assert query(idle, "SELECT balance FROM accounts WHERE id = 1 FOR UPDATE NOWAIT") == [(0,)]
    promote_manually(new)
    wait_until(lambda: get_primary_port(idle) == new.port)

    # The router has recorded the new epoch, so the old primary can't be taken for it, even while it is alone.
    wait_until(lambda: '"number": 1' in str(new.run(f"SELECT document FROM {bank.cluster.name}__meta.epochs")))
    old.run("SET GLOBAL read_only = 0")
    assert str(new.port) in bank.cli("sql", SERVER_ID_SQL).stdout
    new.kill()
    assert f"{format_address(old)} has been replaced" in bank.cli("sql", SERVER_ID_SQL).stderr
    assert not is_writable(other)


def test_two_writable_members_are_an_error(open_bank):
    bank = open_bank(semi_sync=False)
    connection, second_primary = bank.connect(autocommit=True), bank.replicas[0]
    second_primary.run("SET GLOBAL read_only = 0")  # It is writable, but still replicating.
    assert str(bank.primary.port) in bank.cli("sql", SERVER_ID_SQL).stdout
    promote_manually(second_primary)
    wait_until(lambda: get_primary_port(connection) is None)
    with pytest.raises(pymysql.OperationalError, match="2 writable members"):
        query(connection, "UPDATE accounts SET balance = 1 WHERE id = 0")
    assert "2 writable members" in bank.cli("failover", "dn1").stderr
    set_read_only(second_primary)
    wait_until(lambda: get_primary_port(connection) == bank.primary.port)


def test_the_promoted_replica_has_every_commit_and_in_doubt_commits_survive(open_bank):
    bank = open_bank()
    lagging, up_to_date = bank.replicas
    bank.set_replicas(lagging.url, {"url": up_to_date.url, "priority": 0})
    up_to_date.run("STOP REPLICA SQL_THREAD")
    lagging.run("STOP REPLICA IO_THREAD")
    # dn1 holds the decision of one, and a prepared branch of the other two.
    in_doubt = [(("after", "commit"), (2, 3)), (("after", "commit"), (5, 4)), (("before", "commit"), (7, 6))]
    with signal_routers_in_commit(bank.cluster, signal.SIGSTOP, in_doubt):
        bank.primary.kill()
    assert bank.fail_over()["primary"] == format_address(lagging)
    assert bank.cli("recover").returncode == 0
    balances = query(bank.connect(), "SELECT balance FROM accounts WHERE id BETWEEN 2 AND 7 ORDER BY id")
    assert balances == [(1,), (1,), (1,), (1,), (0,), (0,)]
    assert get_source_port(up_to_date) == lagging.port


def test_without_semi_sync_promotion_is_manual(open_bank):
    bank = open_bank(semi_sync=False, sentinels={"count": 1, "down_after": 0.5})
    read_log, connection = bank.start_sentinel(1), bank.connect(autocommit=True)
    assert get_primary_port(connection) == bank.primary.port
    bank.primary.pause()
    wait_until(lambda: "not promoting" in read_log() and "--accept-data-loss" in read_log())
    assert "semi-synchronous replication is off" in read_log()
    assert not any(map(is_writable, bank.replicas))
    bank.stop_sentinels()
    assert "may have been lost" in bank.fail_over("--accept-data-loss")["warnings"][0]

    bank.primary.resume()  # Nothing on the server keeps it from acknowledging.
    query(connection, "UPDATE accounts SET balance = 4 WHERE id = 0")
    assert bank.replicas[0].run(f"SELECT balance FROM {bank.accounts} WHERE id = 0") == [(4,)]
    bank.cluster.schema["datanodes"]["dn1"] = bank.primary.url  # A file from before there were replicas.
    bank.cluster.save()
    assert str(bank.replicas[0].port) in bank.cli("sql", SERVER_ID_SQL).stdout
    bank.set_replicas(*(replica.url for replica in bank.replicas))
    assert bank.fail_over("--rejoin") == {"rejoined": [format_address(bank.primary)], "problems": []}
    wait_for_replicas(bank.replicas[0], bank.primary)


def test_no_promotion_while_a_replica_that_may_be_ahead_is_unreachable(open_bank):
    bank = open_bank()
    bank.replicas[1].pause()
    bank.primary.pause()
    assert "of which 2 must answer and 1 do" in bank.cli("failover", "dn1").stderr
    assert not is_writable(bank.replicas[0])


def test_a_majority_of_sentinels_replaces_a_paused_primary(open_bank):
    bank = open_bank(sentinels={"count": 3, "down_after": 1})
    old, logs = bank.primary, [bank.start_sentinel(1)]
    late = bank.connect()
    with run_transfers(bank, pair_count=6):  # Enough for the old primary to commit some as a group.
        query(late, "UPDATE accounts SET balance = 9 WHERE id = 0")
        wait_until(lambda: "the primary is 127" in logs[0]())
        old.pause()
        wait_until(lambda: "subjectively down; 1 of 3" in logs[0]())
        logs.append(bank.start_sentinel(1))  # Two sentinels with the same id have one vote.
        wait_until(lambda: "subjectively down; 1 of 3" in logs[1]())
        assert not any(map(is_writable, bank.replicas))
        logs += [bank.start_sentinel(2), bank.start_sentinel(3)]
        wait_until(lambda: any("promoted" in log() for log in logs))
        old.resume()
        with pytest.raises(pymysql.OperationalError):
            late.commit()
        wait_until(lambda: any("has rejoined" in log() or "must be rebuilt" in log() for log in logs))
        assert not is_writable(old)
    assert sum(log().count("promoted") for log in logs) == 1
    assert sum(map(is_writable, bank.replicas)) == 1
    assert query(bank.connect(), "SELECT balance FROM accounts WHERE id = 0") == [(0,)]


def test_an_interrupted_switch_is_finished_with_the_documented_privileges(open_bank, monkeypatch):
    bank = open_bank()
    old, new, other = bank.primary, *bank.replicas
    user, grants = bank.cluster.name, "SUPER, PROCESS, RELOAD, REPLICATION SLAVE, "
    if old.kind == "mariadb":
        grants += (
            "REPLICA MONITOR, READ_ONLY ADMIN, REPLICATION SLAVE ADMIN, REPLICATION MASTER ADMIN, CONNECTION ADMIN"
        )
    else:
        grants += "REPLICATION CLIENT"
    old.run(f"CREATE USER {user}@'127.0.0.1' IDENTIFIED BY 'it''s'")
    old.run(f"GRANT {grants} ON *.* TO {user}@'127.0.0.1'")
    old.run(f"GRANT ALL ON `{user}%`.* TO {user}@'127.0.0.1'")
    wait_for_replicas(old, new, other)
    url, *replicas = (f"mysql://{user}:it%27s@{format_address(server)}" for server in (old, new, other))
    bank.cluster.schema["datanodes"]["dn1"] = {"url": url, "replicas": replicas}
    bank.cluster.save()

    monkeypatch.setattr(ReplicationAdmin, "replicate_from", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        fail_over(ReplicaTopology(ClusterState(shardsql.load_schema(bank.cluster.path))).get_replica_set("dn1"))
    assert not any(map(is_writable, (old, new, other)))
    outcome = bank.fail_over()
    assert (outcome["primary"], outcome["warnings"]) == (format_address(new), [])
    assert get_source_port(old) == get_source_port(other) == new.port
    query(bank.connect(autocommit=True), "UPDATE accounts SET balance = 1")
