"""INSERT and REPLACE statements whose rows a server must evaluate before the router can route them.

An upsert then runs a second time, on a staging table that holds the stored rows that it conflicts with. That shows only
the final state of each row. Where the intermediate states matter, the rows are split in halves that run in sequence.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from shardsql.codec import json_rows
from shardsql.errors import IntegrityError, build_unsupported_error
from shardsql.execute.context import ExecutionContext
from shardsql.execute.read.gather import gather_inputs
from shardsql.execute.read.selection import GatheredInputs
from shardsql.execute.read.temporary_tables import TemporaryTableSession, open_temporary_table_session
from shardsql.execute.routed_statement import merge_results
from shardsql.execute.write import foreign_keys, stored_rows
from shardsql.execute.write.insert import InsertOptions, UniqueConflictError, insert_batch
from shardsql.execute.write.insert_ids import InsertIds, InsertOutcome, merge_insert_ids, report_insert_ids
from shardsql.execute.write.row_batch import EncodedRow, RowBatch, get_id_column
from shardsql.execute.write.staged_update import apply_changes, apply_skipping_violations
from shardsql.execute.write.staging_table import StagingTable
from shardsql.execute.write.unique_conflicts import lock_conflicting_rows
from shardsql.metadata.catalog import Column, Table, quote_ident, quote_idents
from shardsql.plan.plans import StagedInsert
from shardsql.sql.templates import Template, escape_braces
from shardsql.transport.result import Result

_MAX_UPSERT_ATTEMPTS = 20

_BodyBuilder = Callable[[range], Template]
"""A function that returns a statement's body for a range of its rows."""


class _OrderDependentError(Exception):
    """Raised when the effect of the rows depends on the order in which their keys are checked."""


def execute_staged_insert(context: ExecutionContext, plan: StagedInsert) -> Result:
    """Evaluate the rows of `plan` on a staging table, then insert or upsert them in their libraries."""
    context.fix_timestamp()
    with context.transaction.atomic():
        inputs = gather_inputs(context, plan.gathers)
        with open_temporary_table_session(context) as temp_session:
            statement = _StagedStatement(temp_session, plan, inputs, plan.body)
            if plan.fails_on_duplicate:
                return _insert_evaluated_rows(statement, *statement.evaluate_rows())
            rows = statement.read_rows()
            try:
                parts = [_upsert_with_retry(statement, rows)]
            except _OrderDependentError:
                parts = _upsert_in_halves(statement, *_make_splittable(statement, rows))
    result = merge_results([part.result for part in parts])
    return report_insert_ids(context, result, merge_insert_ids([part.ids for part in parts]))


@dataclass(frozen=True)
class _StagedStatement:
    temp_session: TemporaryTableSession
    plan: StagedInsert
    inputs: GatheredInputs
    body: Template

    def evaluate_rows(self) -> tuple[StagingTable, Result]:
        """Execute the statement on a staging table without keys, which accepts every row, to learn the rows' values."""
        staging = StagingTable(self.temp_session, self.plan.table, keyed=False)
        return staging, self.execute_on_staging(staging, "INSERT IGNORE INTO" if self.plan.ignore else "INSERT INTO")

    def read_rows(self) -> list[EncodedRow]:
        return [*page for page in self.evaluate_rows()[0].read_pages()]

    def execute_on_staging(self, staging: StagingTable, verb: Template, suffix: Template = "") -> Result:
        template = f"{verb} {{target}} {self.body} {suffix}"
        rows = (self.temp_session.context.format_values() or "()") if self.body is self.plan.body else ""
        return self.temp_session.execute(
            self.temp_session.render_sql(template, self.inputs, target=staging.name, rows=rows), {}
        )

    def evaluate_returning(self, rows: list[EncodedRow]) -> Result:
        staging = StagingTable(self.temp_session, self.plan.table, keyed=False)
        staging.load_rows(rows)
        template = f"SELECT {self.plan.returning} FROM {{target}} ORDER BY _row"
        return self.temp_session.execute(self.temp_session.render_sql(template, self.inputs, target=staging.name), {})


@dataclass
class _RowInserter:
    """Inserts one statement's rows in any number of batches, and tracks their ids."""

    context: ExecutionContext
    plan: StagedInsert
    ids: InsertIds = field(default_factory=InsertIds)
    returned_rows: list[EncodedRow] = field(default_factory=list)
    """The rows as they were stored, if the statement has RETURNING."""

    def insert_rows(self, rows: Sequence[EncodedRow], is_upsert: bool = False) -> None:
        table = self.plan.table
        options = InsertOptions(
            returning=f"RETURNING {json_rows.build_table_row_encoder(table)}" if self.plan.returning else ""
        )
        result, ids = insert_batch(
            RowBatch.from_encoded_rows(self.context, table, rows), options._replace(is_upsert=is_upsert)
        )
        self.returned_rows += stored_rows.parse_encoded_rows(self.context, table, [text for (text,) in result.rows])
        self.ids = InsertIds(self.ids.first_generated or ids.first_generated, ids.last_row)


def _insert_evaluated_rows(statement: _StagedStatement, evaluated: StagingTable, result: Result) -> Result:
    temp_session, plan, column = statement.temp_session, statement.plan, statement.plan.table.id_column
    if column and result.rowcount > 1:  # No page may be given an id that a later one names.
        max_id = temp_session.execute_internal(f"SELECT MAX({quote_ident(column.name)}) FROM {evaluated.name}").value
        if isinstance(max_id, int):
            temp_session.context.cluster.ids.record_explicit_id(plan.table, max_id)
    if temp_session.context.effects.insert_id:
        raise build_unsupported_error(
            "LAST_INSERT_ID(expression) in an INSERT across libraries", "call it in a SELECT of its own"
        )
    inserter = _RowInserter(temp_session.context, plan)
    for page in evaluated.read_pages(retained=bool(plan.returning)):
        inserter.insert_rows(page)
    report_insert_ids(temp_session.context, result, inserter.ids)
    return statement.evaluate_returning(inserter.returned_rows) if plan.returning else result


def _make_splittable(statement: _StagedStatement, rows: list[EncodedRow]) -> tuple[_BodyBuilder, range]:
    """Return a function that builds the statement's body for a range of rows, and the range of all rows.

    A source query is not executed again, because it might return its rows in a different order.
    """
    plan, columns = statement.plan, escape_braces(quote_idents(statement.plan.columns))
    if values := plan.rows or [
        escape_braces(f"({','.join(row)})") for row in statement.temp_session.context.rows or ()
    ]:
        return lambda span: f"({columns}) VALUES {','.join(values[span.start : span.stop])}", range(len(values))
    if plan.references_query:
        raise build_unsupported_error(
            f"an INSERT ... SELECT whose rows depend on each other's keys in {plan.table.name},"
            " and whose ON DUPLICATE KEY UPDATE names the query's columns",
            "write VALUES(column) for them, or select each key once",
        )
    source = StagingTable(statement.temp_session, plan.table, keyed=False, name="_selected")
    source.load_rows(rows)
    # Under their own names the columns would be ambiguous in ON DUPLICATE KEY UPDATE.
    aliases = [f"_c{position}" for position in range(len(plan.columns))]
    items = ", ".join(f"{quote_ident(name)} AS {alias}" for name, alias in zip(plan.columns, aliases, strict=True))
    query = escape_braces(f"SELECT {', '.join(aliases)} FROM (SELECT {items}, _row AS _at FROM {source.name}) AS _rows")
    return (
        lambda span: f"({columns}) {query} WHERE _at > {span.start} AND _at <= {span.stop} ORDER BY _at",
        range(len(rows)),
    )


def _upsert_in_halves(statement: _StagedStatement, build_body: _BodyBuilder, rows: range) -> list[InsertOutcome]:
    context, parts = statement.temp_session.context, []
    for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
        context.gathered_bytes, part = 0, replace(statement, body=build_body(half))  # All rows were already counted.
        try:
            parts.append(_upsert_with_retry(part, part.read_rows()))
        except _OrderDependentError:
            parts += _upsert_in_halves(statement, build_body, half)
    return parts


def _upsert_with_retry(statement: _StagedStatement, rows: list[EncodedRow]) -> InsertOutcome:
    """Upsert `rows`, retrying if another writer inserts a conflicting row.

    No gap is locked, or upserts of unrelated keys would deadlock.
    """
    context = statement.temp_session.context
    upsert = _Upsert(statement, rows)
    for _ in range(_MAX_UPSERT_ATTEMPTS):
        gathered_bytes = context.gathered_bytes
        try:
            with context.transaction.atomic():
                return upsert.execute_attempt()
        except UniqueConflictError:
            context.gathered_bytes = gathered_bytes
    raise context.transaction.abort_with_retryable_error("other transactions keep inserting the same keys")


class _Upsert:
    def __init__(self, statement: _StagedStatement, rows: list[EncodedRow]) -> None:
        self._statement, self._plan, self._context = statement, statement.plan, statement.temp_session.context
        self._rows = rows
        self._conflicted_rows: list[EncodedRow] = []
        """Rows that caused an unexpected conflict.

        With RAND() and the like, they differ from the rows first evaluated.
        """
        self._id_column: Column | None = get_id_column(self._plan.table)

    def execute_attempt(self) -> InsertOutcome:
        """Lock the conflicting rows, execute the statement on a staging table with them, and apply the changes."""
        context, plan, table = self._context, self._plan, self._plan.table
        conflicting = lock_conflicting_rows(
            RowBatch.from_encoded_rows(context, table, [*self._rows, *self._conflicted_rows])
        )
        explicit_ids = self._collect_ids([*self._rows, *conflicting])
        # The staging table numbers new rows from above every known id. Real ids replace those.
        first_id = max((value for value in explicit_ids if isinstance(value, int) and value > 0), default=0) + 1
        staging = StagingTable(self._statement.temp_session, table, first_id=first_id)
        staging.load_rows(conflicting)
        suffix = plan.on_duplicate + (
            f" RETURNING {escape_braces(json_rows.build_table_row_encoder(table))}" if plan.returning else ""
        )
        previous_insert_id = context.variables.counters["last_insert_id"]
        result = self._statement.execute_on_staging(staging, plan.verb, suffix)
        deleted, updated, inserted = staging.compute_changes()
        self._require_split_if(
            (plan.needs_intermediate_states and self._has_repeated_writes(result, len(inserted), len(updated)))
            or _has_mutual_references(context, table, deleted, updated, inserted)
        )
        skipped = apply_changes(context, table, deleted, updated, plan.ignore)
        self._require_split_if(skipped > 0)
        self._adjust_row_count(result, len(inserted), skipped)
        inserter, new_rows = _RowInserter(context, plan), self._clear_placeholder_ids(inserted, explicit_ids)
        has_placeholder_ids = new_rows != inserted
        if has_placeholder_ids:
            context.variables.counters["last_insert_id"] = previous_insert_id
        staged_id = 0 if has_placeholder_ids or skipped else result.lastrowid or 0
        all_inserted = self._insert_new_rows(inserter, new_rows, result)
        # A row that was left out is not there for a later one to update.
        self._require_split_if(
            not all_inserted and bool(plan.on_duplicate) and len(self._rows) > len(inserted) + len(updated)
        )
        if plan.returning:
            rows = self._get_returned_rows(result, inserted, inserter) if all_inserted else inserter.returned_rows
            result = self._statement.evaluate_returning(rows)
        return InsertOutcome(result, inserter.ids._replace(last_row=staged_id) if all_inserted else inserter.ids)

    def _require_split_if(self, needed: bool) -> None:
        if needed and len(self._rows) > 1:
            raise _OrderDependentError

    def _has_repeated_writes(self, result: Result, inserted: int, updated: int) -> bool:
        """Return whether the statement wrote any row more than once.

        An upsert counts 1 for a row that it inserts and 2 for one that it changes, unless it has RETURNING.
        """
        if self._plan.on_duplicate and not self._plan.returning:
            return result.rowcount != inserted + 2 * updated
        return not (self._plan.ignore and not self._plan.on_duplicate) and len(self._rows) > inserted + updated

    def _adjust_row_count(self, result: Result, inserted: int, skipped: int) -> None:
        """Correct the row count of `result` for `skipped` rows and for FOUND_ROWS.

        With FOUND_ROWS, which an auxiliary connection lacks, a row that is updated to its existing values counts 1.
        """
        context, changed = self._context, (result.rowcount - inserted) // 2
        result.rowcount -= 2 * skipped
        if context.transaction.found_rows and self._plan.on_duplicate:
            result.rowcount += len(self._rows) - inserted - changed + skipped

    def _insert_new_rows(self, inserter: _RowInserter, rows: list[EncodedRow], result: Result) -> bool:
        """Insert `rows`, and return whether all of them were inserted."""
        context, plan = self._context, self._plan
        try:
            if rows:
                inserter.insert_rows(rows, is_upsert=True)
        except UniqueConflictError:
            self._conflicted_rows += rows
            raise
        except IntegrityError:
            if not plan.ignore:
                raise
            # A row without a parent is not inserted, so it does not block a later row with the same key.
            candidates = rows if plan.on_duplicate else self._rows
            skipped = apply_skipping_violations(context, candidates, inserter.insert_rows)
            result.rowcount += len(candidates) - skipped - len(rows)
            return False
        return True

    def _collect_ids(self, rows: Iterable[EncodedRow]) -> set[json_rows.EncodedValue]:
        if self._id_column is None:
            return set()
        position = self._plan.table.get_position(self._id_column.name)
        unset = {None} if "NO_AUTO_VALUE_ON_ZERO" in self._context.variables.sql_mode else {None, 0}
        return {row[position] for row in rows} - unset

    def _clear_placeholder_ids(
        self, rows: list[EncodedRow], explicit_ids: set[json_rows.EncodedValue]
    ) -> list[EncodedRow]:
        if self._id_column is None:
            return rows
        position = self._plan.table.get_position(self._id_column.name)
        return [row if row[position] in explicit_ids else [*row[:position], None, *row[position + 1 :]] for row in rows]

    def _get_returned_rows(
        self, result: Result, inserted: list[EncodedRow], inserter: _RowInserter
    ) -> list[EncodedRow]:
        rows: list[EncodedRow] = [json.loads(text) for (text,) in result.rows]
        if self._id_column is not None:
            position = self._plan.table.get_position(self._id_column.name)
            real_ids = {
                row[position]: stored[position] for row, stored in zip(inserted, inserter.returned_rows, strict=True)
            }
            for row in rows:
                row[position] = real_ids.get(row[position], row[position])
        return rows


def _has_mutual_references(
    context: ExecutionContext,
    table: Table,
    deleted: list[EncodedRow],
    updated: list[tuple[EncodedRow, EncodedRow]],
    inserted: list[EncodedRow],
) -> bool:
    """Return whether one row's change can create or remove another row's parent.

    A staging table has no foreign keys.
    """

    def find_changed_rows(names: Sequence[str]) -> list[EncodedRow]:
        positions = list(map(table.get_position, names))
        return [new for old, new in updated if any(old[position] != new[position] for position in positions)]

    for key in table.foreign_keys if context.variables.checks_foreign_keys else ():
        if key.parent == table.name:
            parents = foreign_keys.find_parents_in_batch(
                RowBatch.from_encoded_rows(context, table, inserted + find_changed_rows(key.columns)), key
            )
            if (
                deleted
                or find_changed_rows(key.parent_columns)
                or any(parent_index not in (None, position) for position, parent_index in parents.items())
            ):
                return True
    return False
