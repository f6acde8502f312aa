"""A buffer for rows in transit from the libraries to another server. They stay JSON text, and spill to a file."""

import json
import tempfile
import weakref
from collections.abc import Iterator

from shardsql.codec import json_rows
from shardsql.codec.json_rows import EncodedValue
from shardsql.execute.context import ExecutionContext
from shardsql.metadata.catalog import ColumnType, quote_ident
from shardsql.plan import dates
from shardsql.plan.plans import Gather
from shardsql.transport.result import UNKNOWN_COUNT

_MAX_MEMORY_BYTES = 2**23


class RowBuffer:
    """The encoded rows that one gather has fetched."""

    def __init__(self, gather: Gather, types: tuple[ColumnType, ...]) -> None:
        self.gather, self.types = gather, types
        self.row_count = 0
        self.byte_count = 0
        self.sql_values: set[str] = set()
        """The encoded values that represent SQL expressions, from the latest chunk that had any."""
        self._chunk_ends: list[int] = []
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)

    def add_rows(self, rows: list[str]) -> int:
        """Append the encoded `rows`, and return their size in bytes. All rows must be added before any is read."""
        chunk = ",".join(rows)
        self.sql_values = json_rows.find_sql_values(self.types, chunk) or self.sql_values
        size = self._file.write(chunk.encode())
        self.row_count += len(rows)
        self.byte_count += size
        self._chunk_ends.append(self.byte_count)
        return size

    @property
    def chunks(self) -> Iterator[str]:
        """The buffered rows, in chunks of comma-separated JSON arrays."""
        start = 0
        for end in self._chunk_ends:
            self._file.seek(start)
            yield self._file.read(end - start).decode()
            start = end

    def read_rows(self) -> Iterator[list[EncodedValue]]:
        for chunk in self.chunks:
            yield from json.loads(f"[{chunk}]")

    @property
    def columns(self) -> list[tuple[str, ColumnType]]:
        return list(zip(map(quote_ident, self.gather.columns), self.types, strict=False))

    def can_inline(self, context: ExecutionContext) -> bool:
        """Return whether JSON_TABLE can reproduce these rows and their types exactly."""
        mariadb, in_utc = context.cluster.server_properties.flavor.is_mariadb, context.variables.in_utc
        # JSON_TABLE checks dates against sql_mode and refuses an ENUM's error value, where a table just has them.
        kinds = {column.kind for column in self.types}
        if kinds & {"date", "datetime", "timestamp"} and any(map(dates.has_invalid_date, self.chunks)):
            return False
        if self.sql_values or ("enum" in kinds and any('""' in chunk for chunk in self.chunks)):
            return False
        return all(json_rows.can_inline_type(column, mariadb, in_utc) for column in self.types)

    def build_inline_query(self, context: ExecutionContext, empty: bool = False) -> str:
        """Build a subquery that returns these rows, or none if `empty`.

        Its LIMIT makes the server parse them once, not once for each row that they are joined to.
        """
        document = context.variables.escaper.quote_string("[]" if empty else f"[{','.join(self.chunks)}]")
        return (
            f"({json_rows.build_json_table_query('_utf8mb4' + document, self.columns, typed=True)} LIMIT"
            f" {UNKNOWN_COUNT})"
        )
