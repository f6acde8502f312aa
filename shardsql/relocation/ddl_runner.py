"""Runs the physical DDL of both moves and DDL statements, so that it blocks applications only briefly.

While DDL waits for a table's metadata lock, every other statement on that table queues behind it. The smallest
lock_wait_timeout is one second, so a watchdog cancels the DDL sooner, and it is retried after a pause.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from shardsql.error_codes import ER_LOCK_DEADLOCK, ER_LOCK_WAIT_TIMEOUT, ER_QUERY_INTERRUPTED
from shardsql.errors import Error, get_error_code
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result
from shardsql.transport.waiting import sleep

INITIAL_LOCK_TIMEOUT = 0.1
_MAX_LOCK_TIMEOUT = 0.8
_POLL_INTERVAL = 0.02
_MAX_DISCARDED_SECONDS = 1.0
"""A statement that has worked for longer is left to its lock_wait_timeout, since cancelling it discards that work."""
LOCK_CONFLICT_CODES = (ER_LOCK_WAIT_TIMEOUT, ER_LOCK_DEADLOCK)

Monitor = Callable[[str], Result]
"""A function that executes SQL on another connection to the same server. It is called from another thread."""


def try_ddl(connection: ServerConnection, sql: str, lock_timeout: float, monitor: Monitor) -> bool:
    """Execute the DDL `sql`. Cancel it and return False if it waits for a lock for `lock_timeout` seconds."""
    watchdog = _Watchdog(connection, lock_timeout, monitor)
    watchdog.start()
    try:
        connection.execute(sql)
    except Error as error:
        code = get_error_code(error)
        if code in LOCK_CONFLICT_CODES or (code == ER_QUERY_INTERRUPTED and watchdog.has_cancelled):
            return False
        raise
    finally:
        watchdog.stop()
    return True


def retry_with_backoff(attempt: Callable[[float], bool], timeout: float) -> bool:
    """Call `attempt` until it returns True, and return False if `timeout` seconds pass first.

    `attempt` receives the number of seconds for which it may block applications. They catch up in the pauses.
    """
    start_time = time.monotonic()
    while True:
        elapsed = time.monotonic() - start_time
        # If transactions always outlast the initial lock timeout, only a longer timeout can succeed.
        if attempt(min(INITIAL_LOCK_TIMEOUT * (1 + math.sqrt(elapsed) / 2), _MAX_LOCK_TIMEOUT)):
            return True
        remaining = start_time + timeout - time.monotonic()
        if remaining < 0:
            return False
        sleep(min(0.1 + elapsed / 20, 3, remaining))


class _Watchdog(threading.Thread):
    """Kills the statement on `connection` once it has been waiting for a lock for `lock_timeout` seconds."""

    def __init__(self, connection: ServerConnection, lock_timeout: float, monitor: Monitor) -> None:
        super().__init__(name="shardsql-ddl-watchdog", daemon=True)
        self._lock_timeout, self._monitor = lock_timeout, monitor
        self._state_query = (
            "SELECT 1 FROM information_schema.processlist"
            f" WHERE id = {connection.id} AND state LIKE 'Waiting for %lock'"
        )
        self._kill_statement = connection.flavor.build_kill_statement("QUERY", connection.id)
        self._stop_event = threading.Event()
        self.has_cancelled = False

    def run(self) -> None:
        start_time = last_active_time = time.monotonic()
        interval = self._lock_timeout
        with suppress(Error):  # The statement's own lock_wait_timeout ends it, if later.
            while not self._stop_event.wait(interval) and last_active_time - start_time < _MAX_DISCARDED_SECONDS:
                if not self._monitor(self._state_query).rows:
                    last_active_time = time.monotonic()
                elif time.monotonic() - last_active_time >= self._lock_timeout:
                    self.has_cancelled = True
                    self._monitor(self._kill_statement)
                interval = _POLL_INTERVAL

    def stop(self) -> None:
        """Wait for the thread to end, so that a late KILL can't reach the connection's next statement."""
        self._stop_event.set()
        self.join()
