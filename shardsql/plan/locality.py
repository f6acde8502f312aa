"""Co-location analysis: whether a query's joins and subqueries can run inside each library.

Inputs that are not co-located must be replicated to the libraries.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardsql.metadata.schema import Broadcast
from shardsql.plan.blocks import Block, ColumnRef, JoinGroup, Source
from shardsql.plan.costs import CostModel
from shardsql.plan.plans import Constraint, DatanodeTarget, Domain, LibraryTarget, PartTarget, RouteTarget
from shardsql.plan.predicates import (
    PredicatePropagation,
    find_windows,
    get_post_filter_clauses,
    get_split_domains,
    intersect_constraints,
    is_aggregate,
    union_constraints,
)
from shardsql.sql import ast as s

Location = str | DatanodeTarget
"""Where a table is stored: a rule's name, or DatanodeTarget.HOME."""
ReplicatedInput = Source | s.Query


class PartitionKey(NamedTuple):
    """A column whose value determines the library that produces a row."""

    domain: Domain
    colocates_nulls: bool
    """Whether rows with equal values in this column are in one library even when the value is NULL."""


@dataclass
class Partition:
    """A way to evaluate a block so that each of its rows is produced in exactly one library."""

    location: Location | None
    local: set[Source] = field(default_factory=set)
    """The sources of which each library reads its own rows."""
    replicated: list[ReplicatedInput] = field(default_factory=list)
    """The inputs that are not co-located, and must be gathered and sent to each library."""
    root_group: JoinGroup | None = None
    """The block's top-level join group. Only a table in it can be read one part at a time."""

    @property
    def split_sources(self) -> list[Source]:
        """The local tables that are split. Each result row comes from their parts with the same number."""
        return _filter_split_sources(self.local)


class Locality:
    """The co-location analysis of one statement. With `use_sizes`, it compares alternatives by estimated row count."""

    def __init__(self, predicates: PredicatePropagation, use_sizes: bool) -> None:
        self.predicates, self.scopes, self._use_sizes = predicates, predicates.scopes, use_sizes
        self.costs = CostModel(predicates)
        self._partitions: dict[tuple[Block, bool], Partition | None] = {}
        self._locations: dict[s.Node, set[Location]] = {}

    def find_tables(self, node: s.Node) -> list[Source]:
        """Return the table sources under `node`, including those in the common table expressions that it uses."""
        sources = (self.scopes.sources.get(descendant) for descendant in self.scopes.walk(node))
        return [source for source in sources if source and (source.table or source.is_external)]

    def get_locations(self, node: s.Node) -> set[Location]:
        """Return the locations of the tables under `node`. Broadcast tables are on every datanode, and are omitted."""
        if node not in self._locations:
            tables = [source.table for source in self.find_tables(node)]
            located = (table for table in tables if not (table and isinstance(table.layout, Broadcast)))
            self._locations[node] = {(table and table.rule) or DatanodeTarget.HOME for table in located}
        return self._locations[node]

    def choose_partition(self, block: Block, all_clauses: bool) -> Partition | None:
        """Return the cheapest way to run FROM and WHERE of `block` in each library, or None if there is none.

        With `all_clauses`, the subqueries of the other clauses run there too.
        """
        if (block, all_clauses) not in self._partitions:
            locations = self.get_locations(block.node)
            if locations <= {DatanodeTarget.HOME}:
                options = [Partition(DatanodeTarget.HOME if locations else None)]
            else:
                options = [] if self.scopes.has_unresolved_names else self._list_partitions(block, all_clauses)
            best = min(options, key=self._estimate_cost) if len(options) > 1 else next(iter(options), None)
            self._partitions[block, all_clauses] = best
        return self._partitions[block, all_clauses]

    def build_partition(self, block: Block, anchor: Source, all_clauses: bool) -> Partition | None:
        """Return the partition of `block` that runs in the libraries of `anchor`, or None if there is none."""
        inner = self._get_derived_partition(anchor)
        location = inner.location if inner else None
        if anchor.query is None:
            location = next(iter(self.get_locations(anchor.node)), None)
        if location is None:
            return None
        partition = Partition(location, {anchor}, list(inner.replicated) if inner else [], block.join_group)
        self._assign_block(block, partition, all_clauses)
        return partition

    def _list_partitions(self, block: Block, all_clauses: bool) -> list[Partition]:
        options: list[Partition] = []
        for leaf in block.join_group.leaves:
            if not any(leaf in option.local for option in options) and (
                option := self.build_partition(block, leaf, all_clauses)
            ):
                options.append(option)
        if not any(self.get_locations(source.node) for source in block.sources):
            return (
                [Partition(None)]
                if not all_clauses and not any(map(self.get_locations, self._find_filter_subqueries(block)))
                else []
            )
        return options

    def _estimate_cost(self, partition: Partition) -> float:
        return (
            sum(map(self.costs.estimate_rows, self.find_replicated_tables(partition)))
            if self._use_sizes
            else len(partition.replicated)
        )

    def find_input_tables(self, replicated: ReplicatedInput) -> list[Source]:
        return self.find_tables(replicated.node if isinstance(replicated, Source) else replicated)

    def find_replicated_tables(self, partition: Partition) -> list[Source]:
        return [*self.find_input_tables(replicated) for replicated in partition.replicated]

    def _get_derived_partition(self, source: Source) -> Partition | None:
        """Return the partition of the derived table `source`, if each library can compute its own rows of it."""
        block = self.scopes.blocks.get(source.query) if source.query else None
        if block is None or self.scopes.is_shared_cte(source) or self.scopes.is_correlated(block.node):
            return None
        if source.query and source.query.order and _is_derived_order_kept(self.scopes.block_of[source]):
            return None
        return self._get_mergeable_partition(block)

    def _get_mergeable_partition(self, block: Block) -> Partition | None:
        assert isinstance(block.node, s.Select)
        partition = self.choose_partition(block, all_clauses=True)
        if partition is None or partition.location is DatanodeTarget.HOME:
            return partition
        return (
            None
            if block.node.limit or partition.split_sources or self.get_merge_blocker(block, partition)
            else partition
        )

    def get_merge_blocker(self, block: Block, partition: Partition) -> str | None:
        """Return the reason that the libraries' results for `block` can't be concatenated, or None if they can."""
        select = block.node
        assert isinstance(select, s.Select)
        if select.rollup:
            return "ROLLUP is finished by one server"
        if not isinstance(partition.location, str):
            return None

        def has_partition_key(refs: Iterable[ColumnRef | None]) -> bool:
            keys = (self.get_partition_key(block, partition, ref) for ref in refs if ref)
            return any(key and key.colocates_nulls for key in keys)

        if is_aggregate(select) and (block.ambiguous or not has_partition_key(self.predicates.get_group_refs(block))):
            return "its groups span libraries"
        if select.distinct and not has_partition_key(selected.ref for selected in block.selected or ()):
            return "DISTINCT spans libraries"
        if not all(has_partition_key(map(self.scopes.refs.get, window.partition)) for window in find_windows(select)):
            return "a window spans libraries"
        return None

    def get_partition_key(self, block: Block, partition: Partition, ref: ColumnRef) -> PartitionKey | None:
        """Return `ref` as a key of `partition`, or None if its equal values may be in several libraries."""
        if partition.split_sources and ref.name not in get_split_domains(ref.source):
            return None  # Its equal values may be in several parts.
        key = self._resolve_key(ref) if ref.source in partition.local else None
        return key and PartitionKey(key.domain, key.colocates_nulls and ref.source in block.join_group.leaves)

    def _resolve_key(self, ref: ColumnRef) -> PartitionKey | None:
        if ref.column:
            domain = self.predicates.get_domains(ref.source).get(ref.name)
            return PartitionKey(domain, domain.index is None or not ref.column.nullable) if domain else None
        inner, origin = self._get_derived_partition(ref.source), self.scopes.get_origin(ref)
        if inner and origin and origin.ref and ref.source.query:
            return self.get_partition_key(self.scopes.blocks[ref.source.query], inner, origin.ref)
        return None

    def build_target(self, block: Block, partition: Partition) -> RouteTarget:
        """Return the datanode or libraries where `partition` runs."""
        if not isinstance(partition.location, str):
            return partition.location or DatanodeTarget.ANY
        key_lists = tuple(
            keys
            for source in block.sources
            if source in partition.local
            for keys in self.predicates.find_key_lists(source)
        )
        constraint = intersect_constraints(
            [
                self.predicates.derive_part_constraint(leaf)
                for leaf in partition.split_sources
                if leaf in block.join_group.leaves
            ]
        )
        return LibraryTarget(
            partition.location,
            self._derive_constraint(block, partition),
            key_lists,
            _build_part_target(partition.split_sources, constraint),
        )

    def build_part_target(self, sources: Iterable[Source]) -> PartTarget | None:
        """Return the parts that can hold relevant rows of any of `sources`, or None if none of them is split."""
        split = _filter_split_sources(sources)
        return (
            _build_part_target(
                split, union_constraints([self.predicates.derive_part_constraint(source) for source in split])
            )
            if split
            else None
        )

    def _derive_constraint(self, block: Block, partition: Partition) -> Constraint | None:
        parts = []
        for leaf in block.join_group.leaves:
            inner = self._get_derived_partition(leaf) if leaf in partition.local else None
            if inner and leaf.query:
                parts.append(self._derive_constraint(self.scopes.blocks[leaf.query], inner))
            elif leaf in partition.local:
                parts.append(self.predicates.derive_constraint(leaf))
        return intersect_constraints(parts)

    def _find_filter_subqueries(self, block: Block) -> list[s.Subquery]:
        conditions = [*group.conditions for group in block.join_group.iter_groups()]
        conditions += [source.node for source in block.sources if isinstance(source.node, s.TableFunction)]
        return _find_subqueries(conditions)

    def _assign_block(self, block: Block, partition: Partition, all_clauses: bool) -> None:
        """Assign every source and subquery of `block` to `partition`, as either local or replicated."""
        for group in block.join_group.iter_groups():
            self._assign_join_group(group, partition)
        in_conditions = {
            c.members: c for group in block.join_group.iter_groups() for c in group.conditions if isinstance(c, s.In)
        }
        subqueries = self._find_filter_subqueries(block)
        if all_clauses and isinstance(block.node, s.Select):
            subqueries += _find_subqueries(get_post_filter_clauses(block.node))
        elif all_clauses and isinstance(block.node, s.Update):
            subqueries += _find_subqueries([*block.node.assignments, *block.node.order, *block.node.returning])
        for subquery in subqueries:
            if not (subquery in in_conditions and self._assign_in_subquery(in_conditions[subquery], partition)):
                self._assign_query(subquery.query, partition)

    def _assign_join_group(self, group: JoinGroup, partition: Partition) -> None:
        """Make local each source of `group` that equalities co-locate with a local one, and replicate the rest."""
        classes: list[set[ColumnRef]] = []
        for pair in self.predicates.get_equalities(group):
            joined = set(pair).union(*(refs for refs in classes if refs & set(pair)))
            classes = [*(refs for refs in classes if not refs & joined), joined]
        pending = [
            leaf
            for leaf in group.leaves
            if leaf not in partition.local and not self.get_locations(leaf.node) <= _get_local_locations(partition)
        ]
        while colocated := next(
            (leaf for leaf in pending if self._can_be_local(leaf, group, classes, partition)), None
        ):
            pending.remove(colocated)
            partition.local.add(colocated)
            partition.replicated += inner.replicated if (inner := self._get_derived_partition(colocated)) else []
        for leaf in pending:
            if isinstance(leaf.node, s.DerivedTable) and self.scopes.is_correlated(leaf.node.query):
                self._assign_query(leaf.node.query, partition)
            elif not isinstance(leaf.node, s.TableFunction):
                partition.replicated.append(leaf)

    def _can_be_local(
        self, leaf: Source, group: JoinGroup, classes: list[set[ColumnRef]], partition: Partition
    ) -> bool:
        if not any(self._is_colocated(leaf, refs, partition) for refs in classes):
            return False
        if not _filter_split_sources([leaf]) or (group is partition.root_group and not partition.split_sources):
            return True
        ((column, domain),) = get_split_domains(leaf).items()
        equal = next((refs for refs in classes if ColumnRef(leaf, column) in refs), set())
        return any(
            ref.source in partition.local and get_split_domains(ref.source).get(ref.name) == domain for ref in equal
        )

    def _is_colocated(self, leaf: Source, equal_refs: set[ColumnRef], partition: Partition) -> bool:
        def get_domains(refs: Iterable[ColumnRef]) -> set[Domain]:
            return {key.domain for key in map(self._resolve_key, refs) if key}

        leaf_domains = get_domains(ref for ref in equal_refs if ref.source is leaf)
        return bool(
            leaf_domains and leaf_domains & get_domains(ref for ref in equal_refs if ref.source in partition.local)
        )

    def _assign_in_subquery(self, condition: s.In, partition: Partition) -> bool:
        """Make the subquery of the filter `key IN (SELECT key ...)` local if every match is in the outer row's library.

        Return whether it is.
        """
        for outer_ref, inner_ref in self.predicates.get_in_pairs(condition):
            block = self.predicates.get_in_block(condition)
            outer_key = self._resolve_key(outer_ref) if outer_ref.source in partition.local else None
            inner = self._get_mergeable_partition(block) if outer_key else None
            inner_key = inner and self.get_partition_key(block, inner, inner_ref)
            if outer_key and inner and inner_key and inner_key.domain == outer_key.domain:
                partition.replicated += inner.replicated
                return True
        return False

    def _assign_query(self, query: s.Query, partition: Partition) -> None:
        if self.get_locations(query) <= _get_local_locations(partition):
            return
        if isinstance(query, s.Select) and self.scopes.is_correlated(query):
            self._assign_block(self.scopes.blocks[query], partition, all_clauses=True)
        elif isinstance(query, s.Compound) and self.scopes.is_correlated(query) and not _find_subqueries(query.order):
            for operand in query.operands:
                self._assign_query(operand, partition)
        else:
            partition.replicated.append(query)


def _filter_split_sources(sources: Iterable[Source]) -> list[Source]:
    return sorted(
        (source for source in sources if source.table and source.table.split), key=lambda source: source.node.start
    )


def _build_part_target(sources: list[Source], constraint: Constraint | None) -> PartTarget | None:
    tables = {source.table.name: source.table for source in sources if source.table}
    return PartTarget(tuple(tables.values()), constraint) if tables else None


def _is_derived_order_kept(outer_block: Block) -> bool:
    """Return whether MySQL keeps the order of a derived table in `outer_block`.

    It does if the block neither joins, sorts nor aggregates.
    """
    select = outer_block.node
    return isinstance(select, s.Select) and len(outer_block.sources) == 1 and not (select.order or is_aggregate(select))


def _get_local_locations(partition: Partition) -> set[Location]:
    """Return the locations whose tables are complete on the server where `partition` runs."""
    return {DatanodeTarget.HOME} if partition.location is DatanodeTarget.HOME else set()


def _find_subqueries(nodes: Iterable[s.Node]) -> list[s.Subquery]:
    return [child for node in nodes for child in node.walk(False) if isinstance(child, s.Subquery)]
