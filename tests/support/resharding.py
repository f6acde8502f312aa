"""Support for resharding tests: runs `apply` with hooks, and checks for leftover objects."""

import multiprocessing
import os
import secrets

import shardsql
from shardsql.admin.inspection.verify import verify_cluster
from shardsql.admin.resharding.apply import apply_schema
from shardsql.cluster.cluster import Cluster
from shardsql.relocation.progress import Progress
from tests.support.server import query

FENCED_STEPS = ("fenced", "switching")
STEPS = (
    "creating tables",
    "creating triggers",
    "copying",
    "catching up",
    "comparing checksums",
    "fencing",
    *FENCED_STEPS,
    "dropping old tables",
)


class HookedProgress(Progress):
    """Calls `hook` with the name of each step, and keeps the stages' summaries."""

    def __init__(self, hook=lambda step: None):
        super().__init__()
        self.start_step, self.stages = hook, []

    def start_stage(self, summary):
        self.stages.append(summary)


def open_isolated_cluster(cluster):
    """Open `cluster` as another process would, sharing no state with the test's connections."""
    return Cluster(shardsql.load_schema(cluster.path))


def run_apply(cluster, hook=lambda step: None):
    cluster.save()
    admin_cluster, hooks = open_isolated_cluster(cluster), HookedProgress(hook)
    try:
        apply_schema(admin_cluster, admin_cluster.schema, hooks)
    finally:
        admin_cluster.pool.close_idle_connections()
    return hooks.stages


def apply_until_killed(cluster, last_step):
    """Run `apply` in a child process that exits without cleanup when it reaches `last_step`."""

    def exit_at_step(step):
        if step == last_step:
            os._exit(9)

    process = multiprocessing.get_context("fork").Process(target=run_apply, args=(cluster, exit_at_step))
    process.start()
    process.join(120)
    assert process.exitcode == 9


def open_stale_connection(cluster, **options):
    """Connect through a private copy of the current schema file, which later edits don't affect."""
    path = cluster.path.with_name(f"application-{secrets.token_hex(4)}.yaml")
    path.write_text(cluster.path.read_text())
    return shardsql.connect(path, **options)


def add_datanode(cluster, server, name="dn3"):
    cluster.schema["datanodes"][name] = server.url
    if server not in cluster.servers:
        cluster.servers.append(server)


def assert_no_leftovers(cluster):
    """Assert that `verify` finds no fault, and that the servers hold only the objects in the placement."""
    admin_cluster = open_isolated_cluster(cluster)
    faults = verify_cluster(admin_cluster).problems
    assert not faults, faults
    placement = admin_cluster.placement
    admin_cluster.pool.close_idle_connections()
    assert placement.move is None
    expected = {
        (placement.datanodes[library.datanode].port, library.database, name)
        for name, table in placement.tables.items()
        for library in placement.get_libraries(table)
    }
    libraries = {library.database for rule_libraries in placement.libraries.values() for library in rule_libraries}
    actual = set()
    for server in cluster.servers:
        with server.connect() as connection:
            for database in set(cluster.databases(server)) - {placement.model_database, f"{cluster.name}__trial"}:
                tables = [
                    name for name, kind in query(connection, f"SHOW FULL TABLES FROM {database}") if kind != "VIEW"
                ]
                if database == f"{cluster.name}__meta":
                    assert [name for name in tables if name.startswith(("_fenced", "changes"))] == []
                else:
                    assert database in (cluster.name, *libraries)
                    actual |= {(server.port, database, name) for name in tables}
    assert actual == expected, actual ^ expected
