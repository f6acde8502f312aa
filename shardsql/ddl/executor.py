"""Executing a recorded alteration. Any process that holds the cluster's DDL lock can resume it from any point."""

import functools
import hashlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.connection_cache import ConnectionCache
from shardsql.cluster.introspection import read_table_definition
from shardsql.cluster.locks import acquire_named_lock, get_cluster_lock_name, release_named_lock
from shardsql.cluster.pool import Settings
from shardsql.ddl import steps, stored_programs
from shardsql.ddl.model_database import DEFINITION_SETTINGS, ModelDatabase
from shardsql.ddl.step_errors import is_already_applied
from shardsql.ddl.table_derivation import get_routing_signature
from shardsql.error_codes import (
    ER_LOCK_WAIT_TIMEOUT,
    UNREACHABLE_CODES,
)
from shardsql.errors import ClusterError, Error, OperationalError, get_error_code
from shardsql.execute.plan_cache import GUARD_SKIP_SECONDS
from shardsql.metadata.catalog import Table, quote_ident
from shardsql.metadata.placement import Alteration, DdlStep, Library, Placement
from shardsql.relocation import ddl_runner
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result
from shardsql.transport.waiting import map_in_parallel

_CONNECTIONS_PER_DATANODE = 3
_MAX_LOCK_WAIT = 600
# A waiting ALTER stalls its table on that datanode, where its own blocker may be waiting. So it waits briefly.
_SHORT_LOCK_WAIT: Settings = {"lock_wait_timeout": "1"}
_MAX_GUARD_WAIT = 3
"""The maximum lock wait for dropping a guard, in seconds.

It is longer than a transaction waits for a guard on another datanode, so that steady traffic can't starve DDL.
"""


class DdlExecutor:
    """Executes DDL steps while holding the cluster's DDL lock.

    Its connections accept one statement at a time, so that a user's SQL can't append another.
    """

    def __init__(self, cluster: Cluster, home: ServerConnection, lock_timeout: float | None) -> None:
        self.cluster, self.model = cluster, ModelDatabase(cluster, home)
        self._deadline = time.monotonic() + lock_timeout if lock_timeout else float("inf")
        self._connections = ConnectionCache(cluster.pool.connect_single_statement)
        self._min_lock_timeout = ddl_runner.INITIAL_LOCK_TIMEOUT
        """The longest lock timeout that a statement has needed, which the other libraries are likely to need too."""

    def acquire_connection(self, datanode: str) -> AbstractContextManager[ServerConnection]:
        """Provide a pooled connection to `datanode` for the block. It is closed if the block raises."""
        return self._connections.use(datanode)

    def close(self) -> None:
        self._connections.close_idle_connections()

    def check_datanodes_reachable(self) -> None:
        """Raise if any datanode is unreachable, since DDL that started then would stop halfway."""
        self.map_libraries(self.cluster.placement.broadcast_libraries, lambda *_: None)

    def wait_for_table_locks(self, tables: Iterable[Table]) -> None:
        """Lock and unlock `tables` if there is a lock timeout, so that blocked DDL fails before changing a library."""

        def probe_table_lock(part: str, connection: ServerConnection, _: int) -> None:
            self.execute_with_retry(connection, f"LOCK TABLES {quote_ident(part)} WRITE")
            connection.execute("UNLOCK TABLES")

        for table in tables if self._deadline < float("inf") else ():
            for part, libraries in self.cluster.placement.get_part_libraries(table).items():
                self.map_libraries(libraries, functools.partial(probe_table_lock, part))

    def map_libraries[T](self, libraries: Sequence[Library], function: Callable[[ServerConnection, int], T]) -> list[T]:
        """Call `function` in each of `libraries`, a few at a time per datanode, and return the results in order.

        The first failure stops the remaining calls.
        """
        queues: defaultdict[str, SimpleQueue[int]] = defaultdict(SimpleQueue)
        for number, library in enumerate(libraries):
            queues[library.datanode].put(number)
        results: dict[int, T] = {}
        failed: list[bool] = []

        def process_queue(datanode: str) -> None:
            try:
                with self.acquire_connection(datanode) as connection, suppress(Empty):
                    while not failed:
                        number = queues[datanode].get_nowait()
                        connection.execute(f"USE {quote_ident(libraries[number].database)}")
                        results[number] = function(connection, number)
            except BaseException:
                failed.append(True)
                raise

        worker_counts = {
            datanode: min(_CONNECTIONS_PER_DATANODE, queue.qsize() // 4 + 1) for datanode, queue in queues.items()
        }
        map_in_parallel(process_queue, [datanode for datanode, size in worker_counts.items() for _ in range(size)])
        return [results[number] for number in range(len(libraries))]

    def execute_with_retry(
        self, connection: ServerConnection, sql: str, settings: Settings = DEFINITION_SETTINGS
    ) -> None:
        """Execute `sql` with a short lock wait, retrying until it succeeds or the deadline passes."""
        self.cluster.pool.apply_settings(connection, settings | _SHORT_LOCK_WAIT)

        def monitor(query: str) -> Result:
            with self.cluster.pool.use_auxiliary(connection.datanode) as other:
                # After a failover, the connection's id may belong to another session on the new primary.
                return other.execute(query) if other.address == connection.address else Result()

        def try_statement(lock_timeout: float) -> bool:
            if not ddl_runner.try_ddl(connection, sql, max(lock_timeout, self._min_lock_timeout), monitor):
                return False
            self._min_lock_timeout = max(lock_timeout, self._min_lock_timeout)
            return True

        if not ddl_runner.retry_with_backoff(try_statement, self._deadline - time.monotonic()):
            connection.execute(sql)  # The last attempt has the full lock_wait_timeout, and raises the server's error.

    def _try_execute(self, connection: ServerConnection, sql: str) -> bool:
        try:
            connection.execute(sql)
        except Error as error:
            if get_error_code(error) not in ddl_runner.LOCK_CONFLICT_CODES or time.monotonic() > self._deadline:
                raise
            return False
        return True

    def compute_digest(self, connection: ServerConnection, table: str) -> str:
        self.cluster.pool.apply_settings(connection, DEFINITION_SETTINGS)
        definition = read_table_definition(connection.execute, quote_ident(table))
        return hashlib.sha256(definition.build_create_statement(table, []).encode()).hexdigest()[:12]

    def execute_step(self, step: DdlStep, settings: Settings, resuming: bool = False) -> None:
        """Execute `step` in each of its libraries.

        If `resuming`, skip the libraries where it has already been applied.
        """
        settings = settings | {"foreign_key_checks": "0"} if step.is_user_sql else DEFINITION_SETTINGS

        def execute_in_library(connection: ServerConnection, number: int) -> None:
            with _lock_library(connection, step.libraries[number]):
                if (
                    resuming
                    and step.digests_before
                    and self.compute_digest(connection, step.table) != step.digests_before[number]
                ):
                    return
                try:
                    self.execute_with_retry(connection, step.sql, settings)
                except Error as error:
                    if not (resuming and not step.digests_before and is_already_applied(step, error)):
                        raise

        self.map_libraries(step.libraries, execute_in_library)

    def _find_existing_guards(self, connection: ServerConnection, versions: Iterable[int]) -> set[int]:
        self.cluster.pool.apply_settings(connection, DEFINITION_SETTINGS)
        present = {
            name for (name,) in connection.execute(f"SHOW TABLES FROM {self.cluster.placement.meta_database}").rows
        }
        return {version for version in versions if f"guard_{version}" in present}

    def create_guards(self, versions: Iterable[int]) -> None:
        placement, required = self.cluster.placement, set(versions)

        def create_missing_guards(connection: ServerConnection, _: int) -> None:
            for version in required - self._find_existing_guards(connection, required):
                connection.execute(
                    f"CREATE TABLE IF NOT EXISTS {placement.get_guard_table(version)} (id TINYINT PRIMARY KEY)"
                    f" ENGINE=InnoDB"
                )

        self.map_libraries(placement.broadcast_libraries, create_missing_guards)

    def drop_guards(self, versions: Iterable[int]) -> None:
        """Drop the guards of `versions`, waiting for the transactions that hold them.

        They are dropped on every datanode or on none, since those transactions may still need a guard on another
        datanode.
        """
        placement, required = self.cluster.placement, set(versions)
        if not required:
            return
        # A guard that is already dropped may be blocking writers of a half-altered table, and must not be recreated.
        present = set[int]().union(
            *self.map_libraries(
                placement.broadcast_libraries, lambda connection, _: self._find_existing_guards(connection, required)
            )
        )
        drop = f"DROP TABLE IF EXISTS {', '.join(map(placement.get_guard_table, present))}"

        def try_drop_guards(seconds: int, connection: ServerConnection, _: int) -> bool:
            self.cluster.pool.apply_settings(connection, {"lock_wait_timeout": str(seconds)})
            return self._try_execute(connection, drop)

        for attempt in itertools.count(1) if present else ():
            if all(
                self.map_libraries(
                    placement.broadcast_libraries, functools.partial(try_drop_guards, min(attempt, _MAX_GUARD_WAIT))
                )
            ):
                return
            self.create_guards(present)
            time.sleep(0.1)

    def record_alteration(self, alteration: Alteration | None) -> None:
        placement = self.cluster.placement
        self.cluster.publish_placement(placement, replace(placement, alteration=alteration))

    def finish_alteration(self, resuming: bool) -> Error | None:
        """Execute the recorded alteration.

        If a datanode rejects it and it can be undone, undo it and return that datanode's error.
        """
        cluster, alteration = self.cluster, self.cluster.placement.alteration
        assert alteration is not None
        target = replace(
            cluster.placement,
            tables=alteration.tables,
            views=alteration.views,
            routines=alteration.routines,
            alteration=None,
        )
        self.drop_guards(alteration.blocked_versions)
        remaining = list(alteration.steps)
        while remaining:
            step = remaining.pop(0)
            try:
                self.execute_step(step, dict(alteration.settings), resuming)
            except Error as error:
                if (
                    get_error_code(error) in UNREACHABLE_CODES
                    or alteration.is_tentative
                    or not self._can_undo(step, target)
                ):
                    raise
                self._undo_alteration(alteration, target)
                return error
            resuming = resuming and alteration.is_tentative
            if remaining:
                if remaining[0].digests_before:  # On MySQL, any ALTER can change how a definition is printed.
                    remaining[0] = replace(remaining[0], digests_before=self.compute_digests(remaining[0]))
                self.record_alteration(replace(alteration, steps=tuple(remaining)))
        if alteration.is_tentative:
            self.model.restore_catalog(alteration.tables, alteration.views, alteration.routines)
        for name, floor in alteration.id_floors.items():
            cluster.ids.raise_floor(alteration.tables[name], floor)
        self._publish_catalog(target)
        return None

    def compute_digests(self, step: DdlStep) -> tuple[str, ...]:
        def compute_library_digest(connection: ServerConnection, number: int) -> str:
            with _lock_library(connection, step.libraries[number]):
                return self.compute_digest(connection, step.table)

        return tuple(self.map_libraries(step.libraries, compute_library_digest))

    def _can_undo(self, failed_step: DdlStep, target: Placement) -> bool:
        """Return whether no existing table has been changed yet, other than in its foreign keys and triggers."""
        if failed_step.digests_before:
            return not failed_step.is_continuation and self.compute_digests(failed_step) == failed_step.digests_before
        return _keeps_every_table(self.cluster.placement, target)

    def _undo_alteration(self, alteration: Alteration, target: Placement) -> None:
        """Drop the new tables and global indexes, and restore the foreign keys, views and stored programs."""
        old = self.cluster.placement
        new_keys, old_keys = steps.build_foreign_key_steps(target, old)
        tables = steps.build_drop_steps(
            target, [table for name, table in target.tables.items() if name not in old.tables]
        )
        undo_steps = (*new_keys, *old_keys, *tables, *stored_programs.build_undo_steps(old, target))
        self.record_alteration(
            Alteration(alteration.sql, undo_steps, old.tables, old.views, old.routines, (), {}, is_tentative=True)
        )
        self.finish_alteration(resuming=True)

    def _publish_catalog(self, target: Placement) -> None:
        cluster, old = self.cluster, self.cluster.placement
        self.create_guards(target.definition_versions)
        self.drop_guards(old.definition_versions - target.definition_versions)
        old_routing = {
            **old.dropped_routing,
            **{name: get_routing_signature(old, table) for name, table in old.tables.items() if not table.owner},
        }
        if any(
            not set(old_routing.get(name, ())) <= set(get_routing_signature(target, table))
            for name, table in target.tables.items()
        ):
            time.sleep(GUARD_SKIP_SECONDS)  # Until then a non-locking read may still be routed the old way.
        dropped = [(name, routing) for name, routing in old_routing.items() if routing and name not in target.tables]
        cluster.publish_placement(old, replace(target, dropped_routing=dict(dropped[-100:])))
        counters = {table.counter_id for table in target.tables.values()}
        for table in old.tables.values():
            if table.id_column and table.counter_id not in counters:
                cluster.ids.delete_counter(table.counter_id)


def _keeps_every_table(old: Placement, new: Placement) -> bool:
    """Return whether `new` alters, truncates, renames and drops none of the tables of `old`."""
    kept = {(name, table.definition, table.counter_id) for name, table in new.tables.items()}
    return all(
        (name, table.definition, table.counter_id) in kept for name, table in old.tables.items() if not table.owner
    )


@contextmanager
def _lock_library(connection: ServerConnection, library: Library) -> Iterator[None]:
    """Hold a named lock on `library`.

    A server continues the statement of a process that has died, and holds that process's lock until the statement ends.
    """
    name = f"ddl:{library.database}"[:64]
    while not acquire_named_lock(connection, name, _MAX_LOCK_WAIT):
        pass
    try:
        yield
    finally:
        if not connection.closed:
            release_named_lock(connection, name)


@contextmanager
def open_ddl_executor(cluster: Cluster, lock_timeout: float | None = None) -> Iterator[DdlExecutor]:
    """Acquire the cluster's DDL lock, refresh the placement, and yield a DdlExecutor."""
    with closing(cluster.pool.connect_unverified(cluster.placement.home, multi_statements=False)) as home:
        if not acquire_named_lock(
            home, get_cluster_lock_name(cluster.placement), min(lock_timeout or _MAX_LOCK_WAIT, _MAX_LOCK_WAIT)
        ):
            raise OperationalError(
                ER_LOCK_WAIT_TIMEOUT, "other DDL, or `shardsql apply`, is still changing the cluster; try again later"
            )
        if cluster.refresh_placement().home != home.datanode:
            raise ClusterError("the home datanode changed while this statement waited for the cluster lock; retry it")
        with closing(DdlExecutor(cluster, home, lock_timeout)) as executor:
            yield executor


def recover_ddl(cluster: Cluster) -> Alteration | None:
    """Finish or clean up DDL whose process died, and return its alteration, marked tentative if it had no effect."""
    with open_ddl_executor(cluster) as executor:
        alteration = cluster.placement.alteration
        if alteration and executor.finish_alteration(resuming=True):
            return replace(alteration, is_tentative=True)
        return alteration
