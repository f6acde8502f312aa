"""Dumps the logical database as SQL, from one snapshot of the whole cluster."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing

from shardsql.admin.exclusive_access import acquire_cluster_lock
from shardsql.admin.preconditions import check_no_interrupted_move
from shardsql.cluster.cluster import Cluster
from shardsql.cluster.database_definitions import (
    ProgramDefinition,
    build_create_table,
    sort_parents_first,
)
from shardsql.cluster.ids.next_id import compute_next_id
from shardsql.cluster.introspection import read_definitions
from shardsql.metadata.catalog import Table, quote_ident, quote_idents
from shardsql.metadata.placement import Placement
from shardsql.relocation import bulk_io
from shardsql.relocation.connections import AdminConnections
from shardsql.relocation.progress import Progress
from shardsql.transport.connection import ServerConnection

# These match mysqldump's statements, by which `shardsql sql` detects where a dump begins and ends.
_DUMP_HEADER = f"""SET NAMES utf8mb4;
SET @OLD_TIME_ZONE=@@TIME_ZONE, TIME_ZONE={bulk_io.COPY_SETTINGS["time_zone"]};
SET @OLD_SQL_MODE=@@SQL_MODE, SQL_MODE={bulk_io.COPY_SETTINGS["sql_mode"]};
/*!40014 SET @OLD_FOREIGN_KEY_CHECKS=@@FOREIGN_KEY_CHECKS, FOREIGN_KEY_CHECKS=0 */;
"""
_DUMP_FOOTER = """
SET TIME_ZONE=@OLD_TIME_ZONE, SQL_MODE=@OLD_SQL_MODE;
/*!40014 SET FOREIGN_KEY_CHECKS=@OLD_FOREIGN_KEY_CHECKS */;
-- Dump completed
"""


def dump_cluster(cluster: Cluster, write: Callable[[bytes], object], progress: Progress) -> list[str]:
    """Pass the dump's SQL to `write`, and return the names of invalid views, which are omitted.

    DDL and moves are blocked meanwhile; reads and writes are not.
    """
    with acquire_cluster_lock(cluster), closing(AdminConnections(cluster)) as connections:
        placement = cluster.placement
        check_no_interrupted_move(placement)
        with closing(connections.open_connection(placement.home)) as connection:
            connection.execute(f"USE {quote_ident(placement.model_database)}")
            definitions = read_definitions(connection, placement.model_database)
        layouts = {name: table.layout for name, table in placement.tables.items()}
        tables = [placement.tables[name] for name in sort_parents_first(definitions.tables, layouts)]
        with connections.open_snapshot(placement.datanodes) as readers:
            write(f"-- shardsql dump of {placement.name}\n{_DUMP_HEADER}".encode())
            for table in tables:
                write(f"\n{build_create_table(table, _get_next_id(cluster, readers, table))};\n".encode())
            for table in tables:
                progress.start_step(f"Dumping {table.name}")
                for statement in _build_inserts(table, _iter_row_values(placement, readers, table, progress)):
                    write(statement)
        for program in (*definitions.programs, *definitions.triggers):
            write(_build_create_program(program).encode())
        write(_DUMP_FOOTER.encode())
    return definitions.invalid_views


def _get_next_id(cluster: Cluster, readers: Mapping[str, ServerConnection], table: Table) -> int | None:
    """Return the AUTO_INCREMENT value to dump for `table`, so that a restore does not reuse the ids of deleted rows."""
    column = next((column for column in table.columns if column.auto_increment), None)
    if column is None or column.type.kind != "integer":
        return None
    shards = ((readers[shard.datanode], shard.qualified_name) for shard in cluster.placement.get_shards(table))
    next_id = compute_next_id(cluster.ids, table, column, shards)
    if table.id_column:
        return min(next_id, column.type.bounds[1])
    return next_id if next_id > 1 else None


def _iter_row_values(
    placement: Placement, readers: Mapping[str, ServerConnection], table: Table, progress: Progress
) -> Iterator[bytes]:
    select_list = bulk_io.build_values_expression(bulk_io.get_stored_columns(table))
    shards = placement.get_shards(table)
    for shard in shards if table.rule else shards[:1]:
        for block in bulk_io.stream_rows(readers[shard.datanode], f"SELECT {select_list} FROM {shard.qualified_name}"):
            if (None,) in block:
                raise bulk_io.build_uncopyable_error(table.name)
            yield from (values for (values,) in block)
            progress.record_rows(len(block))


def _build_inserts(table: Table, values: Iterator[bytes]) -> Iterator[bytes]:
    columns = quote_idents([column.name for column in bulk_io.get_stored_columns(table)])
    prefix = f"INSERT INTO {quote_ident(table.name)} ({columns}) VALUES ".encode()
    # In latin-1 every byte is a character, and passes unchanged.
    for batch in bulk_io.batch_by_size(f"({row.decode('latin-1')})" for row in values):
        # The mysql client drops a carriage return that precedes a newline, even inside a string.
        yield prefix + ",".join(batch).replace("\r", "\\r").replace("\n", "\\n").encode("latin-1") + b";\n"


def _build_create_program(program: ProgramDefinition) -> str:
    return f"\nSET SQL_MODE='{program.sql_mode}';\nDELIMITER ;;\n{program.sql}\n;;\nDELIMITER ;\n"
