"""INSERT ... VALUES whose keys are plain literals, so that no staging table is needed to evaluate them."""

from collections.abc import Sequence
from contextlib import nullcontext

from shardsql.errors import IntegrityError
from shardsql.execute import global_indexes
from shardsql.execute.context import ExecutionContext, PlanNotApplicableError
from shardsql.execute.routed_statement import merge_results, require_gap_locks
from shardsql.execute.write import foreign_keys
from shardsql.execute.write.insert import (
    InsertOptions,
    UniqueConflictError,
    assign_ids_and_locations,
    find_missing_ids,
    insert_batch,
)
from shardsql.execute.write.insert_ids import InsertIds, merge_insert_ids, report_insert_ids
from shardsql.execute.write.row_batch import RowBatch
from shardsql.execute.write.writer import BatchWriter
from shardsql.metadata.catalog import GlobalIndex
from shardsql.metadata.schema import Broadcast
from shardsql.plan.plans import Distribute
from shardsql.transaction.branch import RowLocation
from shardsql.transport.result import Result

_TIME_FUNCTIONS = ("NOW()", "CURRENT_TIMESTAMP")


def execute_insert_values(context: ExecutionContext, plan: Distribute) -> Result:
    """Execute the INSERT or REPLACE in `plan`, sending each row to its library."""
    rows = context.rows if plan.rows is None else [[context.render_sql(value) for value in row] for row in plan.rows]
    if not rows or set(map(len, rows)) != {len(plan.columns)}:
        raise PlanNotApplicableError(f"not every row has {len(plan.columns)} values")
    literals: dict[str, Sequence[str]] = dict(zip(map(str.lower, plan.columns), zip(*rows, strict=True), strict=True))
    if len(literals) < len(plan.columns):
        raise PlanNotApplicableError("the column list names a column twice")
    if len(rows) > 1 and (context.uses_current_time or any(map(_uses_current_time, literals.values()))):
        context.fix_timestamp()
    batch, suffix = RowBatch(context, plan.table, len(rows), literals), context.render_sql(plan.suffix)
    if plan.fails_on_duplicate:
        return report_insert_ids(context, *insert_batch(batch, InsertOptions(returning=suffix)))
    return _execute_upsert(batch, plan.verb, suffix)


def _uses_current_time(column: Sequence[str]) -> bool:
    """Return whether `column` calls a time function.

    Rows that the planner has not parsed can have no other function.
    """
    text = "".join(column).upper()
    return any(function in text for function in _TIME_FUNCTIONS)


def _execute_upsert(batch: RowBatch, verb: str, suffix: str) -> Result:
    """Execute IGNORE, REPLACE or ON DUPLICATE KEY UPDATE where changing a stored row needs no work from the router."""
    context, table = batch.context, batch.table
    batch, rows_without_id = find_missing_ids(batch)
    if isinstance(table.layout, Broadcast):
        require_gap_locks(context)
    if rows_without_id and (table.rule is None or len(rows_without_id) < batch.row_count):
        raise PlanNotApplicableError("an upsert needs generated ids for only some rows, or for an unsharded table")
    new_id = table.id_column.name if table.id_column and rows_without_id else None
    keys = [key for key in table.unique_keys if new_id not in key.columns]
    conflict_indexes = [
        index for index in table.indexes if new_id not in index.columns and batch.get_non_null_rows(index.columns)
    ]
    checks = foreign_keys.get_router_checked_keys(context, table)
    is_server_only = not (rows_without_id or table.indexes or checks or table.parent_foreign_key)
    with nullcontext() if is_server_only else context.transaction.atomic():
        if conflict_indexes and len(keys) == batch.row_count == 1:
            return _upsert_by_global_key(batch, conflict_indexes[0], verb, suffix)
        if conflict_indexes:
            raise PlanNotApplicableError(
                f"an upsert of several rows or unique keys can conflict on global key {conflict_indexes[0].key}"
            )
        if not all(foreign_keys.lock_parent_rows(batch, key) for key in checks):
            raise PlanNotApplicableError("a parent row is missing")
        try:
            # An id that another process had inserted would not be an error here, but the wrong row updated.
            batch, locations = assign_ids_and_locations(batch, rows_without_id, sync_ids=True)
        except IntegrityError:
            raise PlanNotApplicableError("a parent row is missing") from None
        return (
            _upsert_with_new_ids(batch, locations, verb, suffix)
            if rows_without_id
            else _upsert_locally(batch, locations, verb, suffix)
        )


def _upsert_locally(batch: RowBatch, locations: list[RowLocation], verb: str, suffix: str) -> Result:
    """Upsert rows that can conflict only with rows in their own library."""
    context = batch.context
    writer = BatchWriter(context, batch.table, {})
    writer.insert_rows(batch, locations, verb, suffix)
    with context.transaction.atomic() if len(writer) > 1 else nullcontext():
        results = writer.flush(concurrent=False)
    ids = InsertIds(last_row=_find_last_row_id(batch, locations, results))
    return report_insert_ids(context, merge_results(results), ids)


def _find_last_row_id(batch: RowBatch, locations: list[RowLocation], results: list[Result]) -> int:
    """Return the id of the last row of `batch`, given the `results` of its upserts in order of library and part."""
    column = batch.table.id_column
    if len(results) == 1 or column is None or not any(result.lastrowid for result in results):
        return results[0].lastrowid or 0
    shards = [(location.library, part) for location, part in zip(locations, batch.get_part_names(), strict=True)]
    last_result, explicit_id = results[sorted(set(shards)).index(shards[-1])], batch.get_keys(column.name)[-1]
    return last_result.lastrowid or (explicit_id if isinstance(explicit_id, int) else 0)


def _upsert_with_new_ids(batch: RowBatch, locations: list[RowLocation], verb: str, suffix: str) -> Result:
    """Upsert rows with generated ids, using one statement per row.

    Only a statement's insert id shows whether its row was inserted, and therefore needs global index entries.
    """
    context, column = batch.context, batch.table.id_column
    if column is None or not column.auto_increment:
        raise PlanNotApplicableError(f"the id column of {batch.table.name} is not AUTO_INCREMENT")
    writer = BatchWriter(context, batch.table, {})
    for row_index, location in enumerate(locations):
        writer.insert_rows(batch.select_rows([row_index]), [location], verb, suffix)
    results = writer.flush(concurrent=False)
    row_ids = [
        InsertIds(first_generated=row_id if row_id == new_id else 0, last_row=row_id)
        for row_id, new_id in zip(
            (result.lastrowid or 0 for result in results), batch.get_keys(column.name), strict=True
        )
    ]
    inserted = [row_index for row_index, ids in enumerate(row_ids) if ids.first_generated]
    for index in batch.table.indexes if inserted else ():
        writer.insert_entries(index, batch, locations, inserted)
    writer.flush()
    return report_insert_ids(context, merge_results(results), merge_insert_ids(row_ids))


def _upsert_by_global_key(batch: RowBatch, index: GlobalIndex, verb: str, suffix: str) -> Result:
    """Upsert one row that can conflict only on the key of `index`.

    On a conflict, execute in the stored row's library.
    """
    context, index_table = batch.context, batch.context.placement.tables[index.table]
    if len(index_table.routing_columns) < len(index.columns):
        raise PlanNotApplicableError(f"global key {index.key} has a column that can't be routed")
    if suffix.strip() and verb != "INSERT INTO":
        raise PlanNotApplicableError(f"ON DUPLICATE KEY UPDATE is combined with {verb}")
    if batch.table.split_key and batch.table.split_key.name not in index.columns:
        raise PlanNotApplicableError(f"the row that conflicts on global key {index.key} may be in another part")
    lookup_keys = batch.get_lookup_keys(index.columns)
    lock = "FOR UPDATE" if suffix.strip() else context.cluster.server_properties.flavor.share_lock_clause
    try:
        with context.open_auxiliary_context(dirty_reads=True) as auxiliary:
            existing = global_indexes.read_entries(auxiliary, index_table, lookup_keys)
        for location in () if context.transaction.branches else existing.values():
            # Only a transaction's first datanode can always commit in one phase, and the entry is only read.
            context.transaction.start_branch(context.placement.get_libraries(batch.table)[location.library].datanode)
        # Upserts queue at the entry. Were they to queue at the row, each would then need a wider lock on it, and
        # wait for that behind the next in the queue.
        conflicts = global_indexes.read_entries(context, index_table, lookup_keys, lock) if existing else {}
        if not conflicts:
            try:
                inserted = insert_batch(batch, InsertOptions(verb, is_upsert=True))
            except UniqueConflictError:
                conflicts = global_indexes.read_entries(context, index_table, lookup_keys, "FOR UPDATE")
            else:
                if inserted.result.rowcount:
                    return report_insert_ids(context, *inserted)
        if not conflicts:
            raise PlanNotApplicableError(f"the row was not inserted, but has no conflict on global key {index.key}")
        writer = BatchWriter(context, batch.table, {})
        locations = list(conflicts.values())
        writer.insert_rows(_fill_missing_id(batch, locations[0]) if suffix.strip() else batch, locations, verb, suffix)
        return writer.flush()[0]
    except IntegrityError:  # The row's parent may be missing, or in another library, yet never be needed.
        raise PlanNotApplicableError("the row violates a constraint, but may not need to be inserted") from None


def _fill_missing_id(batch: RowBatch, conflict: RowLocation) -> RowBatch:
    """Give the one row of `batch` an id that no row has, except possibly the one at `conflict`.

    The library would otherwise generate an id. Another router may be inserting a row with that id at the same moment,
    and the upsert would then update that row.
    """
    table, column = batch.table, batch.table.id_column
    if column is None or not column.auto_increment or batch.get_keys(column.name)[0] is not None:
        return batch
    if column is table.key_column:
        return batch.replace_column(column.name, [conflict.shard_key], [None])
    (new_id,) = batch.context.cluster.ids.generate_ids(table, 1, sync=True)
    return batch.replace_column(column.name, [str(new_id)], [new_id])
