"""Read-only access to an unsharded database that is loaded into the cluster."""

import re
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote

from shardsql.admin.inspection.table_sizes import Size, count_table_rows
from shardsql.cluster.database_definitions import DatabaseDefinitions
from shardsql.cluster.introspection import list_table_types, read_definitions
from shardsql.config.urls import UrlError, parse_url
from shardsql.errors import ClusterError, SchemaError
from shardsql.metadata.catalog import ForeignKey, quote_ident
from shardsql.metadata.schema import Address, Driver, Timeouts
from shardsql.relocation.bulk_io import COPY_SETTINGS
from shardsql.sql.orphan_queries import build_orphan_query
from shardsql.transport.connection import ServerConnection

_URL = re.compile(r"(\w+://[^/?#]*)/([^/?#]+)(\?.*)?")
_SETTINGS = {**COPY_SETTINGS, "wait_timeout": "604800"}
_MAX_COUNTED_ROWS = 100_000
"""A server's statistics lag behind its rows, so tables up to this size are counted."""
_NON_INNODB_TABLES_QUERY = """
SELECT table_name FROM information_schema.tables
WHERE table_schema = DATABASE() AND table_type = 'BASE TABLE' AND engine <> 'InnoDB'
"""
_STATISTICS_QUERY = """
SELECT table_name, table_rows, data_length + index_length FROM information_schema.tables WHERE table_schema = DATABASE()
"""


def parse_source_url(url: str) -> tuple[Address, str]:
    """Return the server address and the database in `url`. No error quotes the URL, which may contain a password."""
    parts = _URL.fullmatch(url.strip())
    if parts is None:
        raise SchemaError("--from: expected mysql://user:password@host:port/database")
    try:
        return parse_url(parts[1] + (parts[3] or ""), Path.cwd()), unquote(parts[2])
    except UrlError as error:
        raise SchemaError(f"--from: {error}") from None


class SourceDatabase(ExitStack):
    """The connections to the database at `url`, which are closed on exit."""

    def __init__(self, url: str, driver: Driver = "pymysql") -> None:
        super().__init__()
        self.address, self.database = parse_source_url(url)
        self._driver = driver
        self.connection = self._open_connection()
        self.database = self.connection.execute("SELECT DATABASE()").value  # The server may keep it in lower case.
        self.locked_tables: set[str] = set()
        """Tables whose engine has no snapshots. Their writers are blocked until they are released."""
        self._lock_connection = self.connection

    def _open_connection(self) -> ServerConnection:
        connection = ServerConnection("--from", self.address, Timeouts(), self.database, driver=self._driver)
        self.callback(connection.close)
        connection.execute("SET " + ", ".join(f"{name} = {value}" for name, value in _SETTINGS.items()))
        return connection

    def begin_snapshot(self) -> DatabaseDefinitions:
        """Start the snapshot that all later reads use, and return the database's definitions.

        DDL on the tables is blocked until the source is closed.
        """
        self.locked_tables = {name for (name,) in self.connection.execute(_NON_INNODB_TABLES_QUERY).rows}
        if self.locked_tables:
            self._lock_connection = self._open_connection()
            self._lock_connection.execute(
                "LOCK TABLES " + ", ".join(f"{quote_ident(name)} READ" for name in sorted(self.locked_tables))
            )
        listed = list_table_types(self.connection)
        self.connection.execute(
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION READ ONLY, WITH CONSISTENT SNAPSHOT"
        )
        for name in (name for name, kind in listed.items() if kind == "BASE TABLE" and name not in self.locked_tables):
            self.connection.execute(f"SELECT 1 FROM {quote_ident(name)} LIMIT 1")
        definitions = read_definitions(self.connection, self.database)
        if list_table_types(self.connection) != listed:
            raise ClusterError(f"tables of {self.database} were made or dropped while they were being read; try again")
        return definitions

    def get_reader(self, table: str) -> ServerConnection:
        """Return the connection on which to read `table`.

        For a locked table, any connection but the lock's holder would queue behind the blocked writers.
        """
        return self._lock_connection if table in self.locked_tables else self.connection

    def release_table(self, table: str) -> None:
        """Mark `table` as copied, and unlock the locked tables once it was the last of them."""
        if self.locked_tables == {table}:
            self._lock_connection.execute("UNLOCK TABLES")
        self.locked_tables.discard(table)

    def measure_sizes(self, definitions: DatabaseDefinitions) -> dict[str, Size]:
        sizes = {}
        for name, rows, size in self.connection.execute(_STATISTICS_QUERY).rows:
            if name in definitions.tables:
                sizes[name] = Size(rows if (rows or 0) > _MAX_COUNTED_ROWS else self._count_rows(name), int(size or 0))
        return sizes

    def _count_rows(self, table: str) -> int:
        return count_table_rows(self.get_reader(table), quote_ident(table), _MAX_COUNTED_ROWS + 1)

    def find_orphan_value(self, key: ForeignKey) -> object:
        """Return a value of the single-column foreign `key` that has no parent row, or None."""
        rows = self.connection.execute(build_orphan_query(key.table, key)).rows
        return rows[0][0] if rows else None

    def estimate_null_fraction(self, table: str, column: str) -> float:
        subquery = f"SELECT {quote_ident(column)} AS c FROM {quote_ident(table)} USE INDEX () LIMIT {_MAX_COUNTED_ROWS}"
        return float(self.connection.execute(f"SELECT AVG(c IS NULL) FROM ({subquery}) t").value or 0)
