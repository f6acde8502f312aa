"""Durable servers on loopback, and clusters over them."""

import itertools
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support import Cluster, Server, start_servers

SERVER_FLAGS = ("--innodb-buffer-pool-size=512M",)


class BenchmarkEnvironment(ExitStack):
    def __init__(self):
        super().__init__()
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="shardsql-bench-")))
        self.plain, *self.datanodes = self.start_servers(3)
        self.kind = self.plain.kind
        self._cluster_ids = itertools.count()

    def start_servers(self, count, *flags):
        return [self.enter_context(server) for server in start_servers(count, *SERVER_FLAGS, *flags, durable=True)]

    def start_server(self, *flags):
        return self.enter_context(Server(*SERVER_FLAGS, *flags, durable=True))

    def create_cluster(self, library_count, tables, servers=None, **settings):
        """Create a cluster with one rule, `r`: a routing table that assigns libraries to `servers` round-robin."""
        servers = servers or self.datanodes
        rule = {"function": "routing_table", "libraries": [f"dn{n % len(servers) + 1}" for n in range(library_count)]}
        directory = self.directory / str(next(self._cluster_ids))
        directory.mkdir()
        cluster = Cluster(directory, servers, {"r": rule}, tables, lambda: self.plain, **settings)
        for name, url in cluster.schema["datanodes"].items():  # The baseline uses no TLS either.
            cluster.schema["datanodes"][name] = url if "?" in url else f"{url}?ssl_mode=disabled"
        cluster.save()
        self.callback(cluster.close)
        return cluster
