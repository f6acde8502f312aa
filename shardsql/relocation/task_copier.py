"""Runs copy tasks between live shards: in parallel for the initial copy, and by key for a replay."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

from shardsql.errors import ClusterError
from shardsql.metadata.catalog import quote_ident
from shardsql.metadata.placement import Library, Placement, Shard
from shardsql.relocation import bulk_io
from shardsql.relocation.bulk_io import BulkLoader
from shardsql.relocation.connections import AdminConnections
from shardsql.relocation.copy_tasks import (
    CopyTask,
    get_deferrable_indexes,
    get_shards_in_libraries,
    get_source_libraries,
)
from shardsql.relocation.fences import build_fenced_name
from shardsql.relocation.row_copier import RowCopier
from shardsql.relocation.row_locator import RowFinder, RowLocator
from shardsql.relocation.row_source import RowSource
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Row

_WORKER_COUNT = 4
LARGE_TABLE_ROWS = 20_000

Loaders = Mapping[str, BulkLoader]


class TaskCopier:
    """Copies the rows of `tasks` from their shards in the placement `old` to those in `new`.

    `on_copied` is called with the row count of each block in the initial copy, and may sleep to throttle it.
    The parents of rows in `redistributed_tables` may be in any library.
    """

    def __init__(
        self,
        connections: AdminConnections,
        old: Placement,
        new: Placement,
        tasks: Sequence[CopyTask],
        on_copied: Callable[[int], None],
        redistributed_tables: Set[str] = frozenset(),
    ) -> None:
        self._connections, self._old, self._new, self._on_copied = connections, old, new, on_copied
        self._redistributed_tables = redistributed_tables
        locator = RowLocator(connections.cluster, new)
        self._row_copiers = {task: RowCopier(locator, [task.mapping]) for task in tasks}
        self.source_datanodes = sorted({library.datanode for task in tasks for library in task.sources})
        self.target_datanodes = sorted({library.datanode for task in tasks for library in task.targets})
        self.is_fenced = False
        """Whether the fences are in place: no more rows change, and the old tables have been renamed."""

    def copy_tables(self, tasks: Sequence[CopyTask]) -> None:
        """Run the initial copy of `tasks` on a thread pool.

        Rows that change meanwhile may be missed or copied twice, but all of them are in the change logs.
        """
        copies, drops, additions = [], [], []
        for task in tasks:
            is_large = self._is_large(task)
            copies += [
                partial(self._copy_range, task, where)
                for where in (self._split_into_ranges(task) if is_large else ["TRUE"])
            ]
            # A server builds an index much faster from all its rows than a row at a time.
            if is_large and (keys := get_deferrable_indexes(self._new, task.table)):
                drop, add = (
                    [f"DROP KEY {quote_ident(name)}" for name in keys],
                    [f"ADD {text}" for text in keys.values()],
                )
                drops += [partial(self._alter_target, task, target, drop) for target in task.targets]
                additions += [partial(self._alter_target, task, target, add) for target in task.targets]
        for jobs in (drops, copies, additions):
            self._run_jobs(jobs)

    def _run_jobs(self, jobs: Sequence[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(_WORKER_COUNT, thread_name_prefix="shardsql-copy") as pool:
            try:
                list(pool.map(operator.call, jobs))
            except BaseException:
                self._on_copied = _raise_stopped
                pool.shutdown(cancel_futures=True)
                raise

    def _alter_target(self, task: CopyTask, target: Shard, clauses: list[str]) -> None:
        with self._connections.acquire(target.datanode) as connection:
            connection.execute(f"ALTER TABLE {target.qualified_name} {', '.join(clauses)}")

    def _is_large(self, task: CopyTask) -> bool:
        source = task.sources[0]
        with self._connections.acquire(source.datanode) as connection:
            return bool(
                connection.execute(
                    f"SELECT 1 FROM {self.get_source_name(task, source)} LIMIT {LARGE_TABLE_ROWS}, 1"
                ).rows
            )

    def _split_into_ranges(self, task: CopyTask) -> list[str]:
        """Return conditions that divide the table of `task` among the workers.

        A table with a second unique key is not divided, since the workers could deadlock.
        """
        table = task.table
        divisible = len(table.unique_keys) == 1 and table.identity_columns and task.replay_key[0].type.kind == "integer"
        if len(task.sources) > 1 or not divisible:
            return ["TRUE"]
        name, source = quote_ident(task.replay_key[0].name), task.sources[0]
        with self._connections.acquire(source.datanode) as connection:
            min_max = connection.execute(
                f"SELECT MIN({name}), MAX({name}) FROM {self.get_source_name(task, source)}"
            ).rows[0]
        low, high = (int(end or 0) for end in min_max)
        bounds = [low + (high + 1 - low) * part // _WORKER_COUNT for part in range(_WORKER_COUNT + 1)]
        return [f"{name} >= {start} AND {name} < {end}" for start, end in pairwise(bounds)]

    def _copy_range(self, task: CopyTask, where: str) -> None:
        target_datanodes = {library.datanode for library in task.targets}
        with self.open_loaders(task) as loaders:
            for source in task.sources:
                with self._connections.acquire(source.datanode) as connection:
                    by_key = (
                        task.routes_by_key
                        and task.table.identity_columns
                        and not task.builds_index
                        and source.datanode in target_datanodes
                    )
                    copy = self._copy_rows_by_key if by_key else self.copy_rows
                    for count in copy(task, [source], connection, loaders, where):
                        self._on_copied(count)

    @contextmanager
    def open_loaders(self, task: CopyTask) -> Iterator[Loaders]:
        """Provide a BulkLoader for each target datanode of `task`, and flush them on exit.

        They use REPLACE, because a stale copied row may still hold a unique key that another row now has.
        """
        with self._connections.acquire_many(library.datanode for library in task.targets) as connections:
            loaders = {
                name: BulkLoader(
                    connection,
                    bulk_io.get_stored_columns(task.table),
                    "REPLACE",
                    partial(self._connections.check_control_connection, name),
                )
                for name, connection in connections.items()
            }
            yield loaders
            for loader in loaders.values():
                loader.flush()

    def copy_rows(
        self, task: CopyTask, sources: Sequence[Shard], connection: ServerConnection, loaders: Loaders, where: str
    ) -> Iterator[int]:
        """Copy the rows that match `where` from `sources`, all on one datanode, and yield each block's row count."""
        source = RowSource(
            connection,
            [self.get_source_name(task, shard) for shard in sources],
            f"{task.condition} AND {where}",
            parent_finders=[self._build_parent_finder(task, shard) for shard in sources],
            merges_blocks=task.source_table.name in self._redistributed_tables,
        )
        return self._row_copiers[task].copy_rows(source, {target: loaders[target.datanode] for target in task.targets})

    def _copy_rows_by_key(
        self, task: CopyTask, sources: Sequence[Shard], connection: ServerConnection, loaders: Loaders, where: str
    ) -> Iterator[int]:
        """Copy like `copy_rows`, but read the keys first, so that rows that stay on a server are copied within it."""
        (source,), mapping, key_length = sources, task.mapping, len(task.replay_key)
        source_name = self.get_source_name(task, source)
        keys_source = RowSource(
            connection, [source_name], where, parent_finders=[self._build_parent_finder(task, source)]
        )
        expressions = [*bulk_io.build_encoded_columns(task.replay_key), *mapping.build_routing_expressions()]
        with self._connections.acquire(source.datanode) as fetcher:
            for block, find_parents in keys_source.read_blocks(expressions):
                keys, routing = [row[:key_length] for row in block], list(zip(*block, strict=True))[key_length:]
                for target, group in (
                    self._row_copiers[task].group_by_target(mapping, keys, routing, find_parents).items()
                ):
                    loader = loaders[target.datanode]
                    from_clause = f"FROM {source_name} WHERE {bulk_io.build_key_condition(task.replay_key, group)}"
                    if target.datanode == source.datanode:
                        # REPLACE would lock the rows that it reads.
                        loader.submit_statement(mapping.build_insert_select(target, from_clause, "INSERT IGNORE"))
                        continue
                    for fetched in bulk_io.stream_rows(
                        fetcher, f"SELECT {mapping.build_values_expression()} {from_clause}"
                    ):
                        loader.add_rows(target.qualified_name, [values for (values,) in fetched])
                yield len(block)

    def _build_parent_finder(self, task: CopyTask, source: Shard) -> RowFinder:
        return partial(
            self._find_parent_rows,
            None if task.source_table.name in self._redistributed_tables else source.library,
        )

    def _find_parent_rows(self, library: Library | None, table: str, select_list: str, where: str) -> Iterator[Row]:
        """Yield the current matching rows of the parent `table`, from `library` or, if that is None, from all
        libraries.

        If a parent changes later, replaying its log entry copies its children again.
        """
        old = self._old
        shards = get_shards_in_libraries(
            old, old.tables[table], [library] if library else get_source_libraries(old, old.tables[table])
        )
        for datanode, datanode_shards in group_by_datanode(shards).items():
            selects = [
                f"SELECT {select_list} FROM {self.get_current_name(shard, table)} WHERE {where}"
                for shard in datanode_shards
            ]
            with self._connections.acquire(datanode) as connection:
                yield from bulk_io.fetch_queries(connection, selects)

    def get_source_name(self, task: CopyTask, shard: Shard) -> str:
        """Return the current qualified name of the source table of `task` in `shard`."""
        return self.get_current_name(shard, task.source_table.name)

    def get_current_name(self, shard: Shard, table: str) -> str:
        """Return the qualified name of `shard`, which is its fenced name once the fence has renamed it."""
        renamed = self.is_fenced and shard.library not in self._new.get_libraries(self._new.tables[table])
        return shard.library.qualify_table(build_fenced_name(shard.table)) if renamed else shard.qualified_name


def group_by_datanode(shards: Sequence[Shard]) -> dict[str, list[Shard]]:
    groups = defaultdict(list)
    for shard in shards:
        groups[shard.datanode].append(shard)
    return groups


def _raise_stopped(_: int) -> None:
    raise ClusterError("the copy was stopped")
