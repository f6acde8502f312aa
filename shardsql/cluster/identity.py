"""Verifying that a connection has reached the server that the cluster expects."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardsql.cluster.server_properties import configure_connection
from shardsql.cluster.state import ClusterState
from shardsql.errors import ClusterError
from shardsql.metadata.catalog import quote_ident
from shardsql.metadata.placement import build_meta_database_name
from shardsql.transport.connection import ServerConnection


def build_identity_query(cluster_name: str) -> str:
    return f"SELECT cluster, datanode FROM {quote_ident(build_meta_database_name(cluster_name))}.placement"


def check_identity(state: ClusterState, connection: ServerConnection, identity: tuple[str, ...] | None) -> None:
    """Raise ClusterError unless `identity`, a (cluster id, datanode) row, is the expected one for `connection`."""
    server = f"datanode {connection.datanode} ({connection.address})"
    if identity is None:
        raise build_empty_datanode_error(state.schema.name, connection.datanode)
    if identity[0] != state.placement.id:
        raise ClusterError(f"{server} holds another cluster that is also named '{state.schema.name}'; check its URL")
    if identity[1] != connection.datanode:
        raise ClusterError(f"{server} is the server that the cluster knows as {identity[1]}; check its URL")
    if connection.flavor is not state.server_properties.flavor:
        raise ClusterError(f"{server} is not the same kind of server as the others; use MySQL or MariaDB throughout")


def build_empty_datanode_error(cluster_name: str, datanode: str) -> ClusterError:
    return ClusterError(
        f"datanode {datanode} should hold a part of cluster '{cluster_name}' but is empty;"
        " check its URL, or restore it from a backup"
    )


def initialize_connection(state: ClusterState, connection: ServerConnection, identity_query: str) -> tuple[str, ...]:
    """Set the variables of a new `connection`, verify its server with `identity_query`, and return that query's row."""
    identity = configure_connection(connection, state.server_properties, identity_query)
    check_identity(state, connection, identity)
    assert identity is not None
    return identity


@contextmanager
def close_on_error[C: ServerConnection](connection: C) -> Iterator[C]:
    """Close `connection` if the block raises."""
    try:
        yield connection
    except BaseException:
        connection.close()
        raise
