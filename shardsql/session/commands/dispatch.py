"""Statements that need no plan: transaction control, SET, SHOW and DDL."""

from collections.abc import Iterator

from shardsql.ddl.stored_programs import find_referenced_tables, has_only_single_tables
from shardsql.error_codes import ER_BAD_DB_ERROR, ER_EMPTY_QUERY, ER_PARSE_ERROR
from shardsql.errors import Error, OperationalError, build_unsupported_error, get_error_code
from shardsql.execute import session_effects
from shardsql.plan.plans import SideEffects
from shardsql.session.commands import set_statement, show, xa
from shardsql.session.commands.ddl import execute_ddl
from shardsql.session.commands.explain import validate_with_prepare
from shardsql.session.protocol import CommandSession
from shardsql.sql.classify import DDL_VERBS
from shardsql.sql.command_parser import parse_characteristics
from shardsql.sql.ddl_parser import parse_ddl
from shardsql.sql.table_definitions import DEFAULT_LEXER
from shardsql.sql.token_stream import ParseError, TokenStream, build_syntax_error
from shardsql.transaction import cluster_snapshot
from shardsql.transport.result import Result

_WORKAROUNDS = {
    "LOCK": "use SELECT ... FOR UPDATE or GET_LOCK(), and load dumps with `shardsql sql`",
    "CHECKSUM": "select an aggregate of CRC32() over the rows",
    "DEALLOCATE": "pass parameters to execute()",
    "LOAD": "insert the rows with executemany()",
    "PREPARE": "pass parameters to execute()",
    "EXECUTE": "pass parameters to execute()",
    "HANDLER": "use SELECT",
}


def execute_command(session: CommandSession, sql: str) -> Result:
    """Execute `sql`, a statement that needs no plan."""
    try:
        tokens = TokenStream(sql, session.variables.lexer)
        verb = tokens.keyword
        if tokens.at_end:
            if sql.strip("; \n\t\r"):  # A comment by itself is a statement that does nothing.
                return Result()
            raise OperationalError(ER_EMPTY_QUERY, "Query was empty")
        if verb not in ("ROLLBACK", "COMMIT", "XA"):
            session.transaction.raise_if_aborted()
        if verb in DDL_VERBS:
            return execute_ddl(session, parse_ddl(tokens, session.placement.name))
        _reject_multiple_statements(session, sql)
        tokens.read_token()
        return _dispatch_command(session, verb, tokens) or Result()
    except ParseError as error:
        raise build_syntax_error(error) from None


def _dispatch_command(session: CommandSession, verb: str, tokens: TokenStream) -> Result | None:
    transaction, remaining_sql = session.transaction, tokens.sql[tokens.next_start : tokens.end_offset]
    match verb:
        case "BEGIN" | "START" if tokens.at_end or tokens.accept("WORK") or tokens.accept("TRANSACTION"):
            _begin_transaction(session, *parse_characteristics(tokens)[1:])
        case "COMMIT" | "ROLLBACK":
            _end_transaction(session, verb, tokens)
        case "SAVEPOINT":
            transaction.set_savepoint(tokens.read_name())
        case "RELEASE":
            tokens.expect("SAVEPOINT")
            transaction.release_savepoint(transaction.get_savepoint(tokens.read_name()))
        case "SET":
            set_statement.execute_set(session, tokens)
        case "USE":
            if (name := tokens.read_name()) != session.placement.name:
                raise OperationalError(ER_BAD_DB_ERROR, f"Unknown database '{name}'")
        case "XA":
            return xa.execute_xa(session, tokens)
        case "SHOW":
            return _record_found_rows(session, show.execute_show(session, tokens))
        case "EXPLAIN" | "DESCRIBE" | "DESC":
            return _record_found_rows(session, show.execute_explain(session, tokens))
        case "ANALYZE" | "OPTIMIZE" | "CHECK":
            return show.execute_maintenance(session, tokens, verb)
        case "DO":
            set_statement.evaluate_for_effects(session, remaining_sql)
            if not session.cluster.server_properties.flavor.is_mariadb:  # To MySQL, DO is a SELECT of one row.
                session.variables.counters["found_rows"] = 1
            return None
        case "TABLE":
            return session.execute_rewritten(f"SELECT * FROM {remaining_sql}", False)
        case "VALUES":
            return session.execute_rewritten(f"(VALUES {remaining_sql})", False)
        case "CALL":
            return _call_procedure(session, tokens)
        case "UNLOCK":
            return None
        case _:
            check_syntax(session, tokens.sql)
            raise build_unsupported_error(
                f"{verb} statements", _WORKAROUNDS.get(verb, "run them on the datanodes themselves")
            )
    if not tokens.at_end:
        tokens.raise_parse_error()
    return None


def _record_found_rows(session: CommandSession, result: Result) -> Result:
    session.variables.counters["found_rows"] = len(result.rows)
    return result


def check_syntax(session: CommandSession, sql: str) -> None:
    """Have a server parse `sql`, and raise its syntax error (1064) if there is one."""
    try:
        validate_with_prepare(session, session.transaction.choose_datanode(), sql)
    except Error as error:
        if get_error_code(error) == ER_PARSE_ERROR:
            raise
    _reject_multiple_statements(session, sql)


def _reject_multiple_statements(session: CommandSession, sql: str) -> None:
    """Raise a syntax error if `sql` contains several statements. Server connections accept them, but users may not."""
    if ";" in session.variables.lexer.mask_quoted(sql).rstrip("; \n\t\r"):
        raise build_syntax_error("(send one statement at a time)")


def _begin_transaction(session: CommandSession, read_only: bool | None, snapshot: bool) -> None:
    transaction = session.transaction
    level, was_read_only = (
        (None, None) if transaction.is_in_progress else (transaction.isolation, transaction.read_only)
    )
    read_only = was_read_only if read_only is None else read_only
    session.commit()
    if snapshot:
        cluster_snapshot.begin_with_snapshot(transaction, level, read_only)
    else:
        transaction.begin(level, read_only)


def _end_transaction(session: CommandSession, verb: str, tokens: TokenStream) -> None:
    transaction = session.transaction
    tokens.accept("WORK")
    if verb == "ROLLBACK" and tokens.accept("TO"):
        tokens.accept("SAVEPOINT")
        transaction.roll_back_to_savepoint(transaction.get_savepoint(tokens.read_name()))
        return
    chain = tokens.accept("AND", "CHAIN")
    tokens.accept("AND", "NO", "CHAIN")
    tokens.accept("NO", "RELEASE")
    if not tokens.at_end:
        tokens.raise_parse_error()
    characteristics = transaction.isolation, transaction.read_only
    if verb == "COMMIT":
        session.commit()
    else:
        session.rollback()
    if chain:
        transaction.begin(*characteristics)


def _call_procedure(session: CommandSession, tokens: TokenStream) -> Result:
    name, placement, transaction = tokens.read_table_name(), session.cluster.refresh_placement(), session.transaction
    if not has_only_single_tables(
        find_referenced_tables(tokens.sql[tokens.next_start :], tokens.lexer, placement), placement
    ):
        raise build_unsupported_error("sharded or broadcast tables in the arguments of CALL", "select the values first")
    body = TokenStream(placement.routines.get(f"PROCEDURE {name.name.upper()}", ""), DEFAULT_LEXER)
    if {"COMMIT", "ROLLBACK", "START", *DDL_VERBS} & set(body.keywords[1:]) and set(transaction.branches) - {
        placement.home
    }:
        raise build_unsupported_error(
            f"calling {name.name}, which ends transactions, in one that spans datanodes", "commit first"
        )
    context = session.create_context(placement)
    # A procedure may call others, so any program's variables may change.
    programs = [TokenStream(text, DEFAULT_LEXER) for text in placement.routines.values() if "@" in text]
    context.effects = SideEffects(tuple(dict.fromkeys(_find_user_variables([tokens, *programs]))), insert_id=True)
    transaction.connections.bind_to_home()
    transaction.record_table_access()
    return session_effects.execute_with_effects(context, placement.home, tokens.sql[: tokens.end_offset], writes=True)


def _find_user_variables(streams: list[TokenStream]) -> Iterator[str]:
    for stream in streams:
        while not stream.at_end:
            if stream.keyword == "@":
                yield stream.read_variable_name()
            else:
                stream.read_token()
