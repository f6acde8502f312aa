"""One server of a replicated datanode, and its last observed state."""

import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from shardsql.cluster.connection_cache import ConnectionCache
from shardsql.cluster.replication.durability import PROBE_SETTINGS
from shardsql.cluster.replication.status import GtidSet, ServerState, read_state
from shardsql.error_codes import CR_CONN_HOST_ERROR, CR_SERVER_LOST
from shardsql.errors import Error, OperationalError, get_error_code
from shardsql.metadata.catalog import quote_ident
from shardsql.metadata.placement import build_meta_database_name
from shardsql.metadata.schema import Address, MemberPreference, Schema
from shardsql.transport.connection import ServerConnection
from shardsql.transport.waiting import run_blocking

PROBE_TIMEOUT = 1.0
"""The seconds to wait for a server's state. A slower server counts as unresponsive until it replies."""
_MAX_STATUS_CONNECTIONS = 8
_SMOOTHING_FACTOR = 0.3
"""The weight of the newest sample in the moving average of response times."""


class TimeoutConnection(ServerConnection):
    """A connection on which connecting and every statement time out after `timeout` seconds."""

    def __init__(self, schema: Schema, datanode: str, address: Address, timeout: float) -> None:
        super().__init__(datanode, address, replace(schema.timeouts, connect=timeout), driver=schema.driver)

    def _check_liveness(self, elapsed_seconds: float) -> None:
        if elapsed_seconds >= self.timeouts.connect:
            raise TimeoutError(f"no answer for {elapsed_seconds:g} s")


class Member:
    """A primary or replica server. All times are from time.monotonic()."""

    def __init__(self, schema: Schema, datanode: str, address: Address) -> None:
        self.datanode, self.address, self.preference = datanode, address, MemberPreference()
        self.key = f"{datanode}@{address}"
        self.state: ServerState | None = None
        """The last state read, or None while the server does not respond."""
        self.last_state: ServerState | None = None
        """Its last answer, which is kept while it does not answer."""
        self.lease_expiry = 0.0
        """Until this time no other member can have replaced it as the primary."""
        self.error: Error = self._build_timeout_error()
        """The reason that `state` is None."""
        self.has_failed_probe = False
        self.last_response_at = 0.0
        """When the server last responded, even with an error."""
        self.response_time = 0.0
        """The moving average of the round-trip time, in seconds."""
        self.fresh_as_of = 0.0
        """The server has applied everything that the primary had committed by this time."""
        self.catch_up_target: tuple[float, GtidSet] | None = None
        """A time and the primary's position at that time, which this server had not reached at the last probe."""
        self.is_excluded = False
        """Whether it failed a read, and serves no reads until it reaches `catch_up_target`."""
        self.lag: float | None = None
        self._last_lag: tuple[float, float] | None = None
        """The last time at which it was replicating, and its lag then."""
        self.readers: set[weakref.ref[object]] = set()
        """This process's connections that have an active statement or transaction on this server."""
        self._schema = schema
        self._idle_connections: list[ServerConnection] = []
        self._status_connections = ConnectionCache(
            lambda _: TimeoutConnection(schema, datanode, address, schema.timeouts.connect),
            _MAX_STATUS_CONNECTIONS,
            replaces_disconnected=True,
        )
        self._probe: tuple[threading.Thread, float] | None = None

    @property
    def is_hung(self) -> bool:
        return self.state is None and self._probe is not None and self._probe[0].is_alive()

    @property
    def is_unreachable(self) -> bool:
        return self.state is None and get_error_code(self.error) in (CR_CONN_HOST_ERROR, CR_SERVER_LOST)

    @property
    def may_have_restarted(self) -> bool:
        """Whether the connection on which it gave its last state is no longer known to be open."""
        try:  # Two threads can't poll one socket, and a lock could be held across a fork.
            connection = self._idle_connections.pop()
        except IndexError:
            return True
        is_closed = connection.is_disconnected()
        self._idle_connections.append(connection)
        return is_closed

    def read_unacknowledged_count(self) -> int:
        """Return how many commits on this MariaDB server have ended their wait without a replica's acknowledgement.

        It is read on a separate connection, because SHOW would clear the warnings of the caller's. The counter is
        global, but GLOBAL STATUS would add up every session's counters first.
        """
        with self._status_connections.use(self.datanode) as connection:
            return int(connection.execute("SHOW SESSION STATUS LIKE 'Rpl_semi_sync_master_no_tx'").rows[0][1])

    def count_active_readers(self) -> int:
        self.readers -= {reader for reader in tuple(self.readers) if reader() is None}
        return len(self.readers)

    def start_probe(self) -> tuple[threading.Thread, float]:
        """Start a thread that reads the server's state, unless one is running. Return the thread and its start time."""
        probe = self._probe
        if probe is None or not probe[0].is_alive():
            thread = threading.Thread(target=self._run_probe, name="shardsql-member", daemon=True)
            thread.start()
            probe = self._probe = thread, time.monotonic()
        return probe

    def _run_probe(self) -> None:
        try:
            self.state = self._read_state()
        except Error as error:
            self.mark_unavailable(error)
        if not self.is_unreachable:
            self.last_response_at = time.monotonic()

    def _read_state(self) -> ServerState:
        schema = self._schema
        connection = next(
            (connection for connection in self._take_idle_connections() if not connection.is_disconnected()), None
        )
        reconnects = connection is None
        if connection is None:
            self.fresh_as_of = 0.0  # It may have restarted, and lost its latest transactions.
            connection = TimeoutConnection(schema, self.datanode, self.address, schema.timeouts.connect)
        start_time = time.perf_counter()
        connection.execute("DO 0")
        elapsed = time.perf_counter() - start_time
        self.response_time += (elapsed - self.response_time) * _SMOOTHING_FACTOR if self.response_time else elapsed
        state = read_state(connection, quote_ident(build_meta_database_name(schema.name)))
        self.last_state = state
        if reconnects:
            self.lease_expiry = 0.0
        self._idle_connections.append(connection)
        return state

    def _take_idle_connections(self) -> list[ServerConnection]:
        connections = []
        with suppress(IndexError):
            while True:
                connections.append(self._idle_connections.pop())
        return connections

    def update_lag(self, state: ServerState, primary: ServerState | None) -> None:
        """Update `lag` from the server's `state` and the state of its `primary`.

        A server's own figure omits transactions that it has not received, so this also measures how long it takes to
        reach a position that the primary had.
        """
        now, target = time.monotonic(), self.catch_up_target
        if target is None or self._has_reached(state, *target):
            self.is_excluded, target = False, None
            if primary and not self._has_reached(state, primary.probed_at, primary.applied):
                target = primary.probed_at, primary.applied
            self.catch_up_target = target
        source = state.source
        if source and source.receiver_state == "Yes" and source.seconds_behind is not None:
            self._last_lag = now, max(source.seconds_behind, now - target[0] if target else 0)
        if self._last_lag:
            self.lag = self._last_lag[1] + now - self._last_lag[0]

    def _has_reached(self, state: ServerState, timestamp: float, position: GtidSet) -> bool:
        if reached := state.applied.is_superset(position):
            self.fresh_as_of = max(self.fresh_as_of, timestamp)
        return reached

    def mark_unavailable(self, error: Error | None = None) -> None:
        self.error, self.state, self.has_failed_probe = error or self._build_timeout_error(), None, True

    def close(self) -> None:
        self._status_connections.close_idle_connections()
        for connection in self._take_idle_connections():
            connection.close()

    def _build_timeout_error(self) -> Error:
        return OperationalError(CR_CONN_HOST_ERROR, f"datanode {self.datanode} ({self.address}): no answer")


@contextmanager
def open_probe_connection(schema: Schema, datanode: str, address: Address) -> Iterator[ServerConnection]:
    """Open a connection for a small write that gives up, on the server too, when commits are stalled."""
    with closing(TimeoutConnection(schema, datanode, address, PROBE_TIMEOUT)) as connection:
        connection.execute("SET " + ", ".join(f"{name} = {value}" for name, value in PROBE_SETTINGS.items()))
        yield connection


def probe_members(members: Iterable[Member]) -> None:
    """Probe `members` concurrently. Only the first probe of an unresponsive member gets the full timeout."""
    probes = [(member, member.is_unreachable and member.has_failed_probe, *member.start_probe()) for member in members]

    def wait_for_probes() -> None:
        for member, was_unreachable, thread, start_time in probes:
            timeout = PROBE_TIMEOUT / 4 if was_unreachable else PROBE_TIMEOUT
            thread.join(max(0.0, start_time + timeout - time.monotonic()))
            if thread.is_alive():
                member.mark_unavailable()

    run_blocking(wait_for_probes)
