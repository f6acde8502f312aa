"""Finding and locking the stored rows that the rows of an upsert conflict with."""

from collections.abc import Sequence

from shardsql.codec import json_rows
from shardsql.execute import global_indexes, physical_tables
from shardsql.execute.context import ExecutionContext
from shardsql.execute.write import stored_rows
from shardsql.execute.write.row_batch import EncodedRow, RowBatch, get_key_domain
from shardsql.metadata.catalog import Key, Table, quote_ident

_MAX_PREFIX_CONDITIONS = 500


def lock_conflicting_rows(batch: RowBatch) -> list[EncodedRow]:
    """Lock and return the stored rows that share a unique key with a row of `batch`."""
    context, table = batch.context, batch.table
    locked: dict[tuple[json_rows.EncodedValue, ...], EncodedRow] = {}
    for key in table.unique_keys:
        names = [name for name in key.columns if name]
        if not batch.get_non_null_rows(names):
            continue
        with context.open_auxiliary_context(dirty_reads=True) as auxiliary:
            candidates = RowBatch.from_encoded_rows(
                context,
                table,
                stored_rows.read_encoded_rows(auxiliary, table, _build_conflict_conditions(auxiliary, batch, key), ""),
            )
        rows = range(candidates.row_count)
        # Through a secondary key, MariaDB would lock the gap before each row too.
        lock_key = next((unique_key for unique_key in table.unique_keys if unique_key.name == "PRIMARY"), key)
        names = [name for name in lock_key.columns if name]
        if names:
            groups = physical_tables.group_by_library(
                map(candidates.get_source_library, rows), candidates.format_in_list(names, rows)
            )
            conditions = {number: physical_tables.build_in_conditions(names, group) for number, group in groups.items()}
        else:
            conditions = {candidates.get_source_library(row_index): iter(["TRUE"]) for row_index in rows}
        index_name = lock_key.name if lock_key.columns[0] else None
        locked |= {
            tuple(row): row
            for row in stored_rows.read_encoded_rows(context, table, conditions, "FOR UPDATE", index_name)
        }
    return list(locked.values())


def _build_conflict_conditions(auxiliary: ExecutionContext, batch: RowBatch, key: Key) -> dict[int, list[str]]:
    """Build conditions, by library, that match every stored row that has one of the batch's values of `key`."""
    table, names = batch.table, [name for name in key.columns if name]
    rows = batch.get_non_null_rows(names)
    values = batch.format_in_list(names, rows)
    numbers = _find_conflict_libraries(auxiliary, batch, key, rows)
    if numbers is not None and key.full_columns == tuple(names):
        groups = physical_tables.group_by_library(numbers, values)
        return {number: list(physical_tables.build_in_conditions(names, group)) for number, group in groups.items()}
    if key.full_columns == key.columns and all(key.columns):
        conditions = list(physical_tables.build_in_conditions(names, values))
    else:
        terms = list(dict.fromkeys(_build_prefix_condition(batch, key, row_index) for row_index in rows))
        conditions = [" OR ".join(group) for group in physical_tables.split_into_chunks(terms, _MAX_PREFIX_CONDITIONS)]
    all_libraries = range(len(auxiliary.placement.get_libraries(table)) if table.rule else 1)
    return dict.fromkeys(all_libraries if numbers is None else {n for n in numbers if n is not None}, conditions)


def _find_conflict_libraries(
    auxiliary: ExecutionContext, batch: RowBatch, key: Key, rows: Sequence[int]
) -> Sequence[int | None] | None:
    """Return, for each of `rows`, the only library that can have its value of `key`; or None if that is unknown."""
    table: Table = batch.table
    index = next((index for index in table.indexes if index.key == key.name), None)
    if index is not None:
        index_table, names = auxiliary.placement.tables[index.table], index.columns
    elif table.key_column and table.rule and (domain := get_key_domain(auxiliary, table)):
        if domain.index is None:
            keys = batch.get_keys(table.key_column.name)
            return global_indexes.route_by_rule_name(
                auxiliary, table.rule, domain.type, [keys[row_index] for row_index in rows]
            )
        index_table, names = auxiliary.placement.tables[domain.index], (table.key_column.name,)
    else:
        return None
    if len(index_table.routing_columns) < len(names):
        return None
    locations = global_indexes.read_entries(auxiliary, index_table, batch.get_lookup_keys(names))
    return [locations[text].library if text in locations else None for text in batch.format_in_list(names, rows)]


def _build_prefix_condition(batch: RowBatch, key: Key, row_index: int) -> str:
    """Build a condition that matches the row's value of `key`. Expressions are omitted, so it may match extra rows."""
    terms = [
        f"LEFT({quote_ident(name)}, {prefix}) = LEFT({batch.get_literals(name)[row_index]}, {prefix})"
        if prefix
        else f"{quote_ident(name)} = {batch.get_literals(name)[row_index]}"
        for name, prefix in zip(key.columns, key.prefixes, strict=True)
        if name
    ]
    return f"({' AND '.join(terms) or 'TRUE'})"
