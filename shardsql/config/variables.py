"""Expands `${VAR}` and `${VAR:-default}` in schema.yaml."""

import os
import re
from difflib import get_close_matches
from urllib.parse import quote

_INNERMOST_REFERENCE = re.compile(r"\$\{([^{}\n]*)\}")
_REFERENCE = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(?::-(.*))?")
_MARKER = re.compile("\ue000([0-9]+)\ue001")


class VariableError(ValueError):
    """A reference is malformed, or its variable is not set."""


class Variables:
    """The environment variable references in one file.

    YAML parses `masked`, in which each reference is replaced by a marker. A reference therefore needs no quotes inside
    brackets, one in a comment is ignored, and no variable's value is ever parsed as YAML.
    """

    def __init__(self, text: str) -> None:
        self._references: list[str] = []
        replaced_count = 1
        while replaced_count:
            text, replaced_count = _INNERMOST_REFERENCE.subn(self._mask_reference, text)
        self.masked = text

    def _mask_reference(self, match: re.Match[str]) -> str:
        self._references.append(match[1])
        return f"\ue000{len(self._references) - 1}\ue001"

    def expand_references(self, text: str, *, url: bool) -> str:
        """Replace the markers in `text` with their values. If `url`, percent-encode those in credentials or options."""
        if "${" in text:
            raise VariableError("a variable is written ${NAME} or ${NAME:-default}; this one is not closed")

        def resolve_marker(marker: re.Match[str]) -> str:
            value = self._resolve_reference(self._references[int(marker[1])], url=url)
            if url and _needs_url_escaping(text[: marker.start()], text[marker.end() :]):
                return quote(value, safe=":", errors="surrogateescape")
            return value

        return _MARKER.sub(resolve_marker, text)

    def _resolve_reference(self, reference: str, *, url: bool) -> str:
        match = _REFERENCE.fullmatch(reference)
        if not match:
            raise VariableError("a variable is written ${NAME} or ${NAME:-default}")
        name, default = match.groups()
        value = os.environ.get(name)
        if not value and default is not None:
            return self.expand_references(default, url=url)
        if value is None:
            matches = get_close_matches(name, list(os.environ), n=1, cutoff=0.8)
            suggestion = f"did you mean {matches[0]}?" if matches else f"set it, or give a default: ${{{name}:-value}}"
            raise VariableError(f"the environment variable {name} is not set; {suggestion}")
        return value


def _needs_url_escaping(before: str, after: str) -> bool:
    """Return whether a reference between `before` and `after` is in a URL's credentials or in an option's value.

    Anywhere else, the variable may contain URL syntax.
    """
    if "?" in before:
        return "=" in re.split("[?&]", before)[-1]
    return bool(before) and "@" in after.partition("?")[0]
