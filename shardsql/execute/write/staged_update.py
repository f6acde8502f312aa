"""UPDATE and DELETE statements that libraries can't execute independently.

The rows that the statement may affect are locked and copied to a staging table with the same definition. The user's
statement runs there, so a server determines every value, error and count. The differences are then applied. An UPDATE
that only stores plain literals needs no staging table.
"""

from collections.abc import Callable, Sequence

from shardsql.cluster.key_normalizer import coerce_to_column
from shardsql.codec.json_rows import EncodedValue
from shardsql.errors import IntegrityError
from shardsql.execute.context import ExecutionContext
from shardsql.execute.read.gather import gather_inputs
from shardsql.execute.read.selection import GatheredInputs
from shardsql.execute.read.temporary_tables import open_temporary_table_session
from shardsql.execute.write import row_changes
from shardsql.execute.write.row_batch import EncodedRow
from shardsql.execute.write.staging_table import StagingTable
from shardsql.metadata.catalog import Table
from shardsql.plan.plans import StagedWrite
from shardsql.transport.result import Result


def execute_staged(context: ExecutionContext, plan: StagedWrite) -> Result:
    """Execute the UPDATE or DELETE in `plan` on staging tables, and apply the resulting changes to the libraries."""
    constants = _encode_constants(context, plan)
    if plan.sql is not None and not constants:
        context.fix_timestamp()
    with context.transaction.atomic():
        inputs = gather_inputs(context, plan.gathers)
        rows = {
            name: [row[: len(table.columns) + 1] for row in inputs[name].read_rows()] for table, name in plan.targets
        }
        if plan.row_order_sql and len(target_rows := rows[plan.targets[0][1]]) > 1:
            target_rows[:] = _sort_target_rows(context, plan, inputs, target_rows)
        if plan.sql is None:
            ((table, name),) = plan.targets
            skipped = apply_changes(context, table, rows[name], [], plan.ignore)
            return Result(len(rows[name]) - skipped, warnings=skipped)
        if constants:
            ((table, name),) = plan.targets
            return _update_with_constants(context, table, rows[name], constants)
        with open_temporary_table_session(context) as temp_session:
            staging_tables = {name: StagingTable(temp_session, table) for table, name in plan.targets}
            for name, staging in staging_tables.items():
                staging.load_rows(rows[name])
            names = {name: staging.name for name, staging in staging_tables.items()}
            result = temp_session.execute(temp_session.render_sql(plan.sql, inputs, **names), {})
            if context.transaction.found_rows:
                result.rowcount = result.matched_rows  # An auxiliary connection counts only changed rows.
            differences = {staging.table.name: staging.compute_changes() for staging in staging_tables.values()}
        for table in _sort_children_first([table for table, _ in plan.targets]):
            deleted, updated, _ = differences[table.name]
            skipped = apply_changes(context, table, deleted, updated, plan.ignore)
            result.warnings += skipped
            # Without FOUND_ROWS an UPDATE counts the rows changed; with it, also those that IGNORE left alone.
            result.rowcount -= skipped if deleted or not context.transaction.found_rows else 0
    return result


def _sort_target_rows(
    context: ExecutionContext, plan: StagedWrite, inputs: GatheredInputs, rows: list[EncodedRow]
) -> list[EncodedRow]:
    with open_temporary_table_session(context) as temp_session:
        staging = StagingTable(temp_session, plan.targets[0][0])
        staging.load_rows(rows)
        sql = temp_session.render_sql(plan.row_order_sql, inputs, target=staging.name)
        return [
            rows[number - 1]
            for (number,) in temp_session.execute(sql, context.variables.get_fragment_settings(grouped=False)).rows
        ]


def _encode_constants(context: ExecutionContext, plan: StagedWrite) -> dict[int, EncodedValue]:
    """Return the encoded constants of `plan` by column position, or {} if only a server can convert one of them."""
    table, constants = plan.targets[0][0], dict[int, EncodedValue]()
    for name, literal in plan.constants:
        column, value = table.get_column(name), context.variables.lexer.decode_literal(context.render_sql(literal))
        encoded = coerce_to_column(column.type, value, for_insert=True)
        is_simple = column.type.kind in ("integer", "text") and isinstance(encoded, int | str)
        # Under EMPTY_STRING_IS_NULL even '' is converted, to NULL.
        if encoded == "" or not (is_simple or (encoded is None and column.nullable)):
            return {}
        assert isinstance(encoded, EncodedValue)
        constants[table.get_position(name)] = encoded
    return constants


def _update_with_constants(
    context: ExecutionContext, table: Table, rows: list[EncodedRow], constants: dict[int, EncodedValue]
) -> Result:
    changed_rows = [row for row in rows if any(row[position] != encoded for position, encoded in constants.items())]
    row_changes.update_rows(
        context,
        table,
        changed_rows,
        [[constants.get(position, encoded) for position, encoded in enumerate(row)] for row in changed_rows],
    )
    summary = b"Rows matched: %d  Changed: %d  Warnings: 0" % (len(rows), len(changed_rows))
    return Result(len(rows if context.transaction.found_rows else changed_rows), info=bytes([len(summary)]) + summary)


def _sort_children_first(tables: list[Table]) -> list[Table]:
    """Sort `tables` with children before their parents.

    Otherwise a cascade from one target would change rows of another that have already been read.
    """
    names = {table.name for table in tables}
    ordered: list[Table] = []
    while tables:
        parents = {key.parent for table in tables for key in table.foreign_keys if key.parent != table.name} & names
        ordered.append(next((table for table in tables if table.name not in parents), tables[0]))
        tables = [table for table in tables if table is not ordered[-1]]
    return ordered


def apply_changes(
    context: ExecutionContext,
    table: Table,
    deleted: list[EncodedRow],
    updated: list[tuple[EncodedRow, EncodedRow]],
    ignore: bool,
) -> int:
    """Apply `deleted` and `updated` to `table`, and return the number of rows skipped because of `ignore`."""

    def update_pairs(pairs: Sequence[tuple[EncodedRow, EncodedRow]]) -> None:
        row_changes.update_rows(context, table, [old for old, _ in pairs], [new for _, new in pairs])

    if ignore:
        return apply_skipping_violations(
            context, deleted, lambda rows: row_changes.delete_rows(context, table, rows)
        ) + apply_skipping_violations(context, updated, update_pairs)
    row_changes.delete_rows(context, table, deleted)
    update_pairs(updated)
    return 0


def apply_skipping_violations[T](
    context: ExecutionContext, rows: Sequence[T], apply_rows: Callable[[Sequence[T]], object]
) -> int:
    """Call `apply_rows` on `rows`, bisecting to skip those that violate a constraint, and return the number skipped.

    This implements IGNORE for the keys that a staging table can't check.
    """
    if not rows:
        return 0
    try:
        with context.transaction.atomic():
            apply_rows(rows)
    except IntegrityError:
        half = len(rows) // 2
        return (
            apply_skipping_violations(context, rows[:half], apply_rows)
            + apply_skipping_violations(context, rows[half:], apply_rows)
            if half
            else 1
        )
    return 0
