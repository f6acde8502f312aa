"""Parser for SET, SHOW and transaction characteristics. The proxy authorizes the results; the session executes them."""

from dataclasses import dataclass
from typing import NamedTuple

from shardsql.metadata.catalog import quote_ident
from shardsql.sql.token_stream import TokenStream
from shardsql.sql.tokenizer import Token

SCOPES = ("SESSION", "LOCAL", "GLOBAL", "PERSIST", "PERSIST_ONLY")
SESSION_SCOPES = ("", "SESSION", "LOCAL")
CLUSTER_SNAPSHOT = "CONSISTENT-SNAPSHOT"
"""An isolation level specific to shardsql: REPEATABLE READ, with one snapshot of all datanodes."""
TABLE_SUBJECTS = ("COLUMNS", "FIELDS", "INDEX", "INDEXES", "KEYS")
"""The SHOW subjects whose first FROM or IN names a table, not a database."""
DATABASE_ROW_SUBJECTS = (
    "DATABASES", "SCHEMAS", "OPEN TABLES", "FUNCTION STATUS", "PROCEDURE STATUS", "PACKAGE STATUS",
    "PACKAGE BODY STATUS",
)  # fmt: skip
"""The SHOW subjects whose rows each begin with a database name."""

_ISOLATION_LEVELS = ("READ-UNCOMMITTED", "READ-COMMITTED", "REPEATABLE-READ", "SERIALIZABLE", CLUSTER_SNAPSHOT)
_OTHER_SET_KEYWORDS = ("PASSWORD", "ROLE", "DEFAULT", "STATEMENT", "RESOURCE")
_SHOW_MODIFIERS = ("FULL", "EXTENDED", "GLOBAL", "SESSION", "LOCAL", "STORAGE")
_COMPOUND_SUBJECTS = tuple(subject.split() for subject in ("TABLE STATUS", "CHARACTER SET", *DATABASE_ROW_SUBJECTS))


class Characteristics(NamedTuple):
    """The characteristics of START TRANSACTION or SET TRANSACTION. None means that one is not given."""

    isolation_level: str | None
    read_only: bool | None
    consistent_snapshot: bool


@dataclass(frozen=True, slots=True)
class CharsetAssignment:
    """NAMES, CHARACTER SET or CHARSET. `collation` is None for the default."""

    charset: str
    collation: str | None


@dataclass(frozen=True, slots=True)
class UserAssignment:
    """An assignment to a user variable. `name` is unquoted, in lower case, and starts with `@`."""

    name: str
    value_sql: str
    sql: str


@dataclass(frozen=True, slots=True)
class SystemAssignment:
    """An assignment to a system variable. `name` is in lower case, and `scope` is one of SCOPES or empty."""

    scope: str
    name: str
    value_sql: str
    value_tokens: tuple[Token, ...]
    sql: str


Assignment = CharsetAssignment | UserAssignment | SystemAssignment


@dataclass(frozen=True, slots=True)
class SetVariables:
    assignments: tuple[Assignment, ...]


@dataclass(frozen=True, slots=True)
class SetTransaction:
    scope: str
    characteristics: Characteristics


@dataclass(frozen=True, slots=True)
class SetOther:
    """A SET statement that assigns no variable, such as SET PASSWORD. Only its `keyword` is parsed."""

    keyword: str


@dataclass(frozen=True, slots=True)
class ShowStatement:
    subject: str
    """The keywords after the modifiers, such as TABLES, TABLE STATUS or CREATE VIEW."""
    clause_index: int
    """The index of the first token after the subject."""
    database_indexes: tuple[int, ...]
    """The index of each token that names a database by itself, rather than as the qualifier of a table."""


def parse_set(tokens: TokenStream) -> SetVariables | SetTransaction | SetOther:
    """Parse the rest of a SET statement from `tokens`, which must be past the verb."""
    if tokens.keyword in _OTHER_SET_KEYWORDS:
        return SetOther(tokens.keyword)
    if tokens.keyword == "TRANSACTION" or (tokens.keyword in SCOPES and tokens.peek(1) == "TRANSACTION"):
        scope = tokens.accept_any("GLOBAL", "SESSION", "LOCAL")
        tokens.expect("TRANSACTION")
        return SetTransaction(scope, parse_characteristics(tokens))
    assignments = tokens.read_list(lambda: _read_assignment(tokens))
    if not tokens.at_end:
        tokens.raise_parse_error()
    return SetVariables(assignments)


def parse_characteristics(tokens: TokenStream) -> Characteristics:
    """Parse the rest of `tokens` as transaction characteristics."""
    level, read_only, snapshot = None, None, False
    while not tokens.at_end:
        if tokens.accept("ISOLATION", "LEVEL"):
            level = "-".join(tokens.skip_to(","))
            if level not in _ISOLATION_LEVELS:
                tokens.raise_parse_error()
        elif tokens.accept("READ"):
            read_only = (tokens.accept_any("ONLY", "WRITE") or tokens.raise_parse_error()) == "ONLY"
        else:
            tokens.expect("WITH", "CONSISTENT", "SNAPSHOT")
            snapshot = True
        tokens.accept(",")
    return Characteristics(level, read_only, snapshot)


def _read_assignment(tokens: TokenStream) -> Assignment:
    if tokens.accept("NAMES") or tokens.accept("CHARACTER", "SET") or tokens.accept("CHARSET"):
        charset = tokens.read_name()
        has_collation = tokens.accept("COLLATE") and not tokens.accept("DEFAULT")
        return CharsetAssignment(charset, tokens.read_name() if has_collation else None)
    start = tokens.next_start
    scope, name = (None, tokens.read_variable_name()) if tokens.keyword == "@" else _read_system_variable(tokens)
    if not tokens.accept_any("=", ":=") or tokens.keyword in ("SELECT", ",", ")") or tokens.at_end:
        tokens.raise_parse_error()
    value_start, value_index = tokens.next_start, tokens.index
    tokens.skip_to(",")
    value_sql, sql = tokens.sql[value_start : tokens.previous_end], tokens.sql[start : tokens.previous_end]
    if scope is None:
        return UserAssignment(name, value_sql, sql)
    return SystemAssignment(scope, name, value_sql, tuple(tokens.tokens[value_index : tokens.index]), sql)


def _read_system_variable(tokens: TokenStream) -> tuple[str, str]:
    """Read `[scope] name` or `@@[scope.]name`, and return the scope and the name."""
    if tokens.keyword == "@@":
        prefix, _, name = tokens.read_variable_name().removeprefix("@@").rpartition(".")
        scope = prefix.upper()
    else:
        scope = tokens.accept_any(*SCOPES)
        name = (tokens.read_token().name or "").lower()
    if not name.isidentifier():
        tokens.raise_parse_error()
    return scope, name


def parse_show(tokens: TokenStream) -> ShowStatement:
    """Parse the SHOW statement in `tokens` without consuming it. The server parses its LIKE or WHERE clause."""
    keywords, index = tokens.keywords, 1
    while keywords[index] in _SHOW_MODIFIERS:
        index += 1
    compounds = (sequence for sequence in _COMPOUND_SUBJECTS if keywords[index : index + len(sequence)] == sequence)
    sequence = next(compounds, keywords[index : index + 1 + (keywords[index] == "CREATE")])
    subject, clause_index = " ".join(sequence), index + len(sequence)
    if subject in ("CREATE DATABASE", "CREATE SCHEMA"):
        return ShowStatement(subject, clause_index, (len(tokens.tokens) - 1,))
    name_indexes = []
    for index in range(clause_index, len(tokens.tokens)):
        keyword = "" if keywords[index - 1] == "." else keywords[index]
        if keyword == "WHERE":
            break
        if keyword in ("FROM", "IN"):
            name_indexes.append(index + 1)
    return ShowStatement(subject, clause_index, tuple(name_indexes[subject in TABLE_SUBJECTS :]))


def replace_shown_database(tokens: TokenStream, database: str, replacement: str) -> str:
    """Return the SHOW or DESCRIBE statement in `tokens`, with `database` changed to `replacement`.

    SHOW TABLES FROM a WHERE Tables_in_a = 't' -> SHOW TABLES FROM `b` WHERE `Tables_in_b` = 't'
    """
    database_indexes = parse_show(tokens).database_indexes if tokens.keywords[0] == "SHOW" else ()
    pieces, offset = [], 0
    for index, token in enumerate(tokens.tokens):
        is_column = token.text.lower() == f"tables_in_{database}".lower()
        if (is_column or (index in database_indexes and token.text == database)) and tokens.sql[token.start] != "'":
            name = f"Tables_in_{replacement}" if is_column else replacement
            pieces += [tokens.sql[offset : token.start], quote_ident(name)]
            offset = token.end
    return "".join([*pieces, tokens.sql[offset : tokens.end_offset]])
