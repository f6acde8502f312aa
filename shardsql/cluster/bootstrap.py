"""Opening a cluster, creating it on empty servers, and checking and preparing a server to become a datanode."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace

from shardsql.cluster.introspection import list_tables
from shardsql.cluster.locks import acquire_named_lock, generate_token
from shardsql.cluster.placement_store import PlacementCopy, build_placement_update, read_placement_copy
from shardsql.cluster.pool import ConnectionPool
from shardsql.cluster.replication import epochs
from shardsql.cluster.server_properties import ServerProperties, read_server_properties
from shardsql.errors import ClusterError, Error
from shardsql.metadata import serialization
from shardsql.metadata.catalog import build_hex_literal, quote_ident
from shardsql.metadata.placement import Placement, get_initial_databases
from shardsql.metadata.schema import Address, Schema, Sharded
from shardsql.transport.connection import ServerConnection
from shardsql.transport.waiting import map_in_parallel

_META_TABLES = (
    (
        "placement (id TINYINT PRIMARY KEY, format INT NOT NULL, cluster CHAR(16) NOT NULL,"
        " datanode VARCHAR(64) NOT NULL, version BIGINT NOT NULL, document LONGTEXT NOT NULL)"
    ),
    "decisions (xid VARBINARY(64) PRIMARY KEY, vetoed BOOL NOT NULL DEFAULT FALSE)",
    "counters (counter BIGINT PRIMARY KEY, next_id DECIMAL(20) NOT NULL, explicit_id DECIMAL(20) NOT NULL DEFAULT 0)",
    "workers (counter BIGINT, worker SMALLINT, leased_until BIGINT NOT NULL, PRIMARY KEY (counter, worker))",
    epochs.EPOCHS_TABLE,
)


def load_placement(pool: ConnectionPool) -> None:
    """Read the server properties and the placement into `pool.state`. Create the cluster if all datanodes are empty."""
    with ExitStack() as stack:
        attempts = map_in_parallel(lambda name: _try_connect(pool, name), list(pool.state.schema.datanodes))
        connections = [stack.enter_context(closing(c)) for c in attempts if isinstance(c, ServerConnection)]
        failures = [failure for failure in attempts if isinstance(failure, Error)]
        if not connections:
            raise failures[0]
        pool.state.set_server_properties(read_server_properties(connections[0]))
        check_lowercase_names(pool.state.schema, pool.server_properties)
        copies = {c: read_placement_copy(c, pool.state.schema) for c in connections}
        if not _select_newest(copies.values()):
            if failures:
                raise failures[0]
            _create_cluster(pool, connections)
        # A copy read before another process finished creating the cluster would look like an emptied datanode.
        copies = {c: read_placement_copy(c, pool.state.schema) if not copy or not copy.placement.version else copy
                  for c, copy in copies.items()}  # fmt: skip
        newest = _select_newest(copies.values())
        assert newest is not None
        pool.state.update_placement(newest)
        if home := next((c for c in connections[1:] if c.datanode == newest.home), None):
            pool.state.set_server_properties(read_server_properties(home))
        pool.server_properties.max_packet = min(c.execute("SELECT @@max_allowed_packet").value for c in connections)
        for c, copy in copies.items():
            if c.datanode in newest.datanodes or (copy and copy.datanode in newest.datanodes):
                pool.check_identity(c, copy and copy[:2])


def _try_connect(pool: ConnectionPool, datanode: str) -> ServerConnection | Error:
    try:
        return pool.connect_unverified(datanode)
    except Error as error:
        return error


def _select_newest(copies: Iterable[PlacementCopy | None]) -> Placement | None:
    finished = [copy.placement for copy in copies if copy and copy.placement.version]
    return max(finished, key=lambda placement: placement.version, default=None)


def get_storable_address(schema: Schema, datanode: str) -> Address | None:
    """Return the address of `datanode` without credentials, or None if it is embedded."""
    primary = schema.datanodes[datanode].primary
    return (
        Address(primary.host, primary.port, unix_socket=primary.unix_socket) if isinstance(primary, Address) else None
    )


def _create_cluster(pool: ConnectionPool, connections: list[ServerConnection]) -> None:
    """Create the cluster on empty datanodes.

    Version 0 is stored everywhere first, so a datanode with no copy has lost its data if another has version 1.
    """
    schema = pool.state.schema
    check_distinct_servers(connections, schema.name)
    for connection in sorted(connections, key=lambda connection: connection.datanode):
        if not acquire_named_lock(connection, f"{schema.name}:create", 300):
            raise ClusterError(f"another process has been creating cluster '{schema.name}' for five minutes")
    if _select_newest(read_placement_copy(connection, schema) for connection in connections):
        return
    for connection in connections:
        check_database_empty(connection, schema.name)
        check_case_folding(connection, pool.server_properties)
    collation = connections[0].execute("SELECT @@collation_server").value
    placement = Placement(
        name=schema.name,
        id=generate_token(),
        version=0,
        home=connections[0].datanode,
        datanodes={name: get_storable_address(schema, name) for name in schema.datanodes},
        collation=collation,
        rules=schema.rules,
        databases={name: get_initial_databases(schema, name) for name in schema.rules},
        layouts=schema.tables,
        awaits_adoption=any(
            _has_tables_to_adopt(connection, schema, connection is connections[0]) for connection in connections
        ),
    )
    pool.state.update_placement(placement)
    for connection in connections:
        pool.check_identity(connection, (placement.id, connection.datanode))
    map_in_parallel(lambda connection: prepare_datanode(connection, placement), connections)
    for connection in connections:
        connection.execute(build_placement_update(replace(placement, version=1), "version = 0"))


def _has_tables_to_adopt(connection: ServerConnection, schema: Schema, is_home: bool) -> bool:
    names = [schema.adopt_from] if is_home and schema.adopt_from else []
    for rule, databases in schema.databases.items():
        locations = zip(schema.rules[rule].libraries, databases, strict=True)
        names += [database for datanode, database in locations if datanode == connection.datanode]
    return any(list_tables(connection, database) for database in dict.fromkeys(names))


def check_distinct_servers(connections: list[ServerConnection], name: str) -> None:
    """Raise ClusterError if two of `connections` reach the same server."""
    lock = f"{name}:{generate_token()}"
    for connection in connections:
        if not acquire_named_lock(connection, lock, 0):
            raise ClusterError(
                f"datanode {connection.datanode} ({connection.address}) is the same server as another datanode"
            )


def check_database_empty(connection: ServerConnection, name: str) -> None:
    """Raise ClusterError if the server already has tables in the database `name`."""
    if connection.execute(f"SELECT 1 FROM information_schema.tables WHERE table_schema = '{name}' LIMIT 1").rows:
        raise ClusterError(
            f"datanode {connection.datanode} ({connection.address}) already has a database '{name}' with tables"
            f" that shardsql"
            " did not create; give the cluster another name"
        )


def check_case_folding(connection: ServerConnection, properties: ServerProperties) -> None:
    """Raise ClusterError if the server's lower_case_table_names differs from that in `properties`."""
    if read_server_properties(connection).folds_table_names != properties.folds_table_names:
        raise ClusterError(
            f"datanode {connection.datanode} ({connection.address}) differs from the others in lower_case_table_names;"
            " make them the same"
        )


def check_lowercase_names(schema: Schema, properties: ServerProperties) -> None:
    """Raise ClusterError if `schema` has uppercase names and the servers fold case.

    Its names are compared with the lowercase ones that the servers report.
    """
    if not properties.folds_table_names:
        return
    names = [schema.name, schema.adopt_from or "", *schema.rules, *schema.tables]
    names += [*databases for databases in schema.databases.values()]
    splits = (layout.split for layout in schema.tables.values() if isinstance(layout, Sharded))
    names += [*split.rule.libraries for split in splits if split]
    if invalid := list(dict.fromkeys(name for name in names if name != name.lower())):
        raise ClusterError(
            f"the datanodes have lower_case_table_names set, so {schema.path} must name the cluster, rules, tables"
            f" and databases in lower case; change {', '.join(invalid[:10])}{' and more' if invalid[10:] else ''}"
        )


def build_create_database(placement: Placement, database: str) -> str:
    return f"CREATE DATABASE IF NOT EXISTS {quote_ident(database)} COLLATE {placement.collation}"


def prepare_datanode(connection: ServerConnection, placement: Placement) -> None:
    """Create shardsql's own tables and the datanode's libraries, and store the placement there."""
    libraries = [*rule for rule in placement.libraries.values()]
    databases = [
        placement.name,
        placement.model_database,
        *(db for datanode, db in libraries if datanode == connection.datanode),
    ]
    statements = [
        f"CREATE DATABASE IF NOT EXISTS {placement.meta_database} CHARACTER SET utf8mb4",
        *(f"CREATE TABLE IF NOT EXISTS {placement.meta_database}.{table} ENGINE=InnoDB" for table in _META_TABLES),
        (
            f"REPLACE INTO {placement.meta_database}.placement VALUES (1, {serialization.FORMAT}, '{placement.id}',"
            f" {build_hex_literal(connection.datanode)}, {placement.version},"
            f" {build_hex_literal(serialization.serialize_placement(placement))})"
        ),
        *(build_create_database(placement, database) for database in databases),
    ]
    connection.execute(";".join(statements))
