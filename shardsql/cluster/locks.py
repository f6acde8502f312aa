"""Named locks on the servers, which exclude other processes. A server releases them when the connection closes."""

import os

from shardsql.metadata.catalog import build_hex_literal
from shardsql.metadata.placement import Placement
from shardsql.transport.connection import ServerConnection


def acquire_named_lock(connection: ServerConnection, name: str, timeout: float) -> bool:
    """Wait up to `timeout` seconds for the lock `name`, and return whether it was acquired."""
    return bool(connection.execute(f"SELECT GET_LOCK({build_hex_literal(name)}, {timeout})").value)


def release_named_lock(connection: ServerConnection, name: str) -> None:
    connection.execute(build_release_statement(name))


def build_release_statement(name: str) -> str:
    return f"DO RELEASE_LOCK({build_hex_literal(name)})"


def find_lock_holder(connection: ServerConnection, name: str) -> int | None:
    """Return the id of the connection that holds the lock `name` on the server of `connection`, or None."""
    holder: int | None = connection.execute(build_holder_query(name)).value
    return holder


def build_holder_query(*names: str) -> str:
    """Return a query whose one row has, for each of `names`, the id of the connection that holds it, or NULL."""
    return "SELECT " + ", ".join(f"IS_USED_LOCK({build_hex_literal(name)})" for name in names)


def get_cluster_lock_name(placement: Placement) -> str:
    """Return the name of the lock, on the home datanode, under which definitions and libraries change."""
    return f"{placement.name}:change"


def generate_token() -> str:
    """Return 16 random hexadecimal digits, to make a name or an id unique."""
    return os.urandom(8).hex()
