"""Reading back a statement's side effects on its server connection, so that they can be applied to other datanodes."""

from shardsql.cluster.pool import NO_SETTINGS, Settings
from shardsql.execute.context import ExecutionContext
from shardsql.transaction.variables import build_variable_select, format_user_variable, quote_variable
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result

_UNKNOWN_VALUE = "(changed by a statement)"
_UNSIGNED_FLAG = 32


def execute_with_effects(
    context: ExecutionContext,
    datanode: str,
    sql: str,
    *,
    writes: bool = False,
    stream: bool = False,
    overrides: Settings = NO_SETTINGS,
) -> Result:
    """Execute `sql` on `datanode`, and copy its side effects to the session's variables."""
    if not context.effects:
        return context.dispatcher.execute_single(datanode, sql, writes, stream, overrides)
    result = context.dispatcher.execute_single(datanode, sql, writes, False, overrides | get_initial_settings(context))
    assert context.dispatcher.last_connection is not None
    read_effects(context, context.dispatcher.last_connection)
    return result


def get_initial_settings(context: ExecutionContext) -> Settings:
    """Return the settings that give the server the session's LAST_INSERT_ID(), if the statement may change it.

    LAST_INSERT_ID(x) may never be evaluated, and then the old value must remain.
    """
    return {"last_insert_id": str(context.variables.counters["last_insert_id"])} if context.effects.insert_id else {}


def read_effects(context: ExecutionContext, connection: ServerConnection) -> None:
    """Copy the counters and user variables that the statement may have changed from `connection` to the session."""
    effects, variables = context.effects, context.variables
    if not effects:
        return
    items = ["FOUND_ROWS()", "LAST_INSERT_ID()", *map(build_variable_select, effects.variables)]
    result = connection.execute(f"SELECT {', '.join(items)} LIMIT 1")
    assert result.metadata is not None
    row, fields = result.rows[0], result.metadata.fields
    found_rows, insert_id = row[:2]
    connection.settings = connection.settings | dict.fromkeys(map(quote_variable, effects.variables), _UNKNOWN_VALUE)
    if effects.found_rows:
        variables.counters["found_rows"] = found_rows
    if effects.insert_id:
        variables.counters["last_insert_id"] = insert_id
        connection.settings["last_insert_id"] = _UNKNOWN_VALUE
    for position, name in zip(range(2, len(row), 3), effects.variables, strict=True):
        value, hexadecimal, collation = row[position : position + 3]
        variables.set_value(
            quote_variable(name),
            format_user_variable(value, hexadecimal, collation, bool(fields[position].flags & _UNSIGNED_FLAG)),
        )
