"""The placement as JSON. docs/internals/storage.md describes the format; a change to it needs a new FORMAT."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardsql.errors import ClusterError
from shardsql.metadata import placement
from shardsql.metadata.stored_classes import STORED_CLASSES
from shardsql.rules import Rule

FORMAT = 1

_BY_TAG = {stored_class.tag: stored_class for stored_class in STORED_CLASSES}
_BY_CLASS = {stored_class.python_class: stored_class for stored_class in STORED_CLASSES}


def serialize_placement(value: placement.Placement) -> str:
    return json.dumps(_encode_value(value), separators=(",", ":"))


def deserialize_placement(text: str, stored_format: int, file: Path) -> placement.Placement:
    """Parse the stored JSON `text`. Custom rule functions are imported only if the schema `file` names them."""
    if stored_format > FORMAT:
        raise ClusterError(f"the cluster is stored in format {stored_format}, which needs a newer shardsql")
    value: placement.Placement = _decode_value(json.loads(text), file)
    return value


def _encode_value(value: Any) -> Any:
    """Convert `value` to JSON data. Every object becomes {tag: content}, without the fields that have their default."""
    if isinstance(value, Rule):
        return {"rule": [value.name, value.to_json()]}
    if isinstance(value, placement.Library):
        return {"library": [value.datanode, value.database]}
    if stored_class := _BY_CLASS.get(type(value)):
        defaults, items = stored_class.defaults, stored_class.encode(value).items()
        content = {name: _encode_value(item) for name, item in items if name not in defaults or item != defaults[name]}
        return {stored_class.tag: content}
    if isinstance(value, Mapping):
        return {"map": {name: _encode_value(item) for name, item in value.items()}}
    return [_encode_value(item) for item in value] if isinstance(value, tuple) else value


def _check_function(function: str, file: Path) -> None:
    """Refuse a rule function that `file` does not name, since importing it would run code that a datanode chose."""
    whole_name = rb"(?<![\w.])%s(?!\.?\w)" % re.escape(function.encode())
    if ":" in function and not re.search(whole_name, file.read_bytes()):
        raise ClusterError(f"the cluster places rows by {function}; name it in {file}, if only in a comment")


def _decode_value(value: Any, file: Path) -> Any:
    if isinstance(value, list):
        return tuple(_decode_value(item, file) for item in value)
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "rule":
        _check_function(content[1]["function"], file)
        return Rule.from_json(*content)
    if tag == "library":
        return placement.Library(datanode=content[0], database=content[1])
    items = {name: _decode_value(item, file) for name, item in content.items()}
    if tag == "map":
        return items
    stored_class = _BY_TAG[tag]
    decoded = stored_class.decode({**stored_class.defaults, **items})
    if unknown := items.keys() - stored_class.encode(decoded).keys():  # The next write would drop it.
        raise ClusterError(f"the stored placement has the field {tag}.{min(unknown)}, which needs a newer shardsql")
    return decoded
