"""State shared by all the connections of a worker."""

import ssl
import time
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from shardsql.bounded_cache import BoundedCache
from shardsql.cluster.cluster import Cluster
from shardsql.errors import Error
from shardsql.metadata.schema import ProxySettings
from shardsql.proxy.connection_slots import ConnectionSlots
from shardsql.transport.result import Field, ResultMetadata

_MAX_CACHE_BYTES = 2**23
CACHE_ENTRY_BYTES = 500
"""The estimated fixed size of a cache entry, in addition to the size of its text."""


class Collation(NamedTuple):
    name: str
    charset: str
    is_default: bool


@dataclass(frozen=True)
class ServerInfo:
    """The version, collations, variables and plugin functions of the datanodes' servers."""

    version: str
    collations: Mapping[int, Collation]
    variables: frozenset[str]
    plugin_functions: frozenset[str]
    """The uppercase names of plugin functions. They run native code in the server, and can do anything."""
    has_id_increment: bool
    """Whether the home datanode's auto_increment_increment is not 1."""


def read_server_info(cluster: Cluster) -> ServerInfo:
    """Query the home datanode of `cluster` for its ServerInfo."""
    with cluster.pool.use_auxiliary(cluster.placement.home) as connection:
        collations = connection.execute(
            "SELECT id, collation_name, character_set_name, is_default = 'Yes' FROM information_schema.collations"
        )
        variables = connection.execute("SHOW VARIABLES")
        functions = connection.execute(
            "SELECT plugin_name FROM information_schema.plugins WHERE plugin_type = 'FUNCTION' AND plugin_library > ''"
        ).rows
        version = connection.version
    udf_source = (
        "name FROM mysql.func"
        if connection.flavor.is_mariadb
        else "udf_name FROM performance_schema.user_defined_functions"
    )
    with suppress(Error):  # If the account can't read this, only FORBIDDEN_FUNCTIONS applies.
        functions = [*functions, *cluster.pool.execute(cluster.placement.home, f"SELECT {udf_source}").rows]
    return ServerInfo(
        version,
        {
            collation_id: Collation(name, charset, bool(default))
            for collation_id, name, charset, default in collations.rows
        },
        frozenset(name.lower() for name, _ in variables.rows),
        frozenset(name.upper() for (name,) in functions),
        ("auto_increment_increment", "1") not in variables.rows,
    )


def _create_cache[V]() -> BoundedCache[Hashable, V]:
    return BoundedCache(_MAX_CACHE_BYTES)


@dataclass(eq=False)
class WorkerContext:
    """The cluster, settings and caches of one worker process."""

    cluster: Cluster
    settings: ProxySettings
    tls: ssl.SSLContext | None
    slots: ConnectionSlots
    server_info: ServerInfo
    start_time: float = field(default_factory=time.monotonic)
    draining: bool = False
    authorized_fingerprints: BoundedCache[Hashable, bool] = field(default_factory=_create_cache)
    """The fingerprints of statements that go to the session unchanged."""
    framing_cache: BoundedCache[Hashable, tuple[ResultMetadata, bytes, bytes]] = field(default_factory=_create_cache)
    """The packets that precede and follow the rows of short results."""
    description_cache: BoundedCache[Hashable, tuple[Field, ...]] = field(default_factory=_create_cache)
