"""Name resolution: what each name in a statement refers to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardsql.metadata.catalog import ColumnType, Table, View
from shardsql.metadata.placement import Placement
from shardsql.metadata.server_flavor import ServerFlavor
from shardsql.plan.blocks import Block, ColumnRef, JoinGroup, SelectedColumn, Source
from shardsql.sql import ast as s
from shardsql.sql.lexer import Lexer


@dataclass(frozen=True)
class PlanningContext:
    """The planner's inputs other than the statement."""

    placement: Placement
    lexer: Lexer
    flavor: ServerFlavor
    folds_table_names: bool
    temporary_tables: frozenset[str]
    """The session's temporary tables, which shadow other tables of the same name."""
    describe_table: Callable[[s.TableName], Table | None]
    """Returns the home datanode's definition of a table that is not in the catalog."""
    get_row_count: Callable[[Table], float]
    rounds_quotients: bool = False
    """The server rounds `a / b` to its declared scale, but not AVG(), so the two can differ inside an expression."""
    is_distributed: bool = False
    """Whether the statement is being planned to run as several statements."""

    def is_logical_database(self, database: str | None) -> bool:
        return database is None or self.fold_case(database) == self.fold_case(self.placement.name)

    def build_lock_clause(self, exclusive: bool, wait_option: str = "") -> str:
        share = self.flavor.share_lock_clause
        return f"{'FOR UPDATE' if exclusive else share} {wait_option}".rstrip()

    def fold_case(self, name: str) -> str:
        return name.lower() if self.folds_table_names else name

    def find_relation(self, name: s.TableName) -> Table | View | None:
        """Return the catalog's table or view called `name`, or None if it is absent, shadowed or internal."""
        folded_name = self.fold_case(name.name)
        if not self.is_logical_database(name.database) or folded_name in self.temporary_tables:
            return None
        relation = self.placement.tables.get(folded_name) or self.placement.views.get(folded_name)
        return None if isinstance(relation, Table) and relation.owner else relation


CteMap = dict[str, s.Cte]


class Scopes:
    """The resolved blocks, sources and column references of one statement."""

    def __init__(self, statement: s.Query | s.Write, context: PlanningContext) -> None:
        self.statement, self.context = statement, context
        self.blocks: dict[s.Node, Block] = {}
        self.sources: dict[s.Node, Source] = {}
        self.refs: dict[s.Node, ColumnRef] = {}
        self.aliases: dict[s.Node, s.SelectItem] = {}
        self.aliased_refs: set[s.Node] = set()
        """The columns in `refs` that are referenced through the select list."""
        self.block_of: dict[Source, Block] = {}
        self.implicit_refs: set[ColumnRef] = set()
        """The columns that are read without being named, through `*`, USING or NATURAL."""
        self.has_unresolved_names = False
        """Whether a name could not be resolved. Nothing is then pushed down, and a server reports the error."""
        self.exists_subqueries: set[s.Node] = set()
        if isinstance(statement, s.Query):
            self._resolve_query(statement, None, {})
        else:
            self._resolve_write(statement)
        self.used_refs = self.implicit_refs | set(self.refs.values())

    def is_shared_cte(self, source: Source) -> bool:
        """Return whether `source` is one of several references to a common table expression."""
        return source.cte is not None and sum(other.cte is source.cte for other in self.sources.values()) > 1

    def get_type(self, ref: ColumnRef) -> ColumnType | None:
        inner = self.get_origin(ref)
        return ref.column.type if ref.column else self.get_type(inner.ref) if inner and inner.ref else None

    def get_origin(self, ref: ColumnRef) -> SelectedColumn | None:
        """Return the select list column that defines `ref`, if `ref` belongs to a derived table."""
        block = self.blocks.get(ref.source.query) if ref.source.query else None
        for name, selected in zip(ref.source.columns or (), (block and block.selected) or (), strict=False):
            if name and name.lower() == ref.name:
                return selected
        return None

    def walk(self, node: s.Node) -> Iterator[s.Node]:
        """Yield every node under `node` and under the common table expressions that it uses."""
        pending, visited = [node], set()
        while pending:
            for descendant in pending.pop().walk():
                yield descendant
                source = self.sources.get(descendant)
                if source and source.cte and source.cte not in visited and not _is_inside(source.cte, node):
                    visited.add(source.cte)
                    pending.append(source.cte)

    def is_correlated(self, query: s.Node) -> bool:
        """Return whether `query` references an outer query's column or the rows of an enclosing recursive CTE."""
        nodes = set(self.walk(query))
        for node in nodes:
            ref, source = self.refs.get(node), self.sources.get(node)
            if (ref and ref.source.node not in nodes) or (node in self.aliases and self.aliases[node] not in nodes):
                return True
            if source and source.cte and source.query is None and _is_inside(query, source.cte):
                return True
        return False

    def _resolve_query(self, query: s.Query, outer: Block | None, ctes: CteMap) -> None:
        ctes = self._resolve_ctes(query.ctes, outer, ctes)
        if isinstance(query, s.Select):
            self._resolve_select(query, outer, ctes)
        elif isinstance(query, s.Compound):
            for operand in query.operands:
                self._resolve_query(operand, outer, ctes)
            for subquery in (node for term in query.order for node in term.walk(False) if isinstance(node, s.Subquery)):
                self._resolve_query(subquery.query, outer, ctes)

    def _resolve_ctes(self, defined: tuple[s.Cte, ...], outer: Block | None, ctes: CteMap) -> CteMap:
        for cte in defined:
            extended = {**ctes, self._fold_cte_name(cte.name): cte}
            self._resolve_query(cte.query, outer, extended if cte.recursive else ctes)
            ctes = extended
        return ctes

    def _fold_cte_name(self, name: str) -> str:
        return name.lower() if self.context.flavor.is_mariadb else self.context.fold_case(name)

    def _resolve_select(self, select: s.Select, outer: Block | None, ctes: CteMap) -> None:
        block = self.blocks[select] = Block(select, outer)
        star_refs = self._resolve_from(block, select.source, select.where, ctes)
        selected: list[SelectedColumn | None] = []
        for item in select.items:
            if isinstance(item.expression, s.Star):
                refs = self._expand_star(block, item.expression, star_refs)
                self.implicit_refs.update(() if self._is_select_list_unused(select) else filter(None, refs))
                expanded = [ref and SelectedColumn(self._get_declared_name(ref), None, ref) for ref in refs]
                block.stars[item] = list(filter(None, expanded))
                selected += expanded
                self.implicit_refs.update(
                    ref for entry in block.sources if None in refs for ref in _expand_source(entry) if ref
                )
            else:
                self._resolve_expression(item.expression, block, ctes)
                name = item.alias or (item.expression.name if isinstance(item.expression, s.Column) else None)
                selected.append(SelectedColumn(name, item.expression, self.refs.get(item.expression)))
        block.selected = [entry for entry in selected if entry] if all(selected) else None
        for term in select.group:
            self._resolve_expression(term, block, ctes, self._get_visible_aliases(term.expression, block, select.items))
        for node in (*select.windows, *filter(None, [select.having])):
            self._resolve_expression(node, block, ctes, select.items)
        for term in select.order:
            if isinstance(term.expression, s.Column) and (
                aliased_item := _find_select_item(select.items, term.expression)
            ):
                self.aliases[term.expression] = aliased_item
            else:
                self._resolve_expression(term, block, ctes, select.items)

    def _is_select_list_unused(self, select: s.Select) -> bool:
        """Return whether `select` is an EXISTS subquery whose select list has no effect."""
        uses_items = select.group or select.having or select.order or select.limit
        return select in self.exists_subqueries and not uses_items

    def _get_visible_aliases(
        self, node: s.Node, block: Block, items: tuple[s.SelectItem, ...]
    ) -> tuple[s.SelectItem, ...]:
        """Return `items`, or none if `node` is a table's column.

        In GROUP BY and inside an aggregate, a column shadows an alias of the same name.
        """
        hidden = isinstance(node, s.Column) and len(self._find_columns(block, node)) == 1
        return () if hidden else items

    def _get_declared_name(self, ref: ColumnRef) -> str | None:
        return next((name for name in ref.source.columns or () if name and name.lower() == ref.name), None)

    def _resolve_write(self, write: s.Write) -> None:
        ctes = self._resolve_ctes(write.ctes, None, {})
        block = self.blocks[write] = Block(write, None)
        self._resolve_from(block, write.source, write.where if isinstance(write, s.Update) else None, ctes)
        if isinstance(write, s.Insert):
            for row in write.rows:
                self._resolve_expression(row, block, ctes)
            if write.query:
                self._resolve_query(write.query, None, ctes)
                block.outer = self.blocks.get(write.query)  # ON DUPLICATE KEY UPDATE can name its columns.
        for node in (*write.assignments, *write.returning, *(write.order if isinstance(write, s.Update) else ())):
            self._resolve_expression(node, block, ctes)

    def _resolve_from(
        self, block: Block, source: s.Node | None, where: s.Node | None, ctes: CteMap
    ) -> list[ColumnRef | None]:
        star_refs = self._resolve_join(block, source, block.join_group, ctes) if source else []
        block.join_group.conditions += s.split_conjuncts(where)
        if where:
            self._resolve_expression(where, block, ctes)
        return star_refs

    def _resolve_join(self, block: Block, node: s.Node, group: JoinGroup, ctes: CteMap) -> list[ColumnRef | None]:
        """Add the sources under `node` to `group`, and return the expansion of `*` over them."""
        if not isinstance(node, s.Join):
            source = self.sources[node] = self._resolve_source(block, node, ctes)
            self.block_of[source] = block
            block.sources.append(source)
            group.leaves.append(source)
            return _expand_source(source)
        joined = group if node.kind == "INNER" else JoinGroup()
        start_index = len(block.sources)
        left = self._resolve_join(block, node.left, joined if node.kind == "RIGHT" else group, ctes)
        right = self._resolve_join(block, node.right, joined if node.kind == "LEFT" else group, ctes)
        if joined is not group:
            group.outer_joins.append(joined)
        if node.on:
            joined.conditions += s.split_conjuncts(node.on)
            earlier, block.sources = block.sources[:start_index], block.sources[start_index:]
            self._resolve_expression(node.on, block, ctes)  # ON sees only its own two sides.
            block.sources = earlier + block.sources
        if not (node.using or node.natural):
            return left + right
        first, second = (right, left) if node.kind == "RIGHT" else (left, right)
        others = {ref.name: ref for ref in second if ref}
        join_names = {name.lower() for name in node.using} or set(others)
        pairs = [(ref, others[ref.name]) for ref in first if ref and ref.name in join_names and ref.name in others]
        self.has_unresolved_names |= None in left + right or len(pairs) < len(node.using)
        joined.using_pairs += pairs
        block.coalesced |= {other: ref for ref, other in pairs}
        common = [*pair for pair in pairs]
        self.implicit_refs.update(common)
        return [*common[::2], *(ref for ref in first + second if ref not in common)]

    def _resolve_source(self, block: Block, node: s.Node, ctes: CteMap) -> Source:
        if isinstance(node, s.TableFunction):
            self._resolve_expression(node.call, block, ctes)
            return Source(node, node.alias)
        if isinstance(node, s.DerivedTable):
            self._resolve_query(node.query, block if node.lateral else block.outer, ctes)
            return Source(
                node, node.alias, query=node.query, columns=list(node.columns) or self._get_column_names(node.query)
            )
        assert isinstance(node, s.TableSource)
        if node.table.database is None and (cte := ctes.get(self._fold_cte_name(node.table.name))):
            query = None if _is_inside(node, cte) else cte.query
            return Source(
                node, node.exposed_name, None, query, cte, list(cte.columns) or self._get_column_names(cte.query)
            )
        relation = self.context.find_relation(node.table)
        table = (
            relation if isinstance(relation, Table) else None if relation else self.context.describe_table(node.table)
        )
        columns: list[str | None] | None = [column.name for column in table.visible_columns] if table else None
        return Source(node, node.exposed_name, table, columns=columns, is_external=not isinstance(relation, Table))

    def _get_column_names(self, query: s.Query) -> list[str | None] | None:
        while isinstance(query, s.Compound) and query.operands:
            query = query.operands[0]
        block = self.blocks.get(query)
        return [selected.name for selected in block.selected] if block and block.selected else None

    def _expand_star(self, block: Block, star: s.Star, star_refs: list[ColumnRef | None]) -> list[ColumnRef | None]:
        if star.table is None:
            return star_refs or [None]
        matches = [source for source in block.sources if self._has_name(source, star.table)]
        return _expand_source(matches[0]) if len(matches) == 1 else [None]

    def _has_name(self, source: Source, name: str) -> bool:
        return self.context.fold_case(source.name) == self.context.fold_case(name)

    def _resolve_expression(
        self, root: s.Node, block: Block, ctes: CteMap, items: tuple[s.SelectItem, ...] = ()
    ) -> None:
        nodes = list(root.walk(enter_subqueries=False))
        aggregates = [node for node in nodes if isinstance(node, s.Call) and node.is_aggregate]
        aggregated = {*call.walk(False) for call in aggregates}
        for node in nodes:
            if isinstance(node, s.Subquery):
                self.exists_subqueries.update([node.query] if node.exists else [])
                self._resolve_query(node.query, block, ctes)
            elif isinstance(node, s.Column):
                self._resolve_column(
                    node, block, self._get_visible_aliases(node, block, items) if node in aggregated else items
                )
        for call in aggregates:
            refs = [self.refs[node] for node in call.walk(False) if node in self.refs]
            # An aggregate of outer columns alone belongs to the outer query.
            self.has_unresolved_names |= bool(refs) and not any(ref.source in block.sources for ref in refs)

    def _resolve_column(self, column: s.Column, block: Block, items: tuple[s.SelectItem, ...]) -> None:
        item = _find_select_item(items, column)
        matches = self._find_columns(block, column)
        if item and (len(matches) != 1 or self.refs.get(item.expression) == matches[0]):
            if self.refs.get(item.expression) is None:
                self.aliases[column] = item
                return
            matches = [self.refs[item.expression]]
            self.aliased_refs.add(column)
        elif item:
            block.ambiguous = True
        scope = block
        while not matches and scope.outer:
            self.has_unresolved_names |= column.table is None and any(
                source.columns is None for source in scope.sources
            )
            scope = scope.outer
            matches = self._find_columns(scope, column)
        if len(matches) == 1:
            self.refs[column] = matches[0]
        elif not (isinstance(self.statement, s.Insert) and self.statement.row_alias):
            self.has_unresolved_names = True

    def _find_columns(self, block: Block, column: s.Column) -> list[ColumnRef]:
        name = column.name.lower()
        if column.table is not None:
            sources = [source for source in block.sources if self._has_name(source, column.table)]
            return [ColumnRef(source, name) for source in sources if source.columns is None or source.has_column(name)]
        refs = [ColumnRef(source, name) for source in block.sources if source.has_column(name)]
        return [ref for ref in refs if block.coalesced.get(ref) not in refs]


def _is_inside(inner: s.Node, outer: s.Node) -> bool:
    return outer.start <= inner.start and inner.end <= outer.end


def _expand_source(source: Source) -> list[ColumnRef | None]:
    return [ColumnRef(source, name.lower()) if name else None for name in source.columns or [None]]


def _find_select_item(items: tuple[s.SelectItem, ...], column: s.Column) -> s.SelectItem | None:
    """Return the item of `items` that the unqualified `column` can refer to."""
    for item in items if column.table is None else ():
        name = item.alias or (item.expression.name if isinstance(item.expression, s.Column) else "")
        if name.lower() == column.name.lower():
            return item
    return None
