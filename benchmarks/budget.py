"""Eight processes drain a budget, with 5 ms of other work in each transaction."""

import itertools
import multiprocessing
import time

import shardsql
from benchmarks.timing import BASELINE, measure_workload
from tests.support import query

COLUMNS = ("Split over 4 libraries",)
AMOUNT, PROCESS_COUNT, OTHER_WORK_SECONDS = 800, 8, 0.005
_connections = {}


def _take_from_row(connection, name):
    with connection.cursor() as cursor:
        return cursor.execute("UPDATE fund SET remaining = remaining - 1 WHERE name = %s AND remaining > 0", [name])


def _take_from_budget(connection, budget):
    try:
        budget.take(connection)
    except shardsql.BudgetExhaustedError:
        return False
    return True


def _drain_budget(variant, name):
    connection, take_count = _connections[variant], 0
    take, source = (_take_from_row, name) if variant == BASELINE else (_take_from_budget, shardsql.Budget(name))
    while take(connection, source):
        time.sleep(OTHER_WORK_SECONDS)
        connection.commit()
        take_count += 1
    connection.rollback()
    return take_count


def run_suite(bench):
    cluster, names = bench.create_cluster(4, {"budgets": {"rule": "r", "key": "part"}}), map(str, itertools.count())
    plain, sharded = cluster.reference(autocommit=True), cluster.connect(autocommit=True)
    query(plain, "CREATE TABLE fund (name VARCHAR(9) PRIMARY KEY, remaining INT)")
    shardsql.Budget("").create_table(sharded)

    def connect():
        _connections.update({BASELINE: cluster.reference(), COLUMNS[0]: cluster.connect()})

    def run_variant(variant):
        name = next(names)
        query(plain, "INSERT INTO fund VALUES (%s, %s)", [name, AMOUNT])
        shardsql.Budget(name).top_up(sharded, AMOUNT)
        return sum(pool.starmap(_drain_budget, [(variant, name)] * PROCESS_COUNT, chunksize=1))

    with multiprocessing.get_context("fork").Pool(PROCESS_COUNT, connect) as pool:
        yield measure_workload(
            f"{AMOUNT} takes, beside one row",
            {variant: lambda variant=variant: run_variant(variant) for variant in (BASELINE, *COLUMNS)},
        )
