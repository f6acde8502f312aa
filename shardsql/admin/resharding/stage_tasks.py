"""Determines which rows a stage copies, and their source and target shards."""

from collections.abc import Iterator

from shardsql.admin.resharding.stages import Stage, has_same_function
from shardsql.metadata.catalog import Table
from shardsql.relocation.copy_tasks import CopyTask, get_shards_in_libraries, get_source_libraries


def build_copy_tasks(stage: Stage) -> list[CopyTask]:
    """Return the copy tasks for all tables in `stage`."""
    return [*_build_table_tasks(stage, table) for table in stage.new.tables.values()]


def _build_table_tasks(stage: Stage, table: Table) -> Iterator[CopyTask]:
    old, new = stage.old, stage.new
    if not (targets := get_shards_in_libraries(new, table, stage.get_added_libraries(table.name))):
        return
    source_table = old.tables.get(table.name) or old.tables[table.owner or ""]
    sources = get_shards_in_libraries(old, source_table, get_source_libraries(old, source_table))
    if table.rule is None:
        yield CopyTask(table, source_table, sources, targets)
    elif (table.owner or table.name) in stage.redistributed_tables or not has_same_function(
        old.rules[table.rule], new.rules[table.rule]
    ):
        yield CopyTask(table, source_table, sources, targets, routes_by_key=True)
    else:
        for source, target in zip(sources, new.get_shards(table), strict=True):
            if source != target:
                yield CopyTask(table, source_table, (source,), (target,))
