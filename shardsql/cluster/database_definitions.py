"""The definitions of one database, as statements that can recreate them elsewhere, and their dependency order."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from shardsql.metadata.catalog import Table
from shardsql.metadata.schema import Child, Layout
from shardsql.sql.table_definitions import parse_definition, set_auto_increment

_NAME = r"(?:`(?:[^`]|``)*`|\"[^\"]*\"|'[^']*'|[\w.%$-]+)"
_DEFINER = re.compile(rf"(?i)^(\s*CREATE\s+(?:OR\s+REPLACE\s+)?(?:ALGORITHM=\w+\s+)?)DEFINER={_NAME}(?:@{_NAME})?\s")
_TABLESPACE = re.compile(r"^ /\*!\d+ TABLESPACE `[^`]*` \*/")


class ProgramDefinition(NamedTuple):
    """A view, a stored program or a sequence."""

    kind: str
    name: str
    sql: str
    sql_mode: str = ""


@dataclass
class DatabaseDefinitions:
    """The tables, id counters, views and stored programs of one database."""

    tables: dict[str, Table] = field(default_factory=dict)
    next_ids: dict[str, int] = field(default_factory=dict)
    programs: list[ProgramDefinition] = field(default_factory=list)
    """Sequences, routines, events and views, in dependency order."""
    triggers: list[ProgramDefinition] = field(default_factory=list)
    """The triggers, in firing order."""
    invalid_views: list[str] = field(default_factory=list)
    """Views that refer to objects that no longer exist, so no server would create them."""


def make_sql_mode_portable(sql_mode: str) -> str:
    """Remove NO_AUTO_CREATE_USER from `sql_mode`.

    MySQL 8 rejects this default of older servers and MariaDB, which only ever affected GRANT.
    """
    return ",".join(mode for mode in sql_mode.split(",") if mode != "NO_AUTO_CREATE_USER")


def strip_definer(sql: str) -> str:
    """Remove the DEFINER clause from `sql`. Another server may lack that account, and would not run the program."""
    return _DEFINER.sub(r"\1", sql)


def build_create_table(table: Table, next_id: int | None) -> str:
    """Return the CREATE TABLE for `table` with the counter `next_id`, and without a tablespace, which may not exist."""
    options = parse_definition(table.definition).options
    return set_auto_increment(table.definition.removesuffix(options) + _TABLESPACE.sub("", options), next_id)


def sort_topologically(
    names: Iterable[str],
    soft_dependencies: Callable[[str], Iterable[str]],
    hard_dependencies: Callable[[str], Iterable[str]] = lambda _: (),
) -> list[str]:
    """Return `names` with each after its dependencies.

    Cycles are broken by ignoring `soft_dependencies`; `hard_dependencies` must form none.
    """
    graph: dict[str, set[str]] = {name: set() for name in names}
    for name, others in graph.items():
        others.update({*soft_dependencies(name), *hard_dependencies(name)} & graph.keys() - {name})
    while True:
        try:
            return list(
                TopologicalSorter({name: sorted(dependencies) for name, dependencies in graph.items()}).static_order()
            )
        except CycleError as error:
            cycle = error.args[1]
            edges = pairwise(cycle)
            first, second = next((first, second) for first, second in edges if first not in hard_dependencies(second))
            graph[second].remove(first)


def sort_parents_first(tables: Mapping[str, Table], layouts: Mapping[str, Layout]) -> list[str]:
    """Return the names of `tables` with each `parent:` before its children, and referenced tables first if possible."""

    def get_layout_parents(name: str) -> list[str]:
        layout = layouts.get(name)
        return [layout.parent] if isinstance(layout, Child) else []

    return sort_topologically(
        tables, lambda name: [key.parent for key in tables[name].foreign_keys], get_layout_parents
    )
