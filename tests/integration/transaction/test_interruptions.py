"""An exception at any point of a statement leaves every connection with no unread results, or closed."""

import errno
import os
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pymysql
import pytest

import shardsql
from shardsql.transaction.cancellation import QueryCanceller
from shardsql.transaction.dispatcher import Dispatcher
from shardsql.transport.connection import ServerConnection
from tests.integration.transaction.bank import (
    ACCOUNT_COUNT,
    assert_raises_code,
    count_prepared,
    count_running,
    create_bank,
    deposit,
    read_balances,
)
from tests.support import query, wait_until

GATHER = "SELECT SUM(previous) FROM (SELECT LAG(id) OVER (ORDER BY id) previous FROM accounts) t"
GATHERED_SUM = sum(range(ACCOUNT_COUNT - 1))
STRIDE = int(os.environ.get("SHARDSQL_INTERRUPT_STRIDE", "3"))
"""Every STRIDE-th call site is interrupted. With 1, all are."""
PACKAGE_DIRECTORY = str(Path(shardsql.__file__).parent)


@contextmanager
def monitor_calls(on_call):
    """Call `on_call(site)` whenever this thread enters a function of shardsql, where a signal handler can run too."""
    monitoring, thread = sys.monitoring, threading.get_ident()

    def on_start(code, _):
        if threading.get_ident() == thread and code.co_filename.startswith(PACKAGE_DIRECTORY):
            caller = sys._getframe(2)
            if code.co_name != "__del__" and caller.f_code.co_filename != __file__:
                on_call((caller.f_code.co_qualname, caller.f_lineno, code.co_qualname))

    monitoring.use_tool_id(monitoring.PROFILER_ID, "interruptions")
    monitoring.register_callback(monitoring.PROFILER_ID, monitoring.events.PY_START, on_start)
    monitoring.set_events(monitoring.PROFILER_ID, monitoring.events.PY_START)
    try:
        yield
    finally:
        monitoring.free_tool_id(monitoring.PROFILER_ID)


def run_interrupted(work, site, error_class, second_delay):
    """Raise at `site`, and again `second_delay` calls later unless that is 0. Return whether `work` was interrupted."""
    calls_since = None

    def on_call(current):
        nonlocal calls_since
        if calls_since is None and current == site:
            calls_since = 0
            raise error_class
        if calls_since is not None:
            calls_since += 1
            if calls_since == second_delay:
                raise error_class

    try:
        with monitor_calls(on_call):
            work()
    except error_class:
        return True
    return False


def are_rows_unlocked(cluster):
    try:
        for number, server in enumerate(cluster.servers):
            server.run(f"SELECT COUNT(*) FROM {cluster.name}__bank_{number:02}_g1.accounts FOR UPDATE NOWAIT")
    except pymysql.OperationalError:
        return False
    return True


def gather(connection):
    assert query(connection, GATHER) == [(GATHERED_SUM,)]


def update_two_datanodes(connection):
    query(connection, "UPDATE accounts SET balance = balance + 1 WHERE id IN (2, 3)")


def stream(connection):
    cursor = connection.cursor(shardsql.dbapi.SSCursor)
    cursor.execute("SELECT id FROM accounts ORDER BY id")
    assert len(cursor.fetchall()) == ACCOUNT_COUNT


def commit(connection):
    connection.commit()


@pytest.mark.parametrize(
    ("work", "autocommit"),
    [(gather, False), (update_two_datanodes, False), (update_two_datanodes, True), (stream, False), (commit, False)],
)
def test_an_exception_at_any_call_leaves_the_connection_usable_and_no_partial_write(bank, work, autocommit):
    connection, sites = bank.connect(autocommit=autocommit), []
    for _ in range(2):  # The second run has its plan cached, as the interrupted ones do.
        deposit(connection, 0, 1)
        sites.clear()
        with monitor_calls(sites.append):
            work(connection)
        connection.rollback()
    interruption_count = 0
    for index, site in enumerate(list(dict.fromkeys(sites))[::STRIDE]):
        deposit(connection, 0, 1)
        error_class = (KeyboardInterrupt, MemoryError)[index % 2]
        interruption_count += run_interrupted(
            lambda: work(connection), site, error_class, second_delay=index % 3 * index
        )
        with suppress(pymysql.OperationalError):
            connection.commit()
        connection.rollback()
        assert [query(connection, f"SELECT id FROM accounts WHERE id = {n}") for n in range(2)] == [[(0,)], [(1,)]], (
            site
        )
        connection.rollback()
        while count_prepared(bank):
            connection.session.cluster.recovery.run_recovery_pass()
        wait_until(lambda: are_rows_unlocked(bank), timeout=10)
        first, second, third, fourth = read_balances(bank, 0, 1, 2, 3)
        assert (first, third) == (second, fourth), site
    assert interruption_count


@pytest.mark.parametrize("statement", [GATHER, "DELETE FROM accounts ORDER BY balance LIMIT 150"])
def test_a_full_temporary_directory_releases_the_locks(bank, monkeypatch, statement):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    connection = bank.connect()
    deposit(connection, 0, 1)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile.SpooledTemporaryFile, "write", fail_to_write)
        with pytest.raises(OSError, match="No space left"):
            query(connection, statement)
    wait_until(lambda: are_rows_unlocked(bank), timeout=10)
    with assert_raises_code(2013, "rolled back"):
        connection.commit()
    assert query(connection, "SELECT COUNT(*), SUM(balance) FROM accounts") == [(ACCOUNT_COUNT, 0)]


def test_a_second_interruption_during_cleanup_still_stops_the_statement(bank, monkeypatch):
    kill, main_thread = QueryCanceller._send_kill, threading.current_thread()

    def interrupt_wait(*_):
        raise KeyboardInterrupt

    def interrupt_kill(*arguments):
        if threading.current_thread() is main_thread:
            raise KeyboardInterrupt
        kill(*arguments)

    connection = bank.connect()
    deposit(connection, 0, 1)
    monkeypatch.setattr(Dispatcher, "_handle_wait", interrupt_wait)
    monkeypatch.setattr(QueryCanceller, "_send_kill", interrupt_kill)
    with pytest.raises(KeyboardInterrupt):
        query(connection, "SELECT BENCHMARK(10000000000, SHA2(id, 256)) FROM accounts")
    wait_until(lambda: not count_running(bank, "BENCHMARK") and are_rows_unlocked(bank), timeout=10)
    with assert_raises_code(2013, "interrupted"):
        connection.commit()


def test_a_commit_that_was_interrupted_is_not_reported_as_done_or_rolled_back(bank, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    connection = bank.connect()
    deposit(connection, 0)
    with monkeypatch.context() as patch:
        patch.setattr(connection.session.transaction.connections["dn1"], "receive", interrupt)
        with pytest.raises(KeyboardInterrupt):
            connection.commit()
    with assert_raises_code(2013, "outcome of the commit is unknown"):
        connection.commit()


def test_text_that_cannot_be_encoded_keeps_the_transaction(bank):
    connection = bank.connect()
    deposit(connection, 0)
    with pytest.raises(UnicodeEncodeError):
        query(connection, "UPDATE accounts SET balance = LENGTH('\ud800') WHERE id = 1")
    deposit(connection, 1)
    assert read_balances(bank, 0, 1) == [0, 0]
    connection.commit()
    assert read_balances(bank, 0, 1) == [1, 1]


@pytest.mark.parametrize("condition", ["id = 0", "TRUE"])
def test_ping_during_a_stream_in_a_transaction_keeps_every_row(bank, condition):
    connection = bank.connect()
    deposit(connection, 0, 1)
    statement = f"SELECT id FROM accounts WHERE {condition} ORDER BY id"
    expected = query(connection, statement)
    cursor = connection.cursor(shardsql.dbapi.SSCursor)
    cursor.execute(statement)
    connection.ping()
    assert cursor.fetchall() == expected
    connection.commit()
    assert read_balances(bank, 0, 1) == [1, 1]


@pytest.fixture(scope="module")
def bank_with_timeout(make_module_cluster):
    return create_bank(make_module_cluster, timeouts={"statement": 0.5})


def test_the_statement_timeout_holds_after_an_internal_retry(make_cluster):
    bank = create_bank(make_cluster)
    bank.schema["timeouts"] = {"statement": 0.5}
    bank.save()
    connection, statement = bank.connect(), "SELECT SLEEP(5) FROM accounts WHERE id = 0 FOR UPDATE"
    bank.schema["timeouts"] = {}
    bank.save()
    query(bank.connect(), "ALTER TABLE accounts ADD note INT")  # Through another Cluster, so the first plan is stale.
    with assert_raises_code(3024):
        query(connection, statement)


def test_an_autocommit_write_that_times_out_before_its_commit_changes_nothing(bank_with_timeout):
    with bank_with_timeout.connect() as holder:
        deposit(holder, 0)
        with assert_raises_code(3024):
            deposit(bank_with_timeout.connect(autocommit=True), 0)
    assert read_balances(bank_with_timeout, 0) == [0]


def test_an_interruption_error_from_commit_is_an_unknown_outcome(bank_with_timeout, monkeypatch):
    connection, receive = bank_with_timeout.connect(autocommit=True), ServerConnection.receive
    deposit(connection, 4)
    server_connection = connection.session.transaction.connections["dn1"]

    def fail_last_result(stream=False):
        result = receive(server_connection, stream)
        if not server_connection.has_pending_results:
            raise pymysql.OperationalError(1317, "Query execution was interrupted")
        return result

    monkeypatch.setattr(server_connection, "receive", fail_last_result)
    with assert_raises_code(2013, "the outcome of the commit is unknown"):
        deposit(connection, 4)
    assert server_connection.closed
    assert read_balances(bank_with_timeout, 4) == [2]


def test_a_timeout_in_a_statement_that_commits_by_itself_is_an_unknown_outcome(bank_with_timeout):
    connection = bank_with_timeout.connect(autocommit=True)
    query(connection, "CREATE PROCEDURE spin() LOOP SET @turn = 1; END LOOP")
    with assert_raises_code(2013, "the outcome of the commit is unknown"):
        query(connection, "CALL spin()")


def test_a_statement_that_cannot_be_killed_ends_with_a_lost_connection(bank_with_timeout, monkeypatch):
    def refuse_kill(*_):
        raise pymysql.OperationalError(2013, "the connection is waiting for a replica")

    connection = bank_with_timeout.connect(autocommit=True)
    monkeypatch.setattr(connection.session.cluster.pool, "send_kill", refuse_kill)
    with assert_raises_code(2013):
        query(connection, "UPDATE accounts SET balance = SLEEP(3) WHERE id = 6")
