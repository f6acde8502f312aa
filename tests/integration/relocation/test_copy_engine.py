"""The inputs of RowCopier, and the lock-wait policy of DDL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from shardsql.cluster.cluster import open_cluster
from shardsql.errors import Error, get_error_code
from shardsql.relocation import ddl_runner
from shardsql.relocation.bulk_io import BulkLoader
from shardsql.relocation.column_mapping import ColumnMapping
from shardsql.relocation.connections import AdminConnections
from shardsql.relocation.row_copier import RowCopier
from shardsql.relocation.row_locator import RowLocator
from shardsql.relocation.row_source import RowSource
from tests.support import LAYOUTS, capture_outcome, query, wait_until


@pytest.fixture
def cluster(make_cluster):
    cluster = make_cluster({"r": LAYOUTS["one_each"]}, {"t": {"rule": "r", "key": "id"}})
    connection = cluster.connect(autocommit=True)
    query(connection, "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(20))")
    query(connection, "CREATE TABLE source (number INT PRIMARY KEY, label VARCHAR(20))")
    query(connection, "INSERT INTO source VALUES (1, 'a'), (2, NULL), (3, 'c'), (4, 'd')")
    return cluster


@pytest.fixture
def connections(cluster):
    router = open_cluster(cluster.path)
    router.refresh_placement()
    with closing(AdminConnections(router)) as connections:
        yield connections


def test_rows_are_routed_by_their_mapped_values(cluster, connections):
    placement = connections.cluster.placement
    table = placement.tables["t"]
    shards = placement.get_shards(table)
    mapping = ColumnMapping(table, shards, routes_by_key=True, expressions={"id": "number + 1", "name": "UPPER(label)"})
    copier = RowCopier(RowLocator(connections.cluster, placement), [mapping])
    loaders = {shard: BulkLoader(connections.open_connection(shard.datanode), table.columns) for shard in shards}
    source = RowSource(connections.open_connection(placement.home), ["source"], "number < 4")
    assert sum(copier.copy_rows(source, loaders)) == 3
    for loader in loaders.values():
        loader.flush()
    connection = cluster.connect(autocommit=True)
    rows = [query(connection, "SELECT name FROM t WHERE id = %s", (key,)) for key in (2, 3, 4, 5)]
    assert rows == [[("A",)], [(None,)], [("C",)], []]


def test_blocked_ddl_is_cancelled_by_the_watchdog_and_fails_on_another_kill(connections):
    blocker, connection, monitor = (connections.open_connection(connections.cluster.placement.home) for _ in range(3))
    blocker.execute("BEGIN; SELECT * FROM source")
    sql = "ALTER TABLE source ADD extra INT"
    assert not ddl_runner.try_ddl(connection, sql, 0.01, monitor.execute)
    state_query = f"SELECT 1 FROM information_schema.processlist WHERE id = {connection.id} AND state LIKE 'Waiting%'"
    with ThreadPoolExecutor(1) as threads:
        attempt = threads.submit(ddl_runner.try_ddl, connection, sql, 60, monitor.execute)
        wait_until(lambda: monitor.execute(state_query).rows)
        monitor.execute(f"KILL QUERY {connection.id}")
        with pytest.raises(Error) as raised:
            attempt.result()
    assert get_error_code(raised.value) == 1317


def test_a_blocked_alter_is_retried_until_its_lock_wait_timeout(cluster, connections):
    shard = connections.cluster.placement.get_shards(connections.cluster.placement.tables["t"])[0]
    blocker, connection = connections.open_connection(shard.datanode), cluster.connect(autocommit=True)
    blocker.execute(f"BEGIN; SELECT * FROM {shard.qualified_name}")
    query(connection, "SET lock_wait_timeout = 1")
    assert capture_outcome(connection, "ALTER TABLE t ADD KEY (name)").error[1] == 1205
    query(connection, "SET lock_wait_timeout = 60")

    def get_kill_count():
        return int(blocker.execute("SHOW GLOBAL STATUS LIKE 'Com_kill'").rows[0][1])

    initial_count = get_kill_count()
    with ThreadPoolExecutor(1) as threads:
        alter = threads.submit(query, connection, "ALTER TABLE t ADD KEY (name)")
        wait_until(lambda: get_kill_count() > initial_count + 1)
        blocker.execute("COMMIT")
        alter.result()
    assert [row[2] for row in blocker.execute(f"SHOW INDEX FROM {shard.qualified_name}").rows] == ["PRIMARY", "name"]


def test_ddl_backfills_global_indexes_on_keys_of_any_type(cluster):
    values = {
        "VARCHAR(9) CHARSET latin1": "'é''\\\\'",
        "VARBINARY(9)": "X'00FF27'",
        "TIMESTAMP(3) NULL": "'2020-01-02 03:04:05.678'",
        "DECIMAL(6, 2)": "1.25",
        "FLOAT": "1.2345678",
        "ENUM('2', '1')": "'1'",
        "BIT(9)": "257",
    }
    connection = cluster.connect(autocommit=True)
    query(connection, "SET time_zone = '+05:00'")
    query(connection, "ALTER TABLE t " + ", ".join(f"ADD c{index} {sql}" for index, sql in enumerate(values)))
    query(connection, f"INSERT INTO t VALUES (1, NULL, {', '.join(values.values())})")
    query(connection, "INSERT INTO t (id) VALUES (3), (4)")
    query(connection, "ALTER TABLE t " + ", ".join(f"ADD UNIQUE (c{index})" for index in range(len(values))))
    for index, value in enumerate(values.values()):
        assert capture_outcome(connection, f"INSERT INTO t (id, c{index}) VALUES (2, {value})").error[1] == 1062, value
    assert cluster.cli("verify").returncode == 0
