"""Compares CREATE TABLE statements, ignoring differences in how a server prints them."""

import re

from shardsql.sql.table_definitions import format_foreign_key, parse_definition

_TABLESPACE = re.compile(r"/\*!\d+ TABLESPACE `innodb_\w+` \*/")
_CHARSET = re.compile(r" CHARACTER SET \w+(?= COLLATE )")


def format_difference(actual: set[str], expected: set[str]) -> str:
    """Describe how `actual` differs from `expected`. Both are results of `normalize_definition`."""
    differences = [f"has {part}" for part in actual - expected] + [f"lacks {part}" for part in expected - actual]
    return ", and ".join(sorted(differences))


def normalize_definition(definition: str) -> set[str]:
    """Return the CREATE TABLE `definition` as a comparable set, in which the order of columns matters but not of keys.

    Defaults that a server may print explicitly after an ALTER are removed.
    """
    parsed = parse_definition(definition)
    columns = [part for part in parsed.elements if part.kind == "column"]
    parts = {f"column {number}, {_CHARSET.sub('', part.text)}" for number, part in enumerate(columns, 1)}
    parts |= {part.text for part in parsed.elements if part.kind not in ("column", "foreign")}
    for key, _ in parsed.parse_foreign_keys(""):
        parts.add(format_foreign_key(key, None).replace(" ON DELETE NO ACTION", "").replace(" ON UPDATE NO ACTION", ""))
    return parts | {_TABLESPACE.sub("", parsed.options).strip()}
