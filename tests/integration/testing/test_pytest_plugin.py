"""shardsql.testing and the pytest plugin, as an application's test suite uses them; and the example's own tests."""

import inspect
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import shardsql
import shardsql_pytest
from shardsql.metadata.schema import Embedded
from shardsql.testing import ThrowawayCluster, UnplannedScatterError, allow_scatter, forbid_scatter
from tests.support import LAYOUTS, query

EXAMPLE = Path(__file__).parents[3] / "examples" / "orders_service"
SCHEMA = """
name: ${APP_NAME:-app}
datanodes:
  dn1: mysql://app:${UNSET_PASSWORD}@db1.invalid
  dn2:
    url: ${UNSET_URL}
    replicas: [mysql://app:${UNSET_PASSWORD}@db2b.invalid]
rules:
  by_user: {function: routing_table, libraries: {0-1: dn1, 2: dn2}, pins: {'7': 0, 8: 1}}
tables:
  users: &by_id {rule: by_user, key: id}
  "no": *by_id
timeouts: {statement: ${UNSET_SECONDS:-90}}
"""


def run_pytest(directory, *arguments):
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600, check=False)
    return process.stdout + process.stderr


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    tables = {
        "users": {"rule": "a", "key": "id"},
        "orders": {"rule": "a", "key": "user_id"},
        "places": {"rule": "b", "key": "id"},
    }
    cluster = make_module_cluster({"a": LAYOUTS["modulo"], "b": LAYOUTS["one_each"]}, tables)
    connection = cluster.connect(autocommit=True)
    query(connection, "CREATE TABLE users (id INT PRIMARY KEY, email VARCHAR(20) UNIQUE, place INT)")
    query(connection, "CREATE TABLE orders (id INT PRIMARY KEY, user_id INT, total INT)")
    query(connection, "CREATE TABLE places (id INT PRIMARY KEY)")
    query(connection, "CREATE TABLE notes (id INT)")
    for n in range(4):
        query(connection, "INSERT INTO users VALUES (%s, %s, %s)", (n, f"u{n}", n))
        query(connection, "INSERT INTO orders VALUES (%s, %s, 1)", (n + 11, n))
        query(connection, "INSERT INTO places VALUES (%s)", (n,))
    return cluster


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM users",
        "SELECT COUNT(*) FROM orders WHERE total > 0",
        "SELECT * FROM users WHERE id = 1 AND place > (SELECT AVG(total) FROM orders)",
        "UPDATE orders SET total = 2",
        "UPDATE orders SET total = 2 ORDER BY id LIMIT 1",
        "DELETE FROM orders WHERE total = 1",
        "INSERT INTO notes SELECT id FROM users",
    ],
)
def test_unplanned_scatter_is_stopped_and_a_marked_one_runs(cluster, sql):
    with cluster.connect() as connection, forbid_scatter():
        query(connection, "INSERT INTO notes VALUES (1)")
        for _ in range(2):  # The second time, its plan is cached.
            with pytest.raises(UnplannedScatterError, match="would ask every library"):
                query(connection, sql)
        with allow_scatter():
            assert query(connection, "SELECT SUM(total), (SELECT COUNT(*) FROM notes) FROM orders") == [(4, 1)]
            query(connection, sql)
        query(connection, sql.replace(" ", " /* scatter */ ", 1))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM users WHERE id IN (0, 1, 2, 3)",
        "SELECT * FROM users WHERE email = 'u2'",
        "SELECT * FROM users WHERE email = 'nobody'",
        "SELECT * FROM users JOIN orders ON user_id = users.id WHERE orders.id = 12",
        "SELECT * FROM notes",
        "UPDATE orders SET total = 3 WHERE user_id IN (0, 1, 2, 3)",
        "DELETE FROM orders WHERE id = 12",
        "INSERT INTO places VALUES (10), (11)",
        "ALTER TABLE users ADD UNIQUE (place)",
    ],
)
def test_statement_with_keys_is_no_scatter(cluster, sql):
    with cluster.connect() as connection, forbid_scatter():
        query(connection, sql)


def test_forbid_scatter_applies_to_other_threads_and_ends_with_its_block(cluster):
    with cluster.connect() as connection, ThreadPoolExecutor(1) as thread:
        with forbid_scatter():
            assert isinstance(thread.submit(query, connection, "TABLE users").exception(), UnplannedScatterError)
        assert len(query(connection, "TABLE users")) == 4


def test_the_temporary_cluster_replaces_only_the_datanodes(tmp_path, monkeypatch):
    path, environment = tmp_path / "schema.yaml", dict(os.environ)
    path.write_text(SCHEMA)
    with ThrowawayCluster(path) as cluster:
        copy = shardsql.load_schema(path)
    assert dict(os.environ) == environment
    assert copy.path == cluster.path
    assert not cluster.path.parent.exists()
    assert [(type(node.primary), node.replicas) for node in copy.datanodes.values()] == [(Embedded, ())] * 2
    monkeypatch.setenv("UNSET_PASSWORD", "x")
    monkeypatch.setenv("UNSET_URL", "mysql://db2.invalid")
    real = shardsql.load_schema(path)
    assert (copy.name, copy.rules, copy.tables, copy.timeouts) == (real.name, real.rules, real.tables, real.timeouts)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SCHEMA.replace("key: id", "keys: id"), "unknown key 'keys'"),
        (SCHEMA.replace(":-90", ""), "UNSET_SECONDS is not set"),
        ("datanodes: [mysql://app:hunter2@db", "invalid YAML"),
    ],
)
def test_faulty_file_is_named(tmp_path, text, cause):
    (path := tmp_path / "schema.yaml").write_text(text)
    with pytest.raises(shardsql.SchemaError, match=cause) as raised:
        ThrowawayCluster(path)
    assert str(raised.value).startswith(str(path))
    assert "hunter2" not in str(raised.value)


def test_fixtures_and_markers(tmp_path):
    (tmp_path / "schema.yaml").write_text(SCHEMA)
    tests = """
        import pytest, sqlalchemy as sa

        COUNT, left_open = sa.text("SELECT COUNT(*) FROM users"), []

        def test_writes(shardsql_engine):
            left_open.append(connection := shardsql_engine.connect())
            connection.exec_driver_sql("CREATE TABLE users (id INT PRIMARY KEY)")
            connection.exec_driver_sql("INSERT INTO users VALUES (1), (2)")
            connection.commit()
            connection.exec_driver_sql("DELETE FROM users WHERE id = 1")

        @pytest.mark.allow_scatter
        def test_own_url_leads_to_the_emptied_cluster(shardsql_cluster):
            with sa.create_engine("mysql+shardsql:///schema.yaml").connect() as connection:
                assert connection.scalar(COUNT) == 0

        def test_unplanned(shardsql_engine):
            shardsql_engine.connect().scalar(COUNT)
    """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(tests))
    output = run_pytest(tmp_path, "--shardsql-forbid-scatter", "--strict-markers", "--tb=line")
    assert "1 failed, 2 passed in" in output, output
    assert "unplanned scatter" in output
    assert "FAILED test_it.py::test_unplanned" in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["schema.yaml", "test_it.py"]


def test_other_projects_do_not_import_shardsql(tmp_path):
    test = "import sys\ndef test(): assert {'shardsql', 'shardsql_pytest'} & set(sys.modules) == {'shardsql_pytest'}"
    (tmp_path / "test_it.py").write_text(test)
    assert "1 passed" in run_pytest(tmp_path)


def test_example_service():
    output = run_pytest(EXAMPLE, "--tb=short")
    assert "3 passed" in output, output


def test_a_late_recovery_pass_does_not_restart_a_closed_cluster(tmp_path):
    (tmp_path / "schema.yaml").write_text("name: shop\ndatanodes: {dn1: embedded}\n")
    with ThrowawayCluster(tmp_path / "schema.yaml") as throwaway, throwaway.connect() as connection:
        cluster = connection.session.cluster
    with pytest.raises(shardsql.OperationalError, match="stopped for good"):
        cluster.pool.acquire("dn1")
    assert not throwaway.path.parent.exists()


@pytest.mark.parametrize(
    ("fixture", "needs"), [("shardsql_cluster", "pytestconfig"), ("shardsql_engine", "shardsql_cluster")]
)
def test_a_pytest_that_evaluates_annotations_can_read_the_fixtures(fixture, needs):
    assert list(inspect.signature(getattr(shardsql_pytest, fixture)).parameters) == [needs]
