"""DDL for views, triggers and stored routines.

A server executes a stored program without the router, so the program may use only tables that are entirely on that
server.
"""

from collections.abc import Mapping
from dataclasses import replace

from shardsql.errors import build_unsupported_error
from shardsql.metadata.catalog import Table, View, quote_ident
from shardsql.metadata.placement import DdlStep, Library, Placement
from shardsql.metadata.schema import Broadcast, Layout, Single
from shardsql.plan.functions import VOLATILE_FUNCTIONS
from shardsql.plan.keys import can_server_update
from shardsql.sql.ddl_parser import DdlStatement, parse_ddl
from shardsql.sql.lexer import Lexer
from shardsql.sql.table_definitions import DEFAULT_LEXER
from shardsql.sql.token_stream import TokenStream

_WORKAROUND = "do that work in the application, or keep those tables single"


def find_referenced_tables(sql: str, lexer: Lexer, placement: Placement) -> dict[str, Layout | None]:
    """Return the layout of every existing or planned table whose name appears in `sql`.

    A view that does not exist on the home datanode has the layout None.
    """
    layouts: dict[str, Layout | None] = {
        **placement.layouts,
        **{name: table.layout for name, table in placement.tables.items()},
    }
    layouts |= {name: Single() if view.exists_on_home else None for name, view in placement.views.items()}
    tokens = TokenStream(sql, lexer)
    local_names = (
        token.text.lower()
        for index, token in enumerate(tokens.tokens)
        if tokens.keywords[index - 1] != "." or tokens.tokens[index - 2].text == placement.name
    )
    names = tokens.get_identifiers().intersection(local_names)
    return {name: layout for name, layout in layouts.items() if name.lower() in names}


def has_only_single_tables(referenced: dict[str, Layout | None], placement: Placement) -> bool:
    """Return whether all `referenced` tables are single, and have no foreign keys that the router enforces."""
    keys = [key for table in placement.tables.values() for key in table.foreign_keys if not key.server_enforced]
    return all(isinstance(layout, Single) for layout in referenced.values()) and not any(
        {key.table, key.parent} & set(referenced) for key in keys
    )


def can_create_on_home(view: View, placement: Placement, views: Mapping[str, View]) -> bool:
    return has_only_single_tables(
        find_referenced_tables(view.select, DEFAULT_LEXER, replace(placement, views=views)), placement
    )


def build_view_steps(old: Placement, new: Placement) -> tuple[list[DdlStep], list[DdlStep]]:
    """Return the steps that drop views from the home datanode, and the steps that create views there."""
    home = old.broadcast_libraries[:1]
    dropped = [view for name, view in old.views.items() if view.exists_on_home and new.views.get(name) != view]
    created = [view for name, view in new.views.items() if view.exists_on_home and old.views.get(name) != view]
    return (
        [
            DdlStep(home, f"DROP VIEW IF EXISTS {quote_ident(view.name)}")
            for view in dropped
            if view.name not in _get_view_names(created)
        ],
        [DdlStep(home, view.definition) for view in created],
    )


def _get_view_names(views: list[View]) -> set[str]:
    return {view.name for view in views}


def check_trigger(ddl: DdlStatement, table: Table, lexer: Lexer, placement: Placement) -> None:
    """Raise NotSupportedError unless each server can execute the trigger in `ddl` correctly by itself."""
    referenced, tokens = find_referenced_tables(ddl.body, lexer, placement), TokenStream(ddl.body, lexer)
    is_single = isinstance(table.layout, Single)
    if not has_only_single_tables(referenced, placement) or (
        not is_single and (referenced or "CALL" in tokens.keywords)
    ):
        raise build_unsupported_error(
            f"a trigger on {table.name} that uses other tables, unless all are single", _WORKAROUND
        )
    if isinstance(table.layout, Broadcast) and VOLATILE_FUNCTIONS & set(tokens.keywords):
        raise build_unsupported_error(
            f"a trigger that could give the copies of {table.name} different values", "give the values in the statement"
        )
    assigned = [
        tokens.tokens[index + 2].text
        for index, word in enumerate(tokens.keywords[:-4])
        if word == "NEW" and tokens.keywords[index + 3] in ("=", ":=") and tokens.keywords[index - 1] in ("SET", ",")
    ]
    if assigned and not can_server_update(placement, table, assigned):
        raise build_unsupported_error(
            f"a trigger that sets a key of {table.name} that the router maintains", "set the column in the statement"
        )


def build_routine_steps(ddl: DdlStatement, lexer: Lexer, old: Placement, new: Placement) -> list[DdlStep]:
    """Return the steps that create or drop the stored routine in `ddl`.

    A function that reads no table is created on every datanode, so that any statement can call it.
    """
    if ddl.verb == "ALTER":
        raise build_unsupported_error(f"ALTER {ddl.kind}", "drop it and create it again")
    if old.routines == new.routines:
        return []
    drop_step = DdlStep(old.broadcast_libraries, f"DROP {ddl.kind} IF EXISTS {quote_ident(ddl.names[0])}")
    if ddl.verb == "DROP":
        return [drop_step]
    referenced = find_referenced_tables(ddl.body, lexer, old)
    if not has_only_single_tables(referenced, old) or "EXECUTE" in TokenStream(ddl.body, lexer).keywords:
        raise build_unsupported_error(
            "a stored program that uses sharded or broadcast tables, or dynamic SQL", _WORKAROUND
        )
    create_step = DdlStep(_get_routine_libraries(ddl.kind, bool(referenced), old), ddl.sql, is_user_sql=True)
    return [drop_step, create_step] if ddl.or_replace else [create_step]


def _get_routine_libraries(kind: str, uses_tables: bool, placement: Placement) -> tuple[Library, ...]:
    return (
        placement.broadcast_libraries if kind == "FUNCTION" and not uses_tables else placement.broadcast_libraries[:1]
    )


def build_undo_steps(old: Placement, new: Placement) -> list[DdlStep]:
    """Build the steps that restore the views, triggers and routines of `old`, from any point on the way to `new`."""
    dropping, creating = build_view_steps(new, old)
    for name, table in old.tables.items():
        before, after, libraries = (
            set(table.triggers),
            set(new.tables.get(name, table).triggers),
            old.get_libraries(table),
        )
        dropping += [
            DdlStep(libraries, f"DROP TRIGGER IF EXISTS {quote_ident(trigger)}") for trigger, _ in after - before
        ]
        creating += [DdlStep(libraries, sql) for _, sql in before - after]
    for routine, _ in new.routines.items() - old.routines.items():
        kind, _, name = routine.partition(" ")
        dropping.append(DdlStep(old.broadcast_libraries, f"DROP {kind} IF EXISTS {quote_ident(name)}"))
    for routine, sql in old.routines.items() - new.routines.items():
        uses_tables = bool(
            find_referenced_tables(parse_ddl(TokenStream(sql, DEFAULT_LEXER), old.name).body, DEFAULT_LEXER, old)
        )
        creating.append(DdlStep(_get_routine_libraries(routine.partition(" ")[0], uses_tables, old), sql))
    return [*dropping, *creating]
