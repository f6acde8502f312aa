"""Copies rows exactly from one server to another.

The source server formats each row as SQL, so Python only concatenates text and never decodes a value. Both connections
must have COPY_SETTINGS.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardsql.cluster.pool import Settings
from shardsql.codec import json_rows, typed_json
from shardsql.codec.json_rows import EncodedValue
from shardsql.errors import ClusterError
from shardsql.metadata.catalog import Column, Table, quote_ident, quote_idents
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Row

COPY_SETTINGS: Settings = {
    "sql_mode": "'NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES'",
    "time_zone": "'+00:00'",
    "foreign_key_checks": "0",
}
_NUMERIC_TEMPLATES = {
    **dict.fromkeys(("integer", "decimal", "year"), "{}"),
    **dict.fromkeys(("bit", "enum", "set"), "CAST({} AS UNSIGNED)"),
    "float": "{} + 0e0",  # A FLOAT prints only six digits.
}
_MAX_STATEMENT_BYTES = 2**19
_MAX_BUFFERED_BYTES = 2**24


class Checksum(NamedTuple):
    row_count: int = 0
    crc: int = 0


def get_stored_columns(table: Table) -> tuple[Column, ...]:
    """Return the columns of `table` that an INSERT must supply, including invisible ones."""
    return tuple(column for column in table.columns if not column.generated)


def build_values_expression(columns: Sequence[Column], expressions: Mapping[str, str] = frozendict()) -> str:
    """Return an expression that formats `columns` as SQL literals, in bytes: `7,'Ann',NULL`.

    It is NULL for a row that can't be copied. An exact copy of a row gives the same bytes, so it also serves to compare
    copies. `expressions` has the SQL, by column name, for values that are not read from a column of that name.
    """
    literals = ", ',', ".join(
        _build_literal_expression(column, expressions.get(column.name) or quote_ident(column.name))
        for column in columns
    )
    return f"CONCAT(_binary'', {literals})"


def build_uncopyable_error(table: str) -> ClusterError:
    return ClusterError(
        f"a row of {table} is too large to copy, so raise max_allowed_packet;"
        " or its JSON holds a binary value of a type that no SQL can write, so rewrite that value"
    )


def _build_literal_expression(column: Column, sql: str) -> str:
    kind = column.type.kind
    if kind in _NUMERIC_TEMPLATES:
        number = _NUMERIC_TEMPLATES[kind].format(sql)
        return f"IFNULL({number}, 'NULL')" if column.nullable else number
    if json_rows.is_hex_encoded(column.type) or (kind == "text" and column.type.charset != "utf8mb4"):
        literal = f"IF({sql} IS NULL, 'NULL', CONCAT('_{column.type.charset}', {_build_quote_expression(sql)}))"
    elif json_rows.is_typed_json(column.type):
        text = _build_quote_expression(f"CAST({sql} AS CHAR)")
        exact = f"{typed_json.build_typed_scalar_test(sql)}, {typed_json.build_json_constructor(sql, text)}"
        literal = f"/*!80023 IF({exact}, */ {text} /*!80023 ) */"  # The source of a load may be older.
    else:
        literal = _build_quote_expression(sql if kind == "text" else f"CAST({sql} AS CHAR)")
    if kind in ("json", "other") or column.type.name.startswith(("medium", "long")):
        # A value too long for CAST would be mistaken for NULL.
        return f"IF(LENGTH({sql}) > @@max_allowed_packet, NULL, {literal})"
    return literal


def _build_quote_expression(sql: str) -> str:
    """Return an expression that quotes the bytes of the expression `sql`.

    MySQL's QUOTE treats bytes as UTF-8. In latin1 every byte is a character, and passes unchanged.
    """
    return f"CAST(QUOTE(CONVERT(CAST({sql} AS BINARY) USING latin1)) AS BINARY)"


def build_encoded_columns(columns: Iterable[Column]) -> list[str]:
    """Return an expression for each of `columns` that selects it as an encoded value."""
    return [json_rows.build_value_encoder(column.type, quote_ident(column.name)) for column in columns]


def stream_rows(connection: ServerConnection, select: str) -> Iterator[list[Row]]:
    """Send `select` and return an iterator over its non-empty blocks of rows."""
    connection.send(select)
    return filter(None, connection.receive(stream=True).iter_blocks())


def stream_queries(connection: ServerConnection, selects: Sequence[str]) -> Iterator[tuple[int, list[Row]]]:
    """Run `selects` in few round trips, and yield each block of rows with the index of its SELECT."""
    indexes = itertools.count()
    for batch in batch_by_size(selects):
        connection.send(";".join(batch))
        for _, index in zip(batch, indexes, strict=False):
            yield from ((index, block) for block in connection.receive(stream=True).iter_blocks() if block)


def fetch_queries(connection: ServerConnection, selects: Sequence[str]) -> list[Row]:
    """Run `selects` and return all their rows in one list."""
    return [*block for _, block in stream_queries(connection, selects)]


def batch_by_size(statements: Iterable[str]) -> Iterator[list[str]]:
    """Group `statements` into batches that fit in a packet of 1 MB."""
    batch: list[str] = []
    size = 0
    for sql in statements:
        length = 1 + (len(sql) if sql.isascii() else len(sql.encode(errors="surrogateescape")))
        if batch and size + length > _MAX_STATEMENT_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(sql)
        size += length
    if batch:
        yield batch


def build_key_condition(columns: Sequence[Column], keys: Iterable[Sequence[EncodedValue]]) -> str:
    """Return a condition for the rows whose `columns` equal any of `keys`, where NULL matches NULL."""
    names = [quote_ident(column.name) for column in columns]
    literals = [
        [json_rows.format_literal(column.type, value) for column, value in zip(columns, key, strict=True)]
        for key in keys
    ]
    if len(columns) == 1 and ["NULL"] not in literals:
        return f"{names[0]} IN ({','.join(literal for (literal,) in literals)})"
    rows = (" AND ".join(map(" <=> ".join, zip(names, key, strict=True))) for key in literals)
    return f"({' OR '.join(rows)})"


def compute_checksum(
    connection: ServerConnection, table: str, columns: Sequence[Column], condition: str = "TRUE"
) -> Checksum:
    """Return the row count and checksum of the rows of `table` that match `condition`.

    It is independent of row order, so the checksums of a table's shards add up to that of the whole table.
    """
    crc = f"CRC32({build_values_expression(columns)})"
    count, crc_sum = connection.execute(f"SELECT COUNT(*), SUM({crc}) FROM {table} WHERE {condition}").rows[0]
    return Checksum(count, int(crc_sum or 0))


def sum_checksums(parts: Iterable[Checksum]) -> Checksum:
    return Checksum(*map(sum, zip(*parts, strict=True)))


class BulkLoader:
    """Writes rows to tables on one server. Results are read lazily, so the server writes while the caller reads."""

    def __init__(
        self,
        connection: ServerConnection,
        columns: Sequence[Column],
        verb: str = "INSERT",
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`check` is called before each statement, and may raise to stop it."""
        self._connection, self._verb, self._check = connection, verb, check
        self._columns = quote_idents([column.name for column in columns])
        self._buffered_rows: dict[str, list[bytes]] = {}
        self._buffered_bytes: dict[str, int] = {}

    def add_rows(self, table: str, rows: list[bytes]) -> None:
        """Buffer `rows`, formatted by `build_values_expression`, for `table`, which is a qualified and quoted name."""
        if None in rows:
            raise build_uncopyable_error(table)
        size = sum(map(len, rows)) + len(rows) * len(b"),(")
        if size > _MAX_STATEMENT_BYTES and len(rows) > 1:
            self.add_rows(table, rows[: len(rows) // 2])
            self.add_rows(table, rows[len(rows) // 2 :])
            return
        if table in self._buffered_bytes and self._buffered_bytes[table] + size > _MAX_STATEMENT_BYTES:
            self.submit_statement(self._pop_insert_statement(table))
        self._buffered_rows.setdefault(table, []).extend(rows)
        self._buffered_bytes[table] = self._buffered_bytes.get(table, 0) + size
        if sum(self._buffered_bytes.values()) > _MAX_BUFFERED_BYTES:
            self.send_buffered()

    def submit_statement(self, sql: str) -> None:
        """Wait for the previous statement, then send `sql` without waiting for its result."""
        self._connection.drain()
        self._check()
        self._connection.send(sql)

    def send_buffered(self, *trailing_statements: str) -> None:
        """Send all buffered rows, followed by `trailing_statements`, without waiting for the last result."""
        for batch in batch_by_size([*map(self._pop_insert_statement, list(self._buffered_rows)), *trailing_statements]):
            self.submit_statement(";".join(batch))

    def flush(self) -> None:
        """Send all buffered rows and wait until they are written."""
        self.send_buffered()
        self._connection.drain()

    def _pop_insert_statement(self, table: str) -> str:
        del self._buffered_bytes[table]
        values = b"),(".join(self._buffered_rows.pop(table)).decode(errors="surrogateescape")
        return f"{self._verb} INTO {table} ({self._columns}) VALUES ({values})"
