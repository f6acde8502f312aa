"""Reads that are easy to get wrong, the paths that only large or wide clusters take, and the limits."""

import random
import re
import tracemalloc

import pytest

from shardsql.dbapi import SSCursor
from shardsql.errors import NotSupportedError
from shardsql.execute.read import semi_join
from shardsql.plan import costs
from shardsql.sql.expression_parser import MAX_NESTING
from shardsql.transport.connection import ServerConnection
from tests.support import LAYOUTS, assert_same, query

SPECIAL_COLUMN = "`ü {db} {reduce} ``%' é`"
RULES = {"wide": {"function": "routing_table", "libraries": {"0-4": "dn1", "5-9": "dn2"}}, "other": LAYOUTS["hash"]}
TABLES = {
    "t": {"rule": "wide", "key": "id"},
    "u": {"rule": "other", "key": "id"},
    "big": {"rule": "other", "key": "id"},
}
BIG_ROWS, BIG_WIDTH = 4000, 10_000


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    cluster = make_module_cluster(RULES, TABLES, gather_limit=48 * 2**20)
    rows = [(n, None if n % 11 == 0 else n * 7 % 13, f"s{n % 5}", n % 3) for n in range(1, 61)]
    for connection in (cluster.reference(), cluster.connect()):
        for table in ("t", "u", "single"):
            query(
                connection,
                f"CREATE TABLE {table} (id INT PRIMARY KEY, n INT, s VARCHAR(40), {SPECIAL_COLUMN} INT, KEY (n))",
            )
            connection.cursor().executemany(f"INSERT INTO {table} VALUES (%s, %s, %s, %s)", rows)
        connection.commit()
    query(connection, "CREATE TABLE big (id INT PRIMARY KEY, body TEXT)")
    connection.cursor().executemany("INSERT INTO big VALUES (%s, %s)", ((n, "x" * BIG_WIDTH) for n in range(BIG_ROWS)))
    connection.commit()
    return cluster


@pytest.fixture
def both(cluster):
    with cluster.reference(autocommit=True) as reference, cluster.connect(autocommit=True) as sharded:
        yield reference, sharded


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM t WHERE n = 1 XOR n = 2 AND id = 5",
        "SELECT id FROM t WHERE id = 5 AND n = 2 XOR n = 1",
        "WITH unused AS (SELECT id FROM t) SELECT 1",
        "SELECT id FROM t GROUP BY id UNION ALL SELECT id FROM u GROUP BY id",
        "SELECT s, SUM(n) AS n FROM t GROUP BY s HAVING SUM(n) > 60 ORDER BY SUM(n), s",
        "SELECT n % 2 AS n, COUNT(*) FROM t GROUP BY n",
        "SELECT id, n FROM t ORDER BY n, id LIMIT 3",
        "SELECT id, n FROM t ORDER BY n, id DESC LIMIT 4 OFFSET 6",
        "SELECT s FROM t WHERE id > 9 ORDER BY n DESC, id LIMIT 7",
        "SELECT id FROM t ORDER BY n DESC, id LIMIT 100",
        "SELECT id FROM t WHERE s = 'none' ORDER BY n LIMIT 2",
        f"SELECT {SPECIAL_COLUMN} FROM t WHERE {SPECIAL_COLUMN} > 0 ORDER BY id DESC LIMIT 5",
        "SELECT id, id FROM t ORDER BY s DESC, id LIMIT 5",
        "SELECT COUNT(DISTINCT n) FROM t",
        "SELECT COUNT(DISTINCT n) + 1 FROM t WHERE s = 'none'",
        "SELECT id FROM u WHERE n < (SELECT COUNT(DISTINCT t.n) FROM t WHERE t.id < 5)",
        "SELECT t.id, u.n FROM t LEFT JOIN u ON u.id = t.n AND u.s <> 's1' AND t.s = 's2' WHERE t.id < 40",
        "SELECT t.id FROM t JOIN u USING (n) WHERE u.s LIKE '%1' AND u.id < 30",
        "SELECT t.s, COUNT(0) FROM (t JOIN u ON ((u.id = t.n))) GROUP BY t.s",
        "SELECT t.id FROM (t) LEFT JOIN (u) ON u.id = t.n",
        "SELECT @@autocommit, @@sql_mode FROM t WHERE id = 5",
        "SELECT @@time_zone, @@GLOBAL.sql_mode, COUNT(*) FROM t",
        "SELECT id AS _rowid FROM t ORDER BY _rowid LIMIT 3",
        "SELECT SQL_NO_CACHE HIGH_PRIORITY id FROM t",
        "SELECT DISTINCT a.id FROM t a JOIN t b ON b.id = a.id JOIN u ON u.id < 4 GROUP BY u.n, a.id",
        "SELECT n, COUNT(*) FROM single GROUP BY n WITH ROLLUP UNION ALL SELECT n, id FROM t",
        "SELECT id FROM t WHERE CONVERT(s USING latin1) IN (SELECT MIN('s1') FROM u)",
        "SELECT id FROM t WHERE CONVERT(s USING latin1) NOT IN (SELECT DISTINCT IF(id > 0, 's1', 's2') FROM u)",
        "SELECT id FROM t WHERE UPPER(s) = (SELECT s COLLATE utf8mb4_bin FROM u ORDER BY id LIMIT 1)",
        "SELECT * FROM t NATURAL JOIN u WHERE s = 's1'",
    ],
)
def test_answers_as_one_server(both, sql):
    assert assert_same(*both, sql).error is None


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("SELECT @@SESSION.in_transaction, COUNT(*) FROM t", "@@in_transaction"),
        ("SELECT id FROM t WHERE _rowid = 3", "_rowid"),
        ("DELETE FROM t WHERE t._ROWID = 3", "_rowid"),
    ],
)
def test_the_routers_own_transaction_and_row_numbers_are_never_read(both, sql, cause):
    with pytest.raises(NotSupportedError, match=cause):
        query(both[1], sql)


@pytest.mark.parametrize(
    ("tail", "last"),
    [("MAX(id) FROM t", 60), ("id FROM t ORDER BY id LIMIT 1", 1), ("COUNT(DISTINCT body) FROM big WHERE id < 200", 1)],
)
def test_a_distributed_statement_reads_the_sessions_variables(both, tail, last):
    sql = f"SELECT @@autocommit, @@SESSION.sql_mode, @@sql_select_limit, @@foreign_key_checks, {tail}"
    for autocommit in (1, 0):
        query(both[1], f"SET autocommit = {autocommit}, sql_mode = 'ONLY_FULL_GROUP_BY', sql_select_limit = 5")
        assert query(both[1], sql) == [(autocommit, "ONLY_FULL_GROUP_BY", 5, 1, last)]


def test_rownum_is_not_counted_by_each_library(both):
    if "MariaDB" not in query(both[0], "SELECT VERSION()")[0][0]:
        pytest.skip("only MariaDB has ROWNUM()")
    with pytest.raises(NotSupportedError, match="ROWNUM"):
        query(both[1], "UPDATE t SET s = s WHERE ROWNUM() <= 2")


@pytest.mark.parametrize(
    ("sql", "abridged"),
    [
        ("SELECT * FROM t WHERE n = 1", True),
        ("SELECT * FROM t ORDER BY N DESC, id LIMIT 4", True),
        ("SELECT x.id AS a, x.N AS b, x.kind AS c, x.s AS d FROM t x ORDER BY c, a", True),
        ("SELECT DISTINCT *, hidden, id + 1 FROM t WHERE id > 2 FOR UPDATE", True),
        ("SELECT * FROM t ORDER BY hidden DESC LIMIT 3", True),
        ("SELECT * FROM t ORDER BY s, id", False),
        ("SELECT n, id, kind, s FROM t", False),
        ("SELECT id, hidden, n, kind, s FROM t", False),
        ("SELECT * FROM t GROUP BY id HAVING n > 0", False),
    ],
)
def test_libraries_are_asked_for_a_star_only_where_it_means_the_same(with_hidden, monkeypatch, sql, abridged):
    sent, send = [], ServerConnection.send
    monkeypatch.setattr(ServerConnection, "send", lambda connection, text: (sent.append(text), send(connection, text)))
    for autocommit in (False, True):
        sent.clear()
        with (
            with_hidden.reference(autocommit=autocommit) as plain,
            with_hidden.connect(autocommit=autocommit) as sharded,
        ):
            assert assert_same(plain, sharded, sql).rows
        assert any(re.search(r"\(SELECT (DISTINCT )?\*", text) for text in sent) == (abridged and not autocommit)


@pytest.fixture(scope="module")
def with_hidden(make_module_cluster):
    cluster = make_module_cluster(RULES, {"t": TABLES["t"]})
    columns = "id INT PRIMARY KEY, hidden INT INVISIBLE, N INT, kind ENUM('z', 'a'), s VARCHAR(5), KEY (N)"
    rows = [(n, -n, n % 3, "za"[n % 2], f"s{n % 4}") for n in range(1, 31)]
    for connection in (cluster.reference(autocommit=True), cluster.connect(autocommit=True)):
        query(connection, f"CREATE TABLE t ({columns})")
        connection.cursor().executemany("INSERT INTO t (id, hidden, n, kind, s) VALUES (%s, %s, %s, %s, %s)", rows)
    return cluster


@pytest.mark.parametrize("alias", ["a1", "$1x", "_1", "é1", "1é", "★1", "😀1"])
def test_a_digit_in_a_name_is_not_a_literal(both, alias):
    for name in (alias, alias.replace("1", "2")):
        for tail in ("WHERE id = 5", "ORDER BY id LIMIT 2"):
            assert_same(*both, f"SELECT n AS {name} FROM t {tail}")


def test_a_cached_plan_still_rejects_an_invalid_limit(both):
    for limit in ("2", "'2'", "2.5", "1e1", "99999999999999999999999"):
        assert (assert_same(*both, f"SELECT id FROM t ORDER BY id LIMIT {limit}").error is None) == (limit == "2")


@pytest.fixture
def odd_values(make_cluster):
    """Return connections to a table of invalid values, stored under a permissive sql_mode and read under the
    default.
    """
    cluster = make_cluster(RULES, {"t": TABLES["u"]})
    connections = cluster.reference(), cluster.connect()
    dates = ["2024-00-01", "2024-02-31", "2023-02-29", "2024-02-29", "2024-04-00", "2024-06-31", "2024-07-31"]
    rows = ", ".join(
        f"({n}, {(n + 1) % 7}, '{d}', '{d} 01:02:03', '{d}', '{'ab?'[n % 3]}')" for n, d in enumerate(dates)
    )
    for sql in (
        "SET sql_mode = 'ALLOW_INVALID_DATES'",
        "CREATE TABLE t (id INT, n INT, d DATE, at DATETIME, s VARCHAR(10), e ENUM('a', 'b'))",
        f"INSERT INTO t VALUES {rows}",
        "SET sql_mode = DEFAULT",
    ):
        assert assert_same(*connections, sql).error is None
    return connections


def test_stored_values_that_sql_mode_would_refuse_come_back_as_they_are(odd_values):
    for sql in (
        "SELECT * FROM t",
        "SELECT d, at FROM t WHERE YEAR(d) = 2024 AND s <> '2024-02-29' ORDER BY id",
        "SELECT d FROM t ORDER BY d LIMIT 3",
        "SELECT a.d, b.at FROM t a LEFT JOIN t b ON b.n = a.id",
        "SELECT a.d, b.at FROM t a JOIN t b ON b.n = a.id WHERE a.id = 1",
        "SELECT a.id, b.e FROM t a LEFT JOIN t b ON b.n = a.id",
    ):
        assert assert_same(*odd_values, sql).rows
    distinct = query(odd_values[1], "SELECT DISTINCT d FROM t WHERE id < 2 ORDER BY d")
    assert distinct == [("2024-00-01",), ("2024-02-31",)]


@pytest.mark.parametrize(
    "made",
    ["CAST(s AS DATE)", "CONVERT(s, DATETIME(3))", "s + INTERVAL 1 DAY", "DATE(s)", "DATE('2024-02-31')"],
)
def test_a_date_cast_from_text_is_validated_by_the_connections_sql_mode(odd_values, made):
    assert assert_same(*odd_values, f"SELECT COUNT(*), SUM(n) FROM t WHERE {made} IS NULL").rows[0][0]


def test_the_year_zero_survives_an_aggregate(make_cluster):
    cluster = make_cluster(RULES, TABLES)
    with cluster.reference() as reference, cluster.connect() as sharded:
        for connection in (reference, sharded):
            query(connection, "CREATE TABLE t (id INT PRIMARY KEY, y YEAR)")
            query(connection, "INSERT INTO t VALUES (1, 0), (2, NULL), (7, 1999)")
        assert assert_same(reference, sharded, "SELECT MIN(y), MAX(y), COUNT(DISTINCT y) FROM t").rows
        assert query(sharded, "SELECT MIN(y), MAX(y) FROM t") == [(0, 1999)]


def test_a_random_text_is_sorted_by_the_value_shown(both):
    texts = [text for (text,) in query(both[1], "SELECT SHA2(RAND(), 256) AS r FROM t ORDER BY r")]
    assert texts == sorted(texts)
    assert len(texts) == 60


SQL_FRAGMENTS = [
    "'",
    '"',
    "`",
    "\\",
    "%",
    "%s",
    "{",
    "}",
    "{0}",
    "{db}",
    "--",
    "-- ",
    "#",
    "/*",
    "*/",
    "/*!",
    ";",
    "\n",
    "\0",
]
SQL_FRAGMENTS += [" ", ",", "(", ")", "é", "🙂", "s1", "1", " OR 1=1", " IN (1)"]
QUERY_TEMPLATES = [
    "SELECT id, %s AS v FROM t WHERE id = 7 AND s <> %s",
    f"SELECT {SPECIAL_COLUMN}, %s AS v FROM t WHERE s IN ('s1', %s) ORDER BY id LIMIT 3",
    "SELECT s, MAX(CONCAT(s, %s)) AS v FROM t WHERE s <> %s GROUP BY s",
    "SELECT t.id, d.v FROM t JOIN (SELECT n, CONCAT(%s, s) AS v FROM u ORDER BY id LIMIT 2) d USING (n) WHERE s <> %s",
    "SELECT CONCAT(s, %s) AS v FROM t WHERE id < 3 UNION SELECT s FROM u WHERE s = %s",
]


@pytest.mark.parametrize("mode", ["", "NO_BACKSLASH_ESCAPES", "ANSI_QUOTES", "ANSI,NO_BACKSLASH_ESCAPES"])
def test_parameters_and_comments_stay_data(both, mode):
    rng = random.Random(mode)
    for connection in both:
        query(connection, f"SET sql_mode = '{mode}'")
    for template in QUERY_TEMPLATES * 12:
        first, second, comment_text = ("".join(rng.choices(SQL_FRAGMENTS, k=rng.randint(0, 5))) for _ in range(3))
        comment_text = comment_text.replace("\n", "").replace("\0", "").replace("*", "").replace("%", "%%")
        comment = rng.choice([f" /* {comment_text} */ ", f" -- {comment_text}\n", f" #{comment_text}\n", " "])
        sql = template.replace(f"SELECT {SPECIAL_COLUMN}", f"SELECT {SPECIAL_COLUMN.replace('%', '%%')}")
        sql = sql.replace(" FROM", comment + "FROM").replace(" WHERE ", " WHERE" + comment)
        assert assert_same(*both, sql, (first, second)).error is None


NESTINGS = {
    "brackets": ("SELECT id FROM t WHERE {}", "(n = 1 OR {})", "id = 2"),
    "calls": ("SELECT SUM({}) AS v FROM t", "ABS({})", "n"),
    "derived tables": ("{}", "SELECT n FROM ({}) d", "SELECT t.n FROM t JOIN u ON u.id = t.n"),
    "subqueries": ("{}", "SELECT MAX(id) FROM t WHERE id < ({})", "SELECT 60"),
    "joins": ("SELECT id FROM {}", "({})", "t"),
}


def build_nested_sql(kind, depth):
    outer_template, layer_template, sql = NESTINGS[kind]
    for _ in range(depth):
        sql = layer_template.format(sql)
    return outer_template.format(sql)


@pytest.mark.parametrize("kind", NESTINGS)
def test_nesting_works_to_the_stated_depth_and_is_refused_past_it(both, kind):
    assert assert_same(*both, build_nested_sql(kind, MAX_NESTING - (kind == "calls"))).error is None
    for depth in (MAX_NESTING + 2, 1200):
        with pytest.raises(NotSupportedError, match=f"nested more than {MAX_NESTING}"):
            query(both[1], build_nested_sql(kind, depth))


def test_long_chains_are_not_nesting(both):
    assert assert_same(*both, "SELECT id FROM t WHERE " + " OR ".join(f"id = {n * 7}" for n in range(1500))).rows
    assert assert_same(*both, "SELECT id FROM t WHERE id = 5" + " + 0" * 200).rows


@pytest.mark.parametrize("column", ["id", "n"])
def test_a_list_of_100000_values(both, column):
    assert assert_same(*both, f"SELECT id FROM t WHERE {column} IN %s", [tuple(range(0, 200_000, 2))]).rows


def measure_peak_bytes(operation):
    tracemalloc.start()
    try:
        operation()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("column", ["n", "s", SPECIAL_COLUMN])
def test_many_keys_are_tested_once_on_each_datanode(both, monkeypatch, column):
    sent, send = [], ServerConnection.send
    monkeypatch.setattr(ServerConnection, "send", lambda connection, sql: sent.append(sql) or send(connection, sql))
    monkeypatch.setattr(semi_join, "_MIN_DATANODE_FILTER_KEYS", -(10**6))
    monkeypatch.setattr(costs.CostModel, "should_replicate", lambda *_: False)
    sql = f"SELECT u.id, t.id, t.s FROM u LEFT JOIN t ON t.{column} = u.{column} WHERE u.id IN (2, 3, 11)"
    assert len(assert_same(*both, sql).rows) > 3
    assert [len(re.findall(r"AS u WHERE _c\d IN", text)) for text in sent if "AS u WHERE" in text] == [1, 1]


def test_a_gather_past_the_limit_is_refused_and_the_connection_stays_usable(both):
    with pytest.raises(NotSupportedError, match=r"more than 48 MB.*gather_limit"):
        query(both[1], "SELECT body FROM big UNION SELECT body FROM big")
    assert query(both[1], "SELECT COUNT(*) FROM big") == [(BIG_ROWS,)]


def test_a_gather_below_the_limit_is_not_held_in_memory(both):
    def count():
        sql = "SELECT SUM(LENGTH(body)) FROM (SELECT body FROM big UNION ALL SELECT '') d"
        assert query(both[1], sql) == [(BIG_ROWS * BIG_WIDTH,)]

    assert measure_peak_bytes(count) < BIG_ROWS * BIG_WIDTH * 0.75


def test_a_merged_stream_is_not_held_in_memory(both):
    def read():
        with both[1].cursor(SSCursor) as cursor:
            cursor.execute("SELECT id, body FROM big ORDER BY id")
            assert [number for number, _ in cursor] == list(range(BIG_ROWS))

    assert measure_peak_bytes(read) < BIG_ROWS * BIG_WIDTH / 3
