"""Computes the library that a stored row belongs in under a given placement."""

from collections.abc import Callable, Iterable, Sequence

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.key_normalizer import decode_key
from shardsql.cluster.key_routing import get_root_shard_key, route_entries, route_keys
from shardsql.codec.json_rows import EncodedValue
from shardsql.metadata.catalog import Column, ColumnType, Table
from shardsql.metadata.placement import Placement
from shardsql.relocation.bulk_io import build_encoded_columns, build_key_condition
from shardsql.rules import Key
from shardsql.transport.result import Row

RowFinder = Callable[[str, str, str], Iterable[Row]]
"""A function that takes a table name, a select list and a condition, and returns the rows from the table's shards."""


def get_placement_columns(table: Table) -> tuple[Column, ...]:
    """Return the columns of `table` that determine a row's library."""
    if table.owner:
        return table.routing_columns
    return (table.key_column,) if table.key_column else ()


def get_split_columns(table: Table) -> tuple[Column, ...]:
    """Return the columns that determine a row's physical table within a library, if `table` is split."""
    return (table.split_key,) if table.split_key else ()


class RowLocator:
    """Maps the key values of rows to libraries and shards."""

    def __init__(self, cluster: Cluster, placement: Placement) -> None:
        self._normalizer, self.placement = cluster.key_normalizer, placement

    def get_libraries(
        self, table: Table, columns: Sequence[Sequence[EncodedValue]], count: int, find_rows: RowFinder
    ) -> list[int]:
        """Return the library of each of `count` rows.

        `columns` has their values for each of `get_placement_columns`.
        """
        if table.owner:
            keys = [
                _decode_keys(column.type, values) for column, values in zip(table.routing_columns, columns, strict=True)
            ]
            return route_entries(self._normalizer, self.placement, table, keys, count)
        return self.route_shard_keys(table, self.resolve_shard_keys(table, columns[0], find_rows))

    def get_shard_indexes(
        self, table: Table, libraries: list[int], columns: Sequence[Sequence[EncodedValue]]
    ) -> list[int]:
        """Map the `libraries` of rows to indexes into the list of the shards of `table`.

        `columns` ends with the rows' values for `get_split_columns`.
        """
        split, key = table.split, table.split_key
        if split is None or key is None:
            return libraries
        size = len(self.placement.get_libraries(table))
        pairs = ((library, part) for library in range(size) for part in split.get_part_numbers(library, size))
        shard_indexes = {pair: index for index, pair in enumerate(pairs)}
        parts = route_keys(self._normalizer, split.rule, key.type, _decode_keys(key.type, columns[-1]))
        return [shard_indexes[pair] for pair in zip(libraries, parts, strict=True)]

    def route_shard_keys(self, table: Table, shard_keys: Sequence[EncodedValue]) -> list[int]:
        """Return the library of each of `shard_keys` under the rule of `table`."""
        column = get_root_shard_key(table, self.placement.tables)
        assert column is not None
        assert table.rule is not None
        return route_keys(
            self._normalizer, self.placement.rules[table.rule], column.type, _decode_keys(column.type, shard_keys)
        )

    def resolve_shard_keys(
        self, table: Table, keys: Sequence[EncodedValue], find_rows: RowFinder
    ) -> Sequence[EncodedValue]:
        """Map the `keys` of rows of `table` to the shard keys of their root ancestors.

        A row without a parent gets NULL.
        """
        parent_key = table.parent_foreign_key
        if parent_key is None:
            return keys
        parent = self.placement.tables[parent_key.parent]
        referenced = parent.get_column(parent_key.parent_columns[0])
        assert parent.key_column is not None
        if referenced != parent.key_column:
            select_list = ", ".join(build_encoded_columns((referenced, parent.key_column)))
            rows = list(find_rows(parent.name, select_list, build_key_condition((referenced,), zip(set(keys)))))
            by_value = {row[0]: row[1] for row in rows}
            by_normal_form = dict(
                zip(
                    self.normalize_keys(referenced.type, [row[0] for row in rows]),
                    (row[1] for row in rows),
                    strict=True,
                )
            )
            normal_forms = self.normalize_keys(referenced.type, keys)
            keys = [by_value.get(key, by_normal_form.get(form)) for key, form in zip(keys, normal_forms, strict=True)]
        return self.resolve_shard_keys(parent, keys, find_rows)

    def normalize_keys(self, column: ColumnType, values: Sequence[EncodedValue]) -> Sequence[Key]:
        """Normalize `values` so that those that are equal under the collation of `column` become identical."""
        return self._normalizer.normalize_keys(column, values)


def _decode_keys(column: ColumnType, values: Sequence[EncodedValue]) -> Sequence[Key]:
    return values if column.kind == "integer" else [decode_key(column, value) for value in values]
