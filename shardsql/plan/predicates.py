"""Predicate propagation: which rows of each table can affect the result.

An equality such as `o.user_id = u.id` means that a row of `o` is relevant only if its user_id is the id of a relevant
row of `u`. Following such edges propagates keys and filters between tables. An edge leads into the optional side of an
outer join or a subquery's conditions, never out of them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from shardsql.plan.blocks import Block, ColumnRef, JoinGroup, SelectedColumn, Source
from shardsql.plan.functions import is_volatile
from shardsql.plan.keys import get_composite_domains, get_part_domains, get_routing_domains
from shardsql.plan.plans import AllOf, AnyOf, Constraint, Domain, KeyConstraint, RangeConstraint
from shardsql.plan.scopes import Scopes
from shardsql.sql import ast as s
from shardsql.sql.templates import ParameterizedSql

_MIRRORED_OPERATORS = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "=": "=", "<=>": "<=>"}


class PredicatePropagation:
    """The graph of column equalities in one statement, and the routing constraints that it implies."""

    def __init__(self, scopes: Scopes, text: ParameterizedSql) -> None:
        self.scopes, self.text = scopes, text
        self._edges: defaultdict[ColumnRef, list[ColumnRef]] = defaultdict(list)
        self._comparisons: defaultdict[ColumnRef, list[tuple[s.Node, s.Node]]] = defaultdict(list)
        """For each column, the conditions that compare only it with literals, each with the node that references it."""
        self._join_group_of: dict[Source, JoinGroup] = {}
        self._domains: dict[Source, dict[str, Domain]] = {}
        for block in () if scopes.has_unresolved_names else scopes.blocks.values():
            for join_group in block.join_group.iter_groups():
                self._add_join_edges(join_group)
        for source in () if scopes.has_unresolved_names else scopes.sources.values():
            self._add_derived_edges(source)

    def is_volatile(self, node: s.Node) -> bool:
        return is_volatile(self.scopes.walk(node), self.scopes.context.placement.functions)

    def get_domains(self, source: Source) -> dict[str, Domain]:
        """Return the routing domain of each column of `source` that determines a row's library."""
        if source not in self._domains:
            placement = self.scopes.context.placement
            self._domains[source] = get_routing_domains(placement, source.table) if source.table else {}
        return self._domains[source]

    def are_comparable(self, left: ColumnRef, right: ColumnRef) -> bool:
        left_type, right_type = self.scopes.get_type(left), self.scopes.get_type(right)
        return (
            left_type is not None
            and right_type is not None
            and left_type.is_routable
            and left_type.family == right_type.family
        )

    def get_equalities(self, join_group: JoinGroup) -> list[tuple[ColumnRef, ColumnRef]]:
        """Return the pairs of comparable columns that the conditions of `join_group` equate."""
        pairs = list(join_group.using_pairs)
        for condition in join_group.conditions:
            for left, right in _find_implied_equalities(condition, self.scopes.refs):
                pairs.append((left, right))
        return [pair for pair in pairs if self.are_comparable(*pair)]

    def get_in_pairs(self, condition: s.Node) -> list[tuple[ColumnRef, ColumnRef]]:
        """Return the column pairs (a, b) of the `condition` `a IN (SELECT b ...)`."""
        if not (isinstance(condition, s.In) and isinstance(condition.members, s.Subquery)):
            return []
        block = self.scopes.blocks.get(condition.members.query)
        subjects = condition.subject.items if isinstance(condition.subject, s.Row) else (condition.subject,)
        pairs = zip(map(self.scopes.refs.get, subjects), (block and block.selected) or (), strict=False)
        return [
            (outer, inner.ref)
            for outer, inner in pairs
            if outer and inner.ref and self.are_comparable(outer, inner.ref)
        ]

    def get_in_block(self, condition: s.Node) -> Block:
        """Return the subquery's block, for a `condition` for which `get_in_pairs` returns pairs."""
        assert isinstance(condition, s.In)
        assert isinstance(condition.members, s.Subquery)
        return self.scopes.blocks[condition.members.query]

    def resolve_term(self, block: Block, node: s.Node) -> SelectedColumn:
        """Resolve the GROUP BY or ORDER BY term `node` through ordinals and aliases."""
        selected = block.selected or []
        source_text = self.text.get_source_text(node) if isinstance(node, s.Literal) else ""
        if source_text.isdigit() and 0 < int(source_text) <= len(selected):
            return selected[int(source_text) - 1]
        node = self.scopes.aliases[node].expression if node in self.scopes.aliases else node
        return SelectedColumn(None, node, self.scopes.refs.get(node))

    def is_order_in_select_list(self, block: Block) -> bool:
        assert isinstance(block.node, s.Select)
        selected = {column.ref or column.node for column in block.selected or ()}
        terms = (self.resolve_term(block, term.expression) for term in block.node.order)
        return all((term.ref or term.node) in selected for term in terms)

    def get_group_refs(self, block: Block) -> list[ColumnRef | None]:
        assert isinstance(block.node, s.Select)
        return [self.resolve_term(block, term.expression).ref for term in block.node.group]

    def _add_join_edges(self, join_group: JoinGroup) -> None:
        self._join_group_of |= dict.fromkeys(join_group.leaves, join_group)
        members = set(join_group.get_sources())
        for pair in self.get_equalities(join_group):
            for ref, other in (pair, pair[::-1]):
                if ref.source in members:
                    self._edges[ref].append(other)
        for condition in join_group.conditions:
            column = _get_compared_column(condition)
            if column in self.scopes.refs and self.scopes.refs[column].source in members:
                self._comparisons[self.scopes.refs[column]].append((condition, column))
            for outer_ref, inner_ref in self.get_in_pairs(condition):
                if outer_ref.source in members:
                    self._edges[outer_ref].append(inner_ref)
                if self._can_push_filter(self.get_in_block(condition), inner_ref):
                    self._edges[inner_ref].append(outer_ref)

    def _add_derived_edges(self, source: Source) -> None:
        shared = self.scopes.is_shared_cte(source)
        for name in filter(None, source.columns or ()) if source.query in self.scopes.blocks else ():
            outer_ref = ColumnRef(source, name.lower())
            if (origin := self.scopes.get_origin(outer_ref)) and origin.ref and source.query:
                self._edges[outer_ref].append(origin.ref)
                if not shared and self._can_push_filter(self.scopes.blocks[source.query], origin.ref):
                    self._edges[origin.ref].append(outer_ref)

    def _can_push_filter(self, block: Block, ref: ColumnRef) -> bool:
        """Return whether filtering the rows of `block` by `ref` leaves its other result rows unchanged."""
        select = block.node
        assert isinstance(select, s.Select)
        if select.limit or select.rollup or find_windows(select) or block.ambiguous or ref.source not in block.sources:
            return False
        return ref in self.get_group_refs(block) or not is_aggregate(select)

    def find_supersets(self, ref: ColumnRef) -> list[ColumnRef]:
        """Return `ref`, followed by each column whose relevant values include all the relevant values of `ref`."""
        reached = [ref]
        for current in reached:
            reached += [other for other in dict.fromkeys(self._edges.get(current, ())) if other not in reached]
        return reached

    def is_joined(self, ref: ColumnRef) -> bool:
        return ref in self._edges or any(ref in others for others in self._edges.values())

    def iter_comparisons(self, ref: ColumnRef) -> Iterator[tuple[s.Node, s.Node]]:
        """Yield the comparisons with literals that hold for `ref`, directly or through equalities."""
        for other in self.find_supersets(ref):
            yield from self._comparisons.get(other, ())

    def get_conditions(self, source: Source) -> list[s.Node]:
        """Return the conditions of the join group that contains `source`."""
        return self._join_group_of[source].conditions if source in self._join_group_of else []

    def get_filters(self, source: Source) -> list[s.Node]:
        """Return the conditions that can be evaluated on the rows of `source` alone."""
        return [condition for condition in self.get_conditions(source) if self.is_filter(condition, source)]

    def is_fully_filtered(self, source: Source) -> bool:
        """Return whether the filters of `source` are the only conditions that its block applies to its rows."""
        is_only_source = self.scopes.block_of[source].sources == [source] and not self.scopes.has_unresolved_names
        return is_only_source and self.get_filters(source) == self.get_conditions(source)

    def is_filter(self, condition: s.Node, source: Source) -> bool:
        """Return whether `condition` can be evaluated on the rows of `source` alone, on any server."""
        for node in condition.walk():
            ref = self.scopes.refs.get(node)
            if isinstance(node, s.Subquery) or (isinstance(node, s.Column) and (not ref or ref.source is not source)):
                return False
        return not self.is_volatile(condition)

    def derive_constraint(self, source: Source) -> Constraint | None:
        """Return the constraint on the libraries that can hold relevant rows of `source`."""
        return self._derive_constraint(source, self.get_domains)

    def derive_part_constraint(self, source: Source) -> Constraint | None:
        """Return the constraint on the parts of the split table `source` that can hold relevant rows."""
        return self._derive_constraint(source, get_split_domains)

    def _derive_constraint(self, source: Source, domains: Callable[[Source], dict[str, Domain]]) -> Constraint | None:
        parts: list[Constraint | None] = []
        reached = [source]
        for current in reached:
            for name, domain in domains(current).items():
                ref = ColumnRef(current, name)
                parts += [self._to_constraint(test, {column: domain}) for test, column in self.iter_comparisons(ref)]
                for other in self.find_supersets(ref):
                    if other.source not in reached and domains(other.source).get(other.name) == domain:
                        reached.append(other.source)
            parts += [
                self._to_constraint(condition, self._map_columns(condition, current, domains(current)))
                for condition in self.get_conditions(current)
            ]
            parts += self._iter_composite_keys(current) if domains is not get_split_domains else ()
        return intersect_constraints(parts)

    def _iter_composite_keys(self, source: Source) -> Iterator[KeyConstraint]:
        """Yield a constraint for each multi-column global key of `source` whose columns all equal literals."""
        domains = get_composite_domains(self.scopes.context.placement, source.table) if source.table else {}
        for columns, domain in domains.items():
            values = [self._find_equal_literal(ColumnRef(source, column)) for column in columns]
            if all(values):
                yield KeyConstraint(domain, (f"({','.join(filter(None, values))})",))

    def _find_equal_literal(self, ref: ColumnRef) -> str | None:
        for comparison, column in self.iter_comparisons(ref):
            if isinstance(comparison, s.Comparison) and comparison.operator == "=":
                return self._render_literal(comparison.right if column is comparison.left else comparison.left)
        return None

    def find_key_lists(self, source: Source) -> tuple[KeyConstraint, ...]:
        """Return the IN lists on the routing columns of `source` itself."""
        domains, conditions = self.get_domains(source), self.get_conditions(source)
        constraints = [
            self._to_constraint(condition, self._map_columns(condition, source, domains)) for condition in conditions
        ]
        return tuple(keys for keys in constraints if isinstance(keys, KeyConstraint) and keys.slot is not None)

    def _map_columns(self, condition: s.Node, source: Source, domains: dict[str, Domain]) -> dict[s.Node, Domain]:
        """Map each reference in `condition` to a routing column of `source` to that column's domain."""
        refs = self.scopes.refs
        column_nodes = (node for node in condition.walk(False) if node in refs and refs[node].source is source)
        return {node: domains[refs[node].name] for node in column_nodes if refs[node].name in domains}

    def _to_constraint(self, node: s.Node, columns: dict[s.Node, Domain]) -> Constraint | None:
        if not columns:
            return None
        if isinstance(node, s.LogicalOperation):
            parts = [self._to_constraint(operand, columns) for operand in node.operands]
            return intersect_constraints(parts) if node.operator == "AND" else union_constraints(parts)
        if isinstance(node, s.In) and isinstance(node.members, s.Row):
            return self._build_in_constraint(node.subject, node.members, columns)
        if isinstance(node, s.Between) and node.subject in columns:
            return _build_range(columns[node.subject], self._render_literal(node.low), self._render_literal(node.high))
        if not isinstance(node, s.Comparison):
            return None
        if isinstance(node.left, s.Row) and isinstance(node.right, s.Row) and node.operator == "=":
            pairs = zip(node.left.items, node.right.items, strict=False)
            return intersect_constraints(
                [self._to_constraint(s.Comparison(0, 0, "=", *pair), columns) for pair in pairs]
            )
        column, other, operator = node.left, node.right, str(node.operator)
        if other in columns:
            column, other, operator = other, column, _MIRRORED_OPERATORS[operator]
        if column not in columns or (value := self._render_literal(other)) is None:
            return None
        if operator == "=" or (operator == "<=>" and columns[column].index is None):
            return KeyConstraint(columns[column], (value,))
        return _build_range(
            columns[column], value if operator[0] == ">" else None, value if operator in ("<", "<=") else None
        )

    def _build_in_constraint(self, subject: s.Node, members: s.Row, columns: dict[s.Node, Domain]) -> Constraint | None:
        slot = self.text.get_list_slot(members)
        if isinstance(subject, s.Row):
            key_columns = [(columns[item], position) for position, item in enumerate(subject.items) if item in columns]
            return intersect_constraints(
                [KeyConstraint(domain, (), slot, position) for domain, position in key_columns if slot is not None]
            )
        if subject not in columns:
            return None
        if slot is not None:
            return KeyConstraint(columns[subject], (), slot)
        values = [self._render_literal(member) for member in members.items]
        return KeyConstraint(columns[subject], tuple(filter(None, values))) if all(values) else None

    def _render_literal(self, node: s.Node) -> str | None:
        return self.text.render(node) if isinstance(node, s.Literal) else None


def get_split_domains(source: Source) -> dict[str, Domain]:
    return get_part_domains(source.table) if source.table else {}


def _build_range(domain: Domain, low: str | None, high: str | None) -> RangeConstraint | None:
    ordered = domain.index is None and domain.type.kind in ("integer", "date", "datetime")
    return RangeConstraint(domain, low, high) if ordered and (low or high) else None


def intersect_constraints(parts: list[Constraint | None]) -> Constraint | None:
    """Return the conjunction of `parts`.

    Those that need no global index come first, because evaluation can stop at one library.
    """
    flat = [operand for part in parts if part for operand in (part.parts if isinstance(part, AllOf) else (part,))]
    unique = sorted(
        dict.fromkeys(flat), key=lambda part: not isinstance(part, KeyConstraint) or part.domain.index is not None
    )
    return AllOf(tuple(unique)) if len(unique) > 1 else unique[0] if unique else None


def union_constraints(parts: list[Constraint | None]) -> Constraint | None:
    """Return the disjunction of `parts`, or None if any of them is None (unconstrained)."""
    unique = tuple(dict.fromkeys(filter(None, parts)))
    return None if None in parts else AnyOf(unique) if len(unique) > 1 else unique[0]


def _find_implied_equalities(condition: s.Node, refs: dict[s.Node, ColumnRef]) -> list[tuple[ColumnRef, ColumnRef]]:
    """Return the column equalities that hold whenever `condition` does."""
    if isinstance(condition, s.Comparison) and condition.operator == "=":
        left, right = refs.get(condition.left), refs.get(condition.right)
        return [(left, right)] if left and right else []
    if not isinstance(condition, s.LogicalOperation):
        return []
    per_operand = [_find_implied_equalities(operand, refs) for operand in condition.operands]
    if condition.operator == "AND":
        return [*pairs for pairs in per_operand]
    return [pair for pair in per_operand[0] if all(pair in pairs for pairs in per_operand)]


def _get_compared_column(condition: s.Node) -> s.Node | None:
    """Return the column that `condition` compares with literals, provided that it is never true for NULL."""
    if isinstance(condition, s.Comparison) and condition.operator != "<=>":
        operands: tuple[s.Node, ...] = (condition.left, condition.right)
    elif isinstance(condition, s.Between):
        operands = (condition.subject, condition.low, condition.high)
    elif isinstance(condition, s.In) and isinstance(condition.members, s.Row):
        operands = (condition.subject, *condition.members.items)
    else:
        return None
    non_literals = [operand for operand in operands if not isinstance(operand, s.Literal)]
    is_compared = len(non_literals) == 1 and (isinstance(condition, s.Comparison) or non_literals[0] is operands[0])
    return non_literals[0] if is_compared else None


def get_post_filter_clauses(select: s.Select) -> list[s.Node]:
    """Return the clauses of `select` that are evaluated after FROM and WHERE."""
    return [*select.items, *select.group, *filter(None, [select.having]), *select.windows, *select.order]


def find_calls(select: s.Select) -> list[s.Call]:
    return [
        node for clause in get_post_filter_clauses(select) for node in clause.walk(False) if isinstance(node, s.Call)
    ]


def find_windows(select: s.Select) -> list[s.Window]:
    return [call.window for call in find_calls(select) if call.window]


def is_aggregate(select: s.Select) -> bool:
    return bool(select.group) or any(call.is_aggregate for call in find_calls(select))
