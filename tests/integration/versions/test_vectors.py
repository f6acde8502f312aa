"""VECTOR values are preserved by every operation that copies them between servers."""

import struct

import pymysql
import pytest

from shardsql.transport.values import VECTOR_TYPE_CODE
from tests.integration.admin.migration.conftest import RULES, assert_success, invoke_cli
from tests.integration.admin.migration.test_dumps import restore_unsharded
from tests.integration.proxy import raw
from tests.integration.proxy.running import USERS, ProxyProcess
from tests.integration.versions.conftest import BY_ID, assert_all_same
from tests.support import capture_outcome, query
from tests.support.resharding import assert_no_leftovers, run_apply

TABLES = dict.fromkeys(("items", "keyless", "copies"), BY_ID) | {"shared": "broadcast"}
CREATE_ITEMS = "CREATE TABLE items (id INT PRIMARY KEY, n INT, small VECTOR(3) NOT NULL, large VECTOR(1536))"
SELECT_ITEMS = "SELECT id, n, HEX(small), HEX(large) FROM items ORDER BY id"


def pack_vector(*elements):
    return struct.pack(f"<{len(elements)}f", *elements)


def build_row(row_id):
    """Return a row whose `small` has bytes that SQL strings must escape, and bytes that are invalid UTF-8."""
    small = b"'\\\0\x3f\r\n\xff\x3e" + pack_vector(row_id / 7)
    return (
        row_id,
        row_id % 2,
        small,
        pack_vector(*(row_id + index / 3 for index in range(1536))) if row_id % 4 else None,
    )


def insert_rows(connection, row_ids):
    with connection.cursor() as cursor:
        cursor.executemany("INSERT INTO items VALUES (%s, %s, %s, %s)", list(map(build_row, row_ids)))


def read_items(database):
    with database.connect() as connection:
        return query(connection, SELECT_ITEMS)


@pytest.fixture(autouse=True)
def _require_vectors(source):
    with source.connect() as connection:
        if capture_outcome(connection, CREATE_ITEMS).error:
            pytest.skip("VECTOR needs MySQL 9.0 or MariaDB 11.7")
        insert_rows(connection, range(6))


@pytest.fixture
def cluster(make_cluster):
    cluster = make_cluster(RULES, TABLES, proxy={"users": USERS})
    connection = cluster.connect(autocommit=True)
    query(connection, CREATE_ITEMS)
    insert_rows(connection, range(6))
    return cluster


@pytest.fixture
def connections(source, cluster):
    with source.connect() as connection:
        yield connection, cluster.connect(autocommit=True)


def test_gathers_preserve_vectors(connections, reference):
    parse, show = (
        ("VEC_FromText", "VEC_ToText") if reference.kind == "mariadb" else ("STRING_TO_VECTOR", "VECTOR_TO_STRING")
    )
    computed = f"SELECT DISTINCT id, {parse}(CONCAT('[', id, ',0.1]')) v, COALESCE(large, small) w FROM items"
    assert_all_same(
        connections,
        f"SELECT id, {show}(small), HEX(large), ROW_NUMBER() OVER (ORDER BY id) FROM items",
        "SELECT a.id, HEX(a.small), HEX(b.large) FROM items a JOIN items b ON b.id = a.id + 1",
        "SELECT HEX(small), COUNT(*) FROM items GROUP BY small",
        "SELECT id FROM items ORDER BY small LIMIT 1, 3",
        "SELECT HEX(small) FROM (SELECT small FROM items WHERE id < 3 UNION SELECT small FROM items WHERE id > 1) u",
        f"SELECT id, {show}(v), HEX(w), ROW_NUMBER() OVER (ORDER BY id) FROM ({computed}) d",
        "SET @v = (SELECT small FROM items ORDER BY id DESC LIMIT 1)",
        "SELECT id, HEX(@v) FROM items",
    )


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id, n, small, large FROM items WHERE id = 1",
        "SELECT id, n, small, large FROM items ORDER BY id",
        "SELECT id, n, small, large FROM items ORDER BY ROW_NUMBER() OVER (ORDER BY id)",
    ],
    ids=["route", "scatter", "combine"],
)
def test_the_driver_returns_vectors_as_bytes(cluster, sql):
    expected = [build_row(1)] if "WHERE" in sql else list(map(build_row, range(6)))
    assert query(cluster.connect(), sql) == expected


def test_staged_writes_preserve_vectors(connections):
    assert_all_same(
        connections,
        "UPDATE items SET id = id + 10 WHERE id < 2",
        "INSERT INTO items SELECT id + 100, n, small, large FROM items",
        "UPDATE items a JOIN items b ON b.id = a.id + 1 SET a.large = b.large WHERE a.id IN (2, 4)",
        "INSERT INTO items SELECT 3, n, small, large FROM items s WHERE id = 5"
        " ON DUPLICATE KEY UPDATE id = 31, small = VALUES(small)",
        "REPLACE INTO items SELECT 4, n, small, large FROM items WHERE id = 11",
        SELECT_ITEMS,
        "CREATE TABLE keyless (id INT, v VECTOR(3))",
        "INSERT INTO keyless SELECT n, small FROM items",
        "UPDATE keyless SET id = id + 1",
        "SELECT id, HEX(v) FROM keyless",
        "CREATE TABLE copies AS SELECT id + 1 AS id, small, large FROM items",
        "SELECT id, HEX(small), HEX(large) FROM copies",
        "CREATE TABLE shared (id INT PRIMARY KEY, v VECTOR(1536))",
        "INSERT INTO shared SELECT id, large FROM items",
        "SELECT id, HEX(v) FROM items JOIN shared USING (id)",
    )


def test_the_implicit_default_of_an_added_vector_is_never_changed(connections, cluster, reference):
    """It is all zeros on MariaDB. On MySQL it is empty, which no INSERT accepts, so copying it fails with 6136."""
    assert_all_same(connections, "ALTER TABLE items ADD added VECTOR(2) NOT NULL")
    update = "UPDATE items SET id = id + 10"
    cluster.schema["rules"]["main"]["libraries"] = ["dn2", "dn1"]
    if reference.kind == "mariadb":
        assert_all_same(connections, update)
        run_apply(cluster)
    else:
        assert capture_outcome(connections[1], update).error[1] == 6136
        with pytest.raises(pymysql.Error, match="cannot be converted to 'vector'"):
            run_apply(cluster)
    assert_all_same(connections, "SELECT id, HEX(added) FROM items")


@pytest.mark.parametrize("libraries", [["dn2", "dn1", "dn2"], ["dn2", "dn1"]], ids=["remapped", "rebuilt"])
def test_a_move_preserves_copied_and_replayed_vectors(connections, cluster, libraries):
    row_ids = iter(range(10, 100))

    def write_rows(step):
        if step in ("copying", "comparing checksums", "fencing"):
            new_ids = [next(row_ids), next(row_ids)]
            for connection in connections:
                insert_rows(connection, new_ids)
                query(connection, "UPDATE items SET small = %s WHERE id = 1", [pack_vector(*new_ids, 0.1)])

    cluster.schema["rules"]["main"]["libraries"] = libraries
    run_apply(cluster, write_rows)
    assert next(row_ids) > 10
    assert_all_same(connections, SELECT_ITEMS)
    assert_no_leftovers(cluster)


def test_verify_finds_a_broadcast_copy_with_a_different_vector(cluster):
    connection = cluster.connect(autocommit=True)
    query(connection, "CREATE TABLE shared (id INT PRIMARY KEY, v VECTOR(3))")
    query(connection, "INSERT INTO shared VALUES (1, %s)", [pack_vector(1, 2, 3)])
    assert_success(invoke_cli(cluster, "verify"))
    cluster.servers[1].run(f"UPDATE {cluster.name}.shared SET v = %s", [pack_vector(1, 2, 3.0000002)])
    assert invoke_cli(cluster, "verify").exit_code == 1


def test_load_and_dump_preserve_vectors(source, make_cluster):
    expected, loaded, restored = read_items(source), make_cluster(RULES, TABLES), make_cluster(RULES, TABLES)
    assert_success(invoke_cli(loaded, "load", "--from", source.url))
    assert read_items(loaded) == expected
    dump = invoke_cli(loaded, "dump").stdout_bytes
    assert_success(invoke_cli(restored, "sql", stdin=dump))
    assert read_items(restored) == expected
    source.run("DROP TABLE items")
    restore_unsharded(source, dump)
    assert read_items(source) == expected


def test_the_proxy_carries_vectors_in_both_protocols(source, cluster):
    statements = (
        "SELECT small, large FROM items ORDER BY id",
        "SELECT small FROM items ORDER BY RANK() OVER (ORDER BY id)",
    )
    parameter_type = VECTOR_TYPE_CODE if source.server.kind == "mysql" else pymysql.FIELD_TYPE.BLOB
    results = []
    with ProxyProcess(cluster.path) as proxy, proxy.connect() as proxied, source.connect() as direct:
        for connection in (direct, proxied):
            statement_id = raw.prepare_statement(connection, "UPDATE items SET small = ? WHERE id = 1")[0]
            raw.execute_statement(
                connection, statement_id, (parameter_type, raw.prefix_length(pack_vector(-1, 0.1, 3)))
            )
            text = [
                raw.fetch_result(connection, pymysql.constants.COMMAND.COM_QUERY, sql.encode()) for sql in statements
            ]
            binary = [
                raw.execute_statement(connection, raw.prepare_statement(connection, sql)[0]) for sql in statements
            ]
            results.append([rows for _, rows in text + binary])
    assert results[1] == results[0]
    assert pack_vector(-1, 0.1, 3) in results[1][0][1]


@pytest.mark.parametrize(
    "add_index", ["ALTER TABLE items ADD VECTOR INDEX (small) M=8", "CREATE VECTOR INDEX small ON items (small)"]
)
def test_a_table_with_a_vector_index_can_be_written_searched_and_moved(connections, cluster, reference, add_index):
    if reference.kind != "mariadb":
        pytest.skip("only MariaDB has vector indexes")
    target = f"X'{build_row(4)[2].hex()}'"
    nearest = f"SELECT id FROM items ORDER BY VEC_DISTANCE_EUCLIDEAN(small, {target}) LIMIT 1"
    for connection in connections:
        query(connection, add_index)
    assert_all_same(
        connections,
        "SHOW CREATE TABLE items",
        nearest,
        nearest.replace("_EUCLIDEAN", ""),
        "UPDATE items SET id = id + 30 WHERE id = 4",
        nearest,
    )
    # MariaDB cannot prepare an XA branch that changed a vector index, so no datanode may commit.
    assert "mhnsw" in capture_outcome(connections[1], "UPDATE items SET id = id + 10").message
    cluster.schema["rules"]["main"]["libraries"] = ["dn2", "dn1"]
    run_apply(cluster)
    assert_all_same(connections, nearest, SELECT_ITEMS, "SHOW CREATE TABLE items")
    assert_no_leftovers(cluster)
