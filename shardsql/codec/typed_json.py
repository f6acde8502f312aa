"""Converting a value of MySQL's JSON type to a SQL expression that recreates it.

MySQL stores the SQL type of each scalar in a document, but the document's text does not show that type. So the server
that has the document traverses it, and writes out separately each scalar that would be parsed as another type:
`JSON_OBJECT('p', 1.10, 'n', 'x')` becomes `JSON_REPLACE('{"n": "x", "p": 1.10}','$."p"',1.10)`.

In the expressions here, `v` is one scalar.
"""

from collections.abc import Mapping


def _build_concat(template: str, *expressions: str) -> str:
    """Build SQL that evaluates to `template` with each `?` replaced by the value of one of `expressions`."""
    first, *rest = (f"'{text}'" for text in template.replace("'", "''").split("?"))
    return f"CONCAT({', '.join([first, *map(', '.join, zip(expressions, rest, strict=True))])})"


def _build_case(operand: str, cases: Mapping[str, str], default: str = "NULL") -> str:
    return f"CASE {operand} {' '.join(f'WHEN {key!r} THEN {sql}' for key, sql in cases.items())} ELSE {default} END"


def _build_column_conversion(value: str, column_type: str) -> str:
    """Build SQL that converts `value` through a JSON_TABLE column, for types that CAST can't produce."""
    table = "JSON_TABLE(JSON_ARRAY(?),'$[0]' COLUMNS (v ? PATH '$' ERROR ON ERROR)) t"
    return _build_concat(f"(SELECT CAST(t.v AS JSON) FROM {table})", value, column_type)


_TEXT = "JSON_UNQUOTE(v)"
_IS_TYPED_SCALAR = (
    "JSON_TYPE(v) NOT IN ('OBJECT', 'ARRAY', 'STRING', 'DOUBLE', 'BOOLEAN', 'NULL')"
    " AND JSON_TYPE(v) <> JSON_TYPE(CAST(v AS CHAR CHARACTER SET utf8mb4))"
)
# Bytes are printed with the protocol's number for their type: "base64:type15:YQ==".
_BYTES = f"FROM_BASE64(SUBSTRING_INDEX({_TEXT}, ':', -1))"
_BYTES_TYPE = f"SUBSTRING(SUBSTRING_INDEX({_TEXT}, ':', 2), 12)"
_HEX = _build_concat("X'?'", f"HEX({_BYTES})")
_BINARY_COLUMNS = {
    "249": "'TINYBLOB'",
    "250": "'MEDIUMBLOB'",
    "251": "'LONGBLOB'",
    "252": "'BLOB'",
    "254": _build_concat("BINARY(?)", f"LENGTH({_BYTES})"),
}
# MySQL 8.4 turns every 32 hours of a TIME into 24 when it goes into JSON, and would do so again.
_HOURS_CORRECTION = "IF(CAST(TIME'32:00:00' AS JSON) LIKE '_32%', 0, 8)"
_HOURS = f"HOUR({_TEXT}) + (HOUR({_TEXT}) - 8) DIV 24 * {_HOURS_CORRECTION}"
_SCALAR = _build_case(
    "JSON_TYPE(v)",
    {
        "DECIMAL": f"CONCAT({_TEXT}, IF(LOCATE('.', {_TEXT}), '', '.'))",
        "INTEGER": _TEXT,
        "UNSIGNED INTEGER": _build_concat("CAST(? AS UNSIGNED)", _TEXT),
        "DATE": _build_concat("DATE'?'", _TEXT),
        "DATETIME": _build_concat("TIMESTAMP'?'", _TEXT),
        "TIME": _build_concat("TIME'???'", f"IF(LEFT({_TEXT}, 1) = '-', '-', '')", _HOURS, f"RIGHT({_TEXT}, 13)"),
        "TIMESTAMP": _build_column_conversion(f"QUOTE({_TEXT})", "'TIMESTAMP(6)'"),
        "BIT": _build_column_conversion(
            f"CONV(HEX({_BYTES}), 16, 10)", _build_concat("BIT(?)", f"8 * LENGTH({_BYTES})")
        ),
    },
    f"IF({_BYTES_TYPE} = '15', {_HEX}, {_build_column_conversion(_HEX, _build_case(_BYTES_TYPE, _BINARY_COLUMNS))})",
)
_MEMBERS = "'$[*]' COLUMNS (n FOR ORDINALITY, v JSON PATH '$')"
_PATH_SEGMENT = "IFNULL(CONCAT('.', JSON_EXTRACT(p.names, CONCAT('$[', c.n - 1, ']'))), CONCAT('[', c.n - 1, ']'))"


def build_typed_scalar_test(column: str) -> str:
    """Build SQL that tests whether the document in `column` has a scalar whose type its text does not show.

    Most documents have none, and checking a flat list of their values is faster than a traversal.
    """
    values = f"JSON_TABLE(JSON_EXTRACT({column}, '$', '$**.*', '$**[*]'), {_MEMBERS}) _values"
    return f"(SELECT MAX({_IS_TYPED_SCALAR}) FROM {values})"


def build_json_constructor(column: str, text: str | None = None) -> str:
    """Build SQL that evaluates to the text of the JSON_REPLACE for `column`, or NULL if no SQL can produce a type.

    `text` is the document as a literal.
    """
    traversal = (
        f"WITH RECURSIVE _walk (path, v, names) AS (SELECT CAST('$' AS CHAR(16777216) CHARACTER SET utf8mb4), {column},"
        f" JSON_KEYS({column}) UNION ALL SELECT CONCAT(p.path, {_PATH_SEGMENT}), c.v, JSON_KEYS(c.v)"
        f" FROM _walk p, JSON_TABLE(JSON_EXTRACT(p.v, '$.*', '$[*]'), {_MEMBERS}) c)"
    )
    pairs = f"SELECT CONCAT({_build_hex_encoding('path')}, ',', {_SCALAR}) AS pair FROM _walk WHERE {_IS_TYPED_SCALAR}"
    # GROUP_CONCAT would be cut short at the session's limit. No pair has a double quote or a backslash in it.
    joined = """REPLACE(REPLACE(REPLACE(JSON_ARRAYAGG(pair), '["', ''), '"]', ''), '"', '')"""
    arguments = f"({traversal} SELECT IF(COUNT(pair) = COUNT(*), {joined}, NULL) FROM ({pairs}) _pairs)"
    return _build_concat("JSON_REPLACE(?,?)", text or _build_hex_encoding(column), arguments)


def _build_hex_encoding(text: str) -> str:
    return _build_concat("_utf8mb4 X'?'", f"HEX(CAST({text} AS CHAR CHARACTER SET utf8mb4))")
