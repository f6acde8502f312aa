"""Plans the stages that lead from the current placement to the target schema. This module does no I/O."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property

from shardsql.cluster.bootstrap import get_storable_address
from shardsql.ddl import stored_programs
from shardsql.ddl.table_derivation import assign_new_versions, derive_tables, generate_unique_numbers, resolve_rule_name
from shardsql.errors import build_unsupported_error
from shardsql.metadata.catalog import ForeignKey, Table, View
from shardsql.metadata.placement import (
    DdlStep,
    Library,
    Placement,
    build_library_database_name,
    group_libraries_by_part,
)
from shardsql.metadata.schema import Broadcast, Child, Layout, Schema, Sharded, Single
from shardsql.plan.keys import is_colocated
from shardsql.rules import Rule
from shardsql.sql.ddl_parser import parse_ddl
from shardsql.sql.table_definitions import DEFAULT_LEXER
from shardsql.sql.token_stream import TokenStream

TABLES_PER_SWITCH = 8
"""Writers wait while a switch renames tables, so libraries move in batches of about this many tables."""


@dataclass(frozen=True)
class Stage:
    """One step of a change: the placements before and after a single switch."""

    summary: str
    old: Placement
    new: Placement
    redistributed_tables: frozenset[str] = frozenset()
    """Tables whose rows are redistributed, and whose global indexes are rebuilt."""

    def get_added_libraries(self, name: str) -> tuple[Library, ...]:
        """Return the libraries that gain the table `name` in this stage."""
        return _subtract_libraries(self.new, self.old, name)

    def get_removed_libraries(self, name: str) -> tuple[Library, ...]:
        """Return the libraries that lose the table `name` in this stage."""
        return _subtract_libraries(self.old, self.new, name)

    def get_added_parts(self, name: str) -> dict[str, tuple[Library, ...]]:
        """Return the libraries that gain each physical table of the table `name`."""
        return _get_parts_in_libraries(self.new, name, self.get_added_libraries(name))

    def get_removed_parts(self, name: str) -> dict[str, tuple[Library, ...]]:
        """Return the libraries that lose each physical table of the table `name`."""
        return _get_parts_in_libraries(self.old, name, self.get_removed_libraries(name))

    @cached_property
    def blocking_foreign_keys(self) -> frozenset[tuple[str, str]]:
        """The server-enforced foreign keys, as (table, name), that would connect a new copy to a live table.

        Routers must enforce them during the stage.
        """
        keys = (key for table in self.old.tables.values() for key in table.foreign_keys)
        return frozenset((key.table, key.name) for key in keys if key.server_enforced and self._is_blocking_key(key))

    def _is_blocking_key(self, key: ForeignKey) -> bool:
        if not is_colocated(self.new, key):
            return True
        child, parent = (
            (self.get_added_libraries(name), self.get_removed_libraries(name)) for name in (key.table, key.parent)
        )
        is_broadcast = isinstance(self.new.tables[key.parent].layout, Broadcast)
        return child != parent and not (is_broadcast and child == ((), ()))


def _subtract_libraries(placement: Placement, other: Placement, name: str) -> tuple[Library, ...]:
    excluded = set(other.get_libraries(other.tables[name])) if name in other.tables else set()
    libraries = placement.get_libraries(placement.tables[name]) if name in placement.tables else ()
    return tuple(library for library in libraries if library not in excluded)


def _get_parts_in_libraries(
    placement: Placement, name: str, libraries: tuple[Library, ...]
) -> dict[str, tuple[Library, ...]]:
    selected = set(libraries)
    return group_libraries_by_part(
        shard for shard in placement.get_shards(placement.tables[name]) if shard.library in selected
    )


def plan_next_stage(schema: Schema, old: Placement, unbatched_datanodes: Set[str] = frozenset()) -> Stage | None:
    """Return the next stage from `old` towards `schema`, or None if they match.

    Libraries leave the `unbatched_datanodes` one at a time.
    """
    return (
        _plan_datanode_addition(schema, old)
        or _plan_layout_change(schema, old)
        or _plan_library_move(schema, old, unbatched_datanodes)
        or _plan_datanode_removal(schema, old)
    )


def plan_repair_stage(schema: Schema, old: Placement, names: Set[str]) -> Stage:
    """Return a stage that redistributes the sharded tables `names` under their current layouts."""
    layouts = {**old.layouts, **{name: table.layout for name, table in old.tables.items() if not table.owner}}
    stage = _plan_layout_change(replace(schema, rules=old.rules, tables=layouts), old, names)
    assert stage is not None
    return stage


def plan_foreign_key_stage(old: Placement, router_enforced: Set[tuple[str, str]]) -> Stage | None:
    """Return a stage that reassigns the enforcement of foreign keys, or None if nothing would change.

    Routers enforce the keys in `router_enforced`, and servers every other key that they can.
    """
    new = assign_key_enforcement(old, router_enforced)
    if get_server_enforced_keys(new) == get_server_enforced_keys(old):
        return None
    tables = assign_new_versions(old, dict(new.tables), set(), generate_unique_numbers(old))
    return Stage("reassign foreign key enforcement between servers and routers", old, replace(old, tables=tables))


def plan_all_stages(
    schema: Schema, placement: Placement, unbatched_datanodes: Set[str] = frozenset()
) -> Iterator[Stage]:
    """Yield every stage that leads from `placement` to `schema`, in order."""
    placement = replace(placement, move=None)
    while stage := plan_next_stage(schema, placement, unbatched_datanodes):
        yield stage
        placement = replace(stage.new, version=placement.version + 1)


def _plan_datanode_addition(schema: Schema, old: Placement) -> Stage | None:
    datanodes = {**old.datanodes, **{name: get_storable_address(schema, name) for name in schema.datanodes}}
    if datanodes == old.datanodes:
        return None
    added = [name for name in datanodes if name not in old.datanodes]
    if not added:
        changed = [name for name in datanodes if datanodes[name] != old.datanodes[name]]
        return Stage(f"record the new address of {', '.join(changed)}", old, replace(old, datanodes=datanodes))
    # A router that is unaware of a datanode would omit it from a broadcast write.
    versions = generate_unique_numbers(old)
    tables = {
        name: replace(table, write_version=next(versions)) if isinstance(table.layout, Broadcast) else table
        for name, table in old.tables.items()
    }
    return Stage(f"add datanode {', '.join(added)}", old, replace(old, datanodes=datanodes, tables=tables))


def _plan_datanode_removal(schema: Schema, old: Placement) -> Stage | None:
    removed = [name for name in old.datanodes if name not in schema.datanodes]
    if not removed:
        return None
    home = next(iter(schema.datanodes)) if old.home in removed else old.home
    new = replace(old, home=home, datanodes={name: old.datanodes[name] for name in schema.datanodes})
    summary = f"remove datanode {', '.join(removed)}" + (f", making {home} home" if home != old.home else "")
    return Stage(summary, old, new)


def _plan_library_move(schema: Schema, old: Placement, unbatched_datanodes: Set[str]) -> Stage | None:
    """Return a stage that moves a batch of one rule's libraries with the same source and target, or None."""
    for name, rule in old.rules.items():
        routes = list(zip(rule.libraries, schema.rules[name].libraries, strict=True))
        route = next((route for route in routes if route[0] != route[1]), None)
        if route is None:
            continue
        table_count = sum(len(old.get_library_shards(table, 0)) for table in old.tables.values() if table.rule == name)
        batch_size = (
            len(routes)
            if not table_count
            else 1
            if route[0] in unbatched_datanodes
            else max(1, TABLES_PER_SWITCH // table_count)
        )
        batch = [number for number, other in enumerate(routes) if other == route][:batch_size]
        datanodes, databases = list(rule.libraries), list(old.databases[name])
        for number in batch:
            datanodes[number], databases[number] = route[1], _build_new_database_name(old, name, number)
        new = replace(
            old,
            rules={**old.rules, name: replace(rule, libraries=tuple(datanodes))},
            databases={**old.databases, name: tuple(databases)},
        )
        noun = "library" if len(batch) == 1 else "libraries"
        return Stage(f"move {name} {noun} {', '.join(format_ranges(batch))} from {route[0]} to {route[1]}", old, new)
    return None


def _build_new_database_name(old: Placement, rule: str, number: int) -> str:
    """Return an unused database name for the library `number` of `rule`.

    The name includes the placement version that records the move, so it is not reused even after an abort.
    """
    return build_library_database_name(old.name, rule, number, old.version + 1)


def format_ranges(numbers: list[int]) -> list[str]:
    """Format sorted `numbers` as ranges: [1, 2, 3, 7] -> ["1-3", "7"]."""
    members = set(numbers)
    starts = [number for number in numbers if number - 1 not in members]
    ends = [number for number in numbers if number + 1 not in members]
    return [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]


def has_same_function(rule: Rule, other: Rule) -> bool:
    """Return whether two rules are equal apart from the datanodes of their libraries."""
    return len(rule.libraries) == len(other.libraries) and replace(rule, libraries=other.libraries) == other


def _plan_layout_change(schema: Schema, old: Placement, forced: Set[str] = frozenset()) -> Stage | None:
    """Return one stage with every change to rule functions and table layouts, or None if there is none.

    The tables in `forced` are redistributed even if their layouts are unchanged.
    """
    user_tables = {name: table for name, table in old.tables.items() if not table.owner}
    layouts = {name: schema.tables.get(name, Single()) for name in user_tables}
    changes = {name: layout for name, layout in layouts.items() if layout != user_tables[name].layout}
    redistributed = _expand_to_related_tables(
        {name for name in changes if _normalize_layout(changes[name]) != _normalize_layout(user_tables[name].layout)}
        | {*forced},
        layouts,
    )
    changed_rules = [
        name
        for name, rule in schema.rules.items()
        if name not in old.rules or not has_same_function(rule, old.rules[name])
    ]
    dropped = [name for name in old.rules if name not in schema.rules]
    if not (changes or redistributed or changed_rules or dropped):
        return None
    # A table can't be built under its name where it already is, so its rule gets new libraries.
    rebuilt = {name for name in changed_rules if name in old.rules or name not in schema.databases}
    new = _apply_rules(schema, old, rebuilt)
    for name in redistributed:
        target = resolve_rule_name(layouts[name], schema.tables)
        if target and not set(new.libraries[target]).isdisjoint(old.get_libraries(user_tables[name])):
            rebuilt.add(target)
    new = replace(_apply_rules(schema, old, rebuilt), layouts=schema.tables)
    for name, table in user_tables.items():
        if table.orphaned and (name in redistributed or table.rule in changed_rules):
            raise build_unsupported_error(f"moving {name} while its rows have no parents", "truncate it first")
    tables = {
        name: replace(table, layout=layouts[name], indexes=() if name in redistributed else table.indexes)
        for name, table in user_tables.items()
    }
    summaries = [
        *(_format_rule_change(new.rules[name], old) for name in changed_rules),
        *(f"drop rule {name}" for name in dropped),
        *(f"make {name} {format_layout(layout)}" for name, layout in changes.items()),
        *(f"put the rows of {name} where they belong" for name in sorted(forced)),
    ]  # fmt: skip
    return Stage("; ".join(summaries), old, _apply_tables(old, new, tables, redistributed), redistributed)


def _apply_rules(schema: Schema, old: Placement, rebuilt: set[str]) -> Placement:
    rules = {name: rule if name in rebuilt else old.rules.get(name, rule) for name, rule in schema.rules.items()}
    databases = {
        name: tuple(_build_new_database_name(old, name, number) for number in range(len(rule.libraries)))
        if name in rebuilt
        else old.databases.get(name) or schema.databases[name]
        for name, rule in rules.items()
    }
    return replace(old, rules=rules, databases=databases)


def _apply_tables(old: Placement, new: Placement, tables: Mapping[str, Table], redistributed: Set[str]) -> Placement:
    versions = generate_unique_numbers(old)
    new = replace(new, tables=derive_tables(new, tables, versions))
    for table in new.tables.values():
        for _, sql in table.triggers:
            stored_programs.check_trigger(
                parse_ddl(TokenStream(sql, DEFAULT_LEXER), new.name), table, DEFAULT_LEXER, new
            )
    for sql in new.routines.values():
        build_routine_step(new, sql)
    new = replace(new, views=_assign_views(new, versions))
    # The servers keep the foreign keys that they enforce now. Any others are added after the move.
    new = assign_key_enforcement(new, get_server_enforced_keys(new) - get_server_enforced_keys(old))
    return replace(new, tables=assign_new_versions(old, dict(new.tables), set(redistributed), versions))


def build_routine_step(placement: Placement, sql: str) -> DdlStep:
    """Return the step that creates the stored routine `sql` in every library that needs it.

    Raises NotSupportedError if the layouts prevent a single server from running it.
    """
    ddl, enforced = parse_ddl(TokenStream(sql, DEFAULT_LEXER), placement.name), assign_key_enforcement(placement)
    return stored_programs.build_routine_steps(ddl, DEFAULT_LEXER, replace(enforced, routines={}), enforced)[-1]


def _assign_views(placement: Placement, versions: Iterator[int]) -> dict[str, View]:
    """Return the views of `placement`, each marked with whether the home datanode can hold it.

    It can if it holds every table and view that the view reads.
    """
    views = {name: replace(view, exists_on_home=True) for name, view in placement.views.items()}
    while demoted := [
        v for v in views.values() if v.exists_on_home and not stored_programs.can_create_on_home(v, placement, views)
    ]:
        views |= {view.name: replace(view, exists_on_home=False) for view in demoted}
    changed = sorted(
        (view for view in views.values() if view != placement.views[view.name]), key=lambda v: v.definition_version
    )
    return views | {view.name: replace(view, definition_version=next(versions)) for view in changed}


def get_server_enforced_keys(placement: Placement) -> set[tuple[str, str]]:
    """Return the (table, name) of every foreign key that the servers enforce."""
    return {
        (key.table, key.name)
        for table in placement.tables.values()
        for key in table.foreign_keys
        if key.server_enforced
    }


def assign_key_enforcement(placement: Placement, router_enforced: Set[tuple[str, str]] = frozenset()) -> Placement:
    """Return `placement` with servers enforcing every foreign key that they can, except those in `router_enforced`."""

    def assign_key(key: ForeignKey) -> ForeignKey:
        by_server = not key.implied and (key.table, key.name) not in router_enforced and is_colocated(placement, key)
        return replace(key, server_enforced=by_server)

    tables = {
        name: replace(table, foreign_keys=tuple(map(assign_key, table.foreign_keys)))
        for name, table in placement.tables.items()
    }
    return replace(placement, tables=tables)


def _normalize_layout(layout: Layout) -> Layout:
    """Return `layout` without the settings that do not affect where rows are stored."""
    return (
        replace(layout, ids="segment", id_column=None, key=layout.key.lower())
        if isinstance(layout, Sharded | Child)
        else layout
    )


def _expand_to_related_tables(names: set[str], layouts: Mapping[str, Layout]) -> frozenset[str]:
    """Return `names` with all their ancestors and descendants, since a child is placed by its parent's row."""
    edges = [{name, layout.parent} for name, layout in layouts.items() if isinstance(layout, Child)]
    while added := {name for edge in edges if edge & names for name in edge if name in layouts} - names:
        names = names | added
    return frozenset(names)


def _format_rule_change(rule: Rule, old: Placement) -> str:
    verb = "rebuild" if rule.name in old.rules else "add"
    return f"{verb} rule {rule.name} as {rule.function} over {len(rule.libraries)} libraries"


def format_layout(layout: Layout) -> str:
    """Return a short description of `layout` for the user."""
    if isinstance(layout, Sharded | Child):
        text = f"sharded by {layout.rule}" if isinstance(layout, Sharded) else f"a child of {layout.parent}"
        text += f" on {layout.key}"
        if isinstance(layout, Sharded) and layout.split:
            text += f" in {len(layout.split.rule.libraries)} parts by {layout.split.key}"
        return text + (f" with {layout.ids} ids" if layout.ids != "segment" else "")
    return "broadcast" if isinstance(layout, Broadcast) else "single"
