"""Merging sorted streams of rows, a block at a time, so that Python's sort does the work and memory stays bounded."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from shardsql.transport.result import Row

Blocks = Iterator[list[Row]]


class SortKey(NamedTuple):
    position: int
    descending: bool
    padding: bytes = b""
    """The collation weight of a space, for sorting weights under PAD SPACE."""


def sort_rows(rows: list[Row], keys: Sequence[SortKey]) -> None:
    """Sort `rows` in place by `keys`, as MySQL would: NULL is lowest. The sort is stable."""
    for position, descending, padding in reversed(keys):
        if padding:
            width = max((len(row[position] or b"") for row in rows), default=0)
            filler = padding * (width // len(padding))
            rows.sort(
                key=lambda row: b"" if row[position] is None else b"." + (row[position] + filler)[:width],
                reverse=descending,
            )
            continue
        try:
            rows[:] = sorted(rows, key=itemgetter(position), reverse=descending)
        except TypeError:
            has_zero_dates = any(isinstance(row[position], str) for row in rows)
            rows.sort(key=lambda row: _build_sort_value(row[position], has_zero_dates), reverse=descending)


def _build_sort_value(value: Any, as_text: bool) -> tuple[bool, Any]:
    return (False, 0) if value is None else (True, str(value) if as_text else value)


def merge_streams(streams: Sequence[Blocks], keys: Sequence[SortKey]) -> Blocks:
    """Merge sorted `streams` into one. Rows are yielded up to the lowest of the last rows read from each stream."""
    buffered: list[Row] = []
    stream_by_last_row: dict[int, Blocks] = {}
    to_read = list(streams)
    while to_read:
        for stream in to_read:
            if block := next(filter(None, stream), None):
                buffered += block
                stream_by_last_row[id(block[-1])] = stream
        sort_rows(buffered, keys)
        ready_count = next(
            (count for count, row in enumerate(buffered, 1) if id(row) in stream_by_last_row), len(buffered)
        )
        to_read = [stream_by_last_row.pop(id(buffered[ready_count - 1]))] if stream_by_last_row else []
        yield buffered[:ready_count]
        del buffered[:ready_count]


def apply_limit(blocks: Blocks, offset: int, count: int) -> Blocks:
    """Skip `offset` rows of `blocks`, and yield at most `count` of the rest."""
    for block in blocks:
        rows = block[offset : offset + count]
        offset, count = max(0, offset - len(block)), count - len(rows)
        yield rows
