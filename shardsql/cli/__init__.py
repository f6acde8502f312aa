"""The command line. A command's module is imported only when the command is used."""

import gc
import logging
import os
import pkgutil
import sys
from typing import Any

import click

from shardsql.cli.common import add_schema_option, format_error
from shardsql.errors import Error

COMMANDS = {
    "demo": "shardsql.cli.demo:demo",
    "check": "shardsql.cli.check:check",
    "route": "shardsql.cli.route:route",
    "explain": "shardsql.cli.route:explain",
    "sql": "shardsql.cli.sql:sql",
    "status": "shardsql.cli.status:status",
    "plan": "shardsql.cli.resharding:plan",
    "apply": "shardsql.cli.resharding:apply",
    "add-datanode": "shardsql.cli.resharding:add_datanode",
    "remove-datanode": "shardsql.cli.resharding:remove_datanode",
    "verify": "shardsql.cli.verify:verify",
    "recover": "shardsql.cli.status:recover",
    "init": "shardsql.cli.init:init",
    "load": "shardsql.cli.load_dump:load",
    "dump": "shardsql.cli.load_dump:dump",
    "import": "shardsql.cli.import_config:import_",
    "adopt": "shardsql.cli.adopt:adopt",
    "serve": "shardsql.cli.serve:serve",
    "failover": "shardsql.cli.failover:failover",
    "sentinel": "shardsql.cli.failover:start_sentinel",
}
"""The import path of each command, in the order in which --help lists them."""
_GC_THRESHOLD = 100_000
"""The garbage collector's threshold. It is high because imports and row blocks create many objects and few cycles."""


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        gc.set_threshold(_GC_THRESHOLD)
        command: click.Command | None = pkgutil.resolve_name(COMMANDS[cmd_name]) if cmd_name in COMMANDS else None
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # As under `| head`. Python would raise it again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(1)
        except (Error, OSError) as error:
            raise click.ClickException(format_error(error)) from None


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="shardsql")
@add_schema_option
def main() -> None:
    """Many MySQL servers as one database."""
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
