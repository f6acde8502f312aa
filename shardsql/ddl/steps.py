"""Building the physical statements that take every library from one catalog to the next."""

import re
from collections.abc import Iterator

from shardsql.metadata.catalog import ForeignKey, Table, quote_ident
from shardsql.metadata.placement import DdlStep, Library, Placement
from shardsql.metadata.schema import Broadcast, Single
from shardsql.sql.table_definitions import format_foreign_key, parse_definition, set_auto_increment


def build_server_foreign_keys(placement: Placement, table: Table) -> dict[str, str]:
    """Return the SQL, by name, of each foreign key of `table` that the servers enforce.

    A broadcast parent is in the logical database.
    """

    def format_key(key: ForeignKey) -> str:
        has_broadcast_parent = table.rule and isinstance(placement.tables[key.parent].layout, Broadcast)
        return format_foreign_key(key, placement.name if has_broadcast_parent else None)

    return {key.name: format_key(key) for key in table.foreign_keys if key.server_enforced}


def build_physical_definition(placement: Placement, table: Table, part: str | None = None) -> str:
    """Build the CREATE TABLE that a library executes for `table`, or for its physical table `part`."""
    text = parse_definition(table.definition).build_create_statement(
        part or table.name, list(build_server_foreign_keys(placement, table).values())
    )
    return rename_checks(text, table.name, part or table.name)


def rename_checks(sql: str, table: str, new_table: str) -> str:
    """Rename the automatically named checks of `table` in `sql` after `new_table`.

    MySQL names a check after its table, and check names must be unique within a database.
    """
    pattern = rf"\b((?i:CONSTRAINT|CHECK)\s+`?){re.escape(table)}(?=_chk_\d)"
    return re.sub(pattern, lambda match: match[1] + new_table, sql)


def build_create_steps(placement: Placement, table: Table, next_id: int | None = None) -> Iterator[DdlStep]:
    auto_increment = next_id if isinstance(table.layout, Single) else None
    for part, libraries in placement.get_part_libraries(table).items():
        yield DdlStep(libraries, set_auto_increment(build_physical_definition(placement, table, part), auto_increment))


def build_drop_steps(placement: Placement, tables: list[Table]) -> Iterator[DdlStep]:
    groups: dict[tuple[Library, ...], list[str]] = {}
    for table in tables:
        for part, libraries in placement.get_part_libraries(table).items():
            groups.setdefault(libraries, []).append(quote_ident(part))
    return (DdlStep(libraries, f"DROP TABLE IF EXISTS {', '.join(names)}") for libraries, names in groups.items())


def build_alter_steps(placement: Placement, table: Table, clauses: list[str]) -> list[DdlStep]:
    parts = placement.get_part_libraries(table) if clauses else {}
    return [
        DdlStep(libraries, f"ALTER TABLE {quote_ident(part)} {', '.join(clauses)}") for part, libraries in parts.items()
    ]


def build_truncate_steps(placement: Placement, table: Table) -> Iterator[DdlStep]:
    for target in (table, *(placement.tables[index.table] for index in table.indexes)):
        for part, libraries in placement.get_part_libraries(target).items():
            yield DdlStep(libraries, f"TRUNCATE {quote_ident(part)}")


def get_retired_write_versions(old: Placement, new: Placement) -> set[int]:
    """Return the write versions in `old` that are not in `new`. Their writers must stop using the old catalog."""
    old_versions, new_versions = (
        {table.write_version for table in placement.tables.values() if not table.owner} for placement in (old, new)
    )
    return old_versions - new_versions


def build_foreign_key_steps(old: Placement, new: Placement) -> tuple[list[DdlStep], list[DdlStep]]:
    """Return the steps that drop foreign keys before the tables' other changes, and those that add them afterwards."""
    before, after = [], []
    for name in (name for name in old.tables if name in new.tables):
        old_keys, new_keys = (
            build_server_foreign_keys(old, old.tables[name]),
            build_server_foreign_keys(new, new.tables[name]),
        )
        before += build_alter_steps(
            old,
            old.tables[name],
            [f"DROP FOREIGN KEY {quote_ident(key)}" for key in old_keys if old_keys[key] != new_keys.get(key)],
        )
        after += build_alter_steps(
            new, new.tables[name], [f"ADD {text}" for key, text in new_keys.items() if old_keys.get(key) != text]
        )
    return before, after


def build_index_corrections(actual: str, expected: str) -> list[str]:
    """Return the ALTER clauses that change the indexes of the definition `actual` to those of `expected`.

    In the model, a foreign key creates and drops its own index implicitly. The libraries need explicit clauses.
    """
    old_keys, new_keys = parse_definition(actual).get_keys(), parse_definition(expected).get_keys()
    drops = [f"DROP KEY {quote_ident(name)}" for name in old_keys if old_keys[name] != new_keys.get(name)]
    return drops + [f"ADD {text}" for name, text in new_keys.items() if old_keys.get(name) != text]


def build_rename_steps(placement: Placement, renames: list[tuple[str, str]], marker: str) -> Iterator[DdlStep]:
    """Yield the steps for `renames`. Each library renames all its tables in one statement."""
    tables = dict(placement.tables)
    library_renames: dict[Library, tuple[tuple[str, str], ...]] = {}
    for source, target in renames:
        if source in tables:
            tables[target] = tables.pop(source)
            for library in placement.get_libraries(tables[target]):
                library_renames[library] = (*library_renames.get(library, ()), (source, target))
    for pairs in dict.fromkeys(library_renames.values()):
        libraries = tuple(library for library in library_renames if library_renames[library] == pairs)
        rename = "RENAME TABLE " + ", ".join(
            f"{quote_ident(source)} TO {quote_ident(target)}" for source, target in pairs
        )
        if {source for source, _ in pairs}.isdisjoint(target for _, target in pairs):
            yield DdlStep(libraries, rename)
        else:  # Swapping two tables leaves no sign that it was done, so a third is renamed with them.
            yield DdlStep(libraries, f"CREATE TABLE {marker} (id INT PRIMARY KEY)")
            yield DdlStep(libraries, f"{rename}, {marker} TO {marker}_done")
            yield DdlStep(libraries, f"DROP TABLE IF EXISTS {marker}_done")


def build_relink_steps(old: Placement, new: Placement) -> Iterator[DdlStep]:
    """Yield the steps that add foreign keys whose missing parent table a rename has supplied."""
    old_tables = {table.counter_id: table for table in old.tables.values() if not table.owner}
    for table in (table for table in new.tables.values() if not table.owner):
        dangling = {key.columns for key in old_tables[table.counter_id].foreign_keys if key.parent not in old.tables}
        texts = build_server_foreign_keys(new, table)
        keys = [key for key in table.foreign_keys if key.server_enforced and key.columns in dangling]
        yield from build_alter_steps(new, table, [f"ADD {texts[key.name]}" for key in keys])
