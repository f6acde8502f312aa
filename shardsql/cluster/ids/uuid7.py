"""Time-ordered UUIDs, version 7. They need no server."""

import secrets
import threading
import time
from collections.abc import Sequence

from shardsql.cluster.ids.base import IdGenerator, NewIds
from shardsql.cluster.ids.columns import get_id_type, get_uuid_format
from shardsql.metadata.catalog import Table

_RANDOM_BITS = 74
_LOW_BITS = 62
"""The random bits that follow the variant. The other 12 are between the version and the variant."""


class Uuid7Generator(IdGenerator):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last = 0
        """The milliseconds and the random bits, as one number."""

    def generate_ids(self, table: Table, count: int, libraries: Sequence[int] | None, library_count: int) -> NewIds:
        now = time.time_ns() // 1_000_000
        with self._lock:
            values = [self._generate_value(now) for _ in range(count)]
        uuid_format = get_uuid_format(get_id_type(table))
        if uuid_format == "bytes":
            return [value.to_bytes(16) for value in values]
        texts = [f"{value:032x}" for value in values]
        return texts if uuid_format == "hex" else [f"{t[:8]}-{t[8:12]}-{t[12:16]}-{t[16:20]}-{t[20:]}" for t in texts]

    def _generate_value(self, now: int) -> int:
        """Return the next UUID as an integer.

        Within a millisecond, or while the clock is behind, a random increment keeps the order.
        """
        if now > self._last >> _RANDOM_BITS:
            self._last = now << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
        else:
            self._last += 1 + secrets.randbits(48)
        high, low = divmod(self._last, 1 << _LOW_BITS)
        milliseconds, middle = divmod(high, 1 << 12)
        return milliseconds << 80 | 7 << 76 | middle << 64 | 0b10 << 62 | low

    def sync_with_counter(self) -> None:
        """Do nothing: UUIDs are unique by randomness, and have no counter."""

    def advance_past(self, table: Table, highest: int, expect_more: bool) -> None:
        pass

    def get_upper_bound(self) -> int:
        return 1
