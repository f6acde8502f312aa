"""Imports Cobar's schema.xml and rule.xml."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.parsers import expat

from shardsql.errors import SchemaError
from shardsql.importers.schema_builder import (
    MAX_EXPANDED_NAMES,
    DatabaseAddress,
    SchemaBuilder,
    SourceLocation,
    build_library_settings,
    build_unreachable_node_error,
    read_bytes,
    validate_name,
)

_SLOT_COUNT = 1024
_HEADER_COMMENT = """Imported from Cobar. Set the password variables, then run `shardsql adopt`.
Cobar can leave rows misplaced or doubled; the audit that `adopt` begins with reports them."""


@dataclass
class _Element:
    tag: str
    attributes: dict[str, str]
    location: SourceLocation
    text: str = ""
    children: list[_Element] = field(default_factory=list)

    def __getitem__(self, attribute: str) -> str:
        if not self.attributes.get(attribute, "").strip():
            raise self.location.build_error(f"<{self.tag}> needs the attribute '{attribute}'")
        return self.attributes[attribute].strip()

    def find_children(self, tag: str) -> list[_Element]:
        return [child for child in self.children if child.tag == tag]

    def get_only_child(self, tag: str) -> _Element:
        if len(matches := self.find_children(tag)) != 1:
            raise self.location.build_error(f"<{self.tag}> needs exactly one <{tag}>")
        return matches[0]

    def get_named_child(self, tag: str, name: str, referrer: SourceLocation) -> _Element:
        for child in self.find_children(tag):
            if child["name"] == name or (tag == "function" and child["name"].upper() == name.upper()):
                return child
        raise referrer.build_error(f"there is no <{tag}> named '{name}' in {self.location.path.name}")

    def get_property(self, name: str, default: str = "") -> str:
        return {child["name"]: child.text.strip() for child in self.find_children("property")}.get(name, default)


def _read_xml(path: Path) -> _Element:
    """Parse the XML file at `path` into elements with line numbers. No DTD is loaded, and entities are rejected."""
    parser = expat.ParserCreate()
    stack = [_Element("", {}, SourceLocation(path, 1))]

    def handle_start_tag(tag: str, attributes: dict[str, str]) -> None:
        stack[-1].children.append(_Element(tag, attributes, SourceLocation(path, parser.CurrentLineNumber)))
        stack.append(stack[-1].children[-1])

    def handle_text(data: str) -> None:
        stack[-1].text += data

    def reject_entity(name: str, *_: object) -> None:
        raise SourceLocation(path, parser.CurrentLineNumber).build_error(
            f"the entity '{name}' is not expanded; write its text out"
        )

    parser.StartElementHandler, parser.EndElementHandler = handle_start_tag, lambda _: stack.pop()
    parser.CharacterDataHandler, parser.buffer_text = handle_text, True
    parser.EntityDeclHandler = parser.SkippedEntityHandler = reject_entity
    try:
        parser.Parse(read_bytes(path), True)
    except expat.ExpatError as error:
        raise SourceLocation(path, error.lineno).build_error(
            f"not well-formed XML: {expat.ErrorString(error.code)}"
        ) from None
    except (ValueError, LookupError) as error:
        raise SourceLocation(path, 1).build_error(f"{error}; save the file as UTF-8") from None
    return stack[0].children[0]


def _expand_names(text: str, source_location: SourceLocation, template: str = "{}[{}]") -> list[str]:
    """Expand the ranges in a list of names: `dn$0-2, other` -> dn[0], dn[1], dn[2], other."""
    names = []
    for part in filter(None, map(str.strip, text.split(","))):
        if (span := re.fullmatch(r"(.*)\$([0-9]{1,9})-([0-9]{1,9})", part)) is None:
            names.append(part)
        elif not 0 <= int(span[3]) - int(span[2]) < MAX_EXPANDED_NAMES - len(names):
            raise source_location.build_error(f"the range {part} is backwards or too long")
        else:
            names += [template.format(span[1], number) for number in range(int(span[2]), int(span[3]) + 1)]
    return names


def _index_by_name(name: str, items: list[Any]) -> dict[str, Any]:
    return {name: items[0]} if len(items) == 1 else {f"{name}[{number}]": item for number, item in enumerate(items)}


def _find_property_children(element: _Element, property_name: str, tag: str) -> list[_Element]:
    return element.get_named_child("property", property_name, element.location).find_children(tag)


def _parse_data_sources(root: _Element) -> dict[str, DatabaseAddress]:
    sources: dict[str, DatabaseAddress] = {}
    for source in root.find_children("dataSource"):
        databases = []
        for location in _find_property_children(source, "location", "location"):
            if (parts := re.fullmatch(r"([\w.-]+):([0-9]{1,5})/(.+)", location.text.strip())) is None:
                raise location.location.build_error("a location must be host:port/database")
            login = source.get_property("user", "root"), source.get_property("password")
            names = (
                validate_name(name, location.location) for name in _expand_names(parts[3], location.location, "{}{}")
            )
            databases += [DatabaseAddress(parts[1], int(parts[2]), *login, name) for name in names]
        sources |= _index_by_name(source["name"], databases)
    return sources


def _parse_data_nodes(root: _Element) -> dict[str, tuple[DatabaseAddress, ...]]:
    """Return the databases of each data node by name: its primary, then its standbys."""
    sources = _parse_data_sources(root)
    nodes: dict[str, tuple[DatabaseAddress, ...]] = {}
    for node in root.find_children("dataNode"):
        references = _find_property_children(node, "dataSource", "dataSourceRef")
        columns = [
            [_get_defined(sources, name, ref.location) for name in _expand_names(ref.text, ref.location)]
            for ref in references
        ]
        if len(set(map(len, columns))) != 1:
            raise node.location.build_error(f"the dataSourceRef elements of '{node['name']}' must be equally long")
        nodes |= _index_by_name(node["name"], list(zip(*columns, strict=True)))
    return nodes


def _get_defined(definitions: dict[str, Any], name: str, source_location: SourceLocation) -> Any:
    if name not in definitions:
        raise source_location.build_error(f"'{name}' is not defined")
    return definitions[name]


def _parse_integers(function: _Element, property_name: str) -> list[int]:
    parts = [part.strip() for part in function.get_property(property_name).split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", part) for part in parts):
        raise function.location.build_error(
            f"'{property_name}' of '{function['name']}' must be whole numbers with commas between"
        )
    return list(map(int, parts))


def _parse_slots(function: _Element) -> tuple[dict[str, Any], int]:
    counts, lengths = _parse_integers(function, "partitionCount"), _parse_integers(function, "partitionLength")
    if len(counts) != len(lengths) or math.sumprod(counts, lengths) != _SLOT_COUNT:
        raise function.location.build_error(
            f"Cobar would not load '{function['name']}': count x length must total {_SLOT_COUNT}"
        )
    return {"count": counts, "length": lengths}, sum(counts)


def _convert_file_map(function: _Element, node_count: int) -> dict[str, Any]:
    """Convert a PartitionByFileMap `function` to rule settings.

    The map file is read from the directory of rule.xml, whatever directory its path names.
    """
    path = function.location.path.with_name(
        re.split(r"[/\\]", function.get_property("fileMapPath"))[-1] or "fileMapPath"
    )
    try:
        lines = read_bytes(path).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise SchemaError(f"{path}: the file is not UTF-8; save it in that encoding") from None
    pins: dict[int | str, int] = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        key, _, index = map(str.strip, line.partition("="))
        if line.startswith(("#", "//")) or not key or not re.fullmatch("[0-9]{1,9}", index):
            continue
        if int(index) >= node_count or "${" in key:
            raise SourceLocation(path, number).build_error(
                f"{key!r} can't go to data node {index}: the table has {node_count}"
            )
        # The column may be text or an integer.
        pins |= dict.fromkeys([key, int(key)] if re.fullmatch("0|-?[1-9][0-9]{0,19}", key) else [key], int(index))
    if not pins:
        raise SchemaError(f"{path}: the file has no line of the form key=node")
    default = {"otherwise": _parse_integers(function, "defaultNode")[0]} if function.get_property("defaultNode") else {}
    return {"function": "routing_table", "pins": pins, **default, "exact_text": True}


def _convert_function(function: _Element, node_count: int) -> tuple[dict[str, Any], int]:
    """Return the rule settings for `function`, and how many of the table's data nodes it uses."""
    kind = function["class"].removeprefix("com.alibaba.cobar.route.function.")
    if kind == "PartitionByFileMap":
        return _convert_file_map(function, node_count), node_count
    if kind not in ("PartitionByLong", "PartitionByString"):
        raise function.location.build_unsupported_error(f"the function class {kind}")
    slots, used_count = _parse_slots(function)
    if kind == "PartitionByLong":
        return {"function": "partition_by_long", **slots, "exact_text": True}, used_count
    hash_slice = function.get_property("hashSlice") or function.get_property("hashLength", "8")
    if not re.fullmatch(r"-?[0-9]+|(-?[0-9]+)?:(-?[0-9]+)?", hash_slice := hash_slice.replace(" ", "")):
        raise function.location.build_error(f"'{hash_slice}' is not a hashSlice")
    return {"function": "partition_by_string", **slots, "slice": hash_slice, "exact_text": True}, used_count


def _resolve_table_rule(rules: _Element, table: _Element) -> tuple[_Element, str]:
    """Return the function that shards `table`, and its column."""
    table_rule = rules.get_named_child("tableRule", table["rule"], table.location)
    if len(alternatives := table_rule.find_children("rule")) != 1:
        raise table_rule.location.build_unsupported_error(
            f"the tableRule '{table['rule']}', which has {len(alternatives)} rules"
        )
    columns, algorithm = alternatives[0].get_only_child("columns"), alternatives[0].get_only_child("algorithm")
    call = re.fullmatch(r"\s*(\w+)\s*\(\s*\$\{\s*(\w+)\s*\}\s*\)\s*", algorithm.text)
    if call and call[2].lower() != columns.text.strip().lower():
        raise columns.location.build_error(
            f"the rule lists '{columns.text.strip()}', but its algorithm reads '{call[2]}'"
        )
    if call is None:
        raise algorithm.location.build_unsupported_error(
            f"the algorithm {algorithm.text.strip()}: only function(${{column}})"
        )
    return rules.get_named_child("function", call[1], algorithm.location), columns.text.strip()


def _select_schema(root: _Element, name: str | None) -> _Element:
    schemas = root.find_children("schema")
    if name:
        return root.get_named_child("schema", name, root.location)
    if len(schemas) != 1:
        names = ", ".join(schema["name"] for schema in schemas) or "none"
        raise root.location.build_error(f"a cluster is one schema, so choose one with --name (found: {names})")
    return schemas[0]


def import_cobar(directory: Path, name: str | None = None) -> str:
    """Return the schema.yaml text for the Cobar configuration in `directory`. `name` selects among several schemas."""
    root = _read_xml(directory / "schema.xml")
    schema, nodes = _select_schema(root, name), _parse_data_nodes(root)
    builder = SchemaBuilder(schema["name"], _HEADER_COMMENT)
    builder.ensure_valid_name(node[0] for node in nodes.values())

    def add_node(node: tuple[DatabaseAddress, ...], source_location: SourceLocation) -> str:
        return builder.add_datanode(node[0], source_location, node[1:])

    default = _get_defined(nodes, schema["dataNode"], schema.location) if "dataNode" in schema.attributes else None
    if default:
        add_node(default, schema.location)
        builder.adopt_from = default[0].name
    rules = (
        _read_xml(directory / "rule.xml")
        if any("rule" in t.attributes for t in schema.find_children("table"))
        else root
    )
    for table in schema.find_children("table"):
        node_names = _expand_names(table["dataNode"], table.location)
        table_nodes = [_get_defined(nodes, node, table.location) for node in node_names]
        names = [
            validate_name(table_name, table.location) for table_name in _expand_names(table["name"], table.location)
        ]
        if "rule" not in table.attributes:
            if table_nodes != [default]:
                raise table.location.build_unsupported_error(
                    f"'{names[0]}', which has no rule and is not on the default data node"
                )
            builder.tables |= dict.fromkeys(names, "single")
            continue
        function, column = _resolve_table_rule(rules, table)
        settings, used_count = _convert_function(function, len(table_nodes))
        if used_count > len(table_nodes):
            raise table.location.build_error(
                f"'{function['name']}' makes {used_count} shards, but '{names[0]}' has {len(table_nodes)} data nodes"
            )
        if used_count < len(table_nodes):
            raise build_unreachable_node_error(table.location, names[0], node_names[used_count])
        datanodes = [add_node(node, table.location) for node in table_nodes]
        rule = builder.add_rule(
            table["rule"], settings | build_library_settings(datanodes, [node[0].name for node in table_nodes])
        )
        builder.tables |= {table_name: {"rule": rule, "key": column} for table_name in names}
    if not builder.datanodes:
        raise schema.location.build_error(f"the schema '{schema['name']}' has no data node")
    return builder.render_yaml()
