"""Reading and publishing the placement stored on the datanodes."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from shardsql.cluster.pool import ConnectionPool
from shardsql.error_codes import MISSING_OBJECT_CODES, UNREACHABLE_CODES
from shardsql.errors import ClusterError, Error, get_error_code
from shardsql.metadata import serialization
from shardsql.metadata.catalog import build_hex_literal, quote_ident
from shardsql.metadata.placement import Placement, build_meta_database_name
from shardsql.metadata.schema import Schema, Single
from shardsql.transport.connection import ServerConnection


class PlacementCopy(NamedTuple):
    """One datanode's copy of the placement."""

    cluster: str
    datanode: str
    placement: Placement


class PlacementStore:
    """Reads and publishes the stored placement, and keeps this process's copy up to date."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool

    def refresh(self) -> Placement:
        """Read the newest placement from the datanodes, use it, and return it."""
        return self._pool.state.update_placement(self.read_latest())

    def read_latest(self) -> Placement:
        """Return the newest placement: home's, or while home is down, the newest copy on the other datanodes."""
        latest = self._pool.placement
        for library in latest.broadcast_libraries:
            try:
                with self._pool.use_auxiliary(library.datanode) as connection:
                    copy = read_placement_copy(connection, self._pool.state.schema, latest.version)
                    if copy:  # A pooled connection outlives a cluster that is dropped and created again.
                        self._pool.check_identity(connection, copy[:2])
            except Error as error:
                if get_error_code(error) in UNREACHABLE_CODES or isinstance(error, ClusterError):
                    continue
                raise
            latest = copy.placement if copy else latest
            if library.datanode == latest.home:
                break
        return latest

    def publish(self, old: Placement, new: Placement) -> Placement:
        """Replace `old` with `new` by compare-and-set on the home datanode, then copy it to the others.

        Return `new` with its version.
        """
        if old.move and new.alteration:
            raise ClusterError(
                f"DDL must wait for an interrupted move ({old.move.summary});"
                " finish it with `shardsql apply`, or back out with `shardsql apply --abort`"
            )
        new = replace(new, version=old.version + 1)
        if not self._pool.execute(old.home, build_placement_update(new, f"version = {old.version}")).rowcount:
            raise ClusterError("another process changed the cluster meanwhile; try again")
        self.propagate(new)
        return new

    def propagate(self, placement: Placement) -> None:
        """Update every reachable datanode's copy to `placement`."""
        update = build_placement_update(placement, f"version < {placement.version}")
        for datanode in placement.datanodes:
            with suppress(Error):  # The maintenance thread retries.
                if (
                    self._pool.execute(datanode, f"SELECT version FROM {placement.meta_database}.placement").value
                    < placement.version
                ):
                    self._pool.execute(datanode, update)


def read_placement_copy(connection: ServerConnection, schema: Schema, after_version: int = -1) -> PlacementCopy | None:
    """Return the server's copy of the placement, or None unless it has one newer than `after_version`."""
    try:
        rows = connection.execute(
            f"SELECT cluster, datanode, document, format FROM"
            f" {quote_ident(build_meta_database_name(schema.name))}.placement"
            f" WHERE version > {after_version}"
        ).rows
    except Error as error:
        if get_error_code(error) in MISSING_OBJECT_CODES:
            return None
        raise
    return (
        PlacementCopy(rows[0][0], rows[0][1], serialization.deserialize_placement(rows[0][2], rows[0][3], schema.path))
        if rows
        else None
    )


def store_placement(connection: ServerConnection, placement: Placement) -> None:
    """Update one datanode's copy to `placement`, unless it is already as new."""
    connection.execute(build_placement_update(placement, f"version < {placement.version}"))


def build_placement_update(placement: Placement, condition: str) -> str:
    """Build the statement that stores `placement` where `condition` holds, and never in another cluster."""
    return (
        f"UPDATE {placement.meta_database}.placement SET format = {serialization.FORMAT},"
        f" version = {placement.version},"
        f" document = {build_hex_literal(serialization.serialize_placement(placement))}"
        f" WHERE id = 1 AND cluster = {build_hex_literal(placement.id)} AND {condition}"
    )


def list_schema_differences(schema: Schema, placement: Placement) -> list[str]:
    """Return the datanodes, rules and tables where `schema` differs from `placement`.

    New tables and rules need no `apply`, and are omitted.
    """
    differences = [f"datanode {name}" for name in sorted(set(schema.datanodes) ^ set(placement.datanodes))]
    differences += [f"rule {name}" for name, rule in schema.rules.items() if placement.rules.get(name, rule) != rule]
    differences += [
        f"table {name}"
        for name, table in placement.tables.items()
        if not table.owner and schema.tables.get(name, Single()) != table.layout
    ]
    return differences
