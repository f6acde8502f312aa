"""SET through the proxy.

Only unprivileged session variables are allowed, and the proxy handles character sets itself.
"""

from shardsql.proxy.authorization import allowlists
from shardsql.proxy.authorization.authorizer import build_access_error, build_variable_error
from shardsql.proxy.client import Client
from shardsql.proxy.protocol.charsets import UTF8, get_charset, to_utf8mb4_collation
from shardsql.sql.command_parser import (
    SESSION_SCOPES,
    Assignment,
    CharsetAssignment,
    SetOther,
    SetTransaction,
    SetVariables,
    SystemAssignment,
    parse_set,
)
from shardsql.sql.token_list import TokenList
from shardsql.sql.token_stream import ParseError, build_syntax_error
from shardsql.transport.result import Result

_PROXY_VARIABLES = ("character_set_client", "character_set_results")


def execute_set(client: Client, tokens: TokenList) -> Result:
    """Authorize and execute the SET statement in `tokens`."""
    stream = tokens.create_stream()
    stream.expect("SET")
    try:
        statement = parse_set(stream)
    except ParseError as error:
        raise build_syntax_error(error) from None
    match statement:
        case SetOther(keyword):
            raise build_access_error(f"SET {keyword}")
        case SetTransaction(scope):
            _authorize_scope(scope)
        case SetVariables(assignments):
            for assignment in assignments:
                if isinstance(assignment, SystemAssignment):
                    _authorize_assignment(client, assignment)
            if any(map(_sets_client_charset, assignments)):
                for assignment in assignments:
                    _apply_assignment(client, assignment)
                return Result()
    return client.execute(tokens.sql)


def _authorize_scope(scope: str) -> None:
    if scope not in SESSION_SCOPES:
        raise build_access_error(f"SET {scope}")


def _authorize_assignment(client: Client, assignment: SystemAssignment) -> None:
    """Raise an error unless `assignment` is to an allowed session variable."""
    name = assignment.name
    _authorize_scope(assignment.scope)
    if allowlists.SPECIAL_SET_KEYWORDS.fullmatch(name.upper()):
        raise build_access_error(f"SET {name.upper()}")
    sets_innodb = name.endswith("storage_engine") and (_get_constant(assignment) or "").upper() == "INNODB"
    if not (allowlists.SETTABLE_VARIABLES.fullmatch(name) or sets_innodb):
        raise build_variable_error(name, client.worker.server_info)


def _sets_client_charset(assignment: Assignment) -> bool:
    return isinstance(assignment, CharsetAssignment) or assignment.name in _PROXY_VARIABLES


def _apply_assignment(client: Client, assignment: Assignment) -> None:
    if isinstance(assignment, CharsetAssignment):
        _set_names(client, assignment)
    elif isinstance(assignment, SystemAssignment) and assignment.name in _PROXY_VARIABLES:
        _set_charset(client, assignment.name, _evaluate_value(client, assignment))
    else:
        client.execute(f"SET {assignment.sql}")


def _get_constant(assignment: SystemAssignment) -> str | None:
    """Return the value of `assignment` if it is a single name or string, or else None."""
    token, *others = assignment.value_tokens
    return token.text if not others and (token.name or token.keyword == "?") else None


def _evaluate_value(client: Client, assignment: SystemAssignment) -> str:
    if (constant := _get_constant(assignment)) is not None:
        return constant
    value = client.execute(f"SELECT {assignment.value_sql} LIMIT 1").value
    return value.decode(errors="replace") if isinstance(value, bytes) else str("NULL" if value is None else value)


def _set_charset(client: Client, variable: str, name: str) -> None:
    if variable == "character_set_client":
        client.charset = get_charset(name)
    else:
        # NULL and BINARY request no conversion; each column definition then gives its character set.
        client.result_charset = UTF8 if name.upper() in ("NULL", "BINARY") else get_charset(name)


def _set_names(client: Client, assignment: CharsetAssignment) -> None:
    charset = get_charset(assignment.charset)
    if assignment.collation is not None:
        collation = client.session.variables.escaper.quote_string(to_utf8mb4_collation(assignment.collation))
        client.execute(f"SET collation_connection = {collation}")
    elif charset is UTF8:
        client.execute("SET NAMES utf8mb4")
    else:
        client.execute(f"SET collation_connection = {client.worker.server_info.collations[charset.collation].name}")
    client.charset = client.result_charset = charset
