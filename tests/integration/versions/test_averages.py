"""AVG of exact numbers inside an expression, which may read more digits than SUM / COUNT has."""

import pytest

from tests.integration.admin.migration.conftest import RULES, assert_success, invoke_cli
from tests.integration.versions.conftest import BY_ID, assert_all_same
from tests.support import query

EXPRESSIONS = [
    "AVG(d) + 0e0",
    "1e0 * (AVG(id * id * id))",
    "AVG(d) / '3'",
    "AVG(d) * 1000000",
    "AVG(d) * 2 + 0e0",
    "-AVG(d) + 0e0",
    "AVG(d) + NULL",
    "AVG(d) = 4.285714285714286e0",
    "AVG(d) > '4.2857142855', JSON_ARRAY((AVG(d)) <> 4e0)",
    "2 * (AVG(d) - 1e0), NOT AVG(d) <=> NULL",
    "AVG(d) IN (1, 4.285714285714286e0)",
    "AVG(d) + MAX(f)",
    "AVG(f) + 0e0",
    "AVG(d) * @factor",
    "SQRT(AVG(d))",
    "CAST(AVG(d) AS DOUBLE)",
    "CAST(AVG(d) AS DECIMAL(30, 20))",
    "COALESCE(AVG(d), 0e0)",
    "COALESCE(AVG(d), 0) + 0e0",
    "IF(COUNT(*), AVG(d), 0) + 0e0",
    "ABS(AVG(d)) + 0e0",
    "ROUND(AVG(d), 12) + 0e0",
    "CONCAT(AVG(d), ''), FORMAT(AVG(d), 12)",
]
THRESHOLDS = ["4", "4.2857142855", "4.2857142855e0", "'4.2857142855'", "4.285714285", "4.285714", "4.2857143", "NULL"]


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    cluster = make_module_cluster(RULES, {"t": BY_ID})
    assert_all_same(
        (cluster.reference(autocommit=True), cluster.connect(autocommit=True)),
        "CREATE TABLE t (id INT PRIMARY KEY, g INT, d DECIMAL(8,2), f DOUBLE)",
        "INSERT INTO t VALUES (0,0,1,1), (1,0,2,1), (2,0,3,1), (3,0,4,1), (4,0,5,1), (5,0,6,1), (7,0,9,2)",
    )
    return cluster


@pytest.fixture(scope="module")
def connections(cluster):
    connections = cluster.reference(autocommit=True), cluster.connect(autocommit=True)
    assert_all_same(connections, "SET @factor = 1e0")
    return connections


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression_reads_the_same_digits(connections, expression):
    assert_all_same(
        connections,
        f"SELECT {expression} FROM t",
        f"SELECT {expression} FROM t WHERE d < 0",
        f"SELECT g, {expression} FROM t GROUP BY g WITH ROLLUP",
    )


@pytest.mark.parametrize(
    "template",
    [
        "SELECT COUNT(*) FROM t HAVING AVG(d) > {}",
        "SELECT AVG(d) AS average FROM t HAVING {} < average",
        "SELECT COUNT(*) FROM t HAVING AVG(d) BETWEEN {} AND 5",
        "SELECT COUNT(*) FROM t WHERE {} < (SELECT AVG(d) FROM t)",
        "SELECT average > {} FROM (SELECT AVG(d) AS average FROM t) AS derived",
    ],
)
def test_cached_plan_compares_with_literals_of_any_type(connections, template):
    assert_all_same(connections, *map(template.format, THRESHOLDS))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT AVG(d) FROM t",
        "SELECT 0.2 * AVG(d), AVG(d) * 1.5e0, ROUND(AVG(d), 2), COALESCE(AVG(d), 0), AVG(d) / COUNT(*) FROM t",
        "SELECT COUNT(*) FROM t HAVING AVG(d) > 4",
        "SELECT g, SQRT(AVG(d)) FROM t GROUP BY g HAVING AVG(d) > 4",
    ],
)
def test_libraries_still_aggregate(cluster, connections, sql):
    if query(connections[0], "SELECT 1 / 3 * 3") != query(connections[0], "SELECT 1.0000"):
        pytest.skip("the server rounds quotients, so most expressions over AVG gather rows")
    assert "SUM(d)" in assert_success(invoke_cli(cluster, "explain", sql))
