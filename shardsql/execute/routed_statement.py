"""Executing the user's SQL in one library, or a write in each of several."""

from collections import defaultdict
from collections.abc import Sequence

from shardsql.cluster.pool import NO_SETTINGS, Settings
from shardsql.execute import session_effects
from shardsql.execute.context import ExecutionContext, PlanNotApplicableError
from shardsql.execute.physical_tables import execute_sequentially
from shardsql.execute.routing import (
    LibrarySelection,
    get_part_fields,
    predict_target_library,
    select_libraries,
    uses_global_index,
)
from shardsql.metadata.catalog import quote_ident
from shardsql.observability import scatter_check
from shardsql.plan.plans import DatanodeTarget, LibraryTarget, Route
from shardsql.transaction.dispatcher import INLINE_IN_WHERE
from shardsql.transport.result import Result


def execute_route(context: ExecutionContext, plan: Route, stream: bool) -> Result:
    """Execute `plan` on its target, trying the predicted library first if there is one."""
    target = plan.target
    if target is DatanodeTarget.EVERY:
        if plan.needs_gap_locks:
            require_gap_locks(context)
        return execute_broadcast(context, [context.render_sql(plan.sql)])[0]
    if not isinstance(target, LibraryTarget):
        datanode = context.placement.home if target is DatanodeTarget.HOME else context.transaction.choose_datanode()
        sql = context.render_sql(plan.sql, rows=context.format_values() or "()")
        return session_effects.execute_with_effects(context, datanode, sql, writes=plan.is_write, stream=stream)
    predicted = predict_target_library(context, target, stream) if plan.can_speculate else None
    if predicted is not None:
        result = _execute_in_library(context, plan, target, predicted, stream=False)
        if result.matched_rows:
            return result
        context.library_count = 0  # An id's entry is in the library that it was expected in.
    if context.lock_clause and not context.transaction.is_open and uses_global_index(target.constraint):
        with context.transaction.atomic():  # Or the rows could move between being found and being written.
            return _execute_in_selected(
                context, plan, target, select_libraries(context, target, predicted), stream=False
            )
    selected = select_libraries(context, target, predicted)
    miss_confirmed = selected.numbers == [predicted] and (
        selected.matches_nothing or context.transaction.has_repeatable_reads
    )
    if miss_confirmed and not context.lock_clause and not result.warnings:  # The index lookup cleared its warnings.
        context.library_count += 1
        return result
    return _execute_in_selected(context, plan, target, selected, stream)


def _execute_in_selected(
    context: ExecutionContext, plan: Route, target: LibraryTarget, selected: LibrarySelection, stream: bool
) -> Result:
    if len(selected.numbers) == 1:
        return _execute_in_library(context, plan, target, selected.numbers[0], stream)
    if not plan.can_scatter:
        raise PlanNotApplicableError("the statement selects several libraries, and cannot run in each separately")
    return _execute_in_libraries(context, plan, target, selected)


def _execute_in_library(
    context: ExecutionContext, plan: Route, target: LibraryTarget, number: int, stream: bool
) -> Result:
    datanode, database = context.placement.libraries[target.rule][number]
    if plan.needs_home and datanode != context.placement.home:
        raise PlanNotApplicableError("the statement needs the home datanode, and its library is on another")
    parts, *others = get_part_fields(context, target, [number])[number]
    if others and not plan.can_scatter:
        raise PlanNotApplicableError("the statement selects several parts, and cannot run in each separately")
    if others:
        return _execute_in_libraries(context, plan, target, LibrarySelection([number], {}))
    context.library_count += 1
    sql = context.render_sql(plan.sql, db=quote_ident(database), **parts)
    if plan.ends_with_where and not context.effects:
        return context.dispatcher.execute_single(datanode, sql, plan.is_write, stream, inliner=INLINE_IN_WHERE)
    return session_effects.execute_with_effects(context, datanode, sql, writes=plan.is_write, stream=stream)


def _execute_in_libraries(
    context: ExecutionContext, plan: Route, target: LibraryTarget, selected: LibrarySelection
) -> Result:
    if selected.is_unconstrained:
        scatter_check.check_scatter_allowed(context)
    context.begin_distributed()
    context.strategy = "scatter"
    batches: defaultdict[str, list[str]] = defaultdict(list)
    for number, part_mappings in get_part_fields(context, target, selected.numbers).items():
        datanode, database = context.placement.libraries[target.rule][number]
        literals, fields = (
            selected.get_literals(context, number),
            {**context.variables.counters, "db": quote_ident(database)},
        )
        batches[datanode] += [plan.sql.format(*literals, **fields, **parts) for parts in part_mappings]
    context.library_count += len(selected.numbers)
    with context.transaction.atomic():
        return merge_results([*results for results in execute_sequentially(context, batches, writes=True).values()])


def merge_results(results: Sequence[Result]) -> Result:
    """Merge `results` into one, concatenating their rows and summing their row and warning counts."""
    if len(results) == 1:
        return results[0]
    rows = [*result.rows for result in results]
    count, warnings = sum(result.rowcount for result in results), sum(result.warnings for result in results)
    return Result(count, results[0].lastrowid, warnings, results[0].metadata, rows)


def require_gap_locks(context: ExecutionContext) -> None:
    """Raise PlanNotApplicableError if the isolation level takes no gap locks.

    Without them, another writer could insert a row between the writes to two copies of a broadcast table.
    """
    if context.transaction.isolation_level.startswith("READ"):
        raise PlanNotApplicableError("the isolation level takes no gap locks")


def execute_broadcast(
    context: ExecutionContext, statements: Sequence[str], overrides: Settings = NO_SETTINGS
) -> list[Result]:
    """Execute `statements` on every datanode, and return home's results.

    Home goes first, so writers queue there and reach the other copies in the same order.
    """
    context.fix_timestamp()
    home, *others = (library.datanode for library in context.placement.broadcast_libraries)
    with context.transaction.atomic():
        results = context.dispatcher.execute_batches({home: statements}, writes=True, overrides=overrides)[home]
        if others:
            context.dispatcher.execute_batches(dict.fromkeys(others, statements), writes=True, overrides=overrides)
    return results
