"""Authorization: restricts a statement to the logical database.

`a.b` may be a table of another database or a column of the table `a`. It is allowed only if `a` is the logical database
or the parser shows that it is a column. So text that can't be parsed is denied, and no list of databases is needed.
"""

import re

from shardsql.error_codes import ER_DBACCESS_DENIED_ERROR, ER_SPECIFIC_ACCESS_DENIED_ERROR, ER_UNKNOWN_SYSTEM_VARIABLE
from shardsql.errors import OperationalError, build_unsupported_error
from shardsql.metadata.catalog import quote_ident
from shardsql.proxy.authorization import allowlists
from shardsql.proxy.worker_context import ServerInfo
from shardsql.sql import ast as s
from shardsql.sql.classify import DEFINITION_VERBS, DML_VERBS, PROGRAM_KINDS
from shardsql.sql.command_parser import SCOPES
from shardsql.sql.expression_parser import NestingDepthError
from shardsql.sql.statement_parser import StatementParser
from shardsql.sql.token_list import Edit, TokenList, fold_name
from shardsql.sql.token_stream import ParseError

_NON_STATEMENT_PREFIXES = (".", "ON", "BEFORE", "AFTER", "OR", "KEY")
_COLUMN_NAME_PREFIXES = (
    "ADD",
    "CHANGE",
    "COLUMN",
    "DROP",
    "MODIFY",
    "ALTER",
    "AFTER",
    "TO",
    "TABLE",
    "INDEX",
    "EXISTS",
    "ON",
)
_CHECK_OPTION = re.compile(r"WITH (?:CASCADED |LOCAL )?CHECK OPTION ")
_HINT = re.compile(r"/\*\+(.*?)\*/", re.DOTALL)
_SAFE_HINT = re.compile(r"""(?:[^'"`]|'[^'"`\\]*'|"[^'"`\\]*"|`[^'"`\\]*`)*+""")


def build_access_error(operation: str) -> OperationalError:
    return OperationalError(
        ER_SPECIFIC_ACCESS_DENIED_ERROR, f"Access denied; {operation} is not available through the proxy"
    )


def build_database_error(name: str, advice: str = "") -> OperationalError:
    return OperationalError(ER_DBACCESS_DENIED_ERROR, f"Access denied to database '{name[:64]}'{advice}")


def build_variable_error(name: str, server_info: ServerInfo) -> OperationalError:
    if name in server_info.variables:
        return build_access_error(f"the variable {name}")
    return OperationalError(ER_UNKNOWN_SYSTEM_VARIABLE, f"Unknown system variable '{name[:64]}'")


def get_ddl_kind(tokens: TokenList) -> str:
    """Return the object kind, such as TABLE, if `tokens` is DDL that a user may run; otherwise an empty string."""
    match = allowlists.ALLOWED_DDL.match(tokens.join_keywords())
    return match[1] if match else ""


def parse_system_variable(tokens: TokenList, index: int) -> tuple[str, str, int]:
    """Return the scope, name and last token index of the variable whose `@@` is at `index`."""
    scope = ""
    if tokens[index + 2].keyword == "." and tokens[index + 1].keyword in SCOPES:
        scope, index = tokens[index + 1].keyword, index + 2
    name = "" if tokens[index + 2].keyword == "." else tokens[index + 1].name or ""
    return scope, name.lower(), index + 1


class StatementAuthorizer:
    """Checks that one statement uses only the logical database and the allowed variables, functions and options."""

    def __init__(self, tokens: TokenList, database: str, server_info: ServerInfo) -> None:
        self._tokens, self._database, self._server_info = tokens, database, server_info
        self._ddl_kind = get_ddl_kind(tokens)
        self._columns: set[int] = set()
        self._parsed: set[int] = set()
        """The token indexes inside queries and writes that were parsed."""
        self._unparsed: set[int] = set()
        """The token indexes inside queries and writes that could not be parsed."""
        self.unnamed_items: list[tuple[int, int]] = []
        self.edits: list[Edit] = []
        """The edits that must be applied for the statement to be authorized."""
        self.is_cacheable = True
        """Whether every statement with the same fingerprint would also be authorized."""
        self._parse_statements()

    @property
    def is_fully_parsed(self) -> bool:
        return not self._unparsed

    def authorize_statement(self) -> None:
        """Raise an error unless the statement is allowed."""
        tokens = self._tokens
        if tokens[0].keyword in DEFINITION_VERBS and not self._ddl_kind:
            raise build_access_error(f"{tokens[0].keyword} {tokens[1].keyword}")
        self._check_hints()
        for index, token in enumerate(tokens):
            following = tokens[index + 1].keyword
            if token.keyword == "@@":
                self._check_variable(index)
            elif following == "." and tokens[index - 1].keyword not in (".", "@@"):
                self._check_qualifier(index)
            elif token.name and following == "(":
                self._check_function(fold_name(token.name))
            if token.keyword in ("OUTFILE", "DUMPFILE") and following == "?":
                raise build_access_error(f"INTO {token.keyword}")
            if token.keyword == "FOR" and following == "CONNECTION":
                raise build_access_error("EXPLAIN FOR CONNECTION")
            if self._ddl_kind and index not in self._parsed and tokens[index - 1].keyword != ".":
                self._check_storage_option(index)
                if self._ddl_kind in PROGRAM_KINDS and index:
                    self._check_program_token(index)

    def _parse_statements(self) -> None:
        tokens, index = self._tokens, 0
        while index < len(tokens):
            if not self._is_statement_start(index):
                index += 1
                continue
            stop = tokens.find_end(index)
            for size in (3, 4):
                stop -= size if stop > size and _CHECK_OPTION.fullmatch(tokens.join_keywords(stop - size, size)) else 0
            if parsed := tokens.parse_statement(index, stop):
                self._columns |= parsed.columns
                self.unnamed_items += parsed.unnamed_items
            (self._parsed if parsed else self._unparsed).update(range(index, stop))
            index = max(stop, index + 1)

    def _is_statement_start(self, index: int) -> bool:
        tokens = self._tokens
        keyword, previous, following = tokens[index].keyword, tokens[index - 1].keyword, tokens[index + 1].keyword
        if keyword == "(":
            return index == 0 or (previous == "AS" and following in ("SELECT", "WITH", "("))
        if keyword in ("SELECT", "WITH"):
            return previous != "." and (
                keyword == "SELECT" or following == "RECURSIVE" or tokens[index + 2].keyword in ("AS", "(")
            )
        may_write = self._ddl_kind in ("", *PROGRAM_KINDS) and previous not in _NON_STATEMENT_PREFIXES
        return keyword in DML_VERBS and may_write and following != "("

    def _check_hints(self) -> None:
        """Reject unsafe optimizer hints. MySQL parses quotes inside a hint, which other lexers treat as a comment."""
        tokens = self._tokens
        for index in range(len(tokens)) if "/*+" in tokens.sql else ():
            for hint in _HINT.findall(tokens.sql, tokens[index - 1].end, tokens[index].start):
                if "RESOURCE_GROUP" in hint.upper() or not _SAFE_HINT.fullmatch(hint):
                    raise build_access_error("this optimizer hint")

    def _check_variable(self, index: int) -> None:
        _, name, _ = parse_system_variable(self._tokens, index)
        if not allowlists.READABLE_VARIABLES.fullmatch(name):
            raise build_variable_error(name, self._server_info)

    def _check_function(self, name: str) -> None:
        if allowlists.FORBIDDEN_FUNCTIONS.fullmatch(name) or name in self._server_info.plugin_functions:
            raise build_access_error(f"{name}()")

    def _check_qualifier(self, index: int) -> None:
        tokens = self._tokens
        name = tokens[index].name or tokens.get_text(index, index)
        if tokens[index + 2].keyword == "*":
            return
        if name == self._database:
            # The session strips this qualifier, so the remainder must not start with a database name.
            has_third_part = tokens[index + 3].keyword == "." and tokens[index + 4].keyword != "*"
            if tokens[index + 2].name is None or (has_third_part and index not in self._columns):
                raise tokens.build_syntax_error(index)
            return
        if name.lower() == "information_schema":
            self._check_information_schema(index)
            return
        if name.lower() in allowlists.SERVER_DATABASES or name.lower().startswith(f"{self._database.lower()}__"):
            raise build_database_error(name)
        if tokens[index + 3].keyword not in (".", "(") and (index in self._columns or self._is_trigger_row(index)):
            return
        advice = "; if that is a table or an alias, write the statement in a more usual way" * (index in self._unparsed)
        raise build_database_error(name, advice)

    def _is_trigger_row(self, index: int) -> bool:
        tokens = self._tokens
        if self._ddl_kind != "TRIGGER" or tokens.get_value(index).upper() not in ("NEW", "OLD"):
            return False
        names_tables = tokens[index - 1].keyword in ("CALL", "OF") or any(token.keyword == "TABLE" for token in tokens)
        return not (names_tables or index in self._parsed or index in self._unparsed)

    def _check_information_schema(self, index: int) -> None:
        tokens = self._tokens
        table = tokens.get_value(index + 2).upper()
        self.is_cacheable = False
        if allowlists.PUBLIC_TABLES.fullmatch(table) or (index in self._columns and tokens[index + 3].keyword == "."):
            return
        if not (allowlists.MAPPED_TABLES.fullmatch(table) or table in allowlists.FILTERED_TABLES):
            raise build_access_error(f"information_schema.{table[:64]}")
        source = (
            self._find_table_source(tokens[index].start)
            if tokens[0].keyword in DML_VERBS and index in self._parsed
            else None
        )
        if source is None:
            raise build_unsupported_error("information_schema here, through the proxy", "read it with a plain SELECT")
        if column := allowlists.FILTERED_TABLES.get(table):
            # The LIMIT keeps the user's conditions, and their errors, away from the other rows.
            query = f"(SELECT * FROM information_schema.{table} WHERE {column} = '{self._database}' LIMIT {2**63})"
            self.edits.append((source.start, source.end, f"{query} AS {quote_ident(source.exposed_name)}"))

    def _find_table_source(self, offset: int) -> s.TableSource | None:
        """Return the table at `offset` as the planner parses it.

        Return None if its alias starts with an underscore, which the planner treats as internal.
        """
        try:
            nodes = StatementParser(self._tokens.sql, self._tokens.lexer).read_statement().walk()
        except ParseError, NestingDepthError:
            return None
        matches = [node for node in nodes if isinstance(node, s.TableSource) and node.start == offset]
        return matches[0] if matches and not (matches[0].alias or "").startswith("_") else None

    def _check_storage_option(self, index: int) -> None:
        """Reject table options that store rows in a disallowed directory, engine or tablespace."""
        tokens = self._tokens
        keyword, previous = tokens[index].keyword, tokens[index - 1].keyword
        assigned = tokens[index + 1].keyword == "="
        value = tokens.get_value(index + 1 + assigned).upper()
        if keyword == "DIRECTORY" and previous in ("DATA", "INDEX") and tokens[index + 1 + assigned].keyword == "?":
            raise build_access_error(f"{previous} DIRECTORY")
        allowed = {"ENGINE": allowlists.ENGINES, "TABLESPACE": allowlists.TABLESPACES}.get(keyword)
        if allowed and not allowed.fullmatch(value) and self._is_table_option(index):
            raise build_access_error(f"{keyword} {value[:64]}")

    def _is_table_option(self, index: int) -> bool:
        """Return whether the token at `index` is a table option. A column or a variable can also be named `engine`."""
        tokens = self._tokens
        start = max((index for index in range(index) if tokens[index].keyword in ("TABLE", ";")), default=0)
        if tokens[start].keyword != "TABLE":
            return self._ddl_kind == "INDEX" and tokens[index].keyword == "TABLESPACE"
        keywords = [tokens[index].keyword for index in range(start, index)]
        if keywords.count("(") > keywords.count(")"):
            return "PARTITION" in keywords and keywords[-1] not in ("(", ",")
        return keywords[-1] not in _COLUMN_NAME_PREFIXES and keywords[-2:-1] != ["CHANGE"]

    def _check_program_token(self, index: int) -> None:
        tokens = self._tokens
        keyword = tokens[index].keyword
        if allowlists.DENIED_IN_PROGRAMS.match(tokens.join_keywords(index, 2)):
            raise build_access_error(f"{keyword} in a stored program (put it in backquotes if it is a name)")
        if keyword != "SET" or tokens[index - 1].keyword in ("CHARACTER", "CHAR"):
            return
        for first, _ in tokens.iter_list_items(index + 1):
            name = fold_name(tokens[first].name or "").lower()
            if allowlists.SPECIAL_SET_KEYWORDS.fullmatch(tokens[first].keyword) or name in self._server_info.variables:
                raise build_access_error(f"SET {tokens.get_text(first, first)} in a stored program")
