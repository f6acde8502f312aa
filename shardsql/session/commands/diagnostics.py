"""SHOW WARNINGS and SHOW ERRORS. A server keeps only the diagnostics of the last physical statement that it ran."""

from shardsql.error_codes import ER_NOT_SUPPORTED_YET
from shardsql.session.protocol import CommandSession
from shardsql.session.retry import translate_message
from shardsql.sql.token_stream import TokenStream
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result, Row

DIAGNOSTIC_KEYWORDS = ("WARNINGS", "ERRORS", "COUNT")
DIAGNOSTICS_STRATEGY = "diagnostics"


def show_diagnostics(session: CommandSession, tokens: TokenStream) -> Result:
    """Execute SHOW WARNINGS, SHOW ERRORS or SHOW COUNT(*). `tokens` must be at WARNINGS, ERRORS or COUNT."""
    session.statement.record_strategy(DIAGNOSTICS_STRATEGY)
    connection, transaction = session.dispatcher.last_connection, session.transaction
    if connection is None or connection.closed:
        datanode = transaction.choose_datanode()
        connection = (
            branch.connection
            if (branch := transaction.branches.get(datanode))
            else transaction.get_connection(datanode)
        )
    result = connection.execute(tokens.sql[: tokens.end_offset])
    count = session.variables.counters["warning_count"]
    if not count and session.cluster.server_properties.flavor.is_mariadb:  # MariaDB keeps them if no table is used.
        return result
    is_count, keywords = tokens.keyword == "COUNT", tokens.skip_to("LIMIT")
    if "ERRORS" in keywords:
        rows, count = ([session.last_error], 1) if session.last_error else ([], 0)
    else:
        rows = [session.last_error] if session.last_error else _fetch_warnings(session, connection, count)
    match tokens.skip_to():
        case ["LIMIT", offset, ",", limit] | ["LIMIT", limit, "OFFSET", offset]:
            rows = rows[int(offset) :][: int(limit)]
        case ["LIMIT", limit]:
            rows = rows[: int(limit)]
    result.rows = [(count,)] if is_count else rows
    result.rowcount = len(result.rows)
    return result


def _fetch_warnings(session: CommandSession, connection: ServerConnection, count: int) -> list[Row]:
    if not count:
        return []
    server_rows, server_count = (
        connection.execute("SHOW WARNINGS").rows,
        connection.execute("SHOW COUNT(*) WARNINGS").value,
    )
    rows: list[Row] = [
        (level, code, translate_message(text, session.placement)) for level, code, text in server_rows[:count]
    ]
    if server_count < count:
        note = f"shardsql cannot list {count - server_count} of this statement's {count} warnings, as it ran in parts"
        rows.append(("Note", ER_NOT_SUPPORTED_YET, note))
    return rows
