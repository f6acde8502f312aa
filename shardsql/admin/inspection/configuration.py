"""Checks the settings and privileges of the servers that a schema file names, and the cost of each table's keys."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from shardsql.admin.inspection.privileges import find_missing_router_privileges, try_statement
from shardsql.cluster import bootstrap, placement_store
from shardsql.cluster.cluster import open_cluster
from shardsql.cluster.pool import ConnectionPool
from shardsql.cluster.server_properties import ServerProperties, configure_connection, read_server_properties
from shardsql.cluster.state import ClusterState
from shardsql.cluster.xa import deadlocks
from shardsql.error_codes import UNREACHABLE_CODES
from shardsql.errors import Error, get_error_code
from shardsql.metadata.catalog import ForeignKey, Table, quote_ident
from shardsql.metadata.placement import Placement, build_meta_database_name
from shardsql.metadata.schema import Address, Schema
from shardsql.transport.connection import ServerConnection
from shardsql.transport.waiting import map_in_parallel

Level = Literal["ok", "cost", "warning", "error"]
_REQUIRED_EQUAL_SETTINGS = {
    "kind of server": "IF(@@version LIKE '%MariaDB%', 'MariaDB', 'MySQL')",
    "lower_case_table_names": "@@lower_case_table_names",
}
_RECOMMENDED_EQUAL_SETTINGS = {"version": "SUBSTRING_INDEX(@@version, '.', 2)"}
_GLOBAL_ONLY_SETTINGS = (
    "collation_server", "default_table_encryption", "innodb_default_row_format", "innodb_file_per_table",
    "innodb_ft_max_token_size", "innodb_ft_min_token_size", "innodb_native_foreign_keys", "innodb_page_size",
    "innodb_rollback_on_timeout", "innodb_snapshot_isolation", "innodb_strict_mode", "max_allowed_packet",
    "sql_generate_invisible_primary_key", "sql_require_primary_key",
)  # fmt: skip
"""Settings that shardsql can't make uniform. Those that a server lacks are skipped."""
_MIN_PACKET_BYTES = 2**20
_MAX_CLOCK_SKEW = 2


@dataclass
class Finding:
    """The result of one check on `subject`, which is a server, a setting, a key or the cluster."""

    level: Level
    subject: str
    message: str | Error


@dataclass
class _ServerResult:
    """The findings and settings of one server."""

    name: str
    findings: list[Finding] = field(default_factory=list)
    settings: dict[str, object] = field(default_factory=dict)
    clock_offset: float | None = None
    has_cluster: bool = False
    properties: ServerProperties | None = None
    address: Address | None = None

    def add_finding(self, level: Level, message: str | Error) -> None:
        self.findings.append(Finding(level, self.name, message))


def check_configuration(schema: Schema) -> list[Finding]:
    """Check every server that `schema` names and, if the cluster exists, its placement. It is not created."""
    results = map_in_parallel(lambda name: _check_datanode(schema, name), list(schema.datanodes))
    replicas = [(result.name, address) for result in results for address in _get_other_members(schema, result)]
    servers = [*results, *map_in_parallel(lambda member: _check_replica(schema, *member), replicas)]
    reachable = [result for result in servers if result.settings]
    return [
        *(finding for result in servers for finding in result.findings),
        *_compare_settings(reachable),
        *_check_settings_accepted(schema, reachable),
        *_check_cluster(schema, results),
    ]


def _check_datanode(schema: Schema, name: str) -> _ServerResult:
    result = _ServerResult(name)
    try:
        with closing(ConnectionPool(ClusterState(schema)).connect_unverified(name)) as connection:
            address = connection.address if schema.datanodes[name].replicas else schema.datanodes[name].primary
            bootstrap.check_lowercase_names(schema, _read_settings(connection, result, address))
            _check_privileges(connection, schema.name, result)
            result.has_cluster = try_statement(
                connection, f"SELECT 1 FROM {quote_ident(build_meta_database_name(schema.name))}.placement"
            )
            if not result.has_cluster:
                bootstrap.check_database_empty(connection, schema.name)
    except Error as error:
        result.add_finding("error", error)
    return result


def _get_other_members(schema: Schema, result: _ServerResult) -> list[Address]:
    """Return the addresses of a datanode's servers, except the checked one, which after a failover may be any."""
    datanode = schema.datanodes[result.name]
    if not datanode.replicas or not isinstance(datanode.primary, Address):
        return []
    members = [datanode.primary, *datanode.replicas]
    return [address for address in members if str(address) != str(result.address or datanode.primary)]


def _check_replica(schema: Schema, datanode: str, address: Address) -> _ServerResult:
    """Read the settings of the replica at `address`, without writing. An unreachable one is only a warning."""
    result = _ServerResult(f"{datanode}@{address}")
    try:
        with closing(ServerConnection(datanode, address, schema.timeouts, driver=schema.driver)) as connection:
            configure_connection(connection, None)
            _read_settings(connection, result, address)
    except Error as error:
        result.add_finding("warning" if get_error_code(error) in UNREACHABLE_CODES else "error", error)
    return result


def _read_settings(connection: ServerConnection, result: _ServerResult, location: object) -> ServerProperties:
    properties, expressions = read_server_properties(connection), _REQUIRED_EQUAL_SETTINGS | _RECOMMENDED_EQUAL_SETTINGS
    version, flush_policy, *values = connection.execute(
        f"SELECT @@version, @@innodb_flush_log_at_trx_commit, {', '.join(expressions.values())}"
    ).rows[0]
    variables = (
        properties.connection_defaults | properties.session_defaults | {"transaction_isolation": properties.isolation}
    )
    variables = {name: value.strip("'") for name, value in variables.items()}
    if properties.is_utc:
        variables["time_zone"] = "UTC"
    elif variables["time_zone"] == "SYSTEM":
        variables["time_zone"] = f"SYSTEM, with UTC offsets {properties.system_offsets} minutes"
    global_rows = connection.execute(f"SHOW GLOBAL VARIABLES WHERE variable_name IN {_GLOBAL_ONLY_SETTINGS}").rows
    result.settings = dict(zip(expressions, values, strict=True)) | variables | {row[0]: row[1] for row in global_rows}
    result.properties, result.address, result.clock_offset = properties, connection.address, properties.clock_offset
    result.add_finding("ok", f"{values[0]} {version.partition('-')[0]} at {location}")
    if flush_policy != 1:
        result.add_finding("warning", "a crash can lose or tear commits; set innodb_flush_log_at_trx_commit to 1")
    if result.settings.get("innodb_native_foreign_keys") == "OFF":  # The default of MySQL 9.6. Older servers lack it.
        result.add_finding(
            "warning",
            "innodb_native_foreign_keys is OFF, so the server's foreign key checks differ from InnoDB's and the"
            " router's, and can store orphan rows; start it with innodb_native_foreign_keys=ON",
        )
    if properties.max_packet < _MIN_PACKET_BYTES:
        result.add_finding(
            "error", f"max_allowed_packet is {properties.max_packet}; set it to at least {_MIN_PACKET_BYTES}"
        )
    return properties


def _check_settings_accepted(schema: Schema, results: list[_ServerResult]) -> Iterator[Finding]:
    """Report each server that rejects the first one's values, such as a time zone that it has not loaded."""
    for result in results[1:]:
        if result.address and result.settings != results[0].settings:
            try:
                with closing(
                    ServerConnection(result.name, result.address, schema.timeouts, driver=schema.driver)
                ) as connection:
                    configure_connection(connection, results[0].properties)
            except Error as error:
                yield Finding("error", result.name, error)


def _check_privileges(connection: ServerConnection, cluster_name: str, result: _ServerResult) -> None:
    missing = find_missing_router_privileges(connection, cluster_name)
    for name in missing.optional:
        result.add_finding("warning", f"the login lacks {name}")
    if missing.required:
        databases = f"{cluster_name} and {cluster_name}__*"
        result.add_finding("error", f"the login lacks {', '.join(missing.required)} for the databases {databases}")


def _compare_settings(results: list[_ServerResult]) -> Iterator[Finding]:
    for name in results[0].settings if results else ():
        servers = [result for result in results if name in result.settings]
        if len({result.settings[name] for result in servers}) > 1:
            values = "; ".join(f"{result.name} has {result.settings[name]!r}" for result in servers)
            yield Finding(
                "error" if name in _REQUIRED_EQUAL_SETTINGS else "warning", name, f"{values}. Make them the same"
            )
    clocks = sorted((result.clock_offset, result.name) for result in results if result.clock_offset is not None)
    if clocks and (skew := clocks[-1][0] - clocks[0][0]) > _MAX_CLOCK_SKEW:
        yield Finding("warning", "clock", f"{clocks[-1][1]} is {skew:.0f} s ahead of {clocks[0][1]}; run NTP on both")


def _check_cluster(schema: Schema, results: list[_ServerResult]) -> Iterator[Finding]:
    if not any(result.has_cluster for result in results):
        if all(result.settings for result in results):
            yield Finding("ok", "cluster", "not created yet; the first connection creates it")
        return
    try:
        cluster = open_cluster(schema.path)
        placement = cluster.placement
        for name in (result.name for result in results if result.has_cluster and result.name in placement.datanodes):
            if not deadlocks.can_read_lock_waits(cluster.pool, name):
                seconds = f"{schema.timeouts.deadlock:g} s"
                yield Finding("warning", name, f"the login can't see lock waits, so a deadlock lasts {seconds}")
    except Error as error:
        yield Finding("error", "cluster", error)
        return
    if differences := placement_store.list_schema_differences(schema, placement):
        yield Finding(
            "warning", "cluster", f"it differs from the file in {', '.join(differences)}; see `shardsql plan`"
        )
    else:
        yield Finding("ok", "cluster", "it matches the file")
    if placement.alteration:
        yield Finding("warning", "cluster", f"DDL is unfinished; see `shardsql status`: {placement.alteration.sql}")
    for _, table in sorted(placement.tables.items()):
        yield from _report_key_costs(placement, table)


def _report_key_costs(placement: Placement, table: Table) -> Iterator[Finding]:
    routing_columns = " and ".join(
        dict.fromkeys(column.name for column in (table.key_column, table.split_key) if column)
    )
    for index in table.indexes:
        yield Finding(
            "cost",
            f"{table.name}({', '.join(index.columns)})",
            f"{'the primary key' if index.key == 'PRIMARY' else f'the unique key {index.key}'} needs a global index, so"
            f" each insert and delete writes one more row. With {routing_columns} in the key, it would need none",
        )
    for key in (key for key in table.foreign_keys if not key.server_enforced and not key.implied):
        yield Finding(
            "cost",
            f"{table.name}({', '.join(key.columns)})",
            f"the router enforces the foreign key {key.name}, so writes to {table.name} and {key.parent} also read"
            f" the other table. {_suggest_colocation(placement, table, key)}",
        )


def _suggest_colocation(placement: Placement, table: Table, key: ForeignKey) -> str:
    if any(side.split for side in (table, placement.tables.get(key.parent, table))):
        return "No server can enforce a key of a split table"
    parent = placement.tables.get(key.parent)
    if parent is None:
        return f"{key.parent} does not exist"
    if parent.rule is None:
        return f"To co-locate them, make {parent.name} broadcast"
    if parent is table:
        return "To co-locate the rows, put the shard key on both sides of the foreign key"
    if parent.key_column and parent.key_column.name in key.parent_columns:
        column = key.columns[key.parent_columns.index(parent.key_column.name)]
        if not parent.parent_foreign_key:
            return f"To co-locate them, give {table.name} {{rule: {parent.rule}, key: {column}}}"
    if len(key.columns) == 1:
        return f"To co-locate them, give {table.name} {{parent: {parent.name}, key: {key.columns[0]}}}"
    return f"To co-locate them, add the shard key of {parent.name} to the foreign key, or make {parent.name} broadcast"
