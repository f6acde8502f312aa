"""Deleting and updating known rows, and maintaining their global indexes, foreign keys and locations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from shardsql.codec import json_rows
from shardsql.error_codes import ER_NO_REFERENCED_ROW_2, ER_ROW_IS_REFERENCED_2
from shardsql.errors import build_unsupported_error
from shardsql.execute import global_indexes
from shardsql.execute.context import ExecutionContext
from shardsql.execute.physical_tables import group_by_library
from shardsql.execute.write import foreign_keys
from shardsql.execute.write.row_batch import EncodedRow, RowBatch, build_foreign_key_error
from shardsql.execute.write.writer import BatchWriter
from shardsql.metadata.catalog import ColumnType, ForeignKey, Key, Table, quote_ident
from shardsql.plan.keys import RESTRICT_ACTIONS, can_server_enforce_delete, can_server_update
from shardsql.transaction.branch import RowLocation

_NO_FOREIGN_KEY_CHECKS = {"foreign_key_checks": "0"}
_TEXT = ColumnType("longtext")


def delete_rows(context: ExecutionContext, table: Table, rows: Sequence[EncodedRow]) -> None:
    """Delete `rows` from `table` with their global index entries, and apply foreign key actions."""
    if not rows:
        return
    deleted, settings = RowBatch.from_encoded_rows(context, table, rows), context.variables.get_copy_settings()
    batches = _collect_cascaded_rows(deleted)
    writers = {table.rule: BatchWriter(context, table, settings)}
    for group in _group_deletions(deleted):
        _queue_deletes(writers[table.rule], deleted, group)
    for batch in batches:
        writer = writers.setdefault(batch.table.rule, BatchWriter(context, batch.table, settings))
        for index in batch.table.indexes:
            writer.delete_entries(index, batch)
    for writer in writers.values():
        writer.flush()
    context.transaction.row_locations.clear()
    # Across servers the parent goes first, which ends any cycle.
    for batch in batches if context.variables.checks_foreign_keys else ():
        for key in context.placement.references.get(batch.table.name, []):
            if not key.server_enforced:
                foreign_keys.apply_on_delete(batch, key)


def _get_self_references(batch: RowBatch) -> list[ForeignKey]:
    return [
        key
        for key in batch.table.foreign_keys
        if key.parent == key.table and batch.context.variables.checks_foreign_keys
    ]


def _group_deletions(deleted: RowBatch) -> Sequence[Sequence[int]]:
    """Return the groups of row indexes to delete together.

    A server deletes rows one at a time, so a parent must come after its children.
    """
    one_at_a_time = False
    for key in _get_self_references(deleted):
        parents = foreign_keys.find_parents_in_batch(deleted, key) if key.on_delete in RESTRICT_ACTIONS else {}
        if any(parent_index is not None and parent_index <= row_index for row_index, parent_index in parents.items()):
            raise build_foreign_key_error(deleted.context, key, ER_ROW_IS_REFERENCED_2)
        one_at_a_time |= key.server_enforced and any(parents.values())
    return [[row_index] for row_index in range(deleted.row_count)] if one_at_a_time else [range(deleted.row_count)]


def _collect_cascaded_rows(deleted: RowBatch) -> list[RowBatch]:
    """Return `deleted`, and the rows that their servers will delete by cascade without reporting them."""
    context = deleted.context
    if not context.variables.checks_foreign_keys:
        for key in context.placement.references.get(deleted.table.name, []):
            foreign_keys.reject_orphans(deleted, key)
        return [deleted]
    batches = [deleted]
    seen = (
        {(deleted.table.name, *row) for row in deleted.encoded_rows}
        if context.placement.references.get(deleted.table.name, [])
        else set()
    )
    for parents in batches:
        for key in context.placement.references.get(parents.table.name, []):
            if not key.server_enforced or can_server_enforce_delete(context.placement, key):
                continue
            if key.on_delete == "SET NULL":
                foreign_keys.apply_on_delete(parents, key)
            elif rows := [
                row for row in foreign_keys.lock_child_rows(parents, key).encoded_rows if (key.table, *row) not in seen
            ]:
                seen.update((key.table, *row) for row in rows)
                batches.append(RowBatch.from_encoded_rows(context, context.placement.tables[key.table], rows))
    return batches


@dataclass(frozen=True)
class _RowChange:
    before: RowBatch
    after: RowBatch

    def find_changed_rows(self, names: Iterable[str]) -> list[int]:
        """Return the indexes of the rows in which any of the columns `names` changed."""
        positions = [self.before.table.get_position(name) for name in names]
        pairs = enumerate(zip(self.before.encoded_rows, self.after.encoded_rows, strict=True))
        return [
            row_index
            for row_index, (old, new) in pairs
            if any(old[position] != new[position] for position in positions)
        ]


def update_rows(context: ExecutionContext, table: Table, old: Sequence[EncodedRow], new: Sequence[EncodedRow]) -> None:
    """Update rows of `table` from `old` to `new`.

    Rows whose library changes are moved, then their `parent:` descendants.
    """
    if old:
        _apply_change(
            _RowChange(
                RowBatch.from_encoded_rows(context, table, old), RowBatch.from_encoded_rows(context, table, new)
            ),
            None,
            (),
        )


def _apply_change(change: _RowChange, locations: Sequence[RowLocation] | None, cascade_path: tuple[str, ...]) -> None:
    """Write `change`, and apply its foreign key checks and cascades.

    `locations` is given for rows that move with their parents. `cascade_path` lists the tables that cascaded to this
    one.
    """
    after, context, table = change.after, change.after.context, change.after.table
    _check_self_references(change)
    altered = [column.name for column in table.columns if change.find_changed_rows([column.name])]
    if table.id_column and table.id_column.name in altered:
        ids = [key for key in after.get_keys(table.id_column.name) if isinstance(key, int)]
        context.cluster.ids.record_explicit_id(table, max(ids, default=0))
    rekeyed = (
        list(range(after.row_count))
        if locations
        else change.find_changed_rows([table.key_column.name] if table.key_column else [])
    )
    # Otherwise all the affected foreign keys are server-enforced.
    by_router = bool(rekeyed or cascade_path) or not can_server_update(context.placement, table, altered)
    checked_keys = table.foreign_keys if by_router and context.variables.checks_foreign_keys else ()
    deferred_keys = [
        key
        for key in checked_keys
        if not foreign_keys.lock_parent_rows(after, key, change.find_changed_rows(key.columns))
    ]
    locations = _write_change(change, locations, rekeyed, _NO_FOREIGN_KEY_CHECKS if by_router else {})
    for key in deferred_keys:  # The parent may be one of these very rows.
        foreign_keys.check_parents(after, key, change.find_changed_rows(key.columns))
    references = context.placement.references.get(table.name, []) if by_router else []
    # A row's children are found in its old library, so all must be found before any of them is moved.
    for key in sorted(references, key=lambda key: context.placement.tables[key.table].parent_foreign_key is key):
        renamed = change.find_changed_rows(key.parent_columns)
        if renamed:
            _apply_on_update(change, key, renamed, (*cascade_path, table.name))
        if context.placement.tables[key.table].parent_foreign_key is key and (
            unrenamed := sorted(set(rekeyed) - set(renamed))
        ):
            _move_children(change.before, key, unrenamed, locations)


def _check_self_references(change: _RowChange) -> None:
    """Raise the foreign key errors that a server would, as it updates a self-referencing table row by row.

    A row can't change its key while it or a later row references that key, nor reference a later row's new key.
    """
    for key in _get_self_references(change.before):
        if renamed := set(change.find_changed_rows(key.parent_columns)):
            old, new = (
                foreign_keys.find_parents_in_batch(batch, key).items() for batch in (change.before, change.after)
            )
            if any(parent_index in renamed and parent_index <= row_index for row_index, parent_index in old):
                raise build_foreign_key_error(change.before.context, key, ER_ROW_IS_REFERENCED_2)
            if any(parent_index in renamed and parent_index > row_index for row_index, parent_index in new):
                raise build_foreign_key_error(change.before.context, key, ER_NO_REFERENCED_ROW_2)


def _write_change(
    change: _RowChange, locations: Sequence[RowLocation] | None, rekeyed: list[int], overrides: dict[str, str]
) -> Sequence[RowLocation]:
    before, after, context, table = change.before, change.after, change.after.context, change.after.table
    stale_entries = {index: sorted({*rekeyed, *change.find_changed_rows(index.columns)}) for index in table.indexes}
    if locations is None:
        locations = _compute_new_locations(change, sorted(set(rekeyed).union(*stale_entries.values())))
    writer = BatchWriter(context, table, context.variables.get_copy_settings() | overrides)
    for index, rows in stale_entries.items():
        writer.delete_entries(index, before, rows)
        writer.insert_entries(index, after, locations, rows)
        writer.add_barrier()
    moving = {
        row_index for row_index in rekeyed if locations[row_index].library != before.get_source_library(row_index)
    }
    parts = before.get_part_names()
    moving.update(row_index for row_index, part in enumerate(after.get_part_names()) if part != parts[row_index])
    if moving and table.triggers:
        raise build_unsupported_error(
            f"moving rows of {table.name}, which has triggers, to another library", "delete them and insert them anew"
        )
    _queue_deletes(writer, before, sorted(moving))
    for row_index in _order_updates(
        change, [row_index for row_index in range(before.row_count) if row_index not in moving]
    ):
        if assignments := _build_assignments(change, row_index):
            writer.add_statement(
                before.get_source_library(row_index),
                "UPDATE",
                f"SET {assignments} WHERE {_build_row_condition(before, row_index)}",
                parts[row_index],
            )
    if moving:
        writer.insert_rows(after.select_rows(sorted(moving)), [locations[row_index] for row_index in sorted(moving)])
    writer.flush()
    context.transaction.row_locations.clear()
    for index in table.indexes if len(moving) == 1 else ():
        for text in after.format_in_list(index.columns, moving):
            global_indexes.cache_location(
                context, context.placement.tables[index.table], text, locations[min(moving)].library
            )
    return locations


def _compute_new_locations(change: _RowChange, rows: list[int]) -> list[RowLocation]:
    """Return the location of every row, recomputing only those in `rows`, since that can mean locking a parent."""
    locations = [
        RowLocation(change.before.get_source_library(row_index), "NULL") for row_index in range(change.before.row_count)
    ]
    for row_index, location in zip(rows, change.after.select_rows(rows).locate_rows() if rows else (), strict=True):
        locations[row_index] = location
    return locations


def _build_assignments(change: _RowChange, row_index: int) -> str:
    columns = change.after.table.columns
    column_values = zip(
        columns, change.before.encoded_rows[row_index], change.after.encoded_rows[row_index], strict=False
    )
    # Left out, a column with ON UPDATE would get the current time, whatever value the statement gave it.
    written = [
        (column, old, new)
        for column, old, new in column_values
        if not column.generated and (old != new or column.on_update)
    ]
    if all(old == new for _, old, new in written):
        return ""
    return ", ".join(
        f"{quote_ident(column.name)} = {json_rows.format_literal(column.type, new)}" for column, _, new in written
    )


def _order_updates(change: _RowChange, rows: list[int]) -> list[int]:
    """Order `rows` so that none is assigned a unique key that another still has, as in SET n = n + 1."""
    table, normalize = change.before.table, change.before.context.cluster.key_normalizer.normalize_rows
    dependencies: dict[int, set[int]] = {row_index: set() for row_index in rows}
    for key in table.unique_keys if len(rows) > 1 else ():
        names = [name for name in key.columns if name]
        types = [table.get_column(name).type for name in names]
        old_rows, new_rows = change.before.get_non_null_rows(names, rows), change.after.get_non_null_rows(names, rows)
        row_by_key = dict(zip(normalize(types, change.before.get_key_tuples(names, old_rows)), old_rows, strict=True))
        for row_index, normalized in zip(
            new_rows, normalize(types, change.after.get_key_tuples(names, new_rows)), strict=True
        ):
            if row_by_key.get(normalized, row_index) != row_index:
                dependencies[row_index].add(row_by_key[normalized])
    try:
        return list(TopologicalSorter(dependencies).static_order())
    except CycleError:
        return rows


def _queue_deletes(writer: BatchWriter, batch: RowBatch, rows: Sequence[int]) -> None:
    parts = batch.get_part_names()
    if key := _get_identity_key(batch.table):
        for part in sorted({parts[row_index] for row_index in rows}):
            part_rows = [row_index for row_index in rows if parts[row_index] == part]
            values = group_by_library(
                map(batch.get_source_library, part_rows), batch.format_in_list(key.columns, part_rows)
            )
            writer.delete_by_key(part, key.name, key.columns, values)
    else:
        for row_index in rows:
            writer.add_statement(
                batch.get_source_library(row_index),
                "DELETE FROM",
                f"WHERE {_build_row_condition(batch, row_index)}",
                parts[row_index],
            )


def _get_identity_key(table: Table) -> Key | None:
    """Return the unique key that identifies rows, or None.

    A key with a FLOAT does not, because a FLOAT may not equal its own literal.
    """
    key = next((key for key in table.unique_keys if key.columns == table.identity_columns), None)
    return key if key and all(table.get_column(name).type.kind != "float" for name in key.columns) else None


def _build_row_condition(batch: RowBatch, row_index: int) -> str:
    """Build a condition that matches the row at `row_index`. Without a key, it matches one byte-identical row."""
    table = batch.table
    if key := _get_identity_key(table):
        return " AND ".join(f"{quote_ident(name)} = {batch.get_literals(name)[row_index]}" for name in key.columns)
    conditions = (
        [f"{quote_ident(table.key_column.name)} <=> {batch.get_literals(table.key_column.name)[row_index]}"]
        if table.key_column
        else []
    )
    for column, value in zip(table.columns, batch.encoded_rows[row_index], strict=False):
        encoder_sql, text = (
            json_rows.build_value_encoder(column.type, quote_ident(column.name), batch.context.typed_json),
            json_rows.format_literal(_TEXT, value),
        )
        if isinstance(value, str):
            encoder_sql, text = f"CAST({encoder_sql} AS BINARY)", f"CAST({text} AS BINARY)"
        conditions.append(f"{encoder_sql} <=> {text}")
    return " AND ".join(conditions) + " LIMIT 1"


def _apply_on_update(change: _RowChange, key: ForeignKey, rows: list[int], cascade_path: tuple[str, ...]) -> None:
    """Apply the ON UPDATE action of `key` to the children of `rows`, whose referenced columns changed."""
    context, parent = change.before.context, change.before.table
    if not context.variables.checks_foreign_keys:
        foreign_keys.reject_orphans(change.before, key, rows)
        return
    children = foreign_keys.lock_child_rows(change.before, key, rows)
    if not children.row_count:
        return
    # InnoDB too refuses a cascade that comes back to a table that it has updated.
    if key.on_update not in ("CASCADE", "SET NULL") or key.table in cascade_path:
        raise build_foreign_key_error(context, key, ER_ROW_IS_REFERENCED_2)
    new = [list(row) for row in children.encoded_rows]
    for row, row_index in zip(new, _find_parent_rows(children, change.before, key, rows), strict=True):
        for name, parent_column in zip(key.columns, key.parent_columns, strict=True):
            encoded = (
                change.after.encoded_rows[row_index][parent.get_position(parent_column)]
                if key.on_update == "CASCADE"
                else None
            )
            column = children.table.get_column(name)
            too_long = column.type.kind == "text" and len(str(encoded or "")) > (column.type.size or 2**32)
            if too_long or (encoded is None and not column.nullable):
                raise build_foreign_key_error(context, key, ER_ROW_IS_REFERENCED_2)
            row[children.table.get_position(name)] = encoded
    _apply_change(_RowChange(children, RowBatch.from_encoded_rows(context, children.table, new)), None, cascade_path)


def _move_children(parents: RowBatch, key: ForeignKey, rows: list[int], locations: Sequence[RowLocation]) -> None:
    """Give the children of `rows` their parent's new shard key, which moves them to the parent's library."""
    children = foreign_keys.lock_child_rows(parents, key, rows)
    if children.row_count:
        _apply_change(
            _RowChange(children, children),
            [locations[row_index] for row_index in _find_parent_rows(children, parents, key, rows)],
            (),
        )


def _find_parent_rows(children: RowBatch, parents: RowBatch, key: ForeignKey, rows: list[int]) -> list[int]:
    normalize = parents.context.cluster.key_normalizer.normalize_rows
    types = [parents.table.get_column(name).type for name in key.parent_columns]
    positions = dict(zip(normalize(types, parents.get_key_tuples(key.parent_columns, rows)), rows, strict=True))
    return [
        positions[normalized]
        for normalized in normalize(types, children.get_key_tuples(key.columns, range(children.row_count)))
    ]
