"""The `shardsql serve` command."""

from pathlib import Path

import click

from shardsql.cli.common import pass_schema
from shardsql.config import load_schema
lazy from shardsql.proxy.server import ProxyServer


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=3307, show_default=True, help="0 takes any free port.")
@click.option("--workers", type=click.IntRange(1, 256), default=1, show_default=True, help="Processes, a core each.")
@pass_schema
def serve(schema_path: Path, host: str, port: int, workers: int) -> None:
    """Serve the cluster to any MySQL client."""
    schema = load_schema(schema_path)
    server = ProxyServer(schema, host, port)
    server.serve_forever(workers, lambda: click.echo(f"Serving {schema.name} on {host}:{server.port}"))
