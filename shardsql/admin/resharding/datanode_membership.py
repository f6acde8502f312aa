"""Edits the schema file to add or remove a datanode, and rebalances its libraries."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shardsql.admin.inspection.table_sizes import measure_table_sizes
from shardsql.admin.resharding import balance, schema_editor
from shardsql.cluster.cluster import Cluster
from shardsql.config import load_schema
from shardsql.errors import SchemaError, get_error_message
from shardsql.metadata.schema import Schema
from shardsql.relocation import fences


class SchemaEdit(NamedTuple):
    """The edited text of a schema file, and the schema that it describes."""

    text: str
    schema: Schema

    def save(self) -> None:
        """Replace the schema file atomically, since applications may read it at any moment."""
        path = self.schema.path.resolve()
        temp_path, old_stat = _write_temp_file(path, self.text), path.stat()
        temp_path.chmod(old_stat.st_mode)
        if os.geteuid() == 0:
            os.chown(temp_path, old_stat.st_uid, old_stat.st_gid)
        temp_path.replace(path)


def plan_datanode_addition(cluster: Cluster, schema: Schema, name: str, url: str) -> SchemaEdit:
    """Return the edit that adds the datanode `name` at `url` and assigns libraries to it.

    If the file already has that datanode, as after an interruption, only its libraries are rebalanced.
    """
    text = schema.path.read_text(encoding="utf-8")
    if name in schema.datanodes:
        reapplied = _build_validated_edit(
            schema, schema_editor.remove_datanode(schema_editor.add_datanode(text, name, url), name), {}
        )
        if reapplied.schema.datanodes[name].primary != schema.datanodes[name].primary:
            raise SchemaError(f"{schema.path} already has a datanode {name}, at another URL")
    else:
        text = schema_editor.add_datanode(text, name, url)
    weights = _measure_library_weights(cluster, schema)
    rules = {
        rule.name: balance.rebalance_for_addition(rule.libraries, weights[rule.name], name)
        for rule in schema.rules.values()
        if name not in rule.libraries
    }
    return _build_validated_edit(schema, text, rules)


def plan_datanode_removal(cluster: Cluster, schema: Schema, name: str) -> SchemaEdit:
    """Return the edit that removes the datanode `name` and reassigns its libraries."""
    text = schema.path.read_text(encoding="utf-8")
    if name not in schema.datanodes:
        if name not in cluster.placement.datanodes:
            raise SchemaError(f"there is no datanode {name}; choose from {', '.join(schema.datanodes)}")
        return SchemaEdit(text, schema)
    others = [other for other in schema.datanodes if other != name]
    if not others:
        raise SchemaError(f"{name} is the only datanode; add another first")
    weights = _measure_library_weights(cluster, schema)
    rules = {
        rule.name: balance.rebalance_for_removal(rule.libraries, weights[rule.name], name, others)
        for rule in schema.rules.values()
    }
    return _build_validated_edit(schema, schema_editor.remove_datanode(text, name), rules)


def _measure_library_weights(cluster: Cluster, schema: Schema) -> dict[str, list[float]]:
    if cluster.refresh_placement().move:
        fences.abort_abandoned_move(cluster)
    return balance.compute_library_weights(schema, cluster.placement, measure_table_sizes(cluster, cluster.placement))


def _build_validated_edit(schema: Schema, text: str, rules: Mapping[str, tuple[str, ...]]) -> SchemaEdit:
    text = schema_editor.set_libraries(
        text, {name: new for name, new in rules.items() if new != schema.rules[name].libraries}
    )
    temp_path = _write_temp_file(schema.path, text)
    try:
        edited = replace(load_schema(temp_path), path=schema.path)
    except SchemaError as error:
        raise SchemaError(get_error_message(error).replace(str(temp_path), f"{schema.path} as edited")) from None
    finally:
        temp_path.unlink()
    if any(edited.rules[name].libraries != libraries for name, libraries in rules.items()):
        raise SchemaError(f"{schema.path} shares a list of libraries between rules; edit it by hand, then apply")
    return SchemaEdit(text, edited)


def _write_temp_file(path: Path, text: str) -> Path:
    """Write `text` to a temporary file and return its path.

    It is in the directory of `path`, so relative paths resolve alike, and private, since it may contain passwords.
    """
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", dir=path.parent, prefix=f".{path.name}.", delete=False
    ) as file:
        file.write(text)
    return Path(file.name)
