"""Describes a copy of a table between shards."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from shardsql.metadata.catalog import Column, Table, quote_ident
from shardsql.metadata.placement import Library, Placement, Shard
from shardsql.relocation.bulk_io import get_stored_columns
from shardsql.relocation.column_mapping import ColumnMapping
from shardsql.sql.table_definitions import parse_definition

_MAX_KEY_COLUMNS = 4


@dataclass(frozen=True, eq=False)
class CopyTask:
    """A copy of the rows of `source_table` in all `sources` to `table` in `targets`."""

    table: Table
    source_table: Table
    """The same table before the move or, for a global index that is being built, the indexed table."""
    sources: tuple[Shard, ...]
    targets: tuple[Shard, ...]
    routes_by_key: bool = False
    """Whether each row goes only to the target that its key selects, rather than to all targets."""

    @property
    def builds_index(self) -> bool:
        return self.source_table.name != self.table.name

    @property
    def is_trackable(self) -> bool:
        """Whether triggers can capture the source's changes.

        In a non-transactional table, a change survives the ROLLBACK that removes its entry from the log.
        """
        return (
            bool(self.source_table.rule)
            or "ENGINE=InnoDB" in parse_definition(self.source_table.definition).options.split()
        )

    @cached_property
    def mapping(self) -> ColumnMapping:
        return ColumnMapping(self.table, self.targets, self.routes_by_key, self.builds_index)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """The columns that are copied unchanged."""
        return self.table.columns[:-1] if self.builds_index else get_stored_columns(self.table)

    @cached_property
    def condition(self) -> str:
        """The SQL condition for the source rows to copy. A key that contains a NULL has no index entry."""
        conditions = [f"{quote_ident(column.name)} IS NOT NULL" for column in self.columns if self.builds_index]
        return " AND ".join(conditions) or "TRUE"

    @cached_property
    def replay_key(self) -> tuple[Column, ...]:
        """The columns by which changes are logged and replayed.

        When a row changes, all rows with the same values in them are copied again, so they need not be unique.
        """
        table = self.table
        names = table.identity_columns or (self.source_table.key_column and (self.source_table.key_column.name,))
        if names:
            return tuple(map(table.get_column, names))
        indexed = [table.get_column(name) for key in table.keys for name in key.full_columns if name]
        usable = [column for column in dict.fromkeys((*indexed, *table.columns)) if column.type.is_routable]
        return tuple(usable[:_MAX_KEY_COLUMNS])


def get_source_libraries(placement: Placement, table: Table) -> tuple[Library, ...]:
    """Return the libraries that together hold each row of `table` exactly once."""
    return placement.get_libraries(table) if table.rule else placement.broadcast_libraries[:1]


def get_shards_in_libraries(placement: Placement, table: Table, libraries: Collection[Library]) -> tuple[Shard, ...]:
    selected = set(libraries)
    return tuple(shard for shard in placement.get_shards(table) if shard.library in selected)


def get_deferrable_indexes(placement: Placement, table: Table) -> dict[str, str]:
    """Return the definitions, by name, of the indexes of `table` that can be dropped while it is being loaded."""
    required_columns = {column.name for column in table.columns if column.auto_increment}
    required_columns |= {key.columns[0] for key in table.foreign_keys if key.server_enforced}
    required_columns |= {key.parent_columns[0] for key in placement.references[table.name] if key.server_enforced}
    deferrable = {key.name for key in table.keys if key.columns[0].lower() not in map(str.lower, required_columns)}
    parts = parse_definition(table.definition).elements
    return {part.name: part.text for part in parts if part.kind == "key" and part.name in deferrable}
