"""The listening socket and the worker processes. A worker runs one thread per connection."""

import logging
import os
import resource
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from shardsql.cluster.cluster import open_cluster
from shardsql.error_codes import ER_CON_COUNT_ERROR
from shardsql.errors import SchemaError
from shardsql.metadata.schema import Schema
from shardsql.proxy.connection import ClientConnection
from shardsql.proxy.connection_slots import ConnectionSlots
from shardsql.proxy.protocol import responses
from shardsql.proxy.protocol.handshake import create_tls_context
from shardsql.proxy.worker_context import WorkerContext, read_server_info
from shardsql.transport.packets import frame_payload
from shardsql.transport.waiting import wait_until

log = logging.getLogger("shardsql.proxy")

_POLL_INTERVAL = 0.1
_BACKLOG = 1024
_ROLLBACK_TIMEOUT = 3
"""The seconds allowed for forcibly closed connections to roll back."""
_TOO_MANY_CONNECTIONS = frame_payload(
    responses.build_error(ER_CON_COUNT_ERROR, "Too many connections (proxy.max_connections)")
)


class ProxyServer:
    def __init__(self, schema: Schema, host: str, port: int) -> None:
        settings = schema.proxy
        if not settings.users:
            raise SchemaError(f"{schema.path} has no `proxy.users`; add `proxy: {{users: {{app: ${{PASSWORD}}}}}}`")
        if unprotected := [user for user, password in settings.users.items() if not password]:
            raise SchemaError(f"{schema.path}: the proxy user '{unprotected[0]}' has an empty password")
        tls = create_tls_context(settings)
        _raise_file_limit()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        cluster = open_cluster(schema.path, driver="relay")
        self._context = WorkerContext(
            cluster, settings, tls, ConnectionSlots(settings.max_connections), read_server_info(cluster)
        )
        self._stopping = False

    def serve_forever(self, worker_count: int, on_ready: Callable[[], None]) -> None:
        """Serve until SIGTERM or SIGINT, then wait for open transactions to end."""
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, self._request_stop)
        on_ready()
        if worker_count == 1:
            self._run_worker(parent_pid=None)
        else:
            self._supervise_workers(worker_count)

    def _request_stop(self, *_: object) -> None:
        self._stopping = True

    def _supervise_workers(self, worker_count: int) -> None:
        workers: set[int] = set()
        while not self._stopping:
            while len(workers) < worker_count:
                workers.add(self._fork_worker())
            time.sleep(_POLL_INTERVAL)
            for worker in [worker for worker in workers if os.waitpid(worker, os.WNOHANG)[0]]:
                workers.remove(worker)
                self._context.slots.release_worker_slots(worker)
                if not self._stopping:
                    log.warning("worker %d has ended; starting another", worker)
        self._listener.close()
        for worker in workers:
            os.kill(worker, signal.SIGTERM)
        for worker in workers:
            os.waitpid(worker, 0)

    def _fork_worker(self) -> int:
        parent = os.getpid()
        if worker := os.fork():
            return worker
        try:
            self._run_worker(parent)
        except BaseException:
            log.exception("worker %d failed", os.getpid())
            os._exit(1)
        os._exit(0)

    def _run_worker(self, parent_pid: int | None) -> None:
        context = self._context
        context.cluster.clients.add(self)  # Commits in doubt are finished even while no client is connected.
        context.cluster.start_maintenance_thread()
        connections: list[ClientConnection] = []
        next_check = 0.0
        while not self._stopping and parent_pid in (None, os.getppid()):
            if select.select([self._listener], [], [], _POLL_INTERVAL)[0]:
                self._accept_connection(connections)
            if (now := time.monotonic()) >= next_check:
                connections, next_check = (
                    [client for client in connections if client.enforce_timeouts(now)],
                    now + _POLL_INTERVAL,
                )
        self._listener.close()
        context.draining = True
        _wait_until_closed(connections, context.settings.drain_timeout)
        for connection in connections:
            connection.shutdown()
        _wait_until_closed(connections, _ROLLBACK_TIMEOUT)

    def _accept_connection(self, connections: list[ClientConnection]) -> None:
        try:
            sock, (host, port, *_) = self._listener.accept()
        except BlockingIOError, ConnectionError:  # Another worker accepted it, or the client disconnected.
            return
        except OSError as error:
            log.warning("cannot accept a connection: %s", error)
            time.sleep(_POLL_INTERVAL)
            return
        slot = self._context.slots.allocate_slot(f"{host}:{port}")
        if slot is None:
            with sock, suppress(OSError):
                sock.send(_TOO_MANY_CONNECTIONS)
            return
        connection = ClientConnection(sock, host, slot, self._context)
        try:
            threading.Thread(target=connection.serve_client, name=f"shardsql-client-{slot.id}", daemon=True).start()
        except RuntimeError as error:
            log.warning("cannot serve a connection: %s", error)
            connection.close()
        connections.append(connection)


def _wait_until_closed(connections: list[ClientConnection], timeout: float) -> None:
    def are_all_closed() -> bool:
        now = time.monotonic()
        return not [connection for connection in connections if connection.enforce_timeouts(now)]

    wait_until(are_all_closed, timeout, interval=_POLL_INTERVAL / 4)


def _raise_file_limit() -> None:
    """Raise the open file limit to its maximum.

    Each client needs one descriptor, plus one for each datanode that it uses.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
