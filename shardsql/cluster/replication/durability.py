"""Proving that what a primary shows has reached its semi-synchronous replicas.

A primary can show a commit that no replica has: after a restart, which commits whatever is in the binary log, and on
MariaDB after a hard KILL, which ends the wait for a replica. The binary log is sent in order, so one new write that is
acknowledged covers every commit before it.
"""

import time

from shardsql.cluster.replication.status import read_semi_sync
from shardsql.error_codes import CR_SERVER_LOST
from shardsql.errors import OperationalError
from shardsql.metadata.catalog import build_hex_literal
from shardsql.transport.connection import ServerConnection

PROBE_SETTINGS = {"lock_wait_timeout": "2", "innodb_lock_wait_timeout": "1"}
"""Required on the connection of `confirm_replication`, so that only one probe at a time waits for an absent replica."""
_PROBE_TIMEOUT = 1.0


def confirm_replication(connection: ServerConnection, meta: str) -> None:
    """Raise unless replicas have every commit that `connection` has seen so far.

    An asynchronous primary passes: it is never replaced without `--accept-data-loss`.
    """
    before = read_semi_sync(connection)
    if before.durability_risk:
        return
    if not before.is_stalled:
        _write_probe(connection, meta)
        if read_semi_sync(connection).unacknowledged_count == before.unacknowledged_count:
            return
    raise OperationalError(
        CR_SERVER_LOST,
        f"datanode {connection.datanode} ({connection.address}): no replica has acknowledged its latest commits",
    )


def _write_probe(connection: ServerConnection, meta: str) -> None:
    """Commit a transaction that is logged and changes nothing."""
    deadline = time.monotonic() + _PROBE_TIMEOUT

    def check_deadline(_: ServerConnection) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"no replica acknowledged a write in {_PROBE_TIMEOUT:g} s")

    row = f"WHERE datanode = {build_hex_literal(connection.datanode)} AND NOT @@read_only"
    updates = [f"UPDATE {meta}.epochs SET serial = serial {step} {row}" for step in ("+ 1", "- 1")]
    previous, connection.on_wait = connection.on_wait, check_deadline
    try:
        connection.execute(f"BEGIN;{';'.join(updates)}\n;COMMIT")
    finally:
        connection.on_wait = previous


def is_waiting_for_replica(connection: ServerConnection, connection_id: int) -> bool:
    """Return whether `connection_id` has been in a commit for over a second while commits wait for a replica.

    Only the leader of a commit group shows the wait itself.
    """
    sessions = "SELECT 1 FROM information_schema.processlist WHERE"
    return bool(
        connection.execute(
            f"{sessions} id = {connection_id} AND time > 1 AND LOWER(state) REGEXP 'semi-sync|commit|binlog'"
            f" AND EXISTS ({sessions} state LIKE '%semi-sync ACK%')"
        ).rows
    )
