"""Deriving the cluster's table definitions from those that a single server would have."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardsql.cluster.ids import get_id_column_error
from shardsql.cluster.key_routing import get_root_shard_key
from shardsql.error_codes import ER_KEY_COLUMN_DOES_NOT_EXIST, ER_NO_SUCH_TABLE
from shardsql.errors import OperationalError, ProgrammingError, build_unsupported_error
from shardsql.metadata.catalog import (
    SHARD_KEY_COLUMN,
    Column,
    ColumnType,
    ForeignKey,
    GlobalIndex,
    Key,
    Table,
    quote_ident,
)
from shardsql.metadata.placement import Placement, Shard
from shardsql.metadata.schema import Child, Layout, Sharded, Single
from shardsql.plan.keys import get_part_domains, get_routing_domains, is_colocated
from shardsql.rules import KeyKind, Rule
from shardsql.sql.table_definitions import parse_definition


def generate_unique_numbers(placement: Placement) -> Iterator[int]:
    """Return an iterator of numbers for definition versions, id counters and hidden table names.

    They have never been used before, since placement versions only increase.
    """
    return itertools.count((placement.version + 1) * 10_000)


def resolve_rule_name(layout: Layout, layouts: Mapping[str, Layout]) -> str | None:
    """Return the name of the rule of `layout` or of its root ancestor, or None if that is not sharded."""
    while isinstance(layout, Child):
        layout = layouts.get(layout.parent, Single())
    return layout.rule if isinstance(layout, Sharded) else None


def derive_tables(placement: Placement, tables: Mapping[str, Table], numbers: Iterator[int]) -> dict[str, Table]:
    """Validate `tables`, assign their rules and global indexes, and mark the foreign keys that servers enforce."""
    layouts = {**placement.layouts, **{name: table.layout for name, table in tables.items()}}
    derived = {name: replace(table, rule=resolve_rule_name(table.layout, layouts)) for name, table in tables.items()}
    for table in derived.values():
        _check_key(placement, table)
        _check_split(table)
    _check_name_conflicts(placement, derived)
    derived = {name: _add_implied_foreign_key(table, derived) for name, table in derived.items()}
    index_tables: dict[str, Table] = {}
    for name, table in list(derived.items()):
        indexes = [
            (key, _build_index_table(placement, table, key, derived, numbers))
            for key in table.unique_keys
            if _needs_global_index(table, key)
        ]
        index_tables |= {index.name: index for _, index in indexes}
        derived[name] = replace(
            table, indexes=tuple(GlobalIndex(key.name, index.name, key.columns) for key, index in indexes)
        )
    new_placement = replace(placement, tables=derived | index_tables)
    for name, table in list(derived.items()):
        _check_parent(new_placement, table)
        keys = tuple(
            replace(key, server_enforced=not key.implied and is_colocated(new_placement, key))
            for key in table.foreign_keys
        )
        derived[name] = replace(table, foreign_keys=keys)
    return derived | index_tables


def _check_key(placement: Placement, table: Table) -> None:
    layout = table.layout
    if isinstance(layout, Single):
        return
    if isinstance(layout, Sharded | Child):
        columns_by_role = {
            "key": layout.key,
            "split key": table.split and table.split.key,
            "id_column": layout.id_column,
        }
        for role, column in columns_by_role.items():
            if column and column.lower() not in table.column_positions:
                raise OperationalError(
                    ER_KEY_COLUMN_DOES_NOT_EXIST,
                    f"Table '{table.name}' must have the column '{column}', its {role} in schema.yaml"
                    + (
                        " and the cluster; give it another with `shardsql apply` first"
                        if table.definition_version
                        else ""
                    ),
                )
    if isinstance(layout, Child) and table.rule is None:
        raise build_unsupported_error(
            f"{table.name} as a child of {layout.parent}, which is not sharded",
            "shard the parent with `shardsql apply`",
        )
    if " ENGINE=InnoDB" not in table.definition:
        raise build_unsupported_error(
            f"a storage engine without transactions for {table.name}", "use InnoDB, or keep the table single"
        )
    if table.key_column and not table.key_column.type.is_routable:
        raise build_unsupported_error(
            f"a {table.key_column.type.name} column as the key of {table.name}",
            "use an integer, text, binary, DATE or DATETIME column",
        )
    if isinstance(layout, Sharded) and table.key_column:
        rule = placement.rules[layout.rule]
        if reason := rule.get_key_kind_error(get_key_kind(rule, table.key_column.type)):
            raise build_unsupported_error(f"{table.name}.{table.key_column.name} as a shard key", reason)
    if reason := get_id_column_error(table):
        raise build_unsupported_error(f"these ids for {table.name}", reason)


def _check_split(table: Table) -> None:
    split, key = table.split, table.split_key
    if split is None or key is None:
        return
    if not key.type.is_routable or key.generated:
        raise build_unsupported_error(
            f"{table.name}.{key.name} as a split key", "use a plain integer, text, binary, DATE or DATETIME column"
        )
    if reason := split.rule.get_key_kind_error(get_key_kind(split.rule, key.type)):
        raise build_unsupported_error(f"{table.name}.{key.name} as a split key", reason)
    # A database can have only one trigger, or on MySQL one check, of a name.
    if table.triggers:
        raise build_unsupported_error(f"a trigger on the split table {table.name}", "do its work in the application")
    for name in parse_definition(table.definition).get_check_names():
        if not re.fullmatch(rf"({re.escape(table.name)}_chk|CONSTRAINT)_\d+", name):
            raise build_unsupported_error(f"the named check {name} on the split table {table.name}", "omit its name")


def _check_name_conflicts(placement: Placement, tables: Mapping[str, Table]) -> None:
    """Raise if two of `tables` would use the same physical table. That is possible only if one of them is split."""
    owners: dict[Shard, str] = {}
    for table in tables.values() if any(table.split for table in tables.values()) else ():
        for shard in placement.get_shards(table):
            if owners.setdefault(shard, table.name) != table.name:
                raise build_unsupported_error(
                    f"keeping both {owners[shard]} and {table.name} in {shard}", "rename one of them"
                )


def get_key_kind(rule: Rule, column: ColumnType) -> KeyKind:
    if column.kind in ("integer", "binary"):
        return "integer" if column.kind == "integer" else "binary"
    if column.kind in ("date", "datetime"):
        return "date"
    return "weights" if column.has_insensitive_collation and not rule.exact_text else "text"


def _add_implied_foreign_key(table: Table, tables: Mapping[str, Table]) -> Table:
    """Add the foreign key to the parent's primary key that `parent:` implies, unless `table` declares one in SQL."""
    table = replace(table, foreign_keys=tuple(key for key in table.foreign_keys if not key.implied))
    layout = table.layout
    if not isinstance(layout, Child) or table.parent_foreign_key:
        return table
    if (parent := tables.get(layout.parent)) is None:
        if not table.definition_version:
            raise ProgrammingError(
                ER_NO_SUCH_TABLE, f"Table '{layout.parent}', the parent of '{table.name}', doesn't exist"
            )
        columns: tuple[str, ...] = ("",)
    else:
        columns = next((key.columns for key in parent.keys if key.name == "PRIMARY"), ())
    if len(columns) != 1:
        raise build_unsupported_error(
            f"{table.name} as a child of {layout.parent}, whose primary key is not one column",
            f"declare a foreign key from {layout.key} to a unique column of {layout.parent}",
        )
    parent_key = ForeignKey(
        f"{table.name}_parent", table.name, (table.get_column(layout.key).name,), layout.parent, columns, implied=True
    )
    return replace(table, foreign_keys=(*table.foreign_keys, parent_key))


def _check_parent(placement: Placement, table: Table) -> None:
    parent_key = table.parent_foreign_key
    if (
        parent_key is None
        or parent_key.parent not in placement.tables
        or table.key_column is None
        or placement.tables[parent_key.parent].orphaned
    ):
        return
    parent, column = placement.tables[parent_key.parent], parent_key.parent_columns[0]
    lacks_ancestor = parent.parent_foreign_key and parent.parent_foreign_key.parent not in placement.tables
    if not lacks_ancestor and (
        column.lower() not in get_routing_domains(placement, parent)
        or parent.get_column(column).type.family != table.key_column.type.family
    ):
        raise build_unsupported_error(
            f"{table.name}.{table.key_column.name} as the reference to its parent {parent_key.parent}",
            f"{parent_key.parent}.{column} must be unique by itself or the shard key, and of the same type",
        )


def _needs_global_index(table: Table, key: Key) -> bool:
    """Return whether the unique `key` needs a global index.

    It does not if it includes the routing columns: equal keys are then in one physical table, whose server enforces it.
    """
    if all(column.name in key.full_columns for column in (table.key_column, table.split_key) if column):
        return False
    if not all(key.columns):
        raise build_unsupported_error(
            f"the unique key {key.name} on an expression of {table.name}", "put the expression in a generated column"
        )
    return True


def _build_index_table(
    placement: Placement, table: Table, key: Key, tables: Mapping[str, Table], numbers: Iterator[int]
) -> Table:
    """Return the existing global index table for `key` if its definition still matches, or else a new one."""
    assert table.rule is not None
    shard_key = get_root_shard_key(table, tables)
    columns = [Column(name, table.get_column(name).type, nullable=False) for name in key.columns]
    existing = [placement.tables[index.table] for index in table.indexes]
    # If its parent was dropped, the type of a table's shard key is known only from an existing index.
    previous_type = next((index.get_column(SHARD_KEY_COLUMN).type for index in existing), ColumnType("bigint"))
    columns.append(Column(SHARD_KEY_COLUMN, shard_key.type if shard_key else previous_type))
    keys = (replace(key, name="PRIMARY"),)
    for index in existing:
        if (index.columns, index.keys) == (tuple(columns), keys):
            return replace(index, owner=table.name)
    name = f"_index_{next(numbers)}"
    parts = [
        f"{quote_ident(column.name)} {column.type.declaration}{'' if column.nullable else ' NOT NULL'}"
        for column in columns
    ]
    primary = ", ".join(
        quote_ident(name) + (f"({prefix})" if prefix else "")
        for name, prefix in zip(key.columns, key.prefixes, strict=True)
    )
    definition = f"CREATE TABLE {quote_ident(name)} ({', '.join(parts)}, PRIMARY KEY ({primary})) ENGINE=InnoDB"
    return Table(
        name,
        Sharded(table.rule, key.columns[0]),
        tuple(columns),
        keys,
        definition=definition,
        rule=table.rule,
        owner=table.name,
    )


def assign_new_versions(
    old: Placement, tables: dict[str, Table], truncated: set[str], numbers: Iterator[int]
) -> dict[str, Table]:
    """Assign new definition versions to the `tables` that changed, and to those whose plans depend on them."""
    changed = truncated | {name for name in {*old.tables, *tables} if old.tables.get(name) != tables.get(name)}
    rekeyed = {
        name for name in changed if _get_key_signature(old.tables.get(name)) != _get_key_signature(tables.get(name))
    }
    stale_for_reads = (
        _compute_closure(
            rekeyed,
            [
                (parent_key.parent, parent_key.table)
                for table in tables.values()
                if (parent_key := table.parent_foreign_key)
            ],
        )
        | changed
    )
    keys = [*table.foreign_keys for table in (*old.tables.values(), *tables.values())]
    cascading = [(key.table, key.parent) for key in keys if {key.on_delete, key.on_update} - {"RESTRICT", "NO ACTION"}]
    stale_for_writes = stale_for_reads | _compute_closure(
        rekeyed | {key.parent for key in keys if key.table in rekeyed}, cascading
    )
    return {
        name: table
        if table.owner
        else replace(
            table,
            definition_version=next(numbers) if name in stale_for_reads else table.definition_version,
            write_version=next(numbers) if name in stale_for_writes else table.write_version,
            counter_id=table.counter_id or next(numbers),
        )
        for name, table in tables.items()
    }


def _get_key_signature(table: Table | None) -> object:
    return table and (table.layout, table.unique_keys, table.indexes, table.foreign_keys, table.orphaned)


def _compute_closure(nodes: set[str], edges: list[tuple[str, str]]) -> set[str]:
    while reached := {target for source, target in edges if source in nodes} - nodes:
        nodes = nodes | reached
    return nodes


def get_routing_signature(placement: Placement, table: Table) -> tuple[str, ...]:
    """Return the routing properties of `table` that a read relies on while it skips its guards."""
    columns = (*get_routing_domains(placement, table).items(), *get_part_domains(table).items())
    return tuple(f"{name} {domain.rule} {domain.family} {bool(domain.index)}" for name, domain in columns)
