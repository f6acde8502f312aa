"""Routers that crash or are suspended during a commit, and recovery by the other routers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest

from shardsql.cluster.cluster import Cluster, open_cluster
from shardsql.cluster.xa.recovery import FORMAT_ID, Recovery
from shardsql.config import load_schema
from shardsql.transport.connection import ServerConnection
from tests.integration.transaction.bank import (
    COMMITTED_STEPS,
    FORK_CONTEXT,
    STEPS,
    assert_raises_code,
    catch_error_code,
    count_decisions,
    count_prepared,
    create_bank,
    deposit,
    intercept_commits,
    read_balances,
    run_concurrently,
    signal_routers_in_commit,
    simulate_lost_reply,
    wait_for_recovery,
)
from tests.support import query, wait_until

# On three datanodes, "after" falls between one branch's reply and the next's. Each takes a turn at being first.
COMMITS = [(step, (4 * number, 4 * number + 1, 4 * number + 2)) for number, step in enumerate(STEPS)]


def test_a_router_killed_at_any_step_leaves_all_or_nothing(bank_of_three):
    with signal_routers_in_commit(bank_of_three, signal.SIGKILL, COMMITS):
        wait_for_recovery(bank_of_three)
    for step, accounts in COMMITS:
        assert read_balances(bank_of_three, *accounts) == [int(step in COMMITTED_STEPS)] * 3, step


def test_a_router_suspended_at_any_step_is_atomic_and_reports_the_outcome_when_resumed(bank_of_three):
    with signal_routers_in_commit(bank_of_three, signal.SIGSTOP, COMMITS) as routers:
        wait_for_recovery(bank_of_three)
        for step, accounts in COMMITS:
            assert read_balances(bank_of_three, *accounts) == [int(step in COMMITTED_STEPS)] * 3, step
        for router in routers:
            os.kill(router.pid, signal.SIGCONT)
        for router in routers:
            router.join(60)
        exit_codes = [router.exitcode for router in routers]
    wait_for_recovery(bank_of_three)
    for (step, accounts), status in zip(COMMITS, exit_codes, strict=True):
        assert read_balances(bank_of_three, *accounts) == {0: [1, 1, 1], 2: [0, 0, 0]}[status], step


@pytest.mark.parametrize("step", STEPS, ids="-".join)
def test_a_connection_lost_at_any_step_leaves_the_reported_outcome(bank, step):
    connection = bank.connect()
    deposit(connection, 0, 1)
    with intercept_commits() as commit:
        code = catch_error_code(commit, connection, step, simulate_lost_reply)
    wait_until(lambda: not (open_cluster(bank.path).recovery.run_recovery_pass() or count_prepared(bank)))
    assert (code, read_balances(bank, 0, 1)) == ((None, [1, 1]) if step in COMMITTED_STEPS else (2013, [0, 0]))
    deposit(connection, 2, 3)
    connection.commit()
    assert read_balances(bank, 2, 3) == [1, 1]


def test_a_recovery_pass_at_any_step_does_not_disturb_a_live_commit(bank):
    connection, other = bank.connect(), Cluster(load_schema(bank.path))
    with intercept_commits() as commit:
        for step in STEPS:
            deposit(connection, 0, 1)
            commit(connection, step, lambda _: (other.recovery.run_recovery_pass(), other.recovery.run_recovery_pass()))
    assert read_balances(bank, 0, 1) == [len(STEPS)] * 2


@pytest.mark.parametrize("branch_is_cut", [False, True])
def test_a_decision_that_arrives_after_recovery_has_looked_for_it_is_refused(bank, monkeypatch, branch_is_cut):
    connection, other = bank.connect(), Cluster(load_schema(bank.path))
    deposit(connection, 0, 1)
    first, second = connection.session.transaction.connections.values()
    delayed_sql = []

    def deliver_late():
        monkeypatch.undo()
        monkeypatch.setattr("shardsql.cluster.xa.recovery.STALL_TIMEOUT", 0)
        if branch_is_cut:
            second.close(send_quit=False)
            wait_until(lambda: not (other.recovery.run_recovery_pass() or count_prepared(bank)))
        for _ in range(2):  # The second would delete a veto that only branches kept.
            other.recovery.run_recovery_pass()
        monkeypatch.undo()
        return first.execute(*delayed_sql)

    monkeypatch.setattr(first, "send", delayed_sql.append)
    monkeypatch.setattr(first, "receive_all", deliver_late)
    with assert_raises_code(1213, "taken for abandoned"):
        connection.commit()
    wait_until(lambda: not (other.recovery.run_recovery_pass() or count_prepared(bank) or count_decisions(bank)))
    assert read_balances(bank, 0, 1) == [0, 0]
    deposit(connection, 0, 1)
    connection.commit()
    assert read_balances(bank, 0, 1) == [1, 1]


def test_recovery_continues_while_the_first_connection_waits_for_a_lock(bank):
    """The application tries again, and waits behind a transaction that is waiting for the abandoned branch."""
    retrying, other = bank.connect(), bank.connect()
    deposit(retrying, 0, 1)
    with intercept_commits() as commit:
        assert catch_error_code(commit, retrying, ("after", "prepare"), simulate_lost_reply) == 2013
    deposit(other, 0)

    def finish(connection, *accounts):
        deposit(connection, *accounts)
        connection.commit()

    run_concurrently(lambda: finish(other, 1), lambda: finish(retrying, 0, 1))
    assert read_balances(bank, 0, 1) == [2, 2]


def test_the_recover_command_finishes_a_commit(bank):
    with signal_routers_in_commit(bank, signal.SIGKILL, [(("after", "commit"), (0, 1))]):
        process = bank.cli("recover")
    assert process.returncode == 0, process.stderr
    assert (count_prepared(bank), read_balances(bank, 0, 1)) == (0, [1, 1])


@pytest.mark.parametrize(
    "xid",
    [
        "'payments','1'",
        "X'fffe00','\\0',7",
        f"'elsewhere:00ff:7','dn1:8',{FORMAT_ID}",
        f"'{{name}}x:00ff:7','dn1:8',{FORMAT_ID}",
        f"'{{name}}:odd','',{FORMAT_ID}",
        "'{name}:00ff:7','dn1:8',1",
    ],
)
def test_other_software_keeps_its_branches(bank, xid):
    server, xid = bank.servers[0], xid.format(name=bank.name)
    server.run("CREATE DATABASE IF NOT EXISTS other_software")
    server.run("CREATE TABLE IF NOT EXISTS other_software.t (a INT)")
    with server.connect("other_software") as foreign:
        thread_id = foreign.thread_id()
        for sql in (f"XA START {xid}", "INSERT INTO t VALUES (1)", f"XA END {xid}", f"XA PREPARE {xid}"):
            query(foreign, sql)
    wait_until(lambda: not server.run("SELECT 1 FROM information_schema.processlist WHERE id = %s", [thread_id]))
    recovery = open_cluster(bank.path).recovery
    assert (recovery.run_recovery_pass(), recovery.list_prepared_branches()) == ([], ([], []))
    query(bank.connect(), "START TRANSACTION WITH CONSISTENT SNAPSHOT")
    server.run(f"XA ROLLBACK {xid}")  # It would fail if the branch had gone.


def test_a_live_router_deletes_obsolete_decisions_even_during_a_commit(bank):
    connection = bank.connect()
    for _ in range(5):
        deposit(connection, 0, 1)
        connection.commit()
    deposit(connection, 0, 1)
    with intercept_commits() as commit:
        commit(connection, ("after", "decide"), lambda _: wait_until(lambda: count_decisions(bank) == 0))


def test_short_lived_processes_do_not_accumulate_decisions(bank):
    def commit_and_exit():
        connection = bank.connect()
        for _ in range(5):
            deposit(connection, 0, 1)
            connection.commit()
        os._exit(0)

    for _ in range(10):
        process = FORK_CONTEXT.Process(target=commit_and_exit)
        process.start()
        process.join()
    assert read_balances(bank, 0, 1) == [50, 50]
    assert count_decisions(bank) <= 20


def test_a_router_that_does_not_know_a_datanode_keeps_the_decisions_it_may_need(bank_of_three):
    connection, stale = bank_of_three.connect(), Cluster(load_schema(bank_of_three.path))
    stale.start_maintenance_thread = lambda: None
    known = stale.placement
    two = {name: known.datanodes[name] for name in ("dn1", "dn2")}
    stale.state.placement = replace(known, datanodes=two, version=known.version - 1)

    def recover_and_disconnect(server_connection):
        stale.recovery.run_recovery_pass()
        simulate_lost_reply(server_connection)

    deposit(connection, 0, 2)
    with intercept_commits() as commit:
        commit(connection, ("before", "finish"), recover_and_disconnect)
    wait_for_recovery(bank_of_three)
    assert read_balances(bank_of_three, 0, 2) == [1, 1]


@pytest.mark.parametrize(
    ("reads", "writes", "on_mysql", "on_mariadb"),
    [([], [0, 2], 1, 1), ([], [0, 1], 4, 4), ([0], [1], 2, 4), ([0, 1], [0], 2, 2), ([0, 1], [], 2, 2)],
)
def test_a_commit_sends_no_more_than_it_must(bank, monkeypatch, reads, writes, on_mysql, on_mariadb):
    connection, sent, send = bank.connect(), [], ServerConnection.send
    for account in reads:
        query(connection, "SELECT * FROM accounts WHERE id = %s", [account])
    deposit(connection, *writes)
    own = list(connection.session.transaction.connections.values())
    monkeypatch.setattr(
        ServerConnection,
        "send",
        lambda server_connection, sql: (sent.append(server_connection in own), send(server_connection, sql)),
    )
    connection.commit()
    assert sum(sent) == (on_mysql if bank.servers[0].kind == "mysql" else on_mariadb)
    assert read_balances(bank, *writes) == [1] * len(writes)


@pytest.mark.parametrize(
    ("write", "ddl", "code"),
    [
        ("SET other = 999", "ADD FOREIGN KEY (other) REFERENCES accounts (id)", 1452),
        ("SET other = 999", "MODIFY other TINYINT", 1264),
        ("SET other = 2", "ADD UNIQUE (other)", 1062),
    ],
)
def test_ddl_sees_the_rows_of_a_branch_that_is_decided_but_still_prepared(make_cluster, write, ddl, code):
    bank = create_bank(make_cluster)
    operator, writer = bank.connect(autocommit=True), bank.connect()
    query(operator, "ALTER TABLE accounts ADD other INT")
    query(writer, "UPDATE accounts SET other = 2 WHERE id = 2")
    query(writer, f"UPDATE accounts {write} WHERE id = 101")
    with ThreadPoolExecutor(1) as threads, intercept_commits() as commit:
        futures = []

        def alter_meanwhile(_):
            futures.append(threads.submit(catch_error_code, query, operator, f"ALTER TABLE accounts {ddl}"))
            wait_until(lambda: futures[0].done() or has_blocked_statement(bank.servers[1]))

        with patch.object(Recovery, "run_recovery_pass"):
            commit(writer, ("before", "finish"), alter_meanwhile)
    assert futures[0].result() == code
    assert query(operator, "SELECT COUNT(other) FROM accounts") == [(2,)]
    assert open_cluster(bank.path).refresh_placement().alteration is None


def has_blocked_statement(server):
    return server.run("SELECT 1 FROM information_schema.processlist WHERE time > 1 AND LOCATE('accounts', info)")
