"""Single flight: one caller queries the server while the others wait."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardsql.transport.waiting import wait_until

_WAIT_TIMEOUT = 1.0


class SingleFlight:
    """Best-effort mutual exclusion that prevents a stampede on the server.

    Waiters time out, so correctness must not depend on it. A lock would deadlock: its holder may be a greenlet that
    cannot run until the waiting thread does.
    """

    def __init__(self) -> None:
        self._token = [True]

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Hold the token for the duration of the block, or proceed without it after _WAIT_TIMEOUT."""
        acquired = wait_until(self._try_acquire, _WAIT_TIMEOUT, interval=0.0002, max_interval=0.01)
        try:
            yield
        finally:
            if acquired:
                self._token.append(True)

    def _try_acquire(self) -> bool:
        try:
            return self._token.pop()
        except IndexError:
            return False
