"""Encoding the response packets sent to a client."""

import datetime
import functools
import re
import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from types import NoneType
from typing import Any

from shardsql.error_codes import (
    CR_CONN_HOST_ERROR,
    ER_ACCESS_DENIED_ERROR,
    ER_BAD_DB_ERROR,
    ER_BAD_FIELD_ERROR,
    ER_BAD_NULL_ERROR,
    ER_BAD_TABLE_ERROR,
    ER_CANT_CHANGE_TX_CHARACTERISTICS,
    ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION,
    ER_CON_COUNT_ERROR,
    ER_CONNECT_TO_FOREIGN_DATA_SOURCE,
    ER_DBACCESS_DENIED_ERROR,
    ER_DUP_ENTRY,
    ER_EMPTY_QUERY,
    ER_LOCK_DEADLOCK,
    ER_MAX_PREPARED_STMT_COUNT_REACHED,
    ER_NET_PACKET_TOO_LARGE,
    ER_NET_PACKETS_OUT_OF_ORDER,
    ER_NET_READ_ERROR,
    ER_NO_REFERENCED_ROW_2,
    ER_NO_SUCH_TABLE,
    ER_NON_UNIQ_ERROR,
    ER_NOT_SUPPORTED_AUTH_MODE,
    ER_NOT_SUPPORTED_YET,
    ER_OPERAND_COLUMNS,
    ER_PARSE_ERROR,
    ER_QUERY_INTERRUPTED,
    ER_ROW_IS_REFERENCED_2,
    ER_SERVER_SHUTDOWN,
    ER_SP_DOES_NOT_EXIST,
    ER_SPECIFIC_ACCESS_DENIED_ERROR,
    ER_SUBQUERY_NO_1_ROW,
    ER_TABLE_EXISTS_ERROR,
    ER_TABLEACCESS_DENIED_ERROR,
    ER_UNKNOWN_CHARACTER_SET,
    ER_UNKNOWN_COM_ERROR,
    ER_UNKNOWN_ERROR,
    ER_WARN_DATA_OUT_OF_RANGE,
    ER_WRONG_NUMBER_OF_COLUMNS_IN_SELECT,
    ER_WRONG_VALUE_COUNT_ON_ROW,
    ER_WRONG_VALUE_FOR_VAR,
    ER_XAER_DUPID,
    ER_XAER_NOTA,
    ER_XAER_OUTSIDE,
    ER_XAER_RMFAIL,
)
from shardsql.errors import Error, get_error_code, get_error_message
from shardsql.proxy.protocol.charsets import UTF8, Charset
from shardsql.transport.packets import frame_payload
from shardsql.transport.result import Field, Result, ResultMetadata, Row
from shardsql.transport.values import BINARY_CHARSET, FIELD_TYPE

NULL = b"\xfb"
IN_TRANSACTION, AUTOCOMMIT, MORE_RESULTS, NO_BACKSLASH_ESCAPES, IN_READ_ONLY = 1, 2, 8, 512, 8192
_SHORT_LENGTHS = [bytes((size,)) for size in range(251)]
_ZEROFILL, _NOT_FIXED = 64, 31
_CLIENT_CODES = range(2000, 3000)
_CODES_BY_SQLSTATE = {
    "08004": (ER_CON_COUNT_ERROR, ER_NOT_SUPPORTED_AUTH_MODE),
    "08S01": (
        ER_UNKNOWN_COM_ERROR,
        ER_SERVER_SHUTDOWN,
        ER_NET_PACKET_TOO_LARGE,
        ER_NET_PACKETS_OUT_OF_ORDER,
        ER_NET_READ_ERROR,
    ),
    "21000": (ER_WRONG_NUMBER_OF_COLUMNS_IN_SELECT, ER_OPERAND_COLUMNS, ER_SUBQUERY_NO_1_ROW),
    "21S01": (ER_WRONG_VALUE_COUNT_ON_ROW,),
    "22003": (ER_WARN_DATA_OUT_OF_RANGE,),
    "23000": (ER_BAD_NULL_ERROR, ER_NON_UNIQ_ERROR, ER_DUP_ENTRY, ER_ROW_IS_REFERENCED_2, ER_NO_REFERENCED_ROW_2),
    "25001": (ER_CANT_CHANGE_TX_CHARACTERISTICS,),
    "25006": (ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION,),
    "28000": (ER_ACCESS_DENIED_ERROR,),
    "40001": (ER_LOCK_DEADLOCK,),
    "42000": (
        ER_DBACCESS_DENIED_ERROR,
        ER_BAD_DB_ERROR,
        ER_PARSE_ERROR,
        ER_EMPTY_QUERY,
        ER_UNKNOWN_CHARACTER_SET,
        ER_TABLEACCESS_DENIED_ERROR,
        ER_SPECIFIC_ACCESS_DENIED_ERROR,
        ER_WRONG_VALUE_FOR_VAR,
        ER_NOT_SUPPORTED_YET,
        ER_SP_DOES_NOT_EXIST,
        ER_MAX_PREPARED_STMT_COUNT_REACHED,
    ),
    "42S01": (ER_TABLE_EXISTS_ERROR,),
    "42S02": (ER_BAD_TABLE_ERROR, ER_NO_SUCH_TABLE),
    "42S22": (ER_BAD_FIELD_ERROR,),
    "70100": (ER_QUERY_INTERRUPTED,),
    "XAE04": (ER_XAER_NOTA,),
    "XAE07": (ER_XAER_RMFAIL,),
    "XAE08": (ER_XAER_DUPID,),
    "XAE09": (ER_XAER_OUTSIDE,),
}
"""The SQLSTATEs of errors that the router raises. A server's errors carry their own."""
_SQLSTATE_BY_CODE = {code: state for state, codes in _CODES_BY_SQLSTATE.items() for code in codes}
_ADDRESS = re.compile(r"(?<=datanode )([\w-]+) \([^()]*\)")


def encode_length(number: int) -> bytes:
    """Return `number` as a length-encoded integer."""
    if number < 251:
        return _SHORT_LENGTHS[number]
    prefix, size = (b"\xfc", 2) if number < 2**16 else (b"\xfd", 3) if number < 2**24 else (b"\xfe", 8)
    return prefix + number.to_bytes(size, "little")


def encode_string(data: bytes) -> bytes:
    """Return `data` as a length-encoded string."""
    return encode_length(len(data)) + data


def build_ok(status: int, row_count: int = 0, insert_id: int = 0, warnings: int = 0) -> bytes:
    return (
        b"\0"
        + encode_length(row_count)
        + encode_length(insert_id % 2**64)
        + struct.pack("<HH", status, min(warnings, 0xFFFF))
    )


@functools.lru_cache(maxsize=256)
def build_eof(status: int, warnings: int = 0) -> bytes:
    return struct.pack("<BHH", 254, min(warnings, 0xFFFF), status)


def build_error(code: int, text: str, sqlstate: str | None = None, charset: Charset = UTF8) -> bytes:
    sqlstate = sqlstate or _SQLSTATE_BY_CODE.get(code, "HY000")
    return struct.pack("<BH", 255, code) + f"#{sqlstate}".encode() + charset.encode(text)


def encode_exception(cause: Error, database: str, charset: Charset) -> bytes:
    """Return the ERR packet for `cause`.

    Client-range codes are remapped, because a client would treat them as a malformed packet or the loss of this
    connection.
    """
    code = get_error_code(cause) or ER_UNKNOWN_ERROR
    if code in _CLIENT_CODES:
        code = ER_CONNECT_TO_FOREIGN_DATA_SOURCE if code == CR_CONN_HOST_ERROR else ER_NET_READ_ERROR
    text = mask_physical_names(_ADDRESS.sub(r"\1", get_error_message(cause)), database)
    return build_error(code, text, getattr(cause, "sqlstate", None), charset)


def mask_physical_names(text: str, database: str) -> str:
    """Return `text` with each physical database name replaced by the logical `database`."""
    return re.sub(rf"{re.escape(database)}__(?:meta|model|[\w-]+_\d+_g\d+)", database, text)


def build_column_definition(field: Field, database: str, charset: Charset) -> bytes:
    table, column = (mask_physical_names(name, database) for name in field.original_names)
    names = ("def", database if table else "", field.table, table, field.name, column)
    collation, size = field.charset, field.length
    if collation != BINARY_CHARSET and charset is not UTF8:
        collation, size = charset.collation, size // 4
    sizes = struct.pack("<BHIBHBxx", 12, collation, size, field.type_code, field.flags, field.scale)
    return b"".join(encode_string(charset.encode(name)) for name in names) + sizes


@functools.lru_cache(maxsize=4096)
def build_result_header(
    fields: tuple[Field, ...], database: str, charset: Charset, sequence_id: int, status: int
) -> bytes:
    """Return the framed packets that precede a result's rows, starting at `sequence_id`."""
    payloads = [
        encode_length(len(fields)),
        *(build_column_definition(field, database, charset) for field in fields),
        build_eof(status),
    ]
    return b"".join(frame_payload(payload, i % 256) for i, payload in enumerate(payloads, sequence_id))


def encode_text_rows(rows: Sequence[Row], fields: Sequence[Field], charset: Charset) -> list[bytes]:
    """Encode `rows` in the text protocol, formatting each value as the server did."""
    columns = [
        _encode_column(values, field, charset) for values, field in zip(zip(*rows, strict=True), fields, strict=True)
    ]
    return list(map(b"".join, zip(*columns, strict=True)))


def _encode_column(values: Sequence[Any], field: Field, charset: Charset) -> list[bytes]:
    encode = _get_fast_encoder(set(map(type, values)) - {NoneType}, field, charset) or (
        lambda v: _encode_value(v, field, charset)
    )
    texts = [None if value is None else encode(value) for value in values]
    return [
        NULL if text is None else _SHORT_LENGTHS[len(text)] + text if len(text) < 251 else encode_string(text)
        for text in texts
    ]


def _get_fast_encoder(types: set[type], field: Field, charset: Charset) -> Callable[[Any], bytes] | None:
    """Return an encoder that needs no type check per value, for the most common column types; otherwise None."""
    if types == {str}:
        return charset.encode
    if field.flags & _ZEROFILL or field.type_code == FIELD_TYPE.YEAR:
        return None
    if types == {int}:
        return b"%d".__mod__
    if types == {Decimal}:
        return lambda value: format(value, "f").encode()
    if types == {datetime.datetime} and not field.scale:
        return lambda value: value.isoformat(" ").encode()
    return None


def _encode_value(value: Any, field: Field, charset: Charset) -> bytes:
    if isinstance(value, str):
        return charset.encode(value)
    if isinstance(value, bytes):
        return value
    if isinstance(value, int | Decimal | float):
        text = str(value) if isinstance(value, int) else _format_decimal(value, field.scale)
        padded = field.flags & _ZEROFILL or field.type_code == FIELD_TYPE.YEAR
        return (text.zfill(field.length) if padded else text).encode()
    if isinstance(value, datetime.datetime):
        return f"{value.isoformat(' ', 'seconds')}{_format_microseconds(value.microsecond, field.scale)}".encode()
    if isinstance(value, datetime.timedelta):
        sign, duration = "-" * (value.days < 0), abs(value)
        minutes, seconds = divmod(duration.days * 86400 + duration.seconds, 60)
        time_text = f"{sign}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
        return f"{time_text}{_format_microseconds(duration.microseconds, field.scale)}".encode()
    return str(value).encode()


def _format_microseconds(microseconds: int, scale: int) -> str:
    digits = scale if scale <= 6 else 6 * bool(microseconds)
    return f".{microseconds:06}"[: digits + 1] if digits else ""


def _format_decimal(value: Decimal | float, scale: int) -> str:
    if isinstance(value, Decimal):
        return f"{value:f}"
    shortest = Decimal(repr(value)).normalize()
    if scale < _NOT_FIXED:
        return f"{shortest:.{scale}f}"
    integer_digits = shortest.adjusted() + 1
    if integer_digits >= -14 and (integer_digits <= 15 or len(shortest.as_tuple().digits) > integer_digits):
        return f"{shortest:f}"
    return f"{shortest:e}".replace("+", "")


def build_result(
    columns: Sequence[str], rows: Sequence[tuple[Any, ...]], integer_columns: Sequence[str] = ()
) -> Result:
    """Build a result that the proxy generates itself. Its columns are text, except for `integer_columns`."""
    fields = tuple(
        Field(name, FIELD_TYPE.LONGLONG, 21, 0, 0, BINARY_CHARSET)
        if name in integer_columns
        else Field(name, FIELD_TYPE.VAR_STRING, 1024, 0, 0, UTF8.collation)
        for name in columns
    )
    return Result(len(rows), None, 0, ResultMetadata(fields, ()), rows)
