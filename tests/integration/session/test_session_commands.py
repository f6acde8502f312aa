"""SET and session state, compared with an unsharded server."""

import pytest

from shardsql.error_codes import ER_NOT_SUPPORTED_YET
from tests.support import LAYOUTS, assert_same, capture_outcome, query

SCRIPTS = {
    "user_variables": [
        "SET @i = -5, @u = CAST(5 AS UNSIGNED), @d = 1.50, @f = 1e-1 / 3, @b = X'00ff', @n = NULL, @`odd name` = 'é'",
        "SET @bin = 'A' COLLATE utf8mb4_bin, @day = DATE '2020-02-03', @most = (SELECT MAX(id) FROM t), @m = 5--1",
        "SELECT id, @i, @u, @d, @f, @b, @n, @`odd name`, @bin = 'a', @day, @most, @m FROM t WHERE id = 1",
        "SELECT id, @i, @u, @d, @f, @b, @n, @`odd name`, @bin = 'a', @day, @most, @m FROM t WHERE id = 2",
        "SELECT @u - 6 FROM t WHERE id = 1",
        "SET @i = 1, @j = @i",
        "SET @i = 2, sql_mode = 'nonsense'",
        "SET @i = id FROM t",
        "SELECT @I, @j",
    ],
    "sql_mode": [
        "SET @old = @@sql_mode, sql_mode = CONCAT(@@sql_mode, ',ANSI_QUOTES,PIPES_AS_CONCAT,NO_BACKSLASH_ESCAPES')",
        "SELECT \"id\" || '\\' AS a FROM t",
        "SET SESSION sql_mode = @old",
        'SELECT "id", @@sql_mode FROM t',
    ],
    "time_zone": [
        "SET time_zone = '+05:30', timestamp = 1000000000",
        "SELECT id, NOW(), FROM_UNIXTIME(id) FROM t",
        "SET @@session.time_zone = DEFAULT, timestamp = 0",
        "SELECT id, FROM_UNIXTIME(id), @@timestamp > 1000000001 FROM t",
        "SET time_zone = 'Nowhere'",
    ],
    "names": [
        "SET NAMES utf8mb4 COLLATE utf8mb4_bin",
        "SELECT id, 'a' = 'A' FROM t",
        "SET NAMES utf8mb4",
        "SELECT id, 'a' = 'A' FROM t",
    ],
    "warnings": [
        "INSERT IGNORE INTO t VALUES (1, 0)",
        "SHOW WARNINGS",
        "SHOW WARNINGS LIMIT 1, 5",
        "SHOW WARNINGS LIMIT 1 OFFSET 0",
        "SHOW ERRORS",
        "INSERT IGNORE INTO t VALUES (1, 0), (2, 0), (3, 0)",
        "SHOW COUNT(*) WARNINGS",
        "SELECT @@warning_count",
        "SELECT nothing FROM t WHERE id > 0",
        "SHOW WARNINGS",
        "SHOW ERRORS",
        "SHOW COUNT(*) ERRORS",
        "SELECT COUNT(*) FROM t",
        "SHOW WARNINGS",
    ],
    "counts": [
        "UPDATE t SET n = id + 1",
        "SET @changed = ROW_COUNT()",
        "SELECT @changed, ROW_COUNT()",
        "SELECT id FROM t WHERE id > 1",
        "DO LAST_INSERT_ID(41)",
        "SELECT FOUND_ROWS(), LAST_INSERT_ID(), ROW_COUNT()",
        "SET last_insert_id = 7",
        "SELECT id, LAST_INSERT_ID() FROM t",
        "-- nothing",
        "",
    ],
}


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    cluster = make_module_cluster({"r": LAYOUTS["modulo"]}, {"t": {"rule": "r", "key": "id"}})
    for connection in (cluster.reference(autocommit=True), cluster.connect(autocommit=True)):
        query(connection, "CREATE TABLE t (id INT PRIMARY KEY, n INT)")
        query(connection, "CREATE TABLE plain (id INT PRIMARY KEY)")
        query(connection, "INSERT INTO t (id) VALUES (1), (2), (3), (4)")
    return cluster


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_connection_keeps_its_state_as_on_one_server(cluster, script):
    reference, sharded = cluster.reference(autocommit=True), cluster.connect(autocommit=True)
    errors = [assert_same(reference, sharded, sql).error for sql in SCRIPTS[script]]
    assert errors[0] is None


def test_warnings_that_cannot_be_fetched_are_counted(cluster):
    with cluster.connect() as connection:
        query(connection, "INSERT IGNORE INTO t VALUES (1, 0), (2, 0), (3, 0)")
        listed, note = connection.show_warnings()
    assert (listed[1], note[:2]) == (1062, ("Note", 1235))
    assert "2 of this statement's 3 warnings" in note[2]


@pytest.mark.parametrize("mode", ["", "NO_BACKSLASH_ESCAPES", "ANSI_QUOTES"])
def test_text_never_becomes_a_second_statement(cluster, mode):
    second = "INSERT INTO plain VALUES (1)"
    prefixes = ("SET @a = ", "SET time_zone = ", "SELECT ", "DO ", "SHOW VARIABLES LIKE ", "SHOW TABLES LIKE ")
    prefixes += ("EXPLAIN SELECT ", "SET sql_mode = 'NO_BACKSLASH_ESCAPES', @a = ", "SET sql_mode = '', @a = ")
    prefixes += ("CREATE TEMPORARY TABLE IF NOT EXISTS x SELECT ", "CHECK TABLE t ", "SELECT id FROM t WHERE id = ")
    suffixes = ("'a'; {}", "'a\\'; {} -- '", "'a\\''; {} -- '", '"a\\"; {} -- "', "1--1; {}\n", "1 /*!; {} */")
    suffixes += ("'a' # \r'\n; {} -- '", "1 /*!/*! '*/*/ '; {} -- '", "1 /* /* */; {} -- */")
    connection = cluster.connect(autocommit=True)
    query(connection, "DELETE FROM plain")
    for sql in (prefix + suffix.format(second) for prefix in prefixes for suffix in suffixes):
        query(connection, f"SET sql_mode = '{mode}'")
        capture_outcome(connection, sql)
        assert query(connection, "SELECT COUNT(*) FROM plain") == [(0,)], sql


@pytest.mark.parametrize(
    "sql",
    ["SET NAMES gbk", "SET GLOBAL max_connections = 9", "SET auto_increment_increment = 2", "LOCK TABLES t WRITE"],
)
def test_an_unsupported_statement_error_gives_a_workaround(cluster, sql):
    outcome = capture_outcome(cluster.connect(), sql)
    assert outcome.error[1] == ER_NOT_SUPPORTED_YET
    assert "; " in outcome.message
