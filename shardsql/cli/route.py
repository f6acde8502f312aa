"""The `shardsql route` and `shardsql explain` commands."""

import difflib
import re
from pathlib import Path

import click
from rich.console import Group
from rich.text import Text
from rich.tree import Tree

from shardsql.cli.common import build_table, console, json_option, pass_schema, print_json
from shardsql.dbapi import connect
from shardsql.execute.routing import route_literals
from shardsql.metadata.catalog import Table
from shardsql.metadata.placement import Library
from shardsql.metadata.schema import Broadcast, Child, Sharded
from shardsql.plan.explain import Explanation
from shardsql.plan.keys import get_routing_domains
from shardsql.session.commands.explain import explain_statement
from shardsql.session.session import Session

_COLUMNS = ("key", "library", "datanode", "database")


@click.command(context_settings={"ignore_unknown_options": True})  # A key may be negative.
@click.argument("table_name", metavar="TABLE")
@click.argument("keys", metavar="KEY...", nargs=-1, required=True)
@json_option
@pass_schema
def route(schema_path: Path, table_name: str, keys: tuple[str, ...], as_json: bool) -> None:
    """Show where the rows with these shard keys live."""
    with connect(schema_path, autocommit=True) as connection:
        rows = [
            (key, number, *library)
            for key in keys
            for number, library in _locate_key(connection.session, table_name, key)
        ]
    if as_json:
        print_json([dict(zip(_COLUMNS, row, strict=True)) for row in rows])
    else:
        console.print(build_table(_COLUMNS, rows))


def _locate_key(session: Session, name: str, key: str) -> list[tuple[int | None, Library]]:
    placement, schema = session.placement, session.cluster.schema
    name = name.lower() if session.cluster.server_properties.folds_table_names else name
    table = placement.tables.get(name)
    layout = table.layout if table else schema.tables.get(name)
    if layout is None:
        table_names = [*schema.tables, *(entry.name for entry in placement.tables.values() if not entry.owner)]
        matches = difflib.get_close_matches(name, table_names, 1)
        raise click.ClickException(f"there is no table {name}" + "".join(f"; did you mean {n}?" for n in matches))
    if table and table.rule:
        rule, number = table.rule, _route_key(session, table, key)
    elif isinstance(layout, Sharded | Child):
        # Without the column's type and collation, only an integer key can be routed reliably.
        if isinstance(layout, Child) or layout.rule not in placement.rules or not re.fullmatch(r"-?[0-9]+", key):
            raise click.ClickException(f"create {name} first: where this key lives depends on the column {layout.key}")
        rule, number = layout.rule, placement.rules[layout.rule].library_of(int(key))
    else:
        return [
            (None, library)
            for library in (
                placement.broadcast_libraries if isinstance(layout, Broadcast) else placement.broadcast_libraries[:1]
            )
        ]
    return [(number, placement.libraries[rule][number])]


def _route_key(session: Session, table: Table, key: str) -> int:
    assert table.key_column is not None
    domain = get_routing_domains(session.placement, table).get(table.key_column.name.lower())
    is_number = table.key_column.type.kind == "integer" and re.fullmatch(r"-?[0-9]+", key)
    literal = key if is_number else session.variables.escaper.quote_string(key)
    numbers = route_literals(session.create_context(session.placement), domain, [literal]) if domain else None
    if numbers and numbers[0] is not None:
        return numbers[0]
    if parent_key := table.parent_foreign_key:
        raise click.ClickException(f"{table.name} lives with {parent_key.parent}, which has no row with the key {key}")
    raise click.ClickException(
        f"{key} is not a value of {table.name}.{table.key_column.name} ({table.key_column.type.sql})"
    )


@click.command()
@click.argument("statement", metavar="SQL")
@json_option
@pass_schema
def explain(schema_path: Path, statement: str, as_json: bool) -> None:
    """Show how a statement would run, and why. It is not run."""
    with connect(schema_path, autocommit=True) as connection:
        explanation = explain_statement(connection.session, statement)
    if as_json:
        print_json(_encode_explanation(explanation))
    else:
        console.print(build_explain_tree(explanation))


def _encode_explanation(explanation: Explanation) -> dict[str, object]:
    return {
        "kind": explanation.kind,
        "does": explanation.does,
        "why": explanation.why,
        "sql": explanation.sql,
        "libraries": explanation.libraries,
        "inputs": list(map(_encode_explanation, explanation.inputs)),
    }


def build_explain_tree(explanation: Explanation, with_sql: bool = True) -> Tree:
    """Render `explanation` and its inputs as a Rich tree."""
    lines = [
        Text.assemble((explanation.kind.capitalize(), "bold green"), ": ", explanation.does),
        Text.assemble(("why: ", "dim"), explanation.why),
    ]
    if explanation.sql and with_sql:
        lines.append(Text.assemble(("sql: ", "dim"), (explanation.sql, "cyan")))
    tree = Tree(Group(*lines))
    tree.children = [build_explain_tree(child, with_sql) for child in explanation.inputs]
    return tree
