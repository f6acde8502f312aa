"""Proposes a layout for each table of an unsharded database, based on sizes and foreign keys."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from shardsql.admin.inspection.table_sizes import Size
from shardsql.admin.migration.source_database import SourceDatabase
from shardsql.cluster.database_definitions import DatabaseDefinitions, ProgramDefinition, sort_topologically
from shardsql.ddl.stored_programs import check_trigger, find_referenced_tables
from shardsql.ddl.table_derivation import derive_tables, generate_unique_numbers
from shardsql.errors import Error, get_error_message
from shardsql.metadata.catalog import ForeignKey, Table
from shardsql.metadata.placement import Placement
from shardsql.metadata.schema import Broadcast, Child, Layout, Sharded, Single
from shardsql.rules import Rule
from shardsql.sql.ddl_parser import DdlStatement, parse_ddl
from shardsql.sql.lexer import get_lexer
from shardsql.sql.token_stream import TokenStream

_MAX_UNSHARDED_SIZE = Size(rows=100_000, bytes=64 * 2**20)
"""A larger table is sharded, regardless of the other tables' sizes."""
_LARGE_TABLE_FRACTION = 0.1
"""A table with at least this fraction of the largest table's rows is also sharded."""
_MIN_SIGNIFICANT_ROWS = 100
"""If no table has this many rows, sizes are ignored."""
_MIN_PARENT_ROWS, _SUFFICIENT_PARENT_ROWS, _MAX_CHILDREN_PER_PARENT = 20, 10_000, 100
_MAX_NULL_FRACTION = 0.05


class LayoutChoice(NamedTuple):
    layout: Layout
    reason: str


class LayoutAdvisor:
    """Chooses table layouts. With `ignore_programs`, no table is kept single because of a trigger or a routine."""

    def __init__(
        self, source: SourceDatabase, definitions: DatabaseDefinitions, rule: Rule, ignore_programs: bool = False
    ) -> None:
        self._source, self._definitions, self._tables, self._rule = source, definitions, definitions.tables, rule
        self._ignore_programs = ignore_programs
        self.sizes = source.measure_sizes(definitions)
        self._max_row_count = max((size.rows for size in self.sizes.values()), default=0)
        self.uses_sizes = self._max_row_count >= _MIN_SIGNIFICANT_ROWS
        self._empty_placement = Placement(source.database, "", 1, "", {}, "", {rule.name: rule}, {}, {})
        self._parent_key_cache: dict[ForeignKey, bool] = {}

    def choose_layouts(self) -> dict[str, LayoutChoice]:
        """Return a layout and its reason for each table, parents first.

        A table whose preferred layout the cluster would reject is kept single.
        """
        single_reasons = {
            name: "Its engine has no transactions, so it can only be single."
            for name, table in self._tables.items()
            if " ENGINE=InnoDB" not in table.definition
        }
        if not self._ignore_programs:
            single_reasons |= self._find_program_tables()
        while rejection := next(self._find_rejected_tables(choices := self._assign_layouts(single_reasons)), None):
            single_reasons[rejection[0]] = f"Kept single, as {rejection[1]}."
        return choices

    def _assign_layouts(self, single_reasons: dict[str, str]) -> dict[str, LayoutChoice]:
        shardable = sorted(self._tables.keys() - single_reasons.keys(), key=lambda name: (-self.sizes[name].rows, name))
        parent_keys: dict[str, ForeignKey] = {}
        for name in shardable:
            keys = [
                key
                for key in self._tables[name].foreign_keys
                if key.parent in shardable and self._can_be_parent_key(key)
            ]
            if keys := [key for key in keys if name not in _get_ancestor_chain(key.parent, parent_keys)]:
                parent_keys[name] = max(keys, key=self._rank_parent_key)
        roots = dict.fromkeys(_get_ancestor_chain(name, parent_keys)[-1] for name in shardable if self._is_large(name))
        chosen: dict[str, LayoutChoice] = {}
        for root in roots:
            members = [name for name in shardable if _get_ancestor_chain(name, parent_keys)[-1] == root]
            for name in sort_topologically(members, lambda name: _get_ancestor_chain(name, parent_keys)[1:2]):
                chosen[name] = (
                    self._choose_child_layout(parent_keys[name])
                    if name in parent_keys
                    else self._choose_root_layout(name, members, parent_keys)
                )
        while broadcast := self._choose_broadcast_tables(chosen, single_reasons):
            chosen |= broadcast
        for name in sorted(self._tables.keys() - chosen.keys()):
            chosen[name] = LayoutChoice(Single(), single_reasons.get(name, "Small, and no sharded table refers to it."))
        return chosen

    def _is_large(self, name: str) -> bool:
        size = self.sizes[name]
        return (
            not self.uses_sizes
            or size.rows
            >= min(
                _MAX_UNSHARDED_SIZE.rows + 1, max(_MIN_SIGNIFICANT_ROWS, self._max_row_count * _LARGE_TABLE_FRACTION)
            )
            or size.bytes > _MAX_UNSHARDED_SIZE.bytes
        )

    def _can_be_parent_key(self, key: ForeignKey) -> bool:
        if key not in self._parent_key_cache:
            self._parent_key_cache[key] = (
                self._is_routable_key(key)
                and self._has_even_distribution(key)
                and self._source.find_orphan_value(key) is None
            )
        return self._parent_key_cache[key]

    def _is_routable_key(self, key: ForeignKey) -> bool:
        parent, child_type = self._tables[key.parent], self._tables[key.table].get_column(key.columns[0]).type
        unique_columns = (unique.columns for unique in parent.unique_keys if unique.columns == unique.full_columns)
        unique = len(key.columns) == 1 and key.parent_columns in unique_columns
        return (
            unique
            and child_type.is_routable
            and child_type.family == parent.get_column(key.parent_columns[0]).type.family
        )

    def _has_even_distribution(self, key: ForeignKey) -> bool:
        """Return whether placing rows by `key` distributes them evenly.

        A small parent table, such as a list of countries, would put too many rows in one library, and so would NULLs.
        """
        parents, children = self.sizes[key.parent].rows, self.sizes[key.table].rows
        required = min(_SUFFICIENT_PARENT_ROWS, max(_MIN_PARENT_ROWS, children / _MAX_CHILDREN_PER_PARENT))
        if self.uses_sizes and parents < required:
            return False
        if not self._tables[key.table].get_column(key.columns[0]).nullable:
            return True
        return self.uses_sizes and self._source.estimate_null_fraction(key.table, key.columns[0]) <= _MAX_NULL_FRACTION

    def _rank_parent_key(self, key: ForeignKey) -> tuple[bool, bool, bool, bool, float]:
        """Return a sort key of the signs that rows belong to the parent of `key`, the strongest sign first."""
        table, column = self._tables[key.table], key.columns[0]
        stem = key.parent.lower().removesuffix("ies").removesuffix("s")
        return (
            key.on_delete == "CASCADE",
            not table.get_column(column).nullable,
            key.table.lower().startswith(stem),  # order_items and orders
            (table.identity_columns or ("",))[0] == column,
            self.sizes[key.parent].rows,
        )

    def _choose_child_layout(self, parent_key: ForeignKey) -> LayoutChoice:
        reason = f"Each row lives with the row of {parent_key.parent} that {parent_key.columns[0]} refers to."
        if others := sorted(
            {key.parent for key in self._tables[parent_key.table].foreign_keys} - {parent_key.parent, parent_key.table}
        ):
            reason += f" It also refers to {', '.join(others)}."
        return LayoutChoice(Child(parent_key.parent, parent_key.columns[0]), reason)

    def _choose_root_layout(self, name: str, members: list[str], parent_keys: dict[str, ForeignKey]) -> LayoutChoice:
        table = self._tables[name]
        referenced = Counter(
            parent_key.parent_columns[0] for parent_key in parent_keys.values() if parent_key.parent == name
        )
        keys = sorted(table.keys, key=lambda key: (key.name != "PRIMARY", not key.unique))
        candidates = [column for column, _ in referenced.most_common()]
        # Only a unique key, or a reference to a table with many rows, is sure to spread rows.
        candidates += [
            column
            for key in keys
            if key.unique
            for column in key.full_columns
            if self._has_high_cardinality(table, column)
        ]
        candidates += [column for key in keys if key.unique for column in key.full_columns if column]
        key = next((column for column in candidates if table.get_column(column).type.is_routable), None)
        if key is None:
            return LayoutChoice(
                Single(), "It has no unique key to shard by. Give it a rule and a column with many values."
            )
        if others := [other for other in members if other != name]:
            reason = f"A root: {', '.join(others)} can live with its rows, so their joins stay in one library."
        else:
            reason = "Large, and belongs to no other table, so its own key spreads it."
        return LayoutChoice(Sharded(self._rule.name, key), reason)

    def _has_high_cardinality(self, table: Table, column: str) -> bool:
        """Return whether `column` is neither an ENUM nor a reference to a small table."""
        foreign_keys = (key for key in table.foreign_keys if key.columns == (column,) and key.parent in self.sizes)
        return (
            bool(column)
            and table.get_column(column).type.kind != "enum"
            and all(map(self._has_even_distribution, foreign_keys))
        )

    def _choose_broadcast_tables(
        self, chosen: dict[str, LayoutChoice], single_reasons: dict[str, str]
    ) -> dict[str, LayoutChoice]:
        referrers: dict[str, set[str]] = {}
        for name in (name for name, choice in chosen.items() if choice.layout != Single()):
            for key in self._tables[name].foreign_keys:
                if key.parent in self._tables.keys() - chosen.keys() - single_reasons.keys():
                    referrers.setdefault(key.parent, set()).add(name)
        return {
            name: LayoutChoice(
                Broadcast(), f"Small, and used by {', '.join(sorted(names))}, so every datanode has a copy."
            )
            for name, names in sorted(referrers.items())
        }

    def _find_program_tables(self) -> dict[str, str]:
        """Return the tables that stored programs require to be single, each with the reason.

        One server runs a stored program, so it must hold the program's tables and those related to them by foreign
        keys.
        """
        definitions, reasons = self._definitions, dict[str, str]()
        routines = [program for program in definitions.programs if program.kind in ("FUNCTION", "PROCEDURE")]
        for program in (*routines, *definitions.triggers):
            ddl = self._parse_program(program)
            used = self._find_referenced_tables(ddl.body, program.sql_mode)
            if ddl.table and (used or "CALL" in TokenStream(ddl.body, get_lexer(program.sql_mode)).keywords):
                used.add(ddl.table)
            label = f"the {program.kind.lower()} {program.name}"
            for key in (key for table in self._tables.values() for key in table.foreign_keys):
                for table_name, related in ((key.table, key.parent), (key.parent, key.table)):
                    if related in used and table_name in self._tables:
                        reasons.setdefault(table_name, f"A foreign key ties it to {related}, which {label} uses.")
            reasons |= dict.fromkeys(used, f"Used by {label}, which can run only on single tables.")
        return {name: f"{reason} See `init --ignore-programs`." for name, reason in reasons.items()}

    def _find_referenced_tables(self, sql: str, sql_mode: str, seen: frozenset[str] = frozenset()) -> set[str]:
        """Return the tables that `sql` uses, directly or through views."""
        views = {
            view.name: view for view in self._definitions.programs if view.kind == "VIEW" and view.name not in seen
        }
        placement = replace(self._empty_placement, layouts=dict.fromkeys((*self._tables, *views), Single()))
        referenced = set(find_referenced_tables(sql, get_lexer(sql_mode), placement))
        indirect = (
            self._find_referenced_tables(views[name].sql, "", seen | referenced) for name in referenced & views.keys()
        )
        return (referenced - views.keys()).union(*indirect)

    def _parse_program(self, program: ProgramDefinition) -> DdlStatement:
        return parse_ddl(TokenStream(program.sql, get_lexer(program.sql_mode)), self._source.database)

    def _find_rejected_tables(self, choices: dict[str, LayoutChoice]) -> Iterator[tuple[str, str]]:
        """Yield each table whose layout in `choices` fails the cluster's DDL checks, with the error message."""
        tables = {name: replace(self._tables[name], layout=choice.layout) for name, choice in choices.items()}
        for name, table in tables.items():
            chain = [table]
            while isinstance(layout := chain[-1].layout, Child):
                chain.append(tables[layout.parent])
            try:
                derive_tables(
                    self._empty_placement,
                    {member.name: member for member in chain},
                    generate_unique_numbers(self._empty_placement),
                )
            except Error as error:
                yield name, get_error_message(error)
        placement = replace(
            self._empty_placement,
            tables=derive_tables(self._empty_placement, tables, generate_unique_numbers(self._empty_placement)),
        )
        for trigger in () if self._ignore_programs else self._definitions.triggers:
            ddl = self._parse_program(trigger)
            table = placement.tables[ddl.table or ""]
            try:
                check_trigger(ddl, table, get_lexer(trigger.sql_mode), placement)
            except Error as error:
                related = [key.parent for key in table.foreign_keys if not key.server_enforced and key.parent in tables]
                related += [key.table for key in placement.references[table.name] if not key.server_enforced]
                distributed = (name for name in (table.name, *related) if tables[name].layout != Single())
                yield from ((name, f"{get_error_message(error)} ({trigger.name})") for name in distributed)


def _get_ancestor_chain(name: str, parent_keys: dict[str, ForeignKey]) -> list[str]:
    """Return the table `name`, followed by its parent and further ancestors."""
    return [name, *_get_ancestor_chain(parent_keys[name].parent, parent_keys)] if name in parent_keys else [name]
