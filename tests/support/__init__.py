"""Real servers and clusters for the tests, and comparison with an unsharded reference server."""

from tests.support.cluster import LAYOUTS, Cluster
from tests.support.compare import Outcome, assert_same, capture_outcome
from tests.support.server import Server, query, start_servers, wait_until

__all__ = [
    "LAYOUTS",
    "Cluster",
    "Outcome",
    "Server",
    "assert_same",
    "capture_outcome",
    "query",
    "start_servers",
    "wait_until",
]
