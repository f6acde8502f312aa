"""Edits the datanodes and libraries in a schema file's text, and preserves everything else in it."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence

import yaml

_VARIABLE = re.compile(r"\$\{[^{}\n]*\}")
_COMMENT = re.compile(r"(?<!\S)#.*")
_PLAIN_SCALAR = re.compile(r"\w(?:[\w:/@.%&=+-]*[\w/])?")


def add_datanode(text: str, name: str, url: str) -> str:
    """Return `text` with the entry `name: url` appended to `datanodes`."""
    datanodes = _get_child(_parse_yaml(text), "datanodes")
    last_key, last = datanodes.value[-1]
    entry = f"{_format_scalar(name)}: {_format_scalar(url)}"
    end = _find_end_offset(last)
    if datanodes.flow_style:
        return f"{text[:end]}, {entry}{text[end:]}"
    end = _find_line_end(text, end)
    return f"{text[:end]}\n{' ' * last_key.start_mark.column}{entry}{text[end:]}"


def remove_datanode(text: str, name: str) -> str:
    """Return `text` without the datanode `name` and the comments on its lines."""
    datanodes = _get_child(_parse_yaml(text), "datanodes")
    entries = datanodes.value
    index = next(position for position, (key, _) in enumerate(entries) if key.value == name)
    start, end = entries[index][0].start_mark.index, _find_end_offset(entries[index][1])
    if not datanodes.flow_style:
        start, end = text.rindex("\n", 0, start), _find_line_end(text, end)
    elif index:
        start = _find_end_offset(entries[index - 1][1])
    else:
        end = entries[1][0].start_mark.index
    return text[:start] + text[end:]


def set_libraries(text: str, rules: Mapping[str, Sequence[str]]) -> str:
    """Return `text` with the `libraries` of each of `rules` replaced, keeping their YAML style and comments."""
    for rule, libraries in rules.items():
        node = _get_child(_get_child(_get_child(_parse_yaml(text), "rules"), rule), "libraries")
        start, end = node.start_mark.index, _find_end_offset(node)
        if isinstance(node, yaml.SequenceNode):
            entries, brackets, bullet = list(map(_format_scalar, libraries)), "[]", "- "
        else:
            entries, brackets, bullet = _format_ranges(libraries), "{}", ""
        comments, new_line = _COMMENT.findall(text[start:end]), "\n" + " " * node.start_mark.column
        if node.flow_style:
            content = "".join(f" {comment}{new_line}" for comment in comments) + ", ".join(entries)
            replacement = brackets[0] + content + brackets[1]
        else:
            replacement = new_line.join([*comments, *(bullet + entry for entry in entries)])
        text = text[:start] + replacement + text[end:]
    return text


def _format_scalar(text: str) -> str:
    return text if _PLAIN_SCALAR.fullmatch(_VARIABLE.sub("x", text)) else json.dumps(text, ensure_ascii=False)


def _format_ranges(libraries: Sequence[str]) -> list[str]:
    entries, first = [], 0
    for datanode, group in itertools.groupby(libraries):
        last = first + len(list(group)) - 1
        entries.append(f"{first if first == last else f'{first}-{last}'}: {_format_scalar(datanode)}")
        first = last + 1
    return entries


def _parse_yaml(text: str) -> yaml.Node:
    """Parse `text` with its variables masked. A mask of the same length hides the braces and preserves offsets."""
    replaced_count = 1
    while replaced_count:
        text, replaced_count = _VARIABLE.subn(lambda match: "x" * len(match[0]), text)
    root = yaml.compose(text, Loader=yaml.BaseLoader)
    assert isinstance(root, yaml.MappingNode)
    return root


def _get_child(mapping: yaml.Node, name: str) -> yaml.CollectionNode:
    child: yaml.CollectionNode = next(value for key, value in mapping.value if key.value == name)
    return child


def _find_end_offset(node: yaml.Node) -> int:
    """Return the offset at which the content of `node` ends.

    YAML's own end mark for a block includes trailing comments.
    """
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def _find_line_end(text: str, offset: int) -> int:
    return (text + "\n").index("\n", offset)
