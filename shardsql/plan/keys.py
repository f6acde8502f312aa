"""Key analysis: which columns determine a row's library, and which changes a server can enforce alone."""

from collections.abc import Iterable
from dataclasses import replace

from shardsql.metadata.catalog import ForeignKey, Table
from shardsql.metadata.placement import Placement
from shardsql.metadata.schema import Broadcast, Sharded
from shardsql.plan.plans import Domain

RESTRICT_ACTIONS = ("RESTRICT", "NO ACTION")


def get_routing_domains(placement: Placement, table: Table) -> dict[str, Domain]:
    """Return the domain of each column of `table` whose value alone determines a row's library, by lowercase name."""
    if table.rule is None or table.key_column is None:
        return {}
    domains = {}
    for index in table.indexes:
        column = table.get_column(index.columns[0])
        if len(index.columns) == 1 and placement.tables[index.table].routing_columns:
            domains[column.name.lower()] = Domain(table.rule, column.type.family, index.table, column.type)
    key = table.key_column
    if parent_key := table.parent_foreign_key:
        domains.pop(key.name.lower(), None)
        parent_domains = (
            get_routing_domains(placement, placement.tables[parent_key.parent])
            if parent_key.parent in placement.tables and not table.orphaned
            else {}
        )
        if domain := parent_domains.get(parent_key.parent_columns[0].lower()):
            domains[key.name.lower()] = replace(domain, inherited=True)
    elif isinstance(table.layout, Sharded):
        domains[key.name.lower()] = Domain(table.rule, key.type.family, None, key.type)
    return domains


def get_composite_domains(placement: Placement, table: Table) -> dict[tuple[str, ...], Domain]:
    """Return the domain of each multi-column global unique key of `table`.

    Its value is written as a parenthesized tuple.
    """
    return {
        tuple(name.lower() for name in index.columns): Domain(
            table.rule, index.columns, index.table, table.get_column(index.columns[0]).type
        )
        for index in table.indexes
        if table.rule and 1 < len(index.columns) == len(placement.tables[index.table].routing_columns)
    }


def get_part_domains(table: Table) -> dict[str, Domain]:
    """Return the domain of the column that determines a row's part, by lowercase name.

    Tables split alike share a domain.
    """
    split, key = table.split, table.split_key
    if split is None or key is None:
        return {}
    rule = split.rule
    function = repr(
        (rule.function, sorted(rule.options.items()), len(rule.libraries), rule.exact_text, split.interleaved)
    )
    return {key.name.lower(): Domain(function, key.type.family, None, key.type, split=rule)}


def get_part_field(table: Table) -> str:
    """Return the template field that takes the name of one of the parts of `table`."""
    return f"part{table.counter_id}"


def is_colocated(placement: Placement, key: ForeignKey) -> bool:
    """Return whether a row and the row that it references through `key` are always on one server."""
    child, parent = placement.tables[key.table], placement.tables.get(key.parent)
    if parent is None or parent.split or child.split:
        return False
    if parent.rule is None:
        return isinstance(parent.layout, Broadcast) or child.layout == parent.layout
    child_domains, parent_domains = get_routing_domains(placement, child), get_routing_domains(placement, parent)
    pairs = zip(key.columns, key.parent_columns, strict=True)
    return any(
        column.lower() in child_domains and child_domains[column.lower()] == parent_domains.get(referenced.lower())
        for column, referenced in pairs
    )


def can_server_delete(placement: Placement, table: Table, visited: frozenset[str] = frozenset()) -> bool:
    """Return whether deleting from `table` and its cascades needs no index or foreign key maintenance by the router."""
    visited |= {table.name}
    return not table.indexes and all(
        can_server_enforce_delete(placement, key, visited) for key in placement.references.get(table.name, ())
    )


def can_server_enforce_delete(placement: Placement, key: ForeignKey, visited: frozenset[str] = frozenset()) -> bool:
    """Return whether a server alone can perform the ON DELETE action of `key`."""
    child = placement.tables[key.table]
    if not key.server_enforced or key.on_delete in RESTRICT_ACTIONS:
        return key.server_enforced
    if key.on_delete == "CASCADE":
        return child.name in visited or can_server_delete(placement, child, visited)
    return can_server_update(placement, child, key.columns)


def can_server_update(
    placement: Placement, table: Table, assigned: Iterable[str], visited: frozenset[ForeignKey] = frozenset()
) -> bool:
    """Return whether assigning to the `assigned` columns of `table` needs no maintenance by the router."""
    changed = _lowercase_names(assigned) | _lowercase_names(c.name for c in table.columns if c.generated or c.on_update)
    key_columns = [column.name for column in (table.key_column, table.split_key, table.id_column) if column]
    key_columns += [*index.columns for index in table.indexes]
    key_columns += [*key.columns for key in table.foreign_keys if not key.server_enforced]
    if changed & _lowercase_names(key_columns):
        return False
    for key in placement.references.get(table.name, ()):
        if key in visited or not changed & _lowercase_names(key.parent_columns):
            continue
        cascades = key.on_update not in RESTRICT_ACTIONS
        if not key.server_enforced or (
            cascades and not can_server_update(placement, placement.tables[key.table], key.columns, visited | {key})
        ):
            return False
    return True


def _lowercase_names(names: Iterable[str]) -> set[str]:
    return {name.lower() for name in names}
