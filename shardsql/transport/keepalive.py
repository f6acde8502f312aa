"""The thread that keeps `wait_timeout` from closing a connection whose owner is busy on other connections."""

import math
import os
import threading
import time
import weakref
from typing import Protocol

_TICK_SECONDS = 0.25
"""A quarter of the lowest wait_timeout that a server accepts."""
PINGS_PER_TIMEOUT = 8
TIMEOUT_NAMES = (
    "wait_timeout",
    "idle_transaction_timeout",
    "idle_readonly_transaction_timeout",
    "idle_write_transaction_timeout",
)
"""The variables that close an idle connection. MySQL has only the first."""

ping_lock = threading.RLock()
"""Held while a connection is pinged, so that its socket is not closed, nor the process forked, at that moment."""


class Activity:
    """When a logical connection was last in use. Its server connections are pinged only if not pinged since."""

    __slots__ = ("until",)

    def __init__(self) -> None:
        self.until = 0.0
        """By time.monotonic(). Infinite while a call is in progress."""


ALWAYS_ACTIVE = Activity()
"""For a connection that belongs to no logical connection, and is needed until it is closed."""
ALWAYS_ACTIVE.until = math.inf


class Pingable(Protocol):
    closed: bool

    def ping_if_due(self, now: float) -> None: ...


_connections: weakref.WeakSet[Pingable] = weakref.WeakSet()
_thread: threading.Thread | None = None


def build_timeout_query(mariadb: bool) -> str:
    """Return the query for the idle timeouts of a connection, in seconds. A timeout of 0 is disabled."""
    names = TIMEOUT_NAMES if mariadb else TIMEOUT_NAMES[:1]
    return f"SELECT {', '.join(f'@@{name}' for name in names)} LIMIT 1"


def register_connection(connection: Pingable) -> None:
    """Call `connection.ping_if_due` at every tick until the connection is closed or garbage collected."""
    global _thread  # noqa: PLW0603
    with ping_lock:
        _connections.add(connection)
        if _thread is None or not _thread.is_alive():
            _thread = threading.Thread(target=_run_ticks, name="shardsql-keepalive", daemon=True)
            _thread.start()


def _run_ticks() -> None:
    global _thread  # noqa: PLW0603
    while True:
        time.sleep(_TICK_SECONDS)
        _ping_connections()
        with ping_lock:
            if not _connections:
                _thread = None
                return


def _ping_connections() -> None:
    now = time.monotonic()
    for connection in list(_connections):
        if connection.closed:
            _connections.discard(connection)
        else:
            connection.ping_if_due(now)


os.register_at_fork(before=ping_lock.acquire, after_in_parent=ping_lock.release, after_in_child=ping_lock.release)
