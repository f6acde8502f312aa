"""Estimates the rows and bytes that `apply` would copy, without changing the cluster."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardsql.admin.inspection.table_sizes import Size, Sizes, measure_table_sizes
from shardsql.admin.resharding import preflight
from shardsql.admin.resharding.stage_tasks import build_copy_tasks
from shardsql.admin.resharding.stages import Stage, plan_all_stages
from shardsql.cluster.cluster import Cluster
from shardsql.cluster.cluster_lock import is_cluster_locked
from shardsql.errors import ClusterError
from shardsql.metadata.placement import Library, Placement, Shard
from shardsql.metadata.schema import Schema
from shardsql.relocation import fences
from shardsql.relocation.bulk_io import COPY_SETTINGS, build_encoded_columns
from shardsql.relocation.copy_tasks import CopyTask, get_shards_in_libraries, get_source_libraries
from shardsql.relocation.row_locator import RowLocator, get_placement_columns
from shardsql.transport.result import Row
from shardsql.transport.waiting import wait_until

_SAMPLE_SIZE = 20_000


class StageEstimate(NamedTuple):
    summary: str
    copied: Size
    sent: Size
    """The part of `copied` that is transferred to another datanode."""


class DatanodeUsage(NamedTuple):
    library_count: int
    size: Size


@dataclass
class ReshardingPlan:
    """The stages that `apply` would run, and the usage of each datanode before and after them."""

    changes: list[StageEstimate] = field(default_factory=list)
    before: dict[str, DatanodeUsage] = field(default_factory=dict)
    after: dict[str, DatanodeUsage] = field(default_factory=dict)
    moved_fraction: float = 0
    """The fraction of the sharded tables' rows that move to another datanode."""
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def copied_row_count(self) -> int:
        return round(sum(change.copied.rows for change in self.changes))


def build_resharding_plan(cluster: Cluster, target_schema: Schema) -> ReshardingPlan:
    """Return the stages, size estimates, errors and warnings for changing `cluster` to `target_schema`."""
    placement, plan = cluster.refresh_placement(), ReshardingPlan()
    if placement.move:
        if _is_lock_still_held(cluster):
            raise ClusterError(f"another `shardsql apply` is in progress: {placement.move.summary}")
        plan.warnings.append(f"an interrupted move will first be cleaned up: {placement.move.summary}")
        fences.abort_abandoned_move(cluster)  # As any router does when it encounters one.
    stages = list(plan_all_stages(target_schema, placement))
    if stages:
        report = preflight.run_preflight_checks(cluster, stages)
        plan.errors, plan.warnings = report.errors, plan.warnings + report.warnings
        stages = list(plan_all_stages(target_schema, placement, report.untracked_datanodes))
        plan.warnings += _build_downtime_warnings(stages, report.untracked_datanodes)
    if plan.errors:
        plan.changes = [StageEstimate(stage.summary, Size(), Size()) for stage in stages]
        return plan
    sizes = measure_table_sizes(cluster, placement)
    plan.before = _compute_datanode_usage(placement, sizes)
    moved = sum(_estimate_stage(cluster, stage, sizes, plan) for stage in stages)
    final = stages[-1].new if stages else placement
    plan.after = _compute_datanode_usage(final, sizes)
    sharded = [(name, table) for name, table in final.tables.items() if table.rule and not table.owner]
    rows = sum(
        sizes.get((name, library), Size()).rows
        for name, table in sharded
        for library in get_source_libraries(final, table)
    )
    plan.moved_fraction = min(1, moved / rows) if rows else 0
    return plan


def _is_lock_still_held(cluster: Cluster) -> bool:
    """Return whether the cluster lock stays held for two seconds.

    A server takes a moment to notice that the holder has died, and a router holds the lock briefly to lift a fence.
    """
    return not wait_until(lambda: not is_cluster_locked(cluster), timeout=2, interval=0.1)


def _build_downtime_warnings(stages: list[Stage], untracked: set[str]) -> list[str]:
    tasks = [*build_copy_tasks(stage) for stage in stages]
    sources = {library.datanode for task in tasks for library in task.sources}
    return [
        f"changes on {datanode} can't be tracked, so each library there is unavailable while it is copied, and a"
        " redistributed table is unavailable for its entire copy; to avoid that, grant TRIGGER and, with a binary log,"
        " set log_bin_trust_function_creators"
        for datanode in sorted(sources & untracked)
    ] + [
        f"{task.source_table.name} has a non-transactional engine, so the tables that move with it are unavailable"
        " while it is copied; to avoid that, change it to InnoDB"
        for task in tasks
        if not task.is_trackable
    ]


def _estimate_stage(cluster: Cluster, stage: Stage, sizes: Sizes, plan: ReshardingPlan) -> float:
    """Add `stage` to `plan` and its new tables to `sizes`, and return how many sharded rows change datanode."""
    copied, sent, moved = Size(), Size(), 0.0
    new_sizes: Sizes = {}
    for task in build_copy_tasks(stage):
        part_counts = Counter(shard.library for shard in stage.old.get_shards(task.source_table))
        for source in task.sources:
            size = Size().add_size(
                sizes.get((task.source_table.name, source.library), Size()), 1 / part_counts[source.library]
            )
            size = Size(size.rows, size.rows * 40) if task.builds_index else size
            copied = copied.add_size(size)
            for target, fraction in _estimate_target_fractions(cluster, stage, task, source, sizes).items():
                new_sizes[task.table.name, target] = new_sizes.get((task.table.name, target), Size()).add_size(
                    size, fraction
                )
                if target.datanode != source.datanode:
                    sent = sent.add_size(size, fraction)
                    moved += size.rows * fraction if task.table.rule and not task.table.owner else 0
    sizes.update(new_sizes)
    plan.changes.append(StageEstimate(stage.summary, copied, sent))
    return moved


def _estimate_target_fractions(
    cluster: Cluster, stage: Stage, task: CopyTask, source: Shard, sizes: Sizes
) -> Mapping[Library, float]:
    """Estimate from a sample the fraction of the rows of `source` that each target library receives."""
    targets = list(dict.fromkeys(shard.library for shard in task.targets))
    if not task.routes_by_key:
        return dict.fromkeys(targets, 1)

    def find_parent_rows(table: str, select_list: str, where: str) -> Iterator[Row]:
        parent = stage.old.tables[table]
        libraries = (
            get_source_libraries(stage.old, parent)
            if task.source_table.name in stage.redistributed_tables
            else [source.library]
        )
        for shard in get_shards_in_libraries(stage.old, parent, libraries):
            yield from cluster.pool.execute(
                shard.datanode, f"SELECT {select_list} FROM {shard.qualified_name} WHERE {where}", COPY_SETTINGS
            ).rows

    uniform = dict.fromkeys(targets, 1 / len(targets))
    if task.table.owner:
        return uniform
    sources = {shard.library for shard in task.sources}
    sample_rate = _SAMPLE_SIZE / max(1, sum(sizes[task.source_table.name, library].rows for library in sources))
    select = f"SELECT {build_encoded_columns(get_placement_columns(task.table))[0]} FROM {source.qualified_name}"
    sample = cluster.pool.execute(
        source.datanode, f"{select} WHERE RAND(1) < {sample_rate} LIMIT {2 * _SAMPLE_SIZE}", COPY_SETTINGS
    ).rows
    if not sample:
        return uniform
    numbers = RowLocator(cluster, stage.new).get_libraries(
        task.table, [[key for (key,) in sample]], len(sample), find_parent_rows
    )
    return {targets[number]: count / len(sample) for number, count in Counter(numbers).items()}


def _compute_datanode_usage(placement: Placement, sizes: Sizes) -> dict[str, DatanodeUsage]:
    libraries = Counter(
        library.datanode for rule_libraries in placement.libraries.values() for library in rule_libraries
    )
    totals = dict.fromkeys(placement.datanodes, Size())
    for name, table in placement.tables.items():
        for library in placement.get_libraries(table):
            size = sizes.get((name, library), Size())
            totals[library.datanode] = totals[library.datanode].add_size(Size(0, size.bytes) if table.owner else size)
    return {name: DatanodeUsage(libraries[name], size) for name, size in totals.items()}
