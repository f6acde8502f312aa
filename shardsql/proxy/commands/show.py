"""SHOW through the proxy. Results describe the logical database and the proxy, never a datanode."""

import re
import time
from collections.abc import Mapping

from shardsql.errors import build_unsupported_error
from shardsql.metadata.catalog import quote_ident
from shardsql.proxy.authorization import allowlists
from shardsql.proxy.authorization.authorizer import build_access_error, build_database_error
from shardsql.proxy.client import Client
from shardsql.proxy.protocol import responses
from shardsql.sql.command_parser import DATABASE_ROW_SUBJECTS, ShowStatement, parse_show
from shardsql.sql.token_list import TokenList
from shardsql.transport.result import Result, Row

_COMPARISON = r"(?:\( )*(?:\w+|\?) (?:(?:=|<>|!=|(?:NOT )?LIKE) \? |(?:NOT )?IN \( \? (?:, \? )*\) )(?:\) )*"
_SAFE_FILTER = re.compile(rf"(?:LIKE \? |WHERE {_COMPARISON}(?:(?:AND|OR) {_COMPARISON})*)?")
"""Matches the allowed filters.

The server evaluates a filter on rows that the proxy then hides, so a more complex one could leak them through a
variable or a warning.
"""
_PROCESS_COLUMNS = ("Id", "User", "Host", "db", "Command", "Time", "State", "Info")


def execute_show(client: Client, tokens: TokenList) -> Result:
    """Authorize and execute the SHOW statement in `tokens`, and remove the rows that the client may not see."""
    statement = parse_show(tokens.create_stream())
    _authorize_subject(client, tokens, statement)
    subject = statement.subject
    if subject == "PROCESSLIST":
        return _build_process_list(client)
    if subject == "GRANTS":
        grant = f"GRANT ALL PRIVILEGES ON {quote_ident(client.database)}.* TO {quote_ident(client.user)}@`%`"
        return responses.build_result([f"Grants for {client.user}@%"], [(grant,)])
    by_database = subject in DATABASE_ROW_SUBJECTS
    filtered = by_database or subject in ("VARIABLES", "STATUS")
    if filtered and not _SAFE_FILTER.fullmatch(tokens.join_keywords(statement.clause_index, len(tokens))):
        raise build_unsupported_error(
            f"this condition in SHOW {subject}", "compare columns with strings by =, LIKE or IN"
        )
    result = client.execute(tokens.sql)
    if by_database:
        result.rows = [row for row in result.rows if row[0] == client.database]
    elif subject == "VARIABLES":
        result.rows = _override_values(
            [row for row in result.rows if allowlists.READABLE_VARIABLES.fullmatch(row[0])],
            client.get_proxy_variables(),
        )
    elif subject == "STATUS":
        status = client.get_server_status()
        result.rows = _override_values([row for row in result.rows if row[0] in status], status)
    return mask_result_names(client, result)


def _authorize_subject(client: Client, tokens: TokenList, statement: ShowStatement) -> None:
    """Raise an error unless `statement` has an allowed subject, and names no database but the logical one."""
    shows_other_user = statement.subject == "GRANTS" and tokens[2].keyword and tokens[3].keyword != "CURRENT_USER"
    if shows_other_user or not allowlists.SHOW_SUBJECTS.fullmatch(statement.subject):
        raise build_access_error(f"SHOW {tokens[1].keyword}")
    for index in statement.database_indexes:
        if tokens[index + 1].keyword not in ("", "LIKE", "WHERE"):
            raise tokens.build_syntax_error(index + 1)
        if (name := tokens.get_value(index)) != client.database:
            raise build_database_error(name)


def _override_values(rows: list[Row], values: Mapping[str, object]) -> list[Row]:
    return [(name, str(values[name]) if name in values else value) for name, value in rows]


def _build_process_list(client: Client) -> Result:
    now, rows = time.monotonic(), []
    for slot in client.worker.slots:
        if slot.user == client.slot.user:
            command, state = ("Query", "executing") if slot.is_busy else ("Sleep", "")
            info = (slot.is_busy and slot.info.decode(errors="replace")) or None
            elapsed = max(0, int(now - slot.since))
            rows.append((slot.id, client.user, slot.host.decode(), client.database, command, elapsed, state, info))
    return responses.build_result(_PROCESS_COLUMNS, rows, integer_columns=("Id", "Time"))


def mask_result_names(client: Client, result: Result) -> Result:
    """Replace physical database names in `result`, a datanode's report on a statement that was sent to a library."""
    result.rows = [
        tuple(
            responses.mask_physical_names(value, client.database) if isinstance(value, str) else value for value in row
        )
        for row in result.rows
    ]
    return result
