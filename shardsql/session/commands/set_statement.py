"""The SET statement."""

from typing import NamedTuple

from shardsql.cluster.server_properties import FOREIGN_MODES
from shardsql.errors import build_unsupported_error
from shardsql.session.protocol import CommandSession
from shardsql.sql.command_parser import (
    CLUSTER_SNAPSHOT,
    SESSION_SCOPES,
    Assignment,
    CharsetAssignment,
    SetOther,
    SetTransaction,
    SetVariables,
    UserAssignment,
    parse_set,
)
from shardsql.sql.token_stream import TokenStream
from shardsql.transaction.variables import format_system_variable, quote_variable

_WIRE_CHARSETS = ("character_set_client", "character_set_results")
_ISOLATION_VARIABLES = ("transaction_isolation", "tx_isolation")
_ROUTER_EVALUATED_TOKENS = {"SELECT", "LAST_INSERT_ID", "ROW_COUNT", "FOUND_ROWS", "@@", ":="}
_TEMPORARY_VARIABLE = quote_variable("@shardsql_value")
_UNSUPPORTED_VARIABLES = {
    "insert_id": "give the id in the INSERT",
    "auto_increment_increment": "choose how ids are made with `ids` in schema.yaml",
    "auto_increment_offset": "choose how ids are made with `ids` in schema.yaml",
    "sql_auto_is_null": "use LAST_INSERT_ID()",
    "completion_type": "say COMMIT AND CHAIN",
    "rand_seed1": "use RAND(seed)",
    "rand_seed2": "use RAND(seed)",
    "gtid_next": "set it on the datanodes themselves",
    "pseudo_thread_id": "set it on the datanodes themselves",
}
"""Variables that must keep their default, with workarounds. A change would affect one datanode, or not the router."""


class _EvaluatedAssignment(NamedTuple):
    name: str
    """The variable's name, quoted for SQL if it is a user variable."""
    value: object
    """The new value, as a SQL literal if it is for a user variable."""
    is_default: bool = False


def execute_set(session: CommandSession, tokens: TokenStream) -> None:
    """Execute the SET statement in `tokens`. As on a server, every value is evaluated before any is assigned.

    So a failure changes nothing, and no part of the text is sent under a different sql_mode than it was parsed in.
    """
    match parse_set(tokens):
        case SetOther(keyword):
            raise build_unsupported_error(f"SET {keyword}", "run it on the datanodes themselves, or use SET SESSION")
        case SetTransaction(scope, (level, read_only, _)):
            _set_transaction(session, scope, level, read_only)
        case SetVariables(assignments):
            for evaluated in [_evaluate_assignment(session, assignment) for assignment in assignments]:
                _apply_assignment(session, evaluated)


def _set_transaction(session: CommandSession, scope: str, level: str | None, read_only: bool | None) -> None:
    transaction, variables = session.transaction, session.variables
    if scope == "GLOBAL":
        raise build_unsupported_error("SET GLOBAL TRANSACTION", "run it on the datanodes themselves")
    if scope:
        variables.isolation = level or variables.isolation
        variables.read_only = variables.read_only if read_only is None else read_only
        variables.update_derived_state()
    else:
        transaction.set_characteristics(level, read_only)


def _evaluate_assignment(session: CommandSession, assignment: Assignment) -> _EvaluatedAssignment:
    if isinstance(assignment, CharsetAssignment):
        _require_utf8(assignment.charset)
        if assignment.collation is None:
            return _EvaluatedAssignment("collation_connection", None, is_default=True)
        collation = format_system_variable(assignment.collation.lower())
        return _build_system_assignment(session, "collation_connection", collation)
    if isinstance(assignment, UserAssignment):
        return _EvaluatedAssignment(
            quote_variable(assignment.name), _evaluate_expression(session, assignment.value_sql)
        )
    if assignment.scope not in SESSION_SCOPES:
        raise build_unsupported_error("SET GLOBAL", "run it on the datanodes themselves")
    value, keywords = assignment.value_sql, [token.keyword for token in assignment.value_tokens]
    if _ROUTER_EVALUATED_TOKENS.intersection(keywords):
        value = _evaluate_expression(session, value) or "NULL"
    return _build_system_assignment(session, assignment.name, "DEFAULT" if keywords == ["DEFAULT"] else value)


def evaluate_for_effects(session: CommandSession, items: str) -> None:
    """Select `items` only for their side effects, leaving FOUND_ROWS() unchanged."""
    found_rows = session.variables.counters["found_rows"]
    session.execute_rewritten(f"SELECT {items} LIMIT 1", False)
    session.variables.counters["found_rows"] = found_rows


def _evaluate_expression(session: CommandSession, expression: str) -> str | None:
    """Evaluate `expression` to a literal of the type that a user variable would have, or None for NULL."""
    evaluate_for_effects(session, f"{_TEMPORARY_VARIABLE} := ({expression}) AS _")
    literal = session.variables.auxiliary_settings.get(_TEMPORARY_VARIABLE)
    session.variables.set_value(_TEMPORARY_VARIABLE, None)
    return literal


def _build_system_assignment(session: CommandSession, name: str, value: str) -> _EvaluatedAssignment:
    if name in _ISOLATION_VARIABLES and value.strip("'\"").upper() == CLUSTER_SNAPSHOT:
        return _EvaluatedAssignment(name, CLUSTER_SNAPSHOT)
    if name == "autocommit" and value in ("0", "1"):
        return _EvaluatedAssignment(name, int(value))
    previous, result = _probe_system_variable(session, name, value)
    if name in _WIRE_CHARSETS:
        _require_utf8(str(result or "utf8"))
    elif name == "sql_mode" and FOREIGN_MODES.intersection(str(result).split(",")):
        raise build_unsupported_error(
            f"the sql_mode {result}", "use a mode in which statements are written as for MySQL"
        )
    elif name in _UNSUPPORTED_VARIABLES and (result != previous or name.startswith("rand_seed")):
        raise build_unsupported_error(f"setting {name}", _UNSUPPORTED_VARIABLES[name])
    return _EvaluatedAssignment(name, result, value == "DEFAULT" or (name, value) == ("timestamp", "0"))


def _probe_system_variable(session: CommandSession, name: str, value: str) -> tuple[object, object]:
    """Validate `value` by setting `name` on an auxiliary connection, and return its previous and resulting values."""
    select_sql = f"SELECT @@SESSION.{name} LIMIT 1"
    with session.cluster.pool.use_auxiliary(
        session.transaction.choose_datanode(), session.variables.auxiliary_settings
    ) as connection:
        previous = connection.execute(select_sql).value if name in _UNSUPPORTED_VARIABLES else None
        connection.execute(f"SET SESSION {name} = {value}")
        result = connection.execute(select_sql).value
        connection.settings = connection.settings | {name: "(changed)"}
        if name in (
            *_WIRE_CHARSETS,
            *_ISOLATION_VARIABLES,
            *_UNSUPPORTED_VARIABLES,
            "identity",
        ):  # DEFAULT would not put it back.
            connection.close()
    return previous, result


def _apply_assignment(session: CommandSession, assignment: _EvaluatedAssignment) -> None:
    variables, (name, value, is_default) = session.variables, assignment
    if name.startswith("@"):
        variables.set_value(name, None if value is None else str(value))
    elif name == "autocommit":
        session.set_autocommit(bool(value))
    elif name in _ISOLATION_VARIABLES:
        variables.isolation = variables.default_isolation if is_default else str(value)
    elif name in ("transaction_read_only", "tx_read_only"):
        variables.read_only = bool(value)
    elif name in ("last_insert_id", "identity"):
        variables.counters["last_insert_id"] = int(str(value))
    elif name not in (*_WIRE_CHARSETS, *_UNSUPPORTED_VARIABLES):
        # Each of the two sets the other, so only the later may be passed on.
        if name in ("collation_connection", "character_set_connection"):
            variables.set_value("collation_connection", None)
            variables.set_value("character_set_connection", None)
        variables.set_value(name, None if is_default else format_system_variable(value))
    variables.update_derived_state()


def _require_utf8(charset: str) -> None:
    if charset.lower() not in ("utf8mb4", "utf8", "utf8mb3", "default"):
        raise build_unsupported_error(
            f"the connection character set {charset}", "use utf8mb4; columns can have any character set"
        )
