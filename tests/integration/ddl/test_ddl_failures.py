"""Interrupted DDL, and DDL that runs concurrently with other processes."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import sqlalchemy as sa

import shardsql
from shardsql.cluster.cluster import open_cluster
from shardsql.ddl import executor
from tests.support import LAYOUTS, capture_outcome, query, wait_until
from tests.support.libraries import assert_libraries_consistent

TABLES = {"t": {"rule": "r", "key": "id"}, "u": {"rule": "r", "key": "id"}}


@pytest.fixture
def cluster(make_cluster):
    cluster = make_cluster({"r": LAYOUTS["one_each"]}, TABLES)
    connection = cluster.connect(autocommit=True)
    query(connection, "CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT)")
    query(connection, "INSERT INTO t VALUES (1, 10, 100), (2, 20, 200)")
    return cluster


def copy_schema_file(cluster, name="other"):
    """Copy the schema file.

    The new path gets a separate router with its own catalog and plans, as another process would.
    """
    return shutil.copy(cluster.path, cluster.path.with_name(f"{name}.yaml"))


class SimulatedCrash(BaseException):
    pass


def crash_at_step(monkeypatch, connection, sql, step):
    """Run DDL `sql`, and fail every action from index `step` on, including cleanup. Return False if it completed."""
    actions = itertools.count()

    def wrap_with_crash(method):
        def call_or_crash(*arguments, **options):
            if next(actions) >= step:
                raise SimulatedCrash
            return method(*arguments, **options)

        return call_or_crash

    with monkeypatch.context() as patch:
        for name in ("execute_with_retry", "record_alteration", "create_guards", "drop_guards"):
            patch.setattr(executor.DdlExecutor, name, wrap_with_crash(getattr(executor.DdlExecutor, name)))
        try:
            query(connection, sql)
        except SimulatedCrash:
            return True
    return False


@pytest.mark.parametrize(
    ("prepare", "sql", "undo", "probe", "before", "after"),
    [
        ("DO 0", "ALTER TABLE t ADD c INT, ADD UNIQUE (a)", "ALTER TABLE t DROP c, DROP INDEX a",
         "SELECT * FROM t WHERE a = 10", [(1, 10, 100)], [(1, 10, 100, None)]),
        ("CREATE TABLE u LIKE t", "RENAME TABLE t TO x, u TO t, x TO u", "RENAME TABLE t TO x, u TO t, x TO u",
         "SELECT COUNT(*) FROM t", [(2,)], [(0,)]),
        ("DO 0", "CREATE TABLE u SELECT * FROM t", "DROP TABLE u", "SELECT COUNT(*) FROM u", [], [(2,)]),
    ],
    ids=["alter", "swap", "create_as_select"],
)  # fmt: skip
def test_ddl_interrupted_at_any_step_is_atomic(cluster, monkeypatch, prepare, sql, undo, probe, before, after):
    monkeypatch.setattr(executor, "GUARD_SKIP_SECONDS", 0)
    connection, outcomes = cluster.connect(autocommit=True), set()
    query(connection, prepare)
    for step in itertools.count(1):
        if not crash_at_step(monkeypatch, connection, sql, step):
            break
        recorded = open_cluster(cluster.path).refresh_placement().alteration
        assert recorded.sql == sql
        if step % 2:
            executor.recover_ddl(open_cluster(cluster.path))
        else:
            query(connection, sql)
        is_applied = not (step % 2 and recorded.is_tentative)
        assert capture_outcome(connection, probe).rows == (after if is_applied else before), step
        assert_libraries_consistent(cluster)
        outcomes.add(is_applied)
        if is_applied:
            query(connection, undo)
    assert outcomes == {True, False}


def test_status_reports_interrupted_ddl_and_recover_finishes_it(cluster, monkeypatch):
    assert crash_at_step(monkeypatch, cluster.connect(), "CREATE TABLE u LIKE t", 3)
    assert "Unfinished DDL (interrupted): CREATE TABLE u" in cluster.cli("status").stdout
    assert "DDL finished: CREATE TABLE u" in cluster.cli("recover").stdout
    assert_libraries_consistent(cluster)


def test_another_router_never_acts_on_a_stale_definition(cluster):
    ddl_connection = cluster.connect(autocommit=True)
    with shardsql.connect(copy_schema_file(cluster), autocommit=True) as other:
        query(other, "INSERT INTO t VALUES (3, 30, 300)")
        query(ddl_connection, "ALTER TABLE t ADD UNIQUE (a)")
        assert capture_outcome(other, "INSERT INTO t VALUES (4, 30, 400)").error[1] == 1062
        query(ddl_connection, "ALTER TABLE t MODIFY b INT FIRST")
        query(other, "INSERT INTO t VALUES (500, 5, 50)")
        assert query(other, "SELECT a FROM t WHERE id = 5") == [(50,)]
        query(ddl_connection, "DROP TABLE t")
        cluster.schema["tables"]["t"]["key"] = "a"
        cluster.save()
        query(ddl_connection, "CREATE TABLE t (id INT, a INT)")
        query(ddl_connection, "INSERT INTO t VALUES (5, 60)")
        assert query(other, "SELECT a FROM t WHERE id = 5") == [(60,)]


def test_a_unique_key_and_a_column_are_added_under_writers_and_readers(cluster):
    stop, written = Event(), []

    def write_and_read(number):
        with shardsql.connect(copy_schema_file(cluster, f"writer{number}"), autocommit=True) as connection:
            for key in range(1000 + number, 20_000, 2):
                if stop.is_set():
                    return
                query(connection, "INSERT INTO t (id, a) VALUES (%s, %s)", (key, key))
                written.append(key)
                assert len(query(connection, "SELECT * FROM t WHERE id IN (1, 2)")) == 2

    with ThreadPoolExecutor(2) as threads:
        workers = [threads.submit(write_and_read, number) for number in range(2)]
        try:
            for sql in ("ALTER TABLE t ADD UNIQUE (a)", "ALTER TABLE t ADD c INT", "DO 0"):
                target_count = len(written) + 20
                wait_until(
                    lambda target_count=target_count: (
                        len(written) > target_count or any(worker.done() for worker in workers)
                    )
                )
                query(cluster.connect(), sql)
        finally:
            stop.set()
    for worker in workers:
        worker.result()
    assert sum(cluster.count_stored_rows("t")) == len(written) + 2
    assert_libraries_consistent(cluster)


def test_routers_can_create_all_at_once(cluster):
    metadata = sa.MetaData()
    table = sa.Table("u", metadata, sa.Column("id", sa.Integer, primary_key=True))

    def start(number):
        engine = shardsql.create_engine(copy_schema_file(cluster, f"process{number}"), poolclass=sa.NullPool)
        try:
            metadata.create_all(engine)
        except sa.exc.OperationalError as error:  # As on one server, two can both find the table missing.
            if error.orig.args[0] != 1050:
                raise
        with engine.begin() as connection:
            connection.execute(table.insert().values(id=number + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(start, range(4)))
    assert cluster.count_stored_rows("u") == [2, 2]
