"""Splitting a SELECT whose groups, windows or DISTINCT span libraries, so that one server must finish it.

Partial aggregates: `SELECT g, AVG(x) FROM t GROUP BY g` -> g, SUM(x), COUNT(x) in each; then SUM(s) / SUM(n).

Rows only: `SELECT GROUP_CONCAT(x) FROM t WHERE c` -> x, where c, in each; the rest runs over those rows.
"""

from dataclasses import replace

from shardsql.plan.averages import AverageAnalyzer
from shardsql.plan.blocks import ColumnRef, SelectedColumn
from shardsql.plan.plans import Output, Selection
from shardsql.plan.predicates import find_calls, find_windows, get_post_filter_clauses, is_aggregate
from shardsql.plan.query_splitter import BIGINT, QuerySplitter
from shardsql.sql import ast as s
from shardsql.sql.templates import Template, quote_identifier

_MAX_DISTINCT_COUNT_ROWS = 2_000_000
_MIN_GROUPING_ROWS = 50_000
"""The library size above which GROUP BY removes duplicates. Below it, a loose index scan costs more than it saves."""
_MERGE_FUNCTIONS = {
    "COUNT": "SUM",
    "SUM": "SUM",
    "AVG": "SUM",
    **{f: f for f in ("MIN", "MAX", "BIT_AND", "BIT_OR", "BIT_XOR")},
}


class PartialAggregator:
    """Chooses what each library sends for the block of `splitter`: partial aggregates where possible, or else rows."""

    def __init__(self, splitter: QuerySplitter) -> None:
        self._splitter, self._builder, self._rewriter = splitter, splitter.builder, splitter.rewriter
        self._scopes, self._predicates = splitter.scopes, splitter.predicates
        self._block, self._select = splitter.block, splitter.select
        self._averages = AverageAnalyzer(splitter.scopes, splitter.rewriter.text, splitter.select)

    def build_distinct_count(self, alias: str) -> tuple[Selection, dict[s.Node, Template]] | None:
        """Plan a single COUNT(DISTINCT integer), or return None.

        The router counts the values, so no server has to load them.
        """
        aggregates, refs = self._find_aggregates(), self._scopes.refs
        if len(aggregates) != 1 or self._select.group or len(aggregates[0].arguments) != 1 or self._select.lock:
            return None
        call, ref = aggregates[0], refs.get(aggregates[0].arguments[0])
        if not (call.name == "COUNT" and self._needs_distinct_values(call) and ref and ref.column and ref.source.table):
            return None
        references = [
            node for clause in get_post_filter_clauses(self._select) for node in clause.walk() if node in refs
        ]
        row_count = self._splitter.locality.costs.get_table_rows(ref.source)
        if (
            ref.column.type.kind != "integer"
            or len(references) > 1
            or self._block.stars
            or row_count > _MAX_DISTINCT_COUNT_ROWS
        ):
            return None
        self._builder.add(output := Output(self._splitter.render_column(ref), ref.column.type))
        library_count = len(self._scopes.context.placement.libraries.get(ref.source.table.rule or "", ())) or 1
        groups = (output.sql,) if row_count / library_count > _MIN_GROUPING_ROWS else ()
        return replace(
            self._splitter.build_selection(self._splitter.build_body()),
            groups=groups,
            can_wrap_outputs=False,
            counts_distinct=True,
        ), {call: f"MAX({alias}._c0)"}

    def build_partial_selection(self, alias: str) -> tuple[Selection, dict[s.Node, Template]]:
        """Return a selection of partial aggregates or rows, and replacements that read them from `alias`.

        The replacements are for the columns and aggregates in the block's post-filter clauses.
        """
        groups = self._get_partial_groups()
        complete_refs = set(self._predicates.get_group_refs(self._block)) | {
            entry.ref
            for entry in self._block.selected or ()
            if self._select.distinct and not is_aggregate(self._select)
        }
        replaced: dict[s.Node, Template] = {}

        def add_column(ref: ColumnRef) -> Template:
            position = self._builder.add(Output(self._splitter.render_column(ref), self._scopes.get_type(ref)))
            if groups is None or ref in complete_refs:
                self._builder.refs[ref] = position
            return f"{alias}._c{position}"

        merged = (
            set()
            if groups is None
            else {call for call in self._find_aggregates() if not self._needs_distinct_values(call)}
        )
        averages = [self._averages.plan_split(call) or [] for call in merged if call.name == "AVG"]
        literal_operations = {operation.node: operation for operations in averages for operation in operations}
        pending = get_post_filter_clauses(self._select)[::-1]
        while pending:
            node = pending.pop()
            ref = self._scopes.refs.get(node)
            if ref and ref.source in self._block.sources:
                replaced[node] = add_column(ref)
            elif isinstance(node, s.SelectItem) and isinstance(node.expression, s.Star):
                replaced[node] = ", ".join(
                    f"{add_column(entry.ref)} AS {quote_identifier(entry.name)}"
                    for entry in self._block.stars[node]
                    if entry.ref and entry.name
                )
            elif operation := literal_operations.get(node):
                total, count = (self._add_partial(operation.call, name, alias) for name in ("SUM", "COUNT"))
                replaced[node] = operation.render(self._rewriter, total, count)
            elif isinstance(node, s.Call) and node in merged:
                replaced[node] = self._split_aggregate(node, alias)
            else:
                pending += reversed(list(node.iter_children()))
        if not self._builder.outputs:
            self._builder.add(Output("1", BIGINT))
        return replace(
            self._splitter.build_selection(self._splitter.build_body()), groups=groups, can_wrap_outputs=groups is None
        ), replaced

    def _find_aggregates(self) -> list[s.Call]:
        return [call for call in find_calls(self._select) if call.is_aggregate]

    def _get_partial_groups(self) -> tuple[Template, ...] | None:
        """Return the terms that each library can safely group by, or None if it must send its rows."""
        select = self._select
        terms = [self._predicates.resolve_term(self._block, term.expression) for term in select.group]
        if not is_aggregate(select):
            if (
                not select.distinct
                or select.having
                or find_windows(select)
                or not self._predicates.is_order_in_select_list(self._block)
            ):
                return None
            terms = list(self._block.selected or ())
        for call in self._find_aggregates():
            if call.name not in _MERGE_FUNCTIONS or any(map(self._splitter.is_changed_by_gather, call.arguments)):
                return None
            if self._needs_distinct_values(call):
                terms += [
                    SelectedColumn(None, argument, self._scopes.refs.get(argument)) for argument in call.arguments
                ]
            elif call.name == "AVG" and self._averages.plan_split(call) is None:
                return None
        for node in [*self._find_aggregates(), *(term.node for term in terms if term.node)]:
            if self._predicates.is_volatile(node) or any(
                isinstance(child, s.Subquery) or child in self._scopes.aliases for child in node.walk()
            ):
                return None
        return tuple(dict.fromkeys(self._splitter.build_output(term).sql for term in terms))

    def _needs_distinct_values(self, call: s.Call) -> bool:
        """Return whether the aggregate `call` must be computed over gathered distinct values.

        A DISTINCT aggregate must, unless no two libraries can share a value.
        """
        if not call.distinct:
            return False
        refs = filter(None, map(self._scopes.refs.get, call.arguments))
        disjoint = any(
            self._splitter.locality.get_partition_key(self._block, self._splitter.partition, ref) for ref in refs
        )
        return self._select.rollup or not disjoint or sum(other.distinct for other in self._find_aggregates()) > 1

    def _split_aggregate(self, call: s.Call, alias: str) -> Template:
        """Add the partial aggregates of `call` to the outputs, and return the expression that merges them."""
        if call.name == "AVG":
            return f"({self._add_partial(call, 'SUM', alias)} / {self._add_partial(call, 'COUNT', alias)})"
        merged = self._add_partial(call, call.name, alias)
        return f"CAST(COALESCE({merged}, 0) AS SIGNED)" if call.name == "COUNT" else merged

    def _add_partial(self, call: s.Call, function: str, alias: str) -> Template:
        """Add `function` of the arguments of `call` to the outputs, and return the aggregate that merges it."""
        arguments = self._rewriter.render_span(
            self._rewriter.text.sql.index("(", call.start), call.end, call.arguments, self._splitter.replaced
        )
        if function == "COUNT" and not call.distinct and self._is_never_null(call.arguments):
            arguments = "(*)"  # One shared counter saves the server an update for each row.
        output = Output(function + arguments, BIGINT if function == "COUNT" else None, _MERGE_FUNCTIONS[function])
        return f"{output.merge_function}({alias}._c{self._builder.add(output)})"

    def _is_never_null(self, arguments: tuple[s.Node, ...]) -> bool:
        ref = self._scopes.refs.get(arguments[0]) if len(arguments) == 1 else None
        return bool(ref and ref.column and not ref.column.nullable and ref.source in self._block.join_group.leaves)
