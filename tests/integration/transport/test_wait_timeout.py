"""wait_timeout applies to a logical connection as a whole, as on one server, and not to each server connection."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.transaction.bank import assert_raises_code, create_bank, deposit, read_balances
from tests.support import query, wait_until

BUSY_SECONDS = 2.5
"""Longer than wait_timeout, which is 1."""


@pytest.fixture(scope="module")
def bank(make_module_cluster, datanodes):
    """A cluster on servers whose new connections have a wait_timeout of 1 s."""
    for server in datanodes:
        server.run("SET GLOBAL wait_timeout = 1")
    try:
        yield create_bank(make_module_cluster)
    finally:
        for server in datanodes:
            server.run("SET GLOBAL wait_timeout = DEFAULT")


def repeat_while_busy(work):
    deadline = time.monotonic() + BUSY_SECONDS
    while time.monotonic() < deadline:
        work()
        time.sleep(0.1)


def is_lock_free(bank, name):
    return bank.servers[0].run("SELECT IS_FREE_LOCK(%s)", (name,)) == [(1,)]


def test_a_connection_that_is_busy_on_one_datanode_keeps_its_locks_on_another(bank):
    busy_work = {
        10: lambda connection: repeat_while_busy(lambda: query(connection, "SELECT * FROM accounts WHERE id = 1")),
        20: lambda connection: query(connection, f"SELECT SLEEP({BUSY_SECONDS}) FROM accounts WHERE id = 1"),
        30: lambda connection: repeat_while_busy(connection.ping),
    }
    if bank.schema.get("driver") != "mysqlclient":  # The result of dn2 stays unread while dn1 works.
        scatter = f"SELECT SLEEP({BUSY_SECONDS} * (id = 0)) FROM accounts WHERE id IN (0, 1)"
        busy_work[40] = lambda connection: query(connection, scatter)

    def run_transaction(account):
        with bank.connect() as connection:
            query(connection, f"SELECT GET_LOCK('job{account}', 0)")
            deposit(connection, account, account + 1)
            busy_work[account](connection)
            connection.commit()
            return is_lock_free(bank, f"job{account}"), read_balances(bank, account, account + 1)

    with ThreadPoolExecutor(len(busy_work)) as threads:
        assert list(threads.map(run_transaction, busy_work)) == [(False, [1, 1])] * len(busy_work)


def test_ddl_that_waits_keeps_its_server_connections_and_named_locks(bank):
    with bank.connect() as holder, bank.connect() as migrator, ThreadPoolExecutor(1) as threads:
        query(migrator, "SELECT GET_LOCK('migration', 0)")
        deposit(holder, 51)
        alter = threads.submit(query, migrator, "ALTER TABLE accounts ADD note INT")
        repeat_while_busy(holder.ping)
        holder.commit()
        alter.result()
        assert not is_lock_free(bank, "migration")
        assert query(migrator, "SELECT balance, note FROM accounts WHERE id = 51") == [(1, None)]


def test_an_idle_connection_times_out(bank):
    with bank.connect() as connection:
        query(connection, "SELECT GET_LOCK('idle', 0)")
        deposit(connection, 60, 61)
        wait_until(lambda: is_lock_free(bank, "idle"), timeout=10)
        with assert_raises_code(2013):
            connection.commit()
    assert read_balances(bank, 60, 61) == [0, 0]


def test_pings_keep_the_warnings_of_the_last_statement(bank):
    with bank.connect() as connection:
        query(connection, "SELECT CAST('x' AS SIGNED) FROM accounts WHERE id = 0")
        server_connection = connection.session.transaction.connections["dn1"]
        server_connection.activity.until = now = time.monotonic() + 1
        server_connection.ping_if_due(now)
        assert [code for _, code, _ in connection.show_warnings()] == [1292]
