"""The reuse of idle connections, shared by the cluster's pool and by operations that need their own connections."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardsql.transport.connection import ServerConnection


class ConnectionCache:
    """The idle connections to each datanode. Threads may share it.

    `connect` opens a connection to a datanode and gives it its baseline settings. At most `max_idle` connections are
    kept for each datanode; None keeps all. Unless `replaces_disconnected`, a connection that the server has closed is
    handed out and fails, for callers that must notice a restart.
    """

    def __init__(
        self,
        connect: Callable[[str], ServerConnection],
        max_idle: int | None = None,
        replaces_disconnected: bool = False,
    ) -> None:
        self._connect, self._max_idle, self._replaces_disconnected = connect, max_idle, replaces_disconnected
        self._idle: defaultdict[str, deque[ServerConnection]] = defaultdict(deque)

    def has_idle(self, datanode: str) -> bool:
        return bool(self._idle[datanode])

    def acquire(self, datanode: str) -> ServerConnection:
        """Return the most recently released connection to `datanode`, or a new one."""
        idle = self._idle[datanode]
        with suppress(IndexError):
            connection = idle.pop()
            while self._replaces_disconnected and connection.is_disconnected():
                connection.close(send_quit=False)
                connection = idle.pop()
            return connection
        return self._connect(datanode)

    def release(self, connection: ServerConnection) -> None:
        """Keep `connection` for reuse, or close it if it is unusable or `max_idle` are already kept."""
        connection.on_wait = None
        idle = self._idle[connection.datanode]
        is_full = self._max_idle is not None and len(idle) >= self._max_idle
        if connection.closed or connection.has_pending_results or is_full:
            connection.close()
        else:
            idle.append(connection)

    @contextmanager
    def use(self, datanode: str) -> Iterator[ServerConnection]:
        """Acquire a connection to `datanode` for the block.

        On any exception it is closed, which releases its locks and transaction.
        """
        connection = self.acquire(datanode)
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        finally:
            self.release(connection)

    def close_idle_connections(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().close()
