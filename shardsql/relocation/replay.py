"""Replays changes into the targets of copy tasks, and compares the targets with their sources."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched

from shardsql.errors import ClusterError
from shardsql.metadata.catalog import Column
from shardsql.metadata.placement import Shard
from shardsql.relocation import bulk_io
from shardsql.relocation.bulk_io import Checksum
from shardsql.relocation.change_source import ChangedKey, ChangeSource, Readers
from shardsql.relocation.connections import AdminConnections
from shardsql.relocation.copy_tasks import CopyTask
from shardsql.relocation.task_copier import TaskCopier, group_by_datanode
from shardsql.transport.result import Row
from shardsql.transport.waiting import map_in_parallel

_KEY_BATCH_SIZE = 500

PendingKeys = defaultdict[tuple[CopyTask, tuple[Column, ...]], set[Row]]
"""The rows to copy again, as key values by task and key columns. An empty tuple of columns means all rows."""


class ChangeReplayer:
    """Applies the changes that `change_source` reports for `tasks`, by copying the affected rows again."""

    def __init__(
        self, connections: AdminConnections, copier: TaskCopier, tasks: Sequence[CopyTask], change_source: ChangeSource
    ) -> None:
        self._connections, self._copier, self._tasks, self._change_source = connections, copier, tasks, change_source

    def catch_up(self, verify: bool = False) -> int:
        """Bring the targets up to date with one snapshot of the sources, and return the number of changes replayed.

        If `verify` is true, also compare their checksums in that snapshot.
        """
        count = 0
        with self._connections.open_snapshot(
            self._copier.source_datanodes, writes_blocked=self._copier.is_fenced
        ) as readers:
            for changes in self._change_source.read_changes(readers, acknowledge=not self._copier.is_fenced):
                self._replay_changes(changes, readers)
                count += len(changes)
            if verify:
                self.verify_checksums(self._tasks, readers)
        return count

    def _replay_changes(self, changes: Sequence[ChangedKey], readers: Readers) -> None:
        pending: PendingKeys = defaultdict(set)
        for task, columns, values in changes:
            pending[task, columns].add(values)
        while pending:
            # An index depends on its table's rows, so it is processed after all of their changes.
            task, columns = min(pending, key=lambda item: item[0].builds_index)
            for keys in batched(pending.pop((task, columns)), _KEY_BATCH_SIZE, strict=False):
                where = bulk_io.build_key_condition(columns, keys) if columns else "TRUE"
                self._recopy_rows(task, where, readers)
                for dependent, task_columns, dependent_columns in self._iter_dependent_tasks(task):
                    pending[dependent, tuple(dependent_columns)].update(
                        self._read_distinct_values(task, task_columns, where, readers)
                    )

    def _recopy_rows(self, task: CopyTask, where: str, readers: Readers) -> None:
        """Delete the rows that match `where` from every target, and copy them again from every source.

        All shards are involved because a row may have changed library on either side.
        """
        with self._copier.open_loaders(task) as loaders:
            for datanode, targets in group_by_datanode(task.targets).items():
                deletes = [f"DELETE FROM {target.qualified_name} WHERE {where}" for target in targets]
                for batch in bulk_io.batch_by_size(["BEGIN", *deletes]):
                    loaders[datanode].submit_statement(";".join(batch))
            for datanode, sources in group_by_datanode(task.sources).items():
                sum(self._copier.copy_rows(task, sources, readers[datanode], loaders, where))
            for loader in loaders.values():
                loader.send_buffered("COMMIT")

    def _read_distinct_values(
        self, task: CopyTask, columns: Sequence[Column], where: str, readers: Readers
    ) -> Iterator[Row]:
        select_clause = f"SELECT DISTINCT {', '.join(bulk_io.build_encoded_columns(columns))}"
        for datanode, sources in group_by_datanode(task.sources).items():
            selects = [
                f"{select_clause} FROM {self._copier.get_source_name(task, source)} WHERE {where}" for source in sources
            ]
            yield from bulk_io.fetch_queries(readers[datanode], selects)

    def _iter_dependent_tasks(self, task: CopyTask) -> Iterator[tuple[CopyTask, Sequence[Column], Sequence[Column]]]:
        """Yield the tasks routed by the shard key of `task` that don't store it, each with the join columns."""
        table = task.table
        for other in self._tasks if task.routes_by_key and not table.owner else ():
            parent_key = other.table.parent_foreign_key
            if other.builds_index and other.source_table.name == table.name and table.parent_foreign_key:
                yield other, other.replay_key, other.replay_key
            elif parent_key and parent_key.parent == table.name:
                referenced = table.get_column(parent_key.parent_columns[0])
                if table.parent_foreign_key or referenced != table.key_column:
                    yield other, (referenced,), (other.table.get_column(parent_key.columns[0]),)

    def verify_checksums(self, tasks: Sequence[CopyTask], readers: Readers) -> None:
        """Raise ClusterError unless the targets of `tasks` have the same row counts and checksums as their sources."""

        def checksum_sources(datanode: str) -> dict[tuple[CopyTask, Shard], Checksum]:
            return {
                (task, shard): bulk_io.compute_checksum(
                    readers[datanode], self._copier.get_source_name(task, shard), task.columns, task.condition
                )
                for task in tasks
                for shard in task.sources
                if shard.datanode == datanode
            }

        def checksum_targets(datanode: str) -> dict[tuple[CopyTask, Shard], Checksum]:
            with self._connections.acquire(datanode) as connection:
                return {
                    (task, shard): bulk_io.compute_checksum(connection, shard.qualified_name, task.columns)
                    for task in tasks
                    for shard in task.targets
                    if shard.datanode == datanode
                }

        jobs = [partial(checksum_sources, name) for name in self._copier.source_datanodes] + [
            partial(checksum_targets, name) for name in self._copier.target_datanodes
        ]
        checksums = {
            key: checksum for result in map_in_parallel(operator.call, jobs) for key, checksum in result.items()
        }
        for task in tasks:
            expected = bulk_io.sum_checksums(checksums[task, shard] for shard in task.sources)
            copies = [checksums[task, shard] for shard in task.targets]
            for actual in [bulk_io.sum_checksums(copies)] if task.routes_by_key else copies:
                if actual != expected:
                    problem = (
                        f"has {actual.row_count} rows, not {expected.row_count}"
                        if actual.row_count != expected.row_count
                        else "has other values"
                    )
                    raise ClusterError(
                        f"the new copy of {task.table.owner or task.table.name} {problem}, so nothing was switched;"
                        " `shardsql verify` shows whether the old one holds a key twice"
                    )
