"""shardsql's pytest plugin.

pytest loads it for every project in the environment, so it is outside the shardsql package, which it imports only when
a test needs it.
"""

# Some versions of pytest evaluate a fixture's annotations, whose names are not imported here.
from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from shardsql.testing import ThrowawayCluster

_CLUSTER_KEY: pytest.StashKey[ThrowawayCluster] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    help_text = "make a statement that asks every library an error, unless it is marked as planned"
    parser.getgroup("shardsql").addoption("--shardsql-forbid-scatter", action="store_true", help=help_text)
    parser.addini("shardsql_forbid_scatter", help_text, type="bool")
    parser.addini("shardsql_schema", "the schema file to give a throwaway cluster, relative to the rootdir")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Create the throwaway cluster before any conftest.py is imported, if `shardsql_schema` is set.

    A conftest.py that imports the application may connect, and must not reach the real servers.
    """
    if early_config.getini("shardsql_schema"):
        from shardsql import SchemaError

        try:
            _get_cluster(early_config)
        except SchemaError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "forbid_scatter: an unplanned scatter in this test is an error")
    config.addinivalue_line("markers", "allow_scatter: this test may scatter, whatever the default")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Forbid scatters during the test's body, if so configured. Fixtures are exempt, to load and delete data."""
    if not _is_scatter_forbidden(item):
        return (yield)
    from shardsql.testing import forbid_scatter

    with forbid_scatter():
        return (yield)


@pytest.fixture(scope="session")
def shardsql_cluster(pytestconfig: pytest.Config) -> ThrowawayCluster:
    """The schema file's rules and tables on embedded datanodes, which last until pytest ends."""
    return _get_cluster(pytestconfig)


@pytest.fixture
def shardsql_engine(shardsql_cluster: ThrowawayCluster) -> Iterator[Engine]:
    """An engine on the throwaway cluster. After the test, the tables stay and their rows are deleted."""
    from sqlalchemy import event

    import shardsql

    engine, connections = shardsql.create_engine(shardsql_cluster.path), []
    event.listen(engine, "connect", lambda connection, _: connections.append(connection))
    yield engine
    # A transaction that the test left open would hold its rows' locks.
    for connection in connections:
        if connection.open:
            connection.rollback()
    engine.dispose()
    shardsql_cluster.delete_rows()


def _get_cluster(config: pytest.Config) -> ThrowawayCluster:
    if _CLUSTER_KEY not in config.stash:
        from shardsql.testing import ThrowawayCluster

        config.stash[_CLUSTER_KEY] = ThrowawayCluster(
            config.rootpath / (config.getini("shardsql_schema") or "schema.yaml")
        )
        config.add_cleanup(config.stash[_CLUSTER_KEY].close)
    return config.stash[_CLUSTER_KEY]


def _is_scatter_forbidden(item: pytest.Item) -> bool:
    """Return whether `item` forbids scatters.

    The marker nearest to the test takes precedence over the configuration.
    """
    for marker in item.iter_markers():
        if marker.name in ("forbid_scatter", "allow_scatter"):
            return marker.name == "forbid_scatter"
    return bool(item.config.getoption("shardsql_forbid_scatter") or item.config.getini("shardsql_forbid_scatter"))
