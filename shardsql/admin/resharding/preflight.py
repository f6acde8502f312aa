"""Preflight checks that the datanodes, and the accounts used on them, allow a move."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from shardsql.admin.inspection import privileges
from shardsql.admin.resharding.stages import Stage
from shardsql.cluster import bootstrap, placement_store
from shardsql.cluster.cluster import Cluster
from shardsql.errors import ClusterError, Error, get_error_message
from shardsql.metadata.catalog import quote_ident
from shardsql.metadata.placement import Placement, build_library_database_name
from shardsql.relocation.connections import AdminConnections
from shardsql.session.session import Session
from shardsql.sql.orphan_queries import build_orphan_query
from shardsql.transport.connection import ServerConnection


@dataclass
class PreflightReport:
    errors: list[str] = field(default_factory=list)
    """Problems that prevent `apply`."""
    warnings: list[str] = field(default_factory=list)
    untracked_datanodes: set[str] = field(default_factory=set)
    """The datanodes on which the account may not create triggers."""


def run_preflight_checks(cluster: Cluster, stages: Sequence[Stage]) -> PreflightReport:
    """Check connectivity, privileges and data for `stages`, without changing anything."""
    placement, report = cluster.placement, PreflightReport()
    all_datanodes = {name: address for stage in stages for name, address in stage.new.datanodes.items()}
    with closing(AdminConnections(cluster, all_datanodes)) as connections:
        connected = []
        for datanode in {**placement.datanodes, **all_datanodes}:
            try:
                connection = connections.open_connection(datanode)
                if datanode not in placement.datanodes:
                    _check_new_datanode(cluster, connection)
                    report.warnings += _check_home_credentials(cluster, stages[0].new, datanode)
                _check_privileges(connection, placement, report)
                connected.append(connection)
            except Error as error:
                report.errors.append(get_error_message(error))
        try:
            bootstrap.check_distinct_servers(connected, placement.name)
        except ClusterError as error:
            report.errors.append(get_error_message(error))
    for stage in stages:
        for name in (name for name, table in stage.new.tables.items() if table.triggers):
            denied = report.untracked_datanodes & {library.datanode for library in stage.get_added_libraries(name)}
            report.errors += [
                f"{name} has triggers, which the account may not create on datanode {node}" for node in denied
            ]
        report.errors += _check_orphan_rows(cluster, stage)
    report.errors = list(dict.fromkeys(report.errors))
    return report


def _check_orphan_rows(cluster: Cluster, stage: Stage) -> Iterator[str]:
    """Yield an error for each table that becomes a child in `stage` but has rows without a parent."""
    for name in sorted(stage.redistributed_tables):
        parent_key = stage.new.tables[name].parent_foreign_key
        old_key = stage.old.tables[name].parent_foreign_key
        if (
            parent_key is None
            or parent_key.parent not in stage.old.tables
            or (old_key and replace(old_key, server_enforced=parent_key.server_enforced) == parent_key)
        ):
            continue
        with closing(Session(cluster, autocommit=True)) as session:
            session.variables.drop_inherited()
            if session.execute(build_orphan_query(name, parent_key)).rows:
                yield (
                    f"{name} has rows without a parent in {parent_key.parent}; delete them,"
                    f" or give {name} a key of its own"
                )


def _check_new_datanode(cluster: Cluster, connection: ServerConnection) -> None:
    placement = cluster.placement
    bootstrap.check_case_folding(connection, cluster.server_properties)
    stored_copy = placement_store.read_placement_copy(connection, cluster.schema)
    if stored_copy is None:
        bootstrap.check_database_empty(connection, placement.name)
    # A server that was removed from this cluster may be added again, under any name.
    recorded_name = (
        stored_copy.datanode if stored_copy and stored_copy.datanode in placement.datanodes else connection.datanode
    )
    cluster.pool.check_identity(connection, (stored_copy.cluster if stored_copy else placement.id, recorded_name))


def _check_home_credentials(cluster: Cluster, new_placement: Placement, datanode: str) -> list[str]:
    """Return a warning if `datanode` rejects the home datanode's credentials.

    A router whose schema file lacks a datanode connects to it with those credentials.
    """
    stored_address = new_placement.datanodes[datanode]
    if stored_address is None:
        return []
    home = cluster.topology.resolve_address(new_placement.home)
    address = replace(home, host=stored_address.host, port=stored_address.port, unix_socket=stored_address.unix_socket)
    try:
        ServerConnection(datanode, address, cluster.schema.timeouts).close()
    except Error as error:
        return [
            (
                f"{datanode} rejects the home datanode's credentials ({get_error_message(error)}), so every"
                " application needs the new schema.yaml before you apply; none needs a restart"
            )
        ]
    return []


def _check_privileges(connection: ServerConnection, placement: Placement, report: PreflightReport) -> None:
    database = build_library_database_name(placement.name, "probe", 0, 0)
    if missing := privileges.find_missing_move_privileges(connection, database):
        report.errors.append(
            f"{connection.address.user} lacks {', '.join(missing)} on datanode {connection.datanode};"
            f" GRANT them ON `{placement.name}%`.*"
        )
    if not privileges.can_recover_xa(connection):
        report.errors.append(
            f"{connection.address.user} lacks XA_RECOVER_ADMIN on datanode {connection.datanode}; GRANT it ON *.*"
        )
    # A server may look for the database before it checks this privilege.
    is_member = connection.datanode in placement.datanodes
    if not privileges.can_create_triggers(connection, placement.model_database if is_member else database):
        report.untracked_datanodes.add(connection.datanode)


def reset_new_datanode(connection: ServerConnection, placement: Placement) -> None:
    """Drop what earlier membership of this cluster left on a new datanode that has passed the preflight checks."""
    connection.execute(f"DROP DATABASE IF EXISTS {quote_ident(placement.model_database)}")
    bootstrap.check_database_empty(connection, placement.name)
    connection.execute(f"DROP DATABASE IF EXISTS {placement.meta_database}")
