"""Enforcing foreign keys that span servers, and those whose cascades the router must track.

The locks are InnoDB's, in its order: a child row takes a shared lock on its parent before it is written, and deleting a
parent reads its children with a lock. So one of two concurrent statements waits, and then sees the other.
"""

from collections.abc import Iterable, Sequence

from shardsql.cluster.key_normalizer import decode_key
from shardsql.codec import json_rows
from shardsql.error_codes import ER_FK_DEPTH_EXCEEDED, ER_NO_REFERENCED_ROW_2, ER_ROW_IS_REFERENCED_2
from shardsql.errors import OperationalError, build_unsupported_error
from shardsql.execute import physical_tables
from shardsql.execute.context import ExecutionContext
from shardsql.execute.write import stored_rows
from shardsql.execute.write.row_batch import RowBatch, build_foreign_key_error, get_key_domain
from shardsql.metadata.catalog import ForeignKey, Table, quote_ident
from shardsql.metadata.schema import Broadcast
from shardsql.transport.result import Row

MAX_CASCADE_DEPTH = 15


def is_routed_by_parent(context: ExecutionContext, key: ForeignKey) -> bool:
    """Return whether a child row's library can be determined only by looking up the parent that `key` references."""
    child = context.placement.tables[key.table]
    if child.parent_foreign_key is not key:
        return False
    domain = get_key_domain(context, child)
    return domain is None or domain.index is not None


def get_router_checked_keys(context: ExecutionContext, table: Table) -> list[ForeignKey]:
    """Return the foreign keys of `table` that neither a new row's server nor the lookup of its library checks."""
    if not context.variables.checks_foreign_keys:
        return []
    return [key for key in table.foreign_keys if not key.server_enforced and not is_routed_by_parent(context, key)]


def lock_parent_rows(batch: RowBatch, key: ForeignKey, rows: Iterable[int] | None = None) -> bool:
    """Lock the parent rows that `batch` references through `key`, and return whether they all exist."""
    context, non_null_rows = batch.context, batch.get_non_null_rows(key.columns, rows)
    parent = context.placement.tables.get(key.parent)
    if not non_null_rows or parent is None:
        return not non_null_rows
    types = [parent.get_column(name).type for name in key.parent_columns]
    selected = ", ".join(map(json_rows.build_value_encoder, types, map(quote_ident, key.parent_columns), strict=True))
    literals = list(dict.fromkeys(batch.format_in_list(key.columns, non_null_rows)))
    parent_rows: list[Row] = []
    for condition in physical_tables.build_in_conditions(key.parent_columns, literals):
        sql = (
            f"SELECT {selected} FROM {quote_ident(key.parent)} WHERE {condition}"
            f" {context.cluster.server_properties.flavor.share_lock_clause}"
        )
        parent_rows += context.execute(sql).rows
    if len(literals) == 1:
        return bool(parent_rows)
    parent_keys = [
        tuple(
            decode_key(column, encoded) if column.is_routable else encoded
            for column, encoded in zip(types, row, strict=True)
        )
        for row in parent_rows
    ]
    normalize = context.cluster.key_normalizer.normalize_rows
    return set(normalize(types, batch.get_key_tuples(key.columns, non_null_rows))) <= set(normalize(types, parent_keys))


def check_parents(batch: RowBatch, key: ForeignKey, rows: Iterable[int] | None = None) -> None:
    """Lock the parent rows that `batch` references through `key`, and raise error 1452 if one is missing."""
    if not lock_parent_rows(batch, key, rows):
        raise build_foreign_key_error(batch.context, key, ER_NO_REFERENCED_ROW_2)


def find_parents_in_batch(batch: RowBatch, key: ForeignKey) -> dict[int, int | None]:
    """For the self-referencing `key`, map each row that has a parent to the first matching row in `batch`, or None."""
    types, normalize = (
        [batch.table.get_column(name).type for name in key.parent_columns],
        batch.context.cluster.key_normalizer.normalize_rows,
    )
    parents, rows = batch.get_non_null_rows(key.parent_columns)[::-1], batch.get_non_null_rows(key.columns)
    row_by_key = dict(zip(normalize(types, batch.get_key_tuples(key.parent_columns, parents)), parents, strict=True))
    return dict(zip(rows, map(row_by_key.get, normalize(types, batch.get_key_tuples(key.columns, rows))), strict=True))


def has_parents_in_order(batch: RowBatch, key: ForeignKey) -> bool:
    """Return whether each row's parent is already stored, or is that row or an earlier one. Call it before writing."""
    others = [
        row_index
        for row_index, parent_index in find_parents_in_batch(batch, key).items()
        if parent_index is None or parent_index > row_index
    ]
    return lock_parent_rows(batch, key, others)


def lock_child_rows(parents: RowBatch, key: ForeignKey, rows: Iterable[int] | None = None) -> RowBatch:
    """Lock and return the rows that reference the stored rows `parents` through `key`."""
    context, child = parents.context, parents.context.placement.tables[key.table]
    non_null_rows = parents.get_non_null_rows(key.parent_columns, rows)
    literals = parents.format_in_list(key.parent_columns, non_null_rows)
    if parents.table.rule and (key.server_enforced or child.parent_foreign_key is key):
        groups = physical_tables.group_by_library(map(parents.get_source_library, non_null_rows), literals)
    else:
        groups = dict.fromkeys(range(len(context.placement.get_libraries(child)) if child.rule else 1), literals)
    if key.server_enforced and isinstance(parents.table.layout, Broadcast):
        # A new child locks only its own datanode's copy of its parent.
        conditions = list(physical_tables.build_in_conditions(key.parent_columns, literals))
        physical_tables.select_rows(
            context,
            parents.table,
            "1",
            dict.fromkeys(range(len(context.placement.broadcast_libraries)), conditions),
            "FOR UPDATE",
        )
    child_conditions = {
        number: physical_tables.build_in_conditions(key.columns, group) for number, group in groups.items()
    }
    child_rows = stored_rows.read_encoded_rows(
        context, child, child_conditions, "FOR UPDATE", _find_index_by_prefix(child, key.columns)
    )
    return RowBatch.from_encoded_rows(context, child, child_rows)


def _find_index_by_prefix(table: Table, columns: Sequence[str]) -> str | None:
    keys = sorted(table.keys, key=lambda key: not key.unique)
    ordinary = (key for key in keys if f"FULLTEXT KEY {quote_ident(key.name)}" not in table.definition)
    visible = (key for key in ordinary if key.unique or "INVISIBLE" not in table.definition)
    return next((key.name for key in visible if key.full_columns[: len(columns)] == tuple(columns)), None)


def reject_orphans(parents: RowBatch, key: ForeignKey, rows: Iterable[int] | None = None) -> None:
    """Raise NotSupportedError if `parents` have child rows that are routed through them.

    If a parent's key were reinserted in another library, its old children could no longer be found.
    """
    if is_routed_by_parent(parents.context, key) and lock_child_rows(parents, key, rows).row_count:
        raise build_unsupported_error(
            f"leaving rows of {key.table} without their parent in {key.parent}, even with foreign_key_checks off",
            f"delete the rows of {key.table} first",
        )


def apply_on_delete(deleted: RowBatch, key: ForeignKey) -> None:
    """Apply the ON DELETE action of `key` to the children of `deleted`, using statements planned like a user's."""
    context, child = deleted.context, quote_ident(key.table)
    if context.placement.tables[key.table].parent_foreign_key is key and key.on_delete not in ("CASCADE", "SET NULL"):
        if lock_child_rows(deleted, key).row_count:
            raise build_foreign_key_error(context, key, ER_ROW_IS_REFERENCED_2)
        return
    literals = deleted.format_in_list(key.parent_columns, deleted.get_non_null_rows(key.parent_columns))
    for condition in physical_tables.build_in_conditions(key.columns, literals):
        if key.on_delete == "CASCADE":
            context.execute(f"DELETE FROM {child} WHERE {condition}")
        elif key.on_delete == "SET NULL":
            context.execute(f"UPDATE {child} SET {_build_set_null(context, key)} WHERE {condition}")
        elif context.execute(
            f"SELECT 1 FROM {child} WHERE {condition} LIMIT 1"
            f" {context.cluster.server_properties.flavor.share_lock_clause}"
        ).rows:
            raise build_foreign_key_error(context, key, ER_ROW_IS_REFERENCED_2)


def _build_set_null(context: ExecutionContext, key: ForeignKey) -> str:
    """Build the assignments for SET NULL. A cascade leaves ON UPDATE CURRENT_TIMESTAMP columns unchanged."""
    preserved = [quote_ident(column.name) for column in context.placement.tables[key.table].columns if column.on_update]
    return ", ".join(
        [*(f"{quote_ident(name)} = NULL" for name in key.columns), *(f"{name} = {name}" for name in preserved)]
    )


def build_cascade_depth_error(depth: int = MAX_CASCADE_DEPTH) -> OperationalError:
    return OperationalError(ER_FK_DEPTH_EXCEEDED, f"Foreign key cascade delete/update exceeds max depth of {depth}.")
