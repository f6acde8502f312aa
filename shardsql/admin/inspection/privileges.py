"""Finds the privileges that an account lacks.

Roles and wildcards make SHOW GRANTS hard to interpret, so each privilege is probed with a statement that needs it.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from shardsql.cluster.locks import generate_token
from shardsql.error_codes import (
    ER_BINLOG_CREATE_ROUTINE_NEED_SUPER,
    ER_COLUMNACCESS_DENIED_ERROR,
    ER_DBACCESS_DENIED_ERROR,
    ER_PROCACCESS_DENIED_ERROR,
    ER_SPECIFIC_ACCESS_DENIED_ERROR,
    ER_TABLEACCESS_DENIED_ERROR,
    ER_XAER_RMERR,
    MISSING_OBJECT_CODES,
)
from shardsql.errors import Error, get_error_code
from shardsql.metadata.catalog import quote_ident
from shardsql.transport.connection import ServerConnection

_ACCESS_DENIED_CODES = (
    ER_DBACCESS_DENIED_ERROR,
    ER_TABLEACCESS_DENIED_ERROR,
    ER_COLUMNACCESS_DENIED_ERROR,
    ER_SPECIFIC_ACCESS_DENIED_ERROR,
    ER_PROCACCESS_DENIED_ERROR,
    ER_BINLOG_CREATE_ROUTINE_NEED_SUPER,
    ER_XAER_RMERR,  # MySQL's XA RECOVER fails with this when it is denied.
)
_XA_RECOVER_PROBE = "XA RECOVER"
# These run in a temporary database that has the table t.
_ROUTER_PROBES = {
    "INSERT": "INSERT INTO t VALUES (1, NULL)",
    "SELECT": "SELECT id FROM t",
    "UPDATE": "UPDATE t SET other = NULL",
    "DELETE": "DELETE FROM t",
    "ALTER": "ALTER TABLE t COMMENT 'checked'",
    "INDEX": "CREATE INDEX k ON t (other)",
    "REFERENCES": "CREATE TABLE u (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES t (id))",
    "CREATE TEMPORARY TABLES": "CREATE TEMPORARY TABLE staging (id INT PRIMARY KEY)",
    "LOCK TABLES": "LOCK TABLES t READ; UNLOCK TABLES",
    "XA_RECOVER_ADMIN": _XA_RECOVER_PROBE,
}
_OPTIONAL_ROUTER_PROBES = {
    "TRIGGER (with a binary log, also log_bin_trust_function_creators), which moving a library needs": (
        "CREATE TRIGGER g BEFORE INSERT ON t FOR EACH ROW SET NEW.other = 1"
    ),
    "CREATE VIEW or SHOW VIEW, which views need": "CREATE VIEW v AS SELECT 1; SHOW CREATE VIEW v",
}
# These change nothing: a server checks privileges before it looks for tables, and they name none that exists.
_MOVE_PROBES = {
    "SELECT": "SELECT 1 FROM {0}.absent",
    "INSERT": "INSERT INTO {0}.absent VALUES (1)",
    "DELETE": "DELETE FROM {0}.absent",
    "CREATE": "CREATE TABLE {0}.absent LIKE {0}.missing",
    "ALTER": "ALTER TABLE {0}.absent FORCE",
    "DROP": "DROP TABLE {0}.absent",
    "LOCK TABLES": "LOCK TABLES {0}.absent READ",
}
_TRIGGER_PROBE = "CREATE TRIGGER {0}.absent AFTER DELETE ON {0}.absent FOR EACH ROW DO 0"


class MissingPrivileges(NamedTuple):
    required: list[str]
    optional: list[str]
    """Privileges that only some features need. Each entry names the feature."""


def find_missing_router_privileges(connection: ServerConnection, cluster_name: str) -> MissingPrivileges:
    """Probe the privileges that a router needs, in a temporary database of the cluster `cluster_name`."""
    database = quote_ident(f"{cluster_name}__check_{generate_token()[:6]}")
    missing = MissingPrivileges([], [])
    try:
        if try_statement(
            connection, f"CREATE DATABASE {database}; USE {database}; CREATE TABLE t (id INT PRIMARY KEY, other INT)"
        ):
            missing.required.extend(_list_failed_probes(connection, _ROUTER_PROBES))
            missing.optional.extend(_list_failed_probes(connection, _OPTIONAL_ROUTER_PROBES))
        else:
            missing.required.append("CREATE")
    finally:
        with suppress(Error):
            if not try_statement(connection, f"DROP DATABASE IF EXISTS {database}"):
                missing.required.append("DROP")
    return missing


def find_missing_move_privileges(connection: ServerConnection, database: str) -> list[str]:
    """Return the privileges on `database`, which need not exist, that a move needs and the account lacks."""
    return [name for name, sql in _MOVE_PROBES.items() if _is_denied(connection, sql.format(quote_ident(database)))]


def can_create_triggers(connection: ServerConnection, database: str) -> bool:
    """Return whether the account may create triggers in `database`. A server may look for the database first."""
    return not _is_denied(connection, _TRIGGER_PROBE.format(quote_ident(database)))


def can_recover_xa(connection: ServerConnection) -> bool:
    """Return whether the account may run XA RECOVER."""
    return not _is_denied(connection, _XA_RECOVER_PROBE)


def try_statement(connection: ServerConnection, sql: str) -> bool:
    """Run `sql`, and return False if access is denied or an object that it names is missing."""
    try:
        connection.execute(sql)
    except Error as error:
        if get_error_code(error) not in (*_ACCESS_DENIED_CODES, *MISSING_OBJECT_CODES):
            raise
        return False
    return True


def _list_failed_probes(connection: ServerConnection, probes: Mapping[str, str]) -> list[str]:
    return [name for name, sql in probes.items() if not try_statement(connection, sql)]


def _is_denied(connection: ServerConnection, sql: str) -> bool:
    """Return whether `sql`, which may fail for any other reason, fails for lack of a privilege."""
    try:
        connection.execute(sql)
    except Error as error:
        if connection.closed:
            raise
        return get_error_code(error) in _ACCESS_DENIED_CODES
    return False
