"""Blocks of consecutive ids, reserved from a counter on the home datanode."""

import threading
import time
from collections.abc import Sequence

from shardsql.cluster.ids.base import IdGenerator
from shardsql.cluster.ids.columns import build_exhausted_error, get_id_type
from shardsql.cluster.ids.counters import Counter, build_skip_assignments, get_max_block_size
from shardsql.cluster.ids.single_flight import SingleFlight
from shardsql.metadata.catalog import Table

_BLOCK_SECONDS = 10.0
"""The target lifetime of a block, at the rate at which the previous block was used."""


class SegmentGenerator(IdGenerator):
    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._lock = threading.Lock()
        self._single_flight = SingleFlight()
        self._start = self._end = 1
        """The block is from `_start` to `_end`, exclusive. No other process generates ids in it."""
        self._next = 1
        self._covered = 0
        """Every id up to this is in this process's block or under the stored `explicit_id`.

        Inserting such an id affects no other process.
        """
        self._used_from = 1
        self._reserved_at: float | None = None

    def generate_ids(
        self, table: Table, count: int, libraries: Sequence[int] | None, library_count: int
    ) -> Sequence[int]:
        if libraries is not None and get_id_type(table).name != "bigint":
            libraries = None
        while not (ids := self._allocate_from_block(table, count, libraries, library_count)):
            with self._single_flight.acquire():
                if ids := self._allocate_from_block(table, count, libraries, library_count):
                    break
                self._reserve_block(table, count if libraries is None else count * library_count)
        return ids

    def _allocate_from_block(
        self, table: Table, count: int, libraries: Sequence[int] | None, library_count: int
    ) -> Sequence[int]:
        """Allocate `count` ids from the current block, or none if it does not hold them all."""
        limit = get_id_type(table).bounds[1]
        with self._lock:
            first = self._next
            ids = (
                range(first, first + count)
                if libraries is None
                else _pick_ids_for_libraries(libraries, library_count, first)
            )
            last = ids[-1]
            if last > limit:
                raise build_exhausted_error(table)
            if last >= self._end:
                return ()
            self._next = last + 1
        return ids

    def _reserve_block(self, table: Table, min_length: int) -> None:
        length = max(min_length, self._compute_block_length(table, min(self._next, self._end) - self._used_from))
        end = self._counter.update_on_home(f"next_id = next_id + {length}").next_id
        self._install_block(end - length, end)

    def _compute_block_length(self, table: Table, used_count: int) -> int:
        """Return the next block's length: at most twice `used_count`, to bound the ids that an exit wastes."""
        if self._reserved_at is None:
            return 0
        seconds = max(time.monotonic() - self._reserved_at, _BLOCK_SECONDS / 2)
        return min(int(max(used_count, 1) * _BLOCK_SECONDS / seconds), get_max_block_size(get_id_type(table).bounds[1]))

    def _install_block(self, start: int, end: int) -> None:
        with self._lock:
            if start < self._end:
                return  # Another caller has meanwhile installed a later block.
            if start > self._end:
                self._start, self._next = start, max(self._next, start)
            elif self._covered >= start - 1:
                self._covered = max(self._covered, end - 1)
            self._end, self._used_from, self._reserved_at = end, self._next, time.monotonic()

    def sync_with_counter(self) -> None:
        lowest = self._counter.read_on_home().explicit_id + 1
        with self._lock:
            if lowest > self._next:
                self._used_from += max(min(lowest, self._end) - self._next, 0)  # Skipped ids don't count as used.
                self._next = lowest

    def advance_past(self, table: Table, highest: int, expect_more: bool) -> None:
        if highest > self._covered:
            with self._single_flight.acquire():
                if highest > self._covered:
                    self._record_explicit_id(table, highest, expect_more)
        if highest >= self._next:
            with self._lock:
                self._next = max(self._next, highest + 1)

    def _record_explicit_id(self, table: Table, highest: int, expect_more: bool) -> None:
        """Record the explicit id `highest`.

        Every earlier block is marked as possibly used, because the statement's lower ids could be in any of them.
        """
        with self._lock:
            start, end = self._start, self._end
        if highest < end:
            self._counter.update_on_home(f"explicit_id = GREATEST(explicit_id, {start - 1})")
        else:
            headroom = self._compute_block_length(table, end - self._used_from) if expect_more else 0
            end, explicit = self._counter.update_on_home(build_skip_assignments(highest, headroom, end))
            self._install_block(explicit + 1, end)
        with self._lock:
            self._covered = max(self._covered, end - 1)

    def get_upper_bound(self) -> int:
        return self._counter.read_on_home().next_id


def _pick_ids_for_libraries(libraries: Sequence[int], library_count: int, lowest: int) -> list[int]:
    """Return increasing ids from `lowest`, each equal to its entry in `libraries` modulo `library_count`."""
    ids = []
    for library in libraries:
        lowest += (library - lowest) % library_count
        ids.append(lowest)
        lowest += 1
    return ids
