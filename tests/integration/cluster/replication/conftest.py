"""dn1 has a primary and two replicas, and holds the even ids. dn2 is one plain server."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress

import pymysql
import pytest

from tests.support import query, start_servers
from tests.support.replication import get_replication_flags, reset_replication, set_semi_sync, wait_for_replicas

ACCOUNT_COUNT = 40


@pytest.fixture(scope="package")
def trio():
    """Yield three servers with replication flags, ordered by server id."""
    with ExitStack() as stack:
        servers = [stack.enter_context(server) for server in start_servers(3, *get_replication_flags(), durable=True)]
        yield sorted(servers, key=lambda server: server.port)


class ReplicatedBank:
    def __init__(self, make_cluster, members, plain_server, semi_sync, **settings):
        self.primary, *self.replicas = members
        reset_replication(*members)
        if semi_sync:
            set_semi_sync(self.primary, True, replicas=2)
        rules = {"bank": {"function": "routing_table", "libraries": ["dn1", "dn2"]}}
        tables = {"accounts": {"rule": "bank", "key": "id"}, "entries": {"rule": "bank", "key": "account"}}
        self.cluster = make_cluster(rules, tables, [self.primary, plain_server], **settings)
        self.set_replicas(*(replica.url for replica in self.replicas))
        self.connect, self.cli = self.cluster.connect, self.cluster.cli
        self.accounts = f"{self.cluster.name}__bank_00_g1.accounts"
        self._processes = []
        with self.connect(autocommit=True) as connection:
            query(connection, "CREATE TABLE accounts (id INT PRIMARY KEY, balance INT NOT NULL)")
            query(connection, "INSERT INTO accounts VALUES " + ",".join(f"({n}, 0)" for n in range(ACCOUNT_COUNT)))
        wait_for_replicas(*members)

    def set_replicas(self, *replicas):
        self.cluster.schema["datanodes"]["dn1"] = {"url": self.primary.url, "replicas": list(replicas)}
        self.cluster.save()

    def fail_over(self, *options):
        process = self.cli("failover", "dn1", "--json", *options)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    def start_sentinel(self, sentinel_id):
        """Start sentinel `sentinel_id`, and return a function that reads its log."""
        log_path = self.cluster.path.with_name(f"sentinel-{len(self._processes)}.log")
        with log_path.open("w") as output:
            command = [sys.executable, "-m", "shardsql", "sentinel", "--id", str(sentinel_id)]
            environment = os.environ | {"SHARDSQL_SCHEMA": str(self.cluster.path)}
            self._processes.append(subprocess.Popen(command, env=environment, stderr=output))
        return log_path.read_text

    def stop_sentinels(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def close(self):
        self.stop_sentinels()
        self.cluster.close()
        for server in (self.primary, *self.replicas):
            with suppress(TypeError):  # It has been killed.
                server.resume()
            try:
                server.run("DO 0")
            except pymysql.Error:
                server.start()


@pytest.fixture
def open_bank(make_cluster, trio, datanodes):
    with ExitStack() as stack:

        def create_bank(semi_sync=True, **settings):
            bank = ReplicatedBank(make_cluster, trio, datanodes[0], semi_sync, **settings)
            stack.callback(bank.close)
            return bank

        yield create_bank
