"""Ids made of 41 bits of milliseconds, 10 of worker and 12 of sequence.

A lease is the exclusive right to one worker number for a range of millisecond *values*, and one worker's ranges never
overlap. So clocks only determine which values are used: neither a clock that steps back nor a process that resumes
after its lease has expired can cause a duplicate.
"""

import secrets
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from shardsql.cluster.ids.base import IdGenerator
from shardsql.cluster.ids.columns import build_exhausted_error
from shardsql.cluster.ids.counters import Counter, build_floor_assignment, parse_counter_state
from shardsql.cluster.ids.single_flight import SingleFlight
from shardsql.metadata.catalog import Table

WORKER_COUNT = 1024
_SEQUENCE_BITS = 12
_SEQUENCE_MASK = (1 << _SEQUENCE_BITS) - 1
_TIME_SHIFT = 22
_MAX_TIMESTAMP = 1 << 41

# ShardingSphere's epoch in UTC, so that ids imported from it are in the past.
_SERVER_CLOCK = "TIMESTAMPDIFF(MICROSECOND, '2016-11-01', UTC_TIMESTAMP(6)) DIV 1000"
_LEASE_MS = 30_000
_NEAR_HEADROOM_MS = 250
_FAR_HEADROOM_MS = 86_400_000


class LeaseState(NamedTuple):
    """The home datanode's clock, id floor and leases, all in milliseconds since the epoch."""

    now: int
    floor: int
    leased_until: dict[int, int]

    @property
    def upper_bound(self) -> int:
        """The millisecond from which no id has been generated or recorded as explicit."""
        return max([self.floor, *self.leased_until.values()])


class SnowflakeGenerator(IdGenerator):
    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._lock = threading.Lock()
        self._single_flight = SingleFlight()
        self._worker = 0
        self._lease_end = 0
        self._tick = 0
        """The next id without its worker bits. A full sequence carries into the next millisecond, with no waiting."""
        self._clock_offset = 0
        """The offset from this process's monotonic clock to the home datanode's clock, which all processes share."""
        self._floor = 0

    def generate_ids(
        self, table: Table, count: int, libraries: Sequence[int] | None, library_count: int
    ) -> Sequence[int]:
        while not (ids := self._allocate_from_lease(count)):
            with self._single_flight.acquire():
                if ids := self._allocate_from_lease(count):
                    break
                self._try_acquire_lease(table, (count >> _SEQUENCE_BITS) + 2)
        return ids

    def _allocate_from_lease(self, count: int) -> list[int]:
        with self._lock:
            if not self._lease_end:
                return []
            self._skip_to(_get_monotonic_ms() + self._clock_offset)
            first, end, worker = self._tick, self._tick + count, self._worker
            if end > self._lease_end << _SEQUENCE_BITS:
                return []
            self._tick = end
        return [_compose_id(first, worker)] if count == 1 else [_compose_id(tick, worker) for tick in range(first, end)]

    def _skip_to(self, millisecond: int) -> None:
        """Advance to `millisecond`, with a random sequence number.

        The caller holds the lock. If sequences started at 0, every id of a mostly idle process would be a multiple of
        4096.
        """
        if millisecond > self._tick >> _SEQUENCE_BITS:
            self._tick = millisecond << _SEQUENCE_BITS | secrets.randbits(_SEQUENCE_BITS)

    def _try_acquire_lease(self, table: Table, required_ms: int) -> None:
        """Try once to acquire a lease. The attempt fails if another process claims the same worker first."""
        state = self._read_lease_state()
        # In a millisecond already begun, another worker's ids could be lower than those already issued here.
        start = max(state.now, state.floor, (self._tick >> _SEQUENCE_BITS) + 1)
        worker = self._choose_worker(state, start)
        previous = state.leased_until.get(worker, 0)
        if (worker, previous) != (self._worker, self._lease_end):
            start = max(start, previous)
        if start + required_ms > _MAX_TIMESTAMP:
            raise build_exhausted_error(table)
        lease_end = min(max(start + required_ms + _LEASE_MS, previous + 1), _MAX_TIMESTAMP)
        if self._claim_worker(worker, previous, lease_end):
            with self._lock:
                if worker != self._worker:
                    start = max(start, (self._tick >> _SEQUENCE_BITS) + 1)
                self._skip_to(start)
                self._worker, self._lease_end = worker, lease_end

    def _choose_worker(self, state: LeaseState, start: int) -> int:
        """Choose the current worker again; else one of the first free ones; else the one whose lease expires first."""
        leases = state.leased_until
        if leases.get(self._worker) == self._lease_end:
            return self._worker
        free = [worker for worker in range(WORKER_COUNT) if leases.get(worker, 0) <= start]
        return secrets.choice(free[:16]) if free else min(leases, key=leases.__getitem__)

    def _claim_worker(self, worker: int, previous: int, until: int) -> bool:
        counter = self._counter
        create = (
            f"INSERT INTO {counter.meta}.workers (counter, worker, leased_until) VALUES ({counter.number}, {worker}, 0)"
            " ON DUPLICATE KEY UPDATE worker = worker"
        )
        update = (
            f"UPDATE {counter.meta}.workers SET leased_until = {until}"
            f" WHERE counter = {counter.number} AND worker = {worker} AND leased_until = {previous}"
        )
        results = counter.run_with_placement(
            lambda placement: counter.execute_batch(placement, placement.home, create, update)
        )
        return bool(results[1].rowcount)

    def _read_lease_state(self) -> LeaseState:
        counter = self._counter
        statements = (
            counter.select_sql,
            f"SELECT worker, leased_until FROM {counter.meta}.workers WHERE counter = {counter.number}",
            f"SELECT {_SERVER_CLOCK}",
        )
        row, leases, clock = counter.run_with_placement(
            lambda placement: counter.execute_batch(placement, placement.home, *statements)
        )
        self._clock_offset = clock.value - _get_monotonic_ms()
        return LeaseState(clock.value, parse_counter_state(row).next_id >> _TIME_SHIFT, dict(leases.rows))

    def sync_with_counter(self) -> None:
        floor = self._counter.read_on_home().next_id >> _TIME_SHIFT
        with self._lock:
            self._skip_to(floor)

    def advance_past(self, table: Table, highest: int, expect_more: bool) -> None:
        after = (highest >> _TIME_SHIFT) + 1
        if after > self._floor:
            floor = self._compute_floor(after) if expect_more else after
            self._floor = (
                self._counter.update_on_home(build_floor_assignment(floor << _TIME_SHIFT)).next_id >> _TIME_SHIFT
            )
        with self._lock:
            if highest >= _compose_id(self._tick, self._worker):
                self._skip_to(after)

    def _compute_floor(self, millisecond: int) -> int:
        """Return a floor at or after `millisecond`, with headroom for later explicit ids.

        For ids that the generator may have produced, headroom is measured from the clock. Measured from the id, it
        would advance the generator, whose ids would be inserted explicitly and advance it again.
        """
        state = self._read_lease_state()
        if millisecond > max(state.upper_bound, state.now + _LEASE_MS):
            return millisecond + min(_FAR_HEADROOM_MS, max(_MAX_TIMESTAMP - millisecond, 0) // 2)
        return max(millisecond, state.now + _NEAR_HEADROOM_MS)

    def get_upper_bound(self) -> int:
        return max(self._read_lease_state().upper_bound << _TIME_SHIFT, 1)


def _compose_id(tick: int, worker: int) -> int:
    return (tick >> _SEQUENCE_BITS) << _TIME_SHIFT | worker << _SEQUENCE_BITS | tick & _SEQUENCE_MASK


def _get_monotonic_ms() -> int:
    return time.monotonic_ns() // 1_000_000
