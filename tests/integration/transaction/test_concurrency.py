"""Many writers, threads and processes."""

import os
import random
import threading
from functools import partial

import pytest

import shardsql
from tests.integration.transaction.bank import (
    FORK_CONTEXT,
    catch_error_code,
    count_running,
    deposit,
    read_balances,
    run_concurrently,
)
from tests.support import query, wait_until

WRITES = [
    "UPDATE rates SET rate = (rate * 3 + {n}) % 1009 WHERE code = {code}",
    "UPDATE rates SET rate = (rate * 5 + {n}) % 1009 WHERE code >= {code}",
    "UPDATE rates SET rate = {n} WHERE rate % 3 = 1",
    "INSERT INTO rates VALUES ({code}, {n}) ON DUPLICATE KEY UPDATE rate = (rate * 7 + 1) % 1009",
    "INSERT IGNORE INTO rates VALUES ({code}, {n})",
    "REPLACE INTO rates VALUES ({code}, {n})",
    "DELETE FROM rates WHERE code = {code}",
    "DELETE FROM rates WHERE rate % 4 = 0",
]


@pytest.fixture
def rates(bank):
    connection = bank.connect(autocommit=True)
    query(connection, "CREATE TABLE IF NOT EXISTS rates (code INT PRIMARY KEY, rate INT NOT NULL)")
    query(connection, "DELETE FROM rates")
    return lambda: [server.run(f"SELECT * FROM {bank.name}.rates ORDER BY code") for server in bank.servers]


@pytest.mark.parametrize("level", ["READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_broadcast_copies_agree_under_concurrent_writers(bank, rates, level):
    connections = [bank.connect(autocommit=bool(number % 2)) for number in range(4)]
    for connection in connections:
        query(connection, f"SET SESSION TRANSACTION ISOLATION LEVEL {level}")
    rngs = [random.Random(number) for number in range(4)]

    def write(connection, rng):
        codes = []
        for _ in range(4):
            sql = rng.choice(WRITES).format(code=rng.randrange(6), n=rng.randrange(1000))
            codes.append(catch_error_code(query, connection, sql))
            connection.commit()
        return codes

    # Under SERIALIZABLE, one MariaDB server with innodb_snapshot_isolation also fails these writes with 1020.
    retryable_codes = {1213, 1020} if level == "SERIALIZABLE" else {1213}
    for _ in range(15):  # Later writes could hide a difference.
        codes = {
            code
            for batch in run_concurrently(*map(partial, [write] * 4, connections, rngs, strict=True))
            for code in batch
        }
        assert codes - retryable_codes == {None}
        first, second = rates()
        assert first == second


def test_broadcast_writers_do_not_deadlock_on_the_order_of_copies(bank, rates):
    query(bank.connect(autocommit=True), "INSERT INTO rates VALUES (1, 0)")

    def write(account):
        connection = bank.connect()
        for _ in range(25):
            deposit(connection, account)  # So half of them begin on each datanode.
            query(connection, "UPDATE rates SET rate = rate + 1 WHERE code = 1")
            connection.commit()

    run_concurrently(*(partial(write, account) for account in range(4)))
    assert rates() == [[(1, 100)]] * 2


def test_threads_share_an_engine(bank):
    engine = shardsql.create_engine(bank.path, pool_size=4)

    def run_transactions(number):
        for _ in range(15):
            with engine.begin() as connection:
                for account in (number % 3 * 2, 7 + number % 2 * 2):
                    connection.exec_driver_sql(f"UPDATE accounts SET balance = balance + 1 WHERE id = {account}")

    run_concurrently(*(partial(run_transactions, number) for number in range(12)))
    engine.dispose()
    assert read_balances(bank, 0, 2, 4, 7, 9) == [60, 60, 60, 90, 90]


def run_in_child(operation):
    process = FORK_CONTEXT.Process(target=operation, daemon=True)
    process.start()
    process.join(30)
    process.kill()
    return process.exitcode


def test_a_child_uses_an_inherited_pool_without_harming_its_parent(bank):
    engine = shardsql.create_engine(bank.path, pool_size=1, max_overflow=0)

    def run_transaction():
        with engine.begin() as connection:
            connection.exec_driver_sql("UPDATE accounts SET balance = balance + 1 WHERE id < 2")

    run_transaction()
    assert [run_in_child(run_transaction), run_in_child(lambda: (run_transaction(), engine.dispose()))] == [0, 0]
    run_transaction()
    engine.dispose()
    assert read_balances(bank, 0, 1) == [4, 4]


@pytest.mark.parametrize(("end", "code"), [("commit", 2013), ("rollback", None), ("close", None)])
def test_a_child_cannot_end_its_parents_transaction(bank, end, code):
    connection = bank.connect()
    deposit(connection, 0, 1)
    assert run_in_child(lambda: os._exit(catch_error_code(getattr(connection, end)) != code)) == 0
    assert read_balances(bank, 0, 1) == [0, 0]
    connection.commit()
    assert read_balances(bank, 0, 1) == [1, 1]


def test_a_fork_while_another_thread_waits_for_a_server(bank):
    holder, waiter = bank.connect(), bank.connect(autocommit=True)
    deposit(holder, 0)
    thread = threading.Thread(target=deposit, args=(waiter, 0))
    thread.start()
    wait_until(lambda: count_running(bank, "balance + 1"))
    try:
        assert run_in_child(lambda: deposit(bank.connect(autocommit=True), 1)) == 0
    finally:
        holder.commit()
        thread.join()
    assert read_balances(bank, 0, 1) == [2, 1]
