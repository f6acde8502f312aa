"""The preparation phase of DDL, from its execution on the model to the decision. All its work can be undone."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from shardsql.cluster.pool import Settings
from shardsql.ddl.executor import DdlExecutor
from shardsql.execute.context import ExecutionContext
from shardsql.metadata.catalog import Table
from shardsql.metadata.placement import Alteration, DdlStep, Placement, Shard
from shardsql.sql.ddl_parser import DdlStatement


class DdlPreparation:
    """The state of a DDL statement that may still be rejected.

    `create_context` returns an execution context for a given placement, with guards disabled.
    Only ALTER TABLE needs it.
    """

    def __init__(
        self,
        executor: DdlExecutor,
        ddl: DdlStatement,
        settings: Settings,
        create_context: Callable[[Placement], ExecutionContext] | None = None,
    ) -> None:
        self.executor, self.ddl, self.settings, self.create_context = executor, ddl, settings, create_context
        self.old_placement = old = executor.cluster.placement
        self.blocked_versions: set[int] = set()
        self.id_floors: dict[str, int] = {}
        """For each of these tables, the lowest id that may be generated from now on."""
        self._alteration = Alteration(ddl.sql, (), old.tables, old.views, old.routines, (), {}, is_tentative=True)
        executor.record_alteration(self._alteration)

    def add_cleanup_steps(self, steps: Iterable[DdlStep]) -> None:
        """Record `steps` to execute if the DDL is rejected. Call it before creating what they remove."""
        self._alteration = replace(self._alteration, steps=(*self._alteration.steps, *steps))
        self.executor.record_alteration(self._alteration)

    def block_versions(self, versions: Iterable[int]) -> None:
        """Wait for the transactions that use the definition `versions`, and block others until the DDL ends."""
        if new_versions := set(versions) - self.blocked_versions:
            self.blocked_versions |= new_versions
            self.executor.drop_guards(new_versions)

    def find_nonempty_shards(self, table: Table) -> list[Shard]:
        """Return the shards of `table` that have rows.

        Writes to it are blocked from now on, so the result stays valid.
        """
        self.block_versions([table.write_version])
        shards = self.old_placement.get_shards(table) if table.rule else self.old_placement.get_library_shards(table, 0)
        # The lock waits for a prepared branch, which may hold no guard.
        probes = [f"SELECT 1 FROM {shard.qualified_name} LIMIT 1 LOCK IN SHARE MODE" for shard in shards]
        libraries = [shard.library for shard in shards]
        results = self.executor.map_libraries(
            libraries, lambda connection, number: bool(connection.execute(probes[number]).rows)
        )
        return [shard for shard, has_rows in zip(shards, results, strict=True) if has_rows]
