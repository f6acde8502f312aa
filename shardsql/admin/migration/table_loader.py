"""Loads one table, and its global indexes, from an unsharded source.

The source resolves each row's `parent:` chain with joins in its snapshot, so tables can be loaded in any order.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any
from zlib import crc32

from shardsql.metadata.catalog import Column, Table, quote_ident
from shardsql.metadata.placement import Placement, Shard
from shardsql.relocation import bulk_io
from shardsql.relocation.bulk_io import BulkLoader, Checksum
from shardsql.relocation.column_mapping import ColumnMapping, TypedExpression
from shardsql.relocation.connections import AdminConnections
from shardsql.relocation.copy_tasks import get_deferrable_indexes
from shardsql.relocation.row_copier import RowCopier
from shardsql.relocation.row_locator import RowLocator
from shardsql.relocation.row_source import RowSource
from shardsql.transport.connection import ServerConnection

CHECKPOINT_BYTES = 2**24
"""The bytes written between checkpoints, in one transaction on each connection."""
_SEND_THRESHOLD_BYTES = 2**19
"""The bytes buffered per datanode before sending. It is small, so that the servers write while the source is read."""
_WORKERS_PER_DATANODE = 3
_MIN_ROWS_TO_DEFER_INDEXES = 5000


class TableLoader:
    """Copies one table from the source into its shards and global indexes, and verifies the copy."""

    def __init__(self, connections: AdminConnections, table: Table) -> None:
        self._connections, self._table = connections, table
        self._placement = placement = connections.cluster.placement
        self._all_tables = [table, *(placement.tables[index.table] for index in table.indexes)]
        self._shards = {member.name: placement.get_shards(member) for member in self._all_tables}
        self._datanode_count = len({shard.datanode for shard in self._shards[table.name]})
        joins, shard_key = _build_shard_key_joins(placement, table)
        # With no index to choose, rows come in the primary key's order, which is the quickest to insert.
        self._source_table = f"{quote_ident(table.name)} USE INDEX () {joins}"
        mappings = [
            ColumnMapping(
                member,
                self._shards[member.name],
                routes_by_key=member.rule is not None,
                builds_index=member is not table,
                shard_key=shard_key,
            )
            for member in self._all_tables
        ]
        self._copier = RowCopier(RowLocator(connections.cluster, placement), mappings)
        self._expected_checksums: dict[Shard, Checksum] = {}

    def truncate_tables(self) -> None:
        self._map_shards(
            self._all_tables, lambda connection, _, shard: connection.execute(f"TRUNCATE {shard.qualified_name}")
        )

    def drop_deferrable_indexes(self, expected_row_count: float) -> None:
        """Drop the deferrable indexes if the table is large.

        A server builds an index much faster in bulk than row by row.
        """
        if expected_row_count / len(self._shards[self._table.name]) >= _MIN_ROWS_TO_DEFER_INDEXES:
            self._alter_indexes(lambda name, _, present: f"DROP KEY {quote_ident(name)}" if present else "")

    def add_deferrable_indexes(self) -> None:
        self._alter_indexes(lambda _, text, present: "" if present else f"ADD {text}")

    def _alter_indexes(self, build_clause: Callable[[str, str, bool], str]) -> None:
        def alter_shard(connection: ServerConnection, _: Table, shard: Shard) -> None:
            present = {row[2] for row in connection.execute(f"SHOW INDEX FROM {shard.qualified_name}").rows}
            if clauses := list(
                filter(None, (build_clause(name, text, name in present) for name, text in keys.items()))
            ):
                connection.execute(f"ALTER TABLE {shard.qualified_name} {', '.join(clauses)}")

        if keys := get_deferrable_indexes(self._placement, self._table):
            self._map_shards([self._table], alter_shard)

    def copy_rows(
        self,
        source: ServerConnection,
        skip_count: int,
        on_copied: Callable[[int], None],
        checkpoint: Callable[[int], None],
    ) -> int:
        """Copy the table from `source` and return its row count.

        The first `skip_count` rows are assumed to be stored already, which `find_mismatched_shards` verifies.
        `checkpoint` is called periodically with the number of committed rows.
        """
        self._expected_checksums = {shard: Checksum() for shards in self._shards.values() for shard in shards}
        count = unsent_bytes = uncommitted_bytes = 0
        with ExitStack() as stack:
            # Rows beyond the last checkpoint may already be stored too.
            loaders = self._open_loaders(stack, "INSERT IGNORE" if skip_count else "INSERT")
            distinct = list(dict.fromkeys(loaders.values()))
            _send_buffered(distinct, "BEGIN")
            for block_row_count, groups in self._copier.read_blocks(RowSource(source, [self._source_table])):
                count += block_row_count
                for shard, group in groups.items():
                    previous = self._expected_checksums[shard]
                    self._expected_checksums[shard] = Checksum(
                        previous.row_count + len(group), previous.crc + sum(map(crc32, group))
                    )
                    if count > skip_count:
                        loaders[shard].add_rows(shard.qualified_name, group)
                        unsent_bytes += sum(map(len, group))
                if uncommitted_bytes + unsent_bytes >= CHECKPOINT_BYTES:
                    _commit_loaders(distinct, "COMMIT AND CHAIN")
                    checkpoint(count)
                    unsent_bytes = uncommitted_bytes = 0
                elif unsent_bytes >= _SEND_THRESHOLD_BYTES * self._datanode_count:
                    _send_buffered(distinct)
                    unsent_bytes, uncommitted_bytes = 0, uncommitted_bytes + unsent_bytes
                on_copied(block_row_count)
            _commit_loaders(distinct, "COMMIT AND NO CHAIN")
        checkpoint(count)
        return count

    def find_mismatched_shards(self) -> list[Shard]:
        """Return the shards whose checksums differ from those of the rows that the last `copy_rows` read for them."""
        checksums = self._map_shards(
            self._all_tables,
            lambda connection, table, shard: bulk_io.compute_checksum(
                connection, shard.qualified_name, bulk_io.get_stored_columns(table)
            ),
        )
        return [shard for shard, checksum in checksums.items() if checksum != self._expected_checksums[shard]]

    def _open_loaders(self, stack: ExitStack, verb: str) -> dict[Shard, BulkLoader]:
        """Return the BulkLoader of each shard.

        The table and each index have separate connections, to write in parallel.
        """
        loaders: dict[Shard, BulkLoader] = {}
        for table in self._all_tables:
            shards = self._shards[table.name]
            connections = stack.enter_context(self._connections.acquire_many(shard.datanode for shard in shards))
            by_datanode = {
                name: BulkLoader(connection, bulk_io.get_stored_columns(table), verb)
                for name, connection in connections.items()
            }
            loaders |= {shard: by_datanode[shard.datanode] for shard in shards}
        return loaders

    def _map_shards(
        self, tables: Sequence[Table], function: Callable[[ServerConnection, Table, Shard], Any]
    ) -> dict[Shard, Any]:
        def run_job(job: tuple[Table, Shard]) -> Any:
            with self._connections.acquire(job[1].datanode) as connection:
                return function(connection, *job)

        # Shuffled, so that the workers are spread over the datanodes.
        jobs = sorted(
            ((table, shard) for table in tables for shard in self._shards[table.name]), key=lambda job: hash(job[1])
        )
        with ThreadPoolExecutor(
            _WORKERS_PER_DATANODE * self._datanode_count, thread_name_prefix="shardsql-load"
        ) as pool:
            return {shard: result for (_, shard), result in zip(jobs, pool.map(run_job, jobs), strict=True)}


def _send_buffered(loaders: list[BulkLoader], *trailing_statements: str) -> None:
    for loader in loaders:
        loader.send_buffered(*trailing_statements)


def _commit_loaders(loaders: list[BulkLoader], sql: str) -> None:
    _send_buffered(loaders, sql)
    for loader in loaders:
        loader.flush()


def _build_shard_key_joins(placement: Placement, table: Table) -> tuple[str, TypedExpression | None]:
    """Return the joins from a row of `table` to its root ancestor, and the expression for that row's shard key."""
    joins: list[str] = []
    key = table.key_column
    while (parent_key := table.parent_foreign_key) and key:
        table, alias = placement.tables[parent_key.parent], f"_shardsql_{len(joins)}"
        referenced = table.get_column(parent_key.parent_columns[0])
        assert table.key_column is not None
        if referenced != table.key_column:
            # Renamed, so that the table's own columns need no qualifying.
            columns = (
                f"{quote_ident(referenced.name)} AS {alias}_id, {quote_ident(table.key_column.name)} AS {alias}_key"
            )
            joins.append(
                f"LEFT JOIN (SELECT {columns} FROM {quote_ident(table.name)}) {alias}"
                f" ON {alias}_id = {quote_ident(key.name)}"
            )
            key = Column(f"{alias}_key", table.key_column.type)
    return " ".join(joins), TypedExpression(key.type, quote_ident(key.name)) if key else None
