"""PEP 249 connections and cursors that behave as PyMySQL's do."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from shardsql import errors
from shardsql.cluster.cluster import open_cluster
from shardsql.error_codes import CR_COMMANDS_OUT_OF_SYNC
from shardsql.errors import (
    DatabaseError,
    DataError,
    Error,
    IntegrityError,
    InterfaceError,
    InternalError,
    NotSupportedError,
    OperationalError,
    ProgrammingError,
    Warning,  # noqa: A004 (PEP 249 fixes the name)
    build_unsupported_error,
)
from shardsql.metadata.catalog import quote_ident
from shardsql.observability import tracing
from shardsql.session.session import Session
from shardsql.transaction.read_routing import validate_read_from
from shardsql.transport.result import Description, Result, Row
from shardsql.transport.values import (
    BINARY,
    DATETIME,
    NUMBER,
    RE_INSERT_VALUES,
    ROWID,
    STRING,
    Binary,
    Date,
    DateFromTicks,
    Time,
    TimeFromTicks,
    Timestamp,
    TimestampFromTicks,
)

__all__ = [
    "BINARY", "DATETIME", "NUMBER", "ROWID", "STRING", "Binary", "Connection", "Cursor", "DataError", "DatabaseError",
    "Date", "DateFromTicks", "DictCursor", "Error", "IntegrityError", "InterfaceError", "InternalError",
    "NotSupportedError", "OperationalError", "ProgrammingError", "SSCursor", "SSDictCursor", "Time", "TimeFromTicks",
    "Timestamp", "TimestampFromTicks", "Warning", "apilevel", "connect", "paramstyle", "threadsafety",
]  # fmt: skip

apilevel = "2.0"
threadsafety = 1
paramstyle = "pyformat"

FOUND_ROWS = 2
"""The client flag by which an UPDATE counts the rows that it matched, not only those that it changed."""
_MULTI_STATEMENTS = 2**16
_MAX_BATCH_CHARACTERS = 2**22


class Cursor:
    """A PEP 249 cursor that buffers the whole result."""

    is_streaming = False

    def __init__(self, connection: Connection) -> None:
        self.connection: Connection | None = connection
        self.description: Description | None = None
        self.rowcount = -1
        self.lastrowid: int | None = None
        self.warning_count = 0
        self.arraysize = 1
        self.read_from = connection.read_from
        self.rownumber = 0
        self._result: Result | None = None

    def execute(self, query: str | bytes | bytearray, args: Any = None) -> int:
        session = self._get_session()
        sql = query if isinstance(query, str) else query.decode(errors="surrogateescape")
        return self._execute_statement(
            session, sql if args is None else session.variables.escaper.bind_parameters(sql, args)
        )

    def executemany(self, query: str, args: Iterable[Any]) -> int | None:
        """Execute `query` for each item of `args`. The rows of an INSERT are sent to each datanode in one batch."""
        if not args:
            return None
        session, insert_match = self._get_session(), RE_INSERT_VALUES.match(query)
        if insert_match is None:
            self.rowcount = sum(self.execute(query, arguments) for arguments in args)
            return self.rowcount
        prefix, placeholders, suffix = insert_match[1] % (), insert_match[2].rstrip(), (insert_match[3] or "") % ()
        # A character is at most four bytes.
        batch_size = min(_MAX_BATCH_CHARACTERS, session.cluster.server_properties.max_packet // 5)
        batches = session.variables.escaper.iter_row_batches(placeholders, args, batch_size)
        self.rowcount = sum(self._execute_statement(session, f"{prefix}() {suffix}", rows) for rows in batches)
        return self.rowcount

    def callproc(self, procname: str, args: Sequence[Any] = ()) -> Sequence[Any]:
        """Call the stored procedure `procname`.

        Argument n is passed in the variable @_procname_n, from which an OUT value can be selected afterwards.
        """
        names = ["@" + quote_ident(f"_{procname}_{position}") for position in range(len(args))]
        for name, value in zip(names, args, strict=True):
            self.execute(f"SET {name} = {self._get_session().variables.escaper.format_literal(value)}")
        self.execute(f"CALL {quote_ident(procname)}({','.join(names)})")
        return args

    def mogrify(self, query: str, args: Any = None) -> str:
        return query if args is None else self._get_session().variables.escaper.bind_parameters(query, args)

    def fetchone(self) -> Any:
        rows = self._fetch_rows(1)
        return rows[0] if rows else None

    def fetchmany(self, size: int | None = None) -> Sequence[Any]:
        return self._fetch_rows(size or self.arraysize)

    def fetchall(self) -> Sequence[Any]:
        rows = self._fetch_rows(None)
        return rows if self.description else []

    def nextset(self) -> bool | None:
        self._get_session()
        if self._result is None or self._result.next_result is None:
            return None
        self._set_result(self._result.next_result)
        return True

    def scroll(self, value: int, mode: str = "relative") -> None:
        target = self._get_scroll_position(value, mode)
        if not 0 <= target < len(self._require_result().rows):
            raise IndexError("out of range")
        self.rownumber = target

    def setinputsizes(self, *sizes: object) -> None:
        """Do nothing. PEP 249 requires this method."""

    setoutputsize = setoutputsizes = setinputsizes

    def close(self) -> None:
        self.connection = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (row := self.fetchone()) is None:
            raise StopIteration
        return row

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_session(self) -> Session:
        if self.connection is None:
            raise ProgrammingError("Cursor closed")
        return self.connection.session

    def _require_result(self) -> Result:
        if self._result is None:
            raise ProgrammingError("execute() first")
        return self._result

    def _get_scroll_position(self, value: int, mode: str) -> int:
        self._require_result()
        if mode not in ("relative", "absolute"):
            raise ProgrammingError(f"unknown scroll mode {mode}")
        return value + self.rownumber if mode == "relative" else value

    def _execute_statement(self, session: Session, sql: str, rows: list[Sequence[str]] | None = None) -> int:
        if session.read_from != self.read_from:
            session.read_from = validate_read_from(self.read_from)
        try:
            if tracing.is_enabled():
                # A lambda would make every call, traced or not, allocate closure cells.
                execute = functools.partial(session.execute, sql, self.is_streaming, rows)
                result = tracing.trace_statement(session, sql, execute)
            else:
                result = session.execute(sql, self.is_streaming, rows)
        except BaseException:
            self._set_result(Result(lastrowid=None))  # Discard the previous statement's rows.
            raise
        return self._set_result(result)

    def _set_result(self, result: Result) -> int:
        self._result, self.rownumber = result, 0
        self.description = result.metadata.description if result.metadata else None
        self.rowcount, self.lastrowid, self.warning_count = result.rowcount, result.lastrowid, result.warnings
        if self.connection:
            self.connection.last_counts = result.rowcount, result.lastrowid
        return result.rowcount

    def _fetch_rows(self, count: int | None) -> Sequence[Any]:
        rows = self._require_result().rows[self.rownumber : None if count is None else self.rownumber + count]
        self.rownumber += len(rows)
        return tuple(rows)


class SSCursor(Cursor):
    """A cursor that streams rows as they are fetched. Read them all, or close it, before reusing the connection."""

    is_streaming = True
    _rows: Iterator[Row] = iter(())

    def fetchmany(self, size: int | None = None) -> Sequence[Any]:
        return self._fetch_rows(self.arraysize if size is None else size) or ()

    def fetchall(self) -> Sequence[Any]:
        return list(self._fetch_rows(None))

    def fetchall_unbuffered(self) -> Iterator[Any]:
        return self

    def scroll(self, value: int, mode: str = "relative") -> None:
        target = self._get_scroll_position(value, mode)
        if target < self.rownumber:
            raise NotSupportedError("Backwards scrolling not supported by this cursor")
        while self.rownumber < target and self._fetch_rows(1):
            pass
        self.rownumber = target

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection and connection.open and self._result:
            connection.session.end_stream(self._result)

    def _set_result(self, result: Result) -> int:
        self._rows = itertools.chain.from_iterable(result.iter_blocks())
        return super()._set_result(result)

    def _fetch_rows(self, count: int | None) -> Sequence[Any]:
        result = self._require_result()
        rows = list(itertools.islice(self._rows, count))
        if result.is_truncated and len(rows) != count:
            raise ProgrammingError(
                CR_COMMANDS_OUT_OF_SYNC, "Commands out of sync: the connection was used before these rows were read"
            )
        self.rownumber += len(rows)
        self.warning_count = result.warnings
        return rows


class _DictCursorMixin(Cursor):
    dict_type: Callable[[Iterable[tuple[str, Any]]], Any] = dict
    _column_names: Sequence[str] = ()

    def _set_result(self, result: Result) -> int:
        self._column_names = names = []
        for field in result.metadata.fields if result.metadata else ():
            if field.name in names and not field.table and self._get_session().cluster.schema.driver == "mysqlclient":
                super()._set_result(Result(lastrowid=None))
                raise build_unsupported_error(
                    f"two columns named {field.name} in a dictionary, with mysqlclient", "give one an alias"
                )
            names.append(f"{field.table}.{field.name}" if field.name in names else field.name)
        return super()._set_result(result)

    def _fetch_rows(self, count: int | None) -> Sequence[Any]:
        rows = [self.dict_type(zip(self._column_names, row, strict=True)) for row in super()._fetch_rows(count)]
        return rows if self._require_result().rows else rows or ()


class DictCursor(_DictCursorMixin, Cursor):
    """A cursor that returns each row as a dict. A repeated column name is prefixed with its table's name."""


class SSDictCursor(_DictCursorMixin, SSCursor):
    """A streaming cursor that returns each row as a dict."""


def _resolve_cursor_class(cursorclass: type) -> type[Cursor]:
    """Return `cursorclass`, or for a PyMySQL cursor class, the shardsql class of the same name."""
    if issubclass(cursorclass, Cursor):
        return cursorclass
    for candidate in (Cursor, SSCursor, DictCursor, SSDictCursor):
        if cursorclass.__name__ == candidate.__name__:
            return candidate
    raise build_unsupported_error(f"the cursor class {cursorclass.__name__}", "derive it from shardsql.Cursor")


class Connection:
    """A PEP 249 connection to the cluster that the `schema` file describes."""

    Warning, Error, InterfaceError = errors.Warning, errors.Error, errors.InterfaceError
    DatabaseError, DataError, OperationalError = errors.DatabaseError, errors.DataError, errors.OperationalError
    IntegrityError, InternalError = errors.IntegrityError, errors.InternalError
    ProgrammingError, NotSupportedError = errors.ProgrammingError, errors.NotSupportedError

    def __init__(
        self,
        schema: str | os.PathLike[str] = "schema.yaml",
        *,
        autocommit: bool | None = False,
        cursorclass: type = Cursor,
        client_flag: int = 0,
        init_command: str | None = None,
        sql_mode: str | None = None,
        charset: str = "utf8mb4",
        collation: str | None = None,
        read_from: str | None = None,
        **unknown_options: object,
    ) -> None:
        if unknown_options:
            raise TypeError(
                f"shardsql.connect() has no option '{min(unknown_options)}'; addresses, logins,"
                f" TLS and timeouts go in {schema}"
            )
        if client_flag & _MULTI_STATEMENTS:
            raise build_unsupported_error("the client flag MULTI_STATEMENTS", "send one statement at a time")
        self.cursorclass = _resolve_cursor_class(cursorclass)
        self.last_counts: tuple[int, int | None] = (0, 0)
        """The rowcount and lastrowid of the last statement on any cursor."""
        # To PyMySQL, None means the server's default, which is on.
        autocommit = autocommit is None or bool(autocommit)
        cluster = open_cluster(schema)
        self.read_from: str = validate_read_from(read_from or cluster.schema.reads.source)
        """The target of non-locking reads, `primary` or `replica`. Each cursor copies the value when it is created."""
        self._session: Session | None = Session(cluster, autocommit, bool(client_flag & FOUND_ROWS))
        try:
            if charset not in ("", "utf8mb4") or collation:
                self.set_character_set(charset or "utf8mb4", collation)
            if sql_mode is not None:
                Cursor(self).execute("SET sql_mode = %s", (sql_mode,))
            if init_command:
                Cursor(self).execute(init_command)
                self.commit()  # PyMySQL runs it before it turns autocommit off.
        except BaseException:
            self.close()
            raise

    @property
    def session(self) -> Session:
        if self._session is None:
            raise InterfaceError(0, "")
        return self._session

    @property
    def open(self) -> bool:
        return self._session is not None

    def cursor(self, cursor: type | None = None) -> Cursor:
        return _resolve_cursor_class(cursor or self.cursorclass)(self)

    def begin(self) -> None:
        Cursor(self).execute("BEGIN")

    def commit(self) -> None:
        self._end_transaction("COMMIT", self.session.commit)

    def rollback(self) -> None:
        self._end_transaction("ROLLBACK", self.session.rollback)

    def autocommit(self, value: bool) -> None:
        self.session.set_autocommit(bool(value))

    def get_autocommit(self) -> bool:
        return self.session.variables.autocommit

    def ping(self, reconnect: bool = False) -> None:
        """Check that the open transaction is still alive.

        `reconnect` is ignored, because an idle server connection is replaced when it is next needed.
        """
        self._require_open_session().ping()

    def select_db(self, db: str) -> None:
        Cursor(self).execute(f"USE {quote_ident(db)}")

    def set_character_set(self, charset: str, collation: str | None = None) -> None:
        if collation:
            Cursor(self).execute("SET NAMES %s COLLATE %s", (charset, collation))
        else:
            Cursor(self).execute("SET NAMES %s", (charset,))

    def character_set_name(self) -> str:
        return "utf8mb4"

    def show_warnings(self) -> Sequence[Row]:
        return tuple(self.session.execute("SHOW WARNINGS").rows)

    def get_server_info(self) -> str:
        return str(self.session.execute("SELECT VERSION()").value)

    def affected_rows(self) -> int:
        return self.last_counts[0]

    def insert_id(self) -> int | None:
        return self.last_counts[1]

    def escape(self, value: Any) -> str:
        return self.session.variables.escaper.format_literal(value)

    literal = escape

    def close(self) -> None:
        session, self._session = self._require_open_session(), None
        session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open_session(self) -> Session:
        if self._session is None:
            raise Error("Already closed")
        return self._session

    def _end_transaction(self, verb: str, end: Callable[[], None]) -> None:
        session = self.session
        if session.transaction.branches and tracing.is_enabled():
            tracing.trace_transaction_end(session, verb, session.transaction.branches, end)
        else:
            end()


connect = Connection
