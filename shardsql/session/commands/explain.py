"""Explaining how a statement would execute. It is planned and its keys are looked up; nothing is written or locked."""

from contextlib import suppress

from shardsql.errors import Error, build_unsupported_error
from shardsql.execute.context import ExecutionContext, PlanNotApplicableError
from shardsql.execute.executor import build_planning_context, get_distributed_plan
from shardsql.execute.routing import get_part_fields, route_literals, select_libraries
from shardsql.metadata.catalog import build_hex_literal, quote_ident
from shardsql.plan import planner
from shardsql.plan.explain import Explainer, Explanation
from shardsql.plan.keys import get_routing_domains
from shardsql.plan.plans import Distribute, LibraryTarget, Rewrite, Route
from shardsql.session.protocol import CommandSession
from shardsql.session.retry import translate_error
from shardsql.sql.classify import DML_VERBS
from shardsql.sql.templates import ParameterizedSql
from shardsql.sql.token_stream import ParseError, TokenStream


def explain_statement(session: CommandSession, sql: str) -> Explanation:
    """Return the explanation of how `sql` would execute in `session`."""
    lexer, properties = session.variables.lexer, session.cluster.server_properties
    sql = lexer.unwrap_comments(sql, properties.version, properties.flavor.is_mariadb)
    stripped_sql, rows = lexer.extract_rows(sql)
    with suppress(ParseError):  # Planning gives the server's own syntax error.
        if TokenStream(stripped_sql, lexer).keyword not in DML_VERBS:
            raise build_unsupported_error(
                "explaining this kind of statement", "give a SELECT, INSERT, REPLACE, UPDATE or DELETE"
            )
    texts, literals = lexer.split_literals(stripped_sql)
    cached_plan = session.plan_statement(texts, literals)
    context = session.create_context(session.placement)
    context.literals, context.rows = literals, rows
    explainer = Explainer(context.placement, literals, lambda target: select_libraries(context, target).numbers)
    initial_plan = cached_plan.plan.strategy
    if isinstance(initial_plan, Rewrite):
        return explain_statement(session, context.render_sql(initial_plan.sql, rows=context.format_values()))
    _validate_names(session, sql)
    if isinstance(initial_plan, Route) and _is_route_applicable(context, initial_plan):
        return explainer.explain_route(initial_plan, cached_plan.plan.is_write)
    if isinstance(initial_plan, Distribute):
        with suppress(_NotLiteralError):
            return explainer.explain_distribute(initial_plan, _route_insert_rows(context, initial_plan))
    return explainer.explain_distributed(get_distributed_plan(context, cached_plan, texts, allow_pushdown=True))


def build_sample_statement(session: CommandSession, sql: str) -> tuple[str, str]:
    """Return a datanode, and `sql` rewritten to a form that this datanode can plan by itself."""
    context = session.create_context(session.placement)
    texts, context.literals = session.variables.lexer.split_literals(sql)
    initial_plan = session.plan_statement(texts, context.literals).plan.strategy
    if isinstance(initial_plan, Rewrite):
        return build_sample_statement(session, context.render_sql(initial_plan.sql))
    context.placement = session.placement
    datanode, template, database = planner.plan_server_explain(
        ParameterizedSql(texts, context.literals), build_planning_context(context)
    )
    return datanode, context.render_sql(template, db=quote_ident(database))


def _validate_names(session: CommandSession, sql: str) -> None:
    """Raise the server's error for an unknown table or column.

    It uses PREPARE, since EXPLAIN can run stored functions.
    """
    datanode, physical_sql = build_sample_statement(session, sql)
    try:
        validate_with_prepare(session, datanode, physical_sql)
    except Error as error:
        raise translate_error(error, session.placement) from None


def validate_with_prepare(session: CommandSession, datanode: str, sql: str) -> None:
    """Validate `sql` on `datanode` with PREPARE, which accepts one statement and executes nothing."""
    settings = session.variables.auxiliary_settings | {"@shardsql_text": build_hex_literal(sql)}
    session.cluster.pool.execute(datanode, "PREPARE checked FROM @shardsql_text;DEALLOCATE PREPARE checked", settings)


def _is_route_applicable(context: ExecutionContext, plan: Route) -> bool:
    if not isinstance(plan.target, LibraryTarget):
        return True
    numbers = select_libraries(context, plan.target).numbers
    try:
        if len(numbers) > 1 or len(get_part_fields(context, plan.target, numbers)[numbers[0]]) > 1:
            return plan.can_scatter
    except PlanNotApplicableError:
        return False
    return (
        not plan.needs_home
        or context.placement.libraries[plan.target.rule][numbers[0]].datanode == context.placement.home
    )


class _NotLiteralError(Exception):
    """Raised when only a server can evaluate the rows' keys."""


def _route_insert_rows(context: ExecutionContext, plan: Distribute) -> list[int] | None:
    key, columns = plan.table.key_column, [name.lower() for name in plan.columns]
    if key is None:
        return None
    rows = context.rows if plan.rows is None else [[context.render_sql(value) for value in row] for row in plan.rows]
    name = key.name.lower()
    keys = [row[columns.index(name)].strip() if name in columns else "DEFAULT" for row in rows or ()]
    if key == plan.table.id_column and {"NULL", "DEFAULT", "0"} & {text.upper() for text in keys}:
        return None
    domain = get_routing_domains(context.placement, plan.table).get(name)
    numbers = route_literals(context, domain, keys) if domain else None
    if numbers is None and not plan.table.parent_foreign_key:
        raise _NotLiteralError
    return [number for number in numbers or () if number is not None]
