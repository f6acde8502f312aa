"""Builds the triggers that log row changes during a copy. Each datanode has one change log for the whole move."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardsql.codec import json_rows
from shardsql.metadata.catalog import ForeignKey, Table, build_hex_literal, quote_ident
from shardsql.metadata.placement import Library, Placement
from shardsql.relocation.copy_tasks import CopyTask

_MAX_CYCLE_DEPTH = 2
"""How far a cascade is followed around a cycle of foreign keys. Beyond that, its tables are copied again in full."""

RowChanges = Mapping[str, str] | None
"""The change to a row: new values as SQL, by lower-case column name, or None if the row is deleted."""


class CaptureTrigger(NamedTuple):
    library: Library
    name: str
    sql: str


class _CascadeStep(NamedTuple):
    """The rows of one table that a cascade affects, and the path of foreign keys that leads to them."""

    table: Table
    changes: RowChanges
    path: tuple[ForeignKey, ...] = ()
    conditions: tuple[str, ...] = ()

    @property
    def alias(self) -> str:
        return f"t{len(self.path)}" if self.path else "OLD"

    @property
    def from_clause(self) -> str:
        tables = ", ".join(f"{quote_ident(step.table)} t{depth}" for depth, step in enumerate(self.path, 1))
        return f"FROM {tables} WHERE {' AND '.join(self.conditions)}"


def get_change_log_name(placement: Placement) -> str:
    """Return the qualified name of the change log for the move that starts from `placement`."""
    return f"{placement.meta_database}.changes_{placement.version + 1}"


def build_create_change_log(placement: Placement) -> str:
    """Return the CREATE TABLE statement for the change log.

    An entry's `cells` are values of the columns in `names` or, if that is NULL, of the task's replay key. NULL `cells`
    mean all rows. The id is not AUTO_INCREMENT, which would make writers queue.
    """
    columns = "id BIGINT UNSIGNED PRIMARY KEY, flow INT, cells LONGTEXT, names TEXT"
    return f"CREATE TABLE {get_change_log_name(placement)} ({columns}) ENGINE=InnoDB"


def build_capture_triggers(placement: Placement, tasks: Sequence[CopyTask]) -> list[CaptureTrigger]:
    """Return the triggers that capture changes to the sources of `tasks`."""
    tasks_by_library: defaultdict[Library, defaultdict[str, dict[int, CopyTask]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for task_index, task in enumerate(tasks):
        for shard in task.sources:
            tasks_by_library[shard.library][shard.table][task_index] = task
    return [*_TriggerBuilder(placement, tables).build_triggers(library) for library, tables in tasks_by_library.items()]


class _TriggerBuilder:
    """Builds the triggers of one library, given the numbered copy tasks that read each of its physical tables."""

    def __init__(self, placement: Placement, tasks: Mapping[str, Mapping[int, CopyTask]]) -> None:
        self._placement, self._tasks = placement, tasks
        self._insert_prefix = f"INSERT INTO {get_change_log_name(placement)} (id, flow, cells)"

    def build_triggers(self, library: Library) -> Iterator[CaptureTrigger]:
        for table_index, (name, tasks) in enumerate(self._tasks.items()):
            table = next(iter(tasks.values())).source_table
            assigned = {column.name.lower(): f"NEW.{quote_ident(column.name)}" for column in table.columns}
            bodies = {
                "AFTER INSERT": [self._build_log_insert(name, "NEW")],
                "AFTER UPDATE": [self._build_log_insert(name, "OLD", "NEW")],
                "AFTER DELETE": [self._build_log_insert(name, "OLD")],
                # A cascade fires no triggers, so the rows that it is about to change are logged here.
                "BEFORE UPDATE": list(self._build_cascade_inserts(_CascadeStep(table, assigned))),
                "BEFORE DELETE": list(self._build_cascade_inserts(_CascadeStep(table, None))),
            }
            for event, statements in bodies.items():
                trigger = f"_move_{self._placement.version + 1}_{table_index}_{event.lower().replace(' ', '_')}"
                if statements:
                    prefix = f"CREATE TRIGGER {library.qualify_table(trigger)} {event} ON {library.qualify_table(name)}"
                    yield CaptureTrigger(library, trigger, f"{prefix} FOR EACH ROW BEGIN {'; '.join(statements)}; END")

    def _build_log_insert(self, table: str, *aliases: str) -> str:
        entries = [
            _build_log_entry(task_index, task, alias, {})
            for task_index, task in self._tasks[table].items()
            for alias in aliases
        ]
        return f"{self._insert_prefix} VALUES ({'), ('.join(entries)})"

    def _build_cascade_inserts(self, parent: _CascadeStep) -> Iterator[str]:
        for key in self._placement.references[parent.table.name]:
            child = self._follow_foreign_key(parent, key) if key.server_enforced and key.table in self._tasks else None
            if child is None:
                continue
            from_clause = child.from_clause
            if len(child.path) - len(set(child.path)) > _MAX_CYCLE_DEPTH:
                for task_index in (
                    task_index for name in self._list_descendants(key.table) for task_index in self._tasks[name]
                ):
                    yield (
                        f"{self._insert_prefix} SELECT UUID_SHORT(), {task_index}, NULL {from_clause} LIMIT 1"
                        f" LOCK IN SHARE MODE"
                    )
                continue
            for task_index, task in self._tasks[key.table].items():
                entries = [
                    _build_log_entry(task_index, task, child.alias, changes) for changes in ({}, child.changes or {})
                ]
                for entry in dict.fromkeys(entries):
                    yield f"{self._insert_prefix} SELECT {entry} {from_clause} LOCK IN SHARE MODE"
                if parent.path and child.changes is None and not task.builds_index:
                    yield self._build_parent_key_insert(parent, key, task_index, task)
            yield from self._build_cascade_inserts(child)

    def _build_parent_key_insert(self, parent: _CascadeStep, key: ForeignKey, task_index: int, task: CopyTask) -> str:
        """Return an INSERT that logs all children of `parent` by their foreign key.

        Under READ COMMITTED, a row can gain children between this trigger and the cascade that deletes it.
        """
        values = [
            (task.table.get_column(child_column).type, f"{parent.alias}.{quote_ident(parent_column)}")
            for child_column, parent_column in zip(key.columns, key.parent_columns, strict=True)
        ]
        entry = (
            f"UUID_SHORT(), {task_index}, {json_rows.build_row_encoder(values)},"
            f" {build_hex_literal(json.dumps(key.columns))}"
        )
        return (
            f"INSERT INTO {get_change_log_name(self._placement)} SELECT {entry} {parent.from_clause} LOCK IN SHARE MODE"
        )

    def _follow_foreign_key(self, parent: _CascadeStep, key: ForeignKey) -> _CascadeStep | None:
        action = key.on_delete if parent.changes is None else key.on_update
        before = [f"{parent.alias}.{quote_ident(name)}" for name in key.parent_columns]
        after = [
            (parent.changes or {}).get(name.lower(), old) for name, old in zip(key.parent_columns, before, strict=True)
        ]
        if action not in ("CASCADE", "SET NULL") or (parent.changes is not None and before == after):
            return None
        alias = f"t{len(parent.path) + 1}"
        conditions = [f"{alias}.{quote_ident(name)} = {old}" for name, old in zip(key.columns, before, strict=True)]
        if parent.changes is not None and not parent.path:
            # A change of letter case cascades too.
            unchanged = (
                f"CAST({old} AS BINARY) <=> CAST({new} AS BINARY)" for old, new in zip(before, after, strict=True)
            )
            conditions.append(f"NOT ({' AND '.join(unchanged)})")
        names = [name.lower() for name in key.columns]
        changes: RowChanges = dict.fromkeys(names, "NULL")
        if action == "CASCADE":
            changes = None if parent.changes is None else dict(zip(names, after, strict=True))
        return _CascadeStep(
            self._placement.tables[key.table], changes, (*parent.path, key), (*parent.conditions, *conditions)
        )

    def _list_descendants(self, table: str) -> list[str]:
        tables = [table]
        for name in tables:
            children = {key.table for key in self._placement.references[name] if key.table in self._tasks}
            tables.extend(sorted(children.difference(tables)))
        return tables


def _build_log_entry(task_index: int, task: CopyTask, alias: str, changes: Mapping[str, str]) -> str:
    key = [
        (column.type, changes.get(column.name.lower(), f"{alias}.{quote_ident(column.name)}"))
        for column in task.replay_key
    ]
    return f"UUID_SHORT(), {task_index}, {json_rows.build_row_encoder(key) if key else 'NULL'}"
