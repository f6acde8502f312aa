"""Reading the definitions of tables, views and stored programs from a server.

A connection must have an empty sql_mode, which determines how definitions are printed.
"""

import re
from collections import defaultdict
from collections.abc import Callable

from shardsql.cluster.database_definitions import (
    DatabaseDefinitions,
    ProgramDefinition,
    make_sql_mode_portable,
    sort_topologically,
    strip_definer,
)
from shardsql.error_codes import ER_VIEW_INVALID, MISSING_OBJECT_CODES
from shardsql.errors import ClusterError, Error, build_unsupported_error, get_error_code
from shardsql.metadata.catalog import Column, ColumnType, Key, Table, quote_ident
from shardsql.metadata.schema import Single
from shardsql.sql.ddl_parser import strip_database_qualifier
from shardsql.sql.lexer import get_lexer
from shardsql.sql.table_definitions import DEFAULT_LEXER, TableDefinition, parse_definition
from shardsql.sql.token_stream import TokenStream
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result, Row

_CLOCK_FUNCTION = re.compile(r"\b(current_timestamp|now|curdate|curtime|utc_\w+|unix_timestamp)\b", re.IGNORECASE)
_VOLATILE_FUNCTION = re.compile(
    r"\b(uuid\w*|rand|random_bytes|sysdate|sys_guid|connection_id|\w*user|nextval)\(", re.IGNORECASE
)


_ROUTINES_AND_EVENTS_QUERY = """
SELECT routine_type, routine_name FROM information_schema.routines WHERE routine_schema = DATABASE()
UNION ALL SELECT 'EVENT', event_name FROM information_schema.events WHERE event_schema = DATABASE() ORDER BY 1, 2
"""

_TRIGGERS_QUERY = """
SELECT trigger_name FROM information_schema.triggers WHERE trigger_schema = DATABASE()
ORDER BY event_object_table, action_order, trigger_name
"""


type Execute = Callable[[str], Result]
"""A function that executes one statement, such as `ServerConnection.execute`."""


def build_show_create_table(qualified_name: str) -> str:
    return f"SHOW CREATE TABLE {qualified_name}"


def read_create_statement(execute: Execute, qualified_name: str) -> str:
    """Return the CREATE statement of the table `qualified_name`, which must be quoted, as the server prints it."""
    return str(execute(build_show_create_table(qualified_name)).rows[0][1])


def read_table_definition(execute: Execute, qualified_name: str) -> TableDefinition:
    """Return the parsed CREATE statement of the table `qualified_name`, which must be quoted."""
    return parse_definition(read_create_statement(execute, qualified_name))


def describe_table(execute: Execute, qualified_name: str, name: str) -> Table:
    """Return the table or view `qualified_name` as a single table called `name`."""
    column_rows = execute(f"SHOW FULL COLUMNS FROM {qualified_name}").rows
    text = read_create_statement(execute, qualified_name)
    if not re.match(r"CREATE (TEMPORARY )?TABLE", text):
        return Table(name, Single(), tuple(_parse_column(row, "") for row in column_rows))
    definition = parse_definition(text)
    return Table(
        name,
        Single(),
        tuple(_parse_column(row, DEFAULT_LEXER.mask_quoted(definition.get_column_text(row[0]))) for row in column_rows),
        _parse_keys(execute(f"SHOW INDEX FROM {qualified_name}")),
        tuple(key for key, _ in definition.parse_foreign_keys(name)),
        definition=definition.build_create_statement(name),
    )


def _parse_column(row: Row, declaration: str) -> Column:
    name, type_text, collation, nullable, _, _, extra, *_ = row
    default = declaration.partition(" DEFAULT ")[2].partition(" CHECK ")[0]
    kind = type_text.decode() if isinstance(type_text, bytes) else type_text
    return Column(
        name=name,
        type=ColumnType("json" if "CHECK (json_valid(" in declaration and kind == "longtext" else kind, collation),
        nullable=nullable == "YES",
        auto_increment="auto_increment" in extra,
        generated=bool(re.search("(VIRTUAL|STORED) GENERATED", extra)),
        invisible="INVISIBLE" in extra,
        uses_current_time=bool(_CLOCK_FUNCTION.search(default)) or "on update" in extra,
        on_update="on update" in extra,
        volatile=bool(_VOLATILE_FUNCTION.search(default)),
    )


def _parse_keys(result: Result) -> tuple[Key, ...]:
    columns, prefixes = defaultdict(list), defaultdict(list)
    for _, non_unique, name, _, column, _, _, prefix, *_ in result.rows:
        columns[name, not int(non_unique)].append(column or "")
        prefixes[name].append(prefix)
    return tuple(Key(name, tuple(names), tuple(prefixes[name]), unique) for (name, unique), names in columns.items())


def list_tables(connection: ServerConnection, database: str) -> set[str]:
    """Return the tables of `database`, excluding views. A missing database has none."""
    try:
        return {
            name
            for name, kind in connection.execute(f"SHOW FULL TABLES FROM {quote_ident(database)}").rows
            if kind != "VIEW"
        }
    except Error as error:
        if get_error_code(error) in MISSING_OBJECT_CODES:
            return set()
        raise


def list_table_types(connection: ServerConnection) -> dict[str, str]:
    """Return the type of every object that SHOW FULL TABLES lists, by name."""
    return dict(sorted(connection.execute("SHOW FULL TABLES").rows))


def read_definitions(connection: ServerConnection, database: str) -> DatabaseDefinitions:
    """Read all definitions in `database`.

    It must be the current database of `connection`, whose sql_mode must not affect how definitions are printed.
    """
    definitions, views = DatabaseDefinitions(), {}
    for name, kind in list_table_types(connection).items():
        if kind == "SEQUENCE":
            definitions.programs.append(_read_program(connection, database, kind, name))
        elif kind != "VIEW":
            _read_table(connection, definitions, name)
        elif _is_valid_view(connection, name):
            views[name] = _read_program(connection, database, kind, name)
        else:
            definitions.invalid_views.append(name)
    definitions.programs += [
        _read_program(connection, database, kind, name)
        for kind, name in connection.execute(_ROUTINES_AND_EVENTS_QUERY).rows
    ]
    referenced = {name: TokenStream(view.sql, DEFAULT_LEXER).get_identifiers() for name, view in views.items()}
    order = sort_topologically(views, lambda name: [other for other in views if other.lower() in referenced[name]])
    definitions.programs += [views[name] for name in order]
    definitions.triggers = [
        _read_program(connection, database, "TRIGGER", name) for (name,) in connection.execute(_TRIGGERS_QUERY).rows
    ]
    return definitions


def _read_table(connection: ServerConnection, definitions: DatabaseDefinitions, name: str) -> None:
    parsed = read_table_definition(connection.execute, quote_ident(name))
    for key, database in parsed.parse_foreign_keys(name):
        if database is not None:
            raise build_unsupported_error(
                f"{name}'s foreign key {key.name} into another database", "drop that key first"
            )
    definitions.tables[name] = describe_table(connection.execute, quote_ident(name), name)
    if parsed.next_id:
        definitions.next_ids[name] = parsed.next_id


def _is_valid_view(connection: ServerConnection, view: str) -> bool:
    try:
        connection.execute(f"SHOW COLUMNS FROM {quote_ident(view)}")
    except Error as error:
        if get_error_code(error) != ER_VIEW_INVALID:
            raise
        return False
    return True


def _read_program(connection: ServerConnection, database: str, kind: str, name: str) -> ProgramDefinition:
    row = connection.execute(f"SHOW CREATE {kind} {quote_ident(name)}").rows[0]
    sql_mode, sql = ("", row[1]) if kind in ("VIEW", "SEQUENCE") else (row[1], row[3 if kind == "EVENT" else 2])
    if sql is None:
        raise ClusterError(f"this login may not read the {kind.lower()} {name}; grant it SHOW_ROUTINE")
    return ProgramDefinition(
        kind,
        name,
        strip_definer(strip_database_qualifier(TokenStream(sql, get_lexer(sql_mode)), database)),
        make_sql_mode_portable(sql_mode),
    )
