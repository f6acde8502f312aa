"""Fixtures. No server starts until a test needs it, and SHARDSQL_SERVER chooses the kind."""

import math
import signal
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import Cluster, Server, start_servers  # noqa: E402 (rewriting applies to later imports only)

# Longest first. Whole packages are ordered, since leaving one tears down the servers of its package fixtures.
_SLOWEST_PACKAGES = ("cluster/replication", "cluster", "transaction", "relocation", "execute", "cli", "admin", "proxy")


def pytest_configure():
    # A shell starts a background job with SIGINT ignored. Child processes would inherit that, and miss a test's Ctrl-C.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, start the slowest packages first, so that the workers finish at about the same time."""

    def get_rank(item):
        prefixes = (f"tests/integration/{package}/" for package in _SLOWEST_PACKAGES)
        return next((rank for rank, prefix in enumerate(prefixes) if item.nodeid.startswith(prefix)), math.inf)

    if hasattr(config, "workerinput"):
        items.sort(key=get_rank)


@pytest.fixture(scope="session")
def _shared_servers():
    """Yield a function that returns `count` servers for a `role`. They start lazily and last the session."""
    started = {}

    def get_servers(role, count):
        if role not in started:
            started[role] = [stack.enter_context(server) for server in start_servers(count)]
        return started[role]

    with ExitStack() as stack:
        yield get_servers


@pytest.fixture(scope="session")
def reference(_shared_servers):
    """Return the unsharded server that provides the expected result of every comparison."""
    return _shared_servers("reference", 1)[0]


@pytest.fixture(scope="session")
def datanodes(_shared_servers):
    """Return two servers that all tests share. A test that kills or reconfigures one uses `make_server` instead."""
    return _shared_servers("datanodes", 2)


@pytest.fixture
def _require_innodb_foreign_keys(reference):
    """Skip the test if the reference server accepts orphan rows, as MySQL 9.6's own foreign key checks can."""
    if reference.run("SHOW VARIABLES LIKE 'innodb_native_foreign_keys'") == [("innodb_native_foreign_keys", "OFF")]:
        pytest.skip("the reference server needs innodb_native_foreign_keys=ON")


@pytest.fixture
def make_server():
    """Yield `make_server(*flags, durable=False)`, which starts a server for this test only."""
    with ExitStack() as stack:
        yield lambda *flags, durable=False: stack.enter_context(Server(*flags, durable=durable))


def _yield_cluster_factory(_shared_servers, tmp_path_factory):
    """Yield `make_cluster(rules, tables, servers=None, **settings)`. `settings` are top-level keys of schema.yaml."""

    def create_cluster(rules, tables, servers=None, **settings):
        cluster = Cluster(
            tmp_path_factory.mktemp("cluster"),
            _shared_servers("datanodes", 2) if servers is None else servers,
            rules,
            tables,
            lambda: _shared_servers("reference", 1)[0],
            **settings,
        )
        stack.callback(cluster.close)
        return cluster

    with ExitStack() as stack:
        yield create_cluster


@pytest.fixture
def make_cluster(_shared_servers, tmp_path_factory):
    yield from _yield_cluster_factory(_shared_servers, tmp_path_factory)


@pytest.fixture(scope="module")
def make_module_cluster(_shared_servers, tmp_path_factory):
    yield from _yield_cluster_factory(_shared_servers, tmp_path_factory)
