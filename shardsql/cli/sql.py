"""The `shardsql sql` command."""

import codecs
import datetime
import importlib
import io
import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from pathlib import Path

import click

from shardsql.admin.backup.restore import ScriptError, ScriptRunner
from shardsql.cli.common import build_table, console, error_console, format_count, format_error, pass_schema
from shardsql.dbapi import SSCursor, connect
from shardsql.error_codes import ER_EMPTY_QUERY
from shardsql.errors import Error, get_error_code
from shardsql.sql.script_splitter import ScriptSplitter, ScriptStatement
from shardsql.transport.result import Row

_PAGE_ROWS = 1000
_TSV_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\0": "\\0"})
# A stored value must not be able to move the cursor or retitle the window.
_TERMINAL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != ord("\n")}


@click.command()
@click.argument("statement", metavar="[SQL]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print each row as a line of JSON.")
@pass_schema
def sql(schema_path: Path, statement: str | None, as_json: bool) -> None:
    """Run SQL, a script or dump on standard input, or a prompt.

    Each statement commits by itself unless it follows BEGIN. A script stops at its first error.
    """
    with connect(schema_path, autocommit=True) as connection:
        cursor, script = SSCursor(connection), ScriptSplitter(lambda: connection.session.variables.lexer)
        if statement is None and sys.stdin.isatty():
            _run_prompt(cursor, script, connection.session.placement.name, as_json)
            return
        execute = partial(
            _execute_and_print, cursor, as_json=as_json, show_timing=statement is not None and console.is_terminal
        )
        try:
            with ScriptRunner(connection.session, execute) as runner:
                runner.run_script(_split_statements(script, [statement] if statement is not None else _read_stdin()))
        except ScriptError as error:
            prefix = f"line {error.line}: " if statement is None and error.line else ""
            raise click.ClickException(prefix + format_error(error)) from None


def _read_stdin() -> Iterator[str]:
    """Yield standard input as text, preserving line endings and non-UTF-8 bytes, which a dump's strings may contain."""
    decoder, source = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape"), sys.stdin.buffer
    assert isinstance(source, io.BufferedIOBase)
    while data := source.read1(2**16):
        yield decoder.decode(data)
    yield decoder.decode(b"", final=True)


def _split_statements(script: ScriptSplitter, chunks: Iterator[str] | list[str]) -> Iterator[ScriptStatement]:
    for chunk in chunks:
        yield from script.feed(chunk)
    yield from script.flush()


def _run_prompt(cursor: SSCursor, script: ScriptSplitter, name: str, as_json: bool) -> None:
    with suppress(ImportError):
        importlib.import_module("readline")  # Importing it gives input() editing and history.
    console.print("End a statement with ; and leave with quit or Ctrl-D.", style="dim")
    while True:
        try:
            line = input("-> ".rjust(len(name) + 2) if script.has_partial_statement else f"{name}> ")
            if not script.has_partial_statement and line.strip(" ;").lower() in ("quit", "exit", "\\q"):
                return
            for statement in script.feed(line + "\n"):
                _execute_and_print(cursor, statement.sql, as_json, show_timing=True)
        except EOFError:
            console.print()
            return
        except KeyboardInterrupt:
            script.discard_partial()
            console.print()
        except Error as error:
            script.discard_partial()
            error_console.print(f"Error: {format_error(error)}", style="red")


def _execute_and_print(cursor: SSCursor, statement: str, as_json: bool, show_timing: bool) -> None:
    start_time = time.perf_counter()
    try:
        cursor.execute(statement)
    except Error as error:
        if get_error_code(error) == ER_EMPTY_QUERY:  # It was entirely a comment for another server version.
            return
        raise
    while True:
        if cursor.description:
            summary = format_count(_print_rows(cursor, [column[0] for column in cursor.description], as_json), "row")
        else:
            summary = f"{format_count(cursor.rowcount, 'row')} affected"
        if show_timing:
            error_console.print(f"{summary} in {(time.perf_counter() - start_time) * 1000:,.1f} ms", style="dim")
        if not cursor.nextset():
            return


def _print_rows(cursor: SSCursor, names: list[str], as_json: bool) -> int:
    count = 0
    while rows := cursor.fetchmany(_PAGE_ROWS):
        if as_json:
            keys = _deduplicate_names(names)
            click.echo("\n".join(json.dumps(dict(zip(keys, row, strict=True)), default=format_value) for row in rows))
        elif console.is_terminal:
            print_table(names, rows)
        else:
            lines = rows if count else [names, *rows]
            click.echo(
                "\n".join("\t".join(format_value(value).translate(_TSV_ESCAPES) for value in row) for row in lines)
            )
        count += len(rows)
    return count


def _deduplicate_names(names: list[str]) -> list[str]:
    """Make `names` unique by appending underscores (id, id -> id, id_), so that no JSON value is lost."""
    keys: list[str] = []
    for name in names:
        keys.append(next(key for n in range(len(names)) if (key := name + "_" * n) not in keys))
    return keys


def print_table(names: list[str], rows: Sequence[Row]) -> None:
    rich_table = build_table(
        names, ([format_value(value).translate(_TERMINAL_ESCAPES) for value in row] for row in rows)
    )
    for index, column in enumerate(rich_table.columns):
        if any(isinstance(row[index], int | float | Decimal) for row in rows):
            column.justify = "right"
    console.print(rich_table)


def format_value(value: object) -> str:
    """Format `value` as the mysql client does."""
    if isinstance(value, bytes):
        return f"0x{value.hex().upper()}"
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, datetime.timedelta):
        hours, remainder = divmod(abs(value), datetime.timedelta(hours=1))
        return f"{'-' if value.days < 0 else ''}{hours:02}{str(remainder)[1:]}"
    return "NULL" if value is None else str(value)
