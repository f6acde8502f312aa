"""The `shardsql check` command."""

from pathlib import Path

import click
from rich.text import Text

from shardsql.admin.inspection.configuration import Finding, check_configuration
from shardsql.cli.common import console, format_count, format_error, json_option, pass_schema, print_json, show_progress
from shardsql.config import load_schema

_STYLES = {"ok": "green", "cost": "cyan", "warning": "yellow", "error": "bold red"}


@click.command()
@json_option
@pass_schema
def check(schema_path: Path, as_json: bool) -> None:
    """Check the schema, the datanodes and what keys cost.

    It fails on an error, but not on a warning or a cost. It does not create the cluster.
    """
    schema = load_schema(schema_path)
    sizes = [
        format_count(len(schema.datanodes), "datanode"),
        format_count(len(schema.rules), "rule"),
        format_count(len(schema.tables), "table"),
    ]
    with show_progress("Checking the datanodes"):
        findings = [Finding("ok", str(schema_path), ", ".join(sizes)), *check_configuration(schema)]
    error_count = sum(finding.level == "error" for finding in findings)
    if as_json:
        print_json({"ok": not error_count, "findings": list(map(_encode_finding, findings))})
    else:
        for finding in findings:
            line = Text.assemble(
                (f"{finding.level:8}", _STYLES[finding.level]),
                (finding.subject, "bold"),
                ": ",
                _format_message(finding),
            )
            console.print(line, soft_wrap=True)
    if error_count:
        raise click.ClickException(f"the check found {format_count(error_count, 'error')}")


def _encode_finding(finding: Finding) -> dict[str, str]:
    return {"level": finding.level, "subject": finding.subject, "message": _format_message(finding)}


def _format_message(finding: Finding) -> str:
    return finding.message if isinstance(finding.message, str) else format_error(finding.message)
