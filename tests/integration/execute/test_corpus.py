"""The shop's cases through the driver, with and without fast paths. SHARDSQL_LAYOUTS=all runs them in every layout."""

import os

import pytest

from shardsql.execute.fast_path import FastPathBuilder
from tests.support import LAYOUTS, shop


@pytest.fixture(scope="module", params=["fast_paths", "no_fast_paths"])
def fast_path_mode(request):
    """Disable the fast paths in the second run, since they hide the general path for the simplest statements."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "no_fast_paths":
            patch.setattr(FastPathBuilder, "build_fast_path", lambda *_: None)
        yield request.param


@pytest.fixture(scope="module", params=list(LAYOUTS) if os.environ.get("SHARDSQL_LAYOUTS") == "all" else ["modulo"])
def connections(request, make_module_cluster, fast_path_mode):
    """Connect to a new cluster for each mode and layout, so that no cached plan is shared between them."""
    cluster = make_module_cluster(shop.build_rules(request.param), shop.TABLES)
    connections = cluster.reference(), cluster.connect()
    for connection in connections:
        shop.load_data(connection)
    assert all(cluster.count_stored_rows("orders"))
    return connections


@pytest.mark.parametrize("case", shop.CASES, ids=lambda case: case["name"])
def test_answers_as_one_server(connections, case):
    shop.check_case(*connections, case)
