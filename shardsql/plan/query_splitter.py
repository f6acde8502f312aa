"""Splitting one SELECT into a per-library query and a final query over the libraries' results.

Full pushdown: `SELECT * FROM t ORDER BY a LIMIT 5` runs in each library; the rows are then sorted and limited.

A block that libraries can't finish is split by partial_aggregation.py.
"""

import re
from dataclasses import dataclass, field, replace

from shardsql.metadata.catalog import ColumnType
from shardsql.plan.blocks import Block, ColumnRef, SelectedColumn, Source
from shardsql.plan.locality import Locality, Partition
from shardsql.plan.plans import Output, RowLimit, Selection
from shardsql.plan.predicates import find_windows, is_aggregate
from shardsql.plan.sql_rewriter import Replacements, SqlRewriter
from shardsql.sql import ast as s
from shardsql.sql.templates import Template, quote_identifier

BIGINT = ColumnType("bigint")
_ORDERED_KINDS = ("integer", "decimal", "date", "datetime")
_OUTERMOST_OPTIONS = re.compile(r"(?i)\b(?:SQL_NO_CACHE|SQL_CACHE|SQL_BUFFER_RESULT|HIGH_PRIORITY)\b")
"""Matches options that don't affect the result and are not allowed in a branch of a UNION."""


@dataclass
class OutputBuilder:
    """Collects the outputs of a selection."""

    outputs: list[Output] = field(default_factory=list)
    refs: dict[ColumnRef, int] = field(default_factory=dict)
    """The index of each output that holds every relevant value of a source's column."""

    def add(self, output: Output) -> int:
        """Add `output` unless it is already present, and return its index."""
        if output not in self.outputs:
            self.outputs.append(output)
        return self.outputs.index(output)


class QuerySplitter:
    """Splits one SELECT block. `replaced` substitutes gathers for the inputs that `partition` replicates."""

    def __init__(
        self,
        locality: Locality,
        rewriter: SqlRewriter,
        block: Block,
        partition: Partition,
        replaced: Replacements,
        replicated: tuple[str, ...],
    ) -> None:
        assert isinstance(block.node, s.Select)
        self.locality, self.predicates, self.scopes, self.rewriter = (
            locality,
            locality.predicates,
            locality.scopes,
            rewriter,
        )
        self.block, self.select, self.partition, self.replaced = block, block.node, partition, replaced
        self.replicated, self.builder = replicated, OutputBuilder()

    def build_full_selection(self) -> Selection:
        """Build a selection that runs the whole block. Its outputs are the select list, then any other sort terms."""
        select, selected = self.select, self.block.selected or []
        self.builder.outputs = [self.build_output(entry) for entry in selected]
        grouped = self.predicates.get_group_refs(self.block)
        self.builder.refs = {
            entry.ref: position
            for position, entry in enumerate(selected)
            if entry.ref and (entry.ref in grouped or not is_aggregate(select))
        }
        # MariaDB sorts by GROUP BY when there is no ORDER BY.
        sorts_groups = self.scopes.context.flavor.sorts_groups and (select.limit or select is self.scopes.statement)
        if select.distinct:  # A further output would make more rows distinct.
            sorts_groups = sorts_groups and all(
                self._build_term(t.expression) in self.builder.outputs for t in select.group
            )
        terms = select.order or (select.group if sorts_groups else ())
        order = tuple((self.builder.add(self._build_term(term.expression)), term.descending) for term in terms)
        body = self.build_body()
        if select.group:
            body += " GROUP BY " + ", ".join(self._render_group_term(term.expression) for term in select.group)
        if select.having:
            body += " HAVING " + self.rewriter.render(
                select.having, {**self.replaced, **self._map_having_names(select.having)}
            )
        if select.windows:
            body += " WINDOW " + ", ".join(self._render_node(window) for window in select.windows)
        limit = select.limit
        page = (
            RowLimit(*(self.rewriter.render(part) for part in (limit.count, limit.offset) if part)) if limit else None
        )
        can_wrap = not (select.distinct or select.having or order or page or is_aggregate(select))
        options = _OUTERMOST_OPTIONS.sub("", self.rewriter.render(select.options))
        selection = replace(
            self.build_selection(body), options=options, order=order, limit=page, can_wrap_outputs=can_wrap
        )
        if select.group or select.having:
            return replace(selection, grouped=True)
        return replace(selection, star_columns=self._expand_star())

    def _expand_star(self) -> tuple[Template, ...]:
        source, *others = self.block.sources
        if others or source.table is None or source.node in self.replaced:
            return ()
        return tuple(
            self.render_column(ColumnRef(source, column.name.lower()))
            for column in source.table.columns
            if not column.invisible
        )

    def get_labels(self) -> tuple[str, ...]:
        items = {item.expression: item for item in self.select.items}
        return tuple(
            entry.name or (self.rewriter.get_default_label(items[entry.node]) if entry.node else "")
            for entry in self.block.selected or ()
        )

    def has_indexed_order(self) -> bool:
        """Return whether the block has a LIMIT on one table, ordered by plain columns of which the first is indexed."""
        select, table = self.select, self.block.sources[0].table
        if table is None or len(self.block.sources) > 1 or not (select.limit and select.order) or select.lock:
            return False
        if (
            is_aggregate(select)
            or select.distinct
            or select.having
            or find_windows(select)
            or self.predicates.is_volatile(select)
        ):
            return False
        refs = [self.predicates.resolve_term(self.block, term.expression).ref for term in select.order]
        if not all(ref and ref.column and ref.column.type.kind in _ORDERED_KINDS for ref in refs):
            return False
        return any(refs[0] and key.columns[0].lower() == refs[0].name for key in table.keys)

    def build_merge_query(self, selection: Selection, table: Template) -> Template:
        """Build the query that produces the block's result from `table`, the gathered rows of the full `selection`."""
        items = {item.expression: item for item in self.select.items}
        columns = [
            f"_c{position}"
            + (
                f" AS {quote_identifier(entry.name)}"
                if entry.name
                else self.rewriter.render_label(items[entry.node])
                if entry.node
                else ""
            )
            for position, entry in enumerate(self.block.selected or ())
        ]
        sql = f"SELECT {', '.join(columns)} FROM {table} AS _rows"
        if selection.order:
            sql += " ORDER BY " + ", ".join(
                f"_rows._c{index}{' DESC' * descending}" for index, descending in selection.order
            )
        return sql + "".join(" " + self.rewriter.render(part) for part in (self.select.limit, self.select.into) if part)

    def is_changed_by_gather(self, node: s.Node) -> bool:
        """Return whether the value of `node` could behave differently once gathered.

        For example, an expression's collation would become a column's.
        """
        nodes = list(node.walk())
        quoted = any(
            isinstance(child, s.Literal) and self.rewriter.text.get_source_text(child)[-1] in "'\"" for child in nodes
        )
        may_be_text = any(isinstance(child, s.Call) and not child.is_aggregate for child in nodes)
        collated = "COLLATE" in self.rewriter.text.get_source_text(node).upper()
        return quoted or may_be_text or collated or self.has_hidden_precision(node)

    def has_hidden_precision(self, node: s.Node | None) -> bool:
        """Return whether `node` contains a quotient.

        A quotient has more digits than it displays, and gathering would drop them.
        """
        for child in node.walk() if node else ():
            ref = self.scopes.refs.get(child)
            origin = self.scopes.get_origin(ref) if ref else None
            if (isinstance(child, s.Call) and child.name == "AVG") or (origin and self._is_quotient_origin(origin)):
                return True
        return node is not None and "/" in self.scopes.context.lexer.mask_quoted(
            self.rewriter.text.sql[node.start : node.end]
        )

    def _is_quotient_origin(self, origin: SelectedColumn) -> bool:
        inner = self.scopes.get_origin(origin.ref) if origin.ref else None
        return self._is_quotient_origin(inner) if inner else self.has_hidden_precision(origin.node)

    def has_derived_quotient(self) -> bool:
        """Return whether the block uses a quotient from a derived table, which a server would merge into it."""
        origins = (self.scopes.get_origin(ref) for ref in self.scopes.used_refs if ref.source in self.block.sources)
        return any(origin and self._is_quotient_origin(origin) for origin in origins)

    def build_selection(self, body: Template) -> Selection:
        target = self.locality.build_target(self.block, self.partition)
        lock = self.rewriter.render(self.select.lock) if self.select.lock else ""
        return Selection(target, tuple(self.builder.outputs), body, lock=lock, replicated=self.replicated)

    def render_column(self, ref: ColumnRef) -> Template:
        """Render `ref`, unqualified where that is unambiguous.

        Shorter text is faster, because a server parses it once for each of its libraries.
        """
        return quote_identifier(ref.name) if self.block.sources == [ref.source] else self.rewriter.render_column(ref)

    def build_body(self, sources: Replacements | None = None) -> Template:
        """Build the FROM and WHERE clauses of the per-library query."""
        assert self.select.source is not None
        source = self.rewriter.render(self.select.source, {**self.replaced, **(sources or {})})
        conditions = [f"({self._render_node(self.select.where)})"] if self.select.where else []
        for leaf in self.block.join_group.leaves:
            if leaf.node not in self.replaced:  # A replicated table was filtered by its gather.
                conditions += derive_conditions(self.locality, self.rewriter, leaf, exclude=self.select)
        return f"FROM {source} WHERE {' AND '.join(conditions) or 'TRUE'}{{reduce}}"

    def _render_node(self, node: s.Node) -> Template:
        expanded = {
            child: f"({self._render_node(self.scopes.aliases[child].expression)})"
            for child in node.walk(False)
            if child in self.scopes.aliases
        }
        renamed = {
            child: self.rewriter.render_column(self.scopes.refs[child])
            for child in node.walk(False)
            if child in self.scopes.aliased_refs
        }
        return self.rewriter.render(node, {**self.replaced, **expanded, **renamed})

    def build_output(self, selected: SelectedColumn) -> Output:
        if selected.ref:
            return Output(self.render_column(selected.ref), self.scopes.get_type(selected.ref))
        assert selected.node is not None
        return Output(self._render_node(selected.node))

    def _build_term(self, node: s.Node) -> Output:
        return self.build_output(self.predicates.resolve_term(self.block, node))

    def _render_group_term(self, node: s.Node) -> Template:
        output = self._build_term(node)
        return f"_c{self.builder.outputs.index(output)}" if output in self.builder.outputs else output.sql

    def _map_having_names(self, having: s.Node) -> dict[s.Node, Template]:
        """Return replacements for the names in `having`.

        It references the select list, whose columns are now _c0, _c1...
        """
        names: dict[s.Node, Template] = {}
        pending = [having]
        while pending:
            node = pending.pop()
            if isinstance(node, s.Call) and node.is_aggregate:
                names[node] = self._render_node(node)
            elif node in self.scopes.aliases or (
                node in self.scopes.refs and self.scopes.refs[node].source in self.block.sources
            ):
                names[node] = self._render_group_term(node)
            else:
                pending += node.iter_children()
        return names


def derive_conditions(
    locality: Locality, rewriter: SqlRewriter, source: Source, exclude: s.Node | None = None
) -> list[Template]:
    """Return the comparisons with literals that hold for the rows of `source` through column equalities.

    Those inside the node `exclude` are omitted.
    """
    predicates, conditions = locality.predicates, []
    own_conditions = predicates.get_conditions(source)
    for column in source.table.column_positions if source.table else ():
        ref = ColumnRef(source, column)
        for comparison, node in predicates.iter_comparisons(ref):
            is_applied = (
                exclude.start <= comparison.start < exclude.end
                if exclude
                else comparison in own_conditions and predicates.is_filter(comparison, source)
            )
            if not is_applied:
                conditions.append(f"({rewriter.render(comparison, {node: rewriter.render_column(ref)})})")
    return conditions
