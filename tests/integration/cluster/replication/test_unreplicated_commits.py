"""A commit that no replica has is never acknowledged or acted on, whatever interrupts its wait."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pymysql
import pytest

from shardsql.cluster.xa import recovery
from tests.support import query, wait_until
from tests.support.replication import set_semi_sync, wait_for_replicas
from tests.support.resharding import open_isolated_cluster

WAITING = "SELECT id FROM information_schema.processlist WHERE state LIKE '%semi-sync ACK%'"


@contextmanager
def replicas_detached(bank):
    """Stop the replicas' receivers, as a network fault would. Yields a thread pool for statements that then wait."""
    wait_for_replicas(bank.primary, *bank.replicas)
    with ThreadPoolExecutor() as threads:
        for replica in bank.replicas:
            replica.run("STOP REPLICA IO_THREAD")
        try:
            yield threads
        finally:
            for replica in bank.replicas:
                replica.run("START REPLICA IO_THREAD")


def begin_transfer(bank, *accounts):
    connection = bank.connect()
    for account, amount in zip(accounts, (-30, 30), strict=True):
        query(connection, "UPDATE accounts SET balance = balance + %s WHERE id = %s", [amount, account])
    return connection


def read_balances(bank, *accounts):
    assert bank.cli("recover").returncode == 0
    rows = dict(query(bank.connect(autocommit=True), "SELECT id, balance FROM accounts"))
    return [rows[account] for account in accounts]


def require_mariadb(bank):
    if bank.primary.kind != "mariadb":
        pytest.skip("no KILL ends the wait for a replica on MySQL")


def test_recovery_leaves_a_decision_that_waits_for_a_replica(open_bank, monkeypatch):
    monkeypatch.setattr(recovery, "STALL_TIMEOUT", 0)
    bank = open_bank()
    connection = begin_transfer(bank, 0, 1)
    with replicas_detached(bank) as threads:
        commit = threads.submit(connection.commit)
        waiting = wait_until(lambda: bank.primary.run(WAITING))
        assert open_isolated_cluster(bank.cluster).recovery.run_recovery_pass() == []
        assert bank.primary.run(WAITING) == waiting
        assert not commit.done() or commit.exception()
        bank.primary.kill()
        assert isinstance(commit.exception(), pymysql.OperationalError)
    bank.primary.start()
    bank.primary.pause()
    assert bank.cli("failover", "dn1", "--accept-data-loss").returncode == 0
    assert sum(read_balances(bank, 0, 1)) == 0


def test_a_statement_timeout_reports_an_unknown_outcome_and_leaves_the_commit_waiting(open_bank):
    bank = open_bank()
    bank.cluster.schema["timeouts"] = {"statement": 0.5}
    bank.cluster.save()
    connection = bank.connect(autocommit=True)
    query(connection, "SELECT * FROM accounts")
    with replicas_detached(bank):
        with pytest.raises(pymysql.OperationalError, match="2013"):
            query(connection, "UPDATE accounts SET balance = 1 WHERE id = 0")
        assert bank.primary.run(WAITING)
        assert bank.primary.run(f"SELECT balance FROM {bank.accounts} WHERE id = 0") == [(0,)]


def test_ctrl_c_leaves_the_commit_waiting(open_bank):
    bank = open_bank()
    script = (
        # A background job inherits an ignored SIGINT.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "import shardsql, sys; cursor = shardsql.connect(sys.argv[1], autocommit=True).cursor();"
        "cursor.execute('SELECT * FROM accounts'); print(flush=True); input();"
        "cursor.execute('UPDATE accounts SET balance = 1 WHERE id = 0')"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script, bank.cluster.path], text=True, **pipes) as process:
        process.stdout.readline()
        with replicas_detached(bank):
            print(file=process.stdin, flush=True)
            wait_until(lambda: bank.primary.run(WAITING))
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate()[1]
            assert bank.primary.run(f"SELECT balance FROM {bank.accounts} WHERE id = 0") == [(0,)]


@pytest.mark.parametrize("accounts", [(0, 1), (1, 0), (0, 2)], ids=["decision", "prepare", "one datanode"])
def test_a_hard_kill_by_an_operator_acknowledges_nothing(open_bank, accounts):
    bank = open_bank()
    require_mariadb(bank)
    connection = begin_transfer(bank, *accounts)
    with replicas_detached(bank) as threads:
        commit = threads.submit(connection.commit)
        ((victim,),) = wait_until(lambda: bank.primary.run(WAITING))
        bank.primary.run(f"KILL QUERY {victim}")
        assert isinstance(commit.exception(timeout=30), pymysql.OperationalError)
        bank.primary.pause()
    bank.fail_over()
    assert read_balances(bank, *accounts) == [0, 0]


def test_a_decision_outlives_a_branch_whose_commit_no_replica_has(open_bank):
    bank = open_bank()
    require_mariadb(bank)
    name, router = bank.cluster.name, open_isolated_cluster(bank.cluster)
    xid = recovery.Xid(f"{name}:ab:999999", "dn2", 999999)
    table = f"{name}__meta.decisions"
    with bank.primary.connect() as coordinator:
        for statement in (f"XA START {xid}", f"UPDATE {bank.accounts} SET balance = 7", f"XA END {xid}"):
            query(coordinator, statement)
        query(coordinator, f"XA PREPARE {xid}")
        with replicas_detached(bank) as threads:
            bank.cluster.servers[1].run(f"INSERT INTO {table} VALUES ('{xid.transaction}', FALSE)")
            commit = threads.submit(query, coordinator, f"XA COMMIT {xid}")
            ((victim,),) = wait_until(lambda: bank.primary.run(WAITING))
            bank.primary.run(f"KILL QUERY {victim}")
            commit.exception()
            router.recovery.run_recovery_pass()
            bank.primary.pause()
    bank.fail_over()
    assert read_balances(bank, 0) == [7]


def test_a_restarted_primary_shows_nothing_that_its_replicas_lack(open_bank):
    bank = open_bank(timeouts={"connect": 1})
    connection = begin_transfer(bank, 0, 1)
    with replicas_detached(bank) as threads:
        commit = threads.submit(connection.commit)
        wait_until(lambda: bank.primary.run(WAITING))
        bank.primary.kill()
        assert isinstance(commit.exception(), pymysql.OperationalError)
        side = "master" if bank.primary.kind == "mariadb" else "source"
        bank.primary.flags.append(f"--rpl-semi-sync-{side}-enabled=ON")
        try:
            bank.primary.start()
        finally:
            bank.primary.flags.pop()
        bank.cli("recover")
        with pytest.raises(pymysql.OperationalError, match="no replica has acknowledged"):
            query(connection, "SELECT balance FROM accounts WHERE id = 0")
        bank.primary.pause()
    bank.fail_over()
    assert read_balances(bank, 0, 1) == [0, 0]


def test_a_primary_that_turned_asynchronous_without_its_replicas_is_not_replaced(open_bank):
    bank = open_bank()
    connection = bank.connect(autocommit=True)
    with replicas_detached(bank):
        set_semi_sync(bank.primary, False)
        open_isolated_cluster(bank.cluster).topology.get_replica_set("dn1").refresh_topology()
        query(connection, "UPDATE accounts SET balance = 1 WHERE id = 0")
        bank.primary.pause()
    assert "semi-synchronous replication is off" in bank.cli("failover", "dn1").stderr


def test_without_witnesses_an_asynchronous_primary_waits_for_its_replicas_to_know(open_bank, make_cluster):
    bank = open_bank()
    cluster = make_cluster({}, {}, [bank.primary], timeouts={"connect": 1})
    cluster.schema["datanodes"]["dn1"] = bank.cluster.schema["datanodes"]["dn1"]
    cluster.save()
    connection = cluster.connect(autocommit=True)
    query(connection, "CREATE TABLE t (id INT PRIMARY KEY)")
    with replicas_detached(bank):
        bank.primary.kill()
        bank.primary.start()  # Semi-synchronous replication is now off.
        for _ in range(2):
            with pytest.raises(pymysql.OperationalError, match="neither its replicas"):
                query(connection, "INSERT INTO t VALUES (1)")
    wait_for_replicas(bank.primary, *bank.replicas)
    query(connection, "INSERT INTO t VALUES (2)")
    assert query(connection, "SELECT id FROM t") == [(2,)]
