"""The `shardsql import` commands."""

from pathlib import Path

import click

from shardsql.importers.cobar import import_cobar
from shardsql.importers.shardingsphere import import_shardingsphere


@click.group("import")
def import_() -> None:
    """Print the schema.yaml for a Cobar or ShardingSphere cluster."""


@import_.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--name", help="The <schema> to import, if there are several.")
def cobar(directory: Path, name: str | None) -> None:
    """From schema.xml and rule.xml in DIRECTORY."""
    _print_schema(import_cobar(directory, name))


@import_.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--name", help="The logical database's name.  [default: the file's databaseName]")
def shardingsphere(file: Path, name: str | None) -> None:
    """From the YAML of ShardingSphere's JDBC driver or proxy."""
    _print_schema(import_shardingsphere(file, name))


def _print_schema(schema: str) -> None:
    """Print `schema` in UTF-8, which a schema file uses regardless of the locale."""
    click.echo(schema.encode(), nl=False)
