"""Moving one library under writes, beside `mysqldump | mysql` on the same rows.

python -m benchmarks.moves [ROWS...]. SHARDSQL_SERVER chooses the kind of server.
"""

import logging
import multiprocessing
import random
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import shardsql
from benchmarks.bench import BenchmarkEnvironment
from shardsql.admin.resharding.apply import apply_schema
from shardsql.cluster.cluster import Cluster
from shardsql.relocation.progress import Progress
from tests.support.server import HOST, query

SIZES = (10_000, 1_000_000)
TABLE = (
    "CREATE TABLE orders (id BIGINT PRIMARY KEY, user_id INT NOT NULL, total DECIMAL(10, 2) NOT NULL,"
    " placed DATETIME NOT NULL, note VARCHAR(100), KEY (user_id))"
)
_MAX_WRITES = 500_000


class StepTimer(Progress):
    def __init__(self):
        super().__init__()
        self.times = {}

    def start_step(self, step):
        self.times[step] = time.perf_counter()


def run_move(path):
    """Apply the schema at `path`, and return the copy time, the total time and the peak megabytes.

    Needs its own process.
    """
    logging.disable(logging.WARNING)  # Suppresses the warning that the file differs from the cluster.
    cluster, timer = Cluster(shardsql.load_schema(path)), StepTimer()
    start_time = time.perf_counter()
    apply_schema(cluster, cluster.schema, timer)
    total_seconds = time.perf_counter() - start_time
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return timer.times["catching up"] - timer.times["copying"], total_seconds, int(peak[1]) / 1024


def measure_max_write_latency(connection, row_count, move_future):
    """Update random rows, at most 200 a second, until `move_future` is done.

    Return the maximum latency and the count.
    """
    max_latency, count = 0, 0
    while not move_future.done() and count < _MAX_WRITES:
        start_time = time.perf_counter()
        query(connection, "UPDATE orders SET total = total + 1 WHERE id = %s", (random.randrange(row_count),))
        max_latency, count = max(max_latency, time.perf_counter() - start_time), count + 1
        time.sleep(0.005)
    return max_latency, count


def populate_orders(server, database, row_count):
    numbers = " UNION ALL ".join(f"SELECT {n} AS n" for n in range(1000))
    for start in range(0, row_count, 100_000):
        server.run(
            f"INSERT INTO {database}.orders SELECT id, id % 50000, 0, '2025-01-01' + INTERVAL id SECOND, SHA2(id, 256)"
            f" FROM (SELECT {start} + a.n * 1000 + b.n AS id FROM ({numbers}) a, ({numbers}) b WHERE a.n < 100) ids"
            f" WHERE id < {row_count} ORDER BY id"
        )


def time_dump_and_load(source, target, database):
    target.run(f"CREATE DATABASE {database}")
    login = ["--no-defaults", f"--host={HOST}", "--user=root"]
    dump = [shutil.which("mysqldump") or "mariadb-dump", *login, f"--port={source.port}", "--single-transaction"]
    load = [shutil.which("mysql") or "mariadb", *login, f"--port={target.port}", database]
    start_time = time.perf_counter()
    with subprocess.Popen([*dump, database], stdout=subprocess.PIPE) as dump_process:
        subprocess.run(load, stdin=dump_process.stdout, check=True)
    elapsed = time.perf_counter() - start_time
    count_sql = f"SELECT COUNT(*) FROM {database}.orders"
    assert target.run(count_sql) == source.run(count_sql)
    target.run(f"DROP DATABASE {database}")
    return elapsed


def measure_move(bench, row_count):
    source, target = bench.datanodes
    cluster = bench.create_cluster(1, {"orders": {"rule": "r", "key": "id"}})
    connection = cluster.connect(autocommit=True)
    query(connection, TABLE)
    database = f"{cluster.name}__r_00_g1"
    populate_orders(source, database, row_count)
    dump_seconds = time_dump_and_load(source, target, database)
    cluster.schema["rules"]["r"]["libraries"] = ["dn2"]
    cluster.save()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        move_future = process.submit(run_move, cluster.path)
        max_latency, write_count = measure_max_write_latency(connection, row_count, move_future)
        copy_seconds, total_seconds, megabytes = move_future.result()
    assert cluster.count_stored_rows("orders") == [0, row_count]
    assert query(connection, "SELECT SUM(total) FROM orders") == [(write_count,)]
    cells = (
        f"{row_count:,}",
        f"{max_latency * 1000:.0f} ms",
        f"{copy_seconds:.2f} s",
        f"{dump_seconds:.2f} s",
        f"{dump_seconds / copy_seconds:.2f}x",
    )
    return (*cells, f"{total_seconds:.2f} s", f"{megabytes:.0f} MB")


def main(sizes):
    columns = "Rows", "Longest write", "Copy", "Dump and load", "Copy's speed", "Whole move", "Mover's memory"
    with BenchmarkEnvironment() as bench:
        print(f"{__doc__.splitlines()[0]} ({bench.plain.run('SELECT VERSION()')[0][0]})\n")
        print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
        for row_count in sizes:
            print("|", " | ".join(measure_move(bench, row_count)), "|", flush=True)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or SIZES)
