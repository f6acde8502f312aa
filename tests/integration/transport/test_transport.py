"""Server connections behave identically on both drivers, and return the values that PyMySQL would."""

import datetime
import decimal
import importlib.util
import os
import uuid

import pymysql
import pytest

import shardsql
from shardsql.metadata.schema import Address, Timeouts
from shardsql.transport.connection import ServerConnection
from shardsql.transport.values import Escaper
from tests.support import query, wait_until

needs_mysqlclient = pytest.mark.skipif(not importlib.util.find_spec("MySQLdb"), reason="needs the fast extra")

COLUMNS = (
    "a TINYINT, b BIGINT UNSIGNED, c DECIMAL(20,5), d FLOAT, e DOUBLE, f DATE, g DATETIME(6), h TIME(3), i YEAR,"
    " j VARCHAR(9) COLLATE utf8mb4_bin, k VARBINARY(9), l MEDIUMTEXT, m MEDIUMBLOB, n JSON, o BIT(9), p ENUM('x'),"
    " q SET('y','z'), r TIMESTAMP NULL, s POINT"
)
ROWS = (
    "(-1, 18446744073709551615, 1.5, 0.1, 1e-300, '2024-02-29', '2024-02-29 01:02:03.000004', '-30:00:00.5', 2020,"
    " 'é🍎', X'FF00', REPEAT('ü', 70000), REPEAT(X'FE', 300), '{\"a\": 1}', 257, 'x', 'y,z', '2020-01-01',"
    " POINT(1, 2)),"
    "(0, 0, 0, 0, 0, '0000-00-00', '0000-00-00', '00:00', 0, '', '', '', '', 'null', 0, 'x', '', 0, NULL),"
    f"({', '.join(['NULL'] * 19)})"
)


@pytest.fixture(params=["pymysql", pytest.param("mysqlclient", marks=needs_mysqlclient)])
def connect(request, reference):
    connections = []

    def make(server=reference, ssl_mode="preferred", **timeouts):
        address = Address("127.0.0.1", server.port, ssl_mode=ssl_mode)
        connections.append(ServerConnection("dn9", address, Timeouts(**timeouts), driver=request.param))
        return connections[-1]

    yield make
    for connection in connections:
        connection.close()


def test_values_and_description_are_pymysqls(connect, reference):
    with reference.connect() as plain, plain.cursor() as cursor:
        for sql in (
            "SET sql_mode = ''",
            "CREATE DATABASE IF NOT EXISTS wire",
            f"CREATE TABLE IF NOT EXISTS wire.t ({COLUMNS})",
            "TRUNCATE wire.t",
            f"INSERT INTO wire.t VALUES {ROWS}",
            "SELECT * FROM wire.t",
        ):
            cursor.execute(sql)
        result = connect().execute("SELECT * FROM wire.t")
        assert repr(list(result.rows)) == repr(list(cursor.fetchall()))
        assert result.metadata.description == cursor.description


def test_an_error_ends_a_batch_and_leaves_the_connection_usable(connect):
    connection = connect()
    connection.send("SET @a = 1; SELECT * FROM nowhere.t; SET @a = 2")
    connection.receive()
    with pytest.raises((pymysql.ProgrammingError, pymysql.OperationalError), match=r"1146|1049"):
        connection.receive()
    assert connection.execute("SELECT @a").value == 1


def test_a_stream_comes_in_blocks(connect):
    connection = connect()
    digits = "(SELECT 0 n UNION SELECT 1 UNION SELECT 2 UNION SELECT 3 UNION SELECT 4)"
    connection.send(f"DO 1; SELECT a.n FROM {digits} a, {digits} b, {digits} c, {digits} d, {digits} e")
    connection.receive()
    sizes = [len(block) for block in connection.receive(stream=True).iter_blocks()]
    assert (sum(sizes), max(sizes), connection.has_pending_results) == (3125, 1000, False)


@pytest.mark.parametrize("ssl_mode", ["disabled", "preferred"])
def test_a_connection_closes_with_rows_unread(connect, reference, ssl_mode):
    connection = connect(ssl_mode=ssl_mode)
    connection.send("SELECT 1")
    connection.receive(stream=True)
    connection.close()
    wait_until(lambda: not reference.run("SELECT 1 FROM information_schema.processlist WHERE id = %s", [connection.id]))


def test_a_slow_statement_late_in_a_batch_calls_the_wait_callback(connect):
    connection, calls = connect(), []
    connection.on_wait = calls.append
    assert connection.execute("DO 1; SELECT SLEEP(0.7)").value == 0
    assert calls


@pytest.mark.parametrize("ssl_mode", ["disabled", "preferred"])
def test_a_result_that_stalls_midway_calls_the_wait_callback(connect, ssl_mode):
    """The server sends its first 16 KB and then waits for a lock, which only the callback releases."""
    holder, connection = connect(), connect(ssl_mode=ssl_mode)
    holder.execute("DO GET_LOCK('stall', 0)")
    connection.on_wait = lambda _: holder.execute("DO RELEASE_LOCK('stall')")
    rows = " UNION ALL ".join(["SELECT REPEAT('x', 1000), 1"] * 20)
    connection.send(f"DO 1; {rows} UNION ALL SELECT '', GET_LOCK('stall', 3)")
    wait_until(lambda: holder.execute("SELECT 1 FROM information_schema.processlist WHERE state = 'User lock'").rows)
    assert connection.receive_all().rows[-1] == ("", 1)


def test_an_error_has_the_servers_state(connect):
    with pytest.raises(pymysql.OperationalError) as raised:
        connect().execute("SIGNAL SQLSTATE '45001' SET MESSAGE_TEXT = 'é'")
    assert (*raised.value.args, raised.value.sqlstate) == (1644, "é", "45001")


def test_a_hung_server_is_an_error_that_names_the_datanode(connect, make_server):
    server = make_server()
    connection = connect(server, hung=1)
    server.pause()
    try:
        with pytest.raises(pymysql.OperationalError, match=r"2013.*datanode dn9.*no answer"):
            connection.execute("SELECT 1")
    finally:
        server.resume()
    assert connection.closed


def test_a_forked_child_does_not_affect_the_parents_connection(connect):
    connection = connect()
    if (child := os.fork()) == 0:
        os._exit(0 if connection.closed else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert connection.execute("SELECT 7").value == 7


@needs_mysqlclient
@pytest.mark.parametrize("cursorclass", [shardsql.DictCursor, shardsql.SSDictCursor])
def test_mysqlclient_refuses_a_dictionary_with_two_columns_of_one_name(make_cluster, cursorclass):
    """mysqlclient does not report a column's table, and PyMySQL's key for the second column is `b.id`."""
    cursor = make_cluster({}, {}, driver="mysqlclient").connect().cursor(cursorclass)
    tables = "FROM (SELECT 1 AS id) a, (SELECT 2 AS id) b"
    cursor.execute("SELECT 7 AS id")
    with pytest.raises(shardsql.NotSupportedError, match=r"two columns named id.*alias"):
        cursor.execute(f"SELECT * {tables}")
    assert (cursor.description, cursor.fetchone()) == (None, None)
    cursor.execute(f"SELECT a.id, b.id AS other {tables}")
    assert cursor.fetchall() == [{"id": 1, "other": 2}]


@pytest.mark.parametrize("mode", ["", "NO_BACKSLASH_ESCAPES"])
def test_literals_are_pymysqls(reference, mode):
    values = [
        *(None, True, -3, 0.1, decimal.Decimal("1E+3"), "a'\\\0\n\"é", b"\0'", bytearray(b"a"), (1, "x"), [None]),
        *(datetime.date(1, 2, 3), datetime.time(1, 2, 3, 4), datetime.timedelta(-1, 5), uuid.UUID(int=1)),
        *(datetime.datetime(999, 1, 1), datetime.datetime(2020, 1, 1, 0, 0, 0, 5, datetime.UTC)),
    ]
    with reference.connect() as plain:
        query(plain, "SET sql_mode = %s", [mode])
        assert [Escaper(backslashes=not mode).format_literal(value) for value in values] == list(
            map(plain.escape, values)
        )
