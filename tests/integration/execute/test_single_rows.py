"""Single-row statements, which use the fast path, cached row locations and inline guards."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support import LAYOUTS, assert_same, capture_outcome, query
from tests.support.resharding import open_stale_connection

TABLES = {"t": {"rule": "r", "key": "k"}}


@pytest.fixture
def cluster(make_cluster):
    return make_cluster({"r": LAYOUTS["hash"]}, TABLES)


def execute_and_get_ids(connection, sql):
    with connection.cursor() as cursor:
        return cursor.execute(sql), cursor.lastrowid, query(connection, "SELECT LAST_INSERT_ID()")


@pytest.mark.parametrize("autocommit", [True, False])
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("TINYINT", ["0", "-3", "127", "128", "'7'", "7.0", "7.5", "NULL", "DEFAULT", "TRUE"]),
        ("BIGINT UNSIGNED", ["18446744073709551615", "18446744073709551616", "9223372036854775808"]),
        ("VARCHAR(4)", ["'ab'", "'AB '", "'é'", "'E'", "''", r"'a\'b'", "'{0}'", "'longer'", "12", "X'41'"]),
        ("BINARY(3)", ["'a'", "X'610000'", "0xFF", "_binary'ab'", "'abcd'"]),
        ("DATE", ["'2024-02-29'", "'2023-02-29'", "'2024-2-9'", "20240229"]),
        ("ENUM('x', 'y')", ["'y'", "'Y'", "1", "'z'"]),
    ],
)
def test_each_kind_of_key(cluster, autocommit, kind, keys):
    connections = cluster.reference(autocommit), cluster.connect(autocommit=autocommit)
    assert assert_same(*connections, f"CREATE TABLE t (k {kind} PRIMARY KEY, n INT)").error is None
    for template in (
        "INSERT INTO t VALUES ({}, 1)",
        "INSERT INTO t (n, k) VALUES (2, {}) ON DUPLICATE KEY UPDATE n = n + 1",
        "UPDATE t SET n = n + 10 WHERE k = {}",
        "SELECT * FROM t WHERE k = {}",
        "DELETE FROM t WHERE n > 0 AND k = {}",
    ):
        # A number that is compared with text is an error or not by which rows the server happens to read.
        for key in keys if "INSERT" in template else (key for key in keys if key not in ("12", "DEFAULT")):
            assert_same(*connections, template.format(key))
            for connection in connections:
                connection.commit()
        assert_same(*connections, "SELECT * FROM t")


@pytest.mark.parametrize(
    "columns", ["k INT AUTO_INCREMENT PRIMARY KEY, id INT", "k INT, id INT AUTO_INCREMENT, KEY (id)"]
)
def test_ids_are_reported_as_by_one_server(cluster, columns):
    connections = cluster.reference(autocommit=True), cluster.connect(autocommit=True)
    assert assert_same(*connections, f"CREATE TABLE t ({columns})").error is None
    id_column, other = ("k", "id") if "PRIMARY" in columns else ("id", "k")
    for row in ("({1}) VALUES (1)", "({0}, {1}) VALUES (40, 2)", "({1}) VALUES (3)", "({0}, {1}) VALUES (0, 4)"):
        expected, actual = (
            execute_and_get_ids(connection, f"INSERT INTO t {row.format(id_column, other)}")
            for connection in connections
        )
        assert actual == expected
    assert len(assert_same(*connections, "SELECT * FROM t").rows) == 4


def test_an_id_that_another_router_has_inserted_is_skipped(cluster):
    sharded = cluster.connect(autocommit=True)
    query(sharded, "CREATE TABLE t (k INT AUTO_INCREMENT PRIMARY KEY, n INT)")
    for _ in range(20):  # The block of reserved ids grows.
        _, last, _ = execute_and_get_ids(sharded, "INSERT INTO t (n) VALUES (0)")
    with open_stale_connection(cluster, autocommit=True) as other:
        query(other, f"INSERT INTO t VALUES ({last + 1}, 1)")
    _, new, last_insert_id = execute_and_get_ids(sharded, "INSERT INTO t (n) VALUES (2)")
    assert query(sharded, "SELECT k FROM t WHERE n = 2") == last_insert_id == [(new,)] != [(last + 1,)]


WRITES = ["INSERT INTO t VALUES (3, 10)", "UPDATE t SET n = 10 WHERE k = 2", "DELETE FROM t WHERE k = 1"]


@pytest.fixture
def stale(cluster, autocommit):
    query(cluster.connect(), "CREATE TABLE t (k INT PRIMARY KEY, n INT)")
    query(cluster.connect(autocommit=True), "INSERT INTO t VALUES (1, 10), (2, 20)")
    with open_stale_connection(cluster, autocommit=autocommit) as connection:
        yield connection


@pytest.mark.parametrize("autocommit", [True, False])
@pytest.mark.parametrize("sql", WRITES)
def test_a_stale_router_maintains_a_new_global_index(cluster, stale, sql):
    query(cluster.connect(), "ALTER TABLE t ADD UNIQUE (n)")
    error = capture_outcome(stale, sql).error
    stale.commit()
    assert (error and error[1]) == (None if "DELETE" in sql else 1062)
    assert sum(cluster.count_stored_rows(stale.session.placement.tables["t"].indexes[0].table)) == 2 - ("DELETE" in sql)


@pytest.mark.parametrize("autocommit", [False])
@pytest.mark.parametrize("sql", WRITES)
def test_a_transactions_first_write_holds_its_guard(cluster, stale, sql):
    query(stale, sql)
    placement = stale.session.placement
    (datanode,), guard = (
        stale.session.transaction.branches,
        placement.get_guard_table(placement.tables["t"].write_version),
    )
    with ThreadPoolExecutor(1) as thread:
        drop_future = thread.submit(cluster.servers[int(datanode[2:]) - 1].run, f"DROP TABLE {guard}")
        waited = wait([drop_future], 0.3).not_done
        stale.commit()
    assert waited
    assert drop_future.exception() is None


def test_a_statement_binlog_never_names_a_guard(make_cluster, make_server, datanodes):
    server = make_server("--log-bin=log", "--binlog-format=MIXED", "--server-id=1")
    rules = {"r": {"function": "routing_table", "libraries": ["dn2"]}}
    cluster = make_cluster(rules, TABLES, [datanodes[0], server])
    connection = cluster.connect(autocommit=True)
    for sql in ("CREATE TABLE t (k INT PRIMARY KEY, n INT)", *WRITES):
        query(connection, sql)
    logged = [
        event[5]
        for name, *_ in server.run("SHOW BINARY LOGS")
        for event in server.run(f"SHOW BINLOG EVENTS IN '{name}'")
    ]
    assert sum("`.`t` " in text and "CREATE" not in text and "guard" not in text for text in logged) == len(WRITES)


def test_a_mispredicted_location_keeps_its_warnings(make_cluster):
    cluster = make_cluster({"r": LAYOUTS["modulo"]}, TABLES)
    connection = cluster.connect()
    query(connection, "CREATE TABLE t (id BIGINT AUTO_INCREMENT PRIMARY KEY, k INT, n INT)")
    query(connection, "INSERT INTO t VALUES (4, 4, 1)")
    assert query(connection, "SELECT * FROM t WHERE id = 4 AND n = CAST('7x' AS SIGNED)") == []
    assert {code for _, code, _ in query(connection, "SHOW WARNINGS")} == {1292}
