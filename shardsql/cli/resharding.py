"""The `shardsql plan`, `apply`, `add-datanode` and `remove-datanode` commands."""

import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal
from rich.table import Table

from shardsql.admin.resharding import datanode_membership
from shardsql.admin.resharding.apply import abort_move, apply_schema
from shardsql.admin.resharding.estimate import DatanodeUsage, ReshardingPlan, build_resharding_plan
from shardsql.cli.common import (
    build_bar,
    build_table,
    console,
    error_console,
    format_count,
    json_option,
    pass_schema,
    print_json,
    show_progress,
)
from shardsql.cluster.cluster import Cluster
from shardsql.config import load_schema
from shardsql.metadata.schema import Schema
from shardsql.relocation.progress import Progress

_REDRAW_INTERVAL = 0.1
_LOG_LINE_INTERVAL = 10

yes_option = click.option("--yes", "-y", is_flag=True, help="Don't ask before changing the cluster.")
rate_option = click.option(
    "--rate", type=click.FloatRange(1), metavar="ROWS", help="Copy at most this many rows a second."
)


def open_cluster_for_change(path: Path) -> Cluster:
    """Open the cluster without the warning that it differs from the file at `path`, which is expected here."""
    with suppress_warnings():
        return Cluster(load_schema(path))


@contextmanager
def suppress_warnings() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@click.command()
@json_option
@pass_schema
def plan(schema_path: Path, as_json: bool) -> None:
    """Show what `apply` would change.

    It changes nothing, and fails if `apply` could not go ahead.
    """
    cluster = open_cluster_for_change(schema_path)
    with show_progress("Measuring"):
        estimate = build_resharding_plan(cluster, cluster.schema)
    if as_json:
        print_json(_encode_plan(estimate))
    else:
        _print_plan(estimate)
    _raise_plan_errors(estimate)


@click.command()
@yes_option
@rate_option
@click.option("--abort", is_flag=True, help="Back out of an interrupted move.")
@pass_schema
def apply(schema_path: Path, yes: bool, rate: float | None, abort: bool) -> None:
    """Make the cluster what the file says, online."""
    cluster = open_cluster_for_change(schema_path)
    if not abort:
        _confirm_and_apply(cluster, cluster.schema, yes, rate)
    elif move := abort_move(cluster):
        console.print(
            f"{'Already switched, so cleared up after' if move.switched else 'Backed out of'}: {move.summary}"
        )
        console.print("Libraries that had moved stay where they are; to return them, revert the file and apply.")
    else:
        console.print("No move is unfinished.")


@click.command("add-datanode")
@click.argument("name")
@click.argument("url")
@yes_option
@rate_option
@pass_schema
def add_datanode(schema_path: Path, name: str, url: str, yes: bool, rate: float | None) -> None:
    """Add a server and give it an even share.

    The file is edited to match. URL is written there as given, so it may hold ${VARIABLES}.
    """
    cluster = open_cluster_for_change(schema_path)
    edit = datanode_membership.plan_datanode_addition(cluster, cluster.schema, name, url)
    if not any(name in rule.libraries for rule in edit.schema.rules.values()):
        console.print(f"No library would even the spread by moving to {name}; give a rule more libraries.")
    _confirm_and_apply(cluster, edit.schema, yes, rate, edit.save)


@click.command("remove-datanode")
@click.argument("name")
@yes_option
@rate_option
@pass_schema
def remove_datanode(schema_path: Path, name: str, yes: bool, rate: float | None) -> None:
    """Move everything off a server, and drop it from the file."""
    cluster = open_cluster_for_change(schema_path)
    edit = datanode_membership.plan_datanode_removal(cluster, cluster.schema, name)
    _confirm_and_apply(cluster, edit.schema, yes, rate, edit.save)


def _confirm_and_apply(
    cluster: Cluster, target_schema: Schema, yes: bool, rate: float | None, save: Callable[[], None] = lambda: None
) -> None:
    cluster.state.use_schema(target_schema)
    with show_progress("Measuring"):
        estimate = build_resharding_plan(cluster, target_schema)
    _print_plan(estimate)
    _raise_plan_errors(estimate)
    if estimate.changes and not yes:
        if not sys.stdin.isatty():
            raise click.ClickException("nothing was changed; add --yes to go ahead")
        click.confirm("Go ahead?", abort=True)
    save()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the move is rolled back.
    start_time = time.monotonic()
    with show_copy_progress(estimate.copied_row_count, rate) as progress:
        stage_count = apply_schema(cluster, target_schema, progress)
    if stage_count:
        elapsed = time.monotonic() - start_time
        console.print(
            f"Copied {format_count(progress.row_count, 'row')} in {elapsed:.1f} s. The cluster is as the file says."
        )


@contextmanager
def show_copy_progress(total: int, rate: float | None = None, print_stages: bool = True) -> Iterator[Progress]:
    """Provide a Progress that displays the copy of `total` rows, at most `rate` per second."""
    with show_progress("Starting", total or None) as update:
        yield _ConsoleProgress(update, total, rate, print_stages)


class _ConsoleProgress(Progress):
    """Displays a progress bar on a terminal, and periodic lines otherwise."""

    def __init__(self, update: Callable[..., None], total: int, rate: float | None, print_stages: bool) -> None:
        super().__init__(rate)
        self._update, self._total, self._print_stages = update, total, print_stages
        self._start_time = self._last_redraw_time = self._last_line_time = time.monotonic()
        self._step = ""

    def start_stage(self, summary: str) -> None:
        if self._print_stages:
            console.print(summary, style="dim")

    def start_step(self, step: str) -> None:
        self._step = step
        self._redraw()

    def record_rows(self, count: int) -> None:
        super().record_rows(count)
        if time.monotonic() > self._last_redraw_time + _REDRAW_INTERVAL:
            self._redraw()

    def _redraw(self) -> None:
        now = self._last_redraw_time = time.monotonic()
        text = f"{self._step}: {format_count(self.row_count, 'row')}"
        if self.row_count:
            rate = self.row_count / (now - self._start_time)
            text += (
                f", {rate:,.0f} a second, {timedelta(seconds=round(max(0, self._total - self.row_count) / rate))} left"
            )
        self._update(description=text, completed=self.row_count)
        if not error_console.is_terminal and now > self._last_line_time + _LOG_LINE_INTERVAL:
            self._last_line_time = now
            error_console.print(text)


def _raise_plan_errors(estimate: ReshardingPlan) -> None:
    if estimate.errors:
        raise click.ClickException("\n".join(estimate.errors))


def _print_plan(estimate: ReshardingPlan) -> None:
    for warning in estimate.warnings:
        console.print(f"Note: {warning}\n", style="yellow")
    if not estimate.changes:
        console.print("The cluster is as the file says.")
        return
    rows = [(stage.summary, round(stage.copied.rows), decimal(round(stage.copied.bytes))) for stage in estimate.changes]
    console.print(build_table(("change", "rows", "bytes"), rows), "")
    if estimate.after:
        report = _encode_plan(estimate)
        console.print(build_distribution_table(estimate.before, estimate.after), "")
        console.print(
            f"About {format_count(report['rows'], 'row')} ({decimal(report['bytes'])}) to copy, of which"
            f" {decimal(report['bytes_sent'])} go to another server. {estimate.moved_fraction:.0%} of keys change"
            f" datanode.\n"
        )


def build_distribution_table(before: dict[str, DatanodeUsage], after: dict[str, DatanodeUsage]) -> Table:
    """Build a table of each datanode's libraries and rows `before` and `after` a change."""
    max_rows = max(usage.size.rows for usage in (*before.values(), *after.values()))
    rows = [
        (label, name, usage.library_count, round(usage.size.rows), build_bar(usage.size.rows, max_rows))
        for label, usages in (("before", before), ("after", after))
        for name, usage in usages.items()
    ]
    return build_table(("", "datanode", "libraries", "rows", ""), rows)


def _encode_plan(estimate: ReshardingPlan) -> dict[str, Any]:
    def encode_usage(usages: dict[str, DatanodeUsage]) -> dict[str, dict[str, int]]:
        return {
            name: {"libraries": libraries, "rows": round(size.rows), "bytes": round(size.bytes)}
            for name, (libraries, size) in usages.items()
        }

    return {
        "changes": [
            {"summary": stage.summary, "rows": round(stage.copied.rows), "bytes": round(stage.copied.bytes)}
            for stage in estimate.changes
        ],
        "rows": estimate.copied_row_count,
        "bytes": round(sum(stage.copied.bytes for stage in estimate.changes)),
        "bytes_sent": round(sum(stage.sent.bytes for stage in estimate.changes)),
        "share_of_keys": round(estimate.moved_fraction, 4),
        "before": encode_usage(estimate.before),
        "after": encode_usage(estimate.after),
        "obstacles": estimate.errors,
        "warnings": estimate.warnings,
    }
