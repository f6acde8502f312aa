"""Client character sets. Server connections always use utf8mb4, so any other character set is converted here."""

import codecs
import re
from dataclasses import dataclass

from shardsql.errors import build_unsupported_error
from shardsql.metadata.placement import Placement
from shardsql.sql.lexer import Lexer

# MySQL's latin1 is Windows-1252, with its five gaps filled from ISO 8859-1.
_LATIN1 = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))
_TO_LATIN1 = codecs.charmap_build(_LATIN1)
_STRING_WITH_INTRODUCER = re.compile(r"(?i)(?<![\w$])(?:_(?:binary|latin1|ascii|utf8\w*)\s*|n)(\?+)")


@dataclass(frozen=True, eq=False)
class Charset:
    name: str
    collation: int

    def encode(self, text: str) -> bytes:
        if self is UTF8:
            return text.encode(errors="surrogateescape")
        return (
            codecs.charmap_encode(text, "replace", _TO_LATIN1)[0] if self is LATIN1 else text.encode("ascii", "replace")
        )

    def decode(self, data: bytes) -> str:
        if self is LATIN1:
            return codecs.charmap_decode(data, "strict", _LATIN1)[0]
        return data.decode(errors="surrogateescape")


UTF8, LATIN1, ASCII = Charset("utf8mb4", 45), Charset("latin1", 8), Charset("ascii", 11)
_CHARSETS_BY_NAME = {"utf8mb4": UTF8, "utf8mb3": UTF8, "utf8": UTF8, "default": UTF8, "latin1": LATIN1, "ascii": ASCII}


def get_charset(name: str) -> Charset:
    if name.lower() not in _CHARSETS_BY_NAME:
        raise build_unsupported_error(
            f"the connection character set {name}", "use utf8mb4; columns can have any character set"
        )
    return _CHARSETS_BY_NAME[name.lower()]


def to_utf8mb4_collation(collation: str) -> str:
    """Convert a utf8mb3 `collation` to utf8mb4: utf8_bin -> utf8mb4_bin.

    Under the former, a server would replace a literal's four-byte characters with `?`.
    """
    return re.sub("(?i)^utf8(?:mb3)?_", "utf8mb4_", collation)


def convert_latin1_sql(sql: str, lexer: Lexer, placement: Placement) -> str:
    """Restore the original bytes of each string in `sql` that has an introducer.

    The server converts all other strings back to latin1, the connection's character set.
    """
    for table in placement.tables.values():
        indexed = [table.get_column(name) for index in table.indexes for name in index.columns]
        if table.name in sql and any(key and key.type.kind == "binary" for key in (table.key_column, *indexed)):
            raise build_unsupported_error(
                f"latin1 text in statements on {table.name}, which has a binary key", "SET NAMES utf8mb4"
            )
    for match in reversed(list(_STRING_WITH_INTRODUCER.finditer(lexer.mask_quoted(sql)))):
        start, stop = match.span(1)
        if sql[start] == "'":
            sql = sql[:start] + UTF8.decode(LATIN1.encode(sql[start:stop])) + sql[stop:]
    return sql
