"""Gathering: fetching the rows of a selection as JSON, so that another server can read them."""

from collections.abc import Iterable, Sequence

from shardsql.codec import json_rows
from shardsql.errors import NotSupportedError, build_unsupported_error
from shardsql.execute.context import ExecutionContext, PlanNotApplicableError
from shardsql.execute.read.row_buffer import RowBuffer
from shardsql.execute.read.selection import (
    GatheredInputs,
    UnionBuilder,
    build_library_select,
    build_top_clause,
    execute_selection,
    get_output_types,
    union_all,
)
from shardsql.execute.read.semi_join import build_datanode_filter
from shardsql.execute.routing import LibrarySelection, predict_target_library
from shardsql.metadata.catalog import ColumnType
from shardsql.plan.plans import Gather, LibraryTarget, Selection
from shardsql.plan.query_splitter import BIGINT
from shardsql.sql.templates import Template
from shardsql.transport.result import UNKNOWN_COUNT

_MAX_DISTINCT_BYTES = 2**22


def gather_inputs(context: ExecutionContext, gathers: Sequence[Gather]) -> dict[str, RowBuffer]:
    """Execute `gathers` in order, and return their rows by name."""
    inputs: dict[str, RowBuffer] = {}
    for gather in gathers:
        inputs[gather.name] = (_gather_distinct_count if gather.selection.counts_distinct else _gather_rows)(
            context, gather, inputs
        )
    return inputs


def _gather_rows(context: ExecutionContext, gather: Gather, inputs: GatheredInputs) -> RowBuffer:
    """Execute `gather`, trying the predicted library first.

    Finding rows there confirms the prediction, which saves a write by a global key the index lookup.
    """
    selection = gather.selection
    is_predictable = (
        selection.can_wrap_outputs and selection.lock == context.lock_clause == "FOR UPDATE" and not gather.semi_joins
    )
    if (
        is_predictable
        and isinstance(selection.target, LibraryTarget)
        and (number := predict_target_library(context, selection.target)) is not None
    ):
        buffer = _gather_from_libraries(context, gather, inputs, LibrarySelection([number], {}))
        if buffer.row_count:
            return buffer
    return _gather_from_libraries(context, gather, inputs, None)


def _gather_from_libraries(
    context: ExecutionContext, gather: Gather, inputs: GatheredInputs, selected: LibrarySelection | None
) -> RowBuffer:
    selection = gather.selection
    types = get_output_types(context, selection, inputs)
    buffer = RowBuffer(gather, types)
    filters = {
        semi_join: condition
        for semi_join in gather.semi_joins
        if (condition := build_datanode_filter(context, semi_join, inputs[semi_join.gather], selection))
    }
    semi_joins = [semi_join for semi_join in gather.semi_joins if semi_join not in filters]
    branch, wrap = _build_encoding_query(context, selection, types, " AND ".join(filters.values()))
    # The combine step uses the same settings, so the connection need not change them again.
    settings = context.variables.get_fragment_settings(grouped=True)
    results = execute_selection(
        context, selection, branch, wrap, inputs, semi_joins, stream=True, selected=selected, settings=settings
    )
    for block in (block for result in results for block in context.dispatcher.monitor_stream(result.iter_blocks())):
        try:
            _buffer_rows(context, buffer, [row[0] for row in block])
        except NotSupportedError, PlanNotApplicableError:
            context.dispatcher.cancel_statement()
            raise
    return buffer


def _buffer_rows(context: ExecutionContext, buffer: RowBuffer, rows: list[str]) -> None:
    table = buffer.gather.description
    if None in rows:
        raise build_unsupported_error(
            f"gathering a row of {table} that is larger than max_allowed_packet", "leave its large columns out"
        )
    if rows:
        context.gathered_bytes += buffer.add_rows(rows)
    context.require_typed_json(buffer.sql_values)
    if context.gathered_bytes > (limit := context.cluster.schema.gather_limit):
        raise build_unsupported_error(
            f"a statement that gathers more than {limit / 2**20:g} MB (here from {table})",
            "filter more, join on the shard key, or raise gather_limit in schema.yaml",
        )


def _gather_distinct_count(context: ExecutionContext, gather: Gather, inputs: GatheredInputs) -> RowBuffer:
    """Return one row with the number of distinct integers in the selection.

    Each datanode sends its own as one string.
    """
    selection = gather.selection
    branch = build_library_select(selection, [selection.outputs[0].sql], "GROUP BY 1" if selection.groups else "")
    max_bytes = min(
        _MAX_DISTINCT_BYTES, context.cluster.server_properties.max_packet // 2, context.cluster.schema.gather_limit
    )
    settings = {**context.variables.get_fragment_settings(grouped=True), "group_concat_max_len": str(max_bytes)}

    def build_group_concat(branches: Sequence[str]) -> str:
        return f"SELECT GROUP_CONCAT(_c0) FROM ({' UNION '.join(branches)}) AS u"

    values: set[str] = set()
    for result in execute_selection(
        context, selection, branch, build_group_concat, inputs, gather.semi_joins, settings=settings
    ):
        if len(result.value or "") >= max_bytes - 32:
            raise PlanNotApplicableError(f"the distinct values of {gather.description} may exceed {max_bytes} bytes")
        values.update(result.value.split(",") if result.value else ())
    buffer = RowBuffer(gather, (BIGINT,))
    buffer.add_rows([f"[{len(values)}]"])
    return buffer


def _build_encoding_query(
    context: ExecutionContext, selection: Selection, types: tuple[ColumnType, ...], filter_sql: str
) -> tuple[Template, UnionBuilder]:
    """Return a library's statement and a datanode's UNION builder, which together return each row as one JSON array."""
    outputs = selection.outputs

    def build_encoder(values: Iterable[str]) -> str:
        return json_rows.build_row_encoder(list(zip(types, values, strict=True)), context.typed_json)

    # A JSON document is evaluated several times, so an expression for one must become a column first.
    computes_json = any(json_rows.is_typed_json(column) for column, o in zip(types, outputs, strict=True) if not o.type)
    if selection.can_wrap_outputs and not (filter_sql or computes_json):
        return (
            f"{selection.options}{build_encoder(f'({o.sql})' for o in outputs)} {selection.body} {selection.lock}",
            union_all,
        )
    branch, clauses = _build_merging_query(context, selection, types)
    # The LIMIT keeps the server from copying the condition into each branch.
    suffix = f" LIMIT {UNKNOWN_COUNT}) AS u WHERE {filter_sql}" if filter_sql else f") AS u {clauses}"
    merged = [f"{output.merge_function}(_c{position})" for position, output in enumerate(outputs)]
    prefix = f"SELECT {build_encoder(merged)} FROM ("
    if computes_json and selection.groups is not None:
        aliased = ", ".join(f"{value} AS _m{position}" for position, value in enumerate(merged))
        prefix, suffix = (
            f"SELECT {build_encoder(f'_m{position}' for position in range(len(merged)))} FROM (SELECT {aliased} FROM (",
            f"{suffix}) AS m",
        )
    return branch, lambda branches: prefix + union_all(branches) + suffix


def _build_merging_query(
    context: ExecutionContext, selection: Selection, types: tuple[ColumnType, ...]
) -> tuple[Template, str]:
    """Return a library's statement, and the clauses with which a datanode merges its libraries' rows."""
    items = [output.sql for output in selection.outputs]
    if selection.groups is None:
        # UNION ALL turns an ENUM into text, which sorts another way.
        sortable = not any(types[position].kind in ("enum", "set") for position, _ in selection.order)
        top_clause = build_top_clause(context, selection) if selection.limit else ""
        return build_library_select(selection, items, top_clause), top_clause if sortable else ""
    items += [term for term in selection.groups if term not in items]
    terms = ", ".join(f"_c{items.index(term)}" for term in selection.groups)
    # A library with no rows must not return its NULLs as a group's values.
    clauses = f"GROUP BY {terms} ORDER BY NULL" if terms else "HAVING COUNT(*) > 0"
    return build_library_select(selection, items, clauses), clauses
