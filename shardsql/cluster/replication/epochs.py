"""The stored record of a replicated datanode's current primary.

Replication copies the record to the replicas, and a few other datanodes keep a copy as witnesses. A primary that was
replaced while unreachable lacks the newest epoch, which identifies it as stale.
"""

import json
from dataclasses import dataclass

from shardsql.metadata.catalog import build_hex_literal
from shardsql.transport.connection import ServerConnection

EPOCHS_TABLE = "epochs (datanode VARCHAR(64) PRIMARY KEY, serial BIGINT NOT NULL, document TEXT NOT NULL)"


@dataclass(frozen=True, slots=True)
class Epoch:
    """One primary's term: its address and its semi-synchronous replication state."""

    number: int
    """Increases with each new primary."""
    server_id: int
    host: str
    port: int
    unix_socket: str | None
    revision: int = 0
    """Increases when the other fields change under the same primary."""
    durability_risk: str = ""
    """The reason that the primary may acknowledge commits that no replica has.

    It is stored because a dead primary can't be queried.
    """
    required_acks: int = 0
    """The number of replicas that each commit waits for; 0 without semi-synchronous replication."""
    ack_replica_count: int = 0
    """The number of replicas that may have acknowledged commits."""
    promotion_pending: bool = False
    """Whether the promotion has not yet made this primary writable."""

    @property
    def serial(self) -> int:
        return self.number << 32 | self.revision

    @property
    def is_risk_published(self) -> bool:
        """Whether every promotion will learn of the durability risk, and so need `--accept-data-loss`.

        The first record of a risk keeps a replica count. It is cleared once a quorum holds that record.
        """
        return bool(self.durability_risk) and not self.ack_replica_count

    @property
    def promotion_quorum(self) -> int:
        """The replicas that a promotion needs: enough to include one that has each commit, and to overlap a rival's."""
        return max(self.ack_replica_count - self.required_acks + 1, self.ack_replica_count // 2 + 1)


def _encode_epoch(epoch: Epoch) -> str:
    """Return the stored form of `epoch`. Its keys are part of the storage format."""
    return json.dumps(
        {
            "number": epoch.number,
            "server_id": epoch.server_id,
            "host": epoch.host,
            "port": epoch.port,
            "unix_socket": epoch.unix_socket,
            "revision": epoch.revision,
            "doubt": epoch.durability_risk,
            "acks": epoch.required_acks,
            "ackers": epoch.ack_replica_count,
            "unfinished": epoch.promotion_pending,
        }
    )


def _decode_epoch(document: str) -> Epoch:
    stored = json.loads(document)
    return Epoch(
        number=stored["number"],
        server_id=stored["server_id"],
        host=stored["host"],
        port=stored["port"],
        unix_socket=stored["unix_socket"],
        revision=stored["revision"],
        durability_risk=stored["doubt"],
        required_acks=stored["acks"],
        ack_replica_count=stored["ackers"],
        promotion_pending=stored["unfinished"],
    )


def read_epochs(connection: ServerConnection, meta: str) -> dict[str, Epoch]:
    """Return the epochs stored on the server, by datanode."""
    rows = connection.execute(f"SELECT datanode, document FROM {meta}.epochs").rows
    return {datanode: _decode_epoch(document) for datanode, document in rows}


def write_epoch(
    connection: ServerConnection,
    meta: str,
    datanode: str,
    epoch: Epoch,
    promoting: bool = False,
    max_serial: int | None = None,
) -> None:
    """Store `epoch`, unless the server's record is as new, or newer than `max_serial`.

    A privileged account could write on a replica, which only a promotion may.
    """
    document = build_hex_literal(_encode_epoch(epoch))
    is_older = f"serial <= {epoch.serial - 1 if max_serial is None else max_serial}"
    connection.execute(
        f"INSERT INTO {meta}.epochs SELECT {build_hex_literal(datanode)}, {epoch.serial}, {document} FROM DUAL"
        f" WHERE {int(promoting)} OR NOT @@read_only ON DUPLICATE KEY UPDATE"
        f" document = IF({is_older}, {document}, document), serial = IF({is_older}, {epoch.serial}, serial)"
    )
