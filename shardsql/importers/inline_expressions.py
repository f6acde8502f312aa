"""Parses the subset of ShardingSphere's inline expressions that can be evaluated without running Groovy."""

import itertools
import math
import re
from typing import Any

from shardsql.importers.schema_builder import MAX_EXPANDED_NAMES, SourceLocation, build_modulo_settings

JAVA_HASH = {"function": "hash_mod", "hash": "java", "exact_text": True}
_PLACEHOLDER = re.compile(r"\$(?:->)?\{([^{}]*)\}")
_NUMBER = r"(?:[1-9][0-9]{0,4}|0*[0-7])(?![0-9])"
"""Groovy reads a leading zero as octal, so 010 is not ten."""
_ITEM = rf"""'[\w-]*'|"[\w-]*"|{_NUMBER}"""
_FORMULA = re.compile(
    r"(?P<open>\()?(?:(?P<plain>\w+)|(?P<divided>\w+)\.intdiv\((?P<run>[1-9][0-9]{0,8})\)"
    r"|Math\.abs\((?P<hashed>\w+)\.hashCode\(\)\))"
    rf"%(?P<count>[1-9][0-9]{{0,3}})(?(open)\))(?:\+(?P<offset>{_NUMBER}))?"
)
_ABS_OF_REMAINDER = re.compile(r"Math\.abs\((\w+\.hashCode\(\))(%[0-9]+)\)")


def expand_expression(text: str, location: SourceLocation) -> list[str]:
    """Expand `text`, such as `ds_${0..1}.t_${['a', 'b']}, x.y`, to every combination, the rightmost varying fastest."""
    if "{" in _PLACEHOLDER.sub("", text):
        raise location.build_unsupported_error(f"the Groovy expression {text}: only a..b and lists")
    names: list[str] = []
    for expression in re.findall(r"(?:\$(?:->)?\{[^{}]*\}|[^,])+", text):
        parts = _PLACEHOLDER.split(expression.strip())
        choices = [_expand_placeholder(part, location) if index % 2 else [part] for index, part in enumerate(parts)]
        if len(names) + math.prod(map(len, choices)) > MAX_EXPANDED_NAMES:
            raise location.build_error(f"{expression.strip()} expands to more than {MAX_EXPANDED_NAMES:,} names")
        names += map("".join, itertools.product(*choices))
    return list(filter(None, names))


def _expand_placeholder(code: str, location: SourceLocation) -> list[str]:
    compact = code.replace(" ", "")
    if span := re.fullmatch(rf"({_NUMBER})\.\.({_NUMBER})", compact):
        first, last = int(span[1]), int(span[2])
        step = 1 if first <= last else -1
        return list(map(str, range(first, last + step, step)))
    if re.fullmatch(rf"\[(?:{_ITEM})(?:,(?:{_ITEM}))*\]", compact):
        return [item.strip("'\"") if item[0] in "'\"" else str(int(item)) for item in re.findall(_ITEM, compact)]
    raise location.build_unsupported_error(f"the Groovy expression {code.strip()}: only a..b and lists")


def convert_algorithm(text: str, column: str, location: SourceLocation) -> tuple[dict[str, Any], list[str]]:
    """Convert an inline algorithm such as `t_${id % 2}` to rule settings and the target name for each of its results.

    For a negative key, Groovy's % gives a name that does not exist, so the two agree on every stored row.
    """
    parts = _PLACEHOLDER.split(text.strip())
    code = parts[1].replace(" ", "") if len(parts) == 3 else ""
    formula = _FORMULA.fullmatch(_ABS_OF_REMAINDER.sub(r"Math.abs(\1)\2", code))
    if formula is None or (formula["plain"] or formula["divided"] or formula["hashed"]).lower() != column.lower():
        forms = f"{column} % n, {column}.intdiv(m) % n and Math.abs({column}.hashCode()) % n"
        raise location.build_unsupported_error(f"the inline algorithm {text.strip()}: only {forms}")
    count, offset = int(formula["count"]), int(formula["offset"] or 0)
    names = [f"{parts[0]}{number + offset}{parts[2]}" for number in range(count)]
    if formula["hashed"]:
        return JAVA_HASH, names
    return build_modulo_settings(count, int(formula["run"] or 1)), names
