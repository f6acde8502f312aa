"""The shop's cases, through the proxy."""

import pytest

from tests.integration.proxy.running import USERS, ProxyProcess
from tests.support import shop


@pytest.fixture(scope="module")
def connections(make_module_cluster):
    cluster = make_module_cluster(shop.build_rules("modulo"), shop.TABLES, proxy={"users": USERS})
    with ProxyProcess(cluster.path) as proxy, proxy.connect(autocommit=False) as proxied:
        connections = cluster.reference(), proxied
        for connection in connections:
            shop.load_data(connection)
        yield connections


@pytest.mark.parametrize("case", shop.CASES, ids=lambda case: case["name"])
def test_same_as_one_server(connections, case):
    shop.check_case(*connections, case)
