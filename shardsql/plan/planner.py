"""Strategy selection: route if one library is enough, else scatter, else combine. Writes are planned in writes.py."""

from dataclasses import replace

from shardsql.errors import build_unsupported_error
from shardsql.metadata.catalog import Table, View
from shardsql.plan import dates, functions, writes
from shardsql.plan.blocks import ColumnRef
from shardsql.plan.locality import Locality
from shardsql.plan.lowering import Lowering
from shardsql.plan.plans import (
    Combine,
    DatanodeTarget,
    DistributedPlan,
    LibraryTarget,
    Output,
    Plan,
    Route,
    Scatter,
    SideEffects,
    SkipLockedPlan,
)
from shardsql.plan.predicates import PredicatePropagation, find_windows, is_aggregate, union_constraints
from shardsql.plan.query_splitter import QuerySplitter
from shardsql.plan.scopes import PlanningContext, Scopes
from shardsql.plan.sql_rewriter import SqlRewriter
from shardsql.plan.views import rewrite_views
from shardsql.sql import ast as s
from shardsql.sql.statement_parser import StatementParser
from shardsql.sql.templates import ParameterizedSql, Template, quote_identifier


def plan_statement(text: ParameterizedSql, parser: StatementParser, context: PlanningContext) -> Plan:
    """Parse the statement and return its plan, with a direct strategy if one applies."""
    statement = parser.read_statement()
    nodes = list(statement.walk())
    relations = [context.find_relation(node.table) for node in nodes if isinstance(node, s.TableSource)]
    base = Plan(
        strategy=None,
        definition_versions=tuple(
            sorted({_get_definition_version(relation, statement) for relation in relations if relation})
        ),
        pinned_literals=text.find_pinned_literals(parser.variable_literals),
        effects=_find_side_effects(statement, nodes),
        reads_clock=any(isinstance(node, s.Call) and node.name in functions.CLOCK_FUNCTIONS for node in nodes),
        is_write=isinstance(statement, s.Write),
        pins_home_connection=any(isinstance(node, s.Call) and node.name == "GET_LOCK" for node in nodes),
        lock_clause=_get_lock_clause(statement, nodes, context),
    )
    # The columns of a table outside the catalog matter only if it is gathered, which `plan_distributed` decides.
    scopes = Scopes(statement, replace(context, describe_table=lambda _: None))
    if rewritten := rewrite_views(scopes, text, context):
        return replace(base, strategy=rewritten)
    locality = Locality(PredicatePropagation(scopes, text), use_sizes=False)
    _reject_unshardable(locality, nodes)
    unknown = [
        source.node.table
        for source in scopes.sources.values()
        if source.is_external and isinstance(source.node, s.TableSource)
    ]
    base = replace(
        base,
        reusable=not any(
            context.is_logical_database(table.database) and not context.find_relation(table) for table in unknown
        ),
    )
    if isinstance(statement, s.Write):
        table_reads_clock = any(isinstance(relation, Table) and relation.uses_current_time for relation in relations)
        strategy = writes.plan_direct_write(locality, statement, base.effects)
        if isinstance(statement, s.Insert) and isinstance(strategy, Route) and strategy.target is DatanodeTarget.HOME:
            # The reply's insert id is also set by explicit ids, which LAST_INSERT_ID() ignores.
            base = replace(base, effects=replace(base.effects, insert_id=True))
        return replace(base, strategy=strategy, reads_clock=base.reads_clock or table_reads_clock)
    return replace(base, strategy=_plan_route(locality, statement, nodes, base))


def plan_distributed(
    text: ParameterizedSql, context: PlanningContext, effects: SideEffects, allow_pushdown: bool
) -> DistributedPlan:
    """Plan a statement that needs more than one library.

    Without `allow_pushdown`, no rows are replicated to the libraries and Python sorts nothing, so the plan is valid for
    any rows.
    """
    statement = StatementParser(text.sql, context.lexer).read_statement()
    scopes = Scopes(statement, replace(context, is_distributed=True))
    _reject_internal_state_reads(scopes)
    locality = Locality(PredicatePropagation(scopes, text), use_sizes=True)
    on_model = SqlRewriter(scopes, text, on_model=True)
    if isinstance(statement, s.Write):
        validation_sql: str | None = "EXPLAIN " + on_model.render(
            statement, writes.build_write_replacements(on_model, statement)
        )
    else:
        validation_sql = on_model.render(statement, {node: "" for node in statement.walk() if isinstance(node, s.Into)})
    if any(source.is_external for source in scopes.sources.values()) or (
        isinstance(statement, s.Insert) and not statement.query
    ):
        validation_sql = None
    insert_table = scopes.blocks[statement].sources[0].table if isinstance(statement, s.Insert) else None
    if insert_table and insert_table.id_column and not insert_table.id_column.auto_increment:
        validation_sql = None  # On the model, the id column would have no value.
    allow_invalid_dates = dates.can_relax_date_mode(scopes, text)
    if isinstance(statement, s.Write):
        return DistributedPlan(writes.plan_staged_write(locality, statement), validation_sql, allow_invalid_dates)
    _reject_row_assignments(scopes, statement)
    lowering = Lowering(locality, allow_pushdown=allow_pushdown)
    block = scopes.blocks.get(statement)
    reason = lowering.get_pushdown_blocker(block) if block else "it is a set operation"
    if reason is None and (effects or not allow_pushdown):
        reason = "it sets a variable of the connection" if effects else "only a server can sort or hold its rows"
    if block and reason is None and (splitter := lowering.create_splitter(block, all_clauses=True)):
        selection = splitter.build_full_selection()
        gathers = lowering.build_gathers("".join(f"{{{gather}}}" for gather in selection.replicated))
        labels, indexed = splitter.get_labels(), splitter.has_indexed_order()
        return DistributedPlan(
            Scatter(gathers, selection, labels, _plan_skip_locked(splitter), indexed),
            validation_sql,
            allow_invalid_dates,
        )
    if any(isinstance(node, s.Call) and node.name == "DEFAULT" for node in statement.walk()):
        raise build_unsupported_error(
            "DEFAULT(column) in a query whose rows must be gathered", "write the default's value"
        )
    sql = lowering.lower_query(statement)
    return DistributedPlan(
        Combine(lowering.build_gathers(sql), sql, reason or "its tables are not co-located"),
        validation_sql,
        allow_invalid_dates,
    )


def _plan_route(locality: Locality, query: s.Query, nodes: list[s.Node], base_plan: Plan) -> Route | None:
    scopes, locations = locality.scopes, locality.get_locations(query)
    sql = SqlRewriter(scopes, locality.predicates.text).render_span(0, query.end, [query])
    rules = [location for location in locations if isinstance(location, str)]
    home_functions = functions.HOME_FUNCTIONS | scopes.context.placement.functions
    needs_home = DatanodeTarget.HOME in locations or any(
        isinstance(node, s.Call) and node.name in home_functions for node in nodes
    )
    if not rules:
        # A stored function may write.
        may_write = any(isinstance(node, s.Call) and node.name in scopes.context.placement.functions for node in nodes)
        return Route(
            DatanodeTarget.HOME if needs_home or base_plan.lock_clause else DatanodeTarget.ANY, sql, is_write=may_write
        )
    if len(rules) > 1 or scopes.has_unresolved_names:
        return None
    block = scopes.blocks.get(query)
    partition = locality.choose_partition(block, all_clauses=True) if block else None
    if block and partition and partition.location == rules[0] and not partition.replicated:
        target = locality.build_target(block, partition)
        assert isinstance(query, s.Select)
        return Route(target, sql, can_speculate=not is_aggregate(query) and not base_plan.effects)
    constraint = union_constraints(
        [
            locality.predicates.derive_constraint(source)
            for source in locality.find_tables(query)
            if source.table and source.table.rule
        ]
    )
    return Route(
        LibraryTarget(rules[0], constraint, parts=locality.build_part_target(locality.find_tables(query))),
        sql,
        needs_home=DatanodeTarget.HOME in locations,
    )


def _plan_skip_locked(splitter: QuerySplitter) -> SkipLockedPlan | None:
    select, source, rewriter = splitter.select, splitter.block.sources[0], splitter.rewriter
    if not (
        select.lock and select.lock.wait_option == "SKIP LOCKED" and select.limit and len(splitter.block.sources) == 1
    ):
        return None
    if source.table is None or is_aggregate(select) or select.distinct or find_windows(select):
        return None
    columns = [source.table.get_column(column) for column in source.table.identity_columns or ()]
    if not columns or not all(column.type.is_routable for column in columns):
        return None
    identity = tuple(
        Output(rewriter.render_column(ColumnRef(source, column.name.lower())), column.type) for column in columns
    )
    return SkipLockedPlan(
        identity,
        splitter.build_body({source.node: f"{rewriter.render_table_name(source)} AS {quote_identifier(source.name)}"}),
    )


def _get_definition_version(relation: Table | View, statement: s.Query | s.Write) -> int:
    return (
        relation.write_version
        if isinstance(relation, Table) and isinstance(statement, s.Write)
        else relation.definition_version
    )


def _get_lock_clause(statement: s.Query | s.Write, nodes: list[s.Node], context: PlanningContext) -> str:
    lock = next((node for node in nodes if isinstance(node, s.Lock)), None)
    if lock:
        return context.build_lock_clause(lock.exclusive, lock.wait_option)
    return context.build_lock_clause(not isinstance(statement, s.Insert)) if isinstance(statement, s.Write) else ""


def _find_side_effects(statement: s.Query | s.Write, nodes: list[s.Node]) -> SideEffects:
    variables = [node.name for node in nodes if isinstance(node, s.Variable) and node.value]
    variables += [*node.variables for node in nodes if isinstance(node, s.Into)]
    found_rows = any(isinstance(node, s.Select) and node.calc_found_rows for node in nodes)
    return SideEffects(tuple(dict.fromkeys(variables)), found_rows, any(map(functions.is_insert_id_setter, nodes)))


def _reject_unshardable(locality: Locality, nodes: list[s.Node]) -> None:
    """Raise an error for constructs that can't give a correct result on sharded tables."""
    scopes = locality.scopes
    if not any(isinstance(location, str) for location in locality.get_locations(scopes.statement)):
        return
    filters = {*group.conditions for block in scopes.blocks.values() for group in block.join_group.iter_groups()}
    for node in nodes:
        if isinstance(node, s.Into) and not node.variables:
            raise build_unsupported_error(
                "SELECT ... INTO OUTFILE from sharded tables", "fetch the rows and write the file in the client"
            )
        if isinstance(node, s.Call) and node.name in functions.HOME_FUNCTIONS:
            raise build_unsupported_error(
                f"{node.name}() in a statement on sharded tables", "call it in a statement of its own"
            )
        if isinstance(node, s.Call) and node.name == "ROWNUM" and scopes.context.flavor.has_rownum:
            raise build_unsupported_error("ROWNUM() in a statement on sharded tables", "use LIMIT or ROW_NUMBER()")
        if isinstance(node, s.Call) and node.name == "MATCH" and node not in filters:
            refs = [scopes.refs.get(argument) for argument in node.arguments]
            if any(ref and ref.source.table and ref.source.table.rule for ref in refs):
                raise build_unsupported_error(
                    "the relevance that MATCH gives on a sharded table, which each library would score by its own rows",
                    "use MATCH only as a condition in WHERE, or keep the table single or broadcast",
                )


def _reject_internal_state_reads(scopes: Scopes) -> None:
    """Raise an error for @@in_transaction and _rowid.

    A distributed statement finishes on the router's connections and temporary tables, which have their own transactions
    and primary keys.
    """
    for node in scopes.statement.walk():
        if functions.get_session_variable(node) == "in_transaction":
            raise build_unsupported_error(
                "@@in_transaction in a statement across libraries", "select it in a statement of its own"
            )
        resolved = node in scopes.refs or node in scopes.aliases
        if isinstance(node, s.Column) and node.name.lower() == "_rowid" and not resolved:
            raise build_unsupported_error("_rowid on sharded or broadcast tables", "name the primary key's column")


def _reject_row_assignments(scopes: Scopes, query: s.Query) -> None:
    for node, block in scopes.blocks.items():
        assigns = any(isinstance(child, s.Variable) and child.value for child in node.walk(False))
        is_single_row = isinstance(node, s.Select) and (
            (is_aggregate(node) and not node.group) or node.limit is not None
        )
        if assigns and not is_single_row and any(source.table for source in block.sources):
            raise build_unsupported_error(
                "assigning a variable row by row across libraries",
                "use a window function such as ROW_NUMBER(), or SELECT ... INTO",
            )


def plan_server_explain(text: ParameterizedSql, context: PlanningContext) -> tuple[str, Template, str]:
    """Return the datanode, SQL and database for a server's EXPLAIN.

    The database is a library if the tables share a rule, or else the model database.
    """
    statement = StatementParser(text.sql, context.lexer).read_statement()
    scopes, placement = Scopes(statement, replace(context, describe_table=lambda _: None)), context.placement
    locations = Locality(PredicatePropagation(scopes, text), use_sizes=False).get_locations(statement)
    library = (
        placement.libraries[rule][0] if len(locations) == 1 and isinstance(rule := next(iter(locations)), str) else None
    )
    if any(source.table and source.table.split for source in scopes.sources.values()):
        library = None
    rewriter = SqlRewriter(scopes, text, on_model=library is None and bool(locations - {DatanodeTarget.HOME}))
    datanode, database = library or (placement.home, placement.model_database)
    return datanode, rewriter.render(statement), database
