"""Parses a YAML file into plain values, and records the line number of each."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from shardsql.config.variables import VariableError, Variables
from shardsql.errors import SchemaError

KeyPath = tuple[Any, ...]
"""The keys and list indexes that lead to a value."""

_MAX_DEPTH = 32
_INTEGER = re.compile(r"0|-?[1-9](?:[0-9]{0,64}|[0-9]{0,2}(?:_[0-9]{3}){1,20})")
_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]*)?\.[0-9]+")
_UNQUOTED_NO_BREAK_SPACE = re.compile(r"""^[^#"'\n]*\xa0""", re.MULTILINE)
_KEYWORD_VALUES = {"true": True, "false": False, "null": None, "~": None}


class _Loader(yaml.BaseLoader):
    """A loader that infers no types: `no`, `007` and `1:3` stay as written, and only an explicit tag is non-empty."""

    def resolve(self, *_: object) -> str:
        return ""


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SchemaError(f"{path}: cannot read the schema: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SchemaError(f"{path}, line {line}: the file is not UTF-8; save it in that encoding") from None


class Document:
    """A parsed YAML file, indexed by key path.

    `is_text` returns whether the scalars at a key path are never numbers or booleans, and `is_url` whether they are
    URLs.
    """

    def __init__(
        self, path: Path, text: str, *, is_text: Callable[[KeyPath], bool], is_url: Callable[[KeyPath], bool]
    ) -> None:
        self.path = path
        self._is_text = is_text
        self._is_url = is_url
        self._lines: dict[KeyPath, int] = {}
        self._variables = Variables(text)
        root = self._parse_yaml(self._variables.masked)
        if root is None:
            raise self._build_line_error(1, "the file is empty; it needs `name` and `datanodes`")
        self._lines[()] = _get_line_number(root)
        self._root = self._convert_node(root, ())

    def __getitem__(self, key_path: KeyPath) -> Any:
        value = self._root
        for key in key_path:
            value = value[key]
        return value

    def build_error(self, key_path: KeyPath, cause: str) -> SchemaError:
        """Return a SchemaError at the line of `key_path` or, if that value is absent, of its nearest ancestor."""
        while key_path not in self._lines:
            key_path = key_path[:-1]
        return self._build_line_error(self._lines[key_path], cause)

    def build_unknown_error(
        self, key_path: KeyPath, kind: str, name: object, valid_names: Iterable[str]
    ) -> SchemaError:
        """Return a SchemaError for an unknown `name`, with a suggestion from `valid_names`."""
        return self.build_error(
            key_path, f"unknown {kind} {format_redacted(name)}; {format_suggestion(name, valid_names)}"
        )

    def _build_line_error(self, line: int, cause: str) -> SchemaError:
        return SchemaError(f"{self.path}, line {line}: {cause}")

    def _parse_yaml(self, text: str) -> yaml.Node | None:
        # Pasted from a web page, it would be read as part of a name, and a misnamed table is silently single.
        if space := _UNQUOTED_NO_BREAK_SPACE.search(text):
            line = text.count("\n", 0, space.end()) + 1
            raise self._build_line_error(line, "a no-break space (U+00A0); use an ordinary space")
        # PyYAML's own errors quote the line, including passwords, so they are neither shown nor chained.
        try:
            root: yaml.Node | None = yaml.compose(text, Loader=_Loader)
        except yaml.MarkedYAMLError as error:
            line, cause = _describe_syntax_error(error)
        except yaml.reader.ReaderError as error:
            line, cause = text.count("\n", 0, error.position) + 1, "invalid YAML: a control character"
        else:
            return root
        raise self._build_line_error(line, cause)

    def _convert_node(self, node: yaml.Node, key_path: KeyPath) -> Any:
        if node.tag:
            raise self._build_line_error(
                _get_line_number(node), "YAML tags are not supported; write variables as ${NAME}"
            )
        if len(key_path) > _MAX_DEPTH:
            raise self._build_line_error(_get_line_number(node), "this value contains itself, or is nested too deeply")
        if isinstance(node, yaml.ScalarNode):
            return (
                self._convert_scalar(node, key_path, as_text=self._is_text(key_path))
                if node.value or node.style
                else None
            )
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, key_path)
        self._lines.update({(*key_path, index): _get_line_number(item) for index, item in enumerate(node.value)})
        return [self._convert_node(item, (*key_path, index)) for index, item in enumerate(node.value)]

    def _convert_mapping(self, node: yaml.MappingNode, key_path: KeyPath) -> dict[Any, Any]:
        values: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            line = _get_line_number(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._build_line_error(line, "a key must be a name, not a list or a mapping")
            if key_node.value == "<<":
                raise self._build_line_error(line, "YAML merge keys (<<) are not supported; write the keys out")
            key = self._convert_scalar(key_node, (), as_text=self._is_text(key_path))
            if key in values:
                first_line = self._lines[*key_path, key]
                raise self._build_line_error(
                    line, f"duplicate key {format_redacted(key)}; it is already on line {first_line}"
                )
            self._lines[*key_path, key] = line
            values[key] = self._convert_node(value_node, (*key_path, key))
        return values

    def _convert_scalar(self, node: yaml.ScalarNode, key_path: KeyPath, *, as_text: bool) -> Any:
        try:
            text = self._variables.expand_references(node.value, url=self._is_url(key_path))
        except VariableError as error:
            raise self._build_line_error(_get_line_number(node), str(error)) from None
        if as_text or node.style:
            return text
        if _INTEGER.fullmatch(text):
            return int(text)
        return float(text) if _FLOAT.fullmatch(text) else _KEYWORD_VALUES.get(text.lower(), text)


def format_redacted(value: object) -> str:
    """Format `value` for an error message, hiding it if it could be part of a URL and so contain a password."""
    text = repr(value)
    return "(not shown: it may hold a password)" if "@" in text or "://" in text else text


def find_closest_name(name: object, valid_names: Iterable[str]) -> str | None:
    """Return the entry of `valid_names` that is most similar to `name`, ignoring case, or None if none is similar."""
    by_lower_case = {candidate.lower(): candidate for candidate in valid_names}
    matches = get_close_matches(str(name).lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return a hint that gives the valid name closest to `name`, or all of `valid_names` if none is close."""
    choices = list(valid_names)
    if closest := find_closest_name(name, choices):
        return f"did you mean {format_redacted(closest)}?"
    return f"choose from {', '.join(map(format_redacted, choices))}" if choices else "none is defined"


def _get_line_number(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _describe_syntax_error(error: yaml.MarkedYAMLError) -> tuple[int, str]:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    problem = error.problem or ""
    if r"'\t'" in problem:
        return line, "YAML does not allow a tab here; use spaces"
    if problem.startswith("mapping values"):
        return line, "invalid YAML: an unexpected colon; check the indentation, and quote a value that ends in a colon"
    if problem.startswith("found undefined"):
        return line, "invalid YAML: an undefined alias or tag; quote a value that starts with * or !"
    if error.context and error.context_mark:
        return line, f"invalid YAML: {problem} ({error.context}, from line {error.context_mark.line + 1})"
    return line, f"invalid YAML: {problem}"
