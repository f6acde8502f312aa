"""The resolved parts of a statement: its blocks, their sources and joins, and references to columns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardsql.metadata.catalog import Column, Table
from shardsql.sql import ast as s


@dataclass(eq=False)
class Source:
    """A table, derived table or table function in a FROM clause."""

    node: s.TableSource | s.DerivedTable | s.TableFunction
    name: str
    table: Table | None = None
    query: s.Query | None = None
    """The query of a derived table or a common table expression."""
    cte: s.Cte | None = None
    columns: list[str | None] | None = None
    """The expansion of `*`, if known. An unnamed expression is None."""
    is_external: bool = False
    """Whether it is a table outside the catalog. If it exists, it is on the home datanode."""

    def has_column(self, column: str) -> bool:
        if self.table:
            return column in self.table.column_positions
        return any(name and name.lower() == column for name in self.columns or ())


class ColumnRef(NamedTuple):
    """One column of one source."""

    source: Source
    name: str

    @property
    def column(self) -> Column | None:
        return self.source.table.get_column(self.name) if self.source.table else None


class SelectedColumn(NamedTuple):
    """One column of a select list, with stars expanded."""

    name: str | None
    node: s.Node | None
    ref: ColumnRef | None


@dataclass(eq=False)
class JoinGroup:
    """Sources that are inner-joined, with the optional sides of their outer joins as children."""

    leaves: list[Source] = field(default_factory=list)
    conditions: list[s.Node] = field(default_factory=list)
    using_pairs: list[tuple[ColumnRef, ColumnRef]] = field(default_factory=list)
    """The equalities of USING and NATURAL."""
    outer_joins: list[JoinGroup] = field(default_factory=list)

    def iter_groups(self) -> Iterator[JoinGroup]:
        yield self
        for child in self.outer_joins:
            yield from child.iter_groups()

    def get_sources(self) -> list[Source]:
        return [*group.leaves for group in self.iter_groups()]


@dataclass(eq=False)
class Block:
    """One SELECT or write statement, without its subqueries."""

    node: s.Select | s.Write
    outer: Block | None
    join_group: JoinGroup = field(default_factory=JoinGroup)
    sources: list[Source] = field(default_factory=list)
    coalesced: dict[ColumnRef, ColumnRef] = field(default_factory=dict)
    """For each USING column, maps the side that its unqualified name hides to the side that the name refers to."""
    selected: list[SelectedColumn] | None = None
    stars: dict[s.Node, list[SelectedColumn]] = field(default_factory=dict)
    ambiguous: bool = False
    """Whether a name is both an alias and a column, so that the clauses must not be rewritten."""
