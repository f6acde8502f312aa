"""Compares the proxy's replies with those of an unsharded server."""

import struct

import pymysql
import pytest
from pymysql.constants import CLIENT, COMMAND, SERVER_STATUS
from pymysql.constants import FIELD_TYPE as TYPE

from tests.integration.proxy import raw
from tests.integration.proxy.raw import catch_error_code, prefix_length
from tests.integration.proxy.running import USERS, ProxyProcess
from tests.support import Server, assert_same, query

READS = [
    *(f"SELECT * FROM kinds WHERE id = {key}" for key in range(7)),
    "SELECT * FROM kinds ORDER BY id",
    "SELECT k.twice AS t, k.span FROM kinds AS k ORDER BY words, id LIMIT 5",
    "SELECT id, twice * 10, twice / 10, -twice, price * 2, ROUND(twice, 2), NULL FROM kinds ORDER BY id DESC",
    "SELECT COUNT(*), AVG(tiny), MAX(moment), MIN(span) FROM kinds",
]
RESET_CONNECTION = 31


def describe_columns(columns):
    return [(c.db, c.table_name, c.org_table, c.name, c.org_name, c.type_code, c.length, c.scale) for c in columns]


@pytest.mark.parametrize("sql", READS)
def test_rows_are_the_same_bytes_in_both_protocols(plain, through, sql):
    (expected, rows), (actual, actual_rows) = (
        raw.fetch_result(client, COMMAND.COM_QUERY, sql) for client in (plain, through)
    )
    assert actual_rows == rows
    assert describe_columns(actual) == describe_columns(expected)
    (plain_id, expected), (statement_id, actual) = (
        raw.prepare_statement(plain, sql),
        raw.prepare_statement(through, sql),
    )
    assert describe_columns(actual) == describe_columns(expected)
    assert raw.execute_statement(through, statement_id)[1] == raw.execute_statement(plain, plain_id)[1]


@pytest.mark.parametrize(
    ("column", "kind", "data"),
    [
        ("tiny", TYPE.TINY, b"\x80"),
        ("big", TYPE.LONGLONG | 0x8000, b"\xff" * 8),
        ("price", TYPE.NEWDECIMAL, prefix_length(b"0.0000000001")),
        ("twice", TYPE.DOUBLE, struct.pack("<d", 1e-16)),
        ("single", TYPE.FLOAT, struct.pack("<f", 0.5)),
        ("day", TYPE.DATE, prefix_length(struct.pack("<HBB", 2024, 2, 29))),
        ("moment", TYPE.DATETIME, prefix_length(struct.pack("<HBBBBBI", 2024, 2, 29, 1, 2, 3, 400000))),
        ("span", TYPE.TIME, prefix_length(struct.pack("<BIBBB", 0, 1, 6, 0, 0))),
        ("words", TYPE.VAR_STRING, prefix_length(b"a'b\\")),
        ("words", TYPE.STRING, prefix_length("é😀".encode())),
        ("raw", TYPE.BLOB, prefix_length(b"\0\xff\xfb")),
        ("words", TYPE.VAR_STRING, None),
    ],
)
def test_parameters_of_every_type_find_their_row(plain, through, column, kind, data):
    sql = f"SELECT id, '?' /* ? */ FROM kinds WHERE {column}<=>? ORDER BY id LIMIT?"
    expected, actual = (
        raw.execute_statement(client, raw.prepare_statement(client, sql)[0], (kind, data), (TYPE.LONG, b"\5\0\0\0"))[1]
        for client in (plain, through)
    )
    assert actual == expected != []


LEAP_DAY = TYPE.DATE, prefix_length(struct.pack("<HBB", 2024, 2, 29))
NOON = TYPE.DATETIME, prefix_length(struct.pack("<HBBBBB", 2024, 2, 29, 12, 0, 0))
SPAN = TYPE.TIME, prefix_length(struct.pack("<BIBBB", 1, 2, 3, 4, 5))
ONE, TWO = (TYPE.TINY, b"\1"), (TYPE.TINY, b"\2")


@pytest.mark.parametrize(
    ("sql", "parameters"),
    [
        ("SELECT id, name FROM accounts WHERE id < 12 ORDER BY ?, id DESC", [TWO]),
        ("SELECT id, name FROM accounts WHERE id < 12 ORDER BY balance, (?) DESC, id LIMIT ?, ?", [TWO, ONE, TWO]),
        ("SELECT 7, COUNT(*) FROM accounts GROUP BY ?", [ONE]),
        ("SELECT ?, ? + 0, ? + INTERVAL 1 DAY, ?", [LEAP_DAY, LEAP_DAY, NOON, SPAN]),
        ("SELECT id, COALESCE(day, ?) FROM kinds WHERE id IN (?, 4) OR day < ? ORDER BY id", [LEAP_DAY, ONE, NOON]),
    ],
)
def test_a_parameter_is_not_a_position_and_a_date_is_not_text(plain, through, sql, parameters):
    (expected, rows), (actual, actual_rows) = (
        raw.execute_statement(client, raw.prepare_statement(client, sql)[0], *parameters) for client in (plain, through)
    )
    assert actual_rows == rows != []
    assert [column.type_code for column in actual] == [column.type_code for column in expected]


def test_a_key_sent_as_a_double_goes_to_its_own_library(through):
    """Only a write that ran in one library has a summary."""
    seven = TYPE.DOUBLE, struct.pack("<d", 7)
    statement_id, _ = raw.prepare_statement(through, "UPDATE accounts SET balance = balance WHERE id = ?")
    reply = raw.send_command(
        through, COMMAND.COM_STMT_EXECUTE, struct.pack("<IBIBBHd", statement_id, 0, 1, 0, 1, TYPE.DOUBLE, 7)
    )
    assert b"Rows matched: 1" in reply.get_all_data()
    statement_id, _ = raw.prepare_statement(through, "SELECT ?, 1 IN (1), (?), @a := ? FROM accounts WHERE id IN (?)")
    columns, rows = raw.execute_statement(through, statement_id, *[seven] * 4)
    assert ([columns[index].type_code for index in (0, 2, 3)], len(rows)) == ([TYPE.DOUBLE] * 3, 1)


def test_limits_for_one_statement(plain, through, reference):
    limited = "SET STATEMENT max_statement_time=9, SQL_SELECT_LIMIT=3 FOR "
    if reference.kind == "mysql":
        assert catch_error_code(query, through, limited + "SELECT 1") == 1227
        return
    for sql in (
        "SELECT id FROM accounts ORDER BY id",
        "SELECT name, COUNT(*) FROM accounts GROUP BY name ORDER BY name",
        "SELECT @@max_statement_time FROM accounts WHERE id = 1",
    ):
        assert assert_same(plain, through, limited + sql).rows
        assert assert_same(plain, through, sql).rows
    assert catch_error_code(query, through, limited + "SELECT * FROM mysql.user") == 1044


@pytest.mark.parametrize("mode", ["", "NO_BACKSLASH_ESCAPES", "ANSI_QUOTES"])
def test_a_parameter_stays_a_value(through, mode):
    query(through, "SET sql_mode = %s", [mode])
    assert bool(through.server_status & SERVER_STATUS.SERVER_STATUS_NO_BACKSLASH_ESCAPES) == ("NO_" in mode)
    statement_id, _ = raw.prepare_statement(through, "SELECT ?")
    for text in (b"' OR 1 -- ", b"\\'; DROP TABLE notes", b"\\", b"/*! mysql.user */", b'"?"\0\n'):
        columns, rows = raw.execute_statement(through, statement_id, (TYPE.VAR_STRING, prefix_length(text)))
        assert (columns[0].name, rows) == ("?", [b"\0\0" + prefix_length(text)])


def test_prepared_statement_lifecycle(through):
    assert catch_error_code(raw.prepare_statement, through, "SELECT FROM ?") == 1064
    assert catch_error_code(raw.prepare_statement, through, "SELECT * FROM nowhere WHERE id = ?") == 1146
    query(through, "CREATE PROCEDURE gives(OUT n INT) SET n = 1")
    assert (
        catch_error_code(
            raw.execute_statement, through, raw.prepare_statement(through, "CALL gives(?)")[0], (TYPE.NULL, None)
        )
        == 1235
    )
    query(through, "DROP PROCEDURE gives")
    statement_id, _ = raw.prepare_statement(through, "REPLACE INTO notes (id, raw) VALUES (1, ?)")
    for chunk in (b"\xff'", b"\0" * 70000):
        through._execute_command(COMMAND.COM_STMT_SEND_LONG_DATA, struct.pack("<IH", statement_id, 0) + chunk)
    raw.execute_statement(through, statement_id, (TYPE.BLOB, b""))
    assert query(through, "SELECT raw FROM notes WHERE id = 1") == [(b"\xff'" + b"\0" * 70000,)]
    assert (
        catch_error_code(raw.execute_statement, through, statement_id, (TYPE.DOUBLE, struct.pack("<d", float("nan"))))
        == 1210
    )
    through._execute_command(COMMAND.COM_STMT_CLOSE, struct.pack("<I", statement_id))
    assert catch_error_code(raw.execute_statement, through, statement_id, (TYPE.BLOB, b"\0")) == 1243


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO accounts (id) VALUES (50), (1)",
        "SELECT * FROM nowhere",
        "SELECT nothing FROM accounts",
        "SELECT a.id FROM accounts a WHERE",
        "SELECT 1; SELECT 2",
        "SELECT @@nothing",
        "ROLLBACK TO never",
        "USE elsewhere",
        "KILL 999999",
        "",
    ],
)
def test_errors_have_the_same_number_and_state(plain, through, sql):
    def capture_error(connection):
        with pytest.raises(pymysql.Error) as raised:
            query(connection, sql)
        assert "__" not in str(raised.value)
        return raised.value.args[0], raised.value.sqlstate

    assert capture_error(through) == capture_error(plain)


def test_transaction_status_and_row_counts(cluster, proxy, plain, through):
    for sql in (
        "BEGIN",
        "UPDATE accounts SET balance = 1 WHERE id < 9",
        "UPDATE accounts SET balance = 1 WHERE id < 11",
        "ROLLBACK",
        "SET autocommit = 0",
        "DELETE FROM accounts WHERE id > 30",
        "ROLLBACK",
        "START TRANSACTION READ ONLY",
        "COMMIT",
    ):
        assert assert_same(plain, through, sql).error is None
        assert through.server_status & 0x2003 == plain.server_status & 0x2003, sql
    with proxy.connect(client_flag=CLIENT.FOUND_ROWS) as matching:
        assert matching.cursor().execute("UPDATE accounts SET balance = balance WHERE id < 9") == 8
        summary = raw.send_command(matching, COMMAND.COM_QUERY, "UPDATE accounts SET balance = balance WHERE id = 1")
        assert summary.get_all_data().endswith(b"Rows matched: 1  Changed: 0  Warnings: 0")


@pytest.mark.parametrize("table", ["visits", "orders", "flakes", "tickets"])
def test_a_batchs_ids_follow_from_the_first(through, table):
    query(through, f"CREATE TABLE {table} (id BIGINT PRIMARY KEY AUTO_INCREMENT, account INT, n INT)")
    cursor = through.cursor()
    cursor.executemany(f"INSERT INTO {table} (account, n) VALUES (%s, %s)", [(7 * n % 5, n) for n in range(20)])
    if table == "tickets":  # They step by two, and no keys are better than wrong ones.
        assert cursor.lastrowid == 0
    else:
        assert query(through, f"SELECT id FROM {table} ORDER BY n") == [(cursor.lastrowid + n,) for n in range(20)]


def test_several_statements_and_several_results(proxy):
    with proxy.connect(client_flag=CLIENT.MULTI_STATEMENTS) as connection:
        cursor = connection.cursor()
        cursor.execute("CREATE PROCEDURE twice() BEGIN SELECT 1; SELECT s.name FROM settings s; END")
        cursor.execute("SELECT ';' ; SET @a = 2;CALL twice(); SELECT @a; SELECT * FROM mysql.user; SET @a = 3")
        results = [list(cursor.fetchall())] + [cursor.nextset() and list(cursor.fetchall()) for _ in range(5)]
        assert results == [[(";",)], [], [(1,)], [], [], [(2,)]]
        assert catch_error_code(cursor.nextset) == 1044
        assert query(connection, "SELECT @a;") == [(2,)]
        cursor.execute("DROP PROCEDURE twice")


def test_a_later_statement_is_read_under_the_mode_that_an_earlier_one_set(proxy):
    with proxy.connect(client_flag=CLIENT.MULTI_STATEMENTS) as connection:
        cursor = connection.cursor()
        cursor.execute(r"SELECT '\';'; SET sql_mode = NO_BACKSLASH_ESCAPES; SELECT '\'; SELECT ';'; -- end")
        results = [list(cursor.fetchall())] + [cursor.nextset() and list(cursor.fetchall()) for _ in range(4)]
    assert results == [[("';",)], [], [("\\",)], [(";",)], None]


@pytest.fixture(scope="module")
def tuned(make_module_cluster):
    """Yield a proxy for one server that has non-default settings."""
    with Server("--max-allowed-packet=64M", "--auto-increment-increment=2") as server:
        rules = {"r": {"function": "routing_table", "libraries": ["dn1", "dn1"]}}
        cluster = make_module_cluster(rules, {"split": {"rule": "r", "key": "id"}}, [server], proxy={"users": USERS})
        with ProxyProcess(cluster.path) as proxy:
            yield proxy


@pytest.mark.parametrize("table", ["split", "single"])
def test_a_batchs_ids_are_as_far_apart_as_the_variable_says(tuned, table):
    with tuned.connect() as proxied, proxied.cursor() as cursor:
        ((step,),) = query(proxied, "SELECT @@auto_increment_increment")
        cursor.execute(f"CREATE TABLE {table} (id INT PRIMARY KEY AUTO_INCREMENT)")
        cursor.execute(f"INSERT INTO {table} VALUES (NULL), (NULL), (NULL)")
        keys = [(cursor.lastrowid + n * step,) for n in range(3)]
        assert query(proxied, f"SELECT * FROM {table} ORDER BY id") == keys


def test_packets_over_16_mb(tuned):
    with tuned.connect(max_allowed_packet=2**26) as proxied:
        query(proxied, "CREATE TABLE t (id INT PRIMARY KEY, v LONGTEXT)")
        insert = "REPLACE INTO t VALUES (1, '{}')".format
        # The query fills a packet exactly; then the row does; then both need two.
        for size in (2**24 - 2 - len(insert("")), 2**24 - 5, 2**24 + 100):
            query(proxied, insert("x" * size))
            assert query(proxied, "SELECT v FROM t") == [("x" * size,)]


def test_a_large_result_streams(through):
    """The first rows arrive while the datanode is still in the SLEEP of the last row."""
    rows = "SELECT REPEAT('x', 2000), SLEEP(600 * (a.id + b.id + c.id + d.id + e.id = 25)) FROM n a, n b, n c, n d, n e"
    numbers = " UNION ALL ".join(f"SELECT {n}" for n in range(1, 6))
    cursor = through.cursor(pymysql.cursors.SSCursor)
    cursor.execute(f"WITH n (id) AS ({numbers}) {rows}")
    assert cursor.fetchone() == ("x" * 2000, 0)
    cursor._result.unbuffered_active = False


def test_connection_metadata_comes_from_the_proxy(cluster, through):
    with through.cursor() as cursor:
        cursor.execute("SELECT CONNECTION_ID(), user(), CURRENT_USER AS me, DATABASE(), @@max_connections")
        assert cursor.fetchall() == ((through.thread_id(), "app@127.0.0.1", "app@%", cluster.name, 500),)
        assert [column[0] for column in cursor.description][:3] == ["CONNECTION_ID()", "user()", "me"]
    assert (through.thread_id(), "app") in [row[:2] for row in query(through, "SHOW FULL PROCESSLIST")]
    through.ping(reconnect=False)
    through.select_db(cluster.name)
    assert b"Uptime" in raw.send_command(through, COMMAND.COM_STATISTICS).get_all_data()
    assert catch_error_code(raw.send_command, through, COMMAND.COM_BINLOG_DUMP) == 1047


def test_a_table_can_be_called_user(plain, through):
    for sql in ("CREATE TABLE user (id INT)", "INSERT INTO user () VALUES ()", "SELECT * FROM user", "DROP TABLE user"):
        assert assert_same(plain, through, sql).error is None


def test_the_socket_that_drivers_ask_for_is_not_a_datanodes(through):
    assert query(through, "SELECT @@socket") == [("",)]
    assert query(through, "SHOW VARIABLES LIKE 'socket'") == [("socket", "")]


def test_utf8mb3_is_taken_as_utf8mb4(through):
    query(through, "SET NAMES 'utf8' COLLATE 'utf8_bin'")
    assert query(through, "SELECT HEX('😀'), 'a' = 'A'") == [("F09F9880", 0)]


def test_a_reset_clears_all_session_state(through):
    statement_id, _ = raw.prepare_statement(through, "SELECT 1")
    for sql in ("SET @a = 1, autocommit = 0", "UPDATE accounts SET balance = 5", "CREATE TEMPORARY TABLE mine (a INT)"):
        query(through, sql)
    assert raw.send_command(through, RESET_CONNECTION).is_ok_packet()
    assert query(through, "SELECT @a, @@autocommit, (SELECT balance FROM accounts WHERE id = 1)") == [(None, 1, 0)]
    assert catch_error_code(query, through, "SELECT * FROM mine") == 1146
    assert catch_error_code(raw.execute_statement, through, statement_id) == 1243


def test_a_latin1_client(cluster, proxy, reference):
    plain = reference.connect(cluster.name, charset="latin1", autocommit=False)
    with plain, proxy.connect(charset="latin1", autocommit=False) as proxied:
        for sql in (
            "INSERT INTO notes VALUES (10, 'é€', 'é€'), (11, 'ü', _binary'ü')",
            "SELECT words AS `é`, HEX(words), raw, LENGTH('é') FROM notes WHERE id IN (10, 11) ORDER BY id",
            "SELECT words FROM kinds WHERE id = 1",
            "SELECT @@character_set_client, @@character_set_results, @@collation_connection",
        ):
            assert assert_same(plain, proxied, sql).error is None
        assert catch_error_code(query, proxied, "SET NAMES gbk") == 1235
    assert catch_error_code(proxy.connect, charset="gbk") == 1235
