"""Staging tables: temporary tables on which a server executes a write before the router applies it."""

import json
from collections.abc import Iterator, Sequence

from shardsql.codec import json_rows
from shardsql.execute.read.temporary_tables import ROW_NUMBER_COLUMN, TemporaryTableSession
from shardsql.execute.write import stored_rows
from shardsql.execute.write.row_batch import EncodedRow, get_id_column
from shardsql.metadata.catalog import ColumnType, Table, quote_ident
from shardsql.sql.table_definitions import parse_definition

_BIGINT = ColumnType("bigint")
_PAGE_SIZE = 5000
_SURROGATE_KEY = ", _key BINARY(16) DEFAULT (UUID_TO_BIN(UUID(), 1)) INVISIBLE PRIMARY KEY"
"""It increases with time. The table may already have an AUTO_INCREMENT column."""


class StagingTable:
    """A temporary table defined like the real one, without foreign keys. Unless `keyed`, it has no unique keys either.

    Rows read from it end with `_row`. In a keyed table that identifies the loaded row; otherwise it is a sequence
    number.
    """

    def __init__(
        self,
        temp_session: TemporaryTableSession,
        table: Table,
        keyed: bool = True,
        first_id: int | None = None,
        name: str | None = None,
    ) -> None:
        self._temp_session, self.table = temp_session, table
        id_column = get_id_column(table)
        row_column = "_row BIGINT NULL INVISIBLE" if keyed else ROW_NUMBER_COLUMN
        definition, options = parse_definition(table.definition), f" AUTO_INCREMENT={first_id}" if first_id else ""
        self.name = temp_session.create_table(
            name or table.name,
            lambda needs_key: (
                definition.build_staging_body(keyed, id_column, row_column + _SURROGATE_KEY * needs_key) + options
            ),
        )
        self._columns = [*((quote_ident(column.name), column.type) for column in table.columns), ("_row", _BIGINT)]
        self._loaded_rows: Sequence[EncodedRow] = ()

    def load_rows(self, rows: Sequence[EncodedRow]) -> None:
        self._loaded_rows, width = rows, len(self.table.columns)
        numbered = (
            json.dumps([*row[:width], row_number], ensure_ascii=False) for row_number, row in enumerate(rows, 1)
        )
        generated = [quote_ident(column.name) for column in self.table.columns if column.generated]
        self._temp_session.load_rows(self.name, self._columns, numbered, generated)

    def _read_rows(self, condition: str) -> list[EncodedRow]:
        row = json_rows.build_row_encoder(
            [(column, name) for name, column in self._columns], self._temp_session.context.typed_json
        )
        texts = self._temp_session.execute_internal(f"SELECT {row} FROM {self.name} WHERE {condition}").rows
        return stored_rows.parse_encoded_rows(self._temp_session.context, self.table, [text for (text,) in texts])

    def read_pages(self, retained: bool = True) -> Iterator[list[EncodedRow]]:
        """Yield the rows of an unkeyed table in pages. Unless `retained`, only one page counts towards gather_limit."""
        context = self._temp_session.context
        last_row_number: object = 0
        gathered_bytes = context.gathered_bytes
        while page := self._read_rows(f"_row > {last_row_number} ORDER BY _row LIMIT {_PAGE_SIZE}"):
            last_row_number = page[-1][-1]
            yield page
            if len(page) < _PAGE_SIZE:
                return
            if not retained:
                context.gathered_bytes = gathered_bytes

    def compute_changes(self) -> tuple[list[EncodedRow], list[tuple[EncodedRow, EncodedRow]], list[EncodedRow]]:
        """Return the rows that were deleted, updated and inserted since `load_rows`."""
        context, width = self._temp_session.context, len(self.table.columns)
        # These rows were already counted when they were gathered.
        gathered_bytes, context.gathered_bytes = context.gathered_bytes, 0
        current_rows = self._read_rows("TRUE")
        context.gathered_bytes = max(context.gathered_bytes, gathered_bytes)
        surviving = {row[-1]: row for row in current_rows if row[-1] is not None}
        loaded = list(enumerate(self._loaded_rows, 1))
        deleted = [row for row_number, row in loaded if row_number not in surviving]
        updated = [
            (row, surviving[row_number])
            for row_number, row in loaded
            if row_number in surviving and row[:width] != surviving[row_number][:width]
        ]
        return deleted, updated, [row for row in current_rows if row[-1] is None]
