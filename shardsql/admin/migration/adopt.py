"""Adopts existing tables into the cluster in place. docs/importing.md describes the procedure."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from shardsql.admin.migration.discovery import AdoptionProblem, ExistingTable, TableDiscovery
from shardsql.admin.migration.placement_audit import RowAuditor
from shardsql.admin.preconditions import check_no_interrupted_move
from shardsql.cluster.cluster import Cluster
from shardsql.cluster.ids.next_id import compute_next_id
from shardsql.ddl import steps
from shardsql.ddl.executor import open_ddl_executor
from shardsql.ddl.index_backfill import IndexBuilder
from shardsql.ddl.layouts import publish_new_layouts
from shardsql.ddl.preparation import DdlPreparation
from shardsql.ddl.table_derivation import assign_new_versions, derive_tables, generate_unique_numbers
from shardsql.errors import Error
from shardsql.metadata.catalog import Column, Table, quote_ident
from shardsql.metadata.placement import Alteration, DdlStep, Library, Placement, Shard, get_initial_databases
from shardsql.metadata.schema import Broadcast, Layout, Single
from shardsql.relocation import bulk_io
from shardsql.relocation.column_mapping import ColumnMapping
from shardsql.relocation.connections import AdminConnections, flush_redo_logs
from shardsql.relocation.row_copier import RowCopier
from shardsql.relocation.row_locator import RowLocator
from shardsql.relocation.row_source import RowSource
from shardsql.sql.ddl_parser import DdlStatement
from shardsql.sql.table_definitions import format_foreign_key, parse_definition

_COMMAND = "shardsql adopt"


@dataclass
class AdoptionReport:
    layouts: dict[str, Layout] = field(default_factory=dict)
    """The layout of each table that was found."""
    row_counts: dict[str, int] = field(default_factory=dict)
    """The row count of each table that was audited."""
    problems: list[AdoptionProblem] = field(default_factory=list)
    repaired: list[AdoptionProblem] = field(default_factory=list)
    missing_tables: list[str] = field(default_factory=list)
    ignored_tables: list[Shard] = field(default_factory=list)
    adopted: bool = False


def adopt_tables(
    cluster: Cluster, *, repair: bool = False, dry_run: bool = False, on_step: Callable[[str], None] = lambda _: None
) -> AdoptionReport:
    """Audit the existing tables and, if no problem remains, adopt them all.

    With `repair`, misplaced rows are moved first. With `dry_run`, no table is changed or adopted.
    """
    with open_ddl_executor(cluster) as executor:
        executor.check_datanodes_reachable()
        if cluster.placement.alteration:
            executor.finish_alteration(resuming=True)
        _sync_schema_file(cluster)
        with closing(AdminConnections(cluster)) as connections:
            discovery = TableDiscovery(connections)
            layouts = {table.name: table.layout for table in discovery.tables}
            report = AdoptionReport(
                layouts,
                problems=discovery.problems,
                missing_tables=discovery.missing_tables,
                ignored_tables=list(discovery.iter_ignored_tables()),
            )
            if discovery.tables and not report.problems:
                preparation = DdlPreparation(executor, DdlStatement("CREATE", "TABLE", _COMMAND), {})
                _Adoption(preparation, connections, discovery.tables, report, on_step).audit_and_adopt(
                    repair and not dry_run, dry_run
                )
        report.adopted = not (report.problems or dry_run)
        if report.adopted and cluster.placement.awaits_adoption:
            cluster.publish_placement(cluster.placement, replace(cluster.placement, awaits_adoption=False))
        return report


def _sync_schema_file(cluster: Cluster) -> None:
    """Record the schema file's rules and layouts in the placement.

    A cluster with no tables discards its stored ones, since the file may have been corrected after a failed audit.
    """
    old, schema = cluster.placement, cluster.schema
    check_no_interrupted_move(old)
    unchanged = [
        name
        for name, rule in schema.rules.items()
        if (old.rules.get(name), old.databases.get(name)) == (rule, get_initial_databases(schema, name))
    ]
    if not old.tables and (set(old.rules) != set(unchanged) or old.layouts != schema.tables):
        rules, databases = (
            {name: old.rules[name] for name in unchanged},
            {name: old.databases[name] for name in unchanged},
        )
        cluster.publish_placement(old, replace(old, rules=rules, databases=databases, layouts={}))
    publish_new_layouts(cluster, schema.tables)


class _Adoption:
    def __init__(
        self,
        preparation: DdlPreparation,
        connections: AdminConnections,
        tables: list[ExistingTable],
        report: AdoptionReport,
        on_step: Callable[[str], None],
    ) -> None:
        self._preparation, self._connections, self._tables = preparation, connections, tables
        self._report, self._on_step = report, on_step

    def audit_and_adopt(self, repair: bool, dry_run: bool) -> None:
        executor, alteration = self._preparation.executor, None
        try:
            new = self._build_placement()
            self._audit_tables(new, repair)
            if not (self._report.problems or dry_run):
                alteration = self._prepare_alteration(new)
        except BaseException:
            with suppress(Error):  # If this fails too, the record stays for the next process.
                executor.finish_alteration(resuming=True)
            raise
        if alteration:
            executor.record_alteration(alteration)
        executor.finish_alteration(resuming=alteration is None)

    def _build_placement(self) -> Placement:
        old, model = self._preparation.old_placement, self._preparation.executor.model
        for existing in self._tables:
            model.execute(existing.definition)
        tables = {name: table for name, table in old.tables.items() if not table.owner}
        tables |= {entry.name: replace(model.read_table(entry.name), layout=entry.layout) for entry in self._tables}
        versions = generate_unique_numbers(self._preparation.executor.cluster.placement)
        return replace(old, tables=assign_new_versions(old, derive_tables(old, tables, versions), set(), versions))

    def _audit_tables(self, new: Placement, repair: bool) -> None:
        auditor, report = RowAuditor(self._connections, new), self._report

        def find_problems(tables: list[ExistingTable]) -> Iterator[AdoptionProblem]:
            for existing in tables:
                self._on_step(f"Auditing {existing.name}")
                yield from auditor.find_problems(existing)

        report.problems = list(find_problems(self._tables))
        if repair and all(problem.repairable for problem in report.problems):
            # Broadcast copies need no repair, since only the first is used.
            names = {problem.table for problem in report.problems if problem.kind == "misplaced"}
            for name in sorted(names):
                self._on_step(f"Repairing {name}")
                auditor.repair_table(name)
            report.repaired = report.problems
            report.problems = list(find_problems([existing for existing in self._tables if existing.name in names]))
        report.row_counts = dict(auditor.row_counts)

    def _prepare_alteration(self, new: Placement) -> Alteration:
        """Create and populate the tables that a rollback can drop, and return the remaining steps as an Alteration."""
        preparation, old = self._preparation, self._preparation.old_placement
        preparation.block_versions(steps.get_retired_write_versions(old, new))
        added = [table for name, table in new.tables.items() if name not in old.tables]
        created = [table for table in added if table.owner or table.layout == Broadcast()]
        preparation.add_cleanup_steps(steps.build_drop_steps(new, created))
        for step in (step for table in created for step in steps.build_create_steps(new, table)):
            preparation.executor.execute_step(step, {})
        for name in sorted({table.owner for table in created if table.owner}):
            self._on_step(f"Indexing {name}")
            builder = IndexBuilder(preparation, new, name)
            builder.index_shards(new.get_shards(new.tables[name]))
            builder.flush()
        counters = {}
        for existing in self._tables:
            table = new.tables[existing.name]
            if table.layout == Broadcast():
                self._copy_broadcast_table(new, table, next(iter(existing.shard_definitions)))
            if table.id_column and table.id_column.type.kind == "integer":
                counters[table.name] = self._compute_next_id(existing, table.id_column)
        flush_redo_logs(self._connections, new.datanodes)
        replaced = [table for name, table in old.tables.items() if name not in new.tables]
        before, after = steps.build_foreign_key_steps(old, new)
        remaining_steps = (
            *before,
            *_build_adoption_steps(new, self._tables),
            *after,
            *steps.build_drop_steps(old, replaced),
        )
        return Alteration(
            _COMMAND,
            remaining_steps,
            new.tables,
            new.views,
            new.routines,
            tuple(preparation.blocked_versions),
            {},
            counters,
        )

    def _copy_broadcast_table(self, new: Placement, table: Table, source: Shard) -> None:
        self._on_step(f"Copying {table.name}")
        connections, targets = self._connections, new.get_shards(table)
        copier = RowCopier(RowLocator(connections.cluster, new), [ColumnMapping(table, targets)])
        with (
            connections.acquire(source.datanode) as reader,
            connections.acquire_many(target.datanode for target in targets) as writers,
        ):
            columns = bulk_io.get_stored_columns(table)
            loaders = {target: bulk_io.BulkLoader(writers[target.datanode], columns) for target in targets}
            for _ in copier.copy_rows(RowSource(reader, [source.qualified_name]), loaders):
                pass
            for loader in loaders.values():
                loader.flush()

    def _compute_next_id(self, existing: ExistingTable, column: Column) -> int:
        with self._connections.acquire_many(shard.datanode for shard in existing.shard_definitions) as readers:
            shards = ((readers[shard.datanode], shard.qualified_name) for shard in existing.shard_definitions)
            return compute_next_id(self._connections.cluster.ids, None, column, shards)


def _build_adoption_steps(new: Placement, tables: list[ExistingTable]) -> Iterator[DdlStep]:
    """Yield the steps that move single tables to the cluster's database and reconcile foreign keys.

    Only the foreign keys that servers enforce are kept.
    """
    drops: defaultdict[str, list[Library]] = defaultdict(list)
    additions: defaultdict[str, list[Library]] = defaultdict(list)
    renames, home = [], new.broadcast_libraries[0]
    for existing in (existing for existing in tables if existing.layout != Broadcast()):
        required, moves = steps.build_server_foreign_keys(new, new.tables[existing.name]), existing.layout == Single()
        for shard, definition in existing.shard_definitions.items():
            keys = definition.parse_foreign_keys(existing.name)
            kept = {key.name for key, database in keys if required.get(key.name) == format_foreign_key(key, database)}
            if moves:  # Its foreign keys would still refer to tables that don't move.
                kept -= {key.name for key, _ in keys if key.name in kept and new.tables[key.parent].layout != Single()}
                renames.append(f"{shard.qualified_name} TO {home.qualify_table(existing.name)}")
            altering = f"ALTER TABLE {quote_ident(shard.table)} "
            dropped = [f"DROP FOREIGN KEY {quote_ident(key.name)}" for key, _ in keys if key.name not in kept]
            if clauses := [*dropped, *_build_explicit_index_clauses(new.tables[existing.name])]:
                drops[altering + ", ".join(clauses)].append(shard.library)
            if clauses := [f"ADD {text}" for name, text in required.items() if name not in kept]:
                additions[altering + ", ".join(clauses)].append(home if moves else shard.library)
    yield from (DdlStep(tuple(libraries), sql) for sql, libraries in drops.items())
    if renames:
        yield DdlStep((home,), f"RENAME TABLE {', '.join(renames)}")
    yield from (DdlStep(tuple(libraries), sql) for sql, libraries in additions.items())


def _build_explicit_index_clauses(table: Table) -> Iterator[str]:
    """Yield ALTER clauses that recreate the indexes of foreign keys as explicit indexes.

    A server may replace an index that it created implicitly for a foreign key, while the model's copy would stay.
    """
    columns = {key.columns for key in table.foreign_keys if not key.implied}
    for key in (key for key in table.keys if key.columns in columns and not key.unique):
        yield f"DROP KEY {quote_ident(key.name)}, ADD {parse_definition(table.definition).get_keys()[key.name]}"
