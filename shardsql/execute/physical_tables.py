"""Statements that the router generates for the physical tables of selected libraries."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, product

from shardsql.cluster.pool import NO_SETTINGS, Settings
from shardsql.execute.context import ExecutionContext
from shardsql.metadata.catalog import Table, quote_ident, quote_idents
from shardsql.transport.result import Result, Row

_MAX_STATEMENT_CHARACTERS = 2**20 // 5
"""A character is at most four bytes, so a statement fits in a max_allowed_packet of 1 MB."""
# Past these a server's range optimiser runs out of memory, and it scans and locks the whole table.
_MAX_IN_VALUES, _MAX_IN_TUPLES = 5000, 500


def group_by_library[T](numbers: Iterable[int | None], items: Iterable[T]) -> dict[int, list[T]]:
    """Group `items` by their corresponding library `numbers`, omitting those whose number is None."""
    groups = defaultdict(list)
    for number, item in zip(numbers, items, strict=True):
        if number is not None:
            groups[number].append(item)
    return groups


def split_into_chunks(
    items: Sequence[str], max_count: int = _MAX_STATEMENT_CHARACTERS, max_characters: int = _MAX_STATEMENT_CHARACTERS
) -> Iterator[Sequence[str]]:
    """Split `items` into chunks of at most `max_count` that each fit in a statement of `max_characters`."""
    size = max(1, min(max_count, max_characters // (max(map(len, items), default=0) + len("),("))))
    return batched(items, size, strict=False)


def build_in_conditions(columns: Sequence[str], values: Sequence[str]) -> Iterator[str]:
    """Yield conditions that together match the rows whose `columns` equal one of `values` (literals or tuples)."""
    single = len(columns) == 1
    operand = quote_ident(columns[0]) if single else f"({quote_idents(list(columns))})"
    for chunk in split_into_chunks(values, _MAX_IN_VALUES if single else _MAX_IN_TUPLES):
        yield f"{operand} = {chunk[0]}" if len(chunk) == 1 else f"{operand} IN ({','.join(chunk)})"


def select_rows(
    context: ExecutionContext,
    table: Table,
    items: str,
    conditions: Mapping[int, Iterable[str]],
    lock: str = "",
    key: str | None = None,
) -> list[tuple[int, Row]]:
    """Select `items` from the rows that match each library's `conditions`, and return (library number, row) pairs.

    Pass the index name as `key` where there is one: a library's table is often so small that its server would prefer to
    scan it, which locks every row.
    """
    hint = f" FORCE INDEX ({quote_ident(key)})" if key else ""
    batches: defaultdict[str, list[str]] = defaultdict(list)
    numbers_by_datanode: defaultdict[str, list[int]] = defaultdict(list)
    for number in sorted(conditions):
        for condition, shard in product(conditions[number], context.placement.get_library_shards(table, number)):
            batches[shard.datanode].append(f"SELECT {items} FROM {shard.qualified_name}{hint} WHERE {condition} {lock}")
            numbers_by_datanode[shard.datanode].append(number)
    context.library_count += len(conditions)
    overrides = context.variables.get_fragment_settings(grouped=False)
    if not context.variables.in_utc and any(column.type.kind == "timestamp" for column in table.columns):
        overrides = context.variables.get_copy_settings()
    results = (
        execute_sequentially(context, batches, overrides=overrides)
        if lock
        else context.dispatcher.execute_batches(batches, overrides=overrides)
    )
    return [
        (number, row)
        for datanode, numbers in numbers_by_datanode.items()
        for number, result in zip(numbers, results[datanode], strict=True)
        for row in result.rows
    ]


def execute_sequentially(
    context: ExecutionContext,
    batches: Mapping[str, Sequence[str]],
    writes: bool = False,
    overrides: Settings = NO_SETTINGS,
) -> dict[str, list[Result]]:
    """Execute `batches` one datanode at a time, in a fixed order.

    Sent concurrently, two statements on the same rows could each lock a different datanode first, and deadlock.
    """
    results: dict[str, list[Result]] = {}
    for datanode, _ in context.placement.broadcast_libraries:
        if datanode in batches:
            results |= context.dispatcher.execute_batches(
                {datanode: batches[datanode]}, writes=writes, overrides=overrides
            )
    return results
