"""`shardsql load`, which also verifies, beside `mysqldump | mysql`. Both client programs must be on PATH."""

import itertools
import os
import subprocess
import sys
import time

from benchmarks.timing import BASELINE, measure_workload
from tests.support import query

COLUMNS = ("Two datanodes, 16 libraries",)
USER_COUNT = int(os.environ.get("SHARDSQL_BENCH_USERS", "50000"))
LAYOUTS = {
    "users": {"rule": "r", "key": "id"},
    "orders": {"parent": "users", "key": "user_id"},
    "items": {"parent": "orders", "key": "order_id"},
}
TABLES = {
    "users": (
        1,
        "email VARCHAR(60) NOT NULL UNIQUE, name VARCHAR(60), joined DATETIME, KEY (name)",
        "CONCAT(LEFT(SHA2(n, 256), 32), '@example.com'), LEFT(SHA2(-n, 256), 32), '2020-01-01' + INTERVAL n MINUTE",
    ),
    "orders": (
        4,
        (
            "user_id BIGINT NOT NULL, total DECIMAL(12,2), placed DATETIME, address VARCHAR(200), KEY (placed),"
            " FOREIGN KEY (user_id) REFERENCES users (id)"
        ),
        (
            f"1 + CRC32(n) % {USER_COUNT}, n % 9999 / 100, '2020-01-01' + INTERVAL n MINUTE, REPEAT(LEFT(SHA2(n,"
            f" 256), 32), 3)"
        ),
    ),
    "items": (
        12,
        (
            "order_id BIGINT NOT NULL, product INT, price DECIMAL(12,2), note VARCHAR(100), KEY (product),"
            " FOREIGN KEY (order_id) REFERENCES orders (id)"
        ),
        "1 + (n - 1) DIV 3, CRC32(n) % 5000, n % 9999 / 100, LEFT(SHA2(n, 256), 32)",
    ),
}
"""For each table: its rows for each user, its columns after the id, and their values in row n."""


def _populate_source(server):
    server.run("CREATE DATABASE old")
    with server.connect("old") as connection:
        query(connection, "CREATE TABLE digits (d INT)")
        query(connection, f"INSERT INTO digits VALUES {','.join(f'({d})' for d in range(100))}")
        for name, (rows_per_user, columns, values) in TABLES.items():
            query(connection, f"CREATE TABLE {name} (id BIGINT PRIMARY KEY AUTO_INCREMENT, {columns})")
            for first_id in range(1, rows_per_user * USER_COUNT + 1, 10_000):
                numbers = f"(SELECT {first_id} + 100 * a.d + b.d AS n FROM digits a, digits b) numbers"
                filter_clause = f"WHERE n <= {rows_per_user * USER_COUNT} ORDER BY n"
                query(connection, f"INSERT INTO {name} SELECT n, {values} FROM {numbers} {filter_clause}")
        query(connection, "DROP TABLE digits")


def _count_rows(connection):
    with connection:
        return [query(connection, f"SELECT COUNT(*) FROM {name}") for name in TABLES]


def _build_client_command(program, server, database):
    return [program, "--no-defaults", "--host=127.0.0.1", f"--port={server.port}", "--user=root", database]


def _measure_peak_megabytes(process):
    """Return the peak memory of `process` from /proc. wait4 would include the memory of its parent."""
    peak = 0
    while process.poll() is None:
        with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
            peak = max([peak, *(int(line.split()[1]) for line in status if line.startswith("VmHWM"))])
        time.sleep(0.02)
    return peak / 1024


def run_suite(bench):
    source, target, numbers, peaks = bench.plain, bench.datanodes[0], itertools.count(), []
    _populate_source(source)

    def run_dump_pipeline():
        target.run(f"CREATE DATABASE {(name := f'copy{next(numbers)}')}")
        with subprocess.Popen(_build_client_command("mysqldump", source, "old"), stdout=subprocess.PIPE) as dump:
            subprocess.run(_build_client_command("mysql", target, name), stdin=dump.stdout, check=True)
        return _count_rows(target.connect(name))

    def run_load_command():
        cluster = bench.create_cluster(16, LAYOUTS)
        command = [sys.executable, "-m", "shardsql", "--schema", cluster.path, "load", "--from", f"{source.url}/old"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            peaks.append(_measure_peak_megabytes(process))
        return _count_rows(cluster.connect())

    rows = USER_COUNT * sum(rows_per_user for rows_per_user, _, _ in TABLES.values())
    yield measure_workload(
        f"{rows:,} rows in three tables, with three global indexes",
        {BASELINE: run_dump_pipeline, COLUMNS[0]: run_load_command},
    )
    print(f"\n`load` took at most {max(peaks):.0f} MB.")
