"""SQL templates, built from slices of the user's text.

A template is a format string. `{0}`, `{1}`... are the statement's literals, so that one plan serves every statement
with the same fingerprint. Named fields are filled when the plan runs.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from shardsql.metadata.catalog import quote_ident
from shardsql.sql.ast import Node

Template = str
Edit = tuple[int, int, Template]

_FIELD = re.compile(r"\{\{|\}\}|\{(\w+)\}")


def find_fields(template: Template) -> list[str]:
    """Return the name of each field occurrence in `template`.

    Braces in the user's text are doubled, and are not fields.
    """
    return [field for field in _FIELD.findall(template) if field]


def split_at_field(template: Template, field: str) -> list[Template]:
    """Split `template` at each occurrence of `field`."""
    placeholder = f"{{{field}}}"
    if "{" + placeholder not in template:
        return template.split(placeholder)
    starts = [match.start() for match in _FIELD.finditer(template) if match[1] == field]
    ends = [0, *(start + len(placeholder) for start in starts)]
    return [template[begin:end] for begin, end in zip(ends, [*starts, len(template)], strict=True)]


def escape_braces(text: str) -> Template:
    """Return `text` as a template with no fields."""
    return text.replace("{", "{{").replace("}", "}}")


def quote_identifier(identifier: str) -> Template:
    """Return `identifier`, quoted, as a template."""
    return escape_braces(quote_ident(identifier))


class ParameterizedSql:
    """One statement of a fingerprint, as input to the planner. Its IN lists are reduced to one member."""

    def __init__(self, texts: Sequence[str], literals: Sequence[str]) -> None:
        self.literals = literals
        self._literal_spans: list[tuple[int, int]] = []
        fragments, offset = [], 0
        for text, literal in zip(texts, literals, strict=True):
            rendered = "(0)" if literal.startswith("(") else literal
            offset += len(text)
            if rendered:
                self._literal_spans.append((offset, offset + len(rendered)))
            offset += len(rendered)
            fragments += [text, rendered]
        self.sql = "".join(fragments)

    def render(self, node: Node, edits: Iterable[Edit] = ()) -> Template:
        """Return the text of `node` as a template, with `edits` applied."""
        return self.render_span(node.start, node.end, edits)

    def render_span(self, start: int, end: int, edits: Iterable[Edit] = ()) -> Template:
        """Return the text from `start` to `end` as a template, with `edits` applied.

        An edit inside another is dropped.
        """
        fragments, offset = [], start
        for edit_start, edit_end, replacement in sorted(
            edits, key=lambda edit: (edit[0], edit[0] != edit[1], -edit[1])
        ):
            if offset <= edit_start and edit_end <= end:
                fragments += [self._render_unedited(offset, edit_start), replacement]
                offset = edit_end
        return "".join([*fragments, self._render_unedited(offset, end)])

    def _render_unedited(self, start: int, end: int) -> Template:
        fragments, index = [], bisect_left(self._literal_spans, (start, 0))
        while index < len(self._literal_spans) and self._literal_spans[index][1] <= end:
            fragments += [escape_braces(self.sql[start : self._literal_spans[index][0]]), f"{{{index}}}"]
            start = self._literal_spans[index][1]
            index += 1
        return "".join([*fragments, escape_braces(self.sql[start:end])])

    def get_source_text(self, node: Node) -> str:
        """Return the text of `node` with its original literals."""
        return self.render(node).format(*self.literals)

    def get_list_slot(self, node: Node) -> int | None:
        """Return the literal index of the parenthesized list `node`, or None unless the whole list is one literal."""
        index = bisect_left(self._literal_spans, (node.start, 0))
        return index if self._literal_spans[index : index + 1] == [(node.start, node.end)] else None

    def find_pinned_literals(self, variable_literals: Iterable[Node]) -> tuple[int, ...]:
        """Return the indexes of the literals that must match for a plan to be reused.

        These are all that don't overlap `variable_literals`.
        """
        unpinned = {bisect_left(self._literal_spans, (node.end, 0)) - 1: node for node in variable_literals}
        return tuple(
            index
            for index, (_, end) in enumerate(self._literal_spans)
            if index not in unpinned or unpinned[index].start >= end
        )
