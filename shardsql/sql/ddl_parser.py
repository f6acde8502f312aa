"""DDL parser that finds only names and clause boundaries. A server does the full parse, on the model tables."""

from dataclasses import dataclass, field
from typing import Literal

from shardsql.errors import build_unsupported_error
from shardsql.metadata.catalog import quote_ident
from shardsql.sql.classify import PROGRAM_KINDS
from shardsql.sql.lexer import Lexer
from shardsql.sql.token_stream import TokenStream

ObjectKind = Literal["TABLE", "VIEW", "TRIGGER", "FUNCTION", "PROCEDURE", "DATABASE"]
ClauseKind = Literal["harmless", "column", "key", "foreign", "rename", "partition", "other"]

_OBJECT_KINDS: dict[str, ObjectKind] = {
    "TABLE": "TABLE", "TABLES": "TABLE", "INDEX": "TABLE", "VIEW": "VIEW", "TRIGGER": "TRIGGER",
    "FUNCTION": "FUNCTION", "PROCEDURE": "PROCEDURE", "DATABASE": "DATABASE", "SCHEMA": "DATABASE",
}  # fmt: skip
_UNSUPPORTED_OBJECTS = ("EVENT", "USER", "ROLE", "SEQUENCE", "SERVER", "TABLESPACE", "INSTANCE", "PACKAGE", "PREPARE")
_KEYWORDS_BEFORE_TABLE = (
    *_OBJECT_KINDS, "FROM", "JOIN", "ON", "TO", "AS", "EXISTS", "REFERENCES", "LIKE", "TRUNCATE", "RENAME", "INTO",
    "UPDATE", "IN", "DESCRIBE", "DESC", "EXPLAIN", "STRAIGHT_JOIN",
)  # fmt: skip
_ROW_DEPENDENT_KEYWORDS = {
    "UNIQUE",
    "PRIMARY",
    "KEY",
    "CHECK",
    "AS",
    "AUTO_INCREMENT",
    "SERIAL",
    "SPATIAL",
    "CONSTRAINT",
}
_METADATA_OPTIONS = ("COMMENT", "ALGORITHM", "LOCK", "AUTO_INCREMENT", "DISABLE", "ENABLE")
_QUERY_KEYWORDS = ("SELECT", "WITH", "TABLE", "VALUES")


@dataclass
class AlterClause:
    """One comma-separated clause of an ALTER TABLE statement."""

    text: str
    kind: ClauseKind
    """The clause's category.

    "harmless" can't fail because of existing rows, "column" adds a column with the same value in every row, and "key"
    adds a unique key.
    """
    dropped_constraint: str = ""
    """The lowercase constraint name in DROP CONSTRAINT or DROP FOREIGN KEY."""


@dataclass
class DdlStatement:
    """A parsed DDL statement."""

    verb: str
    kind: ObjectKind
    sql: str
    """The statement without the logical database qualifier on its tables, so that it runs in any database."""
    names: list[str] = field(default_factory=list)
    temporary: bool = False
    or_replace: bool = False
    conditional: bool = False
    """Whether the statement has IF EXISTS or IF NOT EXISTS."""
    renames: list[tuple[str, str]] = field(default_factory=list)
    clauses: list[AlterClause] = field(default_factory=list)
    query: str | None = None
    """The query of CREATE TABLE ... SELECT. Its IGNORE or REPLACE modifier is in `on_duplicate`."""
    on_duplicate: str = ""
    empty_result_suffix: str = ""
    """The text to append to `sql` so that its query returns no rows."""
    table: str | None = None
    """The table of a trigger."""
    body: str = ""
    """The body of a stored program."""


def parse_ddl(original: TokenStream, database: str) -> DdlStatement:
    """Parse the DDL statement in `original`.

    `database` is the logical database name, which is removed from table names.
    """
    stream = TokenStream(strip_database_qualifier(original, database), original.lexer)
    verb = stream.read_token().text.upper()
    modifiers = [] if verb == "TRUNCATE" else stream.skip_to(*_OBJECT_KINDS, *_UNSUPPORTED_OBJECTS)
    object_type = (
        stream.accept_any("TABLE")
        if verb == "TRUNCATE"
        else stream.accept_any(*_OBJECT_KINDS, *_UNSUPPORTED_OBJECTS) or stream.raise_parse_error()
    )
    if object_type in _UNSUPPORTED_OBJECTS:
        raise build_unsupported_error(f"{verb} {object_type}", "run it on the datanodes themselves")
    ddl = DdlStatement(verb, _OBJECT_KINDS[object_type or "TABLE"], stream.sql[: stream.end_offset])
    ddl.temporary, ddl.or_replace = "TEMPORARY" in modifiers, "REPLACE" in modifiers
    ddl.conditional = stream.accept("IF", "EXISTS") or stream.accept("IF", "NOT", "EXISTS")
    if object_type == "INDEX":
        ddl.verb, ddl.names = "ALTER", [_read_table_after_on(stream)]
        ddl.clauses = [AlterClause("", _classify_index([*modifiers, *stream.skip_to()]))]
    elif verb == "RENAME":
        ddl.renames = list(stream.read_list(lambda: _read_rename_pair(stream)))
        ddl.names = [*pair for pair in ddl.renames]
    else:
        ddl.names = (
            list(stream.read_list(lambda: _read_table_name(stream))) if verb == "DROP" else [_read_table_name(stream)]
        )
    if (verb, object_type) == ("ALTER", "TABLE"):
        if "IGNORE" in modifiers:
            raise build_unsupported_error("ALTER IGNORE TABLE", "delete the duplicate rows first")
        ddl.clauses = [] if stream.at_end else list(stream.read_list(lambda: _read_alter_clause(stream, ddl)))
    elif (verb, object_type) == ("CREATE", "TABLE"):
        _read_create_query(stream, ddl)
    elif (verb, object_type) == ("CREATE", "TRIGGER"):
        ddl.table = _read_table_after_on(stream)
    ddl.body = stream.sql[stream.next_start :] if object_type in PROGRAM_KINDS else ""
    return ddl


def replace_table_name(sql: str, lexer: Lexer, table: str) -> str:
    """Return the ALTER TABLE, CREATE INDEX or DROP INDEX statement `sql`, rewritten to apply to `table`."""
    stream = TokenStream(sql, lexer)
    stream.skip_to("TABLE", "ON")
    stream.read_token()
    stream.accept("IF", "EXISTS")
    start = stream.next_start
    stream.read_table_name()
    return f"{sql[:start]}{quote_ident(table)}{sql[stream.previous_end :]}"


def strip_database_qualifier(stream: TokenStream, database: str) -> str:
    """Return the text of `stream` with the `database.` prefix removed from every table name."""
    pieces, offset, tokens = [], 0, stream.tokens
    for position, token in enumerate(tokens[:-1]):
        is_qualifier = (
            token.text == database and stream.keywords[position + 1] == "." and stream.sql[token.start] != "'"
        )
        if is_qualifier and _is_table_name_start(stream, position):
            pieces.append(stream.sql[offset : token.start])
            offset = tokens[position + 1].end
    return "".join([*pieces, stream.sql[offset:]])


def _is_table_name_start(stream: TokenStream, position: int) -> bool:
    """Return whether the token at `position` is the database part of a table name.

    In `t.c`, a table can have the same name as the database.
    """
    previous = stream.keywords[position - 1]
    if previous == ".":
        return False
    if previous in _KEYWORDS_BEFORE_TABLE or stream.keywords[position + 3] in (".", "("):
        return True
    clauses = (
        keyword
        for keyword in reversed(stream.keywords[:position])
        if keyword in ("SELECT", "SET", "BY", "FROM", "UPDATE")
    )
    return previous in (",", "(") and next(clauses, stream.keywords[0]) in ("FROM", "UPDATE", "DROP", "RENAME")


def _read_table_name(stream: TokenStream) -> str:
    name = stream.read_table_name()
    if name.database is not None:
        raise build_unsupported_error(
            f"DDL in another database ({quote_ident(name.database)})", "run it on that server itself"
        )
    return name.name


def _read_table_after_on(stream: TokenStream) -> str:
    stream.skip_to("ON")
    stream.expect("ON")
    return _read_table_name(stream)


def _read_rename_pair(stream: TokenStream) -> tuple[str, str]:
    source = _read_table_name(stream)
    stream.skip_to("TO")
    stream.expect("TO")
    return source, _read_table_name(stream)


def _read_alter_clause(stream: TokenStream, ddl: DdlStatement) -> AlterClause:
    start = stream.next_start
    if stream.keyword == "RENAME" and stream.peek(1) not in ("COLUMN", "INDEX", "KEY"):
        stream.read_token()
        stream.accept_any("TO", "AS")
        ddl.renames.append((ddl.names[0], _read_table_name(stream)))
        ddl.names.append(ddl.renames[-1][1])
        return AlterClause(stream.sql[start : stream.previous_end], "rename")
    if stream.accept("DROP", "CONSTRAINT") or stream.accept("DROP", "FOREIGN", "KEY"):
        stream.accept("IF", "EXISTS")
        name = stream.read_name()
        return AlterClause(stream.sql[start : stream.previous_end], "harmless", name.lower())
    keywords = stream.skip_to(",") or stream.raise_parse_error()
    return AlterClause(stream.sql[start : stream.previous_end], _classify_clause(keywords))


def _classify_clause(keywords: list[str]) -> ClauseKind:
    verb, object_type = [*keywords, ""][:2]
    if verb in ("DISCARD", "IMPORT", "EXCHANGE") or "VERSIONING" in keywords:
        raise build_unsupported_error(
            "tablespace files, exchanged partitions and system versioning", "copy the rows with INSERT"
        )
    if verb == "ADD" and object_type in ("CONSTRAINT", "FOREIGN") and "FOREIGN" in keywords:
        return "foreign"
    if "REFERENCES" in keywords:
        raise build_unsupported_error(
            "REFERENCES inside ALTER TABLE's column definition", "add the column, and then ADD FOREIGN KEY"
        )
    if object_type == "PARTITION" and verb in ("DROP", "TRUNCATE"):
        return "partition"
    if "PARTITION" in keywords:
        return "other"
    if verb == "ADD" and (
        object_type in ("INDEX", "KEY", "FULLTEXT")
        or ("UNIQUE" in keywords and object_type in ("CONSTRAINT", "UNIQUE"))
        or (object_type == "VECTOR" and keywords[2:3] in (["INDEX"], ["KEY"], ["("]))
    ):
        return _classify_index(keywords)
    if verb == "ADD":
        computed = any(
            keywords[index : index + 2] == ["DEFAULT", "("] or "UUID" in keyword
            for index, keyword in enumerate(keywords)
        )
        return "other" if computed or _ROW_DEPENDENT_KEYWORDS.intersection(keywords) else "column"
    if verb in ("DROP", "RENAME") and object_type in ("INDEX", "KEY", "CHECK"):
        return "harmless"
    return "harmless" if verb in _METADATA_OPTIONS and not {"COPY", "ENGINE"}.intersection(keywords) else "other"


def _classify_index(keywords: list[str]) -> ClauseKind:
    on_expression = any(
        keyword in ("(", ",") and keywords[index + 1 : index + 2] == ["("] for index, keyword in enumerate(keywords)
    )
    if on_expression or {"SPATIAL", "VECTOR", "COPY"}.intersection(keywords):
        return "other"
    return "key" if "UNIQUE" in keywords else "harmless"


def _read_create_query(stream: TokenStream, ddl: DdlStatement) -> None:
    if "VERSIONING" in stream.keywords:
        raise build_unsupported_error("system-versioned tables", "keep the history in a table of its own")
    while not stream.at_end and not _is_at_query(stream):
        ddl.on_duplicate = stream.keyword if stream.keyword in ("IGNORE", "REPLACE") else ddl.on_duplicate
        if stream.read_token().text == "(":
            stream.skip_to()
            stream.expect(")")
    if stream.at_end:
        return
    query, first_keyword = stream.sql[stream.next_start : stream.end_offset], stream.keyword
    select_forms = {"TABLE": f"SELECT * FROM {query[len('TABLE') :]}", "VALUES": f"SELECT * FROM ({query}) AS _"}
    ddl.query = select_forms.get(first_keyword, query)
    stream.skip_to("LIMIT", "FETCH", "OFFSET", "FOR", "LOCK")
    ddl.empty_result_suffix = " LIMIT 0" if stream.at_end and first_keyword in ("SELECT", "WITH") else ""


def _is_at_query(stream: TokenStream) -> bool:
    lookahead = 0
    while stream.peek(lookahead) == "(":
        lookahead += 1
    return stream.peek(lookahead) in _QUERY_KEYWORDS
