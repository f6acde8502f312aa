"""Functions whose result depends on more than their arguments."""

from collections.abc import Iterable

from shardsql.sql import ast as s

CLOCK_FUNCTIONS = frozenset(
    [
        "CURDATE",
        "CURRENT_DATE",
        "CURRENT_TIME",
        "CURRENT_TIMESTAMP",
        "CURTIME",
        "LOCALTIME",
        "LOCALTIMESTAMP",
        "NOW",
        "UNIX_TIMESTAMP",
        "UTC_DATE",
        "UTC_TIME",
        "UTC_TIMESTAMP",
    ]
)
"""Functions that return the same value on every datanode once the statement's timestamp is pinned."""

HOME_FUNCTIONS = frozenset(
    [
        "CONNECTION_ID",
        "GET_LOCK",
        "IS_FREE_LOCK",
        "IS_USED_LOCK",
        "RELEASE_ALL_LOCKS",
        "RELEASE_LOCK",
        "NEXTVAL",
        "LASTVAL",
        "SETVAL",
    ]
)
"""Functions that depend on one server connection. They run on the connection to the home datanode."""

VOLATILE_FUNCTIONS = (
    HOME_FUNCTIONS
    | frozenset(
        [
            "BENCHMARK",
            "CURRENT_USER",
            "ENCRYPT",
            "LOAD_FILE",
            "RAND",
            "RANDOM_BYTES",
            "ROWNUM",
            "SESSION_USER",
            "SLEEP",
            "SYSDATE",
            "SYSTEM_USER",
            "SYS_GUID",
            "USER",
            "UUID",
            "UUID_SHORT",
            "UUID_V4",
            "UUID_V7",
            "VERSION",
        ]
    )
    | {"STORED FUNCTION"}
)

SESSION_FUNCTIONS = {
    "LAST_INSERT_ID": "CAST({last_insert_id} AS UNSIGNED)",
    "ROW_COUNT": "(0 + {row_count})",
    "FOUND_ROWS": "(0 + {found_rows})",
}
"""Replacements for functions whose values the router tracks, because the last statement may have run on any server.

A bare number would be read as an ordinal.
"""

SESSION_VARIABLES = {
    "autocommit": "(0 + {session[autocommit]})",
    "foreign_key_checks": "(0 + {session[foreign_key_checks]})",
    "sql_mode": "('{session[sql_mode]}')",
    "sql_select_limit": "CAST({session[sql_select_limit]} AS UNSIGNED)",
    "transaction_isolation": "('{session[isolation]}')",
    "transaction_read_only": "(0 + {session[read_only]})",
    "tx_isolation": "('{session[isolation]}')",
    "tx_read_only": "(0 + {session[read_only]})",
}
"""Replacements for variables whose values differ from the session's on the connections of a distributed plan."""


def is_volatile(nodes: Iterable[s.Node], routines: frozenset[str]) -> bool:
    """Return whether evaluating `nodes` again, on any server, could change the result or repeat a side effect."""
    for node in nodes:
        if isinstance(node, s.Variable) and (node.value or node.name.startswith("@@")):
            return True
        if isinstance(node, s.Call) and (
            node.name in VOLATILE_FUNCTIONS or node.name in routines or is_insert_id_setter(node)
        ):
            return True
    return False


def get_session_variable(node: s.Node) -> str | None:
    """Return the unqualified name of the system variable if `node` reads its session value, or else None."""
    if not (isinstance(node, s.Variable) and node.name.startswith("@@")):
        return None
    scope, _, variable = node.name.removeprefix("@@").rpartition(".")
    return None if scope == "global" else variable


def is_insert_id_setter(node: s.Node) -> bool:
    return isinstance(node, s.Call) and node.name == "LAST_INSERT_ID" and bool(node.arguments)
