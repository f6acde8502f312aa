"""Semi-join filters: sending already gathered keys to the libraries, so that only rows that can join are fetched."""

from shardsql.cluster.key_normalizer import decode_key
from shardsql.codec import json_rows
from shardsql.codec.json_rows import EncodedValue
from shardsql.execute.context import ExecutionContext
from shardsql.execute.read.row_buffer import RowBuffer
from shardsql.execute.routing import group_by_library, route_literals
from shardsql.plan import dates
from shardsql.plan.plans import LibraryTarget, Selection, SemiJoinFilter

_MAX_KEYS = 100_000
_MAX_KEY_BYTES = 2**23
_KEYS_PER_ROW_COST = 8
"""The number of keys that a server parses in about the time that it takes to pass one row through a UNION."""
_MIN_DATANODE_FILTER_KEYS = 20_000
"""The threshold for filtering per datanode. Fewer keys are cheap, and statistics may underestimate a table's size."""


def add_library_filters(
    context: ExecutionContext,
    semi_join: SemiJoinFilter,
    source: RowBuffer,
    conditions: dict[int, str],
    selection: Selection,
) -> dict[int, str]:
    """Add `semi_join` to each library's `conditions`, omitting the libraries that can have no matching rows."""
    if (keys := _collect_keys(semi_join, source)) is None:
        return conditions
    domain, texts, numbers = semi_join.domain, list(keys.values()), None
    # For many keys, asking a global index costs more than asking every library.
    if (
        domain
        and isinstance(selection.target, LibraryTarget)
        and keys
        and (not domain.index or len(keys) < len(conditions))
    ):
        numbers = route_literals(context, domain, texts, [decode_key(semi_join.type, encoded) for encoded in keys])
    if numbers is None and sum(map(len, texts)) * len(conditions) > _MAX_KEY_BYTES:
        return conditions
    library_keys = dict.fromkeys(conditions, texts) if numbers is None else group_by_library(numbers, texts)
    if any(
        sum(map(len, literals)) + len(literals) > context.cluster.server_properties.max_packet // 8
        for literals in library_keys.values()
    ):
        return conditions
    column = context.render_sql(semi_join.column)
    filtered = {
        n: f"{existing} AND {column} IN ({','.join(library_keys[n])})"
        for n, existing in conditions.items()
        if library_keys.get(n)
    }
    return filtered or {next(iter(conditions)): " AND FALSE"}


def build_datanode_filter(
    context: ExecutionContext, semi_join: SemiJoinFilter, source: RowBuffer, selection: Selection
) -> str | None:
    """Build a condition on all of a datanode's rows, or return None if per-library filters are cheaper."""
    if semi_join.output_index is None or selection.lock or not isinstance(selection.target, LibraryTarget):
        return None
    if semi_join.type.kind not in ("integer", "text") or (semi_join.domain and not semi_join.domain.index):
        return None
    library_count = len(context.placement.libraries[selection.target.rule])
    threshold = (_MIN_DATANODE_FILTER_KEYS + _KEYS_PER_ROW_COST * semi_join.table_rows) / library_count
    keys = _collect_keys(semi_join, source) if source.row_count > threshold else None
    if (
        keys is None
        or len(keys) <= threshold
        or len(key_list := ",".join(keys.values())) > context.cluster.server_properties.max_packet // 8
    ):
        return None
    return f"_c{semi_join.output_index} IN ({key_list})"


def _collect_keys(semi_join: SemiJoinFilter, source: RowBuffer) -> dict[EncodedValue, str] | None:
    """Map the distinct join keys in `source` to their literals.

    Return None if there are too many, or if a server might parse one as a different value.
    """
    if source.row_count > 4 * _MAX_KEYS:
        return None
    values = {row[semi_join.position] for row in source.read_rows()} - {None}
    keys = {encoded: json_rows.format_literal(semi_join.type, encoded) for encoded in values}
    invalid = semi_join.type.kind.startswith("date") and any(map(dates.has_invalid_date, keys.values()))
    return None if len(keys) > _MAX_KEYS or invalid else keys
