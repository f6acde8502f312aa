"""The keys of the rows that changed during a copy, and the change log as a source of them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from shardsql.metadata.catalog import Column
from shardsql.relocation.connections import AdminConnections
from shardsql.relocation.copy_tasks import CopyTask
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Row

_LOG_PAGE_SIZE = 5000

Readers = Mapping[str, ServerConnection]
"""A connection to each source datanode. All read the same snapshot."""


class ChangedKey(NamedTuple):
    """The rows of `task` whose `columns` have the encoded `values`. No columns means all rows."""

    task: CopyTask
    columns: tuple[Column, ...]
    values: Row


class ChangeSource(Protocol):
    def read_changes(self, readers: Readers, acknowledge: bool) -> Iterator[Sequence[ChangedKey]]:
        """Yield batches of the unacknowledged changes that are visible in the snapshot of `readers`.

        If `acknowledge`, a batch is acknowledged when the iterator resumes, so the caller must have applied it by then.
        """
        ...


class ChangeLog:
    """A ChangeSource that reads `log_table` on each datanode. Its entries refer to `tasks` by index."""

    def __init__(self, connections: AdminConnections, tasks: Sequence[CopyTask], log_table: str) -> None:
        self._connections, self._tasks, self._log_table = connections, tasks, log_table

    def read_changes(self, readers: Readers, acknowledge: bool) -> Iterator[Sequence[ChangedKey]]:
        last_ids = dict.fromkeys(readers, 0)
        while last_ids:
            pages = {name: self._read_page(readers[name], last_id) for name, last_id in last_ids.items()}
            yield [self._parse_entry(entry) for page in pages.values() for entry in page]
            for datanode, page in pages.items():
                if page and acknowledge:
                    self._delete_entries(datanode, page)
            last_ids = {name: page[-1][0] for name, page in pages.items() if len(page) == _LOG_PAGE_SIZE}

    def _read_page(self, reader: ServerConnection, last_id: int) -> Sequence[Row]:
        return reader.execute(
            f"SELECT id, flow, cells, names FROM {self._log_table} WHERE id > {last_id} ORDER BY id"
            f" LIMIT {_LOG_PAGE_SIZE}"
        ).rows

    def _parse_entry(self, entry: Row) -> ChangedKey:
        _, task_index, values, names = entry
        task = self._tasks[task_index]
        if not values:
            return ChangedKey(task, (), ())
        columns = tuple(map(task.table.get_column, json.loads(names))) if names else task.replay_key
        return ChangedKey(task, columns, tuple(json.loads(values)))

    def _delete_entries(self, datanode: str, entries: Sequence[Row]) -> None:
        """Delete `entries` from the log by id. Entries commit out of order, so deleting a range of ids is unsafe."""
        ids = ",".join(str(entry[0]) for entry in entries)
        with self._connections.acquire(datanode) as connection:
            connection.execute(f"DELETE FROM {self._log_table} WHERE id IN ({ids})")
