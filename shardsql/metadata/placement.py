"""The cluster state that the datanodes store: the location of every library and the definition of every table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from shardsql.metadata.catalog import ForeignKey, Table, View, quote_ident
from shardsql.metadata.schema import Address, Broadcast, Layout, Schema
from shardsql.rules import Rule


class Library(NamedTuple):
    """One database on one datanode. A datanode's broadcast and single tables count as one too."""

    datanode: str
    database: str

    def qualify_table(self, table: str) -> str:
        """Return the quoted name of `table` in this library's database."""
        return f"{quote_ident(self.database)}.{quote_ident(table)}"


class Shard(NamedTuple):
    """One physical table."""

    datanode: str
    database: str
    table: str

    @property
    def library(self) -> Library:
        return Library(self.datanode, self.database)

    @property
    def qualified_name(self) -> str:
        return self.library.qualify_table(self.table)

    def __str__(self) -> str:
        return f"{self.database}.{self.table} on {self.datanode}"


@dataclass(frozen=True)
class DdlStep:
    """One DDL statement, to be executed in each of `libraries`."""

    libraries: tuple[Library, ...]
    sql: str
    table: str = ""
    digests_before: tuple[str, ...] = ()
    """For SQL that is not idempotent, the digest of each library's definition of `table` before the step runs."""
    is_user_sql: bool = False
    """Whether the step runs under the user's sql_mode, not the empty one in which definitions are stored."""
    is_continuation: bool = False
    """Whether an earlier step made the same change to another part of the table, so that it can't be rolled back."""


@dataclass(frozen=True)
class Alteration:
    """The stored record of DDL in progress, from which any process can finish it."""

    sql: str
    steps: tuple[DdlStep, ...]
    tables: Mapping[str, Table]
    views: Mapping[str, View]
    routines: Mapping[str, str]
    """With `tables` and `views`, the catalog after the DDL has finished."""
    blocked_versions: tuple[int, ...]
    """The definition versions of the tables that are unavailable until the DDL finishes."""
    settings: Mapping[str, str]
    id_floors: Mapping[str, int] = field(default_factory=dict)
    """For each of these tables, the lowest id that may be generated from now on."""
    is_tentative: bool = False
    """Whether the DDL may still be rejected, in which case the record contains only its cleanup steps."""


@dataclass(frozen=True)
class Fence:
    """Tables that a move renames in each of `libraries`, so that stale routers can no longer use them."""

    libraries: tuple[Library, ...]
    tables: tuple[str, ...]


@dataclass(frozen=True)
class Move:
    """The stored record of a move in progress. To recover from an abandoned move, remove its fences and clean up."""

    summary: str
    fences: tuple[Fence, ...]
    cleanup_steps: tuple[DdlStep, ...]
    """Idempotent steps that drop the new copies or, once the move is `switched`, the old ones."""
    vacated_libraries: tuple[Library, ...]
    """Databases to drop after the cleanup steps, unless they contain other tables."""
    nonmember_datanodes: Mapping[str, Address | None]
    """Datanodes that the move uses but that are not in the cluster, because they have yet to join or have left."""
    switched: bool = False

    @cached_property
    def fenced_datanodes(self) -> list[str]:
        return sorted({library.datanode for fence in self.fences for library in fence.libraries})


@dataclass(frozen=True)
class Placement:
    """One version of the cluster's routing table and catalog."""

    name: str
    id: str
    """A random identifier that distinguishes clusters with the same name."""
    version: int
    """A number that increases with every change. It is 0 until the cluster has been fully created."""
    home: str
    datanodes: Mapping[str, Address | None]
    """Each datanode's address, without its password; None for an embedded datanode."""
    collation: str
    rules: Mapping[str, Rule]
    databases: Mapping[str, tuple[str, ...]]
    """For each rule, the name of each library's database."""
    layouts: Mapping[str, Layout]
    tables: Mapping[str, Table] = field(default_factory=dict)
    views: Mapping[str, View] = field(default_factory=dict)
    dropped_routing: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The routing signature of each dropped table, in case the name is reused with a different kind of key."""
    routines: Mapping[str, str] = field(default_factory=dict)
    """The CREATE statement of each stored program, under `FUNCTION name` or `PROCEDURE name` in capitals."""
    alteration: Alteration | None = None
    move: Move | None = None
    awaits_adoption: bool = False
    """Whether the cluster was created over databases with existing tables. It is unusable until they are adopted."""

    @cached_property
    def meta_database(self) -> str:
        """The quoted name of the database with shardsql's own tables, which every datanode has."""
        return quote_ident(build_meta_database_name(self.name))

    @property
    def model_database(self) -> str:
        """The database that, on the home datanode, holds every table's definition and no rows."""
        return f"{self.name}__model"

    @cached_property
    def libraries(self) -> dict[str, tuple[Library, ...]]:
        return {
            name: tuple(map(Library, rule.libraries, self.databases[name], strict=True))
            for name, rule in self.rules.items()
        }

    @cached_property
    def broadcast_libraries(self) -> tuple[Library, ...]:
        """The libraries that hold a broadcast table, home first. Writers lock them in this order."""
        names = sorted(self.datanodes, key=lambda name: (name != self.home, name))
        return tuple(Library(name, self.name) for name in names)

    def get_libraries(self, table: Table) -> tuple[Library, ...]:
        """Return the libraries that hold rows of `table`."""
        if table.rule is not None:
            return self.libraries[table.rule]
        return self.broadcast_libraries if isinstance(table.layout, Broadcast) else self.broadcast_libraries[:1]

    def get_library_shards(self, table: Table, number: int) -> list[Shard]:
        """Return the physical tables of `table` in library `number`. A table that is not split has exactly one."""
        libraries = self.get_libraries(table)
        parts = table.split.get_part_numbers(number, len(libraries)) if table.split else (0,)
        return [Shard(*libraries[number], table.part_names[part]) for part in parts]

    def get_shards(self, table: Table) -> list[Shard]:
        """Return the physical tables of `table` in all its libraries."""
        return [*self.get_library_shards(table, number) for number in range(len(self.get_libraries(table)))]

    def get_part_libraries(self, table: Table) -> dict[str, tuple[Library, ...]]:
        """Map each physical table name of `table` to the libraries that have it."""
        return (
            group_libraries_by_part(self.get_shards(table)) if table.split else {table.name: self.get_libraries(table)}
        )

    def build_row_source(self, table: Table, library: Library) -> str:
        """Build a table expression for all rows of `table` in `library`. The caller must give it an alias."""
        if table.split is None:
            return library.qualify_table(table.name)
        columns = ", ".join(quote_ident(column.name) for column in table.columns)
        shards = self.get_library_shards(table, self.get_libraries(table).index(library))
        return "(" + " UNION ALL ".join(f"SELECT {columns} FROM {shard.qualified_name}" for shard in shards) + ")"

    @cached_property
    def named_databases(self) -> frozenset[str]:
        """The library databases that the operator named, which may also contain unrelated tables."""
        names = (name for databases in self.databases.values() for name in databases)
        return frozenset(name for name in names if not name.startswith(f"{self.name}__"))

    @cached_property
    def references(self) -> dict[str, list[ForeignKey]]:
        """The foreign keys that reference each table."""
        keys_by_parent: dict[str, list[ForeignKey]] = {name: [] for name in self.tables}
        for table in self.tables.values():
            for key in table.foreign_keys:
                keys_by_parent.setdefault(key.parent, []).append(key)
        return keys_by_parent

    @cached_property
    def functions(self) -> frozenset[str]:
        return frozenset(name.removeprefix("FUNCTION ") for name in self.routines)

    @cached_property
    def definition_versions(self) -> frozenset[int]:
        """The version of every guard that must exist."""
        tables = [table for table in self.tables.values() if not table.owner]
        table_versions = (version for table in tables for version in (table.definition_version, table.write_version))
        return frozenset((*table_versions, *(view.definition_version for view in self.views.values())))

    def get_guard_table(self, version: int) -> str:
        """Return the qualified name of the guard: an empty table that exists while definition `version` is current."""
        return f"{self.meta_database}.{build_guard_name(version)}"


def group_libraries_by_part(shards: Iterable[Shard]) -> dict[str, tuple[Library, ...]]:
    grouped: dict[str, list[Library]] = {}
    for shard in shards:
        grouped.setdefault(shard.table, []).append(shard.library)
    return {name: tuple(libraries) for name, libraries in grouped.items()}


def build_guard_name(version: int) -> str:
    return f"guard_{version}"


def build_meta_database_name(cluster: str) -> str:
    return f"{cluster}__meta"


def build_library_database_name(cluster: str, rule: str, library: int, generation: int = 1) -> str:
    """Build the database name of a library.

    A rebuilt library gets a new `generation`, so that a stale router finds no tables under the old name.
    """
    return f"{cluster}__{rule}_{library:02}_g{generation}"


def get_initial_databases(schema: Schema, rule: str) -> tuple[str, ...]:
    """Return the database names for the libraries of a `rule` that the cluster does not have yet."""
    numbers = range(len(schema.rules[rule].libraries))
    return schema.databases.get(rule) or tuple(
        build_library_database_name(schema.name, rule, number) for number in numbers
    )
