"""A schema file over test servers, and inspection of the stored data that bypasses the router."""

import copy
import os
import secrets
import subprocess
import sys
from contextlib import suppress

import pymysql
import yaml

import shardsql
from tests.support.server import query

LAYOUTS = {
    "modulo": {"function": "routing_table", "libraries": ["dn1", "dn2", "dn1", "dn2"]},
    "hundred": {"function": "routing_table", "libraries": {"0-49": "dn1", "50-99": "dn2"}},
    "one_each": {"function": "routing_table", "libraries": ["dn1", "dn2"]},
    "hash": {"function": "hash_mod", "libraries": ["dn2", "dn1", "dn2"]},
    "ring": {"function": "consistent_hash", "libraries": {"0-1": "dn1", "2-4": "dn2"}},
    "runs": {"function": "partition_by_long", "count": [1, 2], "length": [5, 3], "libraries": ["dn2", "dn1", "dn2"]},
    "range": {"function": "range", "bounds": [5, 20, 100], "libraries": ["dn1", "dn2", "dn2", "dn1"]},
}
"""Rules over two datanodes. Each takes integer keys."""


class Cluster:
    """A test cluster with a unique name, so clusters can share servers.

    To change its file, edit `schema` and call `save`.
    """

    def __init__(self, directory, servers, rules, tables, get_reference, **settings):
        self.servers = list(servers)
        self.path = directory / "schema.yaml"
        self.engine_url = f"mysql+shardsql:///{self.path}"
        datanodes = {f"dn{number}": server.url for number, server in enumerate(self.servers, start=1)}
        schema = {"name": f"test{secrets.token_hex(4)}", "datanodes": datanodes, "rules": rules, "tables": tables}
        if driver := os.environ.get("SHARDSQL_DRIVER"):
            schema["driver"] = driver
        self.schema = copy.deepcopy(schema | settings)
        self.name = self.schema["name"]
        self._get_reference = get_reference
        self._reference_server = None
        self._connections = []
        self.save()

    def save(self):
        self.path.write_text(yaml.dump(self.schema, Dumper=_DumperWithoutAliases, sort_keys=False))

    def connect(self, **options):
        return self._track_connection(shardsql.connect(self.path, **options))

    def reference(self, autocommit=False):
        """Connect with PyMySQL to an initially empty, unsharded database that has the cluster's name."""
        return self._track_connection(self._ensure_reference_database().connect(self.name, autocommit=autocommit))

    @property
    def reference_url(self):
        """The SQLAlchemy URL of the reference database."""
        return self._ensure_reference_database().engine_url(self.name)

    def cli(self, *arguments, input=None):  # noqa: A002 (subprocess's name for it)
        """Run the command line on this cluster, and return the CompletedProcess whatever its exit status."""
        return subprocess.run(
            [sys.executable, "-m", "shardsql", *map(str, arguments)],
            env=os.environ | {"SHARDSQL_SCHEMA": str(self.path)},
            input=input or "",
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )

    def databases(self, server):
        """Return the names of the cluster's physical databases on `server`."""
        names = (name for (name,) in server.run("SHOW DATABASES"))
        return [name for name in names if name == self.name or name.startswith(f"{self.name}__")]

    def count_stored_rows(self, table):
        """Return the number of rows of `table` that each server stores."""
        return [self._count_rows_on(server, table) for server in self.servers]

    def close(self):
        """Close the tracked connections. Databases are deleted with their servers, which is faster than DROP."""
        while self._connections:
            with suppress(pymysql.Error):  # The test may have closed it, or killed its server.
                self._connections.pop().close()

    def _count_rows_on(self, server, table):
        with server.connect() as connection:
            schema_rows = query(
                connection, "SELECT table_schema FROM information_schema.tables WHERE table_name = %s", [table]
            )
            databases = set(self.databases(server)).intersection(database for (database,) in schema_rows)
            quoted = table.replace("`", "``")
            return sum(
                query(connection, f"SELECT COUNT(*) FROM `{database}`.`{quoted}`")[0][0] for database in databases
            )

    def _ensure_reference_database(self):
        if self._reference_server is None:
            self._reference_server = self._get_reference()
            self._reference_server.run(f"CREATE DATABASE `{self.name}`")
        return self._reference_server

    def _track_connection(self, connection):
        self._connections.append(connection)
        return connection


class _DumperWithoutAliases(yaml.SafeDumper):
    def ignore_aliases(self, data):
        return True
