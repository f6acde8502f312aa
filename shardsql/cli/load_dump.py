"""The `shardsql load` and `shardsql dump` commands."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click

from shardsql.admin.backup.dump import dump_cluster
from shardsql.admin.migration.load import DatabaseLoader
from shardsql.admin.migration.source_database import SourceDatabase
from shardsql.cli.common import console, error_console, format_count, json_option, pass_schema, print_json
from shardsql.cli.resharding import rate_option, show_copy_progress
from shardsql.cluster.cluster import open_cluster
from shardsql.config import load_schema

source_option = click.option(
    "--from",
    "source_url",
    metavar="URL",
    required=True,
    envvar="SHARDSQL_FROM",
    help="mysql://user:password@host:port/database  [default: $SHARDSQL_FROM]",
)


@click.command()
@source_option
@click.option("--skip-refused", is_flag=True, help="Leave behind the stored programs that the cluster can't run.")
@rate_option
@json_option
@pass_schema
def load(schema_path: Path, source_url: str, skip_refused: bool, rate: float | None, as_json: bool) -> None:
    """Copy an unsharded database in, and verify the copy.

    Everything comes from one snapshot of the source. If it is interrupted, run it again.
    """
    start_time = time.monotonic()
    with SourceDatabase(source_url, load_schema(schema_path).driver) as source:
        loader = DatabaseLoader(open_cluster(schema_path), source, skip_refused)
        with show_copy_progress(loader.expected_row_count, rate) as progress:
            report = loader.load_database(progress)
    if as_json:
        print_json(
            {
                "rows": report.row_counts,
                "kept": report.reused_row_count,
                "copied_again": report.recopied_tables,
                "left_behind": report.skipped_objects,
            }
        )
        return
    for text in report.skipped_objects:
        console.print(f"Left behind: {text}", style="yellow")
    if report.reused_row_count:
        console.print(f"Kept {format_count(report.reused_row_count, 'row')} from the earlier attempt.")
    if report.recopied_tables:
        console.print(f"Copied again, as the earlier copy no longer matched: {', '.join(report.recopied_tables)}.")
    summary = (
        f"{format_count(sum(report.row_counts.values()), 'row')} in {format_count(len(report.row_counts), 'table')}"
    )
    console.print(f"Loaded and verified {summary} ({time.monotonic() - start_time:.1f} s).")


@click.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Replace this file, once the dump is complete.  [default: standard output]",
)
@rate_option
@pass_schema
def dump(schema_path: Path, output: Path | None, rate: float | None) -> None:
    """Write the database as SQL, from one snapshot.

    `shardsql sql` loads it into a cluster with any layout, and the mysql client into one server.
    """
    cluster = open_cluster(schema_path)
    with _open_output(output) as file, show_copy_progress(0, rate) as progress:
        invalid_views = dump_cluster(cluster, file.write, progress)
        file.flush()
    for view in invalid_views:
        error_console.print(f"Left out the view {view}: it refers to an object that does not exist.", style="yellow")


@contextmanager
def _open_output(path: Path | None) -> Iterator[IO[bytes]]:
    """Open `path` for writing, or standard output if it is None.

    A regular file is replaced only on success, so a failed dump does not destroy the previous one.
    """
    if path is None:
        yield sys.stdout.buffer
    elif path.exists() and not path.is_file():  # A pipe or a device.
        with path.open("wb") as stream:
            yield stream
    else:
        path = path.resolve()
        if not path.parent.is_dir():
            raise click.ClickException(f"--output: there is no directory {path.parent}")
        with tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as directory:
            with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
                yield file
                os.fsync(file.fileno())
            Path(file.name).replace(path)
