"""Runs the suite on temporary servers. `--tables` selects the layout of its tables."""

import importlib
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from sqlalchemy import Integer, Table, event

pytest.register_assert_rewrite("sqlalchemy.testing.assertions")

from sqlalchemy.testing.plugin import pytestplugin  # noqa: E402 (rewriting applies to later imports only)

from tests.support import LAYOUTS, Cluster, start_servers  # noqa: E402

ASSUME_KEY_ORDER = ("test_insertmanyvalues_returning",)


def pytest_addoption(parser, pluginmanager):
    parser.addoption(
        "--tables",
        choices=("single", "sharded", "pymysql"),
        default="single",
        help="all single; sharded where the key is an integer `id`; or, for comparison, on one server through PyMySQL",
    )
    pluginmanager.register(pytestplugin)


def pytest_configure(config):
    # SQLAlchemy looks for these hooks beside the dialect's own module.
    importlib.import_module("sqlalchemy.dialects.mysql.provision")
    stack = ExitStack()
    config.add_cleanup(stack.close)
    tables = config.option.tables
    servers = [stack.enter_context(server) for server in start_servers(1 if tables == "pymysql" else 2)]
    if tables == "pymysql":
        for database in ("test", "test_schema", "test_schema_2"):
            servers[0].run(f"CREATE DATABASE IF NOT EXISTS {database}")
        config.option.dburi = [servers[0].engine_url("test")]
        return
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    cluster = Cluster(directory, servers, {"by_id": LAYOUTS["one_each"]}, {}, None, name="test")
    config.option.dburi = [cluster.engine_url]
    if tables == "sharded":
        event.listen(Table, "before_create", lambda table, *_, **__: _register_layout(cluster, table))


def pytest_runtest_setup(item):
    tables, callspec = item.config.option.tables, getattr(item, "callspec", None)
    # Some tests use a second database without declaring the `schemas` requirement.
    if tables != "pymysql" and callspec and _uses_second_database(item, callspec.params):
        pytest.skip("needs a second database")
    if tables == "sharded" and item.originalname in ASSUME_KEY_ORDER:
        pytest.skip("expects a SELECT without ORDER BY to return rows in key order")


def _uses_second_database(item, parameters):
    return parameters.get("use_schema_fixture") or (item.originalname == "test_metadata" and parameters["use_schema"])


def _register_layout(cluster, table):
    """Write the layout of `table` to the schema file as it is created, since the suite reuses table names."""
    has_integer_id = [(column.name, isinstance(column.type, Integer)) for column in table.primary_key] == [("id", True)]
    layout = {"rule": "by_id", "key": "id"} if has_integer_id else "single"
    if cluster.schema["tables"].get(str(table.name), "single") != layout:
        cluster.schema["tables"][str(table.name)] = layout
        cluster.save()
