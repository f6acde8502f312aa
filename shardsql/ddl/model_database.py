"""The model: a database on the home datanode with every table's definition and no rows.

DDL runs there first, so a server parses it, names its constraints and finds its errors. Reflection reads it too.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.introspection import describe_table, read_table_definition
from shardsql.cluster.pool import Settings
from shardsql.errors import Error, build_unsupported_error
from shardsql.metadata.catalog import Table, View, quote_ident
from shardsql.sql.ddl_parser import strip_database_qualifier
from shardsql.sql.table_definitions import DEFAULT_LEXER, extract_view_query
from shardsql.sql.token_stream import TokenStream
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result

DEFINITION_SETTINGS: Settings = {"sql_mode": "''", "foreign_key_checks": "0"}


class ModelDatabase:
    """Executes statements on the model database, and reads definitions from it."""

    def __init__(self, cluster: Cluster, connection: ServerConnection) -> None:
        self.cluster, self.connection, self.database = cluster, connection, cluster.placement.model_database
        self.next_ids: dict[str, int] = {}
        """The AUTO_INCREMENT option of each table that has been read and has one."""

    def execute(self, sql: str, settings: Settings = DEFINITION_SETTINGS) -> Result:
        self.connection.execute(f"USE {quote_ident(self.database)}")
        self.cluster.pool.apply_settings(self.connection, settings)
        return self.connection.execute(sql)

    @contextmanager
    def use_temporary_tables(self, definitions: list[str]) -> Iterator[None]:
        """Create empty copies of a session's temporary tables from `definitions`, and drop them on exit."""
        for definition in definitions:
            self.execute(definition)
        try:
            yield
        finally:
            for tokens in (TokenStream(definition, DEFAULT_LEXER) for definition in definitions):
                tokens.expect("CREATE", "TEMPORARY", "TABLE")
                self.execute(f"DROP TEMPORARY TABLE {quote_ident(tokens.read_name())}")

    def list_tables_and_views(self) -> tuple[set[str], set[str]]:
        """Return the names of the model's tables, and the names of its views."""
        rows = self.execute("SHOW FULL TABLES").rows
        views = {name for name, kind in rows if kind == "VIEW"}
        return {name for name, _ in rows} - views, views

    def read_table(self, name: str) -> Table:
        definition = read_table_definition(self.execute, quote_ident(name))
        for key, database in definition.parse_foreign_keys(name):
            if database is not None:
                raise build_unsupported_error(
                    f"the foreign key {key.name} into another database", "keep both tables in the cluster"
                )
        if definition.next_id:
            self.next_ids[name] = definition.next_id
        table = describe_table(self.connection.execute, quote_ident(name), name)
        return replace(
            table,
            triggers=tuple((trigger, self.read_program("TRIGGER", trigger)) for trigger in self._list_triggers(name)),
        )

    def _list_triggers(self, table: str) -> list[str]:
        return [row[0] for row in self.execute("SHOW TRIGGERS").rows if row[2] == table]

    def read_view(self, name: str) -> View:
        definition = self._make_portable(self.execute(f"SHOW CREATE VIEW {quote_ident(name)}").rows[0][1])
        return View(name, extract_view_query(definition), definition.replace("CREATE ", "CREATE OR REPLACE ", 1))

    def read_program(self, kind: str, name: str) -> str:
        """Return the portable CREATE statement of the trigger, function or procedure `name`."""
        return self._make_portable(self.execute(f"SHOW CREATE {kind} {quote_ident(name)}").rows[0][2])

    def list_routines(self) -> set[str]:
        listing = "SELECT routine_type, routine_name FROM information_schema.routines WHERE routine_schema = DATABASE()"
        return {f"{kind} {name.upper()}" for kind, name in self.execute(listing).rows}

    def _make_portable(self, definition: str) -> str:
        """Remove from `definition` the model database's name, and the definer, who may not exist on other datanodes."""
        return re.sub(
            r" DEFINER=`[^`]*`@`[^`]*`",
            "",
            strip_database_qualifier(TokenStream(definition, DEFAULT_LEXER), self.database),
            count=1,
        )

    def restore_catalog(
        self, tables: Mapping[str, Table], views: Mapping[str, View], routines: Mapping[str, str]
    ) -> None:
        """Restore the model to `tables`, `views` and `routines`, after DDL that was rejected or interrupted."""
        present, present_views = self.list_tables_and_views()
        for name in present_views - set(views):
            self.execute(f"DROP VIEW {quote_ident(name)}")
        for name in present:
            if name in tables and self._has_same_definition(tables[name]):
                continue
            self.execute(f"DROP TABLE {quote_ident(name)}")
        present, _ = self.list_tables_and_views()
        for table in (table for name, table in tables.items() if name not in present and not table.owner):
            for sql in (table.definition, *(sql for _, sql in table.triggers)):
                self.execute(sql)
        self._restore_routines(routines)
        for view in sorted(views.values(), key=lambda view: view.definition_version):
            if view.name not in present_views or self.read_view(view.name).definition != view.definition:
                with suppress(Error):  # A view can outlive the tables that it reads.
                    self.execute(view.definition)

    def _has_same_definition(self, table: Table) -> bool:
        definition = read_table_definition(self.execute, quote_ident(table.name)).build_create_statement(table.name)
        triggers = tuple((name, self.read_program("TRIGGER", name)) for name in self._list_triggers(table.name))
        return (definition, triggers) == (table.definition, table.triggers)

    def _restore_routines(self, routines: Mapping[str, str]) -> None:
        missing = dict(routines)
        for routine in self.list_routines():
            kind, _, name = routine.partition(" ")
            if routines.get(routine) == self.read_program(kind, name):
                del missing[routine]
            else:
                self.execute(f"DROP {kind} {quote_ident(name)}")
        for sql in missing.values():
            self.execute(sql)
