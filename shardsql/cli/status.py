"""The `shardsql status` and `shardsql recover` commands."""

from pathlib import Path
from typing import Any

import click
from rich.table import Table

from shardsql.admin.inspection.table_sizes import RowCounts, count_libraries, count_rows
from shardsql.cli.common import (
    build_bar,
    build_table,
    console,
    format_count,
    format_error,
    json_option,
    pass_schema,
    print_json,
    show_progress,
)
from shardsql.cli.failover import build_member_reports, print_members
from shardsql.cluster.cluster import Cluster, open_cluster
from shardsql.cluster.cluster_lock import is_cluster_locked
from shardsql.cluster.xa.recovery import STALL_TIMEOUT, PreparedBranch
from shardsql.ddl import executor
from shardsql.errors import Error
from shardsql.metadata.schema import Broadcast, Child, Layout, Sharded
from shardsql.transport.waiting import wait_until

Report = dict[str, Any]


@click.command()
@click.option("--exact", is_flag=True, help="Count every row, where large libraries would be estimated.")
@json_option
@pass_schema
def status(schema_path: Path, exact: bool, as_json: bool) -> None:
    """Show datanodes, rows, skew and unfinished work.

    It fails if a datanode does not answer.
    """
    cluster = open_cluster(schema_path)
    in_doubt, _ = cluster.recovery.list_prepared_branches()
    with show_progress("Counting rows"):
        row_counts = count_rows(cluster, exact)
    report = {
        "name": cluster.placement.name,
        "home": cluster.placement.home,
        "datanodes": _build_datanode_reports(cluster, row_counts),
        "members": build_member_reports(cluster.pool),
        "tables": _build_table_reports(cluster, row_counts),
        "in_doubt": list(map(_build_branch_report, in_doubt)),
        "ddl": _build_ddl_report(cluster),
        "move": _build_move_report(cluster),
    }
    if as_json:
        print_json(report)
    else:
        _print_status(cluster, row_counts, report)
    if row_counts.failures:
        raise click.ClickException("\n".join(map(format_error, row_counts.failures.values())))


def _build_datanode_reports(cluster: Cluster, row_counts: RowCounts) -> list[Report]:
    rows, libraries = row_counts.sum_by_datanode(), count_libraries(cluster)
    return [
        {
            "name": name,
            "address": str(address or "embedded"),
            "libraries": libraries[name],
            "rows": None if name in row_counts.failures else rows[name],
            "error": format_error(row_counts.failures[name]) if name in row_counts.failures else None,
        }
        for name, address in cluster.placement.datanodes.items()
    ]


def _build_table_reports(cluster: Cluster, row_counts: RowCounts) -> list[Report]:
    reports = []
    for name, counts in row_counts.rows.items():
        entry = cluster.placement.tables[name]
        is_complete = len(counts) == len(cluster.placement.get_libraries(entry))
        rows = sum(counts.values()) if entry.rule else max(counts.values(), default=0)
        reports.append(
            {
                "name": name,
                "layout": _format_layout(entry.layout),
                "rows": rows if is_complete else None,
                "estimated": name in row_counts.estimated_tables,
                "skew": row_counts.compute_skew(name) if is_complete and entry.rule else None,
                "rows_by_datanode": dict(sorted(row_counts.sum_by_datanode(name).items())),
            }
        )
    return reports


def _format_layout(layout: Layout) -> str:
    if isinstance(layout, Sharded):
        return f"{layout.rule} on {layout.key}" + (f", split on {layout.split.key}" if layout.split else "")
    if isinstance(layout, Child):
        return f"with {layout.parent} on {layout.key}"
    return "broadcast" if isinstance(layout, Broadcast) else "single"


def _build_branch_report(branch: PreparedBranch) -> Report:
    return {"transaction": branch.xid.transaction, "datanode": branch.datanode, "decided_on": branch.xid.first_datanode}


def _build_ddl_report(cluster: Cluster) -> Report | None:
    alteration = cluster.placement.alteration
    if alteration is None:
        return None
    return {"sql": alteration.sql, "state": _get_change_state(cluster)}


def _build_move_report(cluster: Cluster) -> Report | None:
    move = cluster.placement.move
    if move is None:
        return None
    return {"summary": move.summary, "state": _get_change_state(cluster), "switched": move.switched}


def _get_change_state(cluster: Cluster) -> str:
    try:
        return "running" if is_cluster_locked(cluster) else "interrupted"
    except Error:
        return "unknown"


def build_datanode_table(cluster: Cluster, row_counts: RowCounts) -> Table:
    """Build a table of each datanode's libraries and rows, with a bar for the rows."""
    rows, libraries = row_counts.sum_by_datanode(), count_libraries(cluster)
    max_rows = max(rows.values(), default=0)
    return build_table(
        ("datanode", "libraries", "rows", ""),
        (
            (
                name,
                libraries[name],
                *((None, "failed") if name in row_counts.failures else (rows[name], build_bar(rows[name], max_rows))),
            )
            for name in cluster.placement.datanodes
        ),
    )


def _print_status(cluster: Cluster, row_counts: RowCounts, report: Report) -> None:
    console.print(f"Cluster {report['name']}, with its home on {report['home']}\n", style="bold")
    console.print(build_datanode_table(cluster, row_counts), "")
    print_members(report["members"])
    if report["tables"]:
        rows = [
            (
                entry["name"],
                entry["layout"],
                entry["rows"],
                "estimated" * entry["estimated"],
                entry["skew"] and f"{entry['skew']:.2f}",
            )
            for entry in report["tables"]
        ]
        console.print(build_table(("table", "layout", "rows", "", "skew"), rows), "")
    for branch in report["in_doubt"]:
        console.print(f"In doubt: {branch['transaction']} is prepared on {branch['datanode']}", style="yellow")
    if move := report["move"]:
        hint = "; finish with `shardsql apply`, or back out with `--abort`" if move["state"] == "interrupted" else ""
        console.print(f"Move ({move['state']}): {move['summary']}{hint}", style="yellow")
    if ddl := report["ddl"]:
        console.print(f"Unfinished DDL ({ddl['state']}): {ddl['sql']}", style="yellow")
    if report["in_doubt"] or (ddl and ddl["state"] != "running"):
        console.print("Run `shardsql recover` to finish it.")
    elif not ddl and not row_counts.failures:
        console.print("No commits in doubt, and no unfinished DDL.")


@click.command()
@json_option
@pass_schema
def recover(schema_path: Path, as_json: bool) -> None:
    """Finish commits in doubt and interrupted DDL."""
    cluster = open_cluster(schema_path)
    # Commits first: DDL would wait for their locks.
    with show_progress("Finishing commits in doubt"):
        finished, unresolved, failures = _resolve_in_doubt(cluster)
    alteration = None
    if cluster.refresh_placement().alteration and not failures:
        with show_progress("Finishing DDL"):
            alteration = executor.recover_ddl(cluster)
    ddl = alteration and {"sql": alteration.sql, "outcome": "undone" if alteration.is_tentative else "finished"}
    if as_json:
        print_json({"commits": finished, "in_doubt": list(map(_build_branch_report, unresolved)), "ddl": ddl})
    else:
        for entry in finished:
            verb = "Committed" if entry["outcome"] == "commit" else "Rolled back"
            console.print(f"{verb} {entry['transaction']} on {entry['datanode']}")
        if ddl:
            console.print(f"DDL {ddl['outcome']}: {ddl['sql']}")
        if not (finished or ddl or unresolved or failures):
            console.print("Nothing to recover.")
    if unresolved or failures:
        remaining = [f"{format_count(len(unresolved), 'commit')} still in doubt"] if unresolved else []
        raise click.ClickException("\n".join([*remaining, *map(format_error, failures)]))


def _resolve_in_doubt(cluster: Cluster) -> tuple[list[Report], list[PreparedBranch], list[Error]]:
    """Run recovery passes, and return the branches resolved, those still in doubt, and any errors.

    Only branches that were in doubt at the start are waited for, since a busy cluster always has commits in progress.
    """
    pending, _ = cluster.recovery.list_prepared_branches()
    finished: list[Report] = []
    failures: list[Error] = []

    def run_recovery_pass() -> bool:
        nonlocal pending, failures
        finished.extend(
            _build_branch_report(branch) | {"outcome": outcome}
            for branch, outcome in cluster.recovery.run_recovery_pass()
        )
        prepared, failures = cluster.recovery.list_prepared_branches()
        pending = [branch for branch in pending if branch in prepared]
        return not pending

    wait_until(run_recovery_pass, STALL_TIMEOUT + 3, interval=0.2)
    return finished, pending, failures
