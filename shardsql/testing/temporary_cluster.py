"""A temporary embedded cluster that replaces the one that a schema file describes."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, Self

import yaml

from shardsql import dbapi
from shardsql.config import load_schema
from shardsql.config.loader import SCHEMA_OVERRIDES_VARIABLE
from shardsql.config.variables import VariableError, Variables
from shardsql.embedded import server
from shardsql.errors import SchemaError
from shardsql.metadata.catalog import quote_ident
from shardsql.testing.scatter_mode import allow_scatter
from shardsql.transport.session_variables import UNLIMITED

_DEPLOYMENT_SECTIONS = ("proxy", "sentinels")
_MIGRATION_TABLES = ("alembic_version",)


class ThrowawayCluster:
    """A cluster with the schema file's rules and tables, on empty embedded datanodes that start on first connection.

    Until `close`, the original file is redirected to this cluster, in this process and its children. An application
    with a hard-coded URL therefore needs no change, and cannot reach its real servers by accident.
    """

    def __init__(self, schema: str | os.PathLike[str] = "schema.yaml") -> None:
        self._original_path = Path(os.path.realpath(schema))
        text = _build_embedded_schema(self._original_path)
        self._directory = Path(tempfile.mkdtemp(prefix="shardsql-")).resolve()
        self.path = self._directory / "schema.yaml"
        self.url = f"mysql+shardsql:///{self.path}"
        self.path.write_text(text, encoding="utf-8")
        self._previous_override = _set_schema_override(self._original_path, str(self.path))
        try:
            load_schema(self.path)
        except SchemaError as error:
            self.close()
            cause = str(error).partition(": ")[2]  # The copy's line numbers would mislead.
            raise SchemaError(f"{self._original_path}: {cause}") from None

    def connect(self, **options: Any) -> dbapi.Connection:
        return dbapi.connect(self.path, **options)

    def delete_rows(self, keep: tuple[str, ...] = _MIGRATION_TABLES) -> None:
        """Delete the rows of every table except those in `keep`. Id counters are not reset."""
        with allow_scatter(), self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(f"SET foreign_key_checks = 0, sql_safe_updates = 0, sql_select_limit = {UNLIMITED}")
            cursor.execute("SHOW FULL TABLES")
            for name, table_type in cursor.fetchall():
                if table_type == "BASE TABLE" and name not in keep:
                    cursor.execute(f"DELETE FROM {quote_ident(name)}")
            connection.commit()

    def close(self) -> None:
        """Stop the servers and delete their data."""
        if not self._directory.exists():
            return
        _set_schema_override(self._original_path, self._previous_override)
        self.path.unlink()
        server.disable_servers(self._directory)
        shutil.rmtree(self._directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _set_schema_override(original: Path, replacement: str | None) -> str | None:
    """Redirect the schema file `original` to `replacement`, or to itself if None, and return the previous override."""
    overrides: dict[str, str] = json.loads(os.environ.pop(SCHEMA_OVERRIDES_VARIABLE, "{}"))
    previous = overrides.pop(str(original), None)
    if replacement:
        overrides[str(original)] = replacement
    if overrides:
        os.environ[SCHEMA_OVERRIDES_VARIABLE] = json.dumps(overrides)
    return previous


def _build_embedded_schema(path: Path) -> str:
    """Return the text of the schema file at `path` with every datanode changed to `embedded`.

    URLs are removed before variables are expanded, so their passwords need not be set.
    """
    try:
        variables = Variables(path.read_text(encoding="utf-8-sig"))
        root = yaml.compose(variables.masked, Loader=yaml.BaseLoader)
    except OSError, UnicodeError, yaml.YAMLError:
        root = None
    if not isinstance(root, yaml.MappingNode):
        load_schema(path)  # Its error names the cause, and quotes no password.
        raise SchemaError(f"{path}: cannot read the schema")
    root.value = [(key, value) for key, value in root.value if key.value not in _DEPLOYMENT_SECTIONS]
    for key, value in root.value:
        if key.value == "datanodes" and isinstance(value, yaml.MappingNode):
            value.value = [(name, yaml.ScalarNode(key.tag, "embedded")) for name, _ in value.value]
    try:
        _expand_variables(root, variables, set())
    except VariableError as error:
        raise SchemaError(f"{path}: {error}") from None
    return str(yaml.serialize(root, Dumper=yaml.BaseDumper, allow_unicode=True))


def _expand_variables(node: yaml.Node, variables: Variables, seen: set[yaml.Node]) -> None:
    if node in seen:
        return
    seen.add(node)
    if isinstance(node, yaml.ScalarNode):
        node.value = variables.expand_references(node.value, url=False)
        return
    for item in node.value:
        for child in item if isinstance(node, yaml.MappingNode) else (item,):
            _expand_variables(child, variables, seen)
