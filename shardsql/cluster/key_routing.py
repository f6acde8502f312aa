"""Maps key values to library numbers, under a rule or in a global index."""

from collections.abc import Mapping, Sequence
from zlib import crc32

from shardsql.cluster.key_normalizer import KeyNormalizer
from shardsql.metadata.catalog import Column, ColumnType, Table
from shardsql.metadata.placement import Placement
from shardsql.metadata.schema import Child
from shardsql.rules import Key, Rule


def route_keys(normalizer: KeyNormalizer, rule: Rule, column: ColumnType, keys: Sequence[Key]) -> list[int]:
    """Return the number that `rule` assigns to each of `keys`."""
    return list(map(rule.library_of, normalizer.normalize_keys(column, keys, rule.exact_text)))


def route_entries(
    normalizer: KeyNormalizer, placement: Placement, index: Table, keys: Sequence[Sequence[Key]], count: int
) -> list[int]:
    """Return the library of each of `count` entries of the global `index`.

    `keys` has the values of each of its `routing_columns`.
    """
    library_count, columns = len(placement.get_libraries(index)), index.routing_columns
    if len(columns) == 1 and columns[0].type.kind == "integer":
        return [key % library_count if isinstance(key, int) else 0 for key in keys[0]]
    normalized = [
        normalizer.normalize_keys(column.type, column_keys) for column, column_keys in zip(columns, keys, strict=True)
    ]
    parts = [[key if isinstance(key, bytes) else str(key).encode() for key in column] for column in normalized]
    return [crc32(b"\0".join(key)) % library_count for key in zip(*parts, strict=True)] if parts else [0] * count


def get_root_shard_key(table: Table, tables: Mapping[str, Table]) -> Column | None:
    """Return the column that the rule is applied to: the key column of `table`, or of its root ancestor."""
    while isinstance(table.layout, Child):
        if table.layout.parent not in tables:
            return None
        table = tables[table.layout.parent]
    return table.key_column
