"""A server's replication status, in a common form for MySQL and MariaDB."""

import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shardsql.cluster.replication import epochs
from shardsql.cluster.replication.epochs import Epoch
from shardsql.error_codes import ER_BAD_DB_ERROR, ER_NO_SUCH_TABLE, ER_SPECIFIC_ACCESS_DENIED_ERROR
from shardsql.errors import Error, get_error_code
from shardsql.metadata.catalog import build_hex_literal
from shardsql.transport.connection import ServerConnection

_MIN_ACK_TIMEOUT = 600
"""The shortest safe semi-synchronous timeout, in seconds.

After the timeout, a primary acknowledges commits without any replica.
"""


@dataclass(frozen=True, slots=True)
class GtidSet:
    """A set of transactions: intervals of sequence numbers for each MySQL server UUID or MariaDB domain."""

    text: str
    intervals: Mapping[str, tuple[tuple[int, int], ...]]

    @classmethod
    def parse(cls, text: str) -> GtidSet:
        by_origin: dict[str, list[tuple[int, int]]] = {}
        for part in filter(None, map(str.strip, text.split(","))):
            origin, *segments = part.split(":")
            if not segments:
                domain, _, last = origin.split("-")
                by_origin.setdefault(domain, []).append((1, int(last)))
            key = origin
            for segment in segments:
                if match := re.fullmatch(r"(\d+)(?:-(\d+))?", segment):
                    by_origin.setdefault(key, []).append((int(match[1]), int(match[2] or match[1])))
                else:
                    key = f"{origin}:{segment}"  # A tag.
        return cls(text, {key: _merge_intervals(intervals) for key, intervals in by_origin.items()})

    def is_superset(self, other: GtidSet, ignored_origins: Collection[str] = ()) -> bool:
        """Return whether this set contains every transaction of `other`, except those from `ignored_origins`."""
        return all(
            any(low <= first and last <= high for low, high in self.intervals.get(key, ()))
            for key, intervals in other.intervals.items()
            if key not in ignored_origins
            for first, last in intervals
        )

    def count_transactions(self) -> int:
        return sum(last - first + 1 for intervals in self.intervals.values() for first, last in intervals)


def _merge_intervals(intervals: list[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(intervals):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return tuple(merged)


@dataclass(frozen=True, slots=True)
class ReplicationSource:
    """The server that a replica replicates from, and the status of that replication."""

    host: str
    port: int
    server_id: int
    """The source's server id; 0 until the replica has connected to it."""
    receiver_state: Literal["Yes", "No", "Connecting"]
    is_applying: bool
    seconds_behind: float | None
    delay: int
    uses_gtid: bool
    user: str
    uses_tls: bool
    error: str


@dataclass(frozen=True, slots=True)
class SemiSync:
    """A server's semi-synchronous settings and status, keyed by their current MySQL names."""

    values: Mapping[str, str]
    names: Mapping[str, str]
    """The server's own name for each key of `values`."""

    @property
    def required_acks(self) -> int:
        enabled = self.values.get("source_enabled") == "ON"
        return int(self.values.get("source_wait_for_replica_count", 1)) if enabled else 0

    @property
    def client_count(self) -> int:
        return int(self.values.get("source_clients", 0))

    @property
    def is_acknowledging(self) -> bool:
        """Whether this server, as a replica, acknowledges what it receives."""
        return self.values.get("replica_status") == "ON"

    @property
    def acknowledged_count(self) -> int:
        """The commits since the server started that a replica acknowledged."""
        return int(self.values.get("source_yes_tx", 0))

    @property
    def unacknowledged_count(self) -> int:
        """The commits since the server started that ended their wait without an acknowledgement."""
        return int(self.values.get("source_no_tx", 0))

    @property
    def is_stalled(self) -> bool:
        """Whether commits are waiting for more replicas than are connected."""
        return self.values.get("source_status") == "ON" and self.client_count < self.required_acks

    @property
    def durability_risk(self) -> str:
        """The reason that the server may acknowledge commits that no replica has, or an empty string."""
        values, names = self.values, self.names
        if not self.required_acks:
            return "semi-synchronous replication is off"
        if values["source_status"] != "ON":
            return "semi-synchronous replication has fallen back to asynchronous"
        if int(values["source_timeout"]) < _MIN_ACK_TIMEOUT * 1000:
            return f"{names['source_timeout']} is under {_MIN_ACK_TIMEOUT * 1000}"
        if values["source_wait_no_replica"] != "ON":
            return f"{names['source_wait_no_replica']} is off"
        if values["source_wait_point"] != "AFTER_SYNC":  # Recovery could act on a decision that no replica has.
            return f"{names['source_wait_point']} is not AFTER_SYNC"
        return ""


@dataclass(frozen=True, slots=True)
class ServerState:
    """The result of one probe of a server."""

    probed_at: float
    """The time.monotonic() at the start of the probe. Every other field is at least this recent."""
    server_id: int
    origin: str
    """The key of a MySQL server's own transactions in a GtidSet."""
    read_only: bool
    is_promotable: bool
    """Whether it logs every transaction with its GTID, so that replicas could replicate from it."""
    applied: GtidSet
    received: GtidSet
    """The applied transactions, plus those still in the relay log."""
    source: ReplicationSource | None
    is_status_denied: bool
    """Whether the account lacks the privilege to read `source`."""
    semi_sync: SemiSync
    identity: tuple[str, str] | None
    """The cluster id and datanode name, once the server has a placement."""
    version: int
    epochs: Mapping[str, Epoch]

    def is_receiving_from(self, other: ServerState) -> bool:
        return (
            self.source is not None and self.source.receiver_state == "Yes" and self.source.server_id == other.server_id
        )


def _normalize_name(name: str) -> str:
    return name.lower().replace("master", "source").replace("slave", "replica")


def read_state(connection: ServerConnection, meta: str) -> ServerState:
    """Read the replication state of the server of `connection`. `meta` is the quoted metadata database."""
    probed_at = time.monotonic()
    if connection.flavor.is_mariadb:
        columns = "'', @@read_only, @@log_bin AND @@log_slave_updates, @@gtid_current_pos, @@gtid_slave_pos"
    else:
        columns = (
            "@@server_uuid, @@read_only OR @@innodb_read_only,"
            " @@log_bin AND @@log_slave_updates AND @@gtid_mode = 'ON', @@GLOBAL.gtid_executed, @@GLOBAL.gtid_executed"
        )
    server_id, origin, read_only, promotable, logged, replicated = connection.execute(
        f"SELECT @@server_id, {columns}"
    ).rows[0]
    status = _read_replica_status(connection)
    source = _parse_source(status) if status else None
    # MariaDB logs a replicated transaction a moment before readers can see it.
    applied = replicated if source and source.is_applying and read_only else logged
    relayed = (status.get("retrieved_gtid_set") or status.get("gtid_io_pos") or "") if status else ""
    identity, version, stored_epochs = _read_cluster_metadata(connection, meta)
    return ServerState(
        probed_at=probed_at,
        server_id=server_id,
        origin=origin,
        read_only=bool(read_only),
        is_promotable=bool(promotable),
        applied=GtidSet.parse(applied),
        received=GtidSet.parse(f"{applied},{relayed}"),
        source=source,
        is_status_denied=status is None,
        semi_sync=read_semi_sync(connection),
        identity=identity,
        version=version,
        epochs=stored_epochs,
    )


def _read_replica_status(connection: ServerConnection) -> dict[str, Any] | None:
    """Return the row of SHOW REPLICA STATUS: empty if the server is not a replica, or None if access is denied."""
    try:
        result = connection.execute("SHOW REPLICA STATUS")
    except Error as error:
        if get_error_code(error) == ER_SPECIFIC_ACCESS_DENIED_ERROR:
            return None
        raise
    names = [_normalize_name(field.name) for field in result.metadata.fields] if result.metadata else []
    return dict(zip(names, result.rows[0], strict=True)) if result.rows else {}


def _parse_source(status: Mapping[str, Any]) -> ReplicationSource:
    receiver = status["replica_io_running"]
    return ReplicationSource(
        host=status["source_host"],
        port=int(status["source_port"]),
        server_id=int(status["source_server_id"]),
        receiver_state=receiver if receiver in ("Yes", "No") else "Connecting",
        is_applying=status["replica_sql_running"] == "Yes",
        seconds_behind=status["seconds_behind_source"],
        delay=int(status["sql_delay"]),
        uses_gtid=bool(status.get("auto_position")) or status.get("using_gtid", "No") != "No",
        user=status["source_user"],
        uses_tls=status["source_ssl_allowed"] == "Yes",
        error=status["last_sql_error"] or status["last_io_error"],
    )


def _read_cluster_metadata(
    connection: ServerConnection, meta: str
) -> tuple[tuple[str, str] | None, int, dict[str, Epoch]]:
    try:
        for cluster, datanode, version in connection.execute(
            f"SELECT cluster, datanode, version FROM {meta}.placement"
        ).rows:
            if version:
                return (cluster, datanode), version, epochs.read_epochs(connection, meta)
    except Error as error:
        if get_error_code(error) not in (ER_BAD_DB_ERROR, ER_NO_SUCH_TABLE):
            raise
    return None, 0, {}


def read_semi_sync(connection: ServerConnection) -> SemiSync:
    rows = [*connection.execute(f"SHOW GLOBAL {kind} LIKE 'rpl_semi%'").rows for kind in ("VARIABLES", "STATUS")]
    names = {_normalize_name(name).removeprefix("rpl_semi_sync_"): name for name, _ in rows}
    return SemiSync({key: dict(rows)[name] for key, name in names.items()}, names)


def wait_for_position(connection: ServerConnection, position: str, timeout: float) -> bool:
    """Wait up to `timeout` seconds for the replica to apply the GTID set `position`, and return whether it has."""
    function = connection.flavor.gtid_wait_function
    if timeout or connection.flavor.is_mariadb:
        condition = f"{function}({build_hex_literal(position)}, {timeout}) = 0"
    else:  # To MySQL, 0 means for ever.
        condition = f"GTID_SUBSET({build_hex_literal(position)}, @@GLOBAL.gtid_executed)"
    return bool(connection.execute(f"SELECT {condition} LIMIT 1").value)
