"""Executes one stage while applications keep running. docs/internals/moves.md describes the procedure."""

import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

from shardsql.admin.resharding import stage_ddl
from shardsql.admin.resharding.cleanup import clean_up_move, run_steps
from shardsql.admin.resharding.stage_tasks import build_copy_tasks
from shardsql.admin.resharding.stages import Stage
from shardsql.cluster import bootstrap
from shardsql.cluster.cluster import Cluster
from shardsql.cluster.ids import transfer_counters
from shardsql.cluster.ids.next_id import compute_next_id
from shardsql.cluster.xa import recovery
from shardsql.ddl.model_database import ModelDatabase
from shardsql.errors import ClusterError, Error
from shardsql.execute.plan_cache import GUARD_SKIP_SECONDS
from shardsql.metadata.catalog import Table, build_hex_literal, quote_ident
from shardsql.metadata.placement import DdlStep
from shardsql.metadata.schema import Single
from shardsql.relocation import change_capture, fences
from shardsql.relocation.bulk_io import COPY_SETTINGS
from shardsql.relocation.change_source import ChangeLog
from shardsql.relocation.connections import AdminConnections, flush_redo_logs, retry_move_step
from shardsql.relocation.copy_tasks import get_shards_in_libraries, get_source_libraries
from shardsql.relocation.progress import Progress
from shardsql.relocation.replay import ChangeReplayer
from shardsql.relocation.task_copier import TaskCopier
from shardsql.transport.waiting import map_in_parallel, wait_until

_MAX_STALLED_ROUNDS = 3
_MAX_CUTOVER_BACKLOG = 100
"""The number of change log entries that can be replayed while writers are blocked."""
_PREPARED_BRANCH_TIMEOUT = 15
_RECOVERY_DELAY = 0.05
"""Seconds after which a prepared branch is resolved by recovery, since its router may have died."""


class Mover:
    """Executes one stage. The caller holds the cluster lock.

    If `tracked` is false, or a table's changes can't be captured, its rows are copied while the tables are fenced.
    """

    def __init__(self, connections: AdminConnections, stage: Stage, tracked: bool, progress: Progress) -> None:
        self._connections, self._cluster, self._stage, self._progress = (
            connections,
            connections.cluster,
            stage,
            progress,
        )
        tasks = build_copy_tasks(stage)
        self._copier = TaskCopier(
            connections, stage.old, stage.new, tasks, progress.record_rows, stage.redistributed_tables
        )
        self._online_tasks = [task for task in tasks if tracked and task.is_trackable]
        self._offline_tasks = [task for task in tasks if task not in self._online_tasks]
        change_log = ChangeLog(connections, self._online_tasks, change_capture.get_change_log_name(stage.old))
        self._replayer = ChangeReplayer(connections, self._copier, self._online_tasks, change_log)
        self._triggers = change_capture.build_capture_triggers(stage.old, self._online_tasks)
        self._move = stage_ddl.build_pending_move(stage, self._triggers)
        self._published_placement = stage.old
        self._sql_modes: dict[str, str] = {}

    def execute_stage(self) -> None:
        """Create, fill and verify the new tables, fence the old ones, switch the placement and clean up."""
        old, copier, start_step = self._stage.old, self._copier, self._progress.start_step
        self._check_no_conflicting_tables()
        self._published_placement = self._cluster.publish_placement(old, replace(old, move=self._move))
        start_step("creating tables")
        self._create_targets()
        if self._triggers:
            start_step("creating triggers")
            self._start_change_capture()
            start_step("copying")
            copier.copy_tables(self._online_tasks)
            start_step("catching up")
            self._catch_up()
            start_step("comparing checksums")
            self._replayer.catch_up(verify=True)
        start_step("fencing")
        retry_move_step(self._try_fence, ", ".join(self._move.fenced_datanodes))
        start_step("fenced")
        if self._triggers:
            self._replayer.catch_up()
        if self._offline_tasks:
            copier.copy_tables(self._offline_tasks)
            with self._connections.acquire_many(copier.source_datanodes) as readers:
                self._replayer.verify_checksums(self._offline_tasks, readers)
        self._finalize_targets()
        start_step("switching")
        self._switch_placement()
        start_step("dropping old tables")
        clean_up_move(self._connections)
        if self._stage.redistributed_tables:
            time.sleep(
                GUARD_SKIP_SECONDS
            )  # Until then a non-locking read may use the old table names, so none is reused.

    def _check_no_conflicting_tables(self) -> None:
        """Raise ClusterError if a table that the move creates already exists, since a rollback would drop it."""
        new = self._stage.new
        parts = [*self._stage.get_added_parts(name).items() for name in new.tables]
        shared = {
            target for _, targets in parts for target in targets if target.database in (new.name, *new.named_databases)
        }
        for library in sorted(shared):
            added = {name for name, libraries in parts if library in libraries}
            query = f"SELECT table_name FROM information_schema.tables WHERE table_schema = '{library.database}'"
            if conflicts := added & {
                name for (name,) in self._connections.get_control_connection(library.datanode).execute(query).rows
            }:
                raise ClusterError(
                    f"datanode {library.datanode} already has a table {library.database}.{min(conflicts)}, made without"
                    " shardsql; drop or rename it"
                )

    def _create_targets(self) -> None:
        connections, old, new = self._connections, self._stage.old, self._stage.new
        for datanode in {*self._move.fenced_datanodes, *self._copier.target_datanodes}:
            connections.get_control_connection(datanode)
        for datanode in stage_ddl.get_added_datanodes(self._stage):
            bootstrap.prepare_datanode(connections.get_control_connection(datanode), self._published_placement)
        run_steps(connections, list(stage_ddl.build_create_steps(self._stage)), new.datanodes)
        self._sql_modes = self._read_program_sql_modes()
        for name, step in stage_ddl.diff_programs(new, old):
            try:
                self._create_program(name, step)
            except Error:
                if not name.startswith("VIEW "):  # A view can outlive the tables that it reads.
                    raise
        if new.home != old.home:
            with closing(connections.open_connection(new.home)) as connection:
                ModelDatabase(self._cluster, connection).restore_catalog(new.tables, new.views, new.routines)

    def _read_program_sql_modes(self) -> dict[str, str]:
        """Return the sql_mode of each routine and trigger. A stored program keeps the one that it was created under."""
        old = self._stage.old
        if not (old.routines or any(table.triggers for table in old.tables.values())):
            return {}
        query = (
            "SELECT routine_type, routine_name, sql_mode FROM information_schema.routines"
            f" WHERE routine_schema = '{old.model_database}' UNION ALL SELECT 'TRIGGER', trigger_name, sql_mode"
            f" FROM information_schema.triggers WHERE trigger_schema = '{old.model_database}'"
        )
        return {f"{kind} {name}".upper(): mode for kind, name, mode in self._cluster.pool.execute(old.home, query).rows}

    def _create_program(self, name: str, step: DdlStep) -> None:
        for library in step.libraries:
            connection = self._connections.get_control_connection(library.datanode)
            connection.execute(
                f"USE {quote_ident(library.database)}; SET sql_mode ="
                f" {build_hex_literal(self._sql_modes.get(name.upper(), ''))}"
            )
            try:
                connection.execute(step.sql)
            finally:
                connection.execute(f"SET sql_mode = {COPY_SETTINGS['sql_mode']}")

    def _start_change_capture(self) -> None:
        for datanode in self._copier.source_datanodes:
            self._connections.get_control_connection(datanode).execute(
                change_capture.build_create_change_log(self._stage.old)
            )
        for trigger in self._triggers:
            self._connections.run_ddl_with_retry(trigger.library.datanode, trigger.sql)
        wait_for_prepared_branches(self._cluster, self._copier.source_datanodes)

    def _catch_up(self) -> None:
        """Replay the change log until its backlog is small, or has stopped shrinking because writers are too fast."""
        previous_count, stalled_rounds = float("inf"), 0
        while (count := self._replayer.catch_up()) > _MAX_CUTOVER_BACKLOG:
            stalled_rounds += count >= previous_count
            if stalled_rounds == _MAX_STALLED_ROUNDS:
                return
            previous_count = count

    def _try_fence(self, timeout: float) -> bool:
        """Fence the old tables on all datanodes or on none, and return whether that succeeded within `timeout`.

        A transaction that blocks the fence on one datanode may need a table on another.
        """
        connections, datanodes = self._connections, self._move.fenced_datanodes
        renames = {
            name: fences.build_fence_rename(connections.get_control_connection(name), self._move, enable=True)
            for name in datanodes
        }
        if self._triggers:
            self._catch_up()
        if not all(map_in_parallel(lambda name: connections.try_ddl(name, renames[name], timeout), datanodes)):
            map_in_parallel(self._lift_fence, datanodes)
            return False
        self._copier.is_fenced = True
        old, new = self._stage.old.datanodes, self._stage.new.datanodes
        # A broadcast table's writer may have committed on the home datanode but not elsewhere. And a removed datanode
        # holds commit decisions that branches anywhere may be waiting for.
        wait_for_prepared_branches(
            self._cluster, old if old.keys() - new.keys() else {*datanodes, *self._copier.source_datanodes}
        )
        return True

    def _lift_fence(self, datanode: str) -> None:
        if sql := fences.build_fence_rename(
            self._connections.get_control_connection(datanode), self._move, enable=False
        ):
            self._connections.run_ddl_with_retry(datanode, sql)

    def _finalize_targets(self) -> None:
        """Create triggers, carry over id counters and flush the logs, none of which can be done during the copy."""
        old, new = self._stage.old, self._stage.new
        for name, table in new.tables.items():
            added_libraries = self._stage.get_added_libraries(name)
            for trigger, sql in table.triggers:
                self._create_program(f"TRIGGER {trigger}", DdlStep(added_libraries, sql))
            if not table.owner and (
                table.layout != old.tables[name].layout or (added_libraries and table.layout == Single())
            ):
                self._carry_over_id_counter(old.tables[name], table)
        flush_redo_logs(self._connections, self._copier.target_datanodes)

    def _carry_over_id_counter(self, old_table: Table, table: Table) -> None:
        """Advance the id counter of `table` past that of `old_table`, so that no id is reused, even a deleted row's."""
        sources = get_shards_in_libraries(self._stage.old, old_table, get_source_libraries(self._stage.old, old_table))
        column = table.id_column or next((column for column in table.columns if column.auto_increment), None)
        if column is None or not (column.auto_increment or column.type.kind == "integer"):
            return
        shards = (
            (self._connections.get_control_connection(shard.datanode), self._copier.get_current_name(shard, table.name))
            for shard in sources
        )
        next_id = compute_next_id(self._cluster.ids, old_table, column, shards)
        if table.id_column:
            self._cluster.ids.raise_floor(table, next_id)
        elif table.layout == Single():
            home = self._stage.new.broadcast_libraries[0]
            self._connections.run_ddl_with_retry(
                home.datanode, f"ALTER TABLE {home.qualify_table(table.name)} AUTO_INCREMENT = {next_id}"
            )

    def _switch_placement(self) -> None:
        """Publish the new placement.

        This fails if another process has cancelled the move, since it publishes a placement before it lifts a fence.
        """
        new = replace(self._stage.new, move=stage_ddl.build_switched_move(self._stage, self._triggers))
        transfer_counters(self._cluster.pool, self._published_placement, new)
        self._cluster.publish_placement(self._published_placement, new)


def wait_for_prepared_branches(cluster: Cluster, datanodes: Iterable[str]) -> None:
    """Wait until the XA branches that are now prepared on `datanodes` have ended.

    A branch whose router has died may hold no lock that DDL would wait for.
    """

    prefix = f"{cluster.placement.name}:".encode()

    def list_prepared() -> set[tuple[str, recovery.RawXid]]:
        """Return this cluster's prepared branches, including those that applications coordinate themselves."""
        xids = ((name, xid) for name in datanodes for xid in recovery.list_all_xids(cluster.pool, name))
        return {(name, xid) for name, xid in xids if xid.name.startswith(prefix) or xid.qualifier.startswith(prefix)}

    start_time, pending = time.monotonic(), list_prepared()

    def have_branches_ended() -> bool:
        if time.monotonic() - start_time > _RECOVERY_DELAY:
            cluster.recovery.resolve_branches(cluster.recovery.list_prepared_branches()[0])
        pending.intersection_update(list_prepared())
        return not pending

    if pending and not wait_until(have_branches_ended, _PREPARED_BRANCH_TIMEOUT, interval=0.001, max_interval=4):
        raise ClusterError(
            f"an in-doubt commit has blocked the move for {_PREPARED_BRANCH_TIMEOUT} seconds; see `shardsql status`"
        )
