"""One DDL job: the statement is validated on the model, recorded as steps for the libraries, and executed."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from shardsql.cluster.introspection import list_tables
from shardsql.ddl import steps, stored_programs
from shardsql.ddl.alter import prepare_alter_steps
from shardsql.ddl.catalog_update import build_new_placement
from shardsql.ddl.index_backfill import IndexBuilder
from shardsql.ddl.preparation import DdlPreparation
from shardsql.ddl.table_derivation import generate_unique_numbers
from shardsql.error_codes import ER_TABLE_EXISTS_ERROR
from shardsql.errors import Error, OperationalError, build_unsupported_error, get_error_code, get_error_message
from shardsql.metadata.catalog import Table, quote_ident
from shardsql.metadata.placement import Alteration, DdlStep, Library, Placement
from shardsql.sql.lexer import Lexer

PopulateTable = Callable[[Placement], None]
"""A function that inserts the rows of CREATE TABLE ... SELECT, under a placement that is not yet published."""


def execute_ddl_job(
    preparation: DdlPreparation, lexer: Lexer, temporary_tables: list[str], populate: PopulateTable
) -> None:
    """Execute the DDL on the model, record its steps, and apply them to the libraries.

    `temporary_tables` are the definitions of the temporary tables that the statement reads.
    """
    executor, ddl = preparation.executor, preparation.ddl
    try:
        with executor.model.use_temporary_tables(temporary_tables):
            executor.model.execute(ddl.sql + ddl.empty_result_suffix, preparation.settings)
        alteration = _build_alteration(preparation, lexer, populate)
    except BaseException:
        with suppress(Error):  # If this fails too, the record remains for a later recovery.
            executor.finish_alteration(resuming=True)
        raise
    executor.record_alteration(alteration)
    try:
        rejection = executor.finish_alteration(resuming=False)
    except Error as error:
        advice = "the DDL is recorded and half done; run it again, or `shardsql recover`, to finish it"
        raise OperationalError(get_error_code(error), f"{get_error_message(error)} ({advice})") from None
    if rejection:
        raise rejection


def _build_alteration(preparation: DdlPreparation, lexer: Lexer, populate: PopulateTable) -> Alteration:
    ddl, old = preparation.ddl, preparation.old_placement
    numbers = generate_unique_numbers(preparation.executor.cluster.placement)
    new = build_new_placement(preparation, numbers)
    if ddl.kind == "TRIGGER":
        all_steps = _prepare_trigger_steps(preparation, new, lexer)
    elif ddl.kind in ("FUNCTION", "PROCEDURE"):
        all_steps = stored_programs.build_routine_steps(ddl, lexer, old, new)
    else:
        view_drops, view_creates = stored_programs.build_view_steps(old, new)
        table_steps = (
            _prepare_rename_steps(preparation, new, numbers)
            if ddl.renames
            else _prepare_table_steps(preparation, new, lexer, populate)
        )
        all_steps = [*view_drops, *table_steps, *view_creates]
    for name, floor in preparation.executor.model.next_ids.items():
        if name in ddl.names and new.tables[name].id_column:
            preparation.id_floors[name] = max(floor, preparation.id_floors.get(name, 0))
    if all_steps:
        preparation.executor.wait_for_table_locks(
            old.tables[name] for name in (*ddl.names, ddl.table or "") if name in old.tables
        )
    settings = {name: value for name, value in preparation.settings.items() if not name.startswith("@")}
    return Alteration(
        ddl.sql,
        tuple(all_steps),
        new.tables,
        new.views,
        new.routines,
        tuple(preparation.blocked_versions),
        settings,
        preparation.id_floors,
    )


def _prepare_trigger_steps(preparation: DdlPreparation, new: Placement, lexer: Lexer) -> list[DdlStep]:
    ddl, old = preparation.ddl, preparation.old_placement
    changed = [old.tables[name] for name, table in new.tables.items() if table.triggers != old.tables[name].triggers]
    for table in changed if ddl.verb == "CREATE" else ():
        stored_programs.check_trigger(ddl, table, lexer, old)
    preparation.block_versions(table.write_version for table in changed)
    return [DdlStep(old.get_libraries(table), ddl.sql, is_user_sql=True) for table in changed]


def _prepare_table_steps(
    preparation: DdlPreparation, new: Placement, lexer: Lexer, populate: PopulateTable
) -> list[DdlStep]:
    ddl, old = preparation.ddl, preparation.old_placement
    removed = [table for name, table in old.tables.items() if name not in new.tables]
    truncated = [table for name, table in old.tables.items() if ddl.verb == "TRUNCATE" and name in ddl.names]
    before, after = steps.build_foreign_key_steps(old, new)
    emptied = [table for table in (*removed, *truncated) if not table.owner]
    if before or after or removed or truncated:
        preparation.block_versions(
            [*steps.get_retired_write_versions(old, new), *(table.definition_version for table in emptied)]
        )
    altered = ddl.names[0] if (ddl.verb, ddl.kind) == ("ALTER", "TABLE") and ddl.names[0] in old.tables else None
    table_steps = _prepare_new_tables(preparation, new, altered, populate)
    if altered:
        table_steps += prepare_alter_steps(preparation, new, altered, lexer)
    for table in truncated:
        table_steps += steps.build_truncate_steps(new, new.tables[table.name])
    # An index is dropped last of all, when no plan can lead to it.
    return [*before, *table_steps, *after, *steps.build_drop_steps(old, removed)]


def _prepare_new_tables(
    preparation: DdlPreparation, new: Placement, altered: str | None, populate: PopulateTable
) -> list[DdlStep]:
    """Return the steps that create the new tables.

    If they need rows before being published, create them now instead.
    """
    ddl, old, executor = preparation.ddl, preparation.old_placement, preparation.executor
    added = [table for name, table in new.tables.items() if name not in old.tables]
    created = [table.name for table in added if not table.owner]
    owners = {table.owner for table in added if table.owner in old.tables}
    for name in created:
        _reject_unmanaged_table(preparation, new, new.tables[name])
    create_steps = [*steps.build_create_steps(new, table, executor.model.next_ids.get(table.name)) for table in added]
    if not owners and not (created and ddl.query):
        return create_steps
    preparation.add_cleanup_steps(steps.build_drop_steps(new, added))
    for step in create_steps:
        executor.execute_step(step, {})
    # A descendant's index holds the shard key, so it is rebuilt when that column's type changes.
    for name in sorted(name for name in owners if name and name != altered):
        builder = IndexBuilder(preparation, new, name)
        builder.index_shards(preparation.find_nonempty_shards(old.tables[name]))
        builder.flush()
    if created and ddl.query:
        executor.model.execute(f"DELETE FROM {quote_ident(created[0])}")
        _populate_new_table(preparation, new, created[0], populate)
    return []


def _populate_new_table(preparation: DdlPreparation, new: Placement, name: str, populate: PopulateTable) -> None:
    table, floor = new.tables[name], preparation.executor.model.next_ids.get(name)
    if table.id_column and floor:
        preparation.executor.cluster.ids.raise_floor(table, floor)
    # Writers of the parent tables don't know about the new foreign keys yet.
    preparation.block_versions(
        preparation.old_placement.tables[key.parent].write_version
        for key in table.foreign_keys
        if key.parent in preparation.old_placement.tables
    )
    populate(new)


def _reject_unmanaged_table(preparation: DdlPreparation, new: Placement, table: Table) -> None:
    """Raise if a table with this name already exists outside the catalog.

    Cleanup would drop that table, and a new one would hide rows that await adoption.
    """
    cluster, name = preparation.executor.cluster, table.name

    def has_any_table(library: Library, names: tuple[str, ...]) -> bool:
        with cluster.pool.use_auxiliary(library.datanode) as connection:
            return not list_tables(connection, library.database).isdisjoint(names)

    if has_any_table(new.broadcast_libraries[0], (name,)):
        raise OperationalError(
            ER_TABLE_EXISTS_ERROR, f"Table '{name}' already exists on the home datanode, outside shardsql"
        )
    named_libraries = [library for library in new.get_libraries(table) if library.database in new.named_databases]
    if cluster.schema.adopt_from and table.rule is None:
        named_libraries.append(Library(new.home, cluster.schema.adopt_from))
    for library in (library for library in named_libraries if has_any_table(library, table.part_names)):
        raise OperationalError(
            ER_TABLE_EXISTS_ERROR,
            f"Table '{name}' already exists in the database {library.database} on {library.datanode};"
            " run `shardsql adopt` to take it into the cluster, or drop it there",
        )
    libraries = new.get_libraries(table)
    listings = preparation.executor.map_libraries(
        libraries, lambda connection, number: list_tables(connection, libraries[number].database)
    )
    for library, present in zip(libraries, listings, strict=True):
        if not present.isdisjoint(table.part_names):
            raise OperationalError(
                ER_TABLE_EXISTS_ERROR,
                f"Table '{name}' already exists in {library.database} on {library.datanode}, outside shardsql",
            )


def _prepare_rename_steps(preparation: DdlPreparation, new: Placement, numbers: Iterator[int]) -> list[DdlStep]:
    ddl, old = preparation.ddl, preparation.old_placement
    if any(clause.kind != "rename" for clause in ddl.clauses):
        raise build_unsupported_error("renaming a table and altering it in one statement", "use two statements")
    for name in set(ddl.names) & set(new.tables):
        if new.tables[name].split:
            raise build_unsupported_error(
                "renaming a split table", "create another, and copy the rows with INSERT ... SELECT"
            )
        if name not in old.tables:
            _reject_unmanaged_table(preparation, new, new.tables[name])
        if old.layouts.get(name, new.tables[name].layout) != new.tables[name].layout:
            raise build_unsupported_error(
                f"renaming a table to {name}, which has a different layout in schema.yaml",
                "give both names the same layout there",
            )
    if {name for name, table in new.tables.items() if table.owner} - set(old.tables):
        raise build_unsupported_error(
            "a rename that gives a table a parent with another type of shard key", "drop the child first"
        )
    renamed_tables = [old.tables[name] for name in ddl.names if name in old.tables]
    preparation.block_versions(
        [*steps.get_retired_write_versions(old, new), *(table.definition_version for table in renamed_tables)]
    )
    return [
        *steps.build_rename_steps(old, ddl.renames, f"_renaming_{next(numbers)}"),
        *steps.build_relink_steps(old, new),
    ]
