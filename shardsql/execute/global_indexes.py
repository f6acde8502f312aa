"""Looking up row locations in global indexes.

A row is locked before its index entries, so that two statements on one row do not deadlock. Only upserts lock in the
opposite order.
"""

from collections.abc import Mapping, Sequence

from shardsql.bounded_cache import BoundedCache
from shardsql.cluster import key_routing
from shardsql.cluster.key_normalizer import decode_key
from shardsql.codec import json_rows
from shardsql.execute import physical_tables
from shardsql.execute.context import ExecutionContext
from shardsql.metadata.catalog import SHARD_KEY_COLUMN, Column, ColumnType, Table, quote_ident
from shardsql.metadata.placement import Placement
from shardsql.metadata.schema import Child, Sharded
from shardsql.rules import Key, Rule
from shardsql.transaction.branch import RowLocation

LookupKeys = Mapping[str, tuple[Key, ...]]
"""Keys of one index, mapped from their SQL text (a tuple, for several columns) to their column values."""

_MAX_CACHED_KEYS = 200_000
_REQUIRED_MATCHES = 8


class LocationCache:
    """A cache of probable row locations. A prediction is confirmed only by finding the row there."""

    def __init__(self) -> None:
        self._libraries = BoundedCache[tuple[str, str], int](_MAX_CACHED_KEYS)
        self._matches_needed: dict[str, int] = {}
        """For each index, how many more ids must be found in library `id mod L` before predicting that library."""

    def predict_library(self, placement: Placement, index: str, text: str, library_count: int) -> int | None:
        """Return the probable library of the row whose key in `index` is `text`, or None if there is no prediction."""
        number = self._libraries.get((index, text))
        if number is not None:
            return number if number < library_count else None
        if index not in self._matches_needed:
            if not _has_aligned_ids(placement, index):
                return None
            self._matches_needed[index] = 0
        return int(text) % library_count if not self._matches_needed[index] and _is_integer_id(text) else None

    def record_library(self, index: str, text: str, number: int, library_count: int) -> None:
        """Record that the row whose key in `index` is `text` is in library `number`."""
        if index in self._matches_needed and _is_integer_id(text):
            self._matches_needed[index] = (
                max(self._matches_needed[index] - 1, 0) if int(text) % library_count == number else _REQUIRED_MATCHES
            )
        self._libraries.put((index, text), number)


def _is_integer_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 20


def _has_aligned_ids(placement: Placement, name: str) -> bool:
    """Return whether the index `name` is on an id column whose ids are generated so that `id mod L` is the library."""
    index = placement.tables[name]
    owner = _get_indexed_table(placement, index)
    column = owner.id_column
    return (
        isinstance(owner.layout, Sharded | Child)
        and owner.layout.ids == "segment"
        and column is not None
        and column.type.name == "bigint"
        and index.keys[0].columns == (column.name,)
    )


def _get_indexed_table(placement: Placement, index: Table) -> Table:
    assert index.owner is not None
    return placement.tables[index.owner]


def route_by_rule_name(context: ExecutionContext, rule_name: str, column: ColumnType, keys: Sequence[Key]) -> list[int]:
    """Return the library number of each of `keys` under the rule named `rule_name`."""
    return route_keys(context, context.placement.rules[rule_name], column, keys)


def route_keys(context: ExecutionContext, rule: Rule, column: ColumnType, keys: Sequence[Key]) -> list[int]:
    """Return the number that `rule` assigns to each of `keys`."""
    return key_routing.route_keys(context.cluster.key_normalizer, rule, column, keys)


def route_entries(context: ExecutionContext, index: Table, keys: Sequence[Sequence[Key]], count: int) -> list[int]:
    """Return the library of each entry of the global `index`.

    `keys` has the values of each of its `routing_columns`.
    """
    return key_routing.route_entries(context.cluster.key_normalizer, context.placement, index, keys, count)


def read_entries(
    context: ExecutionContext, index: Table, lookup_keys: LookupKeys, lock: str = ""
) -> dict[str, RowLocation]:
    """Return the row location that `index` stores for each of `lookup_keys` that has an entry."""
    if not lookup_keys:
        return {}
    assert index.rule is not None
    key_column = index.get_column(SHARD_KEY_COLUMN)
    numbers = route_entries(context, index, list(zip(*lookup_keys.values(), strict=True)), len(lookup_keys))
    entries = _select_by_keys(
        context, index, index, "PRIMARY", key_column, lookup_keys, dict(zip(lookup_keys, numbers, strict=True)), lock
    )
    numbers = route_by_rule_name(
        context, index.rule, key_column.type, [decode_key(key_column.type, encoded) for _, encoded in entries.values()]
    )
    locations = {
        text: RowLocation(number, json_rows.format_literal(key_column.type, encoded))
        for number, (text, (_, encoded)) in zip(numbers, entries.items(), strict=True)
    }
    if len(lookup_keys) == 1:
        for text, location in locations.items():
            cache_location(context, index, text, location.library)
    return locations


def cache_location(context: ExecutionContext, index: Table, text: str, library: int) -> None:
    """Record `library` as the first one to try for the row whose key in `index` is `text`."""
    context.cluster.get_singleton(LocationCache).record_library(
        index.name, text, library, len(context.placement.get_libraries(index))
    )


def predict_libraries(context: ExecutionContext, index: Table, lookup_keys: LookupKeys) -> dict[str, int]:
    """Return the probable library of each of `lookup_keys`, without taking any lock."""
    if len(lookup_keys) == 1:
        (text,), library_count = lookup_keys, len(context.placement.get_libraries(index))
        if (
            number := context.cluster.get_singleton(LocationCache).predict_library(
                context.placement, index.name, text, library_count
            )
        ) is not None:
            return {text: number}
    with context.open_auxiliary_context(dirty_reads=True) as auxiliary:
        return {text: location.library for text, location in read_entries(auxiliary, index, lookup_keys).items()}


def lock_predicted_rows(
    context: ExecutionContext, index: Table, lookup_keys: LookupKeys, lock: str
) -> dict[str, RowLocation]:
    """Lock the rows that are in their predicted libraries, and return their locations.

    Each location has the value of its row's own key column, which may be a parent's id.
    """
    owner = _get_indexed_table(context.placement, index)
    assert owner.key_column is not None
    key = next(global_index.key for global_index in owner.indexes if global_index.table == index.name)
    rows = _select_by_keys(
        context, index, owner, key, owner.key_column, lookup_keys, predict_libraries(context, index, lookup_keys), lock
    )
    return {
        text: RowLocation(number, json_rows.format_literal(owner.key_column.type, encoded))
        for text, (number, encoded) in rows.items()
    }


def lock_rows(context: ExecutionContext, index: Table, lookup_keys: LookupKeys, lock: str) -> dict[str, RowLocation]:
    """Lock the rows with `lookup_keys` so that they can't move, and return their locations. Only `library` is valid."""
    locked = lock_predicted_rows(context, index, lookup_keys, lock)
    return locked | read_entries(
        context, index, {text: key for text, key in lookup_keys.items() if text not in locked}, lock
    )


def lock_parents(context: ExecutionContext, index: Table, lookup_keys: LookupKeys) -> dict[str, RowLocation]:
    """Take shared locks on parent rows, as InnoDB does for new child rows, and return their locations."""
    lock = context.cluster.server_properties.flavor.share_lock_clause
    if isinstance(_get_indexed_table(context.placement, index).layout, Sharded):
        return lock_rows(context, index, lookup_keys, lock)
    lock_predicted_rows(context, index, lookup_keys, lock)
    return read_entries(context, index, lookup_keys, lock)


def _select_by_keys(
    context: ExecutionContext,
    index: Table,
    table: Table,
    key: str,
    value_column: Column,
    lookup_keys: LookupKeys,
    libraries: dict[str, int],
    lock: str,
) -> dict[str, tuple[int, json_rows.EncodedValue]]:
    """Map each key found in `table` (the index or the indexed table) to its library and its encoded `value_column`."""
    if not libraries:
        return {}
    columns = index.routing_columns
    items = ", ".join(
        json_rows.build_value_encoder(column.type, quote_ident(column.name)) for column in (*columns, value_column)
    )
    conditions = {
        number: physical_tables.build_in_conditions([column.name for column in columns], texts)
        for number, texts in physical_tables.group_by_library(libraries.values(), libraries).items()
    }
    rows = physical_tables.select_rows(context, table, items, conditions, lock, key)
    if len(libraries) == 1:
        return {text: (number, row[-1]) for text in libraries for number, row in rows}
    types, normalizer = [column.type for column in columns], context.cluster.key_normalizer
    keys = [tuple(map(decode_key, types, row, strict=False)) for _, row in rows]
    matches = {
        normalized: (number, row[-1])
        for normalized, (number, row) in zip(normalizer.normalize_rows(types, keys), rows, strict=True)
    }
    requested = zip(lookup_keys, normalizer.normalize_rows(types, list(lookup_keys.values())), strict=True)
    return {text: matches[normalized] for text, normalized in requested if normalized in matches}
