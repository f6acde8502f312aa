"""Moves that are killed, superseded or blocked, and what applications see meanwhile."""

import itertools
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pymysql
import pytest

from shardsql.admin import exclusive_access
from shardsql.admin.resharding import apply as applying
from shardsql.admin.resharding.estimate import build_resharding_plan
from shardsql.cluster.xa import recovery
from shardsql.errors import ClusterError
from tests.support import Server
from tests.support.resharding import (
    FENCED_STEPS,
    STEPS,
    add_datanode,
    apply_until_killed,
    assert_no_leftovers,
    open_isolated_cluster,
    open_stale_connection,
    run_apply,
)
from tests.support.server import query, wait_until

TABLES = {"accounts": {"rule": "r", "key": "id"}, "loans": {"rule": "r", "key": "id"}, "rates": "broadcast"}


@pytest.fixture(scope="module")
def third():
    with Server() as server:
        yield server


class Bank:
    """An accounts table. Library 0 has the even accounts and is on dn1, the home datanode."""

    def __init__(self, cluster):
        self.cluster, self.connection = cluster, open_stale_connection(cluster, autocommit=True)
        self.rule, self.update_count = cluster.schema["rules"]["r"], 0
        query(self.connection, "CREATE TABLE accounts (id INT PRIMARY KEY, balance INT NOT NULL)")
        query(self.connection, "CREATE TABLE rates (id INT PRIMARY KEY, rate INT NOT NULL)")
        query(self.connection, "INSERT INTO accounts VALUES " + ", ".join(f"({n}, 0)" for n in range(20)))
        query(self.connection, "INSERT INTO rates VALUES (1, 0)")

    def assert_available(self):
        """Update every row, and assert that it reflects all earlier updates."""
        self.update_count += 1
        query(self.connection, "UPDATE accounts SET balance = balance + 1")
        query(self.connection, "UPDATE rates SET rate = rate + 1")
        assert query(self.connection, "SELECT * FROM accounts ORDER BY id") == [
            (n, self.update_count) for n in range(20)
        ]
        assert query(self.connection, "SELECT rate FROM rates") == [(self.update_count,)]

    def finish(self):
        run_apply(self.cluster)
        self.assert_available()
        assert_no_leftovers(self.cluster)


@pytest.fixture
def open_bank(make_cluster):
    banks = []

    def make(**options):
        rules = {"r": {"function": "routing_table", "libraries": ["dn1", "dn2"]}}
        banks.append(Bank(make_cluster(rules, TABLES, **options)))
        return banks[-1]

    yield make
    for bank in banks:
        bank.connection.close()


@pytest.fixture
def bank(open_bank):
    return open_bank()


def edit_target_schema(bank, change, new_server):
    if change == "remap":
        bank.rule["libraries"] = ["dn2", "dn2"]
    elif change == "rebuild":
        bank.rule |= {"function": "hash_mod", "libraries": ["dn1", "dn2", "dn2"]}
    elif change == "join":
        add_datanode(bank.cluster, new_server)
    else:
        bank.rule["libraries"] = ["dn2", "dn2"]
        query(bank.connection, "CREATE TABLE settings (id INT PRIMARY KEY)")
        run_apply(bank.cluster)
        del bank.cluster.schema["datanodes"]["dn1"]


@pytest.mark.parametrize("change", ["remap", "rebuild", "join", "home leaves"])
def test_killed_at_any_step_the_cluster_is_available_and_the_next_apply_takes_over(bank, third, change):
    edit_target_schema(bank, change, third)
    for step in STEPS:
        apply_until_killed(bank.cluster, step)
        bank.assert_available()
    bank.finish()


def test_a_foreign_key_holds_wherever_its_handover_is_killed(bank):
    query(bank.connection, "ALTER TABLE rates ADD code INT UNIQUE")
    query(
        bank.connection, "CREATE TABLE loans (id INT PRIMARY KEY, code INT, FOREIGN KEY (code) REFERENCES rates (code))"
    )
    edit_target_schema(bank, "remap", None)
    untracked = ("creating tables", *STEPS[STEPS.index("fencing") :])
    # First the key goes to the routers. The next run moves the library, and those after it give the key back.
    for step in (*untracked, "dropping old tables", *untracked):
        apply_until_killed(bank.cluster, step)
        for number in (0, 1):
            with pytest.raises(pymysql.IntegrityError):
                query(bank.connection, "INSERT INTO loans VALUES (%s, 7)", (number,))
    bank.finish()
    assert open_isolated_cluster(bank.cluster).placement.tables["loans"].foreign_keys[0].server_enforced


@pytest.mark.parametrize("change", ["rebuild", "join"])
def test_abort_leaves_the_cluster_as_it_was(bank, third, change):
    before = [bank.cluster.databases(server) for server in (*bank.cluster.servers, third)]
    edit_target_schema(bank, change, third)
    for step in ("copying", "switching"):
        apply_until_killed(bank.cluster, step)
        assert not applying.abort_move(open_isolated_cluster(bank.cluster)).switched
        assert [bank.cluster.databases(server) for server in (*bank.cluster.servers[:2], third)] == before
        assert_no_leftovers(bank.cluster)
        bank.assert_available()


def test_ddl_is_refused_until_an_interrupted_move_is_ended(bank):
    edit_target_schema(bank, "remap", None)
    apply_until_killed(bank.cluster, "copying")
    with pytest.raises(pymysql.OperationalError, match="apply --abort"):
        query(bank.connection, "ALTER TABLE accounts DROP balance")
    assert "interrupted" in bank.cluster.cli("status").stdout
    assert "Backed out of: move r library 0" in bank.cluster.cli("apply", "--abort").stdout
    query(bank.connection, "ALTER TABLE accounts ADD KEY (balance)")
    bank.assert_available()


def test_a_concurrent_apply_is_rejected(bank, monkeypatch):
    monkeypatch.setattr(exclusive_access, "_LOCK_TIMEOUT", 0.1)
    errors = []

    def run_second_apply(step):
        if step == "copying":
            with pytest.raises(pymysql.OperationalError, match="still changing the cluster") as raised:
                run_apply(bank.cluster)
            errors.append(raised)

    edit_target_schema(bank, "remap", None)
    run_apply(bank.cluster, run_second_apply)
    assert len(errors) == 1
    assert bank.cluster.count_stored_rows("accounts") == [0, 20]


def test_an_apply_that_lost_its_lock_cannot_switch(bank):
    home = bank.cluster.servers[0]

    def lose_lock(step):
        if step == "switching":
            holder = f"SELECT IS_USED_LOCK('{bank.cluster.name}:change')"
            home.run(f"KILL {home.run(holder)[0][0]}")
            bank.assert_available()

    edit_target_schema(bank, "remap", None)
    with pytest.raises(ClusterError, match="another process changed the cluster"):
        run_apply(bank.cluster, lose_lock)
    assert bank.cluster.count_stored_rows("accounts") == [10, 10]
    bank.finish()


def test_a_suspended_apply_is_superseded_and_changes_nothing_when_resumed(bank, third, monkeypatch):
    monkeypatch.setattr(exclusive_access, "_HEARTBEAT_TIMEOUT", 2)

    def freeze(step):
        if step == "fenced":
            os.kill(os.getpid(), signal.SIGSTOP)

    edit_target_schema(bank, "join", third)
    suspended = multiprocessing.get_context("fork").Process(target=run_apply, args=(bank.cluster, freeze))
    suspended.start()
    try:
        os.waitpid(suspended.pid, os.WUNTRACED)
        monkeypatch.undo()
        bank.assert_available()
        bank.finish()
    finally:
        os.kill(suspended.pid, signal.SIGCONT)
        suspended.join(60)
    assert suspended.exitcode == 1
    bank.assert_available()
    assert_no_leftovers(bank.cluster)


def test_a_write_that_was_prepared_before_the_triggers_is_not_missed(bank):
    with open_stale_connection(bank.cluster, autocommit=True) as coordinator:
        for sql in ("XA START 'x'", "INSERT INTO accounts VALUES (100, 7)", "XA END 'x'", "XA PREPARE 'x'"):
            query(coordinator, sql)
    steps = []
    edit_target_schema(bank, "remap", None)
    with ThreadPoolExecutor(1) as thread, open_stale_connection(bank.cluster, autocommit=True) as finisher:
        move_future = thread.submit(run_apply, bank.cluster, steps.append)
        wait_until(lambda: "creating triggers" in steps)
        time.sleep(0.5)
        assert "copying" not in steps
        query(finisher, "XA COMMIT 'x'")
        move_future.result()
    assert query(bank.connection, "SELECT balance FROM accounts WHERE id = 100") == [(7,)]


def test_a_datanode_does_not_leave_with_a_decision_that_is_still_needed(make_cluster, datanodes, third):
    cluster = make_cluster({"r": {"function": "routing_table", "libraries": ["dn1", "dn2"]}}, TABLES)
    add_datanode(cluster, third)
    cluster.save()
    query(cluster.connect(autocommit=True), "CREATE TABLE accounts (id INT PRIMARY KEY, balance INT NOT NULL)")
    cluster.close()

    def leave_in_doubt(step):
        """Create the state that a router leaves if it crashes after its deciding COMMIT on dn3."""
        if step == "fencing":
            xid = recovery.Xid(recovery.generate_transaction_name(cluster.name, 0), "dn3", 0)
            insert = f"INSERT INTO {cluster.name}__r_00_g1.accounts VALUES (0, 7)"
            with datanodes[0].connect() as branch:
                for sql in (f"XA START {xid}", insert, f"XA END {xid}", f"XA PREPARE {xid}"):
                    query(branch, sql)
            third.run(f"INSERT INTO {cluster.name}__meta.decisions (xid) VALUES (%s)", [xid.transaction])

    del cluster.schema["datanodes"]["dn3"]
    run_apply(cluster, leave_in_doubt)
    assert cluster.count_stored_rows("accounts") == [1, 0, 0]


def test_a_table_without_transactions_keeps_a_write_that_was_never_committed(bank):
    edit_target_schema(bank, "home leaves", None)
    query(bank.connection, "CREATE TABLE hits (step VARCHAR(30)) ENGINE=MyISAM")
    steps = []

    def write(step):
        if step not in FENCED_STEPS:
            steps.append((step,))
            with open_stale_connection(bank.cluster) as writer:
                query(writer, "INSERT INTO hits VALUES (%s)", [step])
                writer.rollback()

    run_apply(bank.cluster, write)
    assert query(bank.connection, "SELECT step FROM hits") == steps


def test_a_row_inserted_during_a_blocked_cascade_is_deleted_too(make_cluster):
    rule = {"function": "routing_table", "libraries": ["dn1", "dn2"]}
    cluster = make_cluster({"r": rule}, {name: {"rule": "r", "key": "k"} for name in "abc"})
    watcher, deleter, inserter = cluster.connect(autocommit=True), cluster.connect(), cluster.connect()
    query(watcher, "CREATE TABLE a (k INT, id INT, parent INT, PRIMARY KEY (k, id))")
    for parent, name in ("ab", "bc"):
        key = f"FOREIGN KEY (k, parent) REFERENCES {parent} (k, id) ON DELETE CASCADE"
        query(watcher, f"CREATE TABLE {name} (k INT, id INT, parent INT, PRIMARY KEY (k, id), {key})")
        query(watcher, f"INSERT INTO {parent} VALUES (0, 1, 1)")
    committer = threading.Timer(0.3, deleter.commit)

    def race(step):
        if step == "fencing":
            query(deleter, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED")  # It locks no gaps.
            query(inserter, "SELECT 1 FROM b FORCE INDEX (PRIMARY) WHERE k = 0 LOCK IN SHARE MODE")
            with ExitStack() as cleanup, ThreadPoolExecutor(1) as thread, inserter:
                cleanup.callback(committer.start)  # Or a failure here would leave the move waiting for ever.
                delete_future = thread.submit(query, deleter, "DELETE FROM a WHERE k = 0")
                lock_waits_sql = "SELECT 1 FROM information_schema.innodb_trx WHERE trx_state = 'LOCK WAIT'"
                # That table is refreshed only after a tenth of a second without readers.
                wait_until(lambda: time.sleep(0.1) or cluster.servers[0].run(lock_waits_sql))
                query(inserter, "INSERT INTO c VALUES (0, 1, 1)")
                inserter.commit()
                delete_future.result()

    cluster.schema["rules"]["r"]["libraries"] = ["dn2", "dn2"]
    run_apply(cluster, race)
    committer.join()
    assert query(watcher, "SELECT * FROM c") == []


def test_the_queued_rename_of_a_crashed_apply_never_runs(bank):
    home, name = bank.cluster.servers[0], bank.cluster.name
    edit_target_schema(bank, "remap", None)
    apply_until_killed(bank.cluster, "fencing")
    table = f"{name}__r_00_g1.accounts"
    with home.connect(autocommit=False) as blocker, home.connect() as orphan, ThreadPoolExecutor(1) as thread:
        query(blocker, f"SELECT * FROM {table}")
        query(orphan, f"SELECT GET_LOCK('{name}:fence', 10)")
        orphan_id = orphan.thread_id()
        queued = thread.submit(query, orphan, f"RENAME TABLE {table} TO {table}_gone")
        wait_until(lambda: home.run("SELECT 1 FROM information_schema.processlist WHERE info LIKE 'RENAME%%_gone'"))

        def unblock(_):
            # The client sees the KILL before the server's thread does, which could still be granted its lock.
            wait_until(lambda: not home.run(f"SELECT 1 FROM information_schema.processlist WHERE id = {orphan_id}"))
            blocker.rollback()

        queued.add_done_callback(unblock)
        applying.abort_move(open_isolated_cluster(bank.cluster))
        assert isinstance(queued.exception(), pymysql.Error)
    bank.assert_available()


def test_a_copy_that_differs_is_not_switched_to(bank):
    target = bank.cluster.servers[1]
    before = set(bank.cluster.databases(target))

    def corrupt_copy(step):
        if step == "comparing checksums":
            (library,) = set(bank.cluster.databases(target)) - before
            target.run(f"UPDATE {library}.accounts SET balance = 1 WHERE id = 4")

    edit_target_schema(bank, "remap", None)
    with pytest.raises(ClusterError, match="new copy of accounts has other values"):
        run_apply(bank.cluster, corrupt_copy)
    bank.assert_available()
    assert_no_leftovers(bank.cluster)


def test_a_target_that_restarts_is_noticed(bank, third):
    def restart(step):
        if step == "fenced":
            third.kill()
            third.start()

    add_datanode(bank.cluster, third)
    run_apply(bank.cluster)
    bank.rule["libraries"] = ["dn3", "dn2"]
    with pytest.raises(pymysql.OperationalError, match="datanode dn3"):
        run_apply(bank.cluster, restart)
    bank.assert_available()
    bank.finish()
    assert bank.cluster.count_stored_rows("accounts") == [0, 10, 10]


def test_a_snapshot_from_before_the_rows_arrived_is_not_used(bank):
    with open_stale_connection(bank.cluster) as early:

        def begin(step):
            if step == "copying":
                query(early, "SELECT balance FROM accounts WHERE id = 1")

        edit_target_schema(bank, "remap", None)
        run_apply(bank.cluster, begin)
        with pytest.raises(pymysql.OperationalError) as failure:
            query(early, "SELECT balance FROM accounts WHERE id = 2")
        assert failure.value.args[0] == 1213
        assert query(early, "SELECT balance FROM accounts WHERE id = 2") == [(0,)]


def test_the_fence_backs_off_from_a_long_transaction(bank):
    home, fencing = bank.cluster.servers[0], threading.Event()
    renames = "SHOW GLOBAL STATUS LIKE 'Com_rename_table'"
    with open_stale_connection(bank.cluster) as long_transaction, ThreadPoolExecutor(1) as thread:

        def begin(step):
            if step == "fencing":
                query(long_transaction, "INSERT INTO accounts VALUES (100, 7)")
                fencing.set()

        edit_target_schema(bank, "remap", None)
        before = int(home.run(renames)[0][1])
        move_future = thread.submit(run_apply, bank.cluster, begin)
        assert fencing.wait(60)
        wait_until(lambda: int(home.run(renames)[0][1]) >= before + 2)
        assert query(bank.connection, "SELECT balance FROM accounts WHERE id = 2") == [(0,)]
        long_transaction.commit()
        move_future.result()
    assert query(bank.connection, "SELECT balance FROM accounts WHERE id = 100") == [(7,)]
    assert bank.cluster.count_stored_rows("accounts") == [0, 21]


def test_autocommit_writers_see_no_error_and_lose_nothing(bank):
    query(bank.connection, "ALTER TABLE accounts ADD code INT UNIQUE")
    stop = threading.Event()

    def write(connection, first):
        written = []
        with connection:
            for number in itertools.islice(itertools.count(first, 3), 20_000):
                query(connection, "INSERT INTO accounts VALUES (%s, 0, %s)", (number, 7 * number // 2))
                written.append((number,))
                if stop.wait(0.002):
                    break
        return written

    with ThreadPoolExecutor(2) as threads:
        writers = [
            threads.submit(write, open_stale_connection(bank.cluster, autocommit=True), first) for first in (100, 101)
        ]
        try:
            for change in ("remap", "rebuild"):
                edit_target_schema(bank, change, None)
                run_apply(bank.cluster)
        finally:
            stop.set()
    written = sorted(row for writer in writers for row in writer.result())
    assert query(bank.connection, "SELECT id FROM accounts WHERE id >= 100 ORDER BY id") == written
    assert_no_leftovers(bank.cluster)


def plan_with_privileges(bank, privileges):
    user = f"u{bank.cluster.name}"
    for number, server in enumerate(bank.cluster.servers, 1):
        server.run(f"CREATE USER {user}@'127.0.0.1'")
        server.run(f"GRANT {privileges} ON *.* TO {user}@'127.0.0.1'")
        if server.kind == "mysql":
            server.run(f"GRANT XA_RECOVER_ADMIN ON *.* TO {user}@'127.0.0.1'")
        bank.cluster.schema["datanodes"][f"dn{number}"] = server.url.replace("root", user)
    bank.cluster.save()
    admin_cluster = open_isolated_cluster(bank.cluster)
    return build_resharding_plan(admin_cluster, admin_cluster.schema)


def test_without_triggers_only_the_moving_library_is_blocked(bank):
    bank.rule["libraries"] = ["dn2", "dn2"]
    plan = plan_with_privileges(bank, "SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, ALTER, REFERENCES, LOCK TABLES")
    assert plan.errors == []
    assert "changes on dn1 can't be tracked" in plan.warnings[0]
    blocked = []
    with open_stale_connection(bank.cluster, autocommit=True) as other, ThreadPoolExecutor(1) as thread:

        def write(step):
            if step == "fenced":
                blocked.append(thread.submit(query, other, "UPDATE accounts SET balance = 5 WHERE id = 2"))
                query(bank.connection, "UPDATE accounts SET balance = 5 WHERE id = 1")
            elif step == "switching":
                assert not blocked[0].done()

        run_apply(bank.cluster, write)
        blocked[0].result()
    assert query(bank.connection, "SELECT id FROM accounts WHERE balance = 5 ORDER BY id") == [(1,), (2,)]
    assert bank.cluster.count_stored_rows("accounts") == [0, 20]


def test_missing_privileges_stop_it_before_it_starts(bank):
    bank.rule["libraries"] = ["dn2", "dn2"]
    plan = plan_with_privileges(bank, "SELECT, INSERT, UPDATE, DELETE, CREATE, LOCK TABLES")
    assert "lacks ALTER, DROP on datanode dn1" in plan.errors[0]
    with pytest.raises(ClusterError, match="lacks ALTER, DROP"):
        run_apply(bank.cluster)


def test_a_table_made_without_shardsql_is_never_dropped(bank):
    home, name = bank.cluster.servers[0], bank.cluster.name
    home.run(f"CREATE TABLE {name}.accounts (mine INT)")
    home.run(f"CREATE TABLE {name}__r_00_g1.scratch (mine INT)")
    bank.cluster.schema["tables"]["accounts"] = "single"
    with pytest.raises(ClusterError, match="made without shardsql"):
        run_apply(bank.cluster)
    bank.cluster.schema["tables"]["accounts"] = TABLES["accounts"]
    edit_target_schema(bank, "remap", None)
    run_apply(bank.cluster)
    assert home.run(f"SELECT mine FROM {name}.accounts UNION ALL SELECT mine FROM {name}__r_00_g1.scratch") == []
