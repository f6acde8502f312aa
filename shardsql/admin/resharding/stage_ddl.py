"""Builds the DDL of a stage: what it creates, what it fences, and what is dropped after its switch or rollback."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from shardsql.admin.resharding.stages import Stage, build_routine_step, get_server_enforced_keys
from shardsql.cluster.bootstrap import build_create_database
from shardsql.ddl.steps import build_foreign_key_steps, build_physical_definition
from shardsql.metadata.catalog import build_hex_literal, quote_ident
from shardsql.metadata.placement import (
    DdlStep,
    Fence,
    Library,
    Move,
    Placement,
    build_guard_name,
    build_meta_database_name,
)
from shardsql.relocation.change_capture import CaptureTrigger, get_change_log_name
from shardsql.relocation.fences import build_fenced_name


def _build_fences(stage: Stage) -> tuple[Fence, ...]:
    """Return fences for every table that is removed, and for the guards of definitions that change."""
    old, new = stage.old, stage.new
    fences = [
        Fence(libraries, tuple(names)) for libraries, names in _group_by_libraries(_list_removed_parts(stage)).items()
    ]
    if retired := sorted(old.definition_versions - new.definition_versions):
        # When a datanode is added, only writers of broadcast tables matter, and they all start on the home datanode.
        copies = old.broadcast_libraries[:1] if get_added_datanodes(stage) else old.broadcast_libraries
        meta_libraries = tuple(Library(library.datanode, build_meta_database_name(old.name)) for library in copies)
        fences.append(Fence(meta_libraries, tuple(map(build_guard_name, retired))))
    return tuple(fences)


def get_added_datanodes(stage: Stage) -> list[str]:
    return [name for name in stage.new.datanodes if name not in stage.old.datanodes]


def build_create_steps(stage: Stage) -> Iterator[DdlStep]:
    """Yield the steps that create everything that can exist before the switch without affecting applications.

    Users' triggers are excluded, since they would fire on the copied rows.
    """
    old, new = stage.old, stage.new
    for library in _subtract_libraries(new, old):
        yield DdlStep((_get_main_library(library, new),), build_create_database(new, library.database))
    for name, table in new.tables.items():
        for part, libraries in stage.get_added_parts(name).items():
            yield DdlStep(libraries, build_physical_definition(new, table, part))
    yield from _diff_foreign_keys(old, new)[1]
    for version in sorted(new.definition_versions):
        missing = tuple(
            library
            for library in new.broadcast_libraries
            if version not in old.definition_versions or library not in old.broadcast_libraries
        )
        yield DdlStep(missing, f"CREATE TABLE {new.get_guard_table(version)} (id TINYINT PRIMARY KEY) ENGINE=InnoDB")


def _diff_foreign_keys(placement: Placement, other: Placement) -> tuple[list[DdlStep], list[DdlStep]]:
    """Return the steps that drop server-enforced keys only in `placement`, and those that add the keys only in `other`.

    Keys are added before a switch and dropped after it, so each is always enforced by a server or by the routers.
    """
    return (
        build_foreign_key_steps(placement, other)
        if get_server_enforced_keys(placement) != get_server_enforced_keys(other)
        else ([], [])
    )


def diff_programs(placement: Placement, other: Placement) -> Iterator[tuple[str, DdlStep]]:
    """Yield `KIND name` and a CREATE step for each routine and view that a library has only in `placement`."""
    for name, sql in placement.routines.items():
        excluded = build_routine_step(other, sql).libraries
        yield (
            name,
            DdlStep(
                tuple(library for library in build_routine_step(placement, sql).libraries if library not in excluded),
                sql,
            ),
        )
    for view in sorted(placement.views.values(), key=lambda view: view.definition_version):
        if view.exists_on_home and not (other.views[view.name].exists_on_home and other.home == placement.home):
            yield f"VIEW {view.name}", DdlStep(placement.broadcast_libraries[:1], view.definition)


def build_pending_move(stage: Stage, triggers: Sequence[CaptureTrigger]) -> Move:
    """Return the Move record that applies until the switch of `stage`, with the steps that roll it back."""
    old, new = stage.old, stage.new
    added_parts = [*stage.get_added_parts(name).items() for name in new.tables]
    new_libraries = tuple(Library(datanode, old.name) for datanode in get_added_datanodes(stage))
    steps = [*_build_capture_cleanup(old, triggers), *_build_drop_steps(new, old, added_parts)]
    steps += [
        DdlStep(new_libraries, f"DROP DATABASE IF EXISTS {database}")
        for database in (quote_ident(old.model_database), old.meta_database)
    ]
    if new.home != old.home:
        steps += _build_model_reset_steps(new)
    nonmembers = {name: new.datanodes[name] for name in get_added_datanodes(stage)}
    return Move(
        stage.summary,
        _build_fences(stage),
        _filter_nonempty_steps(steps),
        (*_get_droppable_libraries(new, old), *new_libraries),
        nonmembers,
    )


def build_switched_move(stage: Stage, triggers: Sequence[CaptureTrigger]) -> Move:
    """Return the Move record that applies after the switch of `stage`, with its cleanup steps.

    A removed datanode keeps its copy of the placement, which redirects stale routers.
    """
    old, new = stage.old, stage.new
    removed_parts = [(build_fenced_name(name), libraries) for name, libraries in _list_removed_parts(stage)]
    steps = [*_build_drop_steps(old, new, removed_parts), *_build_capture_cleanup(old, triggers)]
    if retired := [
        build_fenced_name(build_guard_name(version)) for version in old.definition_versions - new.definition_versions
    ]:
        steps.append(
            DdlStep(
                old.broadcast_libraries,
                "DROP TABLE IF EXISTS " + ", ".join(f"{old.meta_database}.{name}" for name in retired),
            )
        )
    if new.home != old.home:
        steps += _build_model_reset_steps(old)
    nonmembers = {name: address for name, address in old.datanodes.items() if name not in new.datanodes}
    for name in nonmembers:  # Its failover records must not apply to a later datanode of that name.
        steps.append(
            DdlStep(
                new.broadcast_libraries,
                f"DELETE FROM {new.meta_database}.epochs WHERE datanode = {build_hex_literal(name)}",
            )
        )
    return Move(
        stage.summary,
        (),
        _filter_nonempty_steps(steps),
        tuple(_get_droppable_libraries(old, new)),
        nonmembers,
        switched=True,
    )


def _filter_nonempty_steps(steps: list[DdlStep]) -> tuple[DdlStep, ...]:
    return tuple(step for step in steps if step.libraries)


def _build_drop_steps(
    placement: Placement, other: Placement, tables: list[tuple[str, tuple[Library, ...]]]
) -> Iterator[DdlStep]:
    """Yield steps that drop `tables`, and the foreign keys, stored programs and guards that only `placement` has."""
    for libraries, names in _group_by_libraries(tables).items():
        yield DdlStep(libraries, f"DROP TABLE IF EXISTS {', '.join(map(quote_ident, names))}")
    yield from _diff_foreign_keys(placement, other)[0]
    for program, step in diff_programs(placement, other):
        kind, _, name = program.partition(" ")
        yield DdlStep(step.libraries, f"DROP {kind} IF EXISTS {quote_ident(name)}")
    if versions := sorted(placement.definition_versions - other.definition_versions):
        yield DdlStep(
            placement.broadcast_libraries, f"DROP TABLE IF EXISTS {', '.join(map(placement.get_guard_table, versions))}"
        )


def _build_capture_cleanup(old: Placement, triggers: Sequence[CaptureTrigger]) -> Iterator[DdlStep]:
    """Yield steps that drop `triggers` and then the change logs. A trigger without its log would fail every write."""
    by_name = defaultdict(list)
    for trigger in triggers:
        by_name[trigger.name].append(trigger.library)
    for name, libraries in by_name.items():
        yield DdlStep(tuple(libraries), f"DROP TRIGGER IF EXISTS {name}")
    logs = tuple({_get_main_library(trigger.library, old): None for trigger in triggers})
    yield DdlStep(logs, f"DROP TABLE IF EXISTS {get_change_log_name(old)}")


def _build_model_reset_steps(placement: Placement) -> list[DdlStep]:
    statements = (
        f"DROP DATABASE IF EXISTS {quote_ident(placement.model_database)}",
        build_create_database(placement, placement.model_database),
    )
    return [DdlStep(placement.broadcast_libraries[:1], sql) for sql in statements]


def _list_removed_parts(stage: Stage) -> list[tuple[str, tuple[Library, ...]]]:
    return [*stage.get_removed_parts(name).items() for name in stage.old.tables]


def _group_by_libraries(tables: Iterable[tuple[str, tuple[Library, ...]]]) -> dict[tuple[Library, ...], list[str]]:
    groups = defaultdict(list)
    for name, libraries in tables:
        if libraries:
            groups[libraries].append(name)
    return groups


def _subtract_libraries(placement: Placement, other: Placement) -> list[Library]:
    excluded = {*libraries for libraries in other.libraries.values()}
    return [library for libraries in placement.libraries.values() for library in libraries if library not in excluded]


def _get_droppable_libraries(placement: Placement, other: Placement) -> list[Library]:
    """Return the libraries in `placement` but not in `other`, except databases that the operator named.

    Those are never dropped, even when they are empty.
    """
    return [
        library
        for library in _subtract_libraries(placement, other)
        if library.database not in placement.named_databases
    ]


def _get_main_library(library: Library, placement: Placement) -> Library:
    """Return the cluster's main database on the datanode of `library`, which always exists."""
    return Library(library.datanode, placement.name)
