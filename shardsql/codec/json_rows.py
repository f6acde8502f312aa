"""The encoding of values in transit between servers.

An encoded value is a JSON string or integer, exact for its column type. The server that reads a row encodes it and the
server that uses it decodes it, so Python forwards rows without parsing them.

MySQL's JSON can hold scalars whose types its text does not show. Such a document is encoded as `=` or, with
`typed_json`, as `=` followed by the SQL that recreates it.
"""

import json
from collections.abc import Sequence

from shardsql.codec import typed_json as codec_typed_json
from shardsql.errors import NotSupportedError, build_unsupported_error
from shardsql.metadata.catalog import INET_TYPES, ColumnType, Table, build_hex_literal, quote_ident
from shardsql.transport.result import Field
from shardsql.transport.values import FIELD_TYPE, VECTOR_TYPE_CODE

EncodedValue = int | str | None

SQL_PREFIX = "="
_LONGTEXT = "LONGTEXT CHARACTER SET utf8mb4"
_MAX_VARCHAR_LENGTH = 700
_FLOATING_SCALE, _UNSIGNED_FLAG = 31, 32
_INTEGER_TYPES = {
    FIELD_TYPE.TINY: "tinyint",
    FIELD_TYPE.SHORT: "smallint",
    FIELD_TYPE.INT24: "mediumint",
    FIELD_TYPE.LONG: "int",
    FIELD_TYPE.LONGLONG: "bigint",
}
_FRACTIONAL_SECOND_TYPES = {FIELD_TYPE.DATETIME: "datetime", FIELD_TYPE.TIMESTAMP: "timestamp", FIELD_TYPE.TIME: "time"}
_SIMPLE_TYPES = {
    FIELD_TYPE.DATE: "date",
    FIELD_TYPE.YEAR: "year",
    FIELD_TYPE.JSON: "json",
    FIELD_TYPE.GEOMETRY: "geometry",
}
_STRING_TYPE_CODES = (
    FIELD_TYPE.VARCHAR, FIELD_TYPE.VAR_STRING, FIELD_TYPE.STRING, FIELD_TYPE.ENUM, FIELD_TYPE.SET, FIELD_TYPE.NULL,
    FIELD_TYPE.TINY_BLOB, FIELD_TYPE.BLOB, FIELD_TYPE.MEDIUM_BLOB, FIELD_TYPE.LONG_BLOB,
)  # fmt: skip
_PLUGIN_TYPES_BY_LENGTH = {15: "inet4", 39: "inet6", 36: "uuid"}
"""MariaDB reports these as CHAR with the UNSIGNED flag. They sort by their bytes, and not as their text does."""
_VECTOR_ELEMENT_BYTES, _MAX_VECTOR_DIMENSIONS = 4, 16383


def is_hex_encoded(column: ColumnType) -> bool:
    """Return whether values of the type `column` are encoded as bytes and not as text.

    Every encoder and decoder calls this, so it is where a type with no known encoding is refused.
    """
    if column.kind == "unknown":
        raise _build_unknown_type_error(column.sql)
    return column.kind == "binary" or (column.kind == "other" and column.name not in INET_TYPES)


def _build_unknown_type_error(type_description: str) -> NotSupportedError:
    return build_unsupported_error(
        f"copying values of the unknown type {type_description} between servers",
        "convert the column to a text or binary type",
    )


def is_typed_json(column: ColumnType) -> bool:
    """Return whether `column` has MySQL's binary JSON type. MariaDB's JSON has a collation, and is only text."""
    return column.kind == "json" and not column.collation


def build_value_encoder(column: ColumnType, sql: str, typed_json: bool = False) -> str:
    """Build the SQL expression that encodes the value of `sql`, whose type is `column`."""
    kind = column.kind
    if kind == "integer" and "zerofill" not in column.sql:
        return sql
    if is_hex_encoded(column):
        return f"HEX({sql})"
    if kind in ("integer", "bit"):
        return f"CAST({sql} AS UNSIGNED)"
    if kind == "timestamp":
        # In UTC: where clocks go back, one local time stands for two instants.
        utc = f"TIMESTAMP'1970-01-01 00:00:00' + INTERVAL UNIX_TIMESTAMP({sql}) SECOND"
        return f"IF(UNIX_TIMESTAMP({sql}) > 0, CAST({utc} AS CHAR), CAST({sql} AS CHAR))"
    if kind == "float":
        sql = f"({sql}) + 0e0"  # A FLOAT prints only six digits.
    if column.name == "year":
        # An aggregate prints the year 0000 as 0, and that text would be read as 2000.
        sql = f"REGEXP_REPLACE(CAST({sql} AS CHAR CHARACTER SET utf8mb4), _utf8mb4'^0$', _utf8mb4'0000')"
    # The CONCAT keeps MariaDB from nesting what it knows to be JSON.
    text = f"CONCAT(CAST({sql} AS CHAR CHARACTER SET utf8mb4), _utf8mb4'')"
    if not is_typed_json(column):
        return text
    typed_value = (
        f"CONCAT_WS('', '{SQL_PREFIX}', {codec_typed_json.build_json_constructor(sql)})"
        if typed_json
        else f"'{SQL_PREFIX}'"
    )
    return f"IF({codec_typed_json.build_typed_scalar_test(sql)}, CONVERT({typed_value} USING utf8mb4), {text})"


def build_row_encoder(columns: list[tuple[ColumnType, str]], typed_json: bool = False) -> str:
    """Build the SQL expression that encodes `columns`, given as (type, SQL) pairs, as one JSON array."""
    return f"JSON_ARRAY({', '.join(build_value_encoder(*column, typed_json) for column in columns)})"


def build_table_row_encoder(table: Table, typed_json: bool = False) -> str:
    """Build the SQL expression that encodes all columns of `table` as one JSON array."""
    return build_row_encoder([(column.type, quote_ident(column.name)) for column in table.columns], typed_json)


def find_sql_values(types: Sequence[ColumnType], rows: str) -> set[str]:
    """Return the encoded values in `rows` that represent SQL expressions. `rows` is comma-separated JSON arrays."""
    positions = [position for position, column in enumerate(types) if is_typed_json(column)]
    if not positions or f'"{SQL_PREFIX}' not in rows:
        return set()
    return {
        row[position]
        for row in json.loads(f"[{rows}]")
        for position in positions
        if (row[position] or "").startswith(SQL_PREFIX)
    }


def format_literal(column: ColumnType, encoded: EncodedValue) -> str:
    """Format `encoded` as a SQL literal that has the same value under every sql_mode."""
    if not isinstance(encoded, str):
        return "NULL" if encoded is None else str(encoded)
    if encoded.startswith(SQL_PREFIX) and is_typed_json(column):
        return encoded.removeprefix(SQL_PREFIX)
    if is_hex_encoded(column):
        return f"X'{encoded}'"
    if column.kind in ("decimal", "integer"):
        return encoded
    return build_hex_literal(encoded) if "\\" in encoded else "'" + encoded.replace("'", "''") + "'"


def can_inline_type(column: ColumnType, mariadb: bool, in_utc: bool) -> bool:
    """Return whether JSON_TABLE can produce a column that behaves like one of type `column`."""
    if column.kind in ("enum", "set", "json"):
        return not mariadb
    if column.kind == "binary":
        return not mariadb  # MariaDB has been seen to lose rows when it filters a materialised UNHEX().
    if column.kind == "timestamp":
        return in_utc
    return column.kind not in ("other", "uuid", "bit") and "zerofill" not in column.sql


def build_json_table_query(document: str, columns: list[tuple[str, ColumnType]], typed: bool) -> str:
    """Build a SELECT that decodes the encoded rows in `document`.

    Unless `typed`, its output is suitable only for inserting into columns of the given types.
    """
    items, declarations = [], []
    for position, (name, column) in enumerate(columns):
        declared, item = column.declaration, f"j{position}"
        if is_hex_encoded(column):
            element_bytes = _VECTOR_ELEMENT_BYTES if column.name == "vector" else 1
            size = 2 * element_bytes * (column.size or _MAX_VARCHAR_LENGTH)
            declared = f"VARCHAR({size}) CHARACTER SET ascii" if size <= _MAX_VARCHAR_LENGTH else _LONGTEXT
            item = f"UNHEX({item})"
        elif column.kind == "json":
            declared, item = _LONGTEXT, f"CAST({item} AS JSON)" if typed else item
        elif not typed and column.kind == "bit":
            declared = "BIGINT UNSIGNED"
        elif not typed and column.kind not in ("integer", "decimal", "text"):
            declared = "VARCHAR(40)" if column.kind not in ("enum", "set", "other") else _LONGTEXT
        items.append(f"{item} AS {name}")
        declarations.append(f"j{position} {declared} PATH '$[{position}]' ERROR ON ERROR")
    return f"SELECT {', '.join(items)} FROM JSON_TABLE({document}, '$[*]' COLUMNS ({', '.join(declarations)})) AS j"


def infer_column_type(field: Field, collation: str) -> ColumnType:
    """Return a column type that can hold every value of the result column `field`, and behaves like it."""
    code, unsigned = field.type_code, " unsigned" if field.flags & _UNSIGNED_FLAG else ""
    if code in _INTEGER_TYPES:
        return ColumnType((_INTEGER_TYPES[code] if code != FIELD_TYPE.LONG else "bigint") + unsigned)
    if code == FIELD_TYPE.NEWDECIMAL:
        scale = min(field.scale, 38 if field.scale > 30 else 30)
        return ColumnType(f"decimal({min(65, max(field.length, scale))},{scale})")
    if code in (FIELD_TYPE.FLOAT, FIELD_TYPE.DOUBLE):
        name = "float" if code == FIELD_TYPE.FLOAT else "double"
        return ColumnType(name if field.scale >= _FLOATING_SCALE else f"{name}(255,{field.scale})")
    if code in _FRACTIONAL_SECOND_TYPES:
        return ColumnType(f"{_FRACTIONAL_SECOND_TYPES[code]}({min(field.scale, 6)})")
    if code == FIELD_TYPE.BIT:
        return ColumnType(f"bit({min(field.length, 64)})")
    if code in _SIMPLE_TYPES:
        return ColumnType(_SIMPLE_TYPES[code])
    if code == VECTOR_TYPE_CODE:
        return ColumnType(f"vector({min(max(field.length // _VECTOR_ELEMENT_BYTES, 1), _MAX_VECTOR_DIMENSIONS)})")
    if code not in _STRING_TYPE_CODES:
        raise _build_unknown_type_error(f"with protocol code {code}")
    if collation == "binary":
        return ColumnType(f"varbinary({field.length})" if field.length <= _MAX_VARCHAR_LENGTH else "longblob")
    characters = field.length // 4
    if code == FIELD_TYPE.STRING and unsigned and collation == "latin1_swedish_ci":
        if characters not in _PLUGIN_TYPES_BY_LENGTH:
            raise _build_unknown_type_error(f"reported as CHAR({characters}) UNSIGNED")
        return ColumnType(_PLUGIN_TYPES_BY_LENGTH[characters])
    return ColumnType(f"varchar({max(characters, 1)})" if characters <= _MAX_VARCHAR_LENGTH else "longtext", collation)
