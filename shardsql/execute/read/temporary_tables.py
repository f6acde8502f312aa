"""Temporary tables that hold gathered rows for one statement.

They are on an auxiliary connection, because MySQL allows no temporary tables inside XA.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from shardsql.cluster.pool import Settings
from shardsql.codec import json_rows
from shardsql.error_codes import (
    ER_DISABLED_STORAGE_ENGINE,
    ER_GIPK_COLUMN_EXISTS,
    ER_GIPK_FAILED_AUTOINC_COLUMN_EXISTS,
    ER_OPTION_PREVENTS_STATEMENT,
    ER_RECORD_FILE_FULL,
    ER_TABLE_CANT_HANDLE_BLOB,
    ER_TABLE_WITHOUT_PK,
    ER_TOO_BIG_ROWSIZE,
    ER_TOO_LONG_KEY,
    ER_UNKNOWN_STORAGE_ENGINE,
)
from shardsql.errors import Error, get_error_code
from shardsql.execute import session_effects
from shardsql.execute.context import ExecutionContext
from shardsql.execute.read.row_buffer import RowBuffer
from shardsql.execute.read.selection import GatheredInputs
from shardsql.metadata.catalog import ColumnType, quote_ident
from shardsql.sql.templates import Template
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result
from shardsql.transport.values import Escaper

ROW_NUMBER_COLUMN = "_row BIGINT AUTO_INCREMENT INVISIBLE PRIMARY KEY"
_LOAD_BATCH_BYTES = 2**21
_MEMORY_TABLE_BYTES = 2**26
_MEMORY_ENGINE_ERRORS = (
    ER_TOO_LONG_KEY,
    ER_RECORD_FILE_FULL,
    ER_TOO_BIG_ROWSIZE,
    ER_TABLE_CANT_HANDLE_BLOB,
    ER_UNKNOWN_STORAGE_ENGINE,
    ER_OPTION_PREVENTS_STATEMENT,
    ER_DISABLED_STORAGE_ENGINE,
)
"""Errors that rule out a MEMORY table: the key or row is too long, the table is full, or the engine is disabled."""
_NEEDS_PRIMARY_KEY = (ER_TABLE_WITHOUT_PK, ER_GIPK_COLUMN_EXISTS, ER_GIPK_FAILED_AUTOINC_COLUMN_EXISTS)
"""From sql_require_primary_key, or sql_generate_invisible_primary_key where the server can't generate one."""
_EXPLICIT_DEFAULTS = "explicit_defaults_for_timestamp"
"""Stored definitions assume that it is on. MySQL can't change it in a transaction, so it is set only here."""
_quote_text = Escaper(backslashes=True).quote_string


class TemporaryTableSession:
    """An auxiliary connection with the session's variables, and temporary tables that last for one statement."""

    def __init__(self, context: ExecutionContext, connection: ServerConnection) -> None:
        self.context, self.connection = context, connection
        self.tables: list[str] = []
        self._tables_by_input: dict[str, list[str]] = {}

    def apply_settings(self, overrides: Settings) -> None:
        self.context.cluster.pool.apply_settings(
            self.connection, self.context.variables.auxiliary_settings | self.context.statement.overrides | overrides
        )

    def execute(self, sql: str, overrides: Settings, stream: bool = False) -> Result:
        """Execute the user's `sql` under the user's settings, and read back its side effects."""
        self.apply_settings(overrides | session_effects.get_initial_settings(self.context))
        self.connection.send(sql)
        result = self.connection.receive(stream)
        session_effects.read_effects(self.context, self.connection)
        return result

    def execute_internal(self, sql: str) -> Result:
        """Execute the router's own `sql` under settings that keep stored values unchanged."""
        overrides = {**self.context.variables.get_copy_settings(), "max_heap_table_size": str(_MEMORY_TABLE_BYTES)}
        if _EXPLICIT_DEFAULTS in self.context.variables.auxiliary_settings:
            overrides[_EXPLICIT_DEFAULTS] = "1"
        self.apply_settings(overrides)
        return self.connection.execute(sql)

    def create_table(self, name: str, definition: Callable[[bool], str]) -> str:
        """Create a temporary table. `definition` takes whether the server requires it to have a primary key."""
        table = f"{quote_ident(self.context.placement.model_database)}.{quote_ident(name)}"
        create = f"DROP TEMPORARY TABLE IF EXISTS {table};CREATE TEMPORARY TABLE {table}"
        try:
            self.execute_internal(f"{create} {definition(False)}")
        except Error as error:
            if get_error_code(error) not in _NEEDS_PRIMARY_KEY:
                raise
            self.execute_internal(f"{create} {definition(True)}")
        self.tables.append(table)
        return table

    def load_rows(
        self, table: str, columns: list[tuple[str, ColumnType]], chunks: Iterable[str], skipped: Iterable[str] = ()
    ) -> None:
        """Insert the encoded rows in `chunks` into `table`, omitting the `skipped` columns."""
        column_list = ", ".join(name for name, _ in columns if name not in skipped)
        types = [column for _, column in columns]
        for document in _batch_json_documents(
            chunks, min(_LOAD_BATCH_BYTES, self.context.cluster.server_properties.max_packet // 10)
        ):
            if json_rows.find_sql_values(types, document[1:-1]):
                positions = [position for position, (name, _) in enumerate(columns) if name not in skipped]
                values = (
                    ",".join(json_rows.format_literal(types[position], row[position]) for position in positions)
                    for row in json.loads(document)
                )
                self.execute_internal(f"INSERT INTO {table} ({column_list}) VALUES ({'),('.join(values)})")
                continue
            rows = json_rows.build_json_table_query("_utf8mb4" + _quote_text(document), columns, typed=False)
            self.execute_internal(f"INSERT INTO {table} ({column_list}) SELECT {column_list} FROM ({rows}) AS given")

    def render_sql(self, template: Template, inputs: GatheredInputs, **fields: str) -> str:
        """Format `template`, loading a temporary table for each reference to one of `inputs`.

        MySQL can't open a temporary table twice in one statement, so each reference gets its own.
        """
        references = {name: _InputReference(self, buffer) for name, buffer in inputs.items() if name not in fields}
        return self.context.render_sql(template, **references, **fields)

    def get_input_table(self, buffer: RowBuffer, reference_index: int) -> str:
        tables = self._tables_by_input.setdefault(buffer.gather.name, [])
        reference_index = (
            0 if self.context.cluster.server_properties.flavor.can_reopen_temporary_tables else reference_index
        )
        if reference_index == len(tables):
            tables.append(self._create_input_table(f"_{buffer.gather.name}_{reference_index}", buffer))
        return tables[reference_index]

    def _create_input_table(self, name: str, buffer: RowBuffer) -> str:
        """Create the temporary table `name` and load `buffer` into it. Use the faster MEMORY engine if the rows fit."""
        columns = buffer.columns
        definitions = [f"{column} {kind.declaration} NULL" for column, kind in columns]
        definitions += [
            f"KEY ({columns[position][0]})"
            for position in buffer.gather.join_columns
            if _can_index(columns[position][1])
        ]
        if buffer.row_count * sum(_estimate_memory_width(kind) for _, kind in columns) < _MEMORY_TABLE_BYTES // 2:
            try:
                table = self.create_table(
                    name, lambda keyed: f"({', '.join(definitions + [ROW_NUMBER_COLUMN] * keyed)}) ENGINE=MEMORY"
                )
                self.load_rows(table, columns, buffer.chunks)
                return table
            except Error as error:
                if get_error_code(error) not in _MEMORY_ENGINE_ERRORS:
                    raise
        table = self.create_table(name, lambda _: f"({', '.join(definitions)}, {ROW_NUMBER_COLUMN}) ENGINE=InnoDB")
        self.load_rows(table, columns, buffer.chunks)
        return table


class _InputReference:
    """A template field that formats as the name of a temporary table with the input's rows, once for each use."""

    def __init__(self, temp_session: TemporaryTableSession, buffer: RowBuffer) -> None:
        self._temp_session, self._buffer, self._count = temp_session, buffer, 0

    def __format__(self, _: str) -> str:
        self._count += 1
        return self._temp_session.get_input_table(self._buffer, self._count - 1)


def _can_index(column: ColumnType) -> bool:
    return column.is_routable and (column.kind not in ("text", "binary") or (column.size or 1000) <= 700)


def _estimate_memory_width(column: ColumnType) -> int:
    """Estimate the bytes that a value takes in a MEMORY table, with an index. A BLOB counts as too large to fit."""
    if column.name in ("char", "varchar", "binary", "varbinary"):
        return 24 + 4 * (column.size or 1)
    return _MEMORY_TABLE_BYTES if column.kind in ("text", "binary", "json", "other") else 32


def _split_chunk(chunk: str, max_length: int) -> Iterator[str]:
    """Yield the chunk, or each of its rows if it is longer than `max_length`."""
    if len(chunk) <= max_length:
        yield chunk
        return
    decoder, start = json.JSONDecoder(strict=False), 0
    while start < len(chunk):
        _, end = decoder.raw_decode(chunk, start)
        yield chunk[start:end]
        start = end + 1


def _batch_json_documents(chunks: Iterable[str], max_length: int) -> Iterator[str]:
    """Group rows into JSON arrays of about `max_length` characters. A character takes up to 8 bytes of SQL."""
    pending: list[str] = []
    size = 0
    for chunk in (piece for whole in chunks for piece in _split_chunk(whole, max_length)):
        if pending and size + len(chunk) > max_length:
            yield f"[{','.join(pending)}]"
            pending, size = [], 0
        pending.append(chunk)
        size += len(chunk)
    if pending:
        yield f"[{','.join(pending)}]"


@contextmanager
def open_temporary_table_session(context: ExecutionContext) -> Iterator[TemporaryTableSession]:
    """Yield a TemporaryTableSession on an auxiliary connection, and drop its tables afterwards."""
    with (
        context.cluster.pool.use_auxiliary(context.transaction.choose_datanode()) as connection,
        context.dispatcher.monitor_connection(connection),
    ):
        temp_session = TemporaryTableSession(context, connection)
        yield temp_session
        if temp_session.tables:
            connection.execute(f"DROP TEMPORARY TABLE IF EXISTS {', '.join(dict.fromkeys(temp_session.tables))}")
