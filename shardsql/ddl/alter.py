"""ALTER TABLE. Any failure that a library's rows could cause is detected before any library is altered."""

from dataclasses import replace

from shardsql.ddl import steps
from shardsql.ddl.dry_run import AlterDryRun, build_cleanup_step, check_foreign_key
from shardsql.ddl.index_backfill import IndexBuilder
from shardsql.ddl.preparation import DdlPreparation
from shardsql.errors import build_unsupported_error
from shardsql.metadata.catalog import Column, Table, quote_ident
from shardsql.metadata.placement import DdlStep, Placement, Shard
from shardsql.metadata.schema import Broadcast, Single
from shardsql.sql.ddl_parser import AlterClause, replace_table_name
from shardsql.sql.lexer import Lexer
from shardsql.sql.table_definitions import parse_definition


def prepare_alter_steps(preparation: DdlPreparation, placement: Placement, name: str, lexer: Lexer) -> list[DdlStep]:
    """Validate the ALTER of table `name` against its rows, and return the steps for the table's libraries.

    Foreign keys have separate steps, so their clauses are omitted.
    """
    ddl, executor, old, new = (
        preparation.ddl,
        preparation.executor,
        preparation.old_placement.tables[name],
        placement.tables[name],
    )
    foreign_key_names = {key.name.lower() for key in old.foreign_keys}
    clauses = [
        clause
        for clause in ddl.clauses
        if clause.kind != "foreign" and clause.dropped_constraint not in foreign_key_names
    ]
    sql = ddl.sql
    if len(clauses) < len(ddl.clauses):
        sql = f"ALTER TABLE {quote_ident(name)} {', '.join(clause.text for clause in clauses)}" if clauses else ""
    preparation.add_cleanup_steps([build_cleanup_step(preparation.old_placement)])
    dry_run = AlterDryRun(preparation, old, new, sql)
    corrections = steps.build_index_corrections(dry_run.compute_definition(), new.definition)
    _validate_against_rows(preparation, placement, dry_run, clauses)
    executor.execute_step(build_cleanup_step(preparation.old_placement), {})
    # A read across libraries would find some with the old columns and some with the new.
    if [(column.name, column.type) for column in old.columns] != [(column.name, column.type) for column in new.columns]:
        preparation.block_versions([old.definition_version, old.write_version])
    table_steps: list[DdlStep] = []
    for part, libraries in preparation.old_placement.get_part_libraries(old).items() if sql else ():
        text = steps.rename_checks(replace_table_name(sql, lexer, part), name, part) if old.split else sql
        step = DdlStep(libraries, text, part, is_user_sql=True, is_continuation=bool(table_steps))
        table_steps.append(replace(step, digests_before=executor.compute_digests(step)))
    return table_steps + steps.build_alter_steps(placement, new, corrections)


def _validate_against_rows(
    preparation: DdlPreparation, placement: Placement, dry_run: AlterDryRun, clauses: list[AlterClause]
) -> None:
    old, new = dry_run.old, dry_run.new
    retained_keys = {key.name.lower() for key in old.foreign_keys} - {
        clause.dropped_constraint for clause in preparation.ddl.clauses
    }
    new_keys = [key for key in new.foreign_keys if key.name.lower() not in retained_keys and not key.implied]
    builder = IndexBuilder(preparation, placement, new.name)
    kinds = _get_risky_clause_kinds(old, new, clauses, len(builder.indexes))
    if not (kinds or builder.indexes or new_keys):
        return
    parents = [
        preparation.old_placement.tables[key.parent]
        for key in new_keys
        if key.parent in preparation.old_placement.tables
    ]
    preparation.block_versions(
        [
            *steps.get_retired_write_versions(preparation.old_placement, placement),
            *(parent.write_version for parent in parents),
        ]
    )
    nonempty_shards = preparation.find_nonempty_shards(old)
    if not nonempty_shards:
        return
    _reject_unsafe_changes(old, new)
    _execute_dry_run(dry_run, nonempty_shards, kinds, builder)
    if preparation.settings.get("foreign_key_checks") != "0":
        assert preparation.create_context is not None
        for key in new_keys:
            check_foreign_key(preparation.create_context(preparation.old_placement), old, new, key)


def _get_risky_clause_kinds(old: Table, new: Table, clauses: list[AlterClause], new_index_count: int) -> set[str]:
    """Return the kinds of `clauses` whose success depends on the table's rows."""
    kinds: set[str] = {clause.kind for clause in clauses if clause.kind != "harmless"}
    if sum(clause.kind == "key" for clause in clauses) == new_index_count:
        kinds.discard("key")  # Building its global index finds any duplicate.
    computed = {column.name for column in new.columns if column.generated}
    if any(computed.intersection(key.columns) for key in new.keys if key not in old.keys):
        kinds.add("other")
    return kinds


def _execute_dry_run(
    dry_run: AlterDryRun, nonempty_shards: list[Shard], kinds: set[str], builder: IndexBuilder
) -> None:
    old = dry_run.old
    if isinstance(old.layout, Single) and all(key.server_enforced for key in old.foreign_keys):
        return  # The ALTER is atomic on a single server.
    if not kinds:
        builder.index_shards(nonempty_shards)
    elif kinds == {"column"} and not builder.indexes:
        dry_run.check_one_row(nonempty_shards[0])
    else:
        dry_run.check_all_rows(nonempty_shards, builder, may_lose_rows="partition" in kinds)
    builder.flush()


def _reject_unsafe_changes(old: Table, new: Table) -> None:
    """Raise NotSupportedError for changes from `old` to `new` that are unsafe on a table with rows."""
    for old_key, new_key in ((old.key_column, new.key_column), (old.split_key, new.split_key)):
        if old_key and new_key and not _preserves_routing(old, new, old_key, new_key):
            raise build_unsupported_error(
                f"changing the type of {old.name}.{old_key.name}, by which its rows are routed",
                "create a new table and copy the rows",
            )
    indexed = {*index.columns for index in new.indexes}
    for column in (column for column in new.columns if column.name.lower() not in old.column_positions):
        renamed = any(
            old_column.name.lower() not in new.column_positions and old_column.type == column.type
            for old_column in old.columns
        )
        needs_ids = column.auto_increment and column == new.id_column and not (renamed and old.id_column)
        if needs_ids or (column.volatile and (isinstance(new.layout, Broadcast) or column.name in indexed)):
            raise build_unsupported_error(
                f"adding {column.name}, whose values each server would generate, to the non-empty table {old.name}",
                "add a plain column, fill it with UPDATE, then change it",
            )


def _preserves_routing(old: Table, new: Table, before: Column, after: Column) -> bool:
    """Return whether every stored key maps to the same library after its column changes from `before` to `after`.

    A value that no longer fits is an error in any case.
    """
    old_type, new_type = before.type, after.type
    if before.generated:
        old_definition, new_definition = parse_definition(old.definition), parse_definition(new.definition)
        return old_definition.get_column_text(before.name) == new_definition.get_column_text(after.name)
    return old_type == new_type or (old_type.kind, old_type.collation) == (new_type.kind, new_type.collation)
