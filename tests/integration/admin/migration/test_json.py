"""MySQL's JSON keeps the SQL type of each scalar, which its text does not show."""

import pytest

from tests.integration.admin.migration.conftest import RULES, assert_success, invoke_cli
from tests.integration.admin.migration.test_dumps import restore_unsharded
from tests.support import assert_same, query
from tests.support.resharding import run_apply

COLUMNS = {
    "TIMESTAMP(3)": "'2024-10-27 01:30:00.123'",
    "TINYBLOB": "''",
    "BLOB": "REPEAT(X'00275CFF', 400)",
    "MEDIUMBLOB": "X'FF'",
    "LONGBLOB": "X'FF'",
    "VARBINARY(9)": "X'FF00'",
    "BINARY(3)": "X'FF27'",
    "BIT(9)": "5",
    "BIT(64)": "0xFFFFFFFFFFFFFFFF",
    "INT UNSIGNED": "5",
    "BIGINT": "5000000000",
    "DECIMAL(30,20)": "1.1",
    "DECIMAL(8,1)": "-1.5",
    "DECIMAL(40,0)": "7",
    "DECIMAL(65,30)": "9" * 35 + "." + "9" * 30,
    "DATE": "'2024-02-29'",
    "DATETIME": "'2024-02-29 12:00:00'",
    "TIME(2)": "'-00:00:01.5'",
    "TIME": "'838:00:00'",
    "DOUBLE": "0.1",
    "VARCHAR(30)": "'base64:type15:YQ=='",
}
LAYOUTS = {"documents": {"rule": "main", "key": "id"}}
SPECIAL_KEY = r"""'a"\\ ''é?*/'"""
DEEP_PATH = f"""CONCAT('$.', JSON_QUOTE({SPECIAL_KEY}), '[1].""')"""
STORED_TYPES_SQL = f"""SELECT id, SHA2(v, 256), SHA2(names, 256), JSON_TYPE(names), JSON_TYPE(JSON_EXTRACT(v, '$.top')),
    JSON_TYPE(JSON_EXTRACT(v, {DEEP_PATH})), IF(JSON_TYPE(names) = 'TIME', CAST(names AS TIME), NULL) FROM documents"""


@pytest.fixture
def documents(source):
    if source.server.kind == "mariadb":
        pytest.skip("its JSON is text")
    source.run("CREATE TABLE documents (id INT PRIMARY KEY, v JSON, names JSON)")
    for number, (column, value) in enumerate(COLUMNS.items()):
        document = f"JSON_OBJECT('top', c, {SPECIAL_KEY}, JSON_ARRAY(NULL, JSON_OBJECT('', c)))"
        source.run(
            f"CREATE TEMPORARY TABLE t (c {column})",
            f"INSERT INTO t VALUES ({value})",
            f"INSERT INTO documents SELECT {number}, {document}, JSON_EXTRACT(JSON_ARRAY(c), '$[0]') FROM t",
        )
    source.run("INSERT INTO documents VALUES (-1, NULL, 'null')")


def read_stored_types(database):
    with database.connect() as connection:
        return sorted(query(connection, STORED_TYPES_SQL))


@pytest.mark.usefixtures("documents")
@pytest.mark.parametrize(
    "settings", ["sql_mode = DEFAULT", "sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES', time_zone = '+02:00'"]
)
def test_types_survive_gathers_and_staged_writes(source, make_cluster, settings):
    cluster = make_cluster(RULES, LAYOUTS | {"keyless": {"rule": "main", "key": "k"}})
    assert_success(invoke_cli(cluster, "load", "--from", source.url))
    connections = source.connect(), cluster.connect(autocommit=True)
    for sql in (
        f"SET {settings}",
        "SELECT id, v, names ->> '$', JSON_TYPE(names), ROW_NUMBER() OVER (ORDER BY id) FROM documents",
        "SELECT JSON_ARRAYAGG(p) FROM (SELECT JSON_OBJECT('p', id * 1.10) p FROM documents ORDER BY id LIMIT 2, 1) t",
        "SELECT a.id, b.v FROM documents a JOIN documents b ON b.id = a.id + 1 WHERE a.id < 3",
        "SELECT v, COUNT(*), MAX(names) FROM documents WHERE id IN (11, 12, 15) GROUP BY v",
        "UPDATE documents SET id = id + 101",
        "UPDATE documents SET id = 7, v = JSON_SET(v, '$.new', 12345678901234567890.10) WHERE id = 105",
        "CREATE TABLE keyless (k INT, v JSON)",
        "INSERT INTO keyless SELECT id + 1, JSON_ARRAY(id / 8, names) FROM documents",
        "UPDATE keyless SET k = k + 1",
        "SELECT k, v, JSON_TYPE(v -> '$[1]') FROM keyless",
    ):
        assert assert_same(*connections, sql).error is None
    assert read_stored_types(cluster) == read_stored_types(source)


@pytest.mark.usefixtures("documents")
def test_types_survive_a_load_a_move_and_a_dump(source, make_cluster):
    expected, cluster = read_stored_types(source), make_cluster(RULES, LAYOUTS)
    assert_success(invoke_cli(cluster, "load", "--from", source.url))
    assert read_stored_types(cluster) == expected
    cluster.schema["rules"]["main"]["libraries"] = ["dn2", "dn1", "dn2"]
    run_apply(cluster)
    assert read_stored_types(cluster) == expected
    dumped, other = assert_success(invoke_cli(cluster, "dump")), make_cluster(RULES, LAYOUTS)
    source.run("DROP TABLE documents")
    restore_unsharded(source, dumped.encode())
    assert read_stored_types(source) == expected
    assert_success(invoke_cli(other, "sql", stdin=dumped))
    assert read_stored_types(other) == expected
