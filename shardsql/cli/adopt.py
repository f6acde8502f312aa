"""The `shardsql adopt` command."""

from pathlib import Path

import click

from shardsql.admin.migration.adopt import AdoptionReport, adopt_tables
from shardsql.admin.migration.discovery import AdoptionProblem
from shardsql.admin.resharding.stages import format_layout
from shardsql.cli.common import build_table, console, format_count, json_option, pass_schema, print_json, show_progress
from shardsql.cluster.cluster import Cluster
from shardsql.config import load_schema

_MAX_LISTED_TABLES = 10


@click.command()
@click.option("--dry-run", is_flag=True, help="Only audit.")
@click.option(
    "--repair",
    is_flag=True,
    help="Move misplaced rows, merge identical duplicates, and take the first of broadcast copies that differ.",
)
@json_option
@pass_schema
def adopt(schema_path: Path, dry_run: bool, repair: bool, as_json: bool) -> None:
    """Audit existing tables, and take them over in place.

    Stop whatever writes to them first. If the audit finds a fault, it fails and leaves the tables as they are.
    """
    if dry_run and repair:
        raise click.UsageError("--dry-run changes nothing, so it can't be given with --repair")
    cluster = Cluster(load_schema(schema_path))
    with show_progress("Looking for tables") as update:
        report = adopt_tables(cluster, repair=repair, dry_run=dry_run, on_step=lambda text: update(description=text))
    if as_json:
        print_json(_encode_report(report))
    else:
        _print_report(report)
    if report.problems:
        hint = "`shardsql adopt --repair` mends them"
        if unrepairable_count := sum(not problem.repairable for problem in report.problems):
            hint = f"mend {unrepairable_count} by hand, or correct {schema_path.name}"
        raise click.ClickException(
            f"found {format_count(len(report.problems), 'fault')}, so nothing was adopted; {hint}"
        )


def _encode_report(report: AdoptionReport) -> dict[str, object]:
    return {
        "adopted": report.adopted,
        "tables": [
            {"name": name, "layout": format_layout(layout), "rows": report.row_counts.get(name)}
            for name, layout in report.layouts.items()
        ],
        "faults": list(map(_encode_problem, report.problems)),
        "repaired": list(map(_encode_problem, report.repaired)),
        "absent": report.missing_tables,
        "left_alone": [
            {"datanode": shard.datanode, "database": shard.database, "table": shard.table}
            for shard in report.ignored_tables
        ],
    }


def _encode_problem(problem: AdoptionProblem) -> dict[str, object]:
    return {"kind": problem.kind, "table": problem.table, "text": problem.text, "repairable": problem.repairable}


def _print_report(report: AdoptionReport) -> None:
    if report.layouts:
        rows = [(name, format_layout(layout), report.row_counts.get(name)) for name, layout in report.layouts.items()]
        console.print(build_table(("table", "layout", "rows"), rows), "")
    if report.missing_tables:
        console.print(f"Not found, and yours to create: {', '.join(report.missing_tables)}")
    if ignored := report.ignored_tables:
        suffix = f", and {len(ignored) - _MAX_LISTED_TABLES:,} more" if len(ignored) > _MAX_LISTED_TABLES else ""
        console.print(f"Left alone: {', '.join(map(str, ignored[:_MAX_LISTED_TABLES]))}{suffix}")
    for problem in report.repaired:
        console.print(f"Repaired {problem.table}: {problem.text}")
    for problem in report.problems:
        console.print(f"{problem.table}: {problem.text}" + " (repairable)" * problem.repairable, style="red")
    if report.adopted:
        console.print(f"Adopted {format_count(len(report.layouts), 'table')}.")
    elif not report.problems:
        console.print("The audit is clean. Run it without --dry-run to adopt.")
