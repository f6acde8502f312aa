"""Runs a SQL script, which may be a dump from mysqldump or from shardsql.

A dump is written for one server, where rows can come in any order while foreign key checks are off. Here a row of a
`parent:` table has no library until its parent exists, so statements that come too early are deferred in a temporary
file.
"""

import codecs
import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO

from shardsql.cluster.database_definitions import make_sql_mode_portable, strip_definer
from shardsql.cluster.pool import Settings
from shardsql.ddl.layouts import get_layout
from shardsql.error_codes import ER_NO_REFERENCED_ROW_2, ER_NO_SUCH_TABLE
from shardsql.errors import Error, InterfaceError, build_unsupported_error, get_error_code, get_error_message
from shardsql.metadata.schema import Child
from shardsql.session.session import Session
from shardsql.sql.classify import get_verb
from shardsql.sql.script_splitter import ScriptStatement

log = logging.getLogger("shardsql")


def _compile_matcher(text: str) -> Callable[[str], re.Match[str] | None]:
    """Compile `text` into a case-insensitive match function. A space in `text` matches any run of whitespace."""
    return re.compile(text.replace(" ", r"\s+"), re.IGNORECASE | re.DOTALL).match


_TABLE = r"(?P<table>`(?:[^`]|``)+`|[\w$]+)(?![\w$.`])"
_MATCH_DUMP_START = _compile_matcher(
    r"SET @OLD_FOREIGN_KEY_CHECKS\s*=\s*@@FOREIGN_KEY_CHECKS,\s*FOREIGN_KEY_CHECKS\s*=\s*0$"
)
_MATCH_DUMP_END = _compile_matcher(r"SET FOREIGN_KEY_CHECKS\s*=(?!\s*0$)")
_MATCH_SET_SQL_MODE = _compile_matcher(r"SET sql_mode\s*=\s*'(?P<modes>[\w,]*)'$")
_MATCH_INSERT = _compile_matcher(
    rf"(?:INSERT|REPLACE) (?:IGNORE )?INTO {_TABLE}\s*(?:\((?:`[^`]*`|[^()`])*\)\s*)?VALUES"
)
_MATCH_CREATE_TABLE = _compile_matcher(rf"CREATE TABLE (?:IF NOT EXISTS )?{_TABLE}")
_MATCH_CREATE_TRIGGER = _compile_matcher(rf"CREATE TRIGGER .+? (?:BEFORE|AFTER) \w+ ON {_TABLE}")
_MATCH_DROP = _compile_matcher(rf"DROP (?:TABLE|VIEW|TRIGGER|FUNCTION|PROCEDURE) IF EXISTS {_TABLE}$")
_MATCH_CREATE_PROGRAM = _compile_matcher(
    r"CREATE (?:ALGORITHM=\w+ )?(?:SQL SECURITY \w+ )?(?:VIEW|FUNCTION|PROCEDURE)\b"
)
_MATCH_TABLELESS_SET = _compile_matcher(r"SET (?!.*\bSELECT\b)")
_TABLELESS_VERBS = ("COMMIT", "BEGIN", "START", "USE", "UNLOCK")
_MATCH_BULK_LOAD_HINT = _compile_matcher(r"LOCK TABLES .* WRITE$|ALTER TABLE .* (?:DISABLE|ENABLE) KEYS$")
_MATCH_DATABASE_COLLATION = _compile_matcher(r"ALTER DATABASE \S+ CHARACTER SET \w+ COLLATE \w+$")
_MATCH_GTID_HEADER = _compile_matcher(r"SET @MYSQLDUMP_TEMP_LOG_BIN\s*=")
_MATCH_REPLICATION_SETTING = _compile_matcher(r"SET @@(?:SESSION\.SQL_LOG_BIN|(?P<gtids>GLOBAL\.GTID_PURGED))\s*=")
_MATCH_SET_CHARSET = _compile_matcher(r"SET character_set_(?P<side>client|results)\s*=\s*(?P<name>@?\w+)$")
_PYTHON_CODECS = {"latin1": "cp1252", "koi8r": "koi8-r", "koi8u": "koi8-u", "ujis": "euc-jp"}


class ScriptError(InterfaceError):
    """A statement failed, or the script as a whole did. `line` is where the statement began."""

    def __init__(self, cause: Error, line: int | None, deferred_tables: list[str]) -> None:
        note = f"; the rows of {', '.join(deferred_tables)} were waiting for their parents, and are not all loaded"
        super().__init__(*cause.args[:-1], get_error_message(cause) + (note if deferred_tables else ""))
        self.line = line


class ScriptRunner(ExitStack):
    """Runs a script's statements. Those outside a dump's header and footer are passed to `execute` unchanged."""

    def __init__(self, session: Session, execute: Callable[[str], None]) -> None:
        super().__init__()
        self._session, self._execute = session, execute
        self._dump_header = ""
        """The statement that began the current dump, or an empty string outside a dump."""
        self._has_gtids = self._has_deferred = False
        self._codec: str | None = None
        self._deferred: dict[str, IO[str]] = {}
        self._loaded_tables: set[str] = set()
        self._line: int | None = None

    def run_script(self, statements: Iterator[ScriptStatement]) -> None:
        """Run `statements`, and raise ScriptError if one fails or a dump is truncated."""
        try:
            for statement in statements:
                self._line = statement.line
                self._run_statement(statement)
            self._run_deferred()
            if "/*!" in self._dump_header:
                self._line = None
                raise InterfaceError("the dump is cut short: it ends before its closing lines, and may lack rows")
        except Error as error:
            raise ScriptError(error, self._line, list(self._deferred)) from None

    def _run_statement(self, statement: ScriptStatement) -> None:
        if self._dump_header and (insert_match := _MATCH_INSERT(statement.sql)):
            self._insert_or_defer(_extract_table_name(insert_match), statement)
            return
        properties, sql = self._session.cluster.server_properties, statement.sql
        if "/*" in sql[:2]:
            lexer = self._session.variables.lexer
            sql = lexer.unwrap_comments(sql, properties.version, properties.flavor.is_mariadb)
            sql = sql[len(sql) - len(lexer.mask_quoted(sql).lstrip()) :].rstrip()
        self._has_gtids |= bool(_MATCH_GTID_HEADER(sql))
        if self._has_gtids and (match := _MATCH_REPLICATION_SETTING(sql)):
            # With the binary log off, the datanodes' replicas would never get these rows.
            if match["gtids"]:
                log.warning("line %d: GTID_PURGED is left out; the datanodes have histories of their own", self._line)
        elif self._dump_header:
            self._run_dump_statement(statement._replace(sql=strip_definer(self._decode_statement(sql))))
        else:
            if _MATCH_DUMP_START(sql):
                self._dump_header = statement.sql
                # With both kinds of check off, MariaDB may undo a whole transaction for one failed statement.
                self._session.variables.set_value("unique_checks", None)
            self._execute(statement.sql)

    def _run_dump_statement(self, statement: ScriptStatement) -> None:
        sql = statement.sql
        if not sql or _MATCH_BULK_LOAD_HINT(sql) or _MATCH_DATABASE_COLLATION(sql):
            return
        if match := _MATCH_SET_CHARSET(sql):
            self._codec = _get_codec(match["name"]) if match["side"].lower() == "client" else self._codec
        elif match := _MATCH_SET_SQL_MODE(sql):
            self._execute(f"SET sql_mode = '{make_sql_mode_portable(match['modes'])}'")
        elif match := _MATCH_CREATE_TABLE(sql):
            self._create_table(_extract_table_name(match), statement)
        elif (match := _MATCH_CREATE_TRIGGER(sql)) and _extract_table_name(match) in self._deferred:
            self._defer_statement(_extract_table_name(match), statement)
        elif _MATCH_CREATE_PROGRAM(sql) or _MATCH_CREATE_TRIGGER(sql):
            self._create_program(sql)
        elif _MATCH_DUMP_END(sql):
            self._run_deferred()
            self._dump_header, self._has_deferred, self._loaded_tables = "", False, set()
            self._execute(sql)
        elif get_verb(sql) == "ROLLBACK" and self._has_deferred:
            raise build_unsupported_error(
                "ROLLBACK in a dump whose rows come before their parents'", "put the parents' rows first"
            )
        else:
            dropped = _MATCH_DROP(sql)
            if not (
                get_verb(sql) in _TABLELESS_VERBS
                or _MATCH_TABLELESS_SET(sql)
                or (dropped and _extract_table_name(dropped) not in {*self._deferred, *self._loaded_tables})
            ):
                self._run_deferred()  # It may depend on the rows that came before it.
            self._execute(sql)

    def _create_table(self, table: str, statement: ScriptStatement) -> None:
        if any(name not in self._session.cluster.placement.tables for name in self._list_ancestors(table)):
            self._defer_statement(table, statement)
        else:
            self._execute(statement.sql)

    def _create_program(self, sql: str) -> None:
        try:
            self._execute(sql)
        except Error as error:
            if get_error_code(error) != ER_NO_SUCH_TABLE or not self._deferred:
                raise
            self._run_deferred()
            self._execute(sql)

    def _insert_or_defer(self, table: str, statement: ScriptStatement) -> None:
        """Execute the INSERT `statement`, or defer it until the dump has loaded the ancestors of `table`.

        Parent rows that existed before the dump began do not count, since the dump may still drop them.
        """
        ancestors = self._list_ancestors(table)
        if table in self._deferred or any(
            name in self._deferred or name not in self._loaded_tables for name in ancestors
        ):
            self._defer_statement(table, statement)
            return
        self._loaded_tables.add(table)
        try:
            self._execute(statement.sql)
        except Error as error:
            if get_error_code(error) != ER_NO_REFERENCED_ROW_2 or not ancestors:
                raise
            self._defer_statement(table, statement)

    def _list_ancestors(self, table: str) -> list[str]:
        cluster, ancestors = self._session.cluster, list[str]()
        layouts = {**cluster.schema.tables, **{name: entry.layout for name, entry in cluster.placement.tables.items()}}
        while isinstance(layout := get_layout(cluster, table, layouts), Child) and layout.parent not in ancestors:
            ancestors.append(table := layout.parent)
        return ancestors

    def _defer_statement(self, table: str, statement: ScriptStatement) -> None:
        """Save `statement` for later, with the session's variables, since a dump changes sql_mode for each trigger."""
        if table not in self._deferred:
            self._deferred[table] = self.enter_context(tempfile.TemporaryFile("w+", prefix="shardsql-"))  # noqa: SIM115
        self._deferred[table].write(json.dumps([*statement, self._session.variables.auxiliary_settings]) + "\n")
        self._has_deferred = True

    def _run_deferred(self) -> None:
        if not self._deferred:
            return
        session, line = self._session, self._line
        settings, in_transaction = session.variables.auxiliary_settings, session.transaction.used_tables
        for table in sorted(self._deferred, key=lambda name: len(self._list_ancestors(name))):
            with self._deferred[table] as file:
                file.seek(0)
                for sql, self._line, saved_settings in map(json.loads, file):
                    self._apply_settings(saved_settings)
                    self._execute(sql)
            del self._deferred[table]
            self._loaded_tables.add(table)
        self._apply_settings(settings)
        self._line = line
        if not in_transaction and not session.transaction.is_explicit:
            session.commit()  # Under autocommit = 0, the COMMIT that was meant for these rows has already run.

    def _apply_settings(self, settings: Settings) -> None:
        variables = self._session.variables
        if variables.auxiliary_settings != settings:
            for name in variables.auxiliary_settings:
                variables.set_value(name, None)
            for name, value in settings.items():
                variables.set_value(name, value)

    def _decode_statement(self, sql: str) -> str:
        """Decode `sql` from the current client character set.

        mysqldump writes a view or a program in the character set of the client that created it.
        """
        if self._codec is None or sql.isascii():
            return sql
        try:
            return codecs.decode(sql.encode(errors="surrogateescape"), self._codec)
        except LookupError, UnicodeError:
            raise build_unsupported_error(
                f"this text in the character set {self._codec}", "make it again under utf8mb4"
            ) from None


def _get_codec(charset: str) -> str | None:
    charset = charset.lower()
    return None if charset.startswith(("utf8", "@")) else _PYTHON_CODECS.get(charset, charset)


def _extract_table_name(match: re.Match[str]) -> str:
    name = match["table"]
    return name[1:-1].replace("``", "`") if name.startswith("`") else name
