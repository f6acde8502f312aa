"""Backfilling the new global indexes of a table that has rows. A duplicate key raises error 1062."""

import re
import threading
from collections import defaultdict
from contextlib import ExitStack

from shardsql.cluster.key_routing import get_root_shard_key
from shardsql.ddl.preparation import DdlPreparation
from shardsql.error_codes import ER_DUP_ENTRY
from shardsql.errors import IntegrityError, build_unsupported_error, get_error_code, get_error_message
from shardsql.metadata.catalog import ColumnType, GlobalIndex, quote_ident
from shardsql.metadata.placement import Library, Placement, Shard
from shardsql.relocation.bulk_io import COPY_SETTINGS, BulkLoader
from shardsql.relocation.column_mapping import ColumnMapping, TypedExpression
from shardsql.relocation.row_copier import RowCopier, RowsByShard
from shardsql.relocation.row_locator import RowLocator
from shardsql.relocation.row_source import RowSource
from shardsql.transport.connection import ServerConnection

_FLUSH_ROW_COUNT = 20_000


class IndexBuilder:
    """Reads the rows of the table `name`, and writes the entries of its new global indexes."""

    def __init__(self, preparation: DdlPreparation, placement: Placement, name: str) -> None:
        self._executor, self._cluster = preparation.executor, preparation.executor.cluster
        self._placement, self._table = placement, placement.tables[name]
        self.indexes = [index for index in self._table.indexes if index.table not in preparation.old_placement.tables]
        self._entries: RowsByShard = defaultdict(list)
        self._buffered_row_count = 0
        self._lock = threading.Lock()

    def index_shards(self, shards: list[Shard]) -> None:
        for shard in shards:
            with self._executor.acquire_connection(shard.datanode) as connection:
                self.index_rows(connection, shard.library, shard.qualified_name)

    def index_rows(self, connection: ServerConnection, library: Library, source: str) -> None:
        """Add entries for the rows of the table `source`, whose ancestors are in `library`. Thread-safe."""
        if not self.indexes:
            return
        joins, shard_key = self._build_shard_key_joins(library)
        mappings = [self._build_mapping(index, shard_key) for index in self.indexes]
        copier = RowCopier(RowLocator(self._cluster, self._placement), mappings)
        rows = RowSource(connection, [f"{source} t{joins}"], lock_clause="LOCK IN SHARE MODE")
        with self._lock:
            self._cluster.pool.apply_settings(connection, COPY_SETTINGS)
            for row_count, groups in copier.read_blocks(rows):
                for shard, entries in groups.items():
                    self._entries[shard] += entries
                self._buffered_row_count += row_count
                if self._buffered_row_count >= _FLUSH_ROW_COUNT:
                    self.flush()

    def flush(self) -> None:
        """Write the buffered entries."""
        entries, self._entries, self._buffered_row_count = self._entries, defaultdict(list), 0
        for index in self.indexes:
            try:
                self._write_entries(
                    index, {shard: rows for shard, rows in entries.items() if shard.table == index.table}
                )
            except IntegrityError as error:
                if get_error_code(error) == ER_DUP_ENTRY:
                    self._rename_duplicate_key(error, index)
                raise

    def _write_entries(self, index: GlobalIndex, entries: RowsByShard) -> None:
        columns = self._placement.tables[index.table].columns
        with ExitStack() as stack:
            loaders = {
                datanode: BulkLoader(
                    stack.enter_context(self._cluster.pool.use_auxiliary(datanode, COPY_SETTINGS)), columns
                )
                for datanode in sorted({shard.datanode for shard in entries})
            }
            for shard, rows in entries.items():
                loaders[shard.datanode].add_rows(shard.qualified_name, rows)
            for loader in loaders.values():
                loader.send_buffered()
            for loader in loaders.values():
                loader.flush()

    def _rename_duplicate_key(self, error: IntegrityError, index: GlobalIndex) -> None:
        """Make `error` name the user's unique key instead of the primary key of the table of `index`."""
        is_qualified = self._cluster.server_properties.flavor.qualifies_key_names
        key = f"{self._table.name}.{index.key}" if is_qualified else index.key
        error.args = (ER_DUP_ENTRY, re.sub(r"'[^']*'$", lambda _: f"'{key}'", get_error_message(error)))

    def _build_mapping(self, index: GlobalIndex, shard_key: TypedExpression) -> ColumnMapping:
        table = self._placement.tables[index.table]
        return ColumnMapping(
            table,
            self._placement.get_shards(table),
            routes_by_key=True,
            builds_index=True,
            expressions={name: f"t.{quote_ident(name)}" for name in index.columns},
            shard_key=shard_key,
        )

    def _build_shard_key_joins(self, library: Library) -> tuple[str, TypedExpression]:
        """Return the joins from the alias `t` to its root ancestor in `library`, and that ancestor's shard key."""
        table, shard_key = self._table, get_root_shard_key(self._table, self._placement.tables)
        if shard_key is None or table.orphaned:
            raise build_unsupported_error(f"indexing {table.name} while its rows have no parents", "truncate it first")
        joins, alias = "", "t"
        while parent_key := table.parent_foreign_key:
            table, parent_alias = self._placement.tables[parent_key.parent], f"{alias}p"
            joins += (
                f" LEFT JOIN {self._placement.build_row_source(table, library)} {parent_alias}"
                f" ON {parent_alias}.{quote_ident(parent_key.parent_columns[0])}"
                f" = {alias}.{quote_ident(parent_key.columns[0])}"
            )
            alias = parent_alias
        sql = f"{alias}.{quote_ident(shard_key.name)}"
        if shard_key.type.kind == "enum":  # The ancestor may not be altered yet, and its ordinals can still change.
            return joins, TypedExpression(ColumnType("varchar(255)", "utf8mb4_bin"), f"CONVERT({sql} USING utf8mb4)")
        return joins, TypedExpression(shard_key.type, sql)
