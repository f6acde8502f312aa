"""Access to a table's row in `counters`, on the datanodes that store it."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from shardsql.cluster.placement_store import PlacementStore
from shardsql.cluster.pool import ConnectionPool
from shardsql.errors import ClusterError
from shardsql.metadata.placement import Placement
from shardsql.transport.result import Result
from shardsql.transport.waiting import wait_until

SEAL_ROW = -1
"""The key of the row whose `next_id` is the oldest placement version allowed to use this datanode's counters."""

_SEAL_TIMEOUT = 5.0
_CONTENDED_HEADROOM = 64


class SealedError(Exception):
    """The datanode's counters have been transferred to another. `Counter.run_with_placement` handles this."""


class CounterState(NamedTuple):
    next_id: int
    """Every id below this has been reserved or skipped."""
    explicit_id: int
    """Ids reserved at or below it may since have been inserted explicitly by another process."""


def get_counter_datanodes(placement: Placement) -> tuple[str, ...]:
    """Return the datanodes that store counters: home, and a second one for even ticket ids if there is one."""
    return tuple(library.datanode for library in placement.broadcast_libraries[:2])


class Counter:
    """The stored id counter of one table."""

    def __init__(self, pool: ConnectionPool, number: int) -> None:
        self.number = number
        self.meta = pool.placement.meta_database
        self._pool = pool
        self.select_sql = f"SELECT next_id, explicit_id FROM {self.meta}.counters WHERE counter = {number}"

    def read_state(self, placement: Placement, datanode: str) -> CounterState:
        return parse_counter_state(self.execute_batch(placement, datanode, self.select_sql)[0])

    def update_state(self, placement: Placement, datanode: str, assignments: str) -> CounterState:
        """Apply `assignments` to the row on `datanode`, creating the row if needed, and return its new state."""
        create = (
            f"INSERT INTO {self.meta}.counters (counter, next_id) VALUES ({self.number}, 1)"
            " ON DUPLICATE KEY UPDATE counter = counter"
        )
        update = f"UPDATE {self.meta}.counters SET {assignments} WHERE counter = {self.number}"
        return parse_counter_state(self.execute_batch(placement, datanode, create, update, self.select_sql)[2])

    def read_on_home(self) -> CounterState:
        return self.run_with_placement(lambda placement: self.read_state(placement, placement.home))

    def update_on_home(self, assignments: str) -> CounterState:
        return self.run_with_placement(lambda placement: self.update_state(placement, placement.home, assignments))

    def execute_batch(self, placement: Placement, datanode: str, *statements: str) -> list[Result]:
        """Run `statements` as one transaction in one round trip, so that a paused process holds no lock.

        The seal is read after the writes. A transfer seals and then locks the rows, so it either waits for these writes
        and copies them, or is detected here.
        """
        seal = f"SELECT next_id FROM {self.meta}.counters WHERE counter = {SEAL_ROW} AND next_id > {placement.version}"
        batch = ("START TRANSACTION", *statements, seal, "COMMIT")
        with self._pool.use_auxiliary(datanode) as connection:
            connection.send(";".join(batch))
            results = [connection.receive() for _ in batch]
        if results[-2].rows:
            raise SealedError
        return results[1:-2]

    def run_with_placement[T](self, operation: Callable[[Placement], T]) -> T:
        """Call `operation` with the current placement, and again with the next one if the counters are sealed."""
        while True:
            placement = self._pool.placement
            try:
                return operation(placement)
            except SealedError:
                self._wait_for_next_placement(placement)

    def _wait_for_next_placement(self, placement: Placement) -> None:
        store = PlacementStore(self._pool)
        deadline = time.monotonic() + _SEAL_TIMEOUT

        def is_superseded() -> bool:
            if store.refresh().version != placement.version:
                return True
            if time.monotonic() > deadline:
                # The move has died. Consuming its version lifts the seal, and stops it publishing if it resumes.
                with suppress(ClusterError):
                    store.publish(placement, placement)
            return False

        wait_until(is_superseded, timeout=None)


def parse_counter_state(result: Result) -> CounterState:
    return CounterState(*map(int, result.rows[0])) if result.rows else CounterState(1, 0)


def build_floor_assignment(lowest: int) -> str:
    return f"next_id = GREATEST(next_id, {lowest})"


def build_skip_assignments(highest: int, headroom: int, expected: int) -> str:
    """Return assignments that advance past the explicit id `highest`.

    They reserve the ids between `explicit_id` and `next_id` for the caller.
    That `headroom` is for later explicit ids. There is none if the counter was already past `highest`, and little if
    other processes have moved it from `expected`: their ids skip each reserved range, so repeated large reservations
    would exhaust the column.
    """
    return (
        f"explicit_id = GREATEST(next_id - 1, {highest}), next_id = IF(next_id > {highest}, next_id,"
        f" CAST({highest} AS DECIMAL(20)) + 1 + IF(next_id = {expected}, {headroom},"
        f" {min(headroom, _CONTENDED_HEADROOM)}))"
    )


def get_max_block_size(limit: int) -> int:
    """Return the most ids to reserve in advance for a column whose maximum value is `limit`."""
    return min(limit >> 12, 1 << 24)
