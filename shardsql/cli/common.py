"""Options and output shared by the commands: the schema path, --json, tables, bars and progress."""

import functools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text
lazy from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from shardsql.error_codes import ER_UNKNOWN_ERROR
from shardsql.errors import get_error_code, get_error_message

_SCHEMA_META_KEY = "shardsql.schema"
_BAR_WIDTH = 30

# Markup is off because nearly everything printed holds a user's names or values. Styled text is a rich Text.
console = Console(markup=False, emoji=False, highlight=False)
error_console = Console(markup=False, emoji=False, highlight=False, stderr=True)


def _store_schema_path(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path:
        context.meta[_SCHEMA_META_KEY] = path


def add_schema_option[F: Callable[..., Any]](command: F) -> F:
    """Add the --schema option to `command`."""
    return click.option(
        "--schema",
        type=click.Path(dir_okay=False, path_type=Path),
        metavar="FILE",
        expose_value=False,
        callback=_store_schema_path,
        help="The schema file. [default: $SHARDSQL_SCHEMA, else ./schema.yaml]",
    )(command)


def pass_schema(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate `command` to accept --schema before or after its name, and receive the path as its first argument."""

    @functools.wraps(command)
    def call_with_schema_path(*arguments: Any, **options: Any) -> None:
        schema_path = click.get_current_context().meta.get(_SCHEMA_META_KEY)
        command(schema_path or Path(os.environ.get("SHARDSQL_SCHEMA") or "schema.yaml"), *arguments, **options)

    return add_schema_option(call_with_schema_path)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def format_error(error: BaseException) -> str:
    """Return the message of `error`, followed by its error code if it has one."""
    code = get_error_code(error)
    return get_error_message(error) if code in (None, ER_UNKNOWN_ERROR) else f"{get_error_message(error)} ({code})"


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return `count` followed by the noun in the matching form, such as "1 row" or "2,000 rows"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def build_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a Rich table from `headers` and `rows`. Integers get thousands separators and are right-aligned."""
    row_list = list(rows)
    rich_table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        numeric = any(type(row[index]) is int for row in row_list)
        rich_table.add_column(Text(header), justify="right" if numeric else "left", overflow="fold")
    for row in row_list:
        rich_table.add_row(*map(_format_cell, row))
    return rich_table


def _format_cell(value: object) -> RenderableType:
    if isinstance(value, Text):
        return value
    return Text(f"{value:,}" if type(value) is int else "" if value is None else str(value))


def build_bar(value: float, max_value: float) -> Text:
    """Return a bar whose length is proportional to `value`. It is plain characters, so it also works in a pipe."""
    block = "█" if console.encoding.startswith("utf") else "#"
    return Text(block * round(_BAR_WIDTH * value / max_value) if max_value else "", style="cyan")


@contextmanager
def show_progress(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Show a progress line on standard error during the block, if that is a terminal.

    Yields a function with the keyword arguments of Rich's Progress.update: advance, completed, total and description.
    """
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=error_console,
        transient=True,
        disable=not error_console.is_terminal,
        redirect_stdout=console.is_terminal,
    ) as display:
        yield functools.partial(display.update, display.add_task(description, total=total))


def print_heading(text: str) -> None:
    console.print(f"\n{text}\n", style="bold")


@contextmanager
def show_timed_step(description: str, done_message: str) -> Iterator[None]:
    """Show `description` during the block, then print `done_message` with the elapsed time."""
    start_time = time.perf_counter()
    with show_progress(description):
        yield
    console.print(Text.assemble(done_message, (f" ({time.perf_counter() - start_time:.1f} s)", "dim")))
