"""A point read on two replicas through each balancer, beside PyMySQL on one of them."""

import itertools
from typing import get_args

from benchmarks.timing import BASELINE, measure_workload
from shardsql.metadata.schema import Balancer
from tests.support import query, wait_until
from tests.support.replication import get_replication_flags, start_replication, wait_for_replicas

READ_MODES = ("primary", *get_args(Balancer))
ALTERNATING = "PyMySQL on each in turn"
"""A control: where the servers share the client's cores, alternating between them has its own cost."""
COLUMNS = (*READ_MODES, ALTERNATING)
ROWS = 1000
READ = "SELECT id, name, balance FROM accounts WHERE id = %s"


def _build_reader(connections, end_transaction):
    keys, connection_cycle = itertools.cycle(range(ROWS)), itertools.cycle(connections)

    def read():
        connection = next(connection_cycle)
        rows = query(connection, READ, [next(keys)])
        if end_transaction:
            connection.rollback()
        return rows

    return read


def _populate_accounts(connection):
    query(connection, "CREATE TABLE accounts (id INT PRIMARY KEY, name VARCHAR(20), balance INT)")
    query(connection, "INSERT INTO accounts VALUES " + ",".join(f"({n}, 'name {n}', {n})" for n in range(ROWS)))


def run_suite(bench):
    primary, *replicas = bench.start_servers(3, *get_replication_flags())
    for replica in replicas:
        start_replication(replica, primary)
    primary.run("CREATE DATABASE plain")
    with primary.connect("plain") as connection:
        _populate_accounts(connection)
    cluster = bench.create_cluster(4, {"accounts": {"rule": "r", "key": "id"}}, [primary])
    url, *replica_urls = (
        f"{server.url}?ssl_mode=disabled" for server in (primary, *replicas)
    )  # The baseline uses no TLS either.
    cluster.schema["datanodes"]["dn1"] = {"url": url, "replicas": replica_urls}
    cluster.save()
    _populate_accounts(cluster.connect(autocommit=True))
    wait_for_replicas(primary, *replicas)

    def connect(read_mode, autocommit):
        cluster.schema["reads"] = {} if read_mode == "primary" else {"source": "replica", "balancer": read_mode}
        cluster.save()
        connection = cluster.connect(autocommit=True)
        server_id_sql = "SELECT @@server_id FROM accounts WHERE id = 0"
        wait_until(lambda: (query(connection, server_id_sql) == [(primary.port,)]) == (read_mode == "primary"))
        connection.autocommit(autocommit)
        return connection

    for workload, autocommit in (("Point read", True), ("Point read in a transaction", False)):
        plain = [bench.enter_context(replica.connect("plain", autocommit)) for replica in replicas]
        connections = {BASELINE: plain[:1], ALTERNATING: plain} | {
            read_mode: [connect(read_mode, autocommit)] for read_mode in READ_MODES
        }
        yield measure_workload(
            workload, {read_mode: _build_reader(group, not autocommit) for read_mode, group in connections.items()}
        )
