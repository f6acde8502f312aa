"""The `shardsql verify` command."""

from pathlib import Path

import click

from shardsql.admin.inspection.verify import Problem, VerificationReport, verify_cluster
from shardsql.admin.resharding.apply import repair_tables
from shardsql.cli.common import console, format_count, json_option, pass_schema, print_json, show_progress
from shardsql.cli.resharding import rate_option, show_copy_progress
from shardsql.cluster.cluster import Cluster, open_cluster


@click.command()
@click.option("--repair", is_flag=True, help="Move misplaced rows and rebuild wrong indexes, online.")
@rate_option
@json_option
@pass_schema
def verify(schema_path: Path, repair: bool, rate: float | None, as_json: bool) -> None:
    """Check every row's place, and that copies agree.

    Broadcast copies, global indexes and table definitions are compared. It fails if it finds a fault.
    """
    cluster = open_cluster(schema_path)
    report = _run_verification(cluster)
    repaired = [problem for problem in report.problems if repair and problem.repairable]
    if repaired:
        with show_copy_progress(0, rate, print_stages=False) as progress:
            repair_tables(cluster, {problem.table for problem in repaired}, progress)
        report = _run_verification(cluster)
        repaired = [problem for problem in repaired if problem not in report.problems]
    if as_json:
        problems, fixed = (list(map(_encode_problem, group)) for group in (report.problems, repaired))
        print_json({"tables": report.table_count, "rows": report.row_count, "faults": problems, "repaired": fixed})
    else:
        for problem in repaired:
            console.print(f"Repaired: {problem.text}")
        for problem in report.problems:
            console.print(problem.text, style="red")
        if not report.problems:
            console.print(
                f"Checked {format_count(report.row_count, 'row')} in {format_count(report.table_count, 'table')}:"
                f" all is well."
            )
    if report.problems:
        can_repair = not repair and any(problem.repairable for problem in report.problems)
        hint = "; `shardsql verify --repair` moves rows and rebuilds indexes" if can_repair else ""
        raise click.ClickException(f"found {format_count(len(report.problems), 'fault')}{hint}")


def _encode_problem(problem: Problem) -> dict[str, str]:
    return {"kind": problem.kind, "table": problem.table, "text": problem.text}


def _run_verification(cluster: Cluster) -> VerificationReport:
    with show_progress("Checking") as update:
        return verify_cluster(cluster, lambda name: update(description=f"Checking {name}"))
