"""Parses the `rules` and `tables` sections, which determine where rows are stored."""

import re
from collections.abc import Collection, Mapping
from typing import cast, get_args

from shardsql.config.document import Document, KeyPath, format_redacted
from shardsql.config.sections import (
    RuleSection,
    SplitSection,
    TableSection,
    read_section,
)
from shardsql.metadata.schema import Broadcast, Child, IdGeneratorName, Layout, Sharded, Single, Split
from shardsql.rules import FUNCTIONS, MAX_LIBRARIES, Rule, RuleError

_LIBRARY_RANGE = re.compile(r"([0-9]{1,18})(?: *- *([0-9]{1,18}))?")
_NUMBER_PLACEHOLDER = re.compile(r"\{n(?::0([1-9]))?\}")
_PHYSICAL_NAME = re.compile(r"[\w$-]{1,64}")
_UNSHARDED_LAYOUTS: Mapping[str, Layout] = {"broadcast": Broadcast(), "single": Single()}


def read_rule(document: Document, name: str, datanodes: Collection[str]) -> Rule:
    """Parse and validate the rule `name`, whose libraries must be on `datanodes`."""
    key_path = ("rules", name)
    section = read_section(document, key_path, RuleSection)
    _check_options(document, key_path, section)
    libraries = _parse_libraries(document, (*key_path, "libraries"), datanodes)
    try:
        return Rule(name, section.function, libraries, section.model_extra or {}, section.exact_text, section.buckets)
    except RuleError as error:
        raise document.build_error((*key_path, error.option), f"rule '{name}': {error}") from None


def _check_options(document: Document, key_path: KeyPath, section: RuleSection | SplitSection) -> None:
    if ":" in section.function:
        return
    if section.function not in FUNCTIONS:
        raise document.build_unknown_error(
            (*key_path, "function"), "function", section.function, (*FUNCTIONS, "package.module:name")
        )
    keys = (*type(section).model_fields, *FUNCTIONS[section.function])
    for option in section.model_extra or {}:
        if option not in keys:
            raise document.build_unknown_error((*key_path, option), "key", option, keys)


def read_databases(document: Document, rule: Rule) -> tuple[str, ...]:
    """Return the database names of `rule`, given as a list or as a pattern such as `shop_{n}` or `shop_{n:02}`."""
    key_path = ("rules", rule.name, "databases")
    value, count = document[key_path[:-1]].get("databases"), len(rule.libraries)
    if not value:
        return ()
    if isinstance(value, str) and (placeholder := _NUMBER_PLACEHOLDER.search(value)):
        value = [value.replace(placeholder[0], f"{n:0{placeholder[1] or 1}}") for n in range(count)]
    names = _parse_names(document, key_path, value, '`databases` must be a list, or a pattern such as "shop_{n}"')
    if len(names) != count:
        raise document.build_error(key_path, f"`databases` names {len(names)} databases for {count} libraries")
    for name in names:
        check_existing_database(document, key_path, name)
    if len(set(zip(rule.libraries, names, strict=True))) < count:
        raise document.build_error(
            key_path, "two libraries of one rule can't be the same database on the same datanode"
        )
    return names


def check_existing_database(document: Document, key_path: KeyPath, name: str) -> None:
    """Raise SchemaError if the database `name` is reserved for the cluster's own use."""
    cluster = str(document[("name",)]).lower()
    if name.lower() == cluster or name.lower().startswith(f"{cluster}__"):
        raise document.build_error(
            key_path, f"the cluster keeps the database {format_redacted(name)} for itself; give it another `name`"
        )


def _parse_names(document: Document, key_path: KeyPath, value: object, error_message: str) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise document.build_error(key_path, error_message)
    for name in value:
        if not _PHYSICAL_NAME.fullmatch(name):
            raise document.build_error(
                key_path, f"{format_redacted(name)} must be 1 to 64 letters, digits, `_`, `-` or `$`"
            )
    return tuple(value)


def _parse_split(document: Document, table: str, key: str, rule: Rule) -> Split | None:
    key_path = ("tables", table, "split")
    value = document[key_path[:-1]].get("split")
    if value == "buckets":
        names = tuple(f"{table}_{number}" for number in range(rule.buckets or len(rule.libraries)))
        return Split(key, Rule(table, rule.function, names, rule.options, rule.exact_text), interleaved=True)
    if not value:
        return None
    if not isinstance(value, dict):
        raise document.build_error(
            key_path, "`split` must be `buckets` or {key: COLUMN, function: FUNCTION, tables: COUNT}"
        )
    section = read_section(document, key_path, SplitSection)
    _check_options(document, key_path, section)
    table_names = section.tables
    if isinstance(table_names, str) and re.fullmatch("[0-9]{1,4}", table_names):
        table_names = [f"{table}_{number}" for number in range(int(table_names))]
    names = _parse_names(document, (*key_path, "tables"), table_names, "`tables` must be a number or a list of names")
    if len(set(names)) < len(names) or table in names:
        raise document.build_error(
            (*key_path, "tables"), f"the parts of {format_redacted(table)} must each have a name of their own"
        )
    try:
        return Split(section.key, Rule(table, section.function, names, section.model_extra or {}, section.exact_text))
    except RuleError as error:
        option = "tables" if error.option == "libraries" else error.option
        raise document.build_error(
            (*key_path, option), f"the split of {format_redacted(table)}: {error}".replace("libraries", "tables")
        ) from None


def _parse_libraries(document: Document, key_path: KeyPath, datanodes: Collection[str]) -> tuple[str, ...]:
    value = document[key_path]
    if not isinstance(value, list | dict):
        raise document.build_error(
            key_path, "`libraries` must be a list such as [dn1, dn2] or a mapping such as {0-49: dn1}"
        )
    for key, datanode in value.items() if isinstance(value, dict) else enumerate(value):
        if not isinstance(datanode, str):
            raise document.build_error((*key_path, key), "each entry of `libraries` must name one datanode")
        if datanode not in datanodes:
            raise document.build_unknown_error((*key_path, key), "datanode", datanode, datanodes)
    if isinstance(value, list):
        return tuple(value)
    libraries: list[str] = []
    previous = ""
    for first, last, range_key in sorted(
        (*_parse_library_range(document, (*key_path, range_key)), range_key) for range_key in value
    ):
        if first > len(libraries):
            gap = _format_library_range(len(libraries), first - 1)
            raise document.build_error((*key_path, range_key), f"a gap in `libraries`: no datanode has {gap}")
        if first < len(libraries):
            overlap = _format_library_range(first, min(last, len(libraries) - 1))
            raise document.build_error(
                (*key_path, range_key), f"an overlap in `libraries`: {previous} and {range_key} both have {overlap}"
            )
        libraries += [value[range_key]] * (last - first + 1)
        previous = range_key
    return tuple(libraries)


def _parse_library_range(document: Document, key_path: KeyPath) -> tuple[int, int]:
    match = _LIBRARY_RANGE.fullmatch(key_path[-1])
    if not match:
        raise document.build_error(
            key_path, f"{format_redacted(key_path[-1])} is not a library number or a range such as 0-49"
        )
    first, last = int(match[1]), int(match[2] or match[1])
    if first > last:
        raise document.build_error(key_path, f"the range {key_path[-1]} runs backwards; write {last}-{first}")
    if last >= MAX_LIBRARIES:
        raise document.build_error(
            key_path, f"a rule has at most {MAX_LIBRARIES} libraries, numbered 0-{MAX_LIBRARIES - 1}"
        )
    return first, last


def _format_library_range(first: int, last: int) -> str:
    return f"library {first}" if first == last else f"libraries {first}-{last}"


def read_layout(document: Document, name: str, rules: Mapping[str, Rule]) -> Layout:
    """Parse and validate the layout of the table `name`."""
    key_path = ("tables", name)
    value = document[key_path]
    if isinstance(value, str) and value in _UNSHARDED_LAYOUTS:
        return _UNSHARDED_LAYOUTS[value]
    if isinstance(value, str) and value not in rules:
        raise document.build_unknown_error(key_path, "kind of table", value, _UNSHARDED_LAYOUTS)
    if not isinstance(value, dict):
        raise document.build_error(
            key_path, f"table {format_redacted(name)} must be broadcast, single or {{rule: RULE, key: COLUMN}}"
        )
    table = read_section(document, key_path, TableSection)
    if table.ids not in get_args(IdGeneratorName):
        raise document.build_unknown_error((*key_path, "ids"), "id generator", table.ids, get_args(IdGeneratorName))
    ids = cast(IdGeneratorName, table.ids)
    if table.parent is not None and table.rule is None:
        if table.split:
            raise document.build_error(
                (*key_path, "split"), f"table {format_redacted(name)} needs a 'rule' to be split"
            )
        return Child(table.parent, table.key, ids, table.id_column)
    if table.rule is None or table.parent is not None:
        raise document.build_error(key_path, f"table {format_redacted(name)} needs exactly one of 'rule' and 'parent'")
    if table.rule not in rules:
        raise document.build_unknown_error((*key_path, "rule"), "rule", table.rule, rules)
    return Sharded(
        table.rule, table.key, ids, table.id_column, _parse_split(document, name, table.key, rules[table.rule])
    )


def check_parents(document: Document, tables: Mapping[str, Layout]) -> None:
    """Raise SchemaError unless every chain of parents ends at a table with a rule."""
    for name in tables:
        chain = [name]
        while isinstance(child := tables[chain[-1]], Child):
            key_path = ("tables", chain[-1], "parent")
            if child.parent not in tables:
                raise document.build_unknown_error(
                    key_path, "parent", child.parent, (other for other in tables if other not in chain)
                )
            if child.parent in chain:
                cycle = " -> ".join([*chain[chain.index(child.parent) :], child.parent])
                raise document.build_error(key_path, f"a cycle of parents: {cycle}; give one of these tables a rule")
            if not isinstance(tables[child.parent], Sharded | Child):
                raise document.build_error(key_path, f"the parent '{child.parent}' is not sharded; give it a rule")
            chain.append(child.parent)
