import secrets

import pytest
from click.testing import CliRunner

from shardsql.admin.inspection.verify import verify_cluster
from shardsql.cli import main
from shardsql.cluster.cluster import open_cluster
from tests.integration.admin.migration import school

RULES = {"main": {"function": "routing_table", "libraries": ["dn1", "dn2", "dn1"]}}


class SourceDatabase:
    """An unsharded database with a unique name."""

    def __init__(self, server):
        self.server, self.name = server, f"Old{secrets.token_hex(4)}"
        self.url = f"{server.url}/{self.name}"

    def connect(self):
        return self.server.connect(self.name)

    def run(self, *statements):
        with self.connect() as connection, connection.cursor() as cursor:
            for sql in statements:
                cursor.execute(sql)


@pytest.fixture
def source(reference):
    database = SourceDatabase(reference)
    reference.run(f"CREATE DATABASE {database.name}")
    return database


@pytest.fixture(scope="package")
def school_source(reference):
    """Return an unsharded copy of the school database. Tests must not modify it."""
    database = SourceDatabase(reference)
    school.create_database(reference, database.name)
    with database.connect() as connection:
        database.answers = school.fetch_results(connection)
    return database


def assert_matches_school(cluster, school_source):
    connection = cluster.connect(autocommit=True)
    assert school.fetch_results(connection) == school_source.answers
    school.assert_counters_and_triggers(connection)
    assert verify_cluster(open_cluster(cluster.path)).problems == []


def invoke_cli(cluster, *arguments, stdin=None):
    """Invoke the CLI on `cluster` in this process, which is much faster than a subprocess."""
    return CliRunner().invoke(
        main, ["--schema", str(cluster.path), *map(str, arguments)], stdin, catch_exceptions=False
    )


def assert_success(result):
    assert result.exit_code == 0, result.stderr
    return result.stdout
