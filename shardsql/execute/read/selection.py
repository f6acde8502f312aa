"""Executing a selection in its libraries: one UNION ALL for each datanode, with all datanodes running concurrently."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from shardsql.cluster.pool import Settings
from shardsql.codec import json_rows
from shardsql.error_codes import ER_PARSE_ERROR
from shardsql.errors import ProgrammingError
from shardsql.execute.context import ExecutionContext, PlanNotApplicableError
from shardsql.execute.physical_tables import split_into_chunks
from shardsql.execute.read.row_buffer import RowBuffer
from shardsql.execute.read.semi_join import add_library_filters
from shardsql.execute.routing import LibrarySelection, get_part_fields, select_libraries
from shardsql.metadata.catalog import ColumnType, quote_ident
from shardsql.metadata.placement import Library
from shardsql.observability import scatter_check
from shardsql.plan.plans import DatanodeTarget, LibraryTarget, Selection, SemiJoinFilter
from shardsql.sql.templates import Template, split_at_field
from shardsql.transport.result import UNKNOWN_COUNT, Result

_MAX_UNION_BRANCHES = 256
_DATE_KINDS = ("date", "datetime")
_MAX_REPLICATED_BYTES = 2**23

GatheredInputs = Mapping[str, RowBuffer]
UnionBuilder = Callable[[Sequence[str]], str]
"""A function that builds a datanode's statement from the statements of its libraries."""
union_all: UnionBuilder = " UNION ALL ".join
_UnionBranches = dict[str, list[str]]
"""For each datanode, the statements of its libraries."""


def build_library_select(
    selection: Selection, items: Sequence[Template], clauses: str, aliased: bool = True
) -> Template:
    """Build the template that selects `items` from `selection` in one library, followed by `clauses`."""
    if aliased or selection.grouped:
        items = [f"{item} AS _c{position}" for position, item in enumerate(items)]
    return f"{selection.options}{','.join(items)} {selection.body} {clauses} {selection.lock}"


def evaluate_limit(context: ExecutionContext, selection: Selection) -> tuple[int, int] | None:
    """Return the (offset, count) of the LIMIT of `selection`, or None if it has none."""
    if selection.limit is None:
        return None
    offset, count = context.render_sql(selection.limit.offset), context.render_sql(selection.limit.count)
    for number in (offset, count):  # The plan may have been cached for a statement with valid numbers.
        if not (number.isdigit() and len(number) <= 20 and int(number) <= UNKNOWN_COUNT):
            raise ProgrammingError(
                ER_PARSE_ERROR, f"You have an error in your SQL syntax; LIMIT cannot take {number[:80]}"
            )
    return int(offset), int(count)


def build_top_clause(context: ExecutionContext, selection: Selection) -> str:
    return build_order_limit(selection.order, evaluate_limit(context, selection))


def build_order_limit(order: Sequence[tuple[int, bool]], page: tuple[int, int] | None, term: str = "_c{0}") -> str:
    """Build the ORDER BY and LIMIT for `order` and `page`.

    `term` is formatted with an output's position and ordinal.
    """
    terms = ", ".join([term.format(position, position + 1) + " DESC" * descending for position, descending in order])
    return (f"ORDER BY {terms}" if terms else "") + (f" LIMIT {min(sum(page), UNKNOWN_COUNT)}" if page else "")


def get_output_types(context: ExecutionContext, selection: Selection, inputs: GatheredInputs) -> tuple[ColumnType, ...]:
    """Return the output types of `selection`: from the catalog for columns, and from a cached probe for expressions."""
    catalog_types = tuple(output.type for output in selection.outputs if output.type)
    if len(catalog_types) == len(selection.outputs):
        return catalog_types
    key = (selection, context.variables.fingerprint)
    if key not in context.selection_types:
        number, (datanode, database) = _list_libraries(context, selection, LibrarySelection([0], {}))[0]
        inner = build_library_select(selection, [output.sql for output in selection.outputs], "LIMIT 0")
        collations = "".join(f", COLLATION(_c{position})" for position in range(len(selection.outputs)))
        probe = f"SELECT u.*{collations} FROM (SELECT 1) AS one LEFT JOIN ({inner}) AS u ON TRUE"
        prefix, names = _build_replicated_inputs(context, selection, inputs, empty=True)
        names |= get_part_fields(context, selection.target, [number])[number][0]
        sql = prefix + context.render_sql(probe, db=quote_ident(database), library=number, reduce=" AND FALSE", **names)
        result = context.dispatcher.execute_single(
            datanode, sql, overrides=context.variables.get_fragment_settings(grouped=True)
        )
        assert result.metadata is not None
        described = zip(
            selection.outputs, result.metadata.fields, result.rows[0][len(selection.outputs) :], strict=False
        )
        if len(context.selection_types) > 64:
            context.selection_types.clear()
        context.selection_types[key] = tuple(
            output.type or json_rows.infer_column_type(column, collation) for output, column, collation in described
        )
    return context.selection_types[key]


def _build_replicated_inputs(
    context: ExecutionContext, selection: Selection, inputs: GatheredInputs, empty: bool = False
) -> tuple[str, dict[str, str]]:
    """Build a WITH clause that sends gathered rows once per datanode, and return it with the names that it defines."""
    if not selection.replicated:
        return "", {}
    buffers = [inputs[name] for name in selection.replicated]
    max_bytes = min(_MAX_REPLICATED_BYTES, context.cluster.server_properties.max_packet // 3)
    if (byte_count := sum(buffer.byte_count for buffer in buffers)) > max_bytes:
        raise PlanNotApplicableError(f"the replicated rows have {byte_count} bytes, and the limit is {max_bytes}")
    if not all(buffer.can_inline(context) for buffer in buffers):
        raise PlanNotApplicableError("JSON_TABLE can't reproduce a value of the replicated rows")
    tables = ", ".join(f"_{buffer.gather.name} AS {buffer.build_inline_query(context, empty)}" for buffer in buffers)
    return f"WITH {tables} ", {name: f"_{name}" for name in selection.replicated}


def _list_libraries(
    context: ExecutionContext, selection: Selection, selected: LibrarySelection | None
) -> list[tuple[int, Library]]:
    target, placement = selection.target, context.placement
    if isinstance(target, LibraryTarget):
        assert selected is not None
        libraries = placement.libraries[target.rule]
        return [(number, libraries[number]) for number in selected.numbers]
    anywhere = target is DatanodeTarget.ANY and not selection.lock
    return [(0, Library(context.transaction.choose_datanode() if anywhere else placement.home, placement.name))]


def locate_selection(context: ExecutionContext, selection: Selection) -> LibrarySelection | None:
    return select_libraries(context, selection.target) if isinstance(selection.target, LibraryTarget) else None


def execute_selection(
    context: ExecutionContext,
    selection: Selection,
    branch: Template,
    wrap: UnionBuilder,
    inputs: GatheredInputs,
    semi_joins: Sequence[SemiJoinFilter] = (),
    *,
    stream: bool = False,
    selected: LibrarySelection | None = None,
    settings: Settings | None = None,
) -> list[Result]:
    """Execute `branch` in the libraries of `selection`, or only in `selected`, and return the datanodes' results."""
    prefix, names = _build_replicated_inputs(context, selection, inputs)
    selected = selected or locate_selection(context, selection)
    target = selection.target
    if isinstance(target, LibraryTarget) and selected and not (semi_joins or selected.in_lists or target.parts):
        _record_library_count(context, len(selected.numbers), selected.is_unconstrained)
        branches = _render_uniform_branches(
            context,
            f"({branch})",
            _group_by_datanode(context.placement.libraries[target.rule], *selected.numbers),
            names,
        )
    else:
        branches = _render_custom_branches(
            context, selection, f"({branch})", selected, names, inputs=inputs, semi_joins=semi_joins
        )
    # Only a datanode's last statement can stream, so a stream is divided only where it must be.
    max_count, max_characters = (
        UNKNOWN_COUNT if stream else _MAX_UNION_BRANCHES,
        context.cluster.server_properties.max_packet // 8,
    )
    batches = {
        name: [prefix + wrap(group) for group in split_into_chunks(statements, max_count, max_characters)]
        for name, statements in branches.items()
    }
    if settings is None:
        settings = context.variables.get_fragment_settings(grouped=selection.grouped or bool(selection.replicated))
    if context.allow_invalid_dates and any(o.type is None or o.type.kind in _DATE_KINDS for o in selection.outputs):
        settings = context.relax_date_checks(settings)
    results = context.dispatcher.execute_batches(batches, stream=stream, overrides=settings)
    return [*group for group in results.values()]


def _record_library_count(context: ExecutionContext, count: int, is_unconstrained: bool) -> None:
    if is_unconstrained and count > 1:
        scatter_check.check_scatter_allowed(context)
    context.library_count += count


@functools.lru_cache(maxsize=64)
def _group_by_datanode(libraries: tuple[Library, ...], *numbers: int) -> dict[str, dict[str, str]]:
    """Group the libraries in `numbers` by datanode, mapping each number to its database name, both as SQL."""
    grouped: dict[str, dict[str, str]] = {}
    for number in numbers:
        datanode, database = libraries[number]
        grouped.setdefault(datanode, {})[str(number)] = quote_ident(database)
    return grouped


def _render_uniform_branches(
    context: ExecutionContext, branch: Template, libraries: dict[str, dict[str, str]], names: dict[str, str]
) -> _UnionBranches:
    """Render `branch` for each of `libraries` when only the library differs, formatting the rest once."""
    literals, fields = context.literals, {"reduce": "", **context.variables.counters, **names}
    fragments = [
        [piece.format(*literals, **fields) for piece in split_at_field(part, "db")]
        for part in split_at_field(branch, "library")
    ]
    if len(fragments) == 1:
        return {
            datanode: [db.join(fragments[0]) for db in databases.values()] for datanode, databases in libraries.items()
        }
    return {
        datanode: [number.join(map(db.join, fragments)) for number, db in databases.items()]
        for datanode, databases in libraries.items()
    }


def _render_custom_branches(
    context: ExecutionContext,
    selection: Selection,
    branch: Template,
    selected: LibrarySelection | None,
    names: dict[str, str],
    *,
    inputs: GatheredInputs,
    semi_joins: Sequence[SemiJoinFilter],
) -> _UnionBranches:
    """Render `branch` separately for each library, with its own IN lists, semi-join filters and part names."""
    libraries = _list_libraries(context, selection, selected)
    conditions = dict.fromkeys([number for number, _ in libraries], "")
    for semi_join in semi_joins:
        conditions = add_library_filters(context, semi_join, inputs[semi_join.gather], conditions, selection)
    # Keys that a semi-join has partitioned give each library a condition of its own.
    is_uniform = len(conditions) == len(libraries) and len(set(conditions.values())) == 1
    _record_library_count(context, len(conditions), bool(selected and selected.is_unconstrained) and is_uniform)
    part_mappings, branches = get_part_fields(context, selection.target, conditions), defaultdict(list)
    for number, (datanode, database) in libraries:
        if number in conditions:
            literals = selected.get_literals(context, number) if selected else context.literals
            fields = {"db": quote_ident(database), "library": number, "reduce": conditions[number], **names}
            for parts in part_mappings[number]:
                branches[datanode].append(branch.format(*literals, **context.variables.counters, **fields, **parts))
    return branches
