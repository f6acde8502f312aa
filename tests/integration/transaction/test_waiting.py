"""Deadlocks, lock waits, timeouts and Ctrl-C."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.integration.transaction.bank import (
    assert_raises_code,
    catch_error_code,
    count_running,
    create_bank,
    deposit,
    read_balances,
    run_concurrently,
)
from tests.support import query, wait_until

INCREMENT = "UPDATE accounts SET balance = balance + 1 WHERE "
SLEEP_SQL = "SELECT id, SLEEP(100) FROM accounts"


def provoke_deadlock(cluster, *parties):
    """Lock the first rows of each of `parties`, then update their second rows concurrently.

    Return each error code, or None.
    """
    barrier = threading.Barrier(len(parties), timeout=30)

    def run_transaction(first, second):
        connection = cluster.connect()
        query(connection, INCREMENT + first)
        barrier.wait()
        code = catch_error_code(query, connection, INCREMENT + second)
        connection.commit()
        return code

    return run_concurrently(*(partial(run_transaction, *predicates) for predicates in parties))


@pytest.mark.parametrize(
    "parties",
    [
        [("id = 0", "id = 1"), ("id = 1", "id = 0")],
        [("id = 0", "id IN (1, 2)"), ("id = 1", "id IN (0, 3)")],
        [("id = 0", "id IN (1, 2)"), ("id IN (1, 2)", "id = 0")],
        [("id = 0", "id = 2"), ("id = 2", "id = 1"), ("id = 1", "id = 0")],
    ],
    ids=["two", "scatter", "waiting on both", "one party on one datanode"],
)
def test_a_deadlock_has_exactly_one_victim(bank, parties):
    codes = provoke_deadlock(bank, *parties)
    assert sorted(codes, key=bool) == [None] * (len(parties) - 1) + [1213]
    survived = [part for party, code in zip(parties, codes, strict=True) if not code for part in party]
    expected = "SELECT " + " + ".join(f"({part})" for part in survived) + " FROM accounts ORDER BY id"
    connection = bank.connect()
    assert query(connection, "SELECT balance FROM accounts ORDER BY id") == query(connection, expected)


def test_a_deadlock_of_three_over_three_datanodes(bank_of_three):
    codes = provoke_deadlock(bank_of_three, ("id = 0", "id = 1"), ("id = 1", "id = 2"), ("id = 2", "id = 0"))
    assert sorted(codes, key=bool) == [None, None, 1213]
    assert sum(read_balances(bank_of_three, 0, 1, 2)) == 4


@pytest.mark.parametrize("other", [1, 0], ids=["first datanode", "later datanode"])
def test_a_deadlock_on_one_datanode_undoes_the_victim_on_all(bank, other):
    account_id = 1 - other
    barrier = threading.Barrier(2, timeout=30)

    def deposit_in_order(own, first, second):
        connection = bank.connect()
        deposit(connection, *sorted([own, first], key=lambda account: account % 2))
        barrier.wait()
        code = catch_error_code(deposit, connection, second)
        connection.commit()
        return code

    codes = run_concurrently(
        partial(deposit_in_order, 10 + other, account_id, account_id + 2),
        partial(deposit_in_order, 20 + other, account_id + 2, account_id),
    )
    assert sorted(codes, key=bool) == [None, 1213]
    assert read_balances(bank, 10 + other, 20 + other, account_id, account_id + 2) == [
        int(not code) for code in codes
    ] + [1, 1]


def test_an_ordinary_wait_lasts_until_the_servers_timeout_and_loses_only_its_statement(bank):
    holder, waiter = bank.connect(), bank.connect()
    deposit(holder, 0, 1)
    deposit(waiter, 2, 3)
    query(waiter, "SET innodb_lock_wait_timeout = 2")
    with assert_raises_code(1205):
        query(waiter, INCREMENT + "id IN (1, 4)")
    waiter.commit()
    assert read_balances(bank, 1, 2, 3, 4) == [0, 1, 1, 0]


def test_a_statement_timeout_cancels_on_every_datanode_and_keeps_the_transaction(make_cluster):
    bank = create_bank(make_cluster)
    bank.schema["timeouts"] = {"statement": 1}
    bank.save()
    connection, holder = bank.connect(), bank.connect()
    deposit(connection, 0, 1)
    with assert_raises_code(3024, "timeouts.statement"):
        query(connection, SLEEP_SQL + " WHERE id < 2")
    assert not count_running(bank, "SLEEP(100)")
    deposit(holder, 9)
    with assert_raises_code(3024):
        query(connection, INCREMENT + "id IN (2, 3, 9)")
    connection.commit()
    assert read_balances(bank, 0, 1, 2, 3) == [1, 1, 0, 0]


@pytest.mark.parametrize("autocommit", [False, True])
def test_ctrl_c_cancels_on_every_datanode(bank, autocommit):
    connection = bank.connect(autocommit=autocommit)
    deposit(connection, 0, 1)

    def send_sigint():
        wait_until(lambda: count_running(bank, "SLEEP(100)") == 2)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    try:
        with ThreadPoolExecutor(1) as threads, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threads.submit(send_sigint)
            query(connection, SLEEP_SQL)
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_until(lambda: not count_running(bank, "SLEEP(100)"), timeout=4)  # SLEEP checks its socket after 5 s.
    if not autocommit:
        with assert_raises_code(2013, "interrupted"):
            connection.commit()
    assert query(connection, "SELECT SUM(balance) FROM accounts") == [(2 * autocommit,)]
