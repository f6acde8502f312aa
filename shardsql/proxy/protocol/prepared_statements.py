"""The binary protocol of prepared statements: decoding parameters and encoding rows."""

import functools
import math
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from shardsql.error_codes import ER_WRONG_ARGUMENTS
from shardsql.errors import OperationalError
from shardsql.proxy.protocol.charsets import Charset
from shardsql.proxy.protocol.packets import PacketReader, ProtocolError
from shardsql.proxy.protocol.placeholders import PlaceholderRole, classify_placeholders
from shardsql.proxy.protocol.responses import NULL, encode_string
from shardsql.sql.lexer import Lexer
from shardsql.transport.result import Field
from shardsql.transport.values import FIELD_TYPE as TYPE
from shardsql.transport.values import VECTOR_TYPE_CODE, Escaper

_UNSIGNED = 0x80
_INTEGER_SIZES = {TYPE.TINY: 1, TYPE.SHORT: 2, TYPE.YEAR: 2, TYPE.INT24: 4, TYPE.LONG: 4, TYPE.LONGLONG: 8}
_FLOAT_FORMATS = {TYPE.FLOAT: struct.Struct("<f"), TYPE.DOUBLE: struct.Struct("<d")}
_DATE_TYPES = (TYPE.DATE, TYPE.DATETIME, TYPE.TIMESTAMP)
_BLOB_TYPES = (TYPE.TINY_BLOB, TYPE.BLOB, TYPE.MEDIUM_BLOB, TYPE.LONG_BLOB, TYPE.BIT, TYPE.GEOMETRY, VECTOR_TYPE_CODE)
_DATETIME_FORMAT, _TIME_FORMAT = struct.Struct("<HBBBBBI"), struct.Struct("<BIBBBI")
_DECIMAL = re.compile(r"[-+]?[0-9]{1,81}(?:\.[0-9]{0,81})?(?:[eE][-+]?[0-9]{1,2})?")
_ROW_COUNT_LITERAL = re.compile(r"'([0-9]+)'|([0-9]+)\.0e0")
_INTEGRAL_DOUBLE = re.compile(r"(?:0|-?[1-9][0-9]{0,14})\.0e0")
_LITERAL_PREFIXES = {TYPE.DATE: "DATE", TYPE.DATETIME: "TIMESTAMP", TYPE.TIMESTAMP: "TIMESTAMP", TYPE.TIME: "TIME"}
_PARTIAL_DATE = re.compile(r"'[0-9]+(?:-[0-9]+)?-00")
_SEPARATORS = " \t\r\n(),=<>"


@dataclass(slots=True)
class PreparedStatement:
    """A prepared statement. Its parameters are escaped as literals, so its executions share a plan by fingerprint."""

    fragments: list[str]
    """The text around the placeholders."""
    roles: list[PlaceholderRole]
    lexer: Lexer
    labels: dict[int, str] = field(default_factory=dict)
    """The names of the result columns whose label contains a placeholder, by column index."""
    types: bytes | None = None
    long_data: dict[int, bytearray] = field(default_factory=dict)

    @classmethod
    def from_sql(cls, sql: str, lexer: Lexer, mariadb: bool) -> PreparedStatement:
        """Split `sql` at its placeholders and classify each of them."""
        offsets = [
            match.start() for match in re.finditer("!", lexer.mask_quoted(sql.replace("!", "~").replace("?", "!")))
        ]
        fragments = [sql[start + 1 : stop] for start, stop in zip([-1, *offsets], [*offsets, len(sql)], strict=True)]
        for i in range(len(offsets)):  # Separate each literal from adjacent tokens.
            fragments[i] += "" if fragments[i].endswith(tuple(_SEPARATORS)) else " "
            fragments[i + 1] = ("" if fragments[i + 1][:1] in _SEPARATORS else " ") + fragments[i + 1]
        return cls(fragments, classify_placeholders(sql, offsets, lexer, mariadb), lexer)

    @property
    def parameter_count(self) -> int:
        return len(self.fragments) - 1

    @property
    def long_data_size(self) -> int:
        return sum(map(len, self.long_data.values()))

    def bind_parameters(self, reader: PacketReader, escaper: Escaper, charset: Charset) -> str:
        """Return the SQL with the parameter values of a COM_STMT_EXECUTE. `reader` must be at the null bitmap."""
        long_data, self.long_data = self.long_data, {}
        if not self.parameter_count:
            return self.fragments[0]
        null_bitmap = reader.read_integer((self.parameter_count + 7) // 8)
        if reader.read_integer(1):
            self.types = reader.read_bytes(2 * self.parameter_count)
        if self.types is None:
            raise ProtocolError
        parts = [self.fragments[0]]
        for index, fragment in enumerate(self.fragments[1:]):
            type_code, flags = self.types[2 * index : 2 * index + 2]
            if index in long_data:
                literal = _format_string_literal(bytes(long_data[index]), type_code, escaper, charset)
            elif null_bitmap >> index & 1 or type_code == TYPE.NULL:
                literal = "NULL"
            else:
                literal = _read_fixed_parameter(reader, type_code, flags) or _format_string_literal(
                    reader.read_length_encoded(), type_code, escaper, charset
                )
            parts += (_adapt_literal(literal, type_code, self.roles[index]), fragment)
        return "".join(parts)


def _adapt_literal(literal: str, kind: int, role: PlaceholderRole) -> str:
    """Adapt `literal` so that it has the meaning that a parameter would have in `role`."""
    if role == "value":  # Node sends every number as a DOUBLE, which the router can't route by.
        return literal.removesuffix(".0e0") if kind == TYPE.DOUBLE and _INTEGRAL_DOUBLE.fullmatch(literal) else literal
    if role == "count":
        return count[1] or count[2] if (count := _ROW_COUNT_LITERAL.fullmatch(literal)) else literal
    if role == "sort key" and literal.isdigit():
        return f"({literal} + 0)"
    if (
        kind in _LITERAL_PREFIXES and literal[0] == "'" and not _PARTIAL_DATE.match(literal)
    ):  # Such a date can only be text.
        return f"{_LITERAL_PREFIXES[kind]} {literal}"
    return literal


def _read_fixed_parameter(reader: PacketReader, type_code: int, flags: int) -> str | None:
    """Read a numeric or temporal parameter as a literal. Return None if `type_code` is sent as a string."""
    if type_code in _INTEGER_SIZES:
        return str(reader.read_integer(_INTEGER_SIZES[type_code], signed=not flags & _UNSIGNED))
    if type_code in _FLOAT_FORMATS:
        (number,) = _FLOAT_FORMATS[type_code].unpack(reader.read_bytes(_FLOAT_FORMATS[type_code].size))
        if not math.isfinite(number):
            raise OperationalError(ER_WRONG_ARGUMENTS, f"Incorrect arguments to EXECUTE: SQL has no number {number}")
        return repr(number) if "e" in repr(number) else f"{number!r}e0"
    if type_code in _DATE_TYPES:
        year, month, day, hour, minute, second, microsecond = _read_struct(reader, _DATETIME_FORMAT)
        time = "" if type_code == TYPE.DATE else " " + _format_time(hour, minute, second, microsecond)
        return f"'{year:04}-{month:02}-{day:02}{time}'"
    if type_code == TYPE.TIME:
        negative, days, hour, minute, second, microsecond = _read_struct(reader, _TIME_FORMAT)
        return f"'{'-' if negative else ''}{_format_time(24 * days + hour, minute, second, microsecond)}'"
    return None


def _read_struct(reader: PacketReader, layout: struct.Struct) -> tuple[int, ...]:
    """Read a length-encoded value and unpack it with `layout`. The protocol omits trailing zeros."""
    return layout.unpack_from(reader.read_length_encoded().ljust(layout.size, b"\0"))


def _format_time(hour: int, minute: int, second: int, microsecond: int) -> str:
    return f"{hour:02}:{minute:02}:{second:02}" + (f".{microsecond:06}" if microsecond else "")


def _format_string_literal(data: bytes, type_code: int, escaper: Escaper, charset: Charset) -> str:
    if type_code in _BLOB_TYPES:
        return f"_binary X'{data.hex()}'"
    text = charset.decode(data)
    if type_code in (TYPE.DECIMAL, TYPE.NEWDECIMAL) and _DECIMAL.fullmatch(text):
        return f"{Decimal(text):f}"
    return escaper.quote_string(text)


def encode_binary_rows(text_rows: Sequence[bytes], fields: Sequence[Field]) -> list[bytes]:
    """Convert `text_rows` from the text protocol to the binary protocol."""
    encoders = [_get_encoder(column.type_code) for column in fields]
    return [_encode_binary_row(PacketReader(row), encoders) for row in text_rows]


def _encode_binary_row(reader: PacketReader, encoders: Sequence[Callable[[bytes], bytes]]) -> bytes:
    null_bitmap, values = 0, []
    for index, encode in enumerate(encoders):
        if reader.skip_prefix(NULL):
            null_bitmap |= 4 << index
        else:
            values.append(encode(reader.read_length_encoded()))
    return b"\0" + null_bitmap.to_bytes((len(encoders) + 9) // 8, "little") + b"".join(values)


@functools.cache
def _get_encoder(type_code: int) -> Callable[[bytes], bytes]:
    if size := _INTEGER_SIZES.get(type_code):
        return lambda text: (int(text) % 256**size).to_bytes(size, "little")
    if layout := _FLOAT_FORMATS.get(type_code):
        return lambda text: layout.pack(float(text))
    return _encode_datetime if type_code in _DATE_TYPES else _encode_time if type_code == TYPE.TIME else encode_string


def _parse_temporal(text: bytes) -> tuple[list[int], int]:
    integral, _, fraction = text.partition(b".")
    return [int(part) for part in re.findall(rb"\d+", integral)], int(fraction.ljust(6, b"0"))


def _encode_datetime(text: bytes) -> bytes:
    parts, microsecond = _parse_temporal(text)
    size = 11 if microsecond else 7 if any(parts[3:]) else 4 if any(parts) else 0
    return encode_string(_DATETIME_FORMAT.pack(*[*parts, 0, 0, 0][:6], microsecond)[:size])


def _encode_time(text: bytes) -> bytes:
    (hours, minutes, seconds), microsecond = _parse_temporal(text)
    packed = _TIME_FORMAT.pack(text.startswith(b"-"), *divmod(hours, 24), minutes, seconds, microsecond)
    return encode_string(packed[: 12 if microsecond else 8 if any(packed) else 0])
