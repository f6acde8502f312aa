"""Support for an application's tests: a temporary cluster and a scatter check. shardsql_pytest has the fixtures."""

from shardsql.observability.scatter_check import UnplannedScatterError
from shardsql.testing.scatter_mode import allow_scatter, forbid_scatter
from shardsql.testing.temporary_cluster import ThrowawayCluster

__all__ = ["ThrowawayCluster", "UnplannedScatterError", "allow_scatter", "forbid_scatter"]
