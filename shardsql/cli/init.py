"""The `shardsql init` command."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import assert_never

import click

from shardsql.admin.migration.layout_advisor import LayoutAdvisor
from shardsql.admin.migration.source_database import SourceDatabase
from shardsql.cli.common import build_table, console, format_count, pass_schema, show_progress
from shardsql.cli.load_dump import source_option
from shardsql.cluster.introspection import read_definitions
from shardsql.config.urls import UrlError, parse_url
from shardsql.importers.schema_builder import SchemaBuilder, build_library_settings
from shardsql.metadata.schema import Broadcast, Child, Layout, Sharded, Single
from shardsql.rules import MAX_LIBRARIES, Rule

_RULE_NAME = "main"
_LIBRARIES_PER_DATANODE = 8
_MAX_NAME_LENGTH = 24


@click.command()
@source_option
@click.option(
    "--datanode",
    "urls",
    metavar="URL",
    multiple=True,
    required=True,
    help="A server for the cluster, or `embedded`. The first is home.",
)
@click.argument("more_urls", metavar="[URL]...", nargs=-1)
@click.option("--name", help="The logical database's name.  [default: the source's]")
@click.option(
    "--libraries",
    type=click.IntRange(1, MAX_LIBRARIES),
    help=f"How many to make.  [default: {_LIBRARIES_PER_DATANODE} for each datanode]",
)
@click.option("--ignore-programs", is_flag=True, help="Shard even the tables that triggers and routines need whole.")
@pass_schema
def init(
    schema_path: Path,
    source_url: str,
    urls: tuple[str, ...],
    more_urls: tuple[str, ...],
    name: str | None,
    libraries: int | None,
    ignore_programs: bool,
) -> None:
    """Write a schema file for an unsharded database.

    It reads the tables, their sizes and their foreign keys, and gives the reason for each choice.
    """
    if schema_path.exists():
        raise click.ClickException(f"{schema_path} exists; remove it, or name another file with --schema")
    datanodes = {f"dn{number}": _validate_url(url) for number, url in enumerate((*urls, *more_urls), start=1)}
    count = libraries or _LIBRARIES_PER_DATANODE * len(datanodes)
    assignment = [list(datanodes)[number * len(datanodes) // count] for number in range(count)]
    with SourceDatabase(source_url) as source, show_progress("Reading the tables"):
        definitions = read_definitions(source.connection, source.database)
        if not definitions.tables:
            raise click.ClickException(f"the database {source.database} has no tables that this login can see")
        advisor = LayoutAdvisor(
            source, definitions, Rule(_RULE_NAME, "routing_table", tuple(assignment)), ignore_programs
        )
        choices = advisor.choose_layouts()
    builder = SchemaBuilder(
        name or _choose_cluster_name(source, list(datanodes.values())), _build_header_comment(source, advisor)
    )
    builder.ensure_valid_name(())
    if name and builder.name != name:
        raise click.ClickException(
            f"--name takes up to {_MAX_NAME_LENGTH} letters, digits, hyphens and single underscores"
        )
    builder.datanodes = {datanode: {"url": url, "replicas": []} for datanode, url in datanodes.items()}
    builder.rules[_RULE_NAME] = {
        "function": "routing_table",
        "libraries": build_library_settings(assignment, [""])["libraries"],
    }
    builder.comments["rules", _RULE_NAME] = (
        "A library is the unit that moves, so several on a datanode leave room to grow."
    )
    summary_rows = []
    for table_name, (layout, reason) in choices.items():
        rows = int(advisor.sizes[table_name].rows)
        builder.tables[table_name], summary = _describe_layout(layout)
        builder.comments["tables", table_name] = f"{format_count(rows, 'row')}. {reason}"
        summary_rows.append((table_name, rows, summary))
    # The URLs may hold passwords.
    with open(schema_path, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(builder.render_yaml())
    console.print(build_table(("Table", "Rows", "Layout"), summary_rows))
    console.print(
        f"\nWrote {schema_path}, with the reason for each choice. Review it, then run `shardsql load --from URL`."
    )


def _validate_url(url: str) -> str:
    """Return `url` after validating it. A URL that contains variables can't be validated until they are set."""
    if url != "embedded" and "${" not in url:
        try:
            parse_url(url, Path.cwd())
        except UrlError as error:
            raise click.ClickException(f"--datanode: {error}") from None
    return url


def _choose_cluster_name(source: SourceDatabase, urls: list[str]) -> str:
    """Derive the cluster's name from the source database, with a suffix if the source's server is among `urls`.

    The cluster creates a database of its own name on every datanode.
    """
    servers = set()
    for url in urls:
        with suppress(UrlError):
            servers.add(str(parse_url(url, Path.cwd())))
    suffix = "-sharded" if str(source.address) in servers else ""
    stem = "_".join(re.findall("[A-Za-z0-9-]+", source.database))[: _MAX_NAME_LENGTH - len(suffix)]
    return (stem.rstrip("_") or "db") + suffix


def _build_header_comment(source: SourceDatabase, advisor: LayoutAdvisor) -> str:
    comment = f"Proposed by `shardsql init` for the database {source.database}."
    if not advisor.uses_sizes:
        comment += "\nIts tables are nearly empty, so only their keys guided this. Make short lists `broadcast`."
    return comment


def _describe_layout(layout: Layout) -> tuple[object, str]:
    """Return `layout` as a schema file value and as a short description."""
    match layout:
        case Sharded():
            return {"rule": layout.rule, "key": layout.key}, f"sharded by {layout.key}"
        case Child():
            return {"parent": layout.parent, "key": layout.key}, f"with {layout.parent}, by {layout.key}"
        case Broadcast():
            return "broadcast", "broadcast"
        case Single():
            return "single", "single"
        case _:
            assert_never(layout)
