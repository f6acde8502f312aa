"""Isolation variables, and MariaDB's innodb_snapshot_isolation, which is on by default from 11.6."""

import pytest

from tests.integration.admin.migration.conftest import RULES
from tests.integration.versions.conftest import BY_ID, assert_all_same
from tests.support import assert_same, capture_outcome, query


@pytest.fixture
def cluster(make_cluster):
    """Rows 3 and 6 are in one library on dn1, rows 2 and 5 are in another, and rows 1 and 4 are on dn2."""
    cluster = make_cluster(RULES, {"t": BY_ID, "child": {"parent": "t", "key": "t_id"}, "shared": "broadcast"})
    assert_all_same(
        (cluster.reference(autocommit=True), cluster.connect(autocommit=True)),
        "CREATE TABLE t (id INT PRIMARY KEY AUTO_INCREMENT, name VARCHAR(9) UNIQUE, n INT)",
        "INSERT INTO t VALUES (6, 'a', 0), (1, 'b', 0), (2, 'c', 0), (3, 'd', 0), (4, 'e', 0), (5, 'f', 0)",
        "CREATE TABLE child (id INT PRIMARY KEY, t_id INT, FOREIGN KEY (t_id) REFERENCES t (id))",
        "CREATE TABLE shared (id INT PRIMARY KEY)",
    )
    return cluster


def run_with_concurrent_update(connect, first_statements, updated_ids):
    """Return the outcome of an UPDATE of rows that another connection changed after `first_statements`."""
    connection, other = connect(autocommit=False), connect(autocommit=True)
    for sql in first_statements:
        query(connection, sql)
    query(other, f"UPDATE t SET n = n + 1 WHERE id IN ({updated_ids})")
    error = capture_outcome(connection, f"UPDATE t SET n = n + 10 WHERE id IN ({updated_ids})").error
    connection.commit()
    return error, query(other, "SELECT name, n FROM t ORDER BY name")


@pytest.mark.parametrize(
    "first_statement",
    [
        "UPDATE t SET n = 5 WHERE id IN (1, 6)",
        "UPDATE t SET n = 5 WHERE name = 'a'",
        "UPDATE t SET name = 'x' WHERE id = 1",
        "UPDATE t SET id = 10 WHERE id = 6",
        "SELECT n FROM t WHERE id IN (1, 6) FOR UPDATE",
        "SELECT n FROM t WHERE name = 'b' FOR UPDATE",
        "INSERT INTO t (name) VALUES ('x'), ('y')",
        "INSERT INTO t VALUES (20, 'a', 0) ON DUPLICATE KEY UPDATE n = 5",
        "INSERT INTO child VALUES (1, 1), (2, 6)",
        "INSERT INTO shared VALUES (1)",
        "DELETE FROM t WHERE name = 'b'",
    ],
)
def test_a_transaction_that_only_wrote_or_locked_sees_no_snapshot_conflict(cluster, first_statement):
    expected = run_with_concurrent_update(cluster.reference, [first_statement], "3, 4")
    assert run_with_concurrent_update(cluster.connect, [first_statement], "3, 4") == expected


def test_a_snapshot_conflict_rolls_back_every_datanode(cluster):
    statements = ["UPDATE t SET n = 5 WHERE id = 1", "SELECT n FROM t WHERE id = 3"]
    expected = run_with_concurrent_update(cluster.reference, statements, "3")
    assert run_with_concurrent_update(cluster.connect, statements, "3") == expected


@pytest.mark.parametrize("variable", ["tx_isolation", "transaction_isolation"])
def test_each_isolation_variable_exists_where_the_server_has_it(cluster, variable):
    connections = cluster.reference(autocommit=True), cluster.connect(autocommit=True)
    for sql in (
        f"SET {variable} = 'READ-COMMITTED'",
        f"SELECT @@{variable}",
        f"SELECT @@{variable}, COUNT(*) FROM t",
    ):
        assert_same(*connections, sql)
