"""One attempt at a statement: finding or building its plan and executing it, or dispatching it as a command."""

import time
from collections.abc import Sequence
from typing import Protocol

from shardsql.ddl.stored_programs import find_referenced_tables, has_only_single_tables
from shardsql.error_codes import ER_NET_PACKET_TOO_LARGE
from shardsql.errors import OperationalError, build_unsupported_error
from shardsql.execute.executor import build_planning_context, execute_plan
from shardsql.execute.plan_cache import GUARD_SKIP_SECONDS, CachedPlan, PlanCache
from shardsql.execute.write import foreign_keys
from shardsql.plan import planner
from shardsql.plan.plans import DatanodeTarget, Plan, Route, SideEffects
from shardsql.plan.scopes import PlanningContext
from shardsql.session.commands import dispatch
from shardsql.session.protocol import CommandSession
from shardsql.sql.classify import DML_VERBS, get_verb
from shardsql.sql.expression_parser import MAX_NESTING, NestingDepthError
from shardsql.sql.lexer import LiteralRows
from shardsql.sql.statement_parser import StatementParser
from shardsql.sql.templates import ParameterizedSql
from shardsql.sql.token_stream import ParseError
from shardsql.transaction import cluster_snapshot
from shardsql.transport.result import Result

_MAX_FINGERPRINT_CHARACTERS = 2**23
_MAX_NESTING_DEPTH = 17


class _AttemptSession(CommandSession, Protocol):
    """A session as its commands see it, and what planning needs besides."""

    @property
    def plan_cache(self) -> PlanCache: ...
    @property
    def is_pinned(self) -> bool: ...

    def advance_placement(self) -> bool: ...


def execute_attempt(session: _AttemptSession, sql: str, stream: bool, rows: LiteralRows | None) -> Result:
    """Execute `sql` once in `session`, under its current placement. `Session.execute` describes `rows`."""
    variables, transaction, dispatcher = session.variables, session.transaction, session.dispatcher
    statement, lexer = dispatcher.statement, variables.lexer
    if len(sql) > 2**16:
        _check_statement_size(session, sql)
    if "/*" in sql:
        sql = lexer.unwrap_comments(
            sql, session.cluster.server_properties.version, session.cluster.server_properties.flavor.is_mariadb
        )
    if rows is None and not sql.startswith(("SELECT", "UPDATE", "DELETE")):
        sql, rows = lexer.extract_rows(sql)
    texts, literals = lexer.split_literals(sql)
    cached_plan = (
        None if variables.temporary_tables else session.plan_cache.get((texts, lexer), literals, session.placement)
    )
    if cached_plan is None:
        if get_verb(sql) not in DML_VERBS:
            statement.record_strategy("command")
            if transaction.routing:
                transaction.routing.route_command(transaction, sql)
            return dispatch.execute_command(session, sql)
        cached_plan = plan_statement(session, texts, literals)
    if transaction.abort_cause:
        transaction.raise_if_aborted()
    plan = cached_plan.plan
    if transaction.routing:
        transaction.routing.route_plan(transaction, plan, literals, session.placement)
    if not transaction.used_tables and (plan.definition_versions or plan.is_write) and transaction.is_open:
        cluster_snapshot.begin_table_access(transaction)
    if plan.pins_home_connection:
        transaction.connections.bind_to_home()
    now = time.monotonic()
    skips_guards = session.is_pinned or (now < cached_plan.skip_guards_until and not plan.lock_clause)
    if not skips_guards:
        statement.add_plan_guards(plan.definition_versions)
    if plan.lock_clause or transaction.isolation_level == "SERIALIZABLE":
        statement.record_locking()
    if cached_plan.fast_path and (result := cached_plan.fast_path(dispatcher, literals, rows, stream)):
        statement.record_libraries(1)
    else:
        result = _execute_general(session, cached_plan, texts, literals, rows, stream)
    if not skips_guards and isinstance(plan.strategy, Route):
        cached_plan.skip_guards_until = now + GUARD_SKIP_SECONDS
    if not (statement.nesting_depth or plan.is_write or plan.effects.found_rows):
        variables.counters["found_rows"] = len(result.rows)
    return result


def _execute_general(
    session: _AttemptSession,
    cached_plan: CachedPlan,
    texts: Sequence[str],
    literals: Sequence[str],
    rows: LiteralRows | None,
    stream: bool,
) -> Result:
    """Execute `cached_plan` without a fast path, and add its statistics to the statement's."""
    plan, statement, context = cached_plan.plan, session.statement, session.create_context(session.placement)
    context.literals, context.rows, context.selection_types = literals, rows, cached_plan.selection_types
    context.effects, context.lock_clause, context.uses_current_time = plan.effects, plan.lock_clause, plan.reads_clock
    result = execute_plan(context, cached_plan, texts, stream)
    statement.record_libraries(context.library_count)
    if context.strategy and not statement.nesting_depth:
        statement.record_strategy(context.strategy)
    return result


def execute_nested(session: _AttemptSession, sql: str) -> Result:
    """Execute `sql` as a part of the current statement, then restore that statement's guards and settings."""
    if session.statement.nesting_depth >= _MAX_NESTING_DEPTH:
        raise foreign_keys.build_cascade_depth_error(15)
    limit, session.variables.select_limit = session.variables.select_limit, None
    try:
        with session.statement.enter_nested(session.variables.get_fragment_settings(grouped=False)):
            return execute_attempt(session, sql, False, None)
    finally:
        session.variables.select_limit = limit


def plan_statement(session: _AttemptSession, texts: tuple[str, ...], literals: Sequence[str]) -> CachedPlan:
    """Plan the statement made of `texts` and `literals`, and add the plan to the cache."""
    text, lexer = ParameterizedSql(texts, literals), session.variables.lexer
    if sum(map(len, texts)) > _MAX_FINGERPRINT_CHARACTERS:
        raise OperationalError(
            ER_NET_PACKET_TOO_LARGE, "the statement has over 8 MB of text besides its IN lists and VALUES literals"
        )
    planning_context = build_planning_context(session.create_context(session.placement))
    try:
        plan = planner.plan_statement(text, StatementParser(text.sql, lexer), planning_context)
    except NestingDepthError, RecursionError:
        raise build_unsupported_error(f"SQL nested more than {MAX_NESTING} deep", "flatten it") from None
    except ParseError as error:
        plan = _plan_unparsed(session, text, planning_context, error)
    # An unknown table may be newly created, and must not be treated as a single table.
    if not (plan.reusable or session.is_pinned):
        is_stale = session.cluster.refresh_placement() is not session.placement
        if is_stale and session.advance_placement():
            return plan_statement(session, texts, literals)
    cache = PlanCache() if session.variables.temporary_tables else session.plan_cache
    return cache.put((texts, lexer), literals, session.placement, plan, session.cluster.key_normalizer)


def _plan_unparsed(
    session: _AttemptSession, text: ParameterizedSql, context: PlanningContext, error: ParseError
) -> Plan:
    """Route a statement that failed to parse to the home datanode, if it is valid and names only single tables."""
    sql = text.render_span(0, len(text.sql))
    dispatch.check_syntax(session, sql.format(*text.literals))
    if not has_only_single_tables(
        find_referenced_tables(text.sql, context.lexer, session.placement), session.placement
    ):
        raise build_unsupported_error(
            f"this syntax on sharded or broadcast tables ({error})", "write it in a more usual way"
        )
    return Plan(
        Route(DatanodeTarget.HOME, sql, is_write=True), (), (), SideEffects(), False, is_write=False, reusable=False
    )


def _check_statement_size(session: _AttemptSession, sql: str) -> None:
    if len(sql) > (limit := session.cluster.server_properties.max_packet):
        raise OperationalError(
            ER_NET_PACKET_TOO_LARGE,
            f"the statement is larger than the datanodes' max_allowed_packet ({limit} bytes)",
        )
