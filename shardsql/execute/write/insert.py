"""Inserting new rows into their libraries, with their ids and global index entries."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from shardsql.error_codes import ER_DUP_ENTRY, ER_NO_REFERENCED_ROW_2, ER_SUBQUERY_NO_1_ROW
from shardsql.errors import Error, IntegrityError, get_error_code, get_error_message
from shardsql.execute.routed_statement import merge_results
from shardsql.execute.write import foreign_keys
from shardsql.execute.write.insert_ids import InsertIds, InsertOutcome
from shardsql.execute.write.row_batch import RowBatch, build_foreign_key_error, get_id_column
from shardsql.execute.write.writer import BatchWriter
from shardsql.metadata.catalog import Column, ForeignKey, quote_ident
from shardsql.rules import Key
from shardsql.transaction.branch import RowLocation
from shardsql.transport.result import Result

_MAX_CACHED_LOCATIONS = 10_000


class UniqueConflictError(Exception):
    """Raised when an upsert's row has the same unique key as a stored row."""


class InsertOptions(NamedTuple):
    verb: str = "INSERT INTO"
    returning: str = ""
    is_upsert: bool = False
    """Whether a duplicate key raises UniqueConflictError."""


def insert_batch(batch: RowBatch, options: InsertOptions) -> InsertOutcome:
    """Insert `batch`, generating missing ids and adding global index entries.

    If another process has inserted a reserved id as an explicit one, retry once with different ids.
    """
    context, table = batch.context, batch.table
    batch, rows_without_id = find_missing_ids(batch)
    foreign_key_checks = foreign_keys.get_router_checked_keys(context, table)
    # Whatever must be a plain literal is read before any id is allocated.
    for names in [index.columns for index in table.indexes] + [key.columns for key in foreign_key_checks]:
        for name in names:
            batch.get_keys(name)
    if table.split_key:
        batch.get_keys(table.split_key.name)
    takes_locks = bool(foreign_key_checks or table.parent_foreign_key) and not context.transaction.is_open
    with context.transaction.atomic() if takes_locks else nullcontext():
        deferred_keys = [key for key in foreign_key_checks if not foreign_keys.lock_parent_rows(batch, key)]
        with_ids, locations = assign_ids_and_locations(batch, rows_without_id, sync_ids=False)
        try:
            result = _write_rows(with_ids, locations, rows_without_id, deferred_keys, options)
        except IntegrityError as error:
            if not _is_generated_id_conflict(error, with_ids, rows_without_id):
                raise
            with_ids, locations = assign_ids_and_locations(batch, rows_without_id, sync_ids=True)
            result = _write_rows(with_ids, locations, rows_without_id, deferred_keys, options)
        _cache_locations(with_ids, locations)
    return InsertOutcome(result, _get_batch_ids(with_ids, rows_without_id, result.lastrowid or 0))


def _write_rows(
    batch: RowBatch,
    locations: list[RowLocation],
    rows_without_id: list[int],
    deferred_keys: list[ForeignKey],
    options: InsertOptions,
) -> Result:
    """Write the global index entries of `batch`, then its rows, then check `deferred_keys`.

    Entries go first, one index at a time, so that transactions competing for a key queue for it and hold no other lock.
    """
    context, table = batch.context, batch.table
    forward_keys = [
        key for key in deferred_keys if key.parent == table.name and not foreign_keys.has_parents_in_order(batch, key)
    ]
    writer = BatchWriter(context, table, context.variables.get_copy_settings() if batch.encoded_rows else {})
    new_id = table.id_column.name if table.id_column and len(rows_without_id) == batch.row_count else None
    for index in table.indexes:
        if new_id not in index.columns:
            writer.insert_entries(
                index, batch, locations, suffix=_build_conflict_clause(index.columns[0]) if options.is_upsert else ""
            )
            writer.add_barrier()
    for index in table.indexes:
        if new_id in index.columns:
            writer.insert_entries(index, batch, locations)
    entry_count = len(writer)
    locks_conflicts = options.is_upsert and options.verb == "INSERT INTO"
    on_conflict = _build_conflict_clause(next(iter(batch.get_insert_columns()))) if locks_conflicts else ""
    writer.insert_rows(batch, locations, options.verb, f"{on_conflict} {options.returning}")
    try:
        with context.transaction.atomic() if len(writer) > 1 or deferred_keys else nullcontext():
            result = merge_results(writer.flush()[entry_count:])
            for key in deferred_keys:  # A duplicate key is reported first, and the parent may be one of these rows.
                if key in forward_keys:
                    raise build_foreign_key_error(context, key, ER_NO_REFERENCED_ROW_2)
                foreign_keys.check_parents(batch, key)
    except Error as error:
        if options.is_upsert and get_error_code(error) == ER_SUBQUERY_NO_1_ROW:
            raise UniqueConflictError from None
        raise
    if result.metadata and len(result.rows) == batch.row_count:
        parts = batch.get_part_names()
        write_order = sorted(
            range(batch.row_count), key=lambda row_index: (locations[row_index].library, parts[row_index])
        )
        result.rows = [row for _, row in sorted(zip(write_order, result.rows, strict=True))]
    return result


def _build_conflict_clause(column: str) -> str:
    """Build a clause that fails on a duplicate key, and leaves the existing row locked exclusively.

    After error 1062 the lock would be shared, and two upserts that had lost to a third would deadlock.
    """
    return f"ON DUPLICATE KEY UPDATE {quote_ident(column)} = (SELECT NULL UNION ALL SELECT NULL)"


def _is_generated_id_conflict(error: IntegrityError, batch: RowBatch, rows_without_id: list[int]) -> bool:
    if not rows_without_id or batch.table.id_column is None or get_error_code(error) != ER_DUP_ENTRY:
        return False
    value = get_error_message(error).partition("'")[2].partition("'")[0]
    return not set(value.split("-")).isdisjoint(batch.format_in_list([batch.table.id_column.name], rows_without_id))


def _get_batch_ids(batch: RowBatch, rows_without_id: list[int], server_id: int) -> InsertIds:
    """Return the ids of the inserted `batch`. `server_id` applies unless the router assigns integer ids."""
    if batch.table.id_column is None:
        return InsertIds(server_id if rows_without_id else 0, server_id)
    ids = batch.get_keys(batch.table.id_column.name)
    insert_id = ids[rows_without_id[0] if rows_without_id else -1]
    if not isinstance(insert_id, int):
        return InsertIds(last_row=server_id)
    if not rows_without_id:
        return InsertIds(last_row=insert_id)
    has_gaps = batch.context.transaction.consecutive_ids and _has_gaps([ids[index] for index in rows_without_id])
    return InsertIds(first_generated=insert_id, has_gaps=has_gaps)


def find_missing_ids(batch: RowBatch) -> tuple[RowBatch, list[int]]:
    """Return `batch` with NULL for each id to be generated, and the indexes of those rows.

    Explicit ids in the other rows are reported to the id generator.
    """
    column, context = get_id_column(batch.table), batch.context
    if column is None:
        return batch, []
    name = column.name.lower()
    if not batch.encoded_rows and name not in batch.column_literals:
        return batch.replace_column(name, ["NULL"] * batch.row_count, [None] * batch.row_count), list(
            range(batch.row_count)
        )
    if not batch.encoded_rows and not "".join(batch.column_literals[name]).isdigit():
        batch.column_literals[name] = [
            "NULL" if text.strip().upper() == "DEFAULT" else text for text in batch.column_literals[name]
        ]
    keys = batch.get_keys(name)
    if batch.table.id_column and column.type.kind == "integer":
        context.cluster.ids.record_explicit_id(
            batch.table, max((key for key in keys if isinstance(key, int)), default=0)
        )
    unset_values = (None,) if "NO_AUTO_VALUE_ON_ZERO" in context.variables.sql_mode else (None, 0)
    rows_without_id = [row_index for row_index, key in enumerate(keys) if key in unset_values]
    return _set_ids(
        batch, column, rows_without_id, [None] * len(rows_without_id)
    ) if 0 in keys else batch, rows_without_id


def assign_ids_and_locations(
    batch: RowBatch, rows_without_id: list[int], sync_ids: bool
) -> tuple[RowBatch, list[RowLocation]]:
    """Generate ids for `rows_without_id`, and return the updated batch and each row's location.

    An id that is the shard key determines its row's library. Any other id is chosen to match the library.
    """
    context, table, column = batch.context, batch.table, batch.table.id_column
    if not rows_without_id or column is None:
        return batch, batch.locate_rows()
    consecutive = context.transaction.consecutive_ids and len(rows_without_id) > 1
    if table.rule is None or column is table.key_column or column is table.split_key or consecutive:
        new_ids = context.cluster.ids.generate_ids(table, len(rows_without_id), sync=sync_ids)
        if consecutive and _has_gaps(new_ids):  # Snowflake ids jump where a millisecond ends; the next begin a new one.
            new_ids = context.cluster.ids.generate_ids(table, len(rows_without_id), sync=sync_ids)
        batch = _set_ids(batch, column, rows_without_id, new_ids)
        return batch, batch.locate_rows()
    locations, library_count = batch.locate_rows(), len(context.placement.libraries[table.rule])
    ids = context.cluster.ids.generate_ids(
        table,
        len(rows_without_id),
        [locations[row_index].library for row_index in rows_without_id],
        library_count,
        sync_ids,
    )
    return _set_ids(batch, column, rows_without_id, ids), locations


def _has_gaps(ids: Sequence[Key]) -> bool:
    return isinstance(ids[0], int) and ids[-1] != ids[0] + len(ids) - 1


def _set_ids(batch: RowBatch, column: Column, rows: list[int], ids: Sequence[Key]) -> RowBatch:
    texts, keys = list(batch.get_literals(column.name)), list(batch.get_keys(column.name))
    literal = batch.context.variables.escaper.format_literal
    for row_index, value in zip(rows, ids, strict=True):
        texts[row_index] = literal(value)
        keys[row_index] = value.replace("-", "") if isinstance(value, str) and column.type.kind == "uuid" else value
    return batch.replace_column(column.name, texts, keys)


def _cache_locations(batch: RowBatch, locations: list[RowLocation]) -> None:
    """Cache the new rows' locations in the transaction, since child rows are usually inserted next."""
    context = batch.context
    cache = context.transaction.row_locations
    if not (context.transaction.is_open and context.placement.references.get(batch.table.name)):
        return
    for index in batch.table.indexes:
        if len(index.columns) == 1 and len(cache) + batch.row_count <= _MAX_CACHED_LOCATIONS:
            for key, location in zip(batch.get_keys(index.columns[0]), locations, strict=True):
                if "\\" not in location.shard_key:  # It may be written again under another sql_mode.
                    cache[index.table, key] = location
