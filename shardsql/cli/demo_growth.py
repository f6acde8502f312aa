"""The demo's last step: adding a third datanode while orders are being inserted."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

import shardsql
from shardsql.admin.resharding import datanode_membership
from shardsql.admin.resharding.apply import apply_schema
from shardsql.admin.resharding.estimate import build_resharding_plan
from shardsql.cli import demo_shop
from shardsql.cli.common import console, format_count, print_heading, show_timed_step
from shardsql.cli.resharding import build_distribution_table, open_cluster_for_change, show_copy_progress

_MAX_ORDERS = 20_000


def run_growth_demo(schema_path: Path) -> None:
    print_heading("A third server joins while orders keep arriving")
    console.print("  shardsql add-datanode dn3 embedded\n", style="cyan")
    cluster = open_cluster_for_change(schema_path)
    with show_timed_step("Starting a third server", "Started a third server"):
        edit = datanode_membership.plan_datanode_addition(cluster, cluster.schema, "dn3", "embedded")
        cluster.state.use_schema(edit.schema)
        plan = build_resharding_plan(cluster, edit.schema)
    stop = threading.Event()
    with shardsql.connect(schema_path, autocommit=True) as connection, ThreadPoolExecutor(1) as executor:
        before = _count_orders(connection)
        future = executor.submit(_insert_orders, connection, stop)
        try:
            edit.save()
            start_time = time.perf_counter()
            with show_copy_progress(plan.copied_row_count, print_stages=False) as progress:
                apply_schema(cluster, edit.schema, progress)
        finally:
            stop.set()
        latencies = future.result()
        stored_count = _count_orders(connection) - before
    if stored_count != len(latencies):
        raise click.ClickException(
            f"{len(latencies)} orders were placed during the move, but {stored_count} are stored"
        )
    after = build_resharding_plan(cluster, edit.schema).after
    console.print(f"Moved {after['dn3'].library_count} libraries to it ({time.perf_counter() - start_time:.1f} s)\n")
    console.print(build_distribution_table(plan.before, after), "")
    console.print(
        f"{format_count(stored_count, 'order')} arrived meanwhile, and all are there."
        f" The slowest took {max(latencies) * 1000:.0f} ms."
    )


def _insert_orders(connection: shardsql.Connection, stop: threading.Event) -> list[float]:
    """Insert orders until `stop` is set, and return the latency of each in seconds."""
    latencies = []
    users = itertools.cycle(range(1, demo_shop.USER_COUNT + 1))
    with connection.cursor() as cursor:
        for user in itertools.islice(users, _MAX_ORDERS):
            start_time = time.perf_counter()
            cursor.execute("INSERT INTO orders (user_id, product_id, total) VALUES (%s, 1, 34.90)", (user,))
            latencies.append(time.perf_counter() - start_time)
            if stop.wait(0.02):
                break
    return latencies


def _count_orders(connection: shardsql.Connection) -> int:
    with connection.cursor() as cursor:
        cursor.execute("SELECT COUNT(*) FROM orders")
        return int(cursor.fetchall()[0][0])
