"""Reads the physical tables of a placement, and computes where their rows belong. `verify` and `adopt` share it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.introspection import read_create_statement
from shardsql.metadata.catalog import Table, build_hex_literal, quote_ident
from shardsql.metadata.placement import Placement, Shard
from shardsql.relocation import bulk_io
from shardsql.relocation.bulk_io import Checksum
from shardsql.relocation.row_locator import RowLocator, get_placement_columns, get_split_columns
from shardsql.sql.orphan_queries import build_orphan_condition
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Row

type Reader = Callable[[str], AbstractContextManager[ServerConnection]]
"""A function that provides a connection to the given datanode, such as `AdminConnections.acquire`."""


class ShardChecker:
    """Checks the shards of `placement` through `reader`, without changing them.

    Locating the rows of a `parent:` table looks up parents while the rows stream, so it needs a `reader` that can
    provide two connections to one datanode. Everything else uses one at a time, and so also works in a snapshot.
    """

    def __init__(self, cluster: Cluster, placement: Placement, reader: Reader) -> None:
        self._placement, self._reader = placement, reader
        self.locator = RowLocator(cluster, placement)

    def read_definition(self, shard: Shard) -> tuple[str, list[str]]:
        """Return the CREATE TABLE statement of `shard` and the names of its triggers."""
        with self._reader(shard.datanode) as connection:
            create_sql = read_create_statement(connection.execute, shard.qualified_name)
            triggers = connection.execute(
                f"SHOW TRIGGERS FROM {quote_ident(shard.database)} WHERE `Table` = {build_hex_literal(shard.table)}"
            )
        return create_sql, [row[0] for row in triggers.rows]

    def compare_copies(self, table: Table, shards: Sequence[Shard]) -> tuple[Checksum, dict[Shard, Checksum]]:
        """Return the checksum of the first of `shards`, and those of the other copies of `table` that differ."""
        checksums, columns = {}, bulk_io.get_stored_columns(table)
        for shard in shards:
            with self._reader(shard.datanode) as connection:
                checksums[shard] = bulk_io.compute_checksum(connection, shard.qualified_name, columns)
        expected = checksums[shards[0]]
        return expected, {shard: checksum for shard, checksum in checksums.items() if checksum != expected}

    def read_rows(self, shard: Shard, expressions: Sequence[str], where: str = "TRUE") -> Iterator[list[Row]]:
        """Yield, in blocks, the values of `expressions` for the rows of `shard` that match `where`."""
        with self._reader(shard.datanode) as connection:
            yield from bulk_io.stream_rows(
                connection, f"SELECT {', '.join(expressions)} FROM {shard.qualified_name} WHERE {where}"
            )

    def locate_rows(
        self, table: Table, shard: Shard, expressions: Sequence[str] = ()
    ) -> Iterator[tuple[list[Row], Sequence[int | None]]]:
        """Yield blocks of the rows of `shard`, with the index among the shards of `table` at which each row belongs.

        A row starts with the values of `expressions`. Its index is None if its parent is missing.
        """
        routing = bulk_io.build_encoded_columns(get_placement_columns(table) + get_split_columns(table))
        for block in self.read_rows(shard, [*expressions, *routing]):
            columns = list(zip(*block, strict=True))[len(expressions) :]
            keys = self.locator.resolve_shard_keys(table, columns[0], self._find_parent_rows)
            indexes = self.locator.get_shard_indexes(table, self.locator.route_shard_keys(table, keys), columns)
            if table.parent_foreign_key:
                rows = zip(columns[0], keys, indexes, strict=True)
                yield block, [None if key is None and own_key is not None else index for own_key, key, index in rows]
            else:
                yield block, indexes

    def count_rows_by_target(self, table: Table, shard: Shard) -> Counter[Shard | None]:
        """Count the rows of `shard` by the shard of `table` in which they belong. Orphans are counted under None."""
        counts = Counter[int | None]()
        for _, indexes in self.locate_rows(table, shard):
            counts.update(indexes)
        shards = self._placement.get_shards(table)
        return Counter({None if index is None else shards[index]: count for index, count in counts.items()})

    def count_misplaced_children(self, table: Table, shard: Shard) -> tuple[int, int]:
        """Return the row count of `shard`, and the number of its rows whose parent is not in the same library.

        `table` is a `parent:` table. A row whose parent key is NULL belongs in library 0.
        """
        parent_key, placement = table.parent_foreign_key, self._placement
        assert parent_key is not None
        condition = build_orphan_condition(
            parent_key,
            placement.build_row_source(placement.tables[parent_key.parent], shard.library),
            include_nulls=shard.library != placement.get_libraries(table)[0],
        )
        with self._reader(shard.datanode) as connection:
            result = connection.execute(f"SELECT COUNT(*), SUM({condition}) FROM {shard.qualified_name} c")
        row_count, misplaced_count = result.rows[0]
        return row_count, int(misplaced_count or 0)

    def _find_parent_rows(self, table: str, select_list: str, where: str) -> Iterator[Row]:
        """Yield the matching rows of `table` from all of its shards, since a parent may itself be misplaced."""
        selects = defaultdict(list)
        for shard in self._placement.get_shards(self._placement.tables[table]):
            selects[shard.datanode].append(f"SELECT {select_list} FROM {shard.qualified_name} WHERE {where}")
        for datanode, queries in selects.items():
            with self._reader(datanode) as connection:
                yield from bulk_io.fetch_queries(connection, queries)
