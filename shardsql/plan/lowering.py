"""Rewriting a query to run over gathered rows.

In the general form each table is gathered and the text is unchanged, which is correct for any query. Where a block can
be split (see QuerySplitter), only its smaller result is gathered.
"""

from collections.abc import Sequence
from dataclasses import replace

from shardsql.errors import build_unsupported_error
from shardsql.plan.blocks import Block, Source
from shardsql.plan.gathers import GatherBuilder
from shardsql.plan.locality import Locality, Partition
from shardsql.plan.partial_aggregation import PartialAggregator
from shardsql.plan.plans import Gather, RowLimit
from shardsql.plan.predicates import get_post_filter_clauses, is_aggregate
from shardsql.plan.query_splitter import QuerySplitter
from shardsql.plan.sql_rewriter import Replacements, SqlRewriter
from shardsql.sql import ast as s
from shardsql.sql.templates import Template, quote_identifier


class Lowering:
    """Rewrites a statement over gathers.

    Without `allow_pushdown`, the plan is valid for rows of any type and number.
    """

    def __init__(self, locality: Locality, *, allow_pushdown: bool, lock: str = "") -> None:
        self.locality, self.predicates, self.scopes = locality, locality.predicates, locality.scopes
        self.rewriter = SqlRewriter(self.scopes, self.predicates.text, inline_ctes=True)
        self._allow_pushdown = allow_pushdown
        self._gathers = GatherBuilder(locality, self.rewriter, lock)
        self._lowered: dict[tuple[s.Node, bool], Template] = {}

    def add_table_gather(self, source: Source, write: s.Update | None = None) -> str:
        """Add a gather of the rows of `source`, and return its name."""
        return self._gathers.add_table(source, write)

    def build_gathers(self, template: Template) -> tuple[Gather, ...]:
        """Return the gathers that `template` needs, in fetch order."""
        return self._gathers.build_ordered(self._gathers.find_referenced(template))

    def is_fully_filtered(self, source: Source) -> bool:
        return self.predicates.is_fully_filtered(source)

    def lower_query(self, query: s.Query, in_library: bool = False, outer: Replacements | None = None) -> Template:
        """Rewrite `query` to reference gathers instead of tables.

        With `in_library`, broadcast tables are left as they are.
        """
        correlated = self.scopes.is_correlated(query)
        if correlated or (query, in_library) not in self._lowered:
            is_local = in_library and not self.locality.get_locations(query)
            block = None if is_local or correlated else self.scopes.blocks.get(query)
            split = block and self._split_block(block, in_library)
            lowered = split or self.rewriter.render(
                query, self.build_replacements(list(query.iter_children()), in_library, outer)
            )
            self._lowered[query, in_library] = lowered
        return self._lowered[query, in_library]

    def build_replacements(
        self, nodes: Sequence[s.Node], in_library: bool = False, overrides: Replacements | None = None
    ) -> dict[s.Node, Template]:
        """Return the replacement template for every table and query under `nodes`."""
        replaced, pending = dict(overrides or {}), list(reversed(nodes))
        while pending:
            node = pending.pop()
            source = self.scopes.sources.get(node)
            if node in replaced or isinstance(node, s.Cte):
                continue
            if isinstance(node, s.Query):
                replaced[node] = self.lower_query(node, in_library, overrides)
            elif isinstance(node, s.Lock):
                replaced[node] = ""
            elif source and source.cte and source.query:
                replaced[node] = self._lower_cte(source, in_library, overrides)
            elif source and (source.table or source.is_external):
                if not in_library or self.locality.get_locations(node):
                    replaced[node] = f"{{{self.add_table_gather(source)}}} AS {quote_identifier(source.name)}"
                    replaced |= dict.fromkeys(self.predicates.get_filters(source), "(TRUE)")
            else:
                pending += reversed(list(node.iter_children()))
        return replaced

    def _lower_cte(self, source: Source, in_library: bool, overrides: Replacements | None) -> Template:
        assert source.query is not None
        if self.scopes.is_shared_cte(source) and self.predicates.is_volatile(source.query):
            raise build_unsupported_error(
                "a common table expression with RAND() or the like that is used twice across libraries",
                "put its rows in a temporary table first",
            )
        return self.rewriter.inline_cte(source, self.lower_query(source.query, in_library, overrides))

    def create_splitter(self, block: Block, all_clauses: bool) -> QuerySplitter | None:
        """Return a splitter for `block`, or None if splitting is incorrect or too costly."""
        partition = self.locality.choose_partition(block, all_clauses)
        if partition is None or not self._can_split(block) or not self._should_replicate(partition):
            return None
        nodes = [item.node if isinstance(item, Source) else item for item in partition.replicated]
        replaced = self.build_replacements(nodes, in_library=True)
        gather_names = self._gathers.find_referenced("".join(replaced.values()))
        return QuerySplitter(self.locality, self.rewriter, block, partition, replaced, gather_names)

    def _can_split(self, block: Block) -> bool:
        has_tables = any(self.locality.find_tables(source.node) for source in block.sources)
        return (
            has_tables and block.selected is not None and not block.ambiguous and not self.scopes.has_unresolved_names
        )

    def get_pushdown_blocker(self, block: Block) -> str | None:
        """Return the reason that each library can't run all of `block`, or None if it can."""
        select = block.node
        assert isinstance(select, s.Select)
        partition = self.locality.choose_partition(block, all_clauses=True)
        if partition is None or not self._can_split(block):
            return "no table can stay in its libraries"
        if not self._should_replicate(partition):
            return "its tables are not co-located"
        if select.calc_found_rows or any(isinstance(node, s.Variable) and node.value for node in select.walk()):
            return "it sets a variable of the connection"
        if select.distinct and not self.predicates.is_order_in_select_list(block):
            return "DISTINCT is sorted by what it does not select"
        return self.locality.get_merge_blocker(block, partition)

    def _should_replicate(self, partition: Partition) -> bool:
        if not (partition.replicated and self._allow_pushdown):
            return not partition.replicated
        locality = self.locality
        # A query that aggregates or has a LIMIT is gathered the same way whether or not it is replicated.
        small = {
            *locality.find_input_tables(remote) for remote in partition.replicated if self._has_small_result(remote)
        }
        remote = [table for table in locality.find_replicated_tables(partition) if locality.get_locations(table.node)]
        remote = [table for table in remote if table not in small]
        local = [source for source in self.scopes.sources.values() if source in partition.local]
        retained = [
            table
            for source in local
            for table in locality.find_tables(source.node)
            if locality.get_locations(table.node)
        ]
        return locality.costs.should_replicate(remote, [table for table in retained if table not in remote])

    def _has_small_result(self, replicated: Source | s.Query) -> bool:
        query = replicated.query if isinstance(replicated, Source) else replicated
        return isinstance(query, s.Select) and (
            query.limit is not None or (query is replicated and is_aggregate(query))
        )

    def _split_block(self, block: Block, in_library: bool) -> Template | None:
        """Rewrite `block` over the libraries' partial results. Return None if each of its tables must be gathered."""
        select = block.node
        assert isinstance(select, s.Select)
        if pushed_down := self._push_down_block(block, select):
            return pushed_down
        splitter = self.create_splitter(block, all_clauses=False)
        if splitter is None or splitter.has_derived_quotient():
            return None
        alias = f"_rows{select.start}"
        aggregator = PartialAggregator(splitter)
        distinct_count = aggregator.build_distinct_count(alias) if self._allow_pushdown else None
        selection, columns = distinct_count or aggregator.build_partial_selection(alias)
        gather = self._gathers.add_split(splitter, selection)
        replaced = self.build_replacements(
            [*get_post_filter_clauses(select), *filter(None, [select.lock])], in_library, columns
        )
        assert select.source is not None
        replaced[select.source] = f"{{{gather}}} AS {alias}"
        if select.where:
            replaced[select.where] = "(TRUE)"
        return self.rewriter.render(select, replaced)

    def _push_down_block(self, block: Block, select: s.Select) -> Template | None:
        """Run all of `select` in each library and return the query that merges the results, or None.

        This applies only to a result that one server would also materialize before using it, with the same precision.
        """
        outermost, aggregates = select is self.scopes.statement, is_aggregate(select)
        exists = select in self.scopes.exists_subqueries and not (aggregates or select.having or select.limit)
        if not (outermost or exists or aggregates or select.distinct or select.limit) or self.get_pushdown_blocker(
            block
        ):
            return None
        splitter = self.create_splitter(block, all_clauses=True)
        derived = any(source.query is select for source in self.scopes.sources.values())
        if splitter is None or (not (outermost or derived) and any(map(splitter.is_changed_by_gather, select.items))):
            return None
        selection = splitter.build_full_selection()
        if exists:
            selection = replace(selection, limit=RowLimit("1"), can_wrap_outputs=False)
        return splitter.build_merge_query(selection, f"{{{self._gathers.add_split(splitter, selection)}}}")
