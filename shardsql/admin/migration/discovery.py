"""Discovers the tables that another system created in the databases that the schema file names."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardsql.admin.inspection.definition_diff import format_difference, normalize_definition
from shardsql.admin.inspection.shard_checker import ShardChecker
from shardsql.cluster.introspection import list_tables
from shardsql.ddl.layouts import get_layout
from shardsql.ddl.steps import rename_checks
from shardsql.ddl.table_derivation import resolve_rule_name
from shardsql.metadata.catalog import ForeignKey, Table
from shardsql.metadata.placement import Library, Shard
from shardsql.metadata.schema import Broadcast, Layout
from shardsql.relocation.connections import AdminConnections
from shardsql.sql.table_definitions import TableDefinition, format_foreign_key, parse_definition


class AdoptionProblem(NamedTuple):
    """A problem that prevents a table from being adopted."""

    kind: Literal["definition", "misplaced", "duplicated", "conflict", "orphaned", "copy"]
    table: str
    text: str
    repairable: bool = False


@dataclass(frozen=True)
class ExistingTable:
    """A logical table that already exists on the datanodes."""

    name: str
    layout: Layout
    shard_definitions: dict[Shard, TableDefinition]
    """The definition of each physical table. Of a broadcast table's copies, the first is the one that is adopted."""
    definition: str
    """The CREATE TABLE statement of the equivalent unsharded table."""


class TableDiscovery:
    """Finds the tables to adopt and checks their definitions, without changing anything."""

    def __init__(self, connections: AdminConnections) -> None:
        self._connections, self._cluster = connections, connections.cluster
        self._placement = self._cluster.placement
        self._checker = ShardChecker(self._cluster, self._placement, connections.acquire)
        placement, main = self._placement, self._cluster.schema.adopt_from
        self._main_library = Library(placement.home, main) if main else None
        named = {
            candidate
            for libraries in placement.libraries.values()
            for candidate in libraries
            if candidate.database in placement.named_databases
        }
        home_first = sorted(named, key=lambda library: (library.datanode != placement.home, library))
        self._named_libraries = list(dict.fromkeys([*filter(None, [self._main_library]), *home_first]))
        self._tables_by_library = {
            library: self._list_tables(library) for library in (*self._named_libraries, *placement.broadcast_libraries)
        }
        stubs = [self._build_table_stub(self._fold_case(name)) for name in placement.layouts]
        self._logical_names = {self._fold_case(part): table.name for table in stubs for part in table.part_names}
        names = [table.name for table in stubs]
        names += (
            sorted(self._tables_by_library[self._main_library].difference(self._logical_names))
            if self._main_library
            else []
        )
        candidates = {
            name: self._find_shards(self._build_table_stub(name)) for name in names if name not in placement.tables
        }
        self._candidates = {name: shards for name, shards in candidates.items() if any(map(self._has_shard, shards))}
        self.missing_tables = sorted(set(candidates) - set(self._candidates))
        """The tables in the schema file that do not exist on any datanode."""
        self.problems: list[AdoptionProblem] = []
        self.tables = [self._read_table(name, shards) for name, shards in self._candidates.items()]

    def iter_ignored_tables(self) -> Iterator[Shard]:
        """Yield the tables in the named databases that are neither in the cluster nor being adopted."""
        placement = self._placement
        managed = [*placement.get_shards(table) for table in placement.tables.values()]
        managed += [*table.shard_definitions for table in self.tables if table.layout != Broadcast()]
        managed_names = {(shard.library, self._fold_case(shard.table)) for shard in managed}
        for library in self._named_libraries:
            names = sorted(name for name in self._tables_by_library[library] if (library, name) not in managed_names)
            yield from (Shard(*library, name) for name in names)

    def _fold_case(self, name: str) -> str:
        return name.lower() if self._cluster.server_properties.folds_table_names else name

    def _list_tables(self, library: Library) -> set[str]:
        with self._connections.acquire(library.datanode) as connection:
            return set(map(self._fold_case, list_tables(connection, library.database)))

    def _has_shard(self, shard: Shard) -> bool:
        return self._fold_case(shard.table) in self._tables_by_library.get(shard.library, ())

    def _build_table_stub(self, name: str) -> Table:
        """Return a Table without columns, which is enough to compute the shards of the table `name`."""
        layout = get_layout(self._cluster, name, self._placement.layouts)
        return Table(name, layout, (), rule=resolve_rule_name(layout, self._placement.layouts))

    def _find_shards(self, table: Table) -> list[Shard]:
        if table.rule:
            return self._placement.get_shards(table)
        libraries = self._named_libraries if table.layout == Broadcast() else filter(None, [self._main_library])
        return list(filter(self._has_shard, (Shard(*library, table.name) for library in libraries)))

    def _read_table(self, name: str, shards: list[Shard]) -> ExistingTable:
        table, definitions = self._build_table_stub(name), {}
        messages = [f"{shard} is missing" for shard in shards if not self._has_shard(shard)]
        for shard in filter(self._has_shard, shards):
            create_sql, triggers = self._checker.read_definition(shard)
            definitions[shard] = parse_definition(create_sql)
            messages += [
                f"{shard} has the trigger {trigger}; drop it, and create it again once adopted" for trigger in triggers
            ]
        forms = {
            shard: self._normalize_shard_definition(name, shard, definition)
            for shard, definition in definitions.items()
        }
        ((common_form, _),) = Counter(forms.values()).most_common(1)
        messages += [
            f"{shard} {format_difference(set(form), set(common_form))}"
            for shard, form in forms.items()
            if form != common_form
        ]
        first = next(shard for shard, form in forms.items() if form == common_form)
        keys = self._read_foreign_keys(name, first, definitions[first])
        for key in keys:
            if key.parent not in self._candidates and key.parent not in self._placement.tables:
                messages.append(f"{first} refers to {key.parent}, which is not to be adopted; drop the key {key.name}")
        for library in () if table.rule else self._placement.get_libraries(table):
            if self._has_shard(conflicting := Shard(*library, name)):
                messages.append(f"{conflicting}, made without shardsql, is in the way; drop or rename it")
        self.problems += [AdoptionProblem("definition", name, text) for text in messages]
        definition = definitions[first].build_create_statement(name, [format_foreign_key(key, None) for key in keys])
        return ExistingTable(name, table.layout, definitions, rename_checks(definition, first.table, name))

    def _normalize_shard_definition(self, name: str, shard: Shard, definition: TableDefinition) -> frozenset[str]:
        """Return `definition` as a comparable set.

        Foreign key names are omitted, since they differ between parts in one database.
        """
        keys = (
            format_foreign_key(replace(key, name=""), None) for key in self._read_foreign_keys(name, shard, definition)
        )
        rest = normalize_definition(rename_checks(definition.build_create_statement(name, []), shard.table, name))
        return frozenset((*rest, *(text.removeprefix("CONSTRAINT `` ") for text in keys)))

    def _read_foreign_keys(self, name: str, shard: Shard, definition: TableDefinition) -> list[ForeignKey]:
        """Return the foreign keys of `definition` with logical names.

        A parent in a database that the schema file does not name stays qualified with that database.
        """
        keys, own_databases = [], {None, self._placement.name, *(library.database for library in self._named_libraries)}
        for key, database in definition.parse_foreign_keys(name):
            parent = (
                self._logical_names.get(key.parent, key.parent)
                if database in own_databases
                else f"{database}.{key.parent}"
            )
            keys.append(replace(key, name=key.name.replace(f"{shard.table}_ibfk_", f"{name}_ibfk_"), parent=parent))
        return keys
