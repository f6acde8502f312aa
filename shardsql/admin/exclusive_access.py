"""Holds the cluster lock for the duration of a long administrative operation."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.locks import acquire_named_lock, get_cluster_lock_name
from shardsql.ddl.executor import DdlExecutor, open_ddl_executor
from shardsql.errors import ClusterError, Error
from shardsql.metadata.placement import Placement
from shardsql.transport.connection import ServerConnection

_LOCK_TIMEOUT = 5
"""In seconds. It is long enough for a server to notice that the previous holder has died."""
_HEARTBEAT_TIMEOUT = 15


@contextmanager
def acquire_cluster_lock(cluster: Cluster) -> Iterator[None]:
    """Hold the lock under which definitions and libraries change, after completing any unfinished DDL."""
    with open_ddl_executor(cluster, _LOCK_TIMEOUT) as executor:
        if cluster.placement.alteration:
            with closing(DdlExecutor(cluster, executor.model.connection, None)) as recovery_executor:
                recovery_executor.finish_alteration(resuming=True)
        with _run_heartbeat(executor.model.connection):
            yield


def lock_new_home(cluster: Cluster, new: Placement, stack: ExitStack) -> None:
    """Hold the cluster lock in `stack` on the home datanode of `new` too. A switch of homes needs it on both."""
    connection = stack.enter_context(closing(cluster.pool.connect_unverified(new.home)))
    if not acquire_named_lock(connection, get_cluster_lock_name(new), _LOCK_TIMEOUT):
        raise ClusterError(f"another process holds the cluster's lock on {new.home}")
    stack.enter_context(_run_heartbeat(connection))


@contextmanager
def _run_heartbeat(connection: ServerConnection) -> Iterator[None]:
    """Ping `connection` from a background thread, under a short wait_timeout.

    If this process freezes or its host fails, the server closes the connection, which releases its lock.
    """
    connection.execute(f"SET wait_timeout = {_HEARTBEAT_TIMEOUT}")
    done = threading.Event()

    def send_heartbeats() -> None:
        with suppress(Error):  # Without the lock, a router may cancel this move; its switch then fails.
            while not done.wait(_HEARTBEAT_TIMEOUT / 10):
                connection.execute("DO 0")

    thread = threading.Thread(target=send_heartbeats, name="shardsql-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
