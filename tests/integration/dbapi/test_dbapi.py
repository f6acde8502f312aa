"""The driver, side by side with PyMySQL, and the dialect's URL and options."""

import datetime
import os
from decimal import Decimal

import pymysql
import pytest
import sqlalchemy as sa
from pymysql import cursors

import shardsql
from tests.support import LAYOUTS, query

CURSORS = [cursors.Cursor, cursors.SSCursor, cursors.DictCursor, cursors.SSDictCursor]
SELECT_ALL = "SELECT id, name FROM t ORDER BY id"
SETUP = [
    "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(20))",
    "INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, NULL), (4, '100%'), (5, 'e')",
    "CREATE TABLE notes (id INT PRIMARY KEY AUTO_INCREMENT, body TEXT)",
    """CREATE TABLE kinds (id INT PRIMARY KEY, a BIGINT UNSIGNED, b DECIMAL(12, 4), c DOUBLE, d DATE, e DATETIME(6),
    f TIME(6), g BLOB, h TEXT, i JSON, j BIT(9), k YEAR, l ENUM('x', 'y'), m SET('p', 'q'), n BOOL)""",
    "CREATE PROCEDURE twice(n INT, OUT doubled INT) BEGIN SELECT n; SET doubled = 2 * n; SELECT 'a', 'b'; END",
]


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    sharded = {"rule": "r", "key": "id"}
    cluster = make_module_cluster({"r": LAYOUTS["one_each"]}, {"t": sharded, "kinds": sharded})
    for connection in (cluster.reference(autocommit=True), cluster.connect(autocommit=True)):
        for sql in SETUP:
            query(connection, sql)
    return cluster


@pytest.fixture
def same(cluster, reference):
    """Return `same(*calls, **options)`, which asserts that each call on a cursor behaves identically on both
    drivers.
    """

    def capture_result(call, cursor):
        try:
            return repr(call(cursor))
        except (pymysql.Error, LookupError, ValueError) as error:
            return type(error), [argument for argument in error.args if isinstance(argument, int)]

    def compare(*calls, autocommit=False, **options):
        plain = reference.connect(cluster.name, autocommit=autocommit, **options)
        sharded = cluster.connect(autocommit=autocommit, **options)
        try:
            results = [
                [capture_result(call, cursor) for call in calls] for cursor in (plain.cursor(), sharded.cursor())
            ]
        finally:
            for connection in (plain, sharded):
                if connection.open:
                    connection.rollback()
                    connection.close()
        assert results[1] == results[0]
        return results[0]

    return compare


def build_execute_call(sql, arguments=None):
    return lambda cursor: (cursor.execute(sql, arguments), cursor.fetchall())


def get_cursor_state(cursor):
    return cursor.description, cursor.rowcount, cursor.rownumber


def test_module_has_what_pep_249_asks():
    names = """apilevel threadsafety paramstyle Warning Error InterfaceError DatabaseError DataError OperationalError
    IntegrityError InternalError ProgrammingError NotSupportedError Date Time Timestamp DateFromTicks TimeFromTicks
    TimestampFromTicks Binary STRING BINARY NUMBER DATETIME ROWID"""
    for name in names.split():
        assert getattr(shardsql, name) == getattr(shardsql.dbapi, name) == getattr(pymysql, name), name


@pytest.mark.parametrize(
    ("sql", "arguments"),
    [
        ("SELECT name FROM t WHERE id = %s", [2]),
        ("SELECT name FROM t WHERE id = %(id)s OR id = %(id)s + 1 ORDER BY id", {"id": 1, "unused": 2}),
        ("SELECT name FROM t WHERE id IN %s ORDER BY id", [(1, 2, 9)]),
        ("SELECT id FROM t WHERE name = '100%'", None),
        ("SELECT id FROM t WHERE name = '100%%'", ()),
        ("SELECT id FROM t WHERE name = '100%%'", {}),
        ("SELECT '%%'", None),
        ("SELECT %s, %s, %s, %s", ("it's \\ \0 %s {0}", b"\xff'", None, True)),
        ("SELECT %s, %s", [1]),
        ("SELECT %s", [1, 2]),
        ("SELECT %(a)s", {}),
        ("SELECT %s", [float("nan")]),
        ("SELECT %s", [Decimal("Infinity")]),
        (b"SELECT 1", None),
        ("SELECT 1; SELECT 2", None),
        ("", None),
        ("SELECT missing FROM t", None),
        ("SELECT * FROM missing", None),
        ("INSERT INTO t VALUES (1, 'again')", None),
        ("INSERT INTO t VALUES (9, %s)", ["x" * 21]),
    ],
)
def test_placeholders_and_errors(same, sql, arguments):
    same(
        build_execute_call(SELECT_ALL),
        build_execute_call(sql, arguments),
        get_cursor_state,
        lambda cursor: cursor.fetchall(),
    )


def test_values_come_back_with_their_types(same):
    moment = datetime.datetime(2024, 2, 29, 1, 2, 3, 456)
    values = [2**64 - 1, Decimal("-1.50"), 1e-300, moment.date(), moment, -datetime.timedelta(hours=30, microseconds=5)]
    values += [bytes(range(256)), "é\U0001f600'\\", '{"a": [1]}', 257, 2024, "y", "p,q", True]
    insert = f"INSERT INTO kinds VALUES ({', '.join(['%s'] * 15)})"
    results = same(
        lambda cursor: cursor.executemany(insert, [[1, *values], [2, *[None] * 14]]),
        build_execute_call("SELECT * FROM kinds WHERE id = 1"),
        get_cursor_state,
        build_execute_call("SELECT * FROM kinds ORDER BY id"),
        get_cursor_state,
    )
    assert results[0] == "2"


@pytest.mark.parametrize("cursorclass", CURSORS)
@pytest.mark.parametrize(
    "sql", [SELECT_ALL, "SELECT * FROM t WHERE id = 9", "SELECT * FROM t JOIN t u USING (id) ORDER BY id"]
)
def test_fetching(same, cursorclass, sql):
    if "JOIN" in sql and "Dict" in str(cursorclass) and os.environ.get("SHARDSQL_DRIVER") == "mysqlclient":
        pytest.skip("mysqlclient does not say which table a column is from, so this is refused")
    same(
        lambda cursor: cursor.fetchone(),
        get_cursor_state,
        lambda cursor: cursor.execute(sql),
        get_cursor_state,
        lambda cursor: cursor.fetchone(),
        lambda cursor: cursor.fetchmany(),
        lambda cursor: cursor.scroll(1),
        lambda cursor: cursor.scroll(-1),
        lambda cursor: cursor.scroll(1, "sideways"),
        lambda cursor: next(cursor, None),
        lambda cursor: cursor.fetchmany(9),
        lambda cursor: cursor.fetchmany(2),
        lambda cursor: cursor.fetchall(),
        get_cursor_state,
        lambda cursor: cursor.nextset(),
        lambda cursor: (cursor.execute(sql), list(cursor)),
        build_execute_call("DO 1"),
        lambda cursor: (cursor.fetchone(), cursor.fetchmany(), cursor.fetchall()),
        lambda cursor: (cursor.close(), cursor.close(), cursor.connection),
        build_execute_call(sql),
        cursorclass=cursorclass,
    )


def test_executemany(same):
    upsert = "INSERT INTO t VALUES (%(id)s, %(name)s) ON DUPLICATE KEY UPDATE name = CONCAT(VALUES(name), '%%')"
    same(
        lambda cursor: cursor.executemany("INSERT INTO t VALUES (%s, %s)", []),
        lambda cursor: cursor.executemany("INSERT INTO t VALUES (%s, %s)", ((n, f"'{n}") for n in range(10, 15))),
        lambda cursor: cursor.executemany(upsert, [{"id": 1, "name": "x"}, {"id": 20, "name": "y"}]),
        lambda cursor: cursor.executemany("INSERT INTO t VALUES (%s, %s)", [(30, "new"), (2, "taken")]),
        lambda cursor: cursor.executemany("INSERT INTO t VALUES (%s, %s)", [(31,)]),
        lambda cursor: cursor.executemany("UPDATE t SET name = %s WHERE id = %s", [("b", 2), ("z", 3), ("z", 99)]),
        get_cursor_state,
        build_execute_call(SELECT_ALL),
    )


@pytest.mark.parametrize("client_flag", [0, pymysql.constants.CLIENT.FOUND_ROWS])
def test_counts(same, client_flag):
    def get_counts(cursor):
        return cursor.lastrowid, cursor.warning_count, cursor.connection.insert_id(), cursor.connection.affected_rows()

    same(
        build_execute_call("UPDATE t SET name = 'a'"),
        get_counts,
        build_execute_call("INSERT INTO notes (body) VALUES ('x'), ('y')"),
        get_counts,
        build_execute_call("INSERT IGNORE INTO t VALUES (1, 'again')"),
        get_counts,
        lambda cursor: [warning[:2] for warning in cursor.connection.show_warnings()],
        client_flag=client_flag,
    )


@pytest.mark.parametrize("cursorclass", CURSORS)
def test_procedure_with_several_results(same, cursorclass):
    results = same(
        lambda cursor: cursor.callproc("twice", (21, 0)),
        *[lambda cursor: (cursor.fetchall(), cursor.nextset())] * 3,
        build_execute_call("SELECT @_twice_1"),
        cursorclass=cursorclass,
    )
    assert "42" in results[-1]


def test_connection(same, cluster):
    def build_method_call(method, *arguments):
        return lambda cursor: getattr(cursor.connection, method)(*arguments)

    same(
        *map(build_method_call, ["get_autocommit", "ping", "begin", "character_set_name"]),
        build_execute_call("DELETE FROM t"),
        build_method_call("rollback"),
        build_execute_call(SELECT_ALL),
        build_method_call("autocommit", True),
        build_method_call("get_autocommit"),
        build_method_call("select_db", cluster.name),
        build_method_call("select_db", "missing"),
        build_method_call("escape", ["it's", 1.5]),
        lambda cursor: cursor.mogrify("SELECT %s", [datetime.time(1, 2)]),
        *map(build_method_call, ["close", "close", "ping", "commit"]),
        lambda cursor: cursor.connection.open,
        build_execute_call(SELECT_ALL),
    )


def test_connection_options(same):
    options = {"sql_mode": "NO_BACKSLASH_ESCAPES", "init_command": "SET @a = 7", "collation": "utf8mb4_bin"}
    assert same(build_execute_call("SELECT @a, %s, 'a' = 'A'", ["\\'"]), autocommit=None, **options) == [
        repr((1, ((7, "\\'", 0),)))
    ]


def test_leaving_a_with_block_closes_without_committing(cluster):
    with cluster.connect() as connection, connection.cursor() as cursor:
        cursor.execute("DELETE FROM t")
    assert not connection.open
    assert query(cluster.connect(autocommit=True), "SELECT COUNT(*) FROM t") == [(5,)]


def test_rows_of_an_abandoned_stream_are_not_silently_missing(cluster):
    with cluster.connect() as connection:
        cursor = connection.cursor(shardsql.SSCursor)
        cursor.execute(SELECT_ALL)
        assert query(connection, "SELECT 1") == [(1,)]
        with pytest.raises(shardsql.ProgrammingError, match="out of sync"):
            cursor.fetchall()


def test_options_that_belong_in_the_file_say_so(cluster):
    with pytest.raises(TypeError, match=r"no option 'host'.*schema\.yaml"):
        cluster.connect(host="db")
    with pytest.raises(shardsql.SchemaError, match="'ssl_ca' is not one of"):
        sa.create_engine(f"{cluster.engine_url}?ssl_ca=ca.pem")
    with pytest.raises(shardsql.SchemaError, match="names the schema file"):
        sa.create_engine("mysql+shardsql://schema.yaml")


def test_relative_path_is_fixed_when_the_engine_is_made(cluster, monkeypatch):
    monkeypatch.chdir(cluster.path.parent)
    engine = sa.create_engine("mysql+shardsql:///schema.yaml?charset=utf8mb4", connect_args={"client_flag": 0})
    monkeypatch.undo()
    with engine.connect() as connection:
        assert connection.exec_driver_sql("UPDATE t SET name = name").rowcount == 5
    engine.dispose()


@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE", "CONSISTENT SNAPSHOT"])
def test_isolation_level_lasts_one_checkout(cluster, level):
    engine = shardsql.create_engine(cluster.path, pool_size=1, pool_pre_ping=True)
    with engine.connect().execution_options(isolation_level=level) as connection:
        assert connection.scalar(sa.text("SELECT COUNT(*) FROM t")) == 5
        assert connection.get_isolation_level() == level
    with engine.connect() as connection:
        assert connection.get_isolation_level() == "REPEATABLE READ"
    engine.dispose()


def test_lost_connection_is_replaced_after_a_rollback(cluster):
    engine = shardsql.create_engine(cluster.path)
    with engine.connect() as connection:
        connection.exec_driver_sql("DELETE FROM t")
        server_connection = connection.connection.session.transaction.connections["dn2"]
        cluster.servers[1].run(f"KILL {server_connection.id}")
        with pytest.raises(sa.exc.OperationalError) as raised:
            connection.exec_driver_sql("DELETE FROM t")
        assert raised.value.connection_invalidated
        connection.rollback()
        assert connection.scalar(sa.text("SELECT COUNT(*) FROM t")) == 5
    engine.dispose()


def test_key_with_a_sequence_gets_generated_ids(cluster):
    key = sa.Column("id", sa.Integer, sa.Sequence("numbers"), primary_key=True)
    table, engine = (
        sa.Table("numbered", sa.MetaData(), key, sa.Column("n", sa.Integer)),
        sa.create_engine(cluster.engine_url),
    )
    with engine.begin() as connection:
        table.create(connection)
        assert [connection.execute(table.insert().values(n=n)).inserted_primary_key for n in range(2)] == [(1,), (2,)]
    engine.dispose()
