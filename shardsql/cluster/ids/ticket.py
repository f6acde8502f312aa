"""Ids allocated on demand: odd ones from the home datanode, even ones from a second datanode."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from shardsql.cluster.ids.base import IdGenerator
from shardsql.cluster.ids.columns import build_exhausted_error, get_id_type
from shardsql.cluster.ids.counters import (
    Counter,
    build_floor_assignment,
    build_skip_assignments,
    get_counter_datanodes,
    get_max_block_size,
)
from shardsql.errors import Error
from shardsql.metadata.catalog import Table
from shardsql.metadata.placement import Placement

_BACKOFF_SECONDS = 10.0
"""How long to avoid a datanode after it fails. Querying an unresponsive one costs a timeout."""


class TicketGenerator(IdGenerator):
    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._lock = threading.Lock()
        self._min_id = 1
        """The lowest acceptable id.

        It is sent with each allocation, so that ids increase and the two counters stay close.
        """
        self._lower_bounds = [0, 0]
        """The lowest even id and the lowest odd id that any process can still allocate."""
        self._headroom = 0
        self._last_floor = 0
        self._backoff_until: dict[str, float] = {}

    def generate_ids(
        self, table: Table, count: int, libraries: Sequence[int] | None, library_count: int
    ) -> Sequence[int]:
        # If every process began with an odd id, short-lived ones would fill only half the libraries.
        parity = self._min_id % 2 if self._min_id > 1 else secrets.randbits(1)
        self._headroom = 0
        ids = self._counter.run_with_placement(
            lambda placement: next(
                self._query_datanodes(placement, parity, partial(self._allocate_ids, placement, count))
            )
        )
        if ids[-1] > get_id_type(table).bounds[1]:
            raise build_exhausted_error(table)
        self._skip_to(ids[-1] + 1)
        return ids

    def _allocate_ids(self, placement: Placement, count: int, datanode: str) -> range:
        parities = _get_parities(placement, datanode)
        step = 2 // len(parities)
        span = step * (count - 1) + 1
        first_free = f"GREATEST(next_id, {self._min_id})"
        assignment = f"next_id = {first_free} + MOD({first_free} + {parities[0]}, {step}) + {span}"
        end = self._counter.update_state(placement, datanode, assignment).next_id
        self._update_lower_bounds(parities, end)
        return range(end - span, end, step)

    def sync_with_counter(self) -> None:
        # One counter may have been down when an explicit id was recorded.
        self._skip_to(self._counter.run_with_placement(lambda placement: max(self._read_counters(placement))))

    def advance_past(self, table: Table, highest: int, expect_more: bool) -> None:
        if highest >= min(self._lower_bounds):
            headroom = self._headroom if expect_more else 0
            self._counter.run_with_placement(partial(self._advance_counters, highest, headroom))
            self._headroom = (
                min(2 * headroom + 2, get_max_block_size(get_id_type(table).bounds[1])) if expect_more else 0
            )
        self._skip_to(highest + 1)

    def _advance_counters(self, highest: int, headroom: int, placement: Placement) -> None:
        """Advance both counters past `highest`.

        The counter of its parity goes first: if that issued the id, neither needs headroom.
        """
        floor: int | None = None

        def advance_counter(datanode: str) -> None:
            nonlocal floor
            assignments = (
                build_skip_assignments(highest, headroom, self._last_floor)
                if floor is None
                else build_floor_assignment(floor)
            )
            state = self._counter.update_state(placement, datanode, assignments)
            self._update_lower_bounds(_get_parities(placement, datanode), state.next_id)
            if floor is None:
                floor = state.next_id if state.explicit_id == highest else highest + 1

        list(self._query_datanodes(placement, highest % 2, advance_counter))
        assert floor is not None
        self._last_floor = floor
        self._update_lower_bounds((0, 1), floor)

    def get_upper_bound(self) -> int:
        """Return the higher of the counters.

        This fails while either datanode is down, because only it has its counter's value.
        """
        return self._counter.run_with_placement(
            lambda placement: max(
                self._counter.read_state(placement, datanode).next_id for datanode in get_counter_datanodes(placement)
            )
        )

    def _read_counters(self, placement: Placement) -> Iterator[int]:
        return self._query_datanodes(
            placement, 1, lambda datanode: self._counter.read_state(placement, datanode).next_id
        )

    def _query_datanodes[T](self, placement: Placement, parity: int, query: Callable[[str], T]) -> Iterator[T]:
        """Yield the result of `query` for each available datanode, the one for `parity` first.

        Raise only if all fail.
        """
        now = time.monotonic()
        backing_off = {
            datanode for datanode in get_counter_datanodes(placement) if self._backoff_until.get(datanode, now) > now
        }
        failures: list[Error] = []
        has_result = False
        for datanode in sorted(get_counter_datanodes(placement)[:: 1 if parity else -1], key=backing_off.__contains__):
            if has_result and datanode in backing_off:
                break
            try:
                result = query(datanode)
            except Error as error:
                self._backoff_until[datanode] = time.monotonic() + _BACKOFF_SECONDS
                failures.append(error)
            else:
                self._backoff_until.pop(datanode, None)
                has_result = True
                yield result
        if not has_result:
            raise failures[0]

    def _update_lower_bounds(self, parities: tuple[int, ...], next_id: int) -> None:
        with self._lock:
            for parity in parities:
                self._lower_bounds[parity] = max(self._lower_bounds[parity], next_id + (next_id + parity) % 2)

    def _skip_to(self, lowest: int) -> None:
        with self._lock:
            self._min_id = max(self._min_id, lowest)


def _get_parities(placement: Placement, datanode: str) -> tuple[int, ...]:
    if len(placement.datanodes) == 1:
        return (0, 1)
    return (1,) if datanode == placement.home else (0,)
