"""Key normalization: one canonical form for all values that a column compares as equal.

Routing then agrees with the server's `=`.
"""

import datetime
import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import batched
from typing import Final, NamedTuple

from shardsql.bounded_cache import BoundedCache
from shardsql.cluster.pool import ConnectionPool
from shardsql.metadata.catalog import ColumnType, build_hex_literal
from shardsql.rules import Key

_INTEGER = re.compile(r"-?\d{1,15}")  # Longer ones may be compared as doubles.
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DATETIME = re.compile(r"\d{4}-\d\d-\d\d(?: \d\d:\d\d:\d\d(?:\.\d{1,6})?)?")
_UUID = re.compile(r"[0-9a-f]{32}")
_ENUM_MEMBER = re.compile(r"'((?:[^']|'')*)'")
# Collations with one level, in which no sequence of ASCII characters sorts as a unit.
_PER_CHARACTER_COLLATION = re.compile(
    r"[a-z0-9]+_(general_ci|unicode_ci|unicode_520_ci|0900_ai_ci|uca1400_ai_ci)|latin1_swedish_ci"
)
_NO_PAD = re.compile("_0900_|nopad")
_ASCII = [chr(code) for code in range(32, 127)]
_MAX_CACHED_WEIGHTS = 100_000


class UnknownValue:
    """Marker for a value whose conversion only the server can determine."""


UNKNOWN_VALUE: Final = UnknownValue()


def coerce_to_column(column: ColumnType, value: object, for_insert: bool = False) -> Key | UnknownValue:
    """Return the value of type `column` that equals `value`; with `for_insert`, the value that INSERT would store."""
    kind = column.kind
    if value is None:
        return None
    if kind == "integer":
        if (isinstance(value, str) and _INTEGER.fullmatch(value)) or (
            isinstance(value, Decimal) and value == int(value)
        ):
            value = int(value)
        if isinstance(value, int) and (not for_insert or column.bounds[0] <= value <= column.bounds[1]):
            return value
    elif kind == "binary" and isinstance(value, str | bytes):
        data = value.encode(errors="surrogateescape") if isinstance(value, str) else value
        if not for_insert or len(data) <= (column.size or 255):
            return data.ljust(column.size or 1, b"\0") if column.name == "binary" else data
    elif isinstance(value, str):
        return _coerce_text(column, value, for_insert)
    return UNKNOWN_VALUE


def _coerce_text(column: ColumnType, text: str, for_insert: bool) -> Key | UnknownValue:
    kind = column.kind
    if kind == "text":
        is_lossless = text.isascii() or (column.charset == "utf8mb4" and text.isprintable())
        fits = len(text) <= (column.size or 63) and not (column.name == "char" and text.endswith(" "))
        return text if is_lossless and (fits or not for_insert) else UNKNOWN_VALUE
    if kind == "enum":
        members = [member.replace("''", "'") for member in _ENUM_MEMBER.findall(column.sql) if "\\" not in member]
        return text if text in members else UNKNOWN_VALUE
    if kind == "uuid":
        digits = text.replace("-", "").lower()
        return digits if _UUID.fullmatch(digits) else UNKNOWN_VALUE
    try:
        if kind == "date" and _DATE.fullmatch(text):
            return datetime.date.fromisoformat(text)
        if kind == "datetime" and _DATETIME.fullmatch(text):
            timestamp = datetime.datetime.fromisoformat(text)
            return UNKNOWN_VALUE if timestamp.microsecond % 10 ** (6 - (column.size or 0)) else timestamp
    except ValueError:
        pass
    return UNKNOWN_VALUE


def decode_key(column: ColumnType, value: int | str | None) -> Key:
    """Return the key for a `value` read from `column`. A zero date is routed like NULL."""
    if value is None or column.kind in ("text", "enum"):
        return value
    if column.kind == "integer":
        return int(value)
    key = coerce_to_column(column, bytes.fromhex(str(value)) if column.kind == "binary" else value)
    return None if isinstance(key, UnknownValue) else key


class _Weights(NamedTuple):
    space: bytes
    by_character: dict[int, str] | None
    """A str.translate table from each ASCII character to its weight, with one character per byte."""
    by_text: BoundedCache[str, bytes]


class KeyNormalizer:
    """Normalizes text keys to their collation weights, which it fetches from a server and caches."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._collations: dict[str | None, _Weights] = {}

    def normalize_keys(self, column: ColumnType, keys: Sequence[Key], exact_text: bool = False) -> Sequence[Key]:
        """Return the canonical form of each of `keys`, for routing. With `exact_text`, text is left unchanged."""
        if column.kind != "text" or exact_text:
            return keys
        texts = [key.rstrip(" ") if isinstance(key, str) else None for key in keys]
        if not column.has_insensitive_collation:
            return texts
        weights = self._collations.get(column.collation) or self._load_collation(column)
        table, resolved = weights.by_character, {}
        for text in texts:
            if text is not None and table and text.isascii() and text.isprintable():
                resolved[text] = text.translate(table).encode("latin-1")
            elif text is not None and (weight := weights.by_text.get(text)) is not None:
                resolved[text] = weight
        if missing := list({text for text in texts if text is not None and text not in resolved}):
            for text, weight in zip(missing, self._fetch_weights(column, missing), strict=True):
                while weights.space and weight.endswith(weights.space):
                    weight = weight.removesuffix(weights.space)  # noqa: PLW2901
                resolved[text] = weights.by_text.put(text, weight)
        return [None if text is None else resolved[text] for text in texts]

    def normalize_rows(self, columns: Sequence[ColumnType], rows: Sequence[tuple[Key, ...]]) -> list[tuple[Key, ...]]:
        """Return forms of `rows` that are equal only where the server's `=` is true.

        `normalize_keys` always drops trailing spaces, even under NO PAD collations.
        """
        forms = []
        for position, column in enumerate(columns):
            keys = [row[position] for row in rows]
            if column.kind == "text" and _NO_PAD.search(column.collation or ""):
                keys = [f"{key}x" if isinstance(key, str) else key for key in keys]
            forms.append(self.normalize_keys(column, keys))
        return list(zip(*forms, strict=True)) if forms else [()] * len(rows)

    def get_space_weight(self, column: ColumnType) -> bytes:
        return (self._collations.get(column.collation) or self._load_collation(column)).space

    def _load_collation(self, column: ColumnType) -> _Weights:
        weights = self._fetch_weights(column, _ASCII)
        table = {ord(character): weight.decode("latin-1") for character, weight in zip(_ASCII, weights, strict=True)}
        per_character = _PER_CHARACTER_COLLATION.fullmatch(column.collation or "")
        return self._collations.setdefault(
            column.collation, _Weights(weights[0], table if per_character else None, BoundedCache(_MAX_CACHED_WEIGHTS))
        )

    def _fetch_weights(self, column: ColumnType, texts: list[str]) -> list[bytes]:
        weights: list[bytes] = []
        longest_item = 8 * max(map(len, texts), default=0) + 200  # In bytes: text is sent in hexadecimal.
        for batch in batched(
            texts, max(1, min(1000, self._pool.server_properties.max_packet // longest_item)), strict=False
        ):
            items = (
                f"WEIGHT_STRING(CONVERT({build_hex_literal(text)} USING {column.charset}) COLLATE {column.collation}) w"
                for text in batch
            )
            weights += self._pool.execute_anywhere("SELECT " + ",".join(items)).rows[0]
        return weights
