"""Past two datanodes: eight of them, 2 ms away, and 1,024 libraries."""

import pymysql
import sqlalchemy as sa

from benchmarks.timing import BASELINE, measure_workload
from tests.support import query
from tests.support.relay import Relay

COLUMNS = ("8 libraries", "1,024 libraries")
DELAY = 0.002
READS = {
    "Point read": "SELECT * FROM events WHERE id = 77",
    "Scatter: a lookup without the key": "SELECT * FROM events WHERE code = 77",
    "Scatter: top 10": "SELECT * FROM events ORDER BY code DESC LIMIT 10",
    "Combine: COUNT(*)": "SELECT COUNT(*) FROM events WHERE code < 1000",
}


def run_suite(bench):
    servers = [*bench.datanodes, *bench.start_servers(6)]
    relays = [bench.enter_context(Relay(server, DELAY)) for server in servers]
    tables = {"events": {"rule": "r", "key": "id"}}
    clusters = {name: bench.create_cluster(int(name.split()[0].replace(",", "")), tables, relays) for name in COLUMNS}
    first = clusters[COLUMNS[0]]
    first.reference().close()
    port = sa.make_url(bench.enter_context(Relay(bench.plain, DELAY)).url).port
    plain = pymysql.connect(host="127.0.0.1", port=port, user="root", database=first.name, ssl_disabled=True)
    connections = {BASELINE: plain} | {name: cluster.connect() for name, cluster in clusters.items()}
    for connection in connections.values():
        query(connection, "CREATE TABLE events (id INT PRIMARY KEY, code INT NOT NULL, KEY (code))")
        connection.cursor().executemany(
            "INSERT INTO events VALUES (%s, %s)", [(n, n * 7 % 20_011) for n in range(20_000)]
        )
        connection.commit()
    for workload, sql in READS.items():
        yield measure_workload(
            workload, {name: lambda c=connection, sql=sql: query(c, sql) for name, connection in connections.items()}
        )

    def write(connection):
        query(connection, "UPDATE events SET code = -1 - code WHERE id < 8")
        connection.commit()

    yield measure_workload(
        "A write on all eight, and its commit", {name: lambda c=c: write(c) for name, c in connections.items()}
    )
