"""Computes the id from which a table continues after it is adopted, loaded, moved or dumped."""

from collections.abc import Iterable

from shardsql.cluster.ids.registry import IdRegistry
from shardsql.cluster.introspection import read_table_definition
from shardsql.metadata.catalog import Column, Table, quote_ident
from shardsql.transport.connection import ServerConnection


def compute_next_id(
    ids: IdRegistry, table: Table | None, column: Column, shards: Iterable[tuple[ServerConnection, str]]
) -> int:
    """Return a value for `column` above every id in use and, if it is AUTO_INCREMENT, above those of deleted rows.

    `table` is the catalog entry under which the rows were written, or None if another system wrote them.
    `shards` gives a connection and the qualified name for each physical table, and is consumed only if needed.
    """
    if table and table.id_column and table.id_column.auto_increment:
        return ids.get_upper_bound(table)
    next_id = 1
    for connection, qualified_name in shards:
        if table is None or not column.auto_increment:
            max_id = connection.execute(f"SELECT MAX({quote_ident(column.name)}) FROM {qualified_name}").value
            next_id = max(next_id, int(max_id or 0) + 1)
        if table is None or column.auto_increment:
            definition = read_table_definition(connection.execute, qualified_name)
            next_id = max(next_id, definition.next_id or 1)
    return next_id
