"""MariaDB's INET4, INET6 and UUID types, the server's default collation, and types that shardsql does not know."""

import pytest

from shardsql import NotSupportedError
from shardsql.codec import json_rows
from shardsql.metadata import catalog
from shardsql.transport.result import Field
from tests.integration.admin.migration.conftest import RULES, invoke_cli
from tests.integration.versions.conftest import BY_ID, assert_all_same
from tests.support import assert_same, query
from tests.support.resharding import assert_no_leftovers, run_apply

# In each list, the type's sort order differs from that of the text.
MARIADB_VALUES = {
    "INET4": ["9.0.0.1", "10.0.0.1", "200.1.1.1", "30.0.0.0"],
    "INET6": ["9::1", "10::1", "::ffff:1.2.3.4", "2001:db8::ff"],
    "UUID": [f"{first}0000000-0000-1000-8000-00000000000{last}" for first, last in ("14", "23", "32", "41")],
}


@pytest.mark.parametrize("column_type", MARIADB_VALUES)
def test_mariadb_types_keep_their_values_and_order(connect_both, reference, column_type):
    if reference.kind != "mariadb":
        pytest.skip("only MariaDB has these types")
    values = MARIADB_VALUES[column_type]
    assert_all_same(
        connect_both({"t": BY_ID}),
        f"CREATE TABLE t (id INT PRIMARY KEY, v {column_type} UNIQUE, text VARCHAR(40))",
        "INSERT INTO t VALUES " + ", ".join(f"({index}, '{value}', '{value}')" for index, value in enumerate(values)),
        "SELECT v FROM t ORDER BY v",
        "SELECT v, ROW_NUMBER() OVER (ORDER BY v) FROM t",
        "SELECT MIN(v), MAX(v), COUNT(DISTINCT v) FROM t",
        "SELECT id FROM t ORDER BY COALESCE(v, v)",
        f"SELECT id FROM t ORDER BY CAST(text AS {column_type}) LIMIT 3",
        "SELECT id FROM t WHERE v < (SELECT MAX(v) FROM t)",
        f"SELECT id FROM t WHERE v = '{values[1]}'",
        "UPDATE t SET id = id + 10",
        "SELECT a.id, b.v FROM t a JOIN t b ON a.v < b.v",
    )


def test_text_keys_in_the_default_collation_match_as_on_one_server(make_cluster):
    cluster = make_cluster({"main": {"function": "hash_mod", "libraries": ["dn1", "dn2", "dn1"]}}, {"t": BY_ID})
    connections = cluster.reference(autocommit=True), cluster.connect(autocommit=True)
    assert_all_same(
        connections,
        "CREATE TABLE t (id VARCHAR(20) PRIMARY KEY, name VARCHAR(20) UNIQUE) CHARACTER SET utf8mb4",
        "SHOW CREATE TABLE t",
    )
    texts = [
        "a",
        "A",
        "á",
        "a ",
        "a\u00a0",
        "ss",
        "ß",
        "æ",
        "ae",
        "😀",
        "😁",
        "l·",
        "l",
        "a\u200b",
        "",
        " ",
        "ａ",
        "й",
        "и",
    ]
    for index, text in enumerate(texts):
        assert_same(*connections, "INSERT INTO t VALUES (%s, %s)", [text, f"name{index}"])
        assert_same(*connections, "INSERT INTO t VALUES (%s, %s)", [f"id{index}", text])
    for text in texts:
        for column in ("id", "name"):
            assert assert_same(*connections, f"SELECT * FROM t WHERE {column} = %s", [text]).error is None
    assert_all_same(
        connections,
        "SELECT id FROM t ORDER BY id",
        "SELECT CONCAT(name, 'x') AS c, COLLATION(name), RANK() OVER (ORDER BY id) FROM t ORDER BY c",
        "SET @text = 'é'",
        "SELECT COLLATION(@text), COLLATION('a'), COUNT(*) FROM t WHERE name < @text",
    )


def test_an_unknown_column_type_is_refused_wherever_its_values_would_be_copied(make_cluster, source, monkeypatch):
    monkeypatch.delitem(catalog._KIND_BY_TYPE_NAME, "point")
    cluster = make_cluster(RULES, {"t": BY_ID})
    connection = cluster.connect(autocommit=True)
    setup = ("CREATE TABLE t (id INT PRIMARY KEY, p POINT)", "INSERT INTO t VALUES (0, POINT(1, 2)), (1, POINT(3, 4))")
    for sql in setup:
        query(connection, sql)
    for sql in (
        "SELECT p, ROW_NUMBER() OVER (ORDER BY id) FROM t",
        "UPDATE t SET id = id + 10",
        "INSERT INTO t SELECT id + 10, p FROM t",
    ):
        with pytest.raises(NotSupportedError, match="unknown type point"):
            query(connection, sql)
    source.run(*setup)
    for process in (
        invoke_cli(cluster, "dump"),
        invoke_cli(make_cluster(RULES, {"t": BY_ID}), "load", "--from", source.url),
    ):
        assert process.exit_code == 1
        assert "unknown type point" in process.stderr
    cluster.schema["rules"]["main"]["libraries"] = ["dn2", "dn1"]
    with pytest.raises(NotSupportedError, match="unknown type point"):
        run_apply(cluster)
    assert query(connection, "SELECT id, ST_X(p) FROM t ORDER BY id") == [(0, 1), (1, 3)]
    assert_no_leftovers(cluster)


def test_an_unknown_protocol_type_is_refused():
    with pytest.raises(NotSupportedError, match="protocol code 200"):
        json_rows.infer_column_type(Field("expression", 200, 10, 0, 0, 63), "binary")
