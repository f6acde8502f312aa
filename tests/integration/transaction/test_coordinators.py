"""An application's XA transaction that conflicts with DDL."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from shardsql.ddl.executor import DdlExecutor
from tests.integration.transaction.bank import assert_raises_code, create_bank, deposit, read_balances
from tests.support import query
from tests.support.resharding import open_stale_connection


@pytest.fixture
def bank(make_cluster):
    bank = create_bank(make_cluster)
    query(bank.connect(), "CREATE TABLE rates (id INT PRIMARY KEY)")
    return bank


@contextmanager
def pause_alter_at_fence(bank, monkeypatch, timeout):
    """Pause an ALTER after it has fenced the table, for `timeout` seconds or until the block ends."""
    fenced, ended, drop_guards = threading.Event(), threading.Event(), DdlExecutor.drop_guards

    def drop_and_wait(self, versions):
        drop_guards(self, versions := set(versions))
        if versions and not fenced.is_set():
            fenced.set()
            ended.wait(timeout)

    monkeypatch.setattr(DdlExecutor, "drop_guards", drop_and_wait)
    with ThreadPoolExecutor(1) as thread:
        alter_future = thread.submit(query, bank.connect(), "ALTER TABLE accounts ADD other INT")
        assert fenced.wait(30)
        yield
        ended.set()
    alter_future.result()


def test_its_first_write_waits_for_the_ddl(bank, monkeypatch):
    with open_stale_connection(bank, autocommit=True) as connection, pause_alter_at_fence(bank, monkeypatch, 0.1):
        query(connection, "XA START 'x'")
        deposit(connection, 1)
        query(connection, "XA END 'x'")
        query(connection, "XA COMMIT 'x' ONE PHASE")
    assert read_balances(bank, 1) == [1]


def test_once_it_is_rolled_back_no_later_statement_commits_alone(bank, monkeypatch):
    with open_stale_connection(bank, autocommit=True) as connection:
        with pause_alter_at_fence(bank, monkeypatch, 30):
            query(connection, "XA START 'x'")
            query(connection, "INSERT INTO rates VALUES (1)")
            with assert_raises_code(1213):
                deposit(connection, 1)
        with assert_raises_code(1402, "rolled back"):
            deposit(connection, 1)
        query(connection, "XA ROLLBACK 'x'")
        assert (query(connection, "SELECT * FROM rates"), read_balances(bank, 1)) == ([], [0])
