"""Progress reporting and rate limiting for operations that copy rows."""

import threading
import time


class Progress:
    """Receives progress events, which subclasses display. `rate` is the maximum number of rows to copy per second."""

    def __init__(self, rate: float | None = None) -> None:
        self._rate = rate
        self._lock = threading.Lock()
        self._resume_time = 0.0
        self.row_count = 0

    def start_stage(self, summary: str) -> None:
        """Report that the stage described by `summary` has started."""

    def start_step(self, step: str) -> None:
        """Report that the current stage has reached `step`."""

    def record_rows(self, count: int) -> None:
        """Record that `count` rows were copied, and sleep to stay within the rate limit. Thread-safe."""
        with self._lock:
            self.row_count += count
            now = time.monotonic()
            resume_time = self._resume_time = max(self._resume_time, now - 0.1) + (
                count / self._rate if self._rate else 0
            )
        time.sleep(max(0, resume_time - now))
