"""Resolving a statement's constraints to libraries, through rules and global indexes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardsql.cluster.key_normalizer import UnknownValue, coerce_to_column
from shardsql.errors import DataError
from shardsql.execute import global_indexes
from shardsql.execute.context import ExecutionContext, PlanNotApplicableError
from shardsql.execute.global_indexes import LocationCache, LookupKeys, route_by_rule_name, route_entries, route_keys
from shardsql.execute.physical_tables import group_by_library
from shardsql.metadata.catalog import ColumnType, quote_ident
from shardsql.plan.keys import get_part_field
from shardsql.plan.plans import (
    AllOf,
    AnyOf,
    Constraint,
    Domain,
    KeyConstraint,
    LibraryTarget,
    RangeConstraint,
    RouteTarget,
)
from shardsql.rules import Key, Rule

__all__ = [
    "LibrarySelection",
    "get_part_fields",
    "group_by_library",
    "predict_target_library",
    "route_by_rule_name",
    "route_entries",
    "route_literals",
    "select_libraries",
    "uses_global_index",
]

_InLists = dict[KeyConstraint, dict[int, list[str]]]


class LibrarySelection(NamedTuple):
    """The libraries that a statement must query."""

    numbers: list[int]
    in_lists: dict[int, dict[int, list[str]]]
    """For each literal slot that is an IN list, the items that belong to each library."""
    is_unconstrained: bool = False
    """Whether all libraries were selected because no key narrowed the choice."""
    matches_nothing: bool = False
    """Whether no row can match."""

    def get_literals(self, context: ExecutionContext, number: int) -> Sequence[str]:
        """Return the statement's literals, with each IN list reduced to the items of library `number`."""
        if not self.in_lists:
            return context.literals
        literals = list(context.literals)
        for slot, members in self.in_lists.items():
            if number in members:
                literals[slot] = f"({','.join(members[number])})"
        return literals


def select_libraries(context: ExecutionContext, target: LibraryTarget, fallback: int | None = None) -> LibrarySelection:
    """Return the libraries that a statement on `target` must query.

    If no row can match, one library is still selected to return the empty result: `fallback`, if given.
    """
    in_lists: _InLists = {}
    numbers = _evaluate_constraint(context, target.constraint, in_lists) if target.constraint else None
    if numbers is None:
        return LibrarySelection(list(range(len(context.placement.libraries[target.rule]))), {}, is_unconstrained=True)
    if not numbers:
        return LibrarySelection(
            [_choose_joined_library(context, target.rule) if fallback is None else fallback], {}, matches_nothing=True
        )
    narrowed = {keys.slot: in_lists[keys] for keys in target.key_lists if keys in in_lists and keys.slot is not None}
    return LibrarySelection(sorted(numbers), narrowed if len(numbers) > 1 else {})


def predict_target_library(context: ExecutionContext, target: LibraryTarget, stream: bool = False) -> int | None:
    """Return the probable library for a statement that selects one row by a global index key, or None."""
    keys = target.constraint.parts[0] if isinstance(target.constraint, AllOf) else target.constraint
    if not (isinstance(keys, KeyConstraint) and keys.domain.index and len(keys.values) == 1):
        return None
    if stream and keys.domain.inherited:  # Checking a prediction buffers the result, which may be large.
        return None
    index, text, library_count = (
        keys.domain.index,
        context.render_sql(keys.values[0]),
        len(context.placement.libraries[target.rule]),
    )
    number = context.cluster.get_singleton(LocationCache).predict_library(context.placement, index, text, library_count)
    if number is None and context.lock_clause and (lookup_keys := _parse_lookup_keys(context, index, [text])):
        return global_indexes.predict_libraries(context, context.placement.tables[index], lookup_keys).get(text)
    return number


def uses_global_index(constraint: Constraint | None) -> bool:
    if isinstance(constraint, AllOf | AnyOf):
        return any(map(uses_global_index, constraint.parts))
    return constraint is not None and constraint.domain.index is not None


def route_literals(
    context: ExecutionContext, domain: Domain, texts: Sequence[str], keys: Sequence[Key] | None = None
) -> list[int | None] | None:
    """Return the library number for each literal in `texts`, with None for a value that no row has.

    Return None instead of a list if the libraries can't be determined.
    """
    if domain.index is None:
        keys = _parse_keys(context, domain.type, texts) if keys is None else keys
        try:
            return (
                None
                if keys is None
                else list(route_keys(context, _get_domain_rule(context, domain), domain.type, keys))
            )
        except DataError:
            return None
    # Waiting for an entry's lock is not what NOWAIT or SKIP LOCKED asked for.
    if context.lock_clause.endswith(("NOWAIT", "SKIP LOCKED")):
        return None
    lookup_keys = (
        _parse_lookup_keys(context, domain.index, texts) if keys is None else dict(zip(texts, zip(keys), strict=True))
    )
    if lookup_keys is None:
        return None
    index = context.placement.tables[domain.index]
    if context.lock_clause and not domain.inherited:
        locations = global_indexes.lock_rows(context, index, lookup_keys, context.lock_clause)
    else:
        locations = global_indexes.read_entries(
            context,
            index,
            lookup_keys,
            context.lock_clause and context.cluster.server_properties.flavor.share_lock_clause,
        )
    if domain.inherited and len(locations) < len(lookup_keys):
        return None
    return [locations[text].library if text in locations else None for text in texts]


def _get_domain_rule(context: ExecutionContext, domain: Domain) -> Rule:
    return domain.split or context.placement.rules[domain.rule]


def _parse_keys(context: ExecutionContext, column: ColumnType, texts: Sequence[str]) -> list[Key] | None:
    parse_literal = context.variables.lexer.decode_literal
    parsed = [coerce_to_column(column, parse_literal(text)) for text in texts]
    keys = [key for key in parsed if not isinstance(key, UnknownValue)]
    return keys if len(keys) == len(parsed) else None


def _parse_lookup_keys(context: ExecutionContext, index: str, texts: Sequence[str]) -> LookupKeys | None:
    columns = context.placement.tables[index].routing_columns
    rows = [context.variables.lexer.split_list(text[1:-1]) if len(columns) > 1 else [text] for text in texts]
    # Joined again they must give the text back, or it holds something besides plain literals.
    if len(columns) > 1 and [f"({','.join(row)})" for row in rows] != list(texts):
        return None
    values = []
    for position, column in enumerate(columns):
        if (keys := _parse_keys(context, column.type, [row[position] for row in rows])) is None:
            return None
        values.append(keys)
    return dict(zip(texts, zip(*values, strict=True), strict=True))


def get_part_fields(
    context: ExecutionContext, target: RouteTarget, numbers: Iterable[int]
) -> dict[int, list[dict[str, str]]]:
    """Map each library in `numbers` to the template fields that name split tables' parts, one dict per execution."""
    if not (isinstance(target, LibraryTarget) and target.parts):
        return {number: [{}] for number in numbers}
    tables, constraint, library_count = (
        target.parts.tables,
        target.parts.constraint,
        len(context.placement.libraries[target.rule]),
    )
    possible = _evaluate_constraint(context, constraint, {}) if constraint else None
    fields = {}
    for number in numbers:
        table_parts = [table.split.get_part_numbers(number, library_count) for table in tables if table.split]
        present = sorted(set[int]().union(*table_parts))
        required = [part for part in present if possible is None or part in possible] or present[:1]
        if not all(part in parts for part in required for parts in table_parts):
            raise PlanNotApplicableError("the split tables have different parts in one library")
        fields[number] = [
            {get_part_field(table): quote_ident(table.part_names[part]) for table in tables} for part in required
        ]
    return fields


def _choose_joined_library(context: ExecutionContext, rule: str) -> int:
    """Return a library of `rule` on a datanode that has joined the transaction, or else library 0."""
    libraries = enumerate(context.placement.libraries[rule])
    return next((number for number, library in libraries if library.datanode in context.transaction.branches), 0)


def _evaluate_constraint(context: ExecutionContext, constraint: Constraint, in_lists: _InLists) -> set[int] | None:
    """Return the numbers of the libraries or parts that can satisfy `constraint`, or None if any can."""
    match constraint:
        case KeyConstraint():
            return _evaluate_keys(context, constraint, in_lists)
        case RangeConstraint():
            return _evaluate_range(context, constraint)
        case AnyOf(parts):
            union: set[int] = set()
            for part in parts:
                if (numbers := _evaluate_constraint(context, part, in_lists)) is None:
                    return None
                union |= numbers
            return union
        case AllOf(parts):
            common: set[int] | None = None
            for part in (*parts, *_combine_ranges(parts)):
                if (numbers := _evaluate_constraint(context, part, in_lists)) is not None:
                    common = numbers if common is None else common & numbers
                if common is not None and len(common) <= 1:
                    break
            return common


def _combine_ranges(parts: Sequence[Constraint]) -> list[RangeConstraint]:
    """Combine lower and upper bounds in `parts` into closed ranges. `k >= 5 AND k < 9` is narrow; neither half is."""
    ranges = [part for part in parts if isinstance(part, RangeConstraint)]
    return [
        RangeConstraint(a.domain, a.low, b.high)
        for a in ranges
        for b in ranges
        if a.domain == b.domain and a.low and b.high
    ]


def _evaluate_range(context: ExecutionContext, limits: RangeConstraint) -> set[int] | None:
    parse_literal, domain = context.variables.lexer.decode_literal, limits.domain
    ends = [
        coerce_to_column(domain.type, parse_literal(context.render_sql(end))) if end else None
        for end in (limits.low, limits.high)
    ]
    bounds = [None if isinstance(end, UnknownValue | str | bytes) else end for end in ends]
    numbers = _get_domain_rule(context, domain).get_libraries_in_range(*bounds)
    return None if numbers is None else set(numbers)


def _evaluate_keys(context: ExecutionContext, keys: KeyConstraint, in_lists: _InLists) -> set[int] | None:
    split_list = context.variables.lexer.split_list
    if keys.slot is None:
        members = [context.render_sql(parse_literal) for parse_literal in keys.values]
    else:
        members = split_list(context.literals[keys.slot][1:-1])
    texts = members
    if keys.position is not None:
        rows = [split_list(member[1:-1]) if member[0] == "(" else () for member in members]
        if any(len(row) <= keys.position for row in rows):
            return None
        texts = [row[keys.position] for row in rows]
    numbers = route_literals(context, keys.domain, texts)
    if numbers is None:
        return None
    in_lists[keys] = group_by_library(numbers, members)
    return set(in_lists[keys])
