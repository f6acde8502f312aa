"""Assertions on the contents of libraries, made directly on the servers."""

from shardsql.cluster.cluster import open_cluster
from tests.support.server import query


def assert_libraries_consistent(cluster):
    """Assert that no DDL is unfinished, no object is left over, and every table has its model's columns and keys."""
    placement = open_cluster(cluster.path).refresh_placement()
    assert placement.alteration is None
    definitions = {}
    for number, server in enumerate(cluster.servers, start=1):
        assert f"{cluster.name}__trial" not in cluster.databases(server)
        with server.connect() as connection:
            for database in set(cluster.databases(server)) - {f"{cluster.name}__meta"}:
                for name, _ in query(connection, f"SHOW FULL TABLES FROM `{database}` WHERE Table_type <> 'VIEW'"):
                    definitions[name, f"dn{number}", database] = _read_columns_and_keys(connection, database, name)
    models = {
        name: definitions.pop((name, node, db))
        for name, node, db in list(definitions)
        if db == placement.model_database
    }
    assert set(models) == {name for name, table in placement.tables.items() if not table.owner}
    tables = placement.tables.values()
    assert set(definitions) == {
        (table.name, *library) for table in tables for library in placement.get_libraries(table)
    }
    for (name, *location), definition in definitions.items():
        assert definition == models.setdefault(name, definition), location
    for table in tables:
        for index in table.indexes:
            not_null = " AND ".join(f"`{column}` IS NOT NULL" for column in index.columns)
            with cluster.connect() as connection:
                [(row_count,)] = query(connection, f"SELECT COUNT(*) FROM `{table.name}` WHERE {not_null}")
            assert sum(cluster.count_stored_rows(index.table)) == row_count, index


def _read_columns_and_keys(connection, database, name):
    quoted = name.replace("`", "``")
    lines = query(connection, f"SHOW CREATE TABLE `{database}`.`{quoted}`")[0][1].splitlines()[1:-1]
    lines = [line.strip(" ,") for line in lines if " FOREIGN KEY " not in line]
    return [line for line in lines if line.startswith("`")], sorted(line for line in lines if not line.startswith("`"))
