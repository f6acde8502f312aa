"""Builds the text of a schema.yaml, with explanatory comments for its reader."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import yaml

from shardsql.errors import SchemaError

MAX_EXPANDED_NAMES = 100_000
"""The maximum number of names that one range or expression may expand to."""


class SourceLocation(NamedTuple):
    """A line in an imported configuration file."""

    path: Path
    line: int

    def build_error(self, cause: str) -> SchemaError:
        return SchemaError(f"{self.path}, line {self.line}: {cause}")

    def build_unsupported_error(self, feature: str) -> SchemaError:
        return self.build_error(f"shardsql has no equivalent of {feature}")


class DatabaseAddress(NamedTuple):
    """The server, credentials and name of a database in the imported configuration."""

    host: str
    port: int
    user: str
    password: str
    """Used only for comparison, and never written out."""
    name: str
    ssl_mode: str = ""


@dataclass
class SchemaBuilder:
    """Collects datanodes, rules and tables, and renders them as a schema file."""

    name: str
    header_comment: str
    adopt_from: str | None = None
    datanodes: dict[str, Any] = field(default_factory=dict)
    rules: dict[str, dict[str, Any]] = field(default_factory=dict)
    tables: dict[str, Any] = field(default_factory=dict)
    comments: dict[tuple[str, str], str] = field(default_factory=dict)
    """The comment to print above each entry, by section and entry name."""
    _servers: dict[tuple[str, int], tuple[str, str]] = field(default_factory=dict)
    _standbys: set[tuple[str, int]] = field(default_factory=set)

    def ensure_valid_name(self, databases: Iterable[DatabaseAddress]) -> None:
        """Replace `name` with a placeholder if it is invalid or conflicts with one of `databases`.

        A cluster creates a database of its own name, so no existing database may have it.
        """
        taken = {database.name.lower().partition("__")[0] for database in databases}
        if self.name.lower() in taken or not re.fullmatch("(?=.{1,24}$)[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*", self.name):
            self.header_comment += (
                f"\nThe cluster can't be called {self.name!r}. Choose a `name`, and use it in applications."
            )
            self.name = "choose-a-name"

    def add_datanode(
        self, database: DatabaseAddress, location: SourceLocation, standbys: tuple[DatabaseAddress, ...] = ()
    ) -> str:
        """Return the name of the datanode for the server of `database`, adding it if it is new.

        The first added is the home.
        """
        new_name = f"dn{len(self._servers) + 1}"
        name, user = self._servers.setdefault(database[:2], (new_name, database.user))
        if user != database.user:
            raise location.build_unsupported_error(
                f"two logins, {user} and {database.user}, for the server {database.host}"
            )
        if any(standby.name != database.name for standby in standbys):
            raise location.build_unsupported_error(
                f"a standby whose database is not named {database.name}, as its primary's is"
            )
        self._standbys.update(standby[:2] for standby in standbys)
        for host, port in self._standbys.intersection(self._servers):
            raise location.build_unsupported_error(f"{host}:{port} being both a primary and a standby")
        replicas = [
            _format_url(standby, name if standby.password == database.password else f"{name}_standby{number}")
            for number, standby in enumerate(standbys, 1)
        ]
        entry = {"url": _format_url(database, name), "replicas": replicas}
        if self.datanodes.setdefault(name, entry) != entry:
            raise location.build_unsupported_error(
                f"databases on {database.host} that have different standbys or TLS settings"
            )
        return name

    def add_rule(self, name: str, settings: dict[str, Any]) -> str:
        """Return the name of the rule with `settings`, adding it if it is new.

        Tables that are distributed identically share one rule, and so are co-located.
        """
        for existing, existing_settings in self.rules.items():
            if existing_settings == settings:
                return existing
        stem = "_".join(re.findall("[A-Za-z0-9]+", name))[:17].strip("_") or "rule"
        taken = {existing.lower() for existing in self.rules}
        candidates = (stem if number == 1 else f"{stem}_{number}" for number in range(1, len(taken) + 2))
        name = next(candidate for candidate in candidates if candidate.lower() not in taken)
        self.rules[name] = settings
        return name

    def render_yaml(self) -> str:
        datanodes = {name: entry if entry["replicas"] else entry["url"] for name, entry in self.datanodes.items()}
        lines = [
            *(f"# {line}" for line in self.header_comment.splitlines()),
            _dump_flow_yaml({"name": self.name})[1:-1],
        ]
        if self.adopt_from:
            lines.append(_dump_flow_yaml({"adopt_from": self.adopt_from})[1:-1])
        for section, entries in {"datanodes": datanodes, "rules": self.rules, "tables": self.tables}.items():
            lines += ["", f"{section}:"] if entries else []
            for name, value in entries.items():
                lines += [f"  # {line}" for line in self.comments.get((section, name), "").splitlines()]
                if section == "rules":
                    lines += [
                        f"  {name}:",
                        *(f"    {_dump_flow_yaml({key: item})[1:-1]}" for key, item in value.items()),
                    ]
                else:
                    lines.append(f"  {_dump_flow_yaml({name: value})[1:-1]}")
        return "\n".join(lines) + "\n"


def _dump_flow_yaml(value: object) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**31).strip()


def _format_url(database: DatabaseAddress, variable_prefix: str) -> str:
    password = f":${{{variable_prefix.upper()}_PASSWORD}}" if database.password else ""
    options = f"?ssl_mode={database.ssl_mode}" if database.ssl_mode else ""
    return f"mysql://{quote(database.user, safe='')}{password}@{database.host}:{database.port}{options}"


def build_modulo_settings(count: int, divisor: int = 1) -> dict[str, Any]:
    """Return the rule settings for `key // divisor % count`.

    `routing_table` is not used, since it would hash a number that is stored in a text column.
    """
    return {"function": "partition_by_long", "count": count, "length": divisor, "exact_text": True}


def build_unreachable_node_error(location: SourceLocation, table: str, node: str) -> SchemaError:
    """Return the error for a data `node` to which no key of `table` is routed.

    The old system reads such a node for queries without a key, so its rows would disappear from results.
    """
    return location.build_unsupported_error(
        f"a data node that no key of '{table}' reaches; if {node} is empty, unlist it"
    )


def validate_name(name: str, location: SourceLocation) -> str:
    """Return `name` if it is a plain identifier. It is written to a file in which `${...}` means a variable."""
    if not re.fullmatch(r"[\w$-]{1,64}", name):
        raise location.build_error(f"{name!r} is not a name that shardsql can take over")
    return name


def build_library_settings(datanodes: list[str], databases: list[str]) -> dict[str, Any]:
    """Return a rule's `libraries` and `databases` settings in their most compact form."""
    ranges: dict[object, str] = {}
    first = 0
    for number, datanode in enumerate(datanodes):
        if datanodes[number + 1 : number + 2] != [datanode]:
            ranges[f"{first}-{number}" if first < number else number] = datanode
            first = number + 1
    stem = databases[0].removesuffix("0")
    numbered = len(databases) > 4 and databases == [f"{stem}{number}" for number in range(len(databases))]
    return {
        "libraries": ranges if len(ranges) < len(datanodes) / 2 else datanodes,
        "databases": stem + "{n}" if numbered else databases,
    }


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SchemaError(f"{path}: cannot read it: {error.strerror}") from None
