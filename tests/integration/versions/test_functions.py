"""Functions that MySQL 9 removed or changed."""

import pytest

from tests.integration.admin.migration.conftest import RULES, assert_success, invoke_cli
from tests.integration.versions.conftest import BY_ID, assert_all_same
from tests.support import query


def test_staged_writes_with_uuid_ids_need_no_md5(connect_both):
    _, connection = connect_both({"docs": BY_ID | {"ids": "uuid"}})
    query(connection, "CREATE TABLE docs (id CHAR(36) PRIMARY KEY, slug VARCHAR(20) UNIQUE, n INT)")
    query(connection, "INSERT INTO docs (slug, n) VALUES ('a', 1)")
    query(connection, "INSERT INTO docs (slug, n) VALUES ('a', 1), ('b', 5) ON DUPLICATE KEY UPDATE n = n + 1")
    query(connection, "UPDATE docs SET slug = CONCAT(slug, 'x')")
    assert query(connection, "SELECT slug, n, LENGTH(id) FROM docs ORDER BY slug") == [("ax", 2, 36), ("bx", 5, 36)]


@pytest.fixture
def connections(connect_both):
    connections = connect_both({"t": BY_ID, "results": BY_ID})
    assert_all_same(
        connections,
        "CREATE TABLE t (id INT PRIMARY KEY, g INT, n DECIMAL(6,2))",
        "INSERT INTO t VALUES (0, 0, 1), (1, 0, 2), (2, 0, 2), (3, 1, 1), (4, 1, 1), (5, 1, 2)",
    )
    return connections


def test_avg_keeps_the_digits_beyond_its_declared_scale(connections):
    """MySQL 9 rounds SUM(n) / COUNT(n) to six decimal places here, and AVG(n) only when it is displayed."""
    assert_all_same(
        connections,
        "SET @a = (SELECT AVG(n) FROM t WHERE g = 0)",
        "SELECT AVG(n) INTO @b FROM t WHERE g = 1",
        "SELECT @a, @b",
        "SELECT AVG(n) * 1000000, TRUNCATE(AVG(n), 6), AVG(DISTINCT id * id) * 1000000 FROM t WHERE g = 0",
        "SELECT g FROM t GROUP BY g HAVING AVG(n) > 1.6666667",
        "SELECT COUNT(*), AVG(n) AS average FROM t WHERE g = 0 HAVING average < 1.6666667",
        "SELECT id FROM t WHERE 1.6666667 > (SELECT AVG(n) FROM t WHERE g = 0)",
        "SELECT g, AVG(n) AS average FROM t GROUP BY g ORDER BY average",
        "SELECT average * 1000000 FROM (SELECT AVG(n) AS average FROM t GROUP BY g) d",
        "CREATE TABLE results (id INT PRIMARY KEY, average DECIMAL(20,12))",
        "INSERT INTO results SELECT 1, AVG(n) FROM t WHERE g = 0",
        "SELECT * FROM results",
    )


def test_a_displayed_avg_is_still_aggregated_in_the_libraries(make_cluster):
    cluster = make_cluster(RULES, {"t": BY_ID})
    query(cluster.connect(), "CREATE TABLE t (id INT PRIMARY KEY, g INT, n DECIMAL(6,2))")
    sql = "SELECT g, AVG(n) AS average FROM t GROUP BY g ORDER BY average, AVG(id)"
    assert "SUM(n)" in assert_success(invoke_cli(cluster, "explain", sql))
