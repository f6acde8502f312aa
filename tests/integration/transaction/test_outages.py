"""Datanodes that crash, stay down or hang."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import sqlalchemy

import shardsql
from shardsql.cluster.cluster import open_cluster
from tests.integration.transaction.bank import (
    COMMITTED_STEPS,
    STEPS,
    assert_raises_code,
    catch_error_code,
    create_bank,
    deposit,
    intercept_commits,
    read_balances,
    reset_accounts,
    simulate_lost_reply,
    wait_for_recovery,
)
from tests.support import query, wait_until


@pytest.fixture(scope="module")
def _mortal_bank(make_module_cluster, mortal_servers):
    return create_bank(make_module_cluster, mortal_servers, timeouts={"connect": 2, "hung": 2})


@pytest.fixture
def bank(_mortal_bank):
    yield _mortal_bank
    reset_accounts(_mortal_bank)


@contextmanager
def keep_server_down(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_server_killed_at_any_step_leaves_all_or_nothing(bank, victim):
    """One crash interrupts a commit at every step, with `victim` as its first datanode and as its second."""
    commits = [(step, (4 * n, 4 * n + 1)) for n, step in enumerate(STEPS)]
    commits += [(step, (4 * n + 3, 4 * n + 2)) for n, step in enumerate(STEPS)]
    arrived, crashed = threading.Semaphore(0), threading.Event()
    connections = [bank.connect() for _ in commits]
    for connection, (_, accounts) in zip(connections, commits, strict=True):
        deposit(connection, *accounts)

    def stop(server_connection):
        arrived.release()
        assert crashed.wait(60)
        if server_connection.datanode == f"dn{victim + 1}":
            simulate_lost_reply(server_connection)

    with intercept_commits() as commit, ThreadPoolExecutor(len(commits)) as threads:
        futures = [
            threads.submit(catch_error_code, commit, c, step, stop)
            for c, (step, _) in zip(connections, commits, strict=False)
        ]
        assert all(arrived.acquire(timeout=60) for _ in commits)
        with keep_server_down(bank.servers[victim]):
            crashed.set()
            codes = [future.result() for future in futures]
    wait_for_recovery(bank)
    for (step, accounts), code in zip(commits, codes, strict=True):
        committed = code is None or step in COMMITTED_STEPS
        assert read_balances(bank, *accounts) == [int(committed)] * 2, (step, accounts, code)
        assert code in (None, 2013)
    assert None in codes
    assert 2013 in codes


def test_acknowledged_commits_outlive_a_crash_of_everything_and_their_decisions(bank):
    connection, recovery = bank.connect(), open_cluster(bank.path).recovery
    query(connection, "SELECT * FROM accounts WHERE id = 1")
    deposit(connection, 2)  # dn1's last work is the only write of a transaction that began elsewhere.
    other = bank.connect()
    deposit(other, 4, 5)
    other.commit()
    connection.commit()
    recovery.run_recovery_pass()
    for server in reversed(bank.servers):
        server.kill()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda server: server.start(), bank.servers))
    wait_for_recovery(bank)
    assert read_balances(bank, 2, 4, 5) == [1, 1, 1]


def test_while_home_is_down_only_what_needs_it_fails_and_then_all_recovers(bank):
    engine = shardsql.create_engine(bank.path, pool_size=1, max_overflow=0)
    count = sqlalchemy.text("SELECT COUNT(*) FROM accounts")
    with engine.connect() as pooled:
        total = pooled.scalar(count)
    spanning, elsewhere, idle = bank.connect(), bank.connect(), bank.connect(autocommit=True)
    deposit(spanning, 1, 0)
    deposit(elsewhere, 3)
    deposit(idle, 10, 11)
    with keep_server_down(bank.servers[0]):
        with assert_raises_code(2013, "dn1"):
            deposit(spanning, 2)
        with assert_raises_code(2013, "rolled back"):
            deposit(spanning, 1)
        with assert_raises_code(2013, "rolled back"):
            spanning.commit()

        with assert_raises_code(2003, "dn1"):
            query(elsewhere, "UPDATE accounts SET balance = 9 WHERE id IN (5, 6)")
        elsewhere.commit()

        deposit(idle, 11)
        for sql in ("SELECT COUNT(*) FROM accounts", "SELECT * FROM accounts", "UPDATE accounts SET balance = 9"):
            with assert_raises_code(2003, "dn1"):
                query(idle, sql)
        with assert_raises_code(2003, "dn1"):
            query(idle, "START TRANSACTION WITH CONSISTENT SNAPSHOT")
        idle.rollback()

        with engine.connect() as pooled, pytest.raises(sqlalchemy.exc.OperationalError, match="dn1"):
            pooled.scalar(count)
        started = bank.cli("sql", "UPDATE accounts SET balance = 7 WHERE id = 7")
        assert started.returncode == 0, started.stderr
    deposit(idle, 10)
    with engine.connect() as pooled:
        assert pooled.scalar(count) == total
    engine.dispose()
    assert read_balances(bank, 0, 1, 3, 5, 6, 7, 10, 11) == [0, 0, 1, 0, 0, 7, 2, 2]


def test_a_hung_datanode_fails_only_what_needs_it(bank, make_cluster):
    reader, writer = bank.connect(autocommit=True), bank.connect()
    query(reader, "SELECT * FROM accounts")
    deposit(writer, 0, 1)
    spanning = bank.connect()
    deposit(spanning, 4, 5)
    settings = {"name": bank.name, "timeouts": {"connect": 2, "hung": 600, "statement": 1.5}}
    with_timeout = make_cluster(bank.schema["rules"], bank.schema["tables"], bank.servers, **settings).connect()
    deposit(with_timeout, 7)
    with_timeout.session.cluster.pool.close_idle_connections()
    bank.servers[1].pause()
    try:
        with ThreadPoolExecutor(3) as threads:
            waiting = [
                threads.submit(catch_error_code, deposit, connection, 9) for connection in (spanning, with_timeout)
            ]
            commit_future = threads.submit(catch_error_code, writer.commit)
            deposit(reader, 2)
            with assert_raises_code(2013, "dn2"):
                query(reader, "SELECT * FROM accounts")
            with assert_raises_code(2003, "dn2"):
                deposit(reader, 3)
            assert [future.result(60) for future in (commit_future, *waiting)] == [2013] * 3
    finally:
        bank.servers[1].resume()
    wait_until(lambda: catch_error_code(deposit, reader, 1) is None)  # It waits for the lock of the abandoned branch.
    assert read_balances(bank, 0, 1, 2, 3) == [0, 1, 1, 0]


def test_a_slow_statement_is_not_taken_for_a_hung_datanode(bank):
    assert query(bank.connect(), "SELECT SLEEP(2.5) FROM accounts WHERE id = 1") == [(0,)]
