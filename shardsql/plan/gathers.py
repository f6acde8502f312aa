"""Building the gathers of one statement, including the general case: the relevant rows of one table."""

from dataclasses import replace

from shardsql.errors import build_unsupported_error
from shardsql.metadata.catalog import Column
from shardsql.metadata.schema import Broadcast
from shardsql.plan.blocks import ColumnRef, Source
from shardsql.plan.costs import GatherCandidate, SemiJoinCandidate
from shardsql.plan.locality import Locality
from shardsql.plan.plans import (
    DatanodeTarget,
    Gather,
    LibraryTarget,
    Output,
    RouteTarget,
    RowLimit,
    Selection,
    SemiJoinFilter,
)
from shardsql.plan.predicates import is_aggregate
from shardsql.plan.query_splitter import BIGINT, QuerySplitter, derive_conditions
from shardsql.plan.sql_rewriter import SqlRewriter
from shardsql.sql import ast as s
from shardsql.sql.templates import Template, find_fields


class GatherBuilder:
    """Collects and orders the gathers of one statement. `lock` is the locking clause for those without their own."""

    def __init__(self, locality: Locality, rewriter: SqlRewriter, lock: str) -> None:
        self.locality, self.predicates, self.scopes = locality, locality.predicates, locality.scopes
        self._rewriter, self._lock = rewriter, lock
        self._gathers: dict[str, tuple[Gather, GatherCandidate]] = {}

    def find_referenced(self, template: Template) -> tuple[str, ...]:
        """Return the names of the gathers that `template` references."""
        return tuple(name for name in dict.fromkeys(find_fields(template)) if name in self._gathers)

    def build_ordered(self, names: tuple[str, ...]) -> tuple[Gather, ...]:
        """Return the gathers in `names` and their dependencies, smallest first.

        Each is filtered by the keys of earlier ones.
        """
        required = set(names)
        for name, (_, candidate) in reversed(self._gathers.items()):
            if name in required:
                required.update(candidate.dependencies)
        candidates = [candidate for name, (_, candidate) in self._gathers.items() if name in required]
        if len(candidates) < 2:  # Nothing to order, so skip the table size queries.
            return tuple(self._finalize_gather(candidate, ()) for candidate in candidates)
        return tuple(
            self._finalize_gather(step.candidate, step.semi_joins)
            for step in self.locality.costs.order_gathers(candidates)
        )

    def _finalize_gather(self, candidate: GatherCandidate, semi_joins: tuple[SemiJoinCandidate, ...]) -> Gather:
        gather = self._gathers[candidate.name][0]
        outputs = candidate.refs if gather.selection.can_wrap_outputs and len(candidate.tables) == 1 else {}
        filters = tuple(
            SemiJoinFilter(
                self._rewriter.render_column(ref),
                ref.column.type,
                gather_name,
                position,
                self.predicates.get_domains(ref.source).get(ref.name),
                outputs.get(ref),
                self.locality.costs.get_table_rows(ref.source),
            )
            for ref, gather_name, position, _ in semi_joins
            if ref.column
        )
        joined_on = tuple(position for ref, position in candidate.refs.items() if self.predicates.is_joined(ref))
        return replace(gather, semi_joins=filters, join_columns=joined_on)

    def _add_gather(
        self,
        selection: Selection,
        columns: list[str],
        tables: list[Source],
        filterable: list[Source],
        refs: dict[ColumnRef, int],
    ) -> str:
        name = f"rows{len(self._gathers)}"
        description = ", ".join(dict.fromkeys(source.table.name if source.table else source.name for source in tables))
        is_aggregated = selection.groups is not None or selection.grouped
        candidate = GatherCandidate(
            name, tables, filterable, refs, selection.replicated, is_aggregated, selection.limit is not None
        )
        self._gathers[name] = Gather(name, description, selection, tuple(columns)), candidate
        return name

    def add_split(self, splitter: QuerySplitter, selection: Selection) -> str:
        """Add a gather of the per-library `selection` of the splitter's block, and return its name."""
        block = splitter.block
        tables = [*self.locality.find_tables(source.node) for source in block.sources]
        filterable = [leaf for leaf in block.join_group.leaves if leaf.table and leaf.node not in splitter.replaced]
        columns = [f"_c{position}" for position in range(len(selection.outputs))]
        selection = replace(selection, lock=selection.lock or self._lock)
        return self._add_gather(selection, columns, tables, filterable, splitter.builder.refs)

    def add_table(self, source: Source, write: s.Update | None) -> str:
        """Add a gather of the rows of `source` that pass its filters, and return its name.

        For a `write`, it locks the rows and fetches every column and the library number.
        """
        table, rewriter = source.table, self._rewriter
        assert isinstance(source.node, s.TableSource)
        if table is None:
            raise build_unsupported_error(
                f"joining {source.node.table.name} with sharded tables", "check that the table exists"
            )
        implied = (self._derive_filter(condition, source) for condition in self.predicates.get_conditions(source))
        conditions = [*filter(None, implied), *derive_conditions(self.locality, rewriter, source)]
        body = f"FROM {rewriter.render(source.node)} WHERE {' AND '.join(conditions) or 'TRUE'}{{reduce}}"
        required = list(table.columns) if write else self._get_required_columns(source, table.columns)
        refs = {ColumnRef(source, column.name.lower()): position for position, column in enumerate(required)}
        outputs = [Output(rewriter.render_column(ref), column.type) for ref, column in zip(refs, required, strict=True)]
        names = [column.name for column in required]
        if write or not outputs:
            outputs.append(Output("{library}", BIGINT))
            names.append("_library")
        selection = Selection(
            self._build_target(source), tuple(outputs), body, lock=self._get_lock_clause(source, bool(write))
        )
        if write and write.limit and self.predicates.is_fully_filtered(source):
            selection = self._push_down_limit(selection, write, write.limit)
        elif not write and self._can_deduplicate(source, required):
            selection = replace(
                selection, groups=tuple(output.sql for output in outputs if required), can_wrap_outputs=False
            )
        return self._add_gather(selection, names, [source], [source], refs)

    def _get_required_columns(self, source: Source, columns: tuple[Column, ...]) -> list[Column]:
        """Return the `columns` that the statement reads outside the filters that the gather applies."""
        scopes = self.scopes
        filtered = {*condition.walk() for condition in self.predicates.get_filters(source)}
        used_refs = scopes.implicit_refs | {ref for node, ref in scopes.refs.items() if node not in filtered}
        required = [
            c
            for c in columns
            if ColumnRef(source, c.name.lower()) in used_refs or (scopes.has_unresolved_names and not c.invisible)
        ]
        invisible = next((column.name for column in required if column.invisible), None)
        if invisible and scopes.block_of[source].stars:
            raise build_unsupported_error(
                f"`*` together with the invisible column {invisible} across libraries", "list the columns"
            )
        return required

    def _derive_filter(self, condition: s.Node, source: Source) -> Template | None:
        """Return the filter on `source` alone that `condition` implies, or None.

        `(a.x = 1 AND b.y = 2) OR a.x = 3` implies `a.x = 1 OR a.x = 3`.
        """
        if self.predicates.is_filter(condition, source):
            return f"({self._rewriter.render(condition)})"
        if not isinstance(condition, s.LogicalOperation):
            return None
        parts = [self._derive_filter(operand, source) for operand in condition.operands]
        usable = all(parts) if condition.operator == "OR" else any(parts)
        return "(" + f" {condition.operator} ".join(filter(None, parts)) + ")" if usable else None

    def _push_down_limit(self, selection: Selection, write: s.Update, limit: s.Limit) -> Selection:
        sort_keys = []
        for term in write.order:
            if self.predicates.is_volatile(term) or any(isinstance(node, s.Subquery) for node in term.walk()):
                return selection
            ref = self.scopes.refs.get(term.expression)
            sort_keys.append(Output(self._rewriter.render(term.expression), ref and self.scopes.get_type(ref)))
        order = tuple((index, term.descending) for index, term in enumerate(write.order, len(selection.outputs)))
        page = RowLimit(self._rewriter.render(limit.count))
        return replace(
            selection, outputs=(*selection.outputs, *sort_keys), order=order, limit=page, can_wrap_outputs=False
        )

    def _can_deduplicate(self, source: Source, columns: list[Column]) -> bool:
        """Return whether one row per distinct value is enough: under EXISTS, if equal values are indistinguishable."""
        select = self.scopes.block_of[source].node
        if select not in self.scopes.exists_subqueries or self.scopes.has_unresolved_names or self._lock:
            return False
        assert isinstance(select, s.Select)
        needs_all_rows = is_aggregate(select) or select.limit or select.lock
        return not needs_all_rows and all(column.type.kind in ("integer", "date") for column in columns)

    def _get_lock_clause(self, source: Source, is_write: bool) -> str:
        select = self.scopes.block_of[source].node
        lock = select.lock if isinstance(select, s.Select) else None
        if lock is None or (lock.tables and source.name not in lock.tables):
            return "FOR UPDATE" if is_write else self._lock
        return self.scopes.context.build_lock_clause(lock.exclusive, lock.wait_option)

    def _build_target(self, source: Source) -> RouteTarget:
        assert source.table is not None
        if source.table.rule:
            parts = self.locality.build_part_target([source])
            return LibraryTarget(
                source.table.rule,
                self.predicates.derive_constraint(source),
                self.predicates.find_key_lists(source),
                parts,
            )
        return DatanodeTarget.ANY if isinstance(source.table.layout, Broadcast) else DatanodeTarget.HOME
