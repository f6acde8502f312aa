"""The `shardsql demo` command."""

import signal
import sys
import tempfile
import textwrap
from contextlib import ExitStack
from pathlib import Path

import click
from sqlalchemy.exc import DBAPIError

import shardsql
from shardsql.admin.inspection.table_sizes import count_rows
from shardsql.cli import demo_shop
from shardsql.cli.common import console, format_error, print_heading, show_progress, show_timed_step
from shardsql.cli.demo_growth import run_growth_demo
from shardsql.cli.route import build_explain_tree
from shardsql.cli.sql import print_table
from shardsql.cli.status import build_datanode_table
from shardsql.cluster.cluster import open_cluster
from shardsql.embedded import server
from shardsql.session.commands.explain import explain_statement

_SCHEMA = """\
name: shop
datanodes: {dn1: embedded, dn2: embedded}
rules:
  by_user:
    function: routing_table
    libraries: {0-49: dn1, 50-99: dn2}
tables:
  users: {rule: by_user, key: id}
  orders: {rule: by_user, key: user_id}
  products: broadcast
"""
_QUERIES = {
    "A query with the shard key goes to one library": "SELECT id, total FROM orders WHERE user_id = 42",
    "Without it, every library answers and the rows are merged": (
        "SELECT id, user_id, total FROM orders ORDER BY total DESC, id LIMIT 3"
    ),
    "A join runs inside the libraries, and one server adds up their totals": (
        "SELECT u.country, COUNT(*) AS orders, AVG(o.total) AS average\n"
        "FROM users u JOIN orders o ON o.user_id = u.id\n"
        "GROUP BY u.country ORDER BY average DESC LIMIT 3"
    ),
}


@click.command()
@click.option(
    "--keep",
    metavar="DIRECTORY",
    type=click.Path(file_okay=False, path_type=Path),
    help="Leave the schema and its data in this new directory, to try other commands on.",
)
def demo(keep: Path | None) -> None:
    """Take the tour, on private local servers."""
    if keep and keep.exists() and any(keep.iterdir()):
        raise click.ClickException(f"{keep} is not empty; name a new directory")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the directory is removed.
    with ExitStack() as stack:
        directory = keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardsql-demo-")))
        directory.mkdir(parents=True, exist_ok=True)
        stack.callback(_stop_servers, directory)
        schema_path = directory / "schema.yaml"
        schema_path.write_text(_SCHEMA)
        try:
            _load_sample_data(schema_path)
            _run_sample_queries(schema_path)
            run_growth_demo(schema_path)
        except DBAPIError as error:
            raise click.ClickException(format_error(error.orig or error)) from None
    print_heading("Next")
    if keep:
        console.print(f"shardsql --schema {schema_path} sql", style="cyan", soft_wrap=True)
    else:
        console.print("The servers and their data are gone. `shardsql demo --keep shop` leaves a shop to try.")


def _load_sample_data(schema_path: Path) -> None:
    print_heading("One schema.yaml spreads a shop over 100 libraries on two servers")
    console.print(textwrap.indent(_SCHEMA, "  "), style="cyan")
    with show_timed_step("Starting two servers (the first run may download MySQL)", "Started two servers"):
        cluster = open_cluster(schema_path)
    print_heading("The application changes only its URL")
    console.print('  engine = create_engine("mysql+shardsql:///schema.yaml")\n', style="cyan")
    engine = shardsql.create_engine(schema_path)
    try:
        with show_timed_step("Creating tables", "Base.metadata.create_all(engine) made the tables in every library"):
            demo_shop.Base.metadata.create_all(engine)
        with show_timed_step(
            "Adding users", f"The ORM added {demo_shop.USER_COUNT} users and their orders in one transaction"
        ):
            demo_shop.insert_sample_data(engine)
    finally:
        engine.dispose()
    console.print()
    console.print(build_datanode_table(cluster, count_rows(cluster)))


def _run_sample_queries(schema_path: Path) -> None:
    with shardsql.connect(schema_path, autocommit=True) as connection, connection.cursor() as cursor:
        for title, sql in _QUERIES.items():
            print_heading(title)
            console.print(textwrap.indent(sql, "  "), "", style="cyan", sep="\n")
            console.print(build_explain_tree(explain_statement(connection.session, sql), with_sql=False), "")
            cursor.execute(sql)
            print_table([column[0] for column in cursor.description or ()], cursor.fetchall())


def _stop_servers(directory: Path) -> None:
    with show_progress("Stopping the servers"):
        server.disable_servers(directory)
