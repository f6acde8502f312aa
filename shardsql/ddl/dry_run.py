"""A dry run of an ALTER on copies of a table's rows, to check that it will succeed in every library.

Writes to the table are blocked meanwhile, so the result stays valid. Rows are read with locks, to wait for a branch
that is decided but still prepared, which may hold no guard.
"""

from collections import defaultdict

from shardsql.cluster.bootstrap import build_create_database
from shardsql.cluster.introspection import read_create_statement
from shardsql.cluster.pool import Settings
from shardsql.ddl.index_backfill import IndexBuilder
from shardsql.ddl.model_database import DEFINITION_SETTINGS
from shardsql.ddl.preparation import DdlPreparation
from shardsql.error_codes import ER_NO_REFERENCED_ROW_2
from shardsql.errors import build_unsupported_error
from shardsql.execute.context import ExecutionContext
from shardsql.execute.write.row_batch import build_foreign_key_error
from shardsql.metadata.catalog import Column, ForeignKey, Table, quote_ident
from shardsql.metadata.placement import DdlStep, Placement, Shard
from shardsql.relocation.column_mapping import ColumnMapping
from shardsql.sql.orphan_queries import build_orphan_query
from shardsql.sql.table_definitions import parse_definition
from shardsql.transport.connection import ServerConnection
from shardsql.transport.waiting import map_in_parallel

_COPY_SETTINGS: Settings = {"sql_mode": "'NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES'", "foreign_key_checks": "0"}
_ROWS_PER_COPY = 50_000
"""The row count up to which small libraries share a copy, since creating one costs more than loading it."""


def _get_dry_run_database(placement: Placement) -> str:
    return f"{placement.name}__trial"


def build_cleanup_step(placement: Placement) -> DdlStep:
    """Build the step that drops the dry run's database on every datanode."""
    return DdlStep(
        placement.broadcast_libraries, f"DROP DATABASE IF EXISTS {quote_ident(_get_dry_run_database(placement))}"
    )


class AlterDryRun:
    """Executes the ALTER statement `sql` on copies of the table `old`."""

    def __init__(self, preparation: DdlPreparation, old: Table, new: Table, sql: str) -> None:
        self.old, self.new = old, new
        self._preparation, self._sql, self._cluster = preparation, sql, preparation.executor.cluster
        self._copy_table = f"{quote_ident(_get_dry_run_database(preparation.old_placement))}.{quote_ident(old.name)}"

    def compute_definition(self) -> str:
        """Return the definition that the libraries will have after their ALTER, which lacks the foreign key clauses.

        It runs on every datanode that has the table, since one's configuration may reject what the others accept.
        """

        def alter_empty_copy(datanode: str) -> str:
            with self._preparation.executor.acquire_connection(datanode) as connection:
                self._create_copy(connection)
                self._alter_copy(connection)
                return read_create_statement(connection.execute, self._copy_table)

        placement = self._preparation.old_placement
        datanodes = [placement.home, *(library.datanode for library in placement.get_libraries(self.old))]
        return map_in_parallel(alter_empty_copy, list(dict.fromkeys(datanodes)))[0]

    def check_one_row(self, shard: Shard) -> None:
        with self._preparation.executor.acquire_connection(shard.datanode) as connection:
            self._create_copy(connection)
            self._copy_rows(connection, shard, "LIMIT 1")
            self._alter_copy(connection)

    def check_all_rows(self, shards: list[Shard], builder: IndexBuilder, may_lose_rows: bool) -> None:
        """Execute the ALTER on copies of all `shards`.

        New global indexes are built from the altered copies, which have the values that the table will have.
        """
        old, placement = self.old, self._preparation.old_placement
        key_columns = self._get_key_columns(may_lose_rows)
        # A child's entries come from a join inside its library, and exact text may repeat that the collation equates.
        copy_separately = (builder.indexes and old.parent_foreign_key) or (
            old.rule and placement.rules[old.rule].exact_text
        )
        by_datanode: defaultdict[str, list[Shard]] = defaultdict(list)
        for shard in shards:
            by_datanode[shard.datanode].append(shard)

        def check_datanode(datanode: str) -> int:
            pending, max_id = by_datanode[datanode], 0
            with self._preparation.executor.acquire_connection(datanode) as connection:
                while pending:
                    self._create_copy(connection)
                    row_count = self._copy_rows(connection, shard := pending.pop())
                    while pending and not copy_separately and row_count < _ROWS_PER_COPY:
                        row_count += self._copy_rows(connection, pending.pop())
                    self._alter_and_verify(connection, key_columns)
                    builder.index_rows(connection, shard.library, self._copy_table)
                    max_id = max(max_id, self._get_max_new_id(connection))
            return max_id

        if max_id := max(map_in_parallel(check_datanode, list(by_datanode))):
            self._preparation.id_floors[old.name] = max_id + 1

    def _create_copy(self, connection: ServerConnection) -> None:
        placement = self._preparation.old_placement
        self._cluster.pool.apply_settings(connection, _COPY_SETTINGS)
        connection.execute(build_create_database(placement, _get_dry_run_database(placement)))
        connection.execute(f"USE {quote_ident(_get_dry_run_database(placement))}")
        connection.execute(f"DROP TABLE IF EXISTS {self._copy_table}")
        connection.execute(parse_definition(self.old.definition).build_create_statement(self.old.name, []))

    def _copy_rows(self, connection: ServerConnection, shard: Shard, limit: str = "") -> int:
        target = Shard(shard.datanode, _get_dry_run_database(self._preparation.old_placement), self.old.name)
        from_clause = f"FROM {shard.qualified_name} {limit} LOCK IN SHARE MODE"
        return connection.execute(ColumnMapping(self.old, [target]).build_insert_select(target, from_clause)).rowcount

    def _alter_copy(self, connection: ServerConnection) -> None:
        if self._sql:
            self._cluster.pool.apply_settings(connection, self._preparation.settings)
            connection.execute(self._sql)
        self._cluster.pool.apply_settings(connection, DEFINITION_SETTINGS)

    def _get_key_columns(self, may_lose_rows: bool) -> list[str]:
        """Return the columns whose values the router depends on, and that the ALTER must therefore not change."""
        old, new, placement = self.old, self.new, self._preparation.old_placement
        names = [*index.columns for index in new.indexes if index.table in placement.tables]
        names += [*key.parent_columns for key in placement.references[old.name] if not key.server_enforced]
        if names or not may_lose_rows:
            names += [*key.columns for key in new.foreign_keys if not key.server_enforced]
            names += [column.name for column in (new.key_column, new.split_key, new.id_column) if column]
        return [
            name
            for name in dict.fromkeys(names)
            if name.lower() in old.column_positions and name.lower() in new.column_positions
        ]

    def _alter_and_verify(self, connection: ServerConnection, key_columns: list[str]) -> None:
        before = self._compute_checksum(connection, self.old, key_columns)
        self._alter_copy(connection)
        if self._compute_checksum(connection, self.new, key_columns) != before:
            raise build_unsupported_error(
                f"an ALTER that changes or removes values of {self.old.name} ({', '.join(key_columns)}),"
                " by which the router finds and checks rows",
                "change the rows with UPDATE or DELETE first",
            )

    def _compute_checksum(self, connection: ServerConnection, table: Table, names: list[str]) -> object:
        values = ", ".join(f"IFNULL(HEX({_build_canonical_value(table.get_column(name))}), 'null')" for name in names)
        return (
            connection.execute(f"SELECT SUM(CRC32(CONCAT_WS(',', {values}))) FROM {self._copy_table}").value
            if names
            else None
        )

    def _get_max_new_id(self, connection: ServerConnection) -> int:
        column = self.new.id_column
        if column is None or column.type.kind != "integer" or column == self.old.id_column:
            return 0
        return int(connection.execute(f"SELECT MAX({quote_ident(column.name)}) FROM {self._copy_table}").value or 0)


def _build_canonical_value(column: Column) -> str:
    """Build SQL for the value of `column` in a form that a wider type or another character set does not change."""
    name, kind = quote_ident(column.name), column.type.kind
    if kind in ("binary", "bit", "integer"):
        return name
    return f"CAST({name} AS DATETIME(6))" if kind == "datetime" else f"RTRIM(CONVERT({name} USING utf8mb4))"


def check_foreign_key(context: ExecutionContext, old: Table, new: Table, key: ForeignKey) -> None:
    """Raise error 1452 if existing rows of `old` would violate the new foreign `key`."""
    if added := [name for name in key.columns if name.lower() not in old.column_positions]:
        starts_null = any(" DEFAULT NULL" in parse_definition(new.definition).get_column_text(name) for name in added)
        if starts_null and set(old.column_positions) <= set(
            new.column_positions
        ):  # Otherwise it may be an old column renamed.
            return
        raise build_unsupported_error(
            f"adding the column {added[0]} and its foreign key to a non-empty table at once", "use two statements"
        )
    if context.execute(build_orphan_query(old.name, key, lock_rows=True)).rows:
        raise build_foreign_key_error(context, key, ER_NO_REFERENCED_ROW_2)
