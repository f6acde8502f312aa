"""An accounts table, and fault injection at each step of a commit."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pymysql
import pytest

from shardsql.transport.connection import ServerConnection
from tests.support import query, wait_until

FORK_CONTEXT = multiprocessing.get_context("fork")
ACCOUNT_COUNT = 200

ROUND_TRIPS = [("prepare", "decide"), ("commit",), ("finish",)]
STEPS = [(when, step) for steps in ROUND_TRIPS for when in ("before", "after") for step in steps]
"""Every point between the requests and replies of a commit on several datanodes."""
COMMITTED_STEPS = STEPS[STEPS.index(("after", "commit")) :]
_STEP_SQL = {"decide": ".decisions VALUES", "prepare": "XA PREPARE", "finish": "XA COMMIT"}


def create_bank(make_cluster, servers=None, **settings):
    """Create a cluster in which account n is on datanode n mod N and has a balance of 0."""
    libraries = [f"dn{number + 1}" for number in range(len(servers) if servers else 2)]
    rules = {"bank": {"function": "routing_table", "libraries": libraries}}
    tables = {"accounts": {"rule": "bank", "key": "id"}, "rates": "broadcast"}
    cluster = make_cluster(rules, tables, servers, **settings)
    with cluster.connect(autocommit=True) as connection:
        query(connection, "CREATE TABLE accounts (id INT PRIMARY KEY, balance INT NOT NULL, CHECK (balance < 1000000))")
        query(connection, "INSERT INTO accounts VALUES " + ",".join(f"({n}, 0)" for n in range(ACCOUNT_COUNT)))
    return cluster


def reset_accounts(cluster):
    cluster.close()
    with cluster.connect(autocommit=True) as connection:
        query(connection, f"DELETE FROM accounts WHERE id >= {ACCOUNT_COUNT}")
        query(connection, "UPDATE accounts SET balance = 0")


def deposit(connection, *accounts, amount=1):
    for account in accounts:
        query(connection, "UPDATE accounts SET balance = balance + %s WHERE id = %s", (amount, account))


def read_balances(cluster, *accounts):
    """Read the committed balances of `accounts` directly from the servers."""
    values = []
    for account in accounts:
        index = account % len(cluster.servers)
        library = f"{cluster.name}__bank_{index:02}_g1"
        values += cluster.servers[index].run(f"SELECT balance FROM {library}.accounts WHERE id = {account}")[0]
    return values


def count_prepared(cluster):
    """Return the number of prepared XA branches of `cluster`."""
    count = 0
    for server in cluster.servers:
        with server.connect(use_unicode=False) as connection:
            count += sum(cluster.name.encode() in row[3] for row in query(connection, "XA RECOVER"))
    return count


def count_decisions(cluster):
    return sum(server.run(f"SELECT COUNT(*) FROM {cluster.name}__meta.decisions")[0][0] for server in cluster.servers)


def count_running(cluster, text):
    """Return the number of datanodes that are running a statement that contains `text`."""
    sql = "SELECT 1 FROM information_schema.processlist WHERE db = %s AND LOCATE(%s, info)"
    return sum(bool(server.run(sql, (cluster.name, text))) for server in cluster.servers)


@contextmanager
def assert_raises_code(code, text=""):
    with pytest.raises(pymysql.Error) as raised:
        yield
    assert raised.value.args[0] == code, raised.value
    assert text in raised.value.args[1]


def catch_error_code(operation, *arguments):
    """Call `operation` and return the code of the database error that it raises, or None."""
    try:
        operation(*arguments)
    except pymysql.Error as error:
        return error.args[0]
    return None


def run_concurrently(*jobs):
    with ThreadPoolExecutor(len(jobs)) as threads:
        return [future.result() for future in [threads.submit(job) for job in jobs]]


@contextmanager
def intercept_commits():
    """Yield `commit(connection, step, stop)`, which commits and calls `stop(server_connection)` once, at `step`."""
    local, send, finish = threading.local(), ServerConnection.send, ServerConnection.receive_all

    def stop_if_at_step(when, server_connection):
        if getattr(local, "step", None) and local.step[0] == when:
            sql, name = local.sent[server_connection], local.step[1]
            if (sql == "COMMIT" or "ELSE COMMIT" in sql) if name == "commit" else _STEP_SQL[name] in sql:
                local.step = None
                local.stop(server_connection)

    def patched_send(server_connection, sql):
        if getattr(local, "step", None):
            local.sent[server_connection] = sql
        stop_if_at_step("before", server_connection)
        send(server_connection, sql)

    def patched_finish(server_connection):
        result = finish(server_connection)
        stop_if_at_step("after", server_connection)
        return result

    def commit(connection, step, stop):
        local.step, local.stop, local.sent = step, stop, {}
        try:
            connection.commit()
        finally:
            unreached_step, local.step = local.step, None
        assert not unreached_step, f"the commit has no step {step}"

    with (
        patch.object(ServerConnection, "send", patched_send),
        patch.object(ServerConnection, "receive_all", patched_finish),
    ):
        yield commit


def simulate_lost_reply(connection):
    connection.close(send_quit=False)
    raise pymysql.OperationalError(2013, f"datanode {connection.datanode}: the reply was lost")


@contextmanager
def signal_routers_in_commit(cluster, signal_number, commits):
    """Fork a router for each (step, accounts) in `commits`, which deposits 1 and gets `signal_number` at that commit
    step.

    Each process exits with 0 if its commit then succeeds, and with 2 on a database error.
    """
    arrived = FORK_CONTEXT.Semaphore(0)

    def signal_self(_):
        arrived.release()
        os.kill(os.getpid(), signal_number)

    def run_router(step, accounts):
        connection = cluster.connect()
        deposit(connection, *accounts)
        with intercept_commits() as commit:
            os._exit(2 if catch_error_code(commit, connection, step, signal_self) else 0)

    processes = [FORK_CONTEXT.Process(target=run_router, args=commit_args, daemon=True) for commit_args in commits]
    try:
        for process in processes:
            process.start()
        for _ in processes:
            assert arrived.acquire(timeout=60)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def wait_for_recovery(cluster):
    """Wait until an idle router's background recovery has finished every prepared branch."""
    with cluster.connect():
        wait_until(lambda: not count_prepared(cluster))
