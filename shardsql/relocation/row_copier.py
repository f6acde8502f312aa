"""The core of every copy: reads a row source, maps its columns, and routes each row to its target shard."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from shardsql.codec import json_rows
from shardsql.codec.json_rows import EncodedValue
from shardsql.metadata.catalog import SHARD_KEY_COLUMN, Table
from shardsql.metadata.placement import Shard
from shardsql.relocation import bulk_io
from shardsql.relocation.bulk_io import BulkLoader
from shardsql.relocation.column_mapping import ColumnMapping
from shardsql.relocation.row_locator import RowFinder, RowLocator, get_placement_columns
from shardsql.relocation.row_source import RowSource

RowsByShard = dict[Shard, list[bytes]]
"""Rows in the format that `BulkLoader.add_rows` takes, by target shard."""


class RowCopier:
    """Copies rows to the targets of all `mappings` in one pass over a source. `locator` has the target placement."""

    def __init__(self, locator: RowLocator, mappings: Sequence[ColumnMapping]) -> None:
        self._locator = locator
        self._expressions = {
            mapping: (
                mapping.build_values_expression(),
                mapping.build_routing_expressions(),
                self._build_owner_key(mapping),
            )
            for mapping in mappings
        }
        expressions = (
            sql for values, routing, owner_key in self._expressions.values() for sql in (values, *routing, owner_key)
        )
        self._select_list = list(dict.fromkeys(filter(None, expressions)))

    def copy_rows(self, source: RowSource, loaders: Mapping[Shard, BulkLoader]) -> Iterator[int]:
        """Add the rows of `source` to the `loaders` of their target shards, and yield the row count of each block."""
        for row_count, groups in self.read_blocks(source):
            for target, rows in groups.items():
                loaders[target].add_rows(target.qualified_name, rows)
            yield row_count

    def read_blocks(self, source: RowSource) -> Iterator[tuple[int, RowsByShard]]:
        """Yield the row count of each block of `source`, and its mapped rows by target shard, without writing them."""
        for block, find_parents in source.read_blocks(self._select_list):
            columns = dict(zip(self._select_list, map(list, zip(*block, strict=True)), strict=True))
            groups: RowsByShard = {}
            for mapping, (values, routing, owner_key) in self._expressions.items():
                rows = columns[values]
                if None in rows:
                    raise bulk_io.build_uncopyable_error(mapping.table.owner or mapping.table.name)
                if owner_key:
                    rows = self._append_shard_keys(mapping.table, rows, columns[owner_key], find_parents)
                routed = self.group_by_target(mapping, rows, [columns[sql] for sql in routing], find_parents)
                groups |= _remove_empty_entries(routed) if mapping.builds_index else routed
            yield len(block), groups

    def group_by_target[T](
        self,
        mapping: ColumnMapping,
        items: list[T],
        routing: Sequence[Sequence[EncodedValue]],
        find_parents: RowFinder,
    ) -> dict[Shard, list[T]]:
        """Group `items` by target shard. `routing` has their values for each of the mapping's routing expressions."""
        if not mapping.routes_by_key:
            return dict.fromkeys(mapping.targets, items)
        table, locator = mapping.table, self._locator
        libraries = (
            locator.route_shard_keys(table, routing[0])
            if mapping.shard_key and not table.owner
            else locator.get_libraries(table, routing, len(items), find_parents)
        )
        groups = defaultdict(list)
        for shard_index, item in zip(locator.get_shard_indexes(table, libraries, routing), items, strict=True):
            groups[shard_index].append(item)
        return {mapping.targets[shard_index]: group for shard_index, group in groups.items()}

    def _build_owner_key(self, mapping: ColumnMapping) -> str | None:
        """Return the expression by which the shard key of an index entry is looked up, or None if none is needed."""
        if not mapping.builds_index or mapping.shard_key:
            return None
        (column,) = get_placement_columns(self._get_owner(mapping.table))
        return mapping.build_encoded_value(column)

    def _append_shard_keys(
        self, index: Table, entries: list[bytes], owner_keys: list[EncodedValue], find_parents: RowFinder
    ) -> list[bytes]:
        key_type = index.get_column(SHARD_KEY_COLUMN).type
        shard_keys = self._locator.resolve_shard_keys(self._get_owner(index), owner_keys, find_parents)
        literals = (json_rows.format_literal(key_type, key).encode(errors="surrogateescape") for key in shard_keys)
        return [entry and b",".join((entry, literal)) for entry, literal in zip(entries, literals, strict=True)]

    def _get_owner(self, index: Table) -> Table:
        assert index.owner is not None
        return self._locator.placement.tables[index.owner]


def _remove_empty_entries(groups: RowsByShard) -> RowsByShard:
    return {shard: kept for shard, entries in groups.items() if (kept := list(filter(None, entries)))}
