"""Authorizing a client's statement, and dispatching it to the session or to one of the proxy's own commands."""

import re
from collections.abc import Iterator

from shardsql.error_codes import (
    ER_BAD_FIELD_ERROR,
    ER_NO_SUCH_TABLE,
    ER_NON_UNIQ_ERROR,
    ER_PARSE_ERROR,
    ER_SP_DOES_NOT_EXIST,
    ER_WRONG_VALUE_COUNT_ON_ROW,
)
from shardsql.errors import Error, OperationalError, build_unsupported_error, get_error_code
from shardsql.metadata.catalog import quote_ident
from shardsql.proxy.authorization import allowlists
from shardsql.proxy.authorization.authorizer import (
    StatementAuthorizer,
    build_access_error,
    get_ddl_kind,
    parse_system_variable,
)
from shardsql.proxy.client import Client
from shardsql.proxy.commands.set_statement import execute_set
from shardsql.proxy.commands.show import execute_show, mask_result_names
from shardsql.proxy.worker_context import CACHE_ENTRY_BYTES
from shardsql.session.commands.dispatch import check_syntax
from shardsql.sql.classify import (
    DDL_VERBS,
    DEFINITION_VERBS,
    DML_VERBS,
    EXPLAIN_VERBS,
    MAINTENANCE_VERBS,
    PROGRAM_KINDS,
    TRANSACTION_VERBS,
    get_verb,
)
from shardsql.sql.lexer import Lexer, LiteralRows
from shardsql.sql.token_list import Edit, TokenList
from shardsql.sql.token_stream import build_syntax_error
from shardsql.transport.result import Field, Result

_CACHEABLE_VERBS = (*DML_VERBS, *TRANSACTION_VERBS, "XA")
_EXPRESSION_VERBS = (*DML_VERBS, "SET", "DO", "CALL", "VALUES", "KILL")
_SESSION_VERBS = ("", *_CACHEABLE_VERBS, *DDL_VERBS, "TABLE", "VALUES", "DO", "CALL")
_WORKAROUNDS = {
    "LOCK": "use SELECT ... FOR UPDATE or GET_LOCK(), and dump with mysqldump --skip-add-locks",
    "FLUSH": "dump with mysqldump --single-transaction, or run it on the datanodes themselves",
    "LOAD": "send the rows as INSERT statements",
    **dict.fromkeys(("PREPARE", "EXECUTE", "DEALLOCATE"), "use your driver's prepared statements"),
}
_USER_FUNCTIONS = ("USER", "CURRENT_USER", "SESSION_USER", "SYSTEM_USER")
_NAME_PREFIXES = (".", "INSERT", "REPLACE", "LOW_PRIORITY", "DELAYED", "IGNORE", "INTO", "CALL")
_STATIC_ERROR_CODES = (ER_NO_SUCH_TABLE, ER_NON_UNIQ_ERROR, ER_BAD_FIELD_ERROR, ER_WRONG_VALUE_COUNT_ON_ROW)
_STATEMENT_SEPARATOR = re.compile(r";[\s;]*+(?=.)")
_LIMIT = re.compile(r"(max_statement_time|sql_select_limit) ?= ?([0-9]{1,10})")
_SET_STATEMENT = re.compile(rf"(?ia)SET STATEMENT {_LIMIT.pattern}(?:, ?{_LIMIT.pattern})? FOR (?!\s*SET\b)")


def split_statements(client: Client, text: str) -> Iterator[tuple[str, bool]]:
    """Yield each statement of `text`, and whether more follow.

    Run each before requesting the next, because it may change how quotes are parsed.
    """
    lexer, masked, offset = None, "", 0
    while True:
        if lexer is not client.session.variables.lexer:
            lexer, text, offset = client.session.variables.lexer, client.unwrap_comments(text[offset:]), 0
            masked = lexer.mask_quoted(text)
        if (separator := _find_separator(text, masked, offset, lexer)) is None:
            yield text[offset:], False
            return
        yield text[offset : separator.start()], True
        offset = separator.end()


def _find_separator(text: str, masked: str, offset: int, lexer: Lexer) -> re.Match[str] | None:
    """Find the separator after the statement at `offset`. A stored program extends to the end of `text`."""
    separator = _STATEMENT_SEPARATOR.search(masked, offset)
    if (
        separator
        and get_verb(masked[offset : separator.start()]) == "CREATE"
        and get_ddl_kind(TokenList(text[offset : separator.start()], lexer)) in PROGRAM_KINDS
    ):
        return None
    return separator


def execute_statement(client: Client, sql: str) -> Result:
    """Authorize and execute the single statement `sql` for `client`."""
    lexer, worker = client.session.variables.lexer, client.worker
    sql = client.unwrap_comments(sql)
    if ";" in sql and (separator := _find_separator(sql, lexer.mask_quoted(sql), 0, lexer)):
        raise build_syntax_error(f"near '{sql[separator.end() :][:60]}'")
    if worker.cluster.server_properties.flavor.has_set_statement and (match := _SET_STATEMENT.match(sql)):
        return _execute_with_limits(client, dict(_LIMIT.findall(match[0].lower())), sql[match.end() :])
    sql = client.convert_charset(sql)
    stripped, rows = (sql, None) if sql.startswith("SELECT") else lexer.extract_rows(sql)
    texts = lexer.split_literals(stripped)[0]
    if (texts, lexer) not in worker.authorized_fingerprints:
        tokens = TokenList(stripped, lexer)
        authorizer = _authorize_statement(client, tokens)
        edits = _build_edits(client, tokens, authorizer)
        if edits or tokens[0].keyword not in _CACHEABLE_VERBS:
            return _dispatch_statement(client, TokenList(tokens.apply_edits(edits), lexer) if edits else tokens, rows)
        if authorizer.is_cacheable and authorizer.is_fully_parsed:
            worker.authorized_fingerprints.put((texts, lexer), True, CACHE_ENTRY_BYTES + sum(map(len, texts)))
    return client.execute(stripped, True, rows)


def _execute_with_limits(client: Client, limits: dict[str, str], sql: str) -> Result:
    """Execute `sql` with `limits` set temporarily.

    MariaDB's JDBC driver limits time and rows with SET STATEMENT ... FOR.
    """
    variables = client.session.variables
    previous = {name: variables.auxiliary_settings.get(name) for name in limits}
    try:
        for name, value in limits.items():
            variables.set_value(name, value)
        return execute_statement(client, sql)
    finally:
        for name, old in previous.items():
            variables.set_value(name, old)


def _authorize_statement(client: Client, tokens: TokenList) -> StatementAuthorizer:
    if tokens[0].keyword not in ("KILL", "FLUSH") and allowlists.ADMIN_STATEMENTS.match(tokens.join_keywords()):
        raise build_access_error(tokens[0].keyword)
    authorizer = StatementAuthorizer(tokens, client.database, client.worker.server_info)
    try:
        authorizer.authorize_statement()
    except Error:
        if not authorizer.is_fully_parsed or (tokens[0].keyword in DEFINITION_VERBS and not get_ddl_kind(tokens)):
            check_syntax(client.session, tokens.sql)
        raise
    return authorizer


def _build_edits(client: Client, tokens: TokenList, authorizer: StatementAuthorizer) -> list[Edit]:
    """Return the edits that substitute the proxy's values for connection functions and variables.

    SELECT USER() -> SELECT 'app@10.0.0.7' AS `USER()`
    """
    if tokens[0].keyword not in _EXPRESSION_VERBS:
        return []
    targets = {first for first, _ in tokens.iter_list_items(1)} if tokens[0].keyword == "SET" else set()
    values = {
        i: value for i in range(len(tokens)) if i not in targets and (value := _get_proxy_value(client, tokens, i))
    }
    edits = [(tokens[i].start, tokens[last].end, f" {text} ") for i, (last, text) in values.items()]
    for first, last in authorizer.unnamed_items if values else ():
        if any(first <= i <= last for i in values):
            edits.append(
                (tokens[last].end, tokens[last].end, f" AS {quote_ident(tokens.get_text(first, last)[:255])} ")
            )
    return [*edits, *authorizer.edits]


def _get_proxy_value(client: Client, tokens: TokenList, index: int) -> tuple[int, str] | None:
    """Return the last token index and the proxy's value of the expression at `index`.

    Return None unless the expression would describe a datanode's connection.
    """
    keyword, is_call = tokens[index].keyword, tokens.join_keywords(index + 1, 2) == "( ) "
    literal = client.session.variables.escaper.format_literal
    if keyword == "@@":
        _, name, last = parse_system_variable(tokens, index)
        value = client.get_proxy_variables().get(name)
        return None if value is None else (last, literal(value) if isinstance(value, str) else _format_unsigned(value))
    if tokens[index - 1].keyword in _NAME_PREFIXES:  # As in INSERT INTO user () VALUES ().
        return None
    if keyword == "CURRENT_USER" or (keyword in _USER_FUNCTIONS and is_call):
        return index + 2 * is_call, literal(f"{client.user}@{'%' if keyword == 'CURRENT_USER' else client.host}")
    # IS_USED_LOCK() returns a datanode's connection id, so CONNECTION_ID() must stay comparable with it.
    if keyword == "CONNECTION_ID" and is_call and not any(token.keyword == "IS_USED_LOCK" for token in tokens):
        return index + 2, _format_unsigned(client.slot.id)
    return None


def _format_unsigned(number: int) -> str:
    """Return `number` as a cast. In ORDER BY, a bare number would be an ordinal."""
    return f"CAST({number} AS UNSIGNED)"


def _dispatch_statement(client: Client, tokens: TokenList, rows: LiteralRows | None) -> Result:
    verb = tokens[0].keyword
    if verb == "SET":
        return execute_set(client, tokens)
    if verb == "SHOW":
        return execute_show(client, tokens)
    if verb == "USE" and len(tokens) == 2:
        client.use_database(tokens.get_value(1))
        return Result()
    if verb == "KILL":
        return _execute_kill(client, tokens)
    if verb == "UNLOCK" or (verb == "LOCK" and _is_read_local_lock(tokens)):
        return _set_snapshot(client, hold=verb == "LOCK")
    if verb in (*EXPLAIN_VERBS, *MAINTENANCE_VERBS):
        return mask_result_names(client, client.execute(tokens.sql))
    if verb == "DROP" and get_ddl_kind(tokens) == "FUNCTION":
        return _drop_function(client, tokens)
    if verb in _SESSION_VERBS:
        return client.execute(tokens.sql, True, rows)
    check_syntax(client.session, tokens.sql)
    raise build_unsupported_error(f"{verb} statements", _WORKAROUNDS.get(verb, "run them on the datanodes themselves"))


def _execute_kill(client: Client, tokens: TokenList) -> Result:
    first = 1 + (tokens[1].keyword in ("QUERY", "CONNECTION"))
    connection_id = client.execute(f"SELECT CAST({tokens.get_text(first, len(tokens) - 1)} AS UNSIGNED) LIMIT 1").value
    client.kill_connection(connection_id or 0, only_query=tokens[1].keyword == "QUERY")
    return Result()


def _is_read_local_lock(tokens: TokenList) -> bool:
    endings = {tokens.join_keywords(max(stop - 2, 0), 2) for _, stop in tokens.iter_list_items(2)}
    return tokens[1].keyword in ("TABLE", "TABLES") and endings == {"READ LOCAL "}


def _set_snapshot(client: Client, hold: bool) -> Result:
    """Start a snapshot if `hold`, or else end it.

    This emulates READ LOCAL, which mysqldump sends to read stable tables while others write.
    """
    if hold:
        client.execute("COMMIT")
        client.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        client.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")
    elif client.holds_snapshot and client.session.transaction.read_only:
        client.execute("COMMIT")
    client.holds_snapshot = hold
    return Result()


def _drop_function(client: Client, tokens: TokenList) -> Result:
    """Execute DROP FUNCTION only for a stored function. The same statement could drop a server's loadable function."""
    name = tokens.get_value(len(tokens) - 1)
    if f"FUNCTION {name.upper()}" in client.worker.cluster.refresh_placement().routines:
        return client.execute(tokens.sql)
    if tokens[2].keyword != "IF":
        raise OperationalError(ER_SP_DOES_NOT_EXIST, f"FUNCTION {client.database}.{name} does not exist")
    return client.execute("COMMIT")


def describe_statement(client: Client, sql: str, example: str) -> tuple[Field, ...]:
    """Return the result columns of `sql`, which has placeholders, from the model tables.

    `example` is `sql` with values. If no columns are returned, a client takes them from the first execution.
    """
    variables, worker = client.session.variables, client.worker
    key = (sql, variables.fingerprint, worker.cluster.placement.version)
    if variables.temporary_tables or (fields := worker.description_cache.get(key)) is None:
        tokens = TokenList(example, variables.lexer)
        _authorize_statement(client, tokens)
        is_single = not any(token.keyword == ";" for token in tokens)
        fields = (
            _describe_on_model(client, TokenList(sql, variables.lexer))
            if tokens[0].keyword in DML_VERBS and is_single
            else ()
        )
        if not variables.temporary_tables:
            worker.description_cache.put(key, fields, CACHE_ENTRY_BYTES + len(sql) + 200 * len(fields))
    return fields


def _describe_on_model(client: Client, tokens: TokenList) -> tuple[Field, ...]:
    cluster, variables = client.worker.cluster, client.session.variables
    placement = cluster.placement
    edits = [
        (token.start, token.end, quote_ident(placement.model_database))
        for index, token in enumerate(tokens)
        if token.name == client.database and tokens[index + 1].keyword == "."
    ]
    if variables.temporary_tables & {token.name for token in tokens}:
        return ()
    try:
        with cluster.pool.use_auxiliary(placement.home, variables.auxiliary_settings) as connection:
            connection.execute(f"USE {quote_ident(placement.model_database)}")
            metadata = connection.describe_statement(tokens.apply_edits(edits))
            connection.execute(f"USE {quote_ident(placement.name)}")
    except Error as error:
        if get_error_code(error) == ER_PARSE_ERROR or (get_error_code(error) in _STATIC_ERROR_CODES and not edits):
            raise
        return ()
    return metadata.fields if metadata else ()
