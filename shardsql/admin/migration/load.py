"""Copies an unsharded database into the cluster, from one snapshot of it.

A snapshot ends with its connection, so a resumed load takes a new one. It reads every table again, and keeps the rows
stored earlier only if they match the new snapshot exactly.
"""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

from shardsql.admin.exclusive_access import acquire_cluster_lock
from shardsql.admin.migration.source_database import SourceDatabase
from shardsql.admin.migration.table_loader import TableLoader
from shardsql.admin.preconditions import check_no_interrupted_move
from shardsql.cluster.cluster import Cluster
from shardsql.cluster.database_definitions import (
    DatabaseDefinitions,
    ProgramDefinition,
    build_create_table,
    sort_parents_first,
)
from shardsql.cluster.ids.next_id import compute_next_id
from shardsql.cluster.locks import acquire_named_lock, find_lock_holder, generate_token
from shardsql.ddl.stored_programs import check_trigger
from shardsql.error_codes import ER_SP_DOES_NOT_EXIST, MISSING_OBJECT_CODES
from shardsql.errors import ClusterError, Error, NotSupportedError, get_error_code, get_error_message
from shardsql.metadata.catalog import Table, build_hex_literal, quote_ident, quote_idents
from shardsql.metadata.placement import Placement
from shardsql.relocation.connections import AdminConnections
from shardsql.relocation.progress import Progress
from shardsql.session.session import Session
from shardsql.sql.ddl_parser import parse_ddl
from shardsql.sql.lexer import get_lexer
from shardsql.sql.token_stream import TokenStream
from shardsql.transaction.variables import format_system_variable
from shardsql.transport.connection import ServerConnection

_LOCK_TIMEOUT = 5


@dataclass
class LoadReport:
    row_counts: dict[str, int] = field(default_factory=dict)
    """The number of rows loaded into each table."""
    reused_row_count: int = 0
    """The number of rows that an earlier attempt stored and that still matched the source."""
    recopied_tables: list[str] = field(default_factory=list)
    """Tables that had changed in the source since an earlier attempt."""
    skipped_objects: list[str] = field(default_factory=list)


class _Journal:
    """Records the objects that an unfinished load has created. The next attempt may truncate or drop only those."""

    def __init__(self, connection: ServerConnection, placement: Placement) -> None:
        self._connection, self._table = connection, f"{placement.meta_database}.loading"
        if not acquire_named_lock(connection, f"{placement.name}:load", _LOCK_TIMEOUT):
            raise ClusterError("another `shardsql load` is running on this cluster")
        connection.execute(
            f"CREATE TABLE IF NOT EXISTS {self._table} (kind VARCHAR(16), name VARCHAR(64) COLLATE utf8mb4_bin,"
            " digest CHAR(64), stored_rows BIGINT DEFAULT 0, PRIMARY KEY (kind, name)) ENGINE=InnoDB"
        )
        entries = connection.execute(f"SELECT kind, name, digest, stored_rows FROM {self._table}").rows
        self.digests: dict[tuple[str, str], str] = {(kind, name): digest for kind, name, digest, _ in entries}
        self.stored_row_counts: dict[str, int] = {name: count for kind, name, _, count in entries if kind == "TABLE"}

    def record_objects(self, digests: dict[tuple[str, str], str]) -> None:
        entries = [
            f"INSERT INTO {self._table} VALUES ('{kind}', {build_hex_literal(name)}, '{digest}',"
            f" {self.stored_row_counts.get(name, 0)})"
            for (kind, name), digest in digests.items()
        ]
        self._connection.execute(";".join(["BEGIN", f"DELETE FROM {self._table}", *entries, "COMMIT"]))

    def save_checkpoint(self, table: str, count: int) -> None:
        where = f"kind = 'TABLE' AND name = {build_hex_literal(table)}"
        self._connection.execute(f"UPDATE {self._table} SET stored_rows = {count} WHERE {where}")

    def drop_table(self) -> None:
        self._connection.execute(f"DROP TABLE {self._table}")


class DatabaseLoader:
    """Loads a source database into the cluster.

    With `skip_unsupported`, stored programs that the cluster can't run are skipped instead of stopping the load.
    """

    def __init__(self, cluster: Cluster, source: SourceDatabase, skip_unsupported: bool = False) -> None:
        self._cluster, self._source, self._skip_unsupported = cluster, source, skip_unsupported
        self._definitions: DatabaseDefinitions = source.begin_snapshot()
        if not self._definitions.tables:
            raise ClusterError(f"the database {source.database} has no tables that this login can see")
        self._sizes = source.measure_sizes(self._definitions)
        self.expected_row_count = int(sum(size.rows for size in self._sizes.values()))
        self._report = LoadReport()

    def load_database(self, progress: Progress) -> LoadReport:
        """Create the tables and stored programs, copy and verify the rows, and then create the triggers."""
        cluster = self._cluster
        with closing(AdminConnections(cluster)) as connections, closing(Session(cluster, autocommit=True)) as session:
            journal = _Journal(connections.open_connection(cluster.placement.home), cluster.refresh_placement())
            session.variables.drop_inherited()
            session.execute("SET foreign_key_checks = 0, sql_mode = '', time_zone = '+00:00'")
            progress.start_step("Creating tables")
            self._check_no_name_conflicts(connections, journal)
            self._reconcile_previous_attempt(session, journal)
            existing_tables = set(cluster.refresh_placement().tables)
            triggers = self._create_definitions(session)
            with acquire_cluster_lock(cluster):
                self._load_tables(connections, journal, existing_tables, progress)
            progress.start_step("Creating triggers")
            for trigger in triggers:
                self._create_program(session, trigger)
            journal.drop_table()
        return self._report

    def _compute_digests(self) -> dict[tuple[str, str], str]:
        definitions = self._definitions
        texts = {("TABLE", name): table.definition for name, table in definitions.tables.items()}
        texts |= {
            (program.kind, program.name): program.sql for program in (*definitions.programs, *definitions.triggers)
        }
        return {entry: hashlib.sha256(text.encode()).hexdigest() for entry, text in texts.items()}

    def _check_no_name_conflicts(self, connections: AdminConnections, journal: _Journal) -> None:
        placement, source, token = self._cluster.placement, self._source, generate_token()
        acquire_named_lock(source.connection, token, 0)  # Only the same server can see it, under any address.
        existing = _list_objects(placement)
        for datanode in placement.datanodes:
            with connections.acquire(datanode) as connection:
                if source.database == placement.name and find_lock_holder(connection, token):
                    raise ClusterError(
                        f"the source is the cluster's own database {placement.name} on datanode {datanode};"
                        " give the cluster another `name`"
                    )
                existing |= {
                    ("TABLE", name)
                    for (name,) in connection.execute(f"SHOW TABLES FROM {quote_ident(placement.name)}").rows
                }
        taken = set(map(_get_namespace_key, existing)) - set(map(_get_namespace_key, journal.digests))
        if conflicts := [name for kind, name in self._compute_digests() if _get_namespace_key((kind, name)) in taken]:
            raise ClusterError(
                f"the cluster already has {', '.join(conflicts)}; `load` overwrites nothing, so drop them first"
            )

    def _reconcile_previous_attempt(self, session: Session, journal: _Journal) -> None:
        """Drop the stored programs of an earlier attempt, and its tables too if any definition has changed."""
        digests, existing = (
            self._compute_digests(),
            set(map(_get_namespace_key, _list_objects(self._cluster.placement))),
        )
        for kind, name in journal.digests:
            if kind != "TABLE" and _get_namespace_key((kind, name)) in existing:
                session.execute(f"DROP {kind} IF EXISTS {quote_ident(name)}")
        if any(digests.get(entry) != digest for entry, digest in journal.digests.items() if entry[0] == "TABLE"):
            session.execute(f"DROP TABLE IF EXISTS {quote_idents(list(journal.stored_row_counts))}")
            self._report.recopied_tables += [name for name, count in journal.stored_row_counts.items() if count]
            journal.stored_row_counts = {}
        journal.record_objects(digests)

    def _create_definitions(self, session: Session) -> list[ProgramDefinition]:
        """Create the tables, views and routines, and return the triggers, which are created after the copy.

        Anything that the cluster does not support is thus detected before any row is copied.
        """
        definitions, cluster = self._definitions, self._cluster
        for name in sort_parents_first(definitions.tables, cluster.schema.tables):
            if name not in cluster.placement.tables:
                with _prefix_errors("table", name):
                    session.execute(build_create_table(definitions.tables[name], definitions.next_ids.get(name)))
            if name not in cluster.placement.tables:
                session.execute(f"DROP TABLE {quote_ident(name)}")
                raise ClusterError(
                    f"the datanodes would put the name {name} in lower case; give them the source's"
                    " lower_case_table_names, or rename the table"
                )
        self._report.skipped_objects += [
            f"view {name}: it refers to an object that does not exist" for name in definitions.invalid_views
        ]
        for program in definitions.programs:
            self._create_program(session, program)
        triggers = []
        for trigger in definitions.triggers:
            lexer = get_lexer(trigger.sql_mode)
            with self._handle_unsupported(trigger):
                ddl = parse_ddl(TokenStream(trigger.sql, lexer), cluster.placement.name)
                check_trigger(ddl, cluster.placement.tables[ddl.table or ""], lexer, cluster.placement)
                triggers.append(trigger)
        return triggers

    def _create_program(self, session: Session, program: ProgramDefinition) -> None:
        with self._handle_unsupported(program):
            session.execute(f"SET sql_mode = {format_system_variable(program.sql_mode)}")
            session.execute(program.sql)

    @contextmanager
    def _handle_unsupported(self, program: ProgramDefinition) -> Iterator[None]:
        try:
            with _prefix_errors(program.kind.lower(), program.name):
                yield
        except Error as error:
            # A view fails with a server error when a function that it calls was skipped.
            if not (
                isinstance(error, NotSupportedError) or (program.kind == "VIEW" and _is_missing_object_error(error))
            ):
                raise
            if not self._skip_unsupported:
                raise ClusterError(f"{get_error_message(error)}. With --skip-refused it is left behind") from None
            self._report.skipped_objects.append(get_error_message(error))

    def _load_tables(
        self, connections: AdminConnections, journal: _Journal, existing_tables: set[str], progress: Progress
    ) -> None:
        placement, source = self._cluster.placement, self._source
        check_no_interrupted_move(placement)
        tables = [placement.tables[name] for name in self._definitions.tables]
        for parent_key in (table.parent_foreign_key for table in tables):
            if parent_key and (value := source.find_orphan_value(parent_key)) is not None:
                raise ClusterError(
                    f"a row of {parent_key.table} has {parent_key.columns[0]} = {value!r},"
                    f" which {parent_key.parent} lacks, so it has no"
                    f" library; delete such rows from the source, or give {parent_key.table} a rule of its own"
                )
        for table in sorted(tables, key=lambda table: table.name not in source.locked_tables):
            self._load_table(connections, journal, table, table.name in existing_tables, progress)
            source.release_table(table.name)
            self._advance_id_counter(connections, table)

    def _load_table(
        self, connections: AdminConnections, journal: _Journal, table: Table, resumed: bool, progress: Progress
    ) -> None:
        name, loader = table.name, TableLoader(connections, table)
        reader, checkpoint = self._source.get_reader(name), partial(journal.save_checkpoint, name)
        reused = journal.stored_row_counts.get(name, 0) if resumed else 0
        if reused:
            progress.start_step(f"Resuming {name}")
            count = loader.copy_rows(reader, reused, progress.record_rows, checkpoint)
            if loader.find_mismatched_shards():
                self._report.recopied_tables.append(name)
                progress.row_count -= count
                checkpoint(reused := 0)
        if not reused:
            progress.start_step(f"Copying {name}")
            if resumed:
                loader.truncate_tables()
            loader.drop_deferrable_indexes(self._sizes[name].rows)
            count = loader.copy_rows(reader, 0, progress.record_rows, checkpoint)
            progress.start_step(f"Verifying {name}")
            if mismatched := loader.find_mismatched_shards():
                raise ClusterError(
                    f"the copy of {name} differs from the source in {mismatched[0]};"
                    " nothing else may write to the cluster during a load"
                )
        progress.start_step(f"Indexing {name}")
        loader.add_deferrable_indexes()
        self._report.row_counts[name] = count
        self._report.reused_row_count += reused

    def _advance_id_counter(self, connections: AdminConnections, table: Table) -> None:
        """Advance the id counter of `table` past every id in the source.

        The source's counter was read after its snapshot was taken, so it exceeds every id in the snapshot.
        """
        ids, shards = self._cluster.ids, self._cluster.placement.get_shards(table)
        next_id, column = self._definitions.next_ids.get(table.name), table.id_column
        if column and column.type.kind == "integer":
            if not column.auto_increment:  # The source has no counter for it.
                with connections.acquire_many(shard.datanode for shard in shards) as readers:
                    sources = ((readers[shard.datanode], shard.qualified_name) for shard in shards)
                    next_id = compute_next_id(ids, table, column, sources)
            ids.raise_floor(table, next_id or 1)
        elif next_id:
            (shard,) = shards
            with connections.acquire(shard.datanode) as connection:
                connection.execute(f"ALTER TABLE {shard.qualified_name} AUTO_INCREMENT = {next_id}")


def _list_objects(placement: Placement) -> set[tuple[str, str]]:
    objects = {("TABLE", name) for name in (*placement.tables, *placement.views)}
    objects |= {("TRIGGER", name) for table in placement.tables.values() for name, _ in table.triggers}
    return objects | {(kind, name) for kind, _, name in (routine.partition(" ") for routine in placement.routines)}


def _get_namespace_key(entry: tuple[str, str]) -> tuple[str, str]:
    """Return a key that is equal for two (kind, name) entries whose names would conflict."""
    kind, name = entry
    return ("TABLE", name) if kind in ("TABLE", "VIEW") else (kind, name.upper())


def _is_missing_object_error(error: Error) -> bool:
    return get_error_code(error) in (ER_SP_DOES_NOT_EXIST, *MISSING_OBJECT_CODES)


@contextmanager
def _prefix_errors(kind: str, name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (*error.args[:-1], f"{kind} {name}: {get_error_message(error)}")
        raise
