"""Converts Python values to SQL literals, and result values to Python, exactly as PyMySQL does."""

import datetime
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from pymysql import Binary, Date, DateFromTicks, Time, TimeFromTicks, Timestamp, TimestampFromTicks, converters

from pymysql import BINARY, DATETIME, NUMBER, ROWID, STRING  # isort: skip
from pymysql.constants import FIELD_TYPE
from pymysql.cursors import RE_INSERT_VALUES

from shardsql.errors import ProgrammingError

__all__ = [
    "BINARY",
    "BINARY_CHARSET",
    "DATETIME",
    "FIELD_TYPE",
    "NUMBER",
    "RE_INSERT_VALUES",
    "ROWID",
    "STRING",
    "VECTOR_TYPE_CODE",
    "Binary",
    "Date",
    "DateFromTicks",
    "Escaper",
    "Time",
    "TimeFromTicks",
    "Timestamp",
    "TimestampFromTicks",
    "get_decoder",
]

BINARY_CHARSET = 63
VECTOR_TYPE_CODE = 242
"""MySQL's protocol type for VECTOR, which PyMySQL's FIELD_TYPE lacks. MariaDB sends a VECTOR as VARBINARY."""
Decoder = Callable[[bytes], Any]


class Escaper:
    """Formats SQL literals for a session, whose sql_mode determines whether backslashes are escapes."""

    def __init__(self, backslashes: bool) -> None:
        self.quote_string: Callable[[str], str] = _quote_with_backslashes if backslashes else _quote_with_doubled_quotes
        self._formatters: dict[type, Callable[[Any], str]] = {
            int: str,
            str: self.quote_string,
            type(None): lambda _: "NULL",
            datetime.datetime: _format_datetime,
            **dict.fromkeys((bytes, bytearray), lambda data: f"X'{data.hex()}'"),
            **dict.fromkeys(
                (tuple, list, set, frozenset), lambda items: f"({','.join(map(self.format_literal, items))})"
            ),
        }

    def format_literal(self, value: Any) -> str:
        """Return `value` as a SQL literal."""
        if formatter := self._formatters.get(type(value)):
            return formatter(value)
        if isinstance(value, str):
            return self.quote_string(value)
        if isinstance(value, bytes | bytearray):
            return self._formatters[bytes](value)
        if encode := converters.encoders.get(type(value)):
            return encode(value, converters.encoders)
        return self.quote_string(str(value))

    def bind_parameters(self, sql: str, arguments: Any) -> str:
        """Return `sql` with its placeholders replaced by `arguments` as literals."""
        literals: object
        if isinstance(arguments, tuple | list):
            literals = tuple(map(self.format_literal, arguments))
        elif isinstance(arguments, dict):
            literals = {name: self.format_literal(value) for name, value in arguments.items()}
        else:
            literals = self.format_literal(arguments)
        try:
            return sql % literals
        except TypeError as error:
            raise ProgrammingError(str(error)) from None

    def iter_row_batches(
        self, placeholders: str, arguments: Iterable[Any], max_characters: int
    ) -> Iterator[list[Sequence[str]]]:
        """Yield the literals of each row of `arguments`, in batches of about `max_characters`.

        `placeholders` is the template of one row, such as `(%s, %s)` or `(%(a)s, %(b)s)`.
        """
        names, width = re.findall(r"%\(([^)]+)\)s", placeholders), placeholders.count("%")
        formatters, fallback = self._formatters, self.format_literal
        batch: list[Sequence[str]] = []
        remaining = max_characters
        for params in arguments:
            values = (
                [params[name] for name in names] if names else params if isinstance(params, tuple | list) else (params,)
            )
            if len(values) != width and not names:
                self.bind_parameters(placeholders, params)  # Raises the usual error.
            row = [formatters.get(type(value), fallback)(value) for value in values]
            remaining -= (size := sum(map(len, row)) + width)
            if remaining < 0 and batch:
                yield batch
                batch, remaining = [], max_characters - size
            batch.append(row)
        if batch:
            yield batch


def _quote_with_backslashes(text: str) -> str:
    return f"'{text}'" if text.isalnum() else f"'{converters.escape_string(text)}'"


def _quote_with_doubled_quotes(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _format_datetime(value: datetime.datetime) -> str:
    return f"'{value if value.tzinfo is None else value.replace(tzinfo=None)}'"


def build_date_decoder(parse: Callable[[str], Any]) -> Callable[[str | bytes], Any]:
    """Return a decoder that applies `parse`. Like PyMySQL, it returns an invalid value such as a zero date as text."""

    def decode(data: str | bytes) -> Any:
        text = data if isinstance(data, str) else data.decode()
        try:
            return parse(text)
        except ValueError:
            return text

    return decode


_DECODERS: dict[int, Decoder] = {
    **{code: convert for code, convert in converters.decoders.items() if convert in (int, float)},
    **dict.fromkeys((FIELD_TYPE.DECIMAL, FIELD_TYPE.NEWDECIMAL), lambda data: Decimal(data.decode())),
    **dict.fromkeys((FIELD_TYPE.DATETIME, FIELD_TYPE.TIMESTAMP), build_date_decoder(datetime.datetime.fromisoformat)),
    FIELD_TYPE.DATE: build_date_decoder(datetime.date.fromisoformat),
    FIELD_TYPE.TIME: converters.convert_timedelta,
    FIELD_TYPE.JSON: bytes.decode,
}


def get_decoder(type_code: int, charset: int) -> Decoder:
    """Return the function that decodes values of a column with this `type_code` and `charset`."""
    return _DECODERS.get(type_code) or (bytes if charset == BINARY_CHARSET else bytes.decode)
