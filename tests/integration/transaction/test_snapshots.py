"""One snapshot of the whole cluster."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardsql
from shardsql.cluster import snapshots
from tests.integration.transaction.bank import (
    STEPS,
    assert_raises_code,
    create_bank,
    deposit,
    intercept_commits,
    read_balances,
    signal_routers_in_commit,
)
from tests.support import query, wait_until

START = "START TRANSACTION WITH CONSISTENT SNAPSHOT"
READ = "SELECT balance FROM accounts WHERE id = "


def has_torn_read(cluster, read):
    """Read one datanode, commit on both, and return whether a read of the other sees that commit."""
    first = read(READ + "0")
    with cluster.connect() as writer:
        deposit(writer, 0, 1)
        writer.commit()
    return read(READ + "1") != first


@pytest.mark.parametrize(
    ("statements", "torn"),
    [
        ([], True),
        ([START], False),
        (["SET TRANSACTION ISOLATION LEVEL CONSISTENT SNAPSHOT"], False),
        (["SET SESSION TRANSACTION ISOLATION LEVEL CONSISTENT SNAPSHOT", "SELECT 1"], False),
        ([START, "COMMIT"], True),
    ],
)
def test_by_statement(bank, statements, torn):
    reader = bank.connect()
    for sql in statements:
        query(reader, sql)
    assert has_torn_read(bank, lambda sql: query(reader, sql)) is torn


def test_by_isolation_level(bank):
    engine = shardsql.create_engine(bank.path, isolation_level="CONSISTENT SNAPSHOT")
    for _ in range(2):
        with engine.connect() as reader:
            assert not has_torn_read(bank, lambda sql: reader.exec_driver_sql(sql).all())
    engine.dispose()


def test_by_setting(make_cluster):
    bank = create_bank(make_cluster, consistent_snapshot=True)
    reader = bank.connect()
    assert not has_torn_read(bank, lambda sql: query(reader, sql))
    assert read_sums_during_transfers(bank, bank.connect(autocommit=True), [], writers=2) == {0}


def test_it_outlasts_a_rollback_to_an_earlier_savepoint(bank):
    reader = bank.connect()
    for sql in ("SET TRANSACTION ISOLATION LEVEL CONSISTENT SNAPSHOT", "SAVEPOINT a", READ + "0", READ + "1"):
        query(reader, sql)
    deposit(bank.connect(autocommit=True), 1)
    query(reader, "ROLLBACK TO a")
    assert query(reader, READ + "1") == [(0,)]


def read_sums_during_transfers(bank, reader, setup_statements, writers):
    stop = threading.Event()

    def transfer(number):
        connection, pair = bank.connect(), (10 + 2 * number, 11 + 2 * number)
        for count in range(5000):
            if stop.is_set():
                return count
            deposit(connection, pair[number % 2])
            deposit(connection, pair[1 - number % 2], amount=-1)
            connection.commit()
        return 5000

    with ThreadPoolExecutor(writers) as threads:
        counts = [threads.submit(transfer, number) for number in range(writers)]
        sums = set()
        try:
            wait_until(lambda: read_balances(bank, 10) != [0])
            for _ in range(60):
                for sql in setup_statements:
                    query(reader, sql)
                sums.update(query(reader, "SELECT SUM(balance) FROM accounts WHERE id >= 10")[0])
        finally:
            stop.set()
    assert all(count.result() for count in counts)
    return sums


def test_sums_are_consistent_under_many_writers(bank):
    assert read_sums_during_transfers(bank, bank.connect(), [START], writers=8) == {0}


@pytest.mark.parametrize("step", STEPS, ids="-".join)
def test_it_waits_for_a_commit_under_way(bank, step):
    reader, writer = bank.connect(), bank.connect()
    deposit(writer, 0, 1)
    with intercept_commits() as commit, ThreadPoolExecutor(1) as threads:
        started = []

        def start_snapshot(_):
            started.append(threads.submit(query, reader, START))
            threading.Event().wait(0.05)

        commit(writer, step, start_snapshot)
        started[0].result()
    assert query(reader, READ + "0") == query(reader, READ + "1")


def test_suspended_routers_delay_a_snapshot_only_temporarily(bank):
    commits = [(("before", "decide"), (0, 1)), (("after", "decide"), (2, 3)), (("after", "commit"), (4, 5))]
    with signal_routers_in_commit(bank, signal.SIGSTOP, commits):
        reader = bank.connect()
        query(reader, START)
        assert query(reader, "SELECT balance FROM accounts WHERE id < 6 ORDER BY id") == [(0,)] * 4 + [(1,)] * 2


def test_a_snapshot_times_out_on_a_transaction_that_only_the_application_may_finish(bank, monkeypatch):
    monkeypatch.setattr(snapshots, "_PAUSE_TIMEOUT", 1)
    coordinator, reader = bank.connect(), bank.connect()
    for sql in ("XA START 'x'", "UPDATE accounts SET balance = 1 WHERE id < 2", "XA END 'x'", "XA PREPARE 'x'"):
        query(coordinator, sql)
    with assert_raises_code(1213, "in doubt"):
        query(reader, START)
    query(coordinator, "XA COMMIT 'x'")
    query(reader, START)
    assert query(reader, "SELECT SUM(balance) FROM accounts") == [(2,)]
