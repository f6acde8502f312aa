"""A process that has a dropped cluster open leaves a new cluster of the same name alone."""

from dataclasses import replace

import pytest

from shardsql.cluster import placement_store
from shardsql.cluster.cluster import Cluster
from shardsql.config import load_schema
from shardsql.errors import ClusterError
from tests.support import LAYOUTS


@pytest.fixture
def clusters(make_cluster):
    """The test's cluster, a Cluster opened before it was dropped, and one opened after it was created again."""
    cluster = make_cluster({"r": LAYOUTS["one_each"]}, {})
    old = Cluster(load_schema(cluster.path))
    old.start_maintenance_thread = lambda: None  # A failed recovery pass would close the pooled connections.
    for datanode in old.placement.datanodes:
        old.pool.execute(datanode, "DO 0")
    for server in cluster.servers:
        for database in cluster.databases(server):
            server.run(f"DROP DATABASE {database}")
    new = Cluster(load_schema(cluster.path))
    yield cluster, old, new
    old.pool.close_idle_connections()
    new.pool.close_idle_connections()


def read_copies(cluster):
    return [server.run(f"SELECT * FROM {cluster.name}__meta.placement") for server in cluster.servers]


def test_no_write_of_the_old_placement_reaches_the_new_cluster(clusters):
    cluster, old, _ = clusters
    expected, later = read_copies(cluster), replace(old.placement, version=9)
    old.placement_store.propagate(later)
    with old.pool.use_auxiliary("dn2") as connection:
        placement_store.store_placement(connection, later)
    with pytest.raises(ClusterError):
        old.publish_placement(old.placement, old.placement)
    assert read_copies(cluster) == expected


def test_the_new_placement_is_not_taken_for_a_later_version_of_the_old(clusters):
    _, old, new = clusters
    new.publish_placement(new.placement, new.placement)
    expected = old.placement
    assert old.refresh_placement() is expected
