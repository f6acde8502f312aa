"""Counts or estimates the rows and bytes of each table in each library.

A server's statistics lag behind its rows, so small tables are counted and only large ones are estimated.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from shardsql.cluster.cluster import Cluster
from shardsql.error_codes import MISSING_OBJECT_CODES
from shardsql.errors import Error, get_error_code
from shardsql.metadata.catalog import Table, build_hex_literal
from shardsql.metadata.placement import Library, Placement, Shard
from shardsql.transport.connection import ServerConnection
from shardsql.transport.waiting import map_in_parallel

_STATUS_ROW_LIMIT = 10_000
"""The most rows that `count_rows` scans in one shard."""
_SIZE_ROW_LIMIT = 20_000
"""The most rows that `measure_table_sizes` scans in one shard."""
_DEFAULT_ROW_BYTES = 100
_MIN_ROWS_FOR_WIDTH = 1000


class Size(NamedTuple):
    rows: float = 0
    bytes: float = 0

    def add_size(self, other: Size, factor: float = 1) -> Size:
        """Return this size plus `other` multiplied by `factor`."""
        return Size(self.rows + other.rows * factor, self.bytes + other.bytes * factor)


Sizes = dict[tuple[str, Library], Size]
"""Sizes by table name and library."""


@dataclass
class RowCounts:
    """The row counts of all tables, and the errors of the datanodes that could not be counted."""

    rows: dict[str, dict[Library, int]]
    """Row counts by table and library. A datanode that failed has no entries."""
    estimated_tables: set[str]
    failures: dict[str, Error]

    def sum_by_datanode(self, *tables: str) -> Counter[str]:
        """Return the row count of `tables` on each datanode, or of all tables if none is given."""
        totals: Counter[str] = Counter()
        for name in tables or self.rows:
            for library, count in self.rows[name].items():
                totals[library.datanode] += count
        return totals

    def compute_skew(self, name: str) -> float | None:
        """Return the ratio of the largest library's row count to the mean for the table `name`. 1 means even."""
        counts = self.rows[name].values()
        return round(max(counts) * len(counts) / sum(counts), 2) if sum(counts) else None


def count_rows(cluster: Cluster, exact: bool = False) -> RowCounts:
    """Count the rows of every table, estimating large libraries unless `exact`.

    Counting is repeated if libraries moved meanwhile. A library that a move has fenced is omitted.
    """
    while True:
        placement = cluster.refresh_placement()
        row_counts = _count_placement(cluster, placement, exact)
        if not row_counts.failures or cluster.refresh_placement() is placement:
            return row_counts


def _count_placement(cluster: Cluster, placement: Placement, exact: bool) -> RowCounts:
    tables = [table for _, table in sorted(placement.tables.items()) if not table.owner]
    row_counts = RowCounts({table.name: {} for table in tables}, set(), {})
    # DDL may block a table indefinitely, or have been interrupted with the table missing from some libraries.
    blocked_versions = placement.alteration.blocked_versions if placement.alteration else ()
    settings = {"lock_wait_timeout": "5"} | cluster.server_properties.flavor.fresh_statistics_settings

    def count_datanode(datanode: str) -> None:
        try:
            with cluster.pool.use_auxiliary(datanode, settings) as connection:
                for table in (table for table in tables if table.definition_version not in blocked_versions):
                    for shard in (shard for shard in placement.get_shards(table) if shard.datanode == datanode):
                        try:
                            _count_shard(connection, table, shard, exact, row_counts)
                        except Error as error:
                            if not (placement.move and get_error_code(error) in MISSING_OBJECT_CODES):
                                raise
        except Error as error:
            row_counts.failures[datanode] = error

    map_in_parallel(count_datanode, list(placement.datanodes))
    return row_counts


def _count_shard(connection: ServerConnection, table: Table, shard: Shard, exact: bool, row_counts: RowCounts) -> None:
    row_limit = None if exact else _STATUS_ROW_LIMIT
    count = count_table_rows(connection, shard.qualified_name, row_limit)
    if count == row_limit:
        count = max(count, int(_read_statistics(connection, shard).rows))
        row_counts.estimated_tables.add(table.name)
    counts = row_counts.rows[table.name]
    counts[shard.library] = counts.get(shard.library, 0) + count


def count_libraries(cluster: Cluster) -> Counter[str]:
    """Return the number of libraries on each datanode."""
    return Counter(library.datanode for libraries in cluster.placement.libraries.values() for library in libraries)


def measure_table_sizes(cluster: Cluster, placement: Placement) -> Sizes:
    """Return the estimated size of every table of `placement` in each of its libraries."""
    settings = cluster.server_properties.flavor.fresh_statistics_settings
    table_shards = [(name, shard) for name, table in placement.tables.items() for shard in placement.get_shards(table)]
    reported: Sizes = {}
    counted: dict[tuple[str, Library], float] = {}

    def measure_datanode(datanode: str) -> None:
        with cluster.pool.use_auxiliary(datanode, settings) as connection:
            for name, shard in (key for key in table_shards if key[1].datanode == datanode):
                key, size = (name, shard.library), _read_statistics(connection, shard)
                count = count_table_rows(connection, shard.qualified_name, _SIZE_ROW_LIMIT)
                reported[key] = reported.get(key, Size()).add_size(size)
                counted[key] = counted.get(key, 0) + (count if count < _SIZE_ROW_LIMIT else max(count, size.rows))

    map_in_parallel(measure_datanode, list(placement.datanodes))
    # A small table is mostly empty pages, so its rows are assumed to be as wide as those of the table's larger parts.
    large: dict[str, Size] = {}
    for (name, _), size in reported.items():
        if size.rows >= _MIN_ROWS_FOR_WIDTH or size.bytes > 2**20:
            large[name] = large.get(name, Size()).add_size(size)
    widths = {name: size.bytes / size.rows for name, size in large.items() if size.rows}
    return {key: Size(rows, rows * widths.get(key[0], _DEFAULT_ROW_BYTES)) for key, rows in counted.items()}


def count_table_rows(connection: ServerConnection, qualified_name: str, row_limit: int | None) -> int:
    """Count the rows of the physical table `qualified_name`, stopping at `row_limit` unless that is None."""
    source = qualified_name if row_limit is None else f"(SELECT 1 FROM {qualified_name} LIMIT {row_limit}) AS t"
    return int(connection.execute(f"SELECT COUNT(*) FROM {source}").value)


def _read_statistics(connection: ServerConnection, shard: Shard) -> Size:
    """Return the size of `shard` according to the server's statistics."""
    rows = connection.execute(
        "SELECT table_rows, data_length + index_length FROM information_schema.tables"
        f" WHERE table_schema = '{shard.database}'"
        f" AND table_name = CONVERT({build_hex_literal(shard.table)} USING utf8mb3)"
    ).rows
    row_count, byte_count = rows[0] if rows else (0, 0)
    return Size(row_count or 0, int(byte_count or 0))
