"""Applies the schema file to the cluster, and rolls back an interrupted move."""

from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, closing, contextmanager, suppress

from shardsql.admin.exclusive_access import acquire_cluster_lock, lock_new_home
from shardsql.admin.resharding import preflight, stage_ddl
from shardsql.admin.resharding.cleanup import clean_up_move
from shardsql.admin.resharding.mover import Mover
from shardsql.admin.resharding.stage_tasks import build_copy_tasks
from shardsql.admin.resharding.stages import (
    Stage,
    assign_key_enforcement,
    get_server_enforced_keys,
    plan_all_stages,
    plan_foreign_key_stage,
    plan_next_stage,
    plan_repair_stage,
)
from shardsql.cluster.cluster import Cluster
from shardsql.errors import ClusterError, Error
from shardsql.metadata.placement import Move, Placement
from shardsql.metadata.schema import Schema
from shardsql.relocation import fences
from shardsql.relocation.connections import AdminConnections
from shardsql.relocation.progress import Progress


def apply_schema(cluster: Cluster, target_schema: Schema, progress: Progress | None = None) -> int:
    """Change the cluster to match `target_schema`, one stage at a time, and return the number of stages."""
    with _lock_with_rollback(cluster) as stack:
        stages = list(plan_all_stages(target_schema, cluster.placement))
        untracked = _require_preflight(cluster, stages) if stages else set()
        return _execute_stages(
            cluster,
            stack,
            lambda old: plan_next_stage(target_schema, old, untracked),
            untracked,
            progress or Progress(),
        )


def repair_tables(cluster: Cluster, tables: Set[str], progress: Progress | None = None) -> None:
    """Redistribute the rows of `tables` and rebuild their global indexes, ignoring unapplied changes in the file."""
    with _lock_with_rollback(cluster) as stack:
        initial = cluster.placement
        untracked = _require_preflight(cluster, [plan_repair_stage(cluster.schema, initial, tables)])

        def plan_repair_once(old: Placement) -> Stage | None:
            return plan_repair_stage(cluster.schema, old, tables) if old.databases == initial.databases else None

        _execute_stages(cluster, stack, plan_repair_once, untracked, progress or Progress())


def abort_move(cluster: Cluster) -> Move | None:
    """Roll back an interrupted move and return it, or None. A move that had already switched is only cleaned up."""
    with acquire_cluster_lock(cluster):
        move = _clean_up_interrupted_move(cluster)
        _assign_foreign_keys(cluster, frozenset(), Progress())
        return move


@contextmanager
def _lock_with_rollback(cluster: Cluster) -> Iterator[ExitStack]:
    """Hold the cluster lock in the yielded ExitStack, and roll back the current stage if the block fails."""
    with ExitStack() as stack:
        stack.enter_context(acquire_cluster_lock(cluster))
        try:
            _clean_up_interrupted_move(cluster)
            yield stack
        except BaseException:
            # The lock may have been lost with its connection, so the rollback acquires it again first.
            with suppress(Error):
                stack.close()
                abort_move(cluster)
            raise


def _require_preflight(cluster: Cluster, stages: list[Stage]) -> set[str]:
    """Raise ClusterError if the preflight checks fail, or else return the datanodes that can't capture changes."""
    report = preflight.run_preflight_checks(cluster, stages)
    if report.errors:
        raise ClusterError("; ".join(report.errors))
    return report.untracked_datanodes


def _execute_stages(
    cluster: Cluster,
    stack: ExitStack,
    get_next_stage: Callable[[Placement], Stage | None],
    untracked: Set[str],
    progress: Progress,
) -> int:
    count = 0
    while stage := get_next_stage(cluster.placement):
        if stage.blocking_foreign_keys:
            pending_keys = get_server_enforced_keys(assign_key_enforcement(stage.old)) - get_server_enforced_keys(
                stage.old
            )
            _assign_foreign_keys(cluster, pending_keys | stage.blocking_foreign_keys, progress)
            continue
        if stage.new.home != stage.old.home:
            lock_new_home(cluster, stage.new, stack)
        progress.start_stage(stage.summary)
        _execute_stage(cluster, stage, untracked, progress)
        count += 1
    _assign_foreign_keys(cluster, frozenset(), progress)
    return count


def _execute_stage(cluster: Cluster, stage: Stage, untracked: Set[str], progress: Progress) -> None:
    tracked = not any(library.datanode in untracked for task in build_copy_tasks(stage) for library in task.sources)
    with closing(AdminConnections(cluster, {**stage.old.datanodes, **stage.new.datanodes})) as connections:
        for datanode in stage_ddl.get_added_datanodes(stage):
            preflight.reset_new_datanode(connections.get_control_connection(datanode), stage.old)
        Mover(connections, stage, tracked, progress).execute_stage()


def _clean_up_interrupted_move(cluster: Cluster) -> Move | None:
    if move := cluster.placement.move:
        fences.abort_move(cluster)
        with closing(AdminConnections(cluster, move.nonmember_datanodes)) as connections:
            clean_up_move(connections)
    return move


def _assign_foreign_keys(cluster: Cluster, router_enforced: Set[tuple[str, str]], progress: Progress) -> None:
    if stage := plan_foreign_key_stage(cluster.placement, router_enforced):
        _execute_stage(cluster, stage, frozenset(), progress)
