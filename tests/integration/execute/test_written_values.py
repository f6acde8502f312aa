"""What a write stores and reports: values of every type, generated ids, counts, and the order of a statement's rows."""

import pymysql
import pytest
from pymysql.constants.CLIENT import FOUND_ROWS

from tests.support import LAYOUTS, assert_same, query

GENERATORS = ("segment", "ticket", "snowflake")
TABLES = {
    **{name: {"rule": "r", "key": "id"} for name in ("users", "staff")},
    **{name: {"rule": "r", "key": "ref"} for name in ("orders", "keyed", "keyless")},
    **{f"{ids}_{key}": {"rule": "r", "key": key, "ids": ids} for ids in (*GENERATORS, "uuid") for key in ("id", "ref")},
    "copied": "broadcast",
}
del TABLES["uuid_id"]
VALUES = {
    "BIGINT UNSIGNED": ["18446744073709551615", "0"],
    "BIGINT": ["-9223372036854775808", "9007199254740993"],
    "INT(5) ZEROFILL": ["42", "4294967295"],
    "DECIMAL(65,30)": ["-" + "9" * 35 + "." + "9" * 30, "1e-30"],
    "FLOAT": ["0.1", "16777215"],
    "DOUBLE": ["1.7976931348623157e308", "0.1e0 + 0.2e0"],
    "BIT(64)": ["18446744073709551615", "b'101'"],
    "DATE": ["'0000-00-00'", "'2020-00-31'"],
    "DATETIME(6)": ["'9999-12-31 23:59:59.999999'", "'0000-00-00 00:00:00'"],
    "TIMESTAMP(3) NULL": ["'2021-10-31 02:30:00.123'", "'0000-00-00 00:00:00'"],
    "TIME(2)": ["'-838:59:59'", "'00:00:00.01'"],
    "YEAR": ["0", "2155"],
    "CHAR(4)": ["' a'", "''"],
    "VARCHAR(20)": [r"'\\''\"\0\n{0}%s '", "'😀é'"],
    "VARCHAR(4) CHARACTER SET latin1": ["X'81E9FF'", "'null'"],
    "TEXT CHARACTER SET utf16": ["'😀'", "REPEAT('x', 9000)"],
    "BINARY(3)": ["X'00'", "X'FF20'"],
    "BLOB": ["X'00FF5C27'", "''"],
    "ENUM('2', '1', 'it''s', '')": ["'1'", "'it''s'"],
    "SET('2', '1', 'b')": ["'1,b'", "''"],
    "JSON": ["""'{"a": [1.0, 1e30, 18446744073709551615, "\\\\n"], "b": null}'""", "'null'"],
    "GEOMETRY": ["ST_GeomFromText('POINT(1 2)', 4326)", "ST_GeomFromText('LINESTRING(0 0, 0.1 1)')"],
}
MARIADB_VALUES = {"UUID": ["'123e4567-e89b-12d3-a456-426614174000'", "NULL"], "INET6": ["'::1'", "'::ffff:1.2.3.4'"]}


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    cluster = make_module_cluster({"r": LAYOUTS["modulo"]}, TABLES)
    with cluster.reference(autocommit=True) as plain, cluster.connect(autocommit=True) as sharded:
        for sql in (
            "CREATE TABLE users (id BIGINT AUTO_INCREMENT PRIMARY KEY, email VARCHAR(20) UNIQUE, n INT)",
            "CREATE TABLE staff (id INT PRIMARY KEY, boss INT, FOREIGN KEY (boss) REFERENCES staff (id))",
            "INSERT INTO users VALUES (1, 'a', 0), (2, 'b', 0), (3, 'c', 0)",
            "INSERT INTO staff VALUES (1, NULL)",
        ):
            assert assert_same(plain, sharded, sql).error is None
    return cluster


@pytest.fixture
def both(cluster):
    with cluster.reference() as plain, cluster.connect() as sharded:
        yield plain, sharded


UPSERT = "ON DUPLICATE KEY UPDATE email = VALUES(email)"


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        (f"INSERT INTO users VALUES (1, 'x', 0), (1, 'y', 0), (2, 'x', 0) {UPSERT}", None),
        (
            "INSERT INTO users VALUES (1, 'x', 0), (1, 'y', 1) ON DUPLICATE KEY UPDATE email = IF(VALUES(n), 'z', 'b')",
            1062,
        ),
        (
            "INSERT users SELECT 1, 'x', id FROM users ORDER BY id ON DUPLICATE KEY UPDATE email = ELT(VALUES(n), 'c')",
            1062,
        ),
        ("INSERT IGNORE INTO users VALUES (1, 'x', 0), (7, 'a', 0) ON DUPLICATE KEY UPDATE email = 'b'", None),
        ("INSERT INTO staff VALUES (2, 3), (3, 1)", 1452),
        ("INSERT INTO staff VALUES (2, 1 + 2), (3, 1)", 1452),
        ("INSERT INTO staff VALUES (3, 1), (2, 3), (4, 4)", None),
        ("INSERT IGNORE INTO staff VALUES (2, 3), (3, 1), (5, 2), (4, 3)", None),
        ("INSERT INTO staff VALUES (1, 2), (2, NULL) ON DUPLICATE KEY UPDATE boss = VALUES(boss)", 1452),
        ("INSERT INTO staff VALUES (3, 1), (2, 3), (1, 2) ON DUPLICATE KEY UPDATE boss = VALUES(boss)", None),
        ("REPLACE INTO staff VALUES (2, 9), (2, 1)", 1452),
    ],
)
def test_keys_are_checked_row_by_row(both, sql, error):
    assert assert_same(*both, sql).error == (error and (pymysql.IntegrityError, error))
    for table in ("users", "staff"):
        assert_same(*both, f"SELECT * FROM {table}")


@pytest.mark.parametrize(
    "assignments",
    [
        *(f"email = {value}" for value in ("'A'", "'b'", "NULL", "''", "7", "'x' 'y'", r"'\\{0}'", f"'{'x' * 21}'")),
        *(f"email = 'x', n = {value}" for value in ("-1", "'2'", "2.0", "2.5", "'two'", "0x10", "2147483648")),
        *(f"id = {value}" for value in ("0", "2", "NULL", "8, id = 9")),
    ],
)
@pytest.mark.parametrize("where", ["id = 1", "n = 0 AND id <> 2"])
def test_literals_are_stored_as_a_server_would(both, assignments, where):
    assert_same(*both, f"UPDATE users SET {assignments} WHERE {where}")
    assert_same(*both, "SELECT * FROM users")


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("DELETE FROM staff WHERE id < 4", 1451),
        ("DELETE FROM staff WHERE id < 4 ORDER BY staff.id DESC", None),
        ("DELETE FROM staff WHERE id < 4 ORDER BY id", 1451),
        ("DELETE IGNORE FROM staff ORDER BY id", None),
        ("DELETE FROM staff WHERE id = 4", 1451),
        ("UPDATE staff SET id = id + 10, boss = boss + 10 WHERE id < 4", 1451),
        ("UPDATE staff SET id = id + 10, boss = NULL WHERE id < 4 ORDER BY id DESC", None),
        ("UPDATE staff SET id = id + 10, boss = 16 WHERE id > 4 ORDER BY id", 1452),
        ("UPDATE staff s SET id = id + 10, boss = 16 WHERE id > 4 ORDER BY s.id DESC", None),
        ("UPDATE staff SET id = 14, boss = 14 WHERE id = 4", 1451),
    ],
)
@pytest.mark.usefixtures("_require_innodb_foreign_keys")
def test_rows_that_refer_to_each_other_change_in_order(both, sql, error):
    assert_same(*both, "INSERT INTO staff VALUES (2, 1), (3, 2), (4, 4), (5, NULL), (6, NULL)")
    assert assert_same(*both, sql).error == (error and (pymysql.IntegrityError, error))
    assert_same(*both, "SELECT * FROM staff")


def test_colocated_children_are_deleted_first_if_so_ordered(make_cluster):
    cluster = make_cluster({"r": LAYOUTS["modulo"]}, {"orders": TABLES["orders"]})
    connections = cluster.reference(autocommit=True), cluster.connect(autocommit=True)
    constraints = "UNIQUE (ref, id), FOREIGN KEY (ref, up) REFERENCES orders (ref, id)"
    for sql in (
        f"CREATE TABLE orders (id INT PRIMARY KEY, ref INT, up INT, {constraints})",
        "INSERT INTO orders VALUES (1, 1, NULL), (2, 1, 1), (3, 1, 2)",
        "DELETE FROM orders ORDER BY id DESC",
    ):
        assert assert_same(*connections, sql).error is None


def test_a_short_binary_key_matches_its_padded_row(make_cluster):
    tables = {"orders": TABLES["orders"], "items": {"parent": "orders", "key": "ref"}}
    cluster = make_cluster({"r": LAYOUTS["modulo"]}, tables)
    connections = cluster.reference(autocommit=True), cluster.connect(autocommit=True)
    for sql in (
        "CREATE TABLE orders (id BINARY(3) PRIMARY KEY, ref INT, n INT)",
        "CREATE TABLE items (ref BINARY(3), FOREIGN KEY (ref) REFERENCES orders (id))",
        "INSERT INTO orders VALUES ('a', 1, 0)",
        "INSERT INTO items VALUES ('a')",
        "INSERT INTO orders VALUES ('a', 2, 0) ON DUPLICATE KEY UPDATE n = 1",
        "SELECT * FROM orders o JOIN items i ON i.ref = o.id",
    ):
        assert assert_same(*connections, sql).error is None


def test_a_bisected_upsert_reports_its_first_id(both):
    _, sharded = both
    with sharded.cursor() as cursor:
        rows = "('p', 1), ('p', 2), ('q', 3)"
        cursor.execute(f"INSERT INTO users (email, n) VALUES {rows} ON DUPLICATE KEY UPDATE email = 'r'")
        assert cursor.rowcount == 4
        assert query(sharded, "SELECT id, LAST_INSERT_ID() FROM users WHERE email = 'r'") == [(cursor.lastrowid,) * 2]


def test_an_upsert_that_cannot_be_bisected_is_refused(both):
    selected = "SELECT 1, NULL, 0 FROM users u ON DUPLICATE KEY UPDATE email = CONCAT('x', u.id)"
    with pytest.raises(pymysql.NotSupportedError, match=r"VALUES\(column\)"):
        query(both[1], f"INSERT INTO users {selected}")


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE users SET email = 'a' WHERE id = 1",
        "UPDATE users SET email = IF(id = 1, 'x', LOWER(email))",
        f"INSERT INTO users VALUES (1, 'a', 0), (2, 'x', 0), (9, 'y', 0) {UPSERT}",
    ],
)
def test_found_rows_counts_unchanged_rows(cluster, reference, sql):
    plain = reference.connect(cluster.name, autocommit=False, client_flag=FOUND_ROWS)
    with plain, cluster.connect(client_flag=FOUND_ROWS) as sharded:
        assert assert_same(plain, sharded, sql).error is None


@pytest.mark.parametrize(("table", "key"), [("keyed", "PRIMARY KEY"), ("keyless", "")])
def test_every_type_survives_a_move_and_a_staged_update(both, reference, table, key):
    values = VALUES | (MARIADB_VALUES if reference.kind == "mariadb" else {})
    columns = ", ".join(f"c{index} {declared}" for index, declared in enumerate(values))
    rows = [*zip(*values.values(), strict=True), ["NULL"] * len(values)]
    values_sql = ", ".join(f"({index}, {index}, 0, {', '.join(row)})" for index, row in enumerate(rows))
    copies = ", ".join(f"t.c{index} = s.c{index}" for index in range(len(values)))
    exact = ", ".join(f"c{index} + 0e0" for index, declared in enumerate(values) if declared == "FLOAT")
    for sql in (
        "SET sql_mode = '', time_zone = '+05:30'",
        f"CREATE TABLE {table} (id INT {key}, ref INT, n INT, {columns})",
        f"INSERT INTO {table} VALUES {values_sql}",
        "SET sql_mode = 'STRICT_ALL_TABLES,NO_ZERO_DATE,NO_BACKSLASH_ESCAPES'",
        f"UPDATE {table} SET ref = ref + 1",
        f"UPDATE {table} SET ref = 7 WHERE id = 0",
        f"UPDATE {table} SET n = 1 ORDER BY id LIMIT 2",
        "SET sql_mode = ''",
        f"UPDATE {table} t JOIN (SELECT * FROM {table} ORDER BY id LIMIT 2) s ON t.id = s.id + 1 SET {copies}",
        f"DELETE FROM {table} ORDER BY id LIMIT 2",
    ):
        assert assert_same(*both, sql).error is None
        if not sql.startswith("SET"):
            actual, expected = (query(client, f"SELECT *, {exact} FROM {table} ORDER BY id") for client in both[::-1])
            assert actual == expected, sql


@pytest.mark.parametrize("key", ["id", "ref"])
@pytest.mark.parametrize("ids", GENERATORS)
def test_each_generator_s_ids_are_reported(cluster, reference, ids, key):
    table = f"{ids}_{key}"
    with cluster.connect() as sharded, sharded.cursor() as cursor:
        cursor.execute(f"CREATE TABLE {table} (id BIGINT AUTO_INCREMENT PRIMARY KEY, ref INT, n INT UNIQUE)")
        for n, form in enumerate(
            [
                "INSERT INTO {} (ref, n) VALUES (1, {})",
                "INSERT INTO {} (ref, n) VALUES (3, {}), (2, NULL), (1, NULL)",
                "INSERT INTO {} (ref, n) SELECT id, {} FROM users WHERE id = 2",
                "INSERT IGNORE INTO {} (ref, n) VALUES (1, 0), (2, {})",
                "INSERT INTO {} (ref, n) VALUES (1, {}) ON DUPLICATE KEY UPDATE ref = 5",
            ]
        ):
            cursor.execute(form.format(table, n))
            assert query(sharded, f"SELECT id, LAST_INSERT_ID() FROM {table} WHERE n = {n}") == [
                (cursor.lastrowid,) * 2
            ]
        if reference.kind == "mariadb":
            returned = query(sharded, f"INSERT INTO {table} (ref, n) VALUES (3, 10), (2, 11), (1, 12) RETURNING id, n")
            assert returned == query(sharded, f"SELECT id, n FROM {table} WHERE n >= 10 ORDER BY n")
            assert query(sharded, "SELECT LAST_INSERT_ID()") == [returned[0][:1]]


def test_a_uuid_is_filled_in_and_is_no_insert_id(cluster, reference):
    with cluster.connect() as sharded, sharded.cursor() as cursor:
        cursor.execute("CREATE TABLE uuid_ref (id CHAR(36) PRIMARY KEY, ref INT)")
        cursor.execute("INSERT INTO uuid_ref (ref) VALUES (1), (2)")
        assert cursor.lastrowid == 0
        assert query(sharded, "SELECT COUNT(DISTINCT id), MIN(LENGTH(id)), LAST_INSERT_ID() FROM uuid_ref") == [
            (2, 36, 0)
        ]
        if reference.kind == "mariadb":
            returned = query(sharded, "INSERT INTO uuid_ref (ref) VALUES (3) RETURNING id")
            assert returned == query(sharded, "SELECT id FROM uuid_ref WHERE ref = 3")


@pytest.mark.parametrize("volatile", ["", ", made CHAR(36) DEFAULT (UUID()), drawn DOUBLE DEFAULT (RAND())"])
def test_every_copy_gets_the_same_values(cluster, volatile):
    sharded = cluster.connect(autocommit=True)
    timestamp_columns = "born DATETIME(6) DEFAULT NOW(6), seen DATETIME(6) DEFAULT NOW(6) ON UPDATE NOW(6)"
    query(sharded, "DROP TABLE IF EXISTS copied")
    query(
        sharded,
        f"CREATE TABLE copied (id INT AUTO_INCREMENT PRIMARY KEY, v VARCHAR(40), {timestamp_columns}{volatile})",
    )
    for value in ("'plain'", "NOW(6)", "SYSDATE(6)", "UUID()", "RAND()", "UUID_SHORT()"):
        for sql in (
            f"INSERT INTO copied (v) VALUES ({value}), ({value})",
            f"INSERT INTO copied (v) SELECT {value} FROM users",
            f"UPDATE copied SET v = {value}, born = DEFAULT WHERE id = 2",
            f"INSERT INTO copied (id) VALUES (1) ON DUPLICATE KEY UPDATE v = {value}",
            f"REPLACE INTO copied (id, v) VALUES (3, {value})",
        ):
            query(sharded, sql)
            first, second = (
                server.run(f"SELECT * FROM {cluster.name}.copied ORDER BY id") for server in cluster.servers
            )
            assert first == second != [], sql


def test_a_get_by_id_and_a_login_query_at_most_two_libraries(make_cluster):
    tables = {"users": {"rule": "r", "key": "id"}, "orders": {"rule": "r", "key": "ref"}}
    sharded = make_cluster({"r": LAYOUTS["ring"]}, tables).connect(autocommit=True)
    query(sharded, "CREATE TABLE users (id BIGINT PRIMARY KEY, email VARCHAR(20) UNIQUE)")
    query(sharded, "CREATE TABLE orders (id BIGINT AUTO_INCREMENT PRIMARY KEY, ref BIGINT)")
    for n in range(1, 13):
        query(sharded, "INSERT INTO users VALUES (%s, %s)", [n, f"u{n}@example.com"])
        query(sharded, "INSERT INTO orders VALUES (%s, %s)", [1000 * n if n % 2 else None, n])
    for number, ref in query(sharded, "SELECT id, ref FROM orders") * 2 + [(999_999, None)]:
        for sql, value in ("ref FROM orders WHERE id", number), ("id FROM users WHERE email", f"U{ref}@example.com"):
            assert query(sharded, f"SELECT {sql} = %s", [value]) == ([(ref,)] if ref else [])
            assert 1 <= sharded.session.library_count <= 2


def test_a_hundred_thousand_rows_in_one_insert(cluster):
    with cluster.connect() as sharded, sharded.cursor() as cursor:
        cursor.execute("CREATE TABLE orders (id BIGINT AUTO_INCREMENT PRIMARY KEY, ref INT)")
        assert cursor.execute("INSERT INTO orders (ref) VALUES " + ",".join(map("({})".format, range(10**5)))) == 10**5
        sharded.commit()
        assert query(sharded, "SELECT COUNT(DISTINCT id), SUM(ref) FROM orders") == [(10**5, sum(range(10**5)))]
        assert query(sharded, "SELECT ref FROM orders WHERE id = %s", [cursor.lastrowid]) == [(0,)]
    assert cluster.count_stored_rows("orders") == [50_000, 50_000]


def test_a_staged_write_past_the_gather_limit_is_refused_and_changes_nothing(make_cluster):
    cluster = make_cluster({"r": LAYOUTS["modulo"]}, {"orders": TABLES["orders"]}, gather_limit="1MB")
    sharded = cluster.connect(autocommit=True)
    query(sharded, "CREATE TABLE orders (id INT PRIMARY KEY, ref INT, note TEXT)")
    sharded.cursor().executemany("INSERT INTO orders VALUES (%s, %s, %s)", [(n, n, "x" * 20_000) for n in range(100)])
    for sql in ("UPDATE orders SET ref = ref + 1", "REPLACE INTO orders SELECT id, 0, '' FROM orders"):
        with pytest.raises(pymysql.NotSupportedError, match="gather_limit"):
            query(sharded, sql)
    assert query(sharded, "SELECT COUNT(*) FROM orders WHERE ref = id") == [(100,)]
    assert sharded.cursor().execute("UPDATE orders SET ref = ref + 1 WHERE id < 10") == 10


@pytest.mark.parametrize("table", ["orders", "copied", "single"])
def test_rows_with_no_values_take_their_defaults(make_cluster, table):
    cluster = make_cluster({"r": LAYOUTS["modulo"]}, {name: TABLES[name] for name in ("orders", "copied")})
    connections = cluster.reference(autocommit=True), cluster.connect(autocommit=True)
    assert_same(*connections, f"CREATE TABLE {table} (ref INT DEFAULT 3)")
    for rows in ("()", "(), ()"):
        assert_same(*connections, f"INSERT INTO {table} () VALUES {rows}")
    assert query(connections[1], f"SELECT ref FROM {table}") == [(3,)] * 3
