"""The built-in rule functions.

They determine where rows are stored, so a formula here can never change.
"""

import math
import re
import struct
from binascii import crc_hqx
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from functools import lru_cache
from hashlib import md5
from itertools import accumulate, pairwise
from pkgutil import resolve_name
from typing import Any, Literal
from zlib import crc32

from shardsql.error_codes import ER_TRUNCATED_WRONG_VALUE_FOR_FIELD
from shardsql.errors import DataError

Key = int | str | bytes | date | None
KeyKind = Literal["integer", "date", "binary", "text", "weights"]
Options = Mapping[str, Any]

_MAX_RING_POINTS = 2**21
_DECIMAL = re.compile(r"[+-]?[0-9]{1,65}")


class RuleError(ValueError):
    """A rule is invalid. `option` names the setting at fault, which may be `function` or `libraries`."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option = option

    def __str__(self) -> str:
        return "`{}` {}".format(*self.args)


@dataclass(frozen=True, slots=True)
class BoundFunction:
    """A rule function, bound to its options and its number of libraries."""

    options: Options
    library_of: Callable[[Key], int]
    key_kinds: tuple[KeyKind, ...] = ("integer", "date", "binary", "text", "weights")
    get_range_libraries: Callable[[Any, Any], frozenset[int] | None] | None = None


def interleave_buckets(function: BoundFunction, size: int) -> BoundFunction:
    """Wrap `function`, which returns a bucket, so that buckets are assigned to `size` libraries round-robin."""

    def map_range(low: Any, high: Any) -> frozenset[int] | None:
        buckets = function.get_range_libraries(low, high) if function.get_range_libraries else None
        return buckets and frozenset(bucket % size for bucket in buckets)

    return replace(
        function,
        library_of=lambda key: function.library_of(key) % size,
        get_range_libraries=function.get_range_libraries and map_range,
    )


def _bind_routing_table(rule: str, size: int, options: Options) -> BoundFunction:
    pins = options.get("pins", {})
    if not isinstance(pins, Mapping):
        raise RuleError("pins", "must map keys to library numbers, such as {42: 7}")
    for key, library in pins.items():
        if type(key) not in (int, str):
            raise RuleError("pins", f"takes integer and text keys, not {key!r}")
        if type(library) is not int or not 0 <= library < size:
            raise RuleError("pins", f"puts {key!r} in library {library!r}, but the libraries are 0-{size - 1}")
    int_pins: dict[int, int] = {key: library for key, library in pins.items() if isinstance(key, int)}
    text_pins: dict[bytes, int] = {
        _to_bytes(rule, key): library for key, library in pins.items() if isinstance(key, str)
    }

    otherwise = options.get("otherwise")
    if otherwise is not None and (type(otherwise) is not int or not 0 <= otherwise < size):
        raise RuleError("otherwise", f"must be a library's number, 0-{size - 1}, not {otherwise!r}")

    def get_pinned_library(key: Key) -> int:
        if key is None:
            return 0
        return (
            int_pins.get(key, otherwise or 0)
            if isinstance(key, int)
            else text_pins.get(_to_bytes(rule, key), otherwise or 0)
        )

    def get_library(key: Key) -> int:
        if isinstance(key, int):
            return int_pins.get(key, key % size) if int_pins else key % size
        if key is None:
            return 0
        data = _to_bytes(rule, key)
        return text_pins.get(data, crc32(data) % size)

    options = {"pins": frozendict(pins)} | ({} if otherwise is None else {"otherwise": options["otherwise"]})
    function = BoundFunction(options, get_library if otherwise is None else get_pinned_library)
    return replace(function, key_kinds=("integer", "date", "binary", "text")) if text_pins else function


def _bind_hash_mod(rule: str, size: int, options: Options) -> BoundFunction:
    name = options.get("hash", "crc32")
    if name == "crc32":
        return BoundFunction({"hash": name}, lambda key: 0 if key is None else crc32(_to_bytes(rule, key)) % size)
    if name not in ("java", "java_int"):
        raise RuleError("hash", f"must be crc32, java or java_int, not {name!r}")
    as_integer = name == "java_int"

    def get_library(key: Key) -> int:
        if key is None:
            return 0
        if not isinstance(key, int):
            hash_code = _compute_polynomial_hash(_to_utf16_units(rule, key), 2**32)
        elif as_integer and -(2**31) <= key < 2**31:
            hash_code = key
        else:
            hash_code = key ^ (key >> 32)
        return abs((hash_code + 2**31) % 2**32 - 2**31) % size

    return BoundFunction({"hash": name}, get_library, ("integer", "date", "text"))


def _parse_slot_ranges(size: int, options: Options) -> tuple[Options, list[int]]:
    """Parse Cobar's slot table. Return `count` and `length` as tuples, and the end slot of each library's range."""
    count, length = _parse_positive_integers(options, "count"), _parse_positive_integers(options, "length")
    if len(count) != len(length):
        raise RuleError("length", f"must have as many entries as `count`: {len(count)}, not {len(length)}")
    if sum(count) != size:
        raise RuleError("libraries", f"lists {size}, but `count` adds up to {sum(count)}")
    range_lengths = (slots for repeats, slots in zip(count, length, strict=True) for _ in range(repeats))
    return {"count": count, "length": length}, list(accumulate(range_lengths))


def _bind_partition_by_long(rule: str, size: int, options: Options) -> BoundFunction:
    options, ends = _parse_slot_ranges(size, options)
    slots = ends[-1]

    def get_library(key: Key) -> int:
        if isinstance(key, int):
            return bisect_right(ends, key % slots)
        return 0 if key is None else bisect_right(ends, _to_integer(rule, key) % slots)

    def map_range(low: object, high: object) -> frozenset[int] | None:
        if not (isinstance(low, int) and isinstance(high, int)):
            return None
        if low > high:
            return frozenset()
        first, last = (end // slots * size + get_library(end) for end in (low, high))
        return frozenset(index % size for index in range(first, min(last + 1, first + size)))

    return BoundFunction(options, get_library, ("integer", "text"), map_range)


def _bind_partition_by_string(rule: str, size: int, options: Options) -> BoundFunction:
    start, end = _parse_slice(options.get("slice", ":"))
    options, ends = _parse_slot_ranges(size, options)
    slots, key_slice = ends[-1], slice(start, end or None)

    def get_library(key: Key) -> int:
        return (
            0
            if key is None
            else bisect_right(ends, _compute_polynomial_hash(_to_utf16_units(rule, key)[key_slice], slots))
        )

    return BoundFunction({**options, "slice": f"{start or ''}:{end or ''}"}, get_library, ("integer", "date", "text"))


def _parse_slice(value: object) -> tuple[int, int]:
    """Parse Cobar's hashSlice into a start and an end, where an end of 0 is the end of the key."""
    match = re.fullmatch(r"(-?[0-9]+)|(-?[0-9]+)?:(-?[0-9]+)?", str(value).replace(" ", ""))
    if not match:
        raise RuleError("slice", f"must be a length or start:end, such as 8, -4 or '2:6', not {value!r}")
    length, start, end = (int(number or 0) for number in match.groups())
    return (start, end) if not length else (length, 0) if length < 0 else (0, length)


def _bind_range(rule: str, size: int, options: Options) -> BoundFunction:
    raw_bounds = _get_required_option(options, "bounds")
    if not isinstance(raw_bounds, list | tuple) or not raw_bounds:
        raise RuleError("bounds", "must be a list of integers or of dates, such as [1000, 2000]")
    integers = all(type(bound) is int for bound in raw_bounds)
    bounds: list[Any] = list(raw_bounds) if integers else [_parse_date_bound(bound) for bound in raw_bounds]
    for before, after in pairwise(bounds):
        if before >= after:
            raise RuleError("bounds", f"must rise, but {after} follows {before}")
    if len(bounds) + 1 != size:
        raise RuleError("libraries", f"lists {size}, but `bounds` makes {len(bounds) + 1}: one more than its entries")
    convert, comparable = (_to_integer, int) if integers else (_to_datetime, date)

    def get_library(key: Key) -> int:
        return 0 if key is None else bisect_right(bounds, convert(rule, key))

    def map_range(low: Any, high: Any) -> frozenset[int] | None:
        if not all(end is None or isinstance(end, comparable) for end in (low, high)):
            return None
        if low is not None and high is not None and convert(rule, low) > convert(rule, high):  # type: ignore[operator]
            return frozenset()
        return frozenset(range(get_library(low), size if high is None else get_library(high) + 1))

    return BoundFunction({"bounds": tuple(bounds)}, get_library, ("integer",) if integers else ("date",), map_range)


def _parse_date_bound(bound: object) -> datetime:
    try:
        # Without the hyphen, a quoted integer such as "20240101" would be parsed as a date.
        timestamp = datetime.fromisoformat(str(bound)) if str(bound)[4:5] == "-" else None
    except ValueError:
        timestamp = None
    if timestamp is None or timestamp.tzinfo:
        raise RuleError("bounds", f"must be all integers, or all dates such as 2025-01-31 with no time zone: '{bound}'")
    return timestamp


def _bind_consistent_hash(rule: str, size: int, options: Options) -> BoundFunction:
    virtual_nodes = options.get("virtual_nodes", 160)
    if type(virtual_nodes) is not int or virtual_nodes < 1:
        raise RuleError("virtual_nodes", f"must be a whole number above 0, not {virtual_nodes!r}")
    weights = _parse_positive_integers(options, "weights") if "weights" in options else (1,) * size
    if len(weights) != size:
        raise RuleError("weights", f"must have one entry for each library: {size}, not {len(weights)}")
    if virtual_nodes * sum(weights) > _MAX_RING_POINTS:
        raise RuleError("virtual_nodes", f"times the sum of `weights` must be at most {_MAX_RING_POINTS}")
    points, owners = _build_ring(tuple(virtual_nodes * weight for weight in weights))
    unpack_uint32 = struct.Struct("<I").unpack_from

    def get_library(key: Key) -> int:
        if key is None:
            return 0
        (position,) = unpack_uint32(md5(_to_bytes(rule, key), usedforsecurity=False).digest())
        return owners[bisect_left(points, position)]

    return BoundFunction({"virtual_nodes": virtual_nodes, "weights": weights}, get_library)


@lru_cache(maxsize=8)
def _build_ring(point_counts: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Return a ketama ring's sorted points and their libraries. The first library is repeated at the end, to wrap."""
    owner: dict[int, int] = {}
    for library, point_count in enumerate(point_counts):
        names = (b"shard%d-%d" % (library, number) for number in range(math.ceil(point_count / 4)))
        digests = b"".join(md5(name, usedforsecurity=False).digest() for name in names)
        for point in struct.unpack_from(f"<{point_count}I", digests):
            owner.setdefault(point, library)
    points = sorted(owner)
    return points, [owner[point] for point in (*points, points[0])]


def _bind_hash_slots(rule: str, size: int, _options: Options) -> BoundFunction:
    def get_library(key: Key) -> int:
        if key is None:
            return 0
        data = _to_bytes(rule, key)
        tag, closed, _ = data.partition(b"{")[2].partition(b"}")
        return crc_hqx(tag if tag and closed else data, 0) % 16384 * size // 16384

    return BoundFunction({}, get_library, ("integer", "date", "binary", "text"))


def _bind_custom_function(rule: str, path: str, size: int, options: Options) -> BoundFunction:
    """Import the user's `package.module:name`, which is called as `name(key, number_of_libraries, **options)`."""
    try:
        function = resolve_name(path)
    except Exception as error:  # Importing runs the user's module, which may raise anything.
        raise RuleError("function", f"{path} cannot be imported: {error}") from error
    if not callable(function):
        raise RuleError("function", f"{path} is not callable")
    options = {option: _freeze_option(option, value) for option, value in options.items()}

    def get_library(key: Key) -> int:
        if key is None:
            return 0
        try:
            library = function(key, size, **options)
        except Exception as error:
            raise _build_key_error(rule, key, f"{path} raised {error!r}") from error
        if type(library) is not int or not 0 <= library < size:
            raise _build_key_error(rule, key, f"{path} returned {library!r}, but the libraries are 0-{size - 1}")
        return library

    return BoundFunction(options, get_library, ("integer", "date", "binary", "text"))


_BUILT_IN_FUNCTIONS = {
    "routing_table": (_bind_routing_table, ("pins", "otherwise")),
    "hash_mod": (_bind_hash_mod, ("hash",)),
    "partition_by_long": (_bind_partition_by_long, ("count", "length")),
    "partition_by_string": (_bind_partition_by_string, ("count", "length", "slice")),
    "range": (_bind_range, ("bounds",)),
    "consistent_hash": (_bind_consistent_hash, ("virtual_nodes", "weights")),
    "hash_slots": (_bind_hash_slots, ()),
}
FUNCTIONS: Mapping[str, tuple[str, ...]] = {function: options for function, (_, options) in _BUILT_IN_FUNCTIONS.items()}
"""The built-in functions, with the names of their options."""


def bind_function(rule: str, function: str, size: int, options: Options) -> BoundFunction:
    """Validate `options` and bind the function named `function` to them and to `size` libraries."""
    if ":" in function:
        return _bind_custom_function(rule, function, size, options)
    if function not in _BUILT_IN_FUNCTIONS:
        raise RuleError(
            "function", f"must be {', '.join(_BUILT_IN_FUNCTIONS)} or package.module:name, not {function!r}"
        )
    build, valid_options = _BUILT_IN_FUNCTIONS[function]
    for option in options:
        if option not in valid_options:
            raise RuleError(option, f"is not an option of {function}")
    return build(rule, size, options)


def _get_required_option(options: Options, option: str) -> Any:
    if option not in options:
        raise RuleError(option, "is missing")
    return options[option]


def _parse_positive_integers(options: Options, option: str) -> tuple[int, ...]:
    value = _get_required_option(options, option)
    numbers = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not numbers or not all(type(number) is int and number > 0 for number in numbers):
        raise RuleError(option, f"must be a whole number above 0, or a list of them, not {value!r}")
    return numbers


def _freeze_option(option: str, value: object) -> object:
    """Return an immutable copy of `value`, and raise RuleError if it can't be stored as JSON."""
    if isinstance(value, Mapping):
        return frozendict({_freeze_option(option, key): _freeze_option(option, item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return tuple(_freeze_option(option, item) for item in value)
    if value is None or isinstance(value, int | str | date) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise RuleError(option, f"must be made of text, numbers, dates, lists and mappings, not {value!r}")


def _to_text(rule: str, key: object) -> str:
    if isinstance(key, str):
        return key
    if isinstance(key, int):
        return f"{key:d}"
    if isinstance(key, date):
        return key.isoformat()
    raise _build_key_error(rule, key, f"its function takes no {type(key).__name__} keys")


def _to_bytes(rule: str, key: object) -> bytes:
    if isinstance(key, int):
        return b"%d" % key
    return key if isinstance(key, bytes) else _to_text(rule, key).encode("utf-8", "surrogatepass")


def _to_utf16_units(rule: str, key: object) -> Sequence[int]:
    """Return `key` as the UTF-16 code units of a Java string."""
    text = _to_text(rule, key)
    if text.isascii():
        return text.encode()
    data = text.encode("utf-16-le", "surrogatepass")
    return struct.unpack(f"<{len(data) // 2}H", data)


def _compute_polynomial_hash(units: Sequence[int], modulus: int) -> int:
    code = 0
    for unit in units:
        code = (31 * code + unit) % modulus
    return code


def _to_integer(rule: str, key: object) -> int:
    if isinstance(key, int) or (isinstance(key, str) and _DECIMAL.fullmatch(key)):
        return int(key)
    raise _build_key_error(rule, key, "it is not an integer")


def _to_datetime(rule: str, key: object) -> datetime:
    try:
        timestamp = datetime.fromisoformat(key) if isinstance(key, str) else key
    except ValueError:
        timestamp = None
    if isinstance(timestamp, datetime):
        # The drivers send the wall-clock time and drop the zone.
        return timestamp.replace(tzinfo=None) if timestamp.tzinfo else timestamp
    if isinstance(timestamp, date):
        return datetime.combine(timestamp, time.min)
    raise _build_key_error(rule, key, "it is not a date")


def _build_key_error(rule: str, key: object, cause: str) -> DataError:
    return DataError(ER_TRUNCATED_WRONG_VALUE_FOR_FIELD, f"rule '{rule}' cannot place the key {key!r:.80}: {cause}")
