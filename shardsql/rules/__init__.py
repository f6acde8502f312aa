"""Sharding rules, which map a key to a library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any, Self

from shardsql.errors import DataError
from shardsql.rules.functions import (
    FUNCTIONS,
    BoundFunction,
    Key,
    KeyKind,
    Options,
    RuleError,
    bind_function,
    interleave_buckets,
)

__all__ = ["FUNCTIONS", "MAX_LIBRARIES", "Key", "KeyKind", "Rule", "RuleError"]

MAX_LIBRARIES = 4096
_MAX_ENUMERATED_RANGE = 256


@dataclass(frozen=True, slots=True)
class Rule:
    """A function from a key to a library number. `libraries[i]` is the datanode of library i."""

    name: str
    function: str
    libraries: tuple[str, ...]
    options: Options = field(default_factory=dict, hash=False)
    exact_text: bool = False
    buckets: int | None = None
    """If set, the function chooses among this many buckets, which are assigned to the libraries round-robin."""
    library_of: Callable[[Key], int] = field(init=False, repr=False, compare=False)
    """Returns the library of a key, or raises DataError if the function rejects it. NULL is in library 0."""
    _bound: BoundFunction = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        size = len(self.libraries)
        if not 1 <= size <= MAX_LIBRARIES:
            raise RuleError("libraries", f"must list 1 to {MAX_LIBRARIES} libraries, not {size}")
        if self.buckets is not None and not size <= self.buckets <= MAX_LIBRARIES:
            raise RuleError("buckets", f"must be from the number of libraries, {size}, to {MAX_LIBRARIES}")
        bound = bind_function(self.name, self.function, self.buckets or size, self.options)
        if self.buckets:
            bound = interleave_buckets(bound, size)
        object.__setattr__(self, "libraries", tuple(self.libraries))
        object.__setattr__(self, "options", frozendict(bound.options))
        object.__setattr__(self, "library_of", bound.library_of)
        object.__setattr__(self, "_bound", bound)

    def get_libraries_in_range(self, low: int | date | None, high: int | date | None) -> frozenset[int] | None:
        """Return the libraries that can hold keys from `low` to `high`, inclusive, or None if any library can.

        A bound of None is open.
        """
        if self._bound.get_range_libraries:
            return self._bound.get_range_libraries(low, high)
        if isinstance(low, int) and isinstance(high, int) and high - low < _MAX_ENUMERATED_RANGE:
            try:
                return frozenset(map(self.library_of, range(low, high + 1)))
            except DataError:
                return None
        return None

    def get_key_kind_error(self, kind: KeyKind) -> str | None:
        """Return the reason that this rule can't shard on a column of `kind`, with a workaround, or None if it can."""
        kinds = self._bound.key_kinds
        if kind in kinds:
            return None
        rule = f"rule '{self.name}' ({self.function})"
        if kind == "weights" and "text" in kinds:
            return (
                f"{rule} reads a key's exact characters, but the column's collation calls different spellings equal; "
                "give the column a binary collation such as utf8mb4_bin, or set `exact_text: true` on the rule"
            )
        kind_name = "text" if kind == "weights" else kind
        return (
            f"{rule} takes {' or '.join(kinds)} keys, not {kind_name} ones; "
            "choose another key column, or a function that takes any key, such as consistent_hash"
        )

    def to_json(self) -> dict[str, Any]:
        """Return every field except the name, as JSON values."""
        return {
            "function": self.function,
            "libraries": list(self.libraries),
            "options": {option: _encode_option(value) for option, value in self.options.items()},
            "exact_text": self.exact_text,
            "buckets": self.buckets,
        }

    @classmethod
    def from_json(cls, name: str, stored: Mapping[str, Any]) -> Self:
        options = {option: _decode_option(value) for option, value in stored["options"].items()}
        return cls(
            name=name,
            function=stored["function"],
            libraries=tuple(stored["libraries"]),
            options=options,
            exact_text=stored["exact_text"],
            buckets=stored["buckets"],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Closures can't be pickled.
        return self.from_json, (self.name, self.to_json())


def _encode_option(value: object) -> object:
    """Convert an option's `value` to JSON. JSON has no dates and only text keys, so every object is a tagged value."""
    if isinstance(value, Mapping):
        return {"pairs": [[_encode_option(key), _encode_option(item)] for key, item in value.items()]}
    if isinstance(value, date):
        return {"datetime" if isinstance(value, datetime) else "date": value.isoformat()}
    return [_encode_option(item) for item in value] if isinstance(value, tuple) else value


def _decode_option(value: object) -> object:
    match value:
        case {"pairs": pairs}:
            return {_decode_option(key): _decode_option(item) for key, item in pairs}
        case {"datetime": text}:
            return datetime.fromisoformat(text)
        case {"date": text}:
            return date.fromisoformat(text)
        case list():
            return tuple(_decode_option(item) for item in value)
    return value
