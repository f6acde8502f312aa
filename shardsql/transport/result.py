"""The result of a statement, and its column metadata."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Row = tuple[Any, ...]
Description = tuple[tuple[str, int, None, int, int, int, bool], ...]

UNKNOWN_COUNT = 2**64 - 1
"""The row count of a result that is still streaming, as PyMySQL reports it."""
_DIGITS = re.compile(rb"\d+")


class Field(NamedTuple):
    """One column of a result, as the server describes it."""

    name: str
    type_code: int
    length: int
    scale: int
    flags: int
    charset: int
    table: str = ""
    original_names: tuple[str, str] = ("", "")
    """The names of the table and the column, without aliases."""


class ResultMetadata(NamedTuple):
    """The columns of a result set, as protocol fields and as a PEP 249 description."""

    fields: tuple[Field, ...]
    description: Description

    def take_columns(self, count: int) -> ResultMetadata:
        """Return the metadata of the first `count` columns."""
        return ResultMetadata(self.fields[:count], self.description[:count])


@dataclass(slots=True)
class Result:
    """The result of one statement: its counts and, for a result set, its metadata and rows."""

    rowcount: int = 0
    lastrowid: int | None = 0
    warnings: int = 0
    metadata: ResultMetadata | None = None
    rows: Sequence[Row] = ()
    stream: Iterator[list[Row]] | None = None
    """An iterator over blocks of rows, used instead of `rows` when streaming was requested."""
    info: bytes = b""
    """The server's length-prefixed summary of a write: `Rows matched: 2  Changed: 1  Warnings: 0`."""
    packed: bool = False
    """Set this before reading a server connection's stream to get each row as an undecoded packet."""
    is_truncated: bool = False
    """Whether the rest of the stream was discarded so that the connection could be reused."""
    next_result: Result | None = None
    """The next result of a stored procedure."""

    @property
    def value(self) -> Any:
        return self.rows[0][0]

    @property
    def matched_rows(self) -> int:
        """The row count, including rows that an UPDATE matched but did not change.

        That is the first number in `info`, whatever the language of the server's messages.
        """
        return int(match[0]) if self.info and (match := _DIGITS.search(self.info, 1)) else self.rowcount

    def iter_blocks(self) -> Iterator[list[Row]]:
        """Return an iterator over blocks of rows, whether the result is streamed or buffered."""
        return self.stream if self.stream is not None else iter([list(self.rows)])
