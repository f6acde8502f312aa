"""Building the new catalog from the model database, after the DDL has run there."""

from collections.abc import Iterator
from dataclasses import replace

from shardsql.ddl import stored_programs
from shardsql.ddl.layouts import get_layout
from shardsql.ddl.preparation import DdlPreparation
from shardsql.ddl.table_derivation import assign_new_versions, derive_tables
from shardsql.errors import build_unsupported_error
from shardsql.metadata.catalog import Table, View
from shardsql.metadata.placement import Placement
from shardsql.metadata.schema import Child


def build_new_placement(preparation: DdlPreparation, numbers: Iterator[int]) -> Placement:
    """Return the placement as it will be after the DDL. `numbers` supplies new versions and ids."""
    ddl, old = preparation.ddl, preparation.old_placement
    table_names, view_names = preparation.executor.model.list_tables_and_views()
    mixed_case_names = [name for name in table_names | view_names if name != name.lower()]
    if mixed_case_names and preparation.executor.cluster.server_properties.folds_table_names:
        raise build_unsupported_error(
            f"the name {mixed_case_names[0]} on datanodes with lower_case_table_names=2", "write it in lower case"
        )
    tables = derive_tables(old, _mark_emptied_tables(preparation, _read_tables(preparation, table_names)), numbers)
    truncated = set(ddl.names) & set(tables) if ddl.verb == "TRUNCATE" else set()
    new = replace(
        old, tables=assign_new_versions(old, tables, truncated, numbers), routines=_read_routines(preparation)
    )
    return replace(new, views=_read_views(preparation, new, view_names, numbers))


def _read_tables(preparation: DdlPreparation, model_names: set[str]) -> dict[str, Table]:
    """Return every table as the model now defines it, keeping its layout and versions from the catalog."""
    ddl, model = preparation.ddl, preparation.executor.model
    existing = {name: table for name, table in preparation.old_placement.tables.items() if not table.owner}
    if ddl.or_replace and ddl.kind == "TABLE" and ddl.verb == "CREATE" and ddl.names[0] in existing:
        raise build_unsupported_error("CREATE OR REPLACE TABLE on a table that exists", "drop it first")
    for source, target in ddl.renames:
        existing = _rename_table(existing, source, target)
    ddl_names = {name.lower() for name in (*ddl.names, ddl.table or "")}
    tables = {}
    for name in sorted(model_names):
        old_table = existing.get(name)
        if old_table is None:
            tables[name] = replace(
                model.read_table(name), layout=get_layout(model.cluster, name, preparation.old_placement.layouts)
            )
        elif ddl_names.isdisjoint(map(str.lower, _list_related_names(name, old_table))):
            tables[name] = old_table
        else:
            new_table = model.read_table(name)
            tables[name] = replace(
                old_table,
                name=new_table.name,
                columns=new_table.columns,
                keys=new_table.keys,
                foreign_keys=new_table.foreign_keys,
                definition=new_table.definition,
                triggers=new_table.triggers,
            )
    return tables


def _list_related_names(name: str, table: Table) -> list[str]:
    return [name, *(key.parent for key in table.foreign_keys), *(trigger for trigger, _ in table.triggers)]


def _rename_table(existing: dict[str, Table], source: str, target: str) -> dict[str, Table]:
    tables = {target if name == source else name: table for name, table in existing.items()}
    for name, table in tables.items():
        if isinstance(table.layout, Child) and table.layout.parent == source:
            tables[name] = replace(table, layout=replace(table.layout, parent=target))
    return tables


def _mark_emptied_tables(preparation: DdlPreparation, tables: dict[str, Table]) -> dict[str, Table]:
    """Reset the id counters of dropped or truncated tables, and mark their children that have rows as orphaned."""
    ddl = preparation.ddl
    emptied = (
        set(ddl.names) & set(preparation.old_placement.tables)
        if ddl.verb in ("DROP", "TRUNCATE") and ddl.kind == "TABLE"
        else ()
    )
    for name, table in tables.items():
        if name in emptied:
            tables[name] = replace(table, counter_id=0, orphaned=False)
        elif isinstance(table.layout, Child) and table.layout.parent in emptied:
            tables[name] = replace(table, orphaned=bool(preparation.find_nonempty_shards(table)))
    return tables


def _read_routines(preparation: DdlPreparation) -> dict[str, str]:
    ddl, routines = preparation.ddl, dict(preparation.old_placement.routines)
    if ddl.kind in ("FUNCTION", "PROCEDURE"):
        name = f"{ddl.kind} {ddl.names[0].upper()}"
        routines.pop(name, None)
        if ddl.verb != "DROP":
            routines[name] = preparation.executor.model.read_program(ddl.kind, ddl.names[0])
    return routines


def _read_views(
    preparation: DdlPreparation, new: Placement, model_names: set[str], numbers: Iterator[int]
) -> dict[str, View]:
    unchanged = {
        name: view
        for name, view in preparation.old_placement.views.items()
        if name in model_names and name not in preparation.ddl.names
    }
    views = dict(unchanged)
    for name in sorted(model_names - set(unchanged)):
        views[name] = replace(
            preparation.executor.model.read_view(name), definition_version=next(numbers), exists_on_home=True
        )
    # A table can be recreated with another layout, and a view depends on the views that it reads.
    while demoted := [
        view
        for view in views.values()
        if view.exists_on_home and not stored_programs.can_create_on_home(view, new, views)
    ]:
        views |= {view.name: replace(view, exists_on_home=False, definition_version=next(numbers)) for view in demoted}
    return views
