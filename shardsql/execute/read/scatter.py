"""Reads that each library executes on its own rows. Python only concatenates or merges them, and applies LIMIT."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from shardsql.codec import json_rows
from shardsql.execute.context import ExecutionContext, PlanNotApplicableError
from shardsql.execute.read import merge_sort
from shardsql.execute.read.gather import gather_inputs
from shardsql.execute.read.selection import (
    GatheredInputs,
    build_library_select,
    build_order_limit,
    evaluate_limit,
    execute_selection,
    get_output_types,
    locate_selection,
    union_all,
)
from shardsql.execute.routing import LibrarySelection
from shardsql.metadata.catalog import ColumnType
from shardsql.plan.plans import Output, RowLimit, Scatter, Selection, SkipLockedPlan
from shardsql.plan.query_splitter import BIGINT
from shardsql.sql.templates import Template, escape_braces, split_at_field
from shardsql.transport.result import UNKNOWN_COUNT, Result, Row

_BY_ORDINAL = "{1}"
_KEYS_FIRST_MIN_LIBRARIES, _KEYS_FIRST_MAX_ROWS = 4, 200
"""The minimum libraries per datanode, and maximum rows, for which a second round trip saves more than it costs."""
_PYTHON_SORTABLE_KINDS = ("integer", "decimal", "date", "datetime", "time", "year", "binary")
# Weights of one level, which padding extends as the server does; or a collation that doesn't pad.
_PAD_SPACE_COLLATIONS = ("_general_ci", "_unicode_ci", "_unicode_520_ci", "_swedish_ci", "_uca1400_ai_ci", "_bin")


def execute_scatter(context: ExecutionContext, plan: Scatter, stream: bool) -> Result:
    """Execute `plan` in its libraries, and merge their rows."""
    inputs = gather_inputs(context, plan.gathers)
    selection, limit, width = plan.selection, context.variables.select_limit, len(plan.labels)
    if selection.limit is None and limit is not None:
        selection = replace(selection, limit=RowLimit(str(limit)))
    selected, result = locate_selection(context, selection), None
    min_libraries = _KEYS_FIRST_MIN_LIBRARIES * len(context.placement.datanodes)
    if plan.skip_locked:
        result = _execute_skip_locked(context, plan.selection, plan.skip_locked, inputs)
    elif plan.indexed_order and selected and len(selected.numbers) >= min_libraries:
        result = _fetch_keys_first(context, selection, inputs, selected)
    result = result or _fetch_and_merge(context, selection, inputs, stream, plan.selection, selected)
    assert result.metadata is not None
    if len(result.metadata.fields) > width:
        result.metadata = result.metadata.take_columns(width)
        if result.stream:
            result.stream = ([row[:width] for row in block] for block in result.stream)
        else:
            result.rows = [row[:width] for row in result.rows]
    return result


def _fetch_and_merge(
    context: ExecutionContext,
    selection: Selection,
    inputs: GatheredInputs,
    stream: bool = False,
    types_from: Selection | None = None,
    selected: LibrarySelection | None = None,
) -> Result:
    """Return the merged rows of `selection`: its outputs, followed by any extra values that Python sorted by."""
    items = [output.sql for output in selection.outputs]
    keys: list[merge_sort.SortKey] = []
    order, text_keys = [], []
    for position, descending in selection.order:
        column = (
            selection.outputs[position].type or get_output_types(context, types_from or selection, inputs)[position]
        )
        if column.kind == "text":
            text_keys.append((len(keys), position, _get_padding_weight(context, column)))
        elif surrogate := _build_sort_surrogate(column, f"({items[position]})"):
            position = len(items)  # noqa: PLW2901 (the surrogate replaces the term)
            items.append(surrogate)
        order.append((position, descending))
        keys.append(merge_sort.SortKey(position, descending))
    for weight_position, (term, _, padding) in enumerate(text_keys, len(items)):
        keys[term] = merge_sort.SortKey(weight_position, keys[term].descending, padding)
    if not text_keys:
        items = _collapse_to_star(context, items, selection.star_columns)
    page = evaluate_limit(context, selection)
    # In its own library a row is sorted by the column itself, so that an index can serve.
    top_clause = build_order_limit(selection.order, page, _BY_ORDINAL) if page else ""
    branch, clauses = (
        build_library_select(selection, items, top_clause, bool(text_keys)),
        build_order_limit(order, page, _BY_ORDINAL),
    )

    def build_union(branches: Sequence[str]) -> str:
        if not text_keys:
            return branches[0] if page and len(branches) == 1 else f"{union_all(branches)} {clauses}"
        weights = "".join(f", WEIGHT_STRING(_c{position})" for _, position, _ in text_keys)
        return f"SELECT u.*{weights} FROM ({union_all(branches)}) AS u {clauses}"

    return _merge_sorted_results(
        context,
        execute_selection(context, selection, branch, build_union, inputs, stream=stream, selected=selected),
        keys,
        page,
        stream,
    )


def _collapse_to_star(context: ExecutionContext, items: list[Template], star: tuple[Template, ...]) -> list[Template]:
    """Replace the leading `items` with `*` if they equal `star`. A server expands `*` faster than it parses the names.

    Only a transaction holds its guard, and with it the column order, until the statement has run.
    """
    if star and context.uses_guards and context.transaction.is_open and tuple(items[: len(star)]) == star:
        return ["*", *items[len(star) :]]
    return items


def _merge_sorted_results(
    context: ExecutionContext,
    results: Sequence[Result],
    keys: Sequence[merge_sort.SortKey],
    page: tuple[int, int] | None,
    stream: bool,
) -> Result:
    metadata, warnings = results[0].metadata, sum([result.warnings for result in results])
    needs_sort = keys and len(results) > 1
    if stream:
        streams = [context.dispatcher.monitor_stream(result.iter_blocks()) for result in results]
        blocks = merge_sort.merge_streams(streams, keys) if needs_sort else itertools.chain(*streams)
        return Result(
            UNKNOWN_COUNT, None, warnings, metadata, stream=merge_sort.apply_limit(blocks, *page) if page else blocks
        )
    rows: list[Row] = []
    for result in results:
        rows += result.rows
    if needs_sort:
        merge_sort.sort_rows(rows, keys)
    if page:
        rows = rows[page[0] : sum(page)]
    return Result(len(rows), None, warnings, metadata, rows)


def _fetch_keys_first(
    context: ExecutionContext, selection: Selection, inputs: GatheredInputs, selected: LibrarySelection
) -> Result | None:
    """Execute ORDER BY k LIMIT n by reading the first n keys from the indexes, then querying only their libraries.

    Asked for whole rows, a server sorts a small table instead of using its index. Return None if the rows changed
    between the two queries, or n is too large.
    """
    offset, count = evaluate_limit(context, selection) or (0, 0)
    if not count or offset + count > _KEYS_FIRST_MAX_ROWS:
        return None
    page, terms = RowLimit(str(offset + count)), [selection.outputs[position] for position, _ in selection.order]
    order = tuple(enumerate(descending for _, descending in selection.order))
    key_selection = replace(selection, outputs=(*terms, Output("{library}", BIGINT)), order=order, limit=page)
    keys = _fetch_and_merge(context, key_selection, inputs, selected=selected).rows
    is_full_page, body = len(keys) == offset + count, selection.body
    if is_full_page and (last := keys[-1][0]) is not None and not isinstance(last, str):
        first, bound = terms[0].sql, context.variables.escaper.format_literal(last)
        body = _add_condition(
            body, f"{first} >= {bound}" if order[0][1] else f"({first} <= {bound} OR {first} IS NULL)"
        )
    matching = selected._replace(numbers=sorted({key[-1] for key in keys}) or selected.numbers[:1])
    result = _fetch_and_merge(context, replace(selection, body=body, limit=page), inputs, selected=matching)
    if len(result.rows) != len(keys):
        return None
    if keys and tuple(result.rows[-1][position] for position, _ in selection.order) != keys[-1][:-1]:
        return None
    result.rows = result.rows[offset:]
    result.rowcount = len(result.rows)
    return result


def _add_condition(body: Template, condition: Template) -> Template:
    return f" AND {condition}{{reduce}}".join(split_at_field(body, "reduce"))


def _build_sort_surrogate(column: ColumnType, sql: Template) -> Template | None:
    """Return an expression that Python sorts as the server sorts `sql`, or None if the value itself sorts correctly."""
    kind = column.kind
    if kind in _PYTHON_SORTABLE_KINDS or column.sql == "double":
        return None
    if kind in ("enum", "set", "bit"):
        return f"CAST({sql} + 0 AS UNSIGNED)"
    if kind in ("float", "timestamp"):
        return f"{sql} + 0e0" if kind == "float" else f"UNIX_TIMESTAMP({sql})"
    raise PlanNotApplicableError(f"only a server can sort values of type {column.sql}")


def _get_padding_weight(context: ExecutionContext, column: ColumnType) -> bytes:
    """Return the padding that makes the collation weights of `column` sort as its text does."""
    collation = column.collation or ""
    if "_0900_" in collation:
        return b""
    if collation.endswith(_PAD_SPACE_COLLATIONS) and "nopad" not in collation:
        return context.cluster.key_normalizer.get_space_weight(column)
    raise PlanNotApplicableError(f"only a server can sort text with collation {collation}")


def _execute_skip_locked(
    context: ExecutionContext, selection: Selection, plan: SkipLockedPlan, inputs: GatheredInputs
) -> Result | None:
    """Execute a job queue's SKIP LOCKED ... LIMIT n: read the order without locks, then lock rows until n are locked.

    Locking each library's first n rows would hide jobs from the other workers.
    """
    offset, count = evaluate_limit(context, selection) or (0, 0)
    if offset or not count or any(branch.has_writes for branch in context.transaction.branches.values()):
        return None
    types = [output.type for output in plan.identity if output.type]
    identity = tuple(
        Output(json_rows.build_value_encoder(column, output.sql), column)
        for column, output in zip(types, plan.identity, strict=True)
    )
    columns = ", ".join(output.sql for output in plan.identity)
    tried: set[Row] = set()
    result, scan_limit = None, 4 * count + 16
    while True:
        key_selection = replace(
            selection, outputs=(*selection.outputs, *identity), lock="", limit=RowLimit(str(scan_limit))
        )
        with context.open_auxiliary_context() as auxiliary:
            candidates = [
                row[len(selection.outputs) :][: len(identity)]
                for row in _fetch_and_merge(auxiliary, key_selection, inputs).rows
            ]
        pending = [row for row in candidates if row not in tried]
        while pending and (needed := count - len(result.rows if result else ())):
            batch, pending = pending[:needed], pending[needed:]
            tried.update(batch)
            values = ", ".join(
                f"({', '.join(map(json_rows.format_literal, types, row, strict=True))})" for row in batch
            )
            body = _add_condition(plan.body, f"({columns}) IN ({escape_braces(values)})")
            # With ORDER BY and LIMIT the server might walk an index, locking rows on its way.
            locked = _fetch_and_merge(context, replace(selection, body=body, limit=None), inputs, types_from=selection)
            rows = [*(result.rows if result else ()), *locked.rows]
            result = Result(len(rows), None, 0, locked.metadata, rows)
        if len(candidates) < scan_limit or (result and len(result.rows) == count):
            return result
        scan_limit *= 4
