import asyncio
import multiprocessing
import random

import pytest
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import shardsql
from shardsql import Budget, BudgetExhaustedError
from tests.support import LAYOUTS, query


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    cluster = make_module_cluster({"r": LAYOUTS["ring"]}, {"budgets": {"rule": "r", "key": "part"}})
    Budget("").create_table(cluster.connect())
    return cluster


@pytest.fixture
def budget(cluster, request):
    budget = Budget(f"o'{request.node.name}\\")
    with cluster.connect(autocommit=True) as connection:
        budget.top_up(connection, 100)
    return budget


def test_it_is_spread_over_the_datanodes(cluster, budget):
    assert all(cluster.count_stored_rows("budgets"))
    assert budget.remaining(cluster.connect(autocommit=True)) == 100


def test_an_amount_larger_than_any_part_is_gathered(cluster, budget):
    with cluster.connect(autocommit=True) as connection:
        budget.take(connection, 97)
        with pytest.raises(BudgetExhaustedError, match="has 3 left, not 4"):
            budget.take(connection, 4)
        budget.take(connection, 3)
        assert budget.remaining(connection) == 0


def test_a_connection_reuses_its_row_or_else_stays_on_that_datanode(cluster, budget):
    rows = "SELECT part, remaining FROM budgets WHERE name = %s"
    with cluster.connect() as other, cluster.connect() as taker:
        budget.top_up(taker, 10_000)
        for _ in range(15):
            before = set(query(taker, rows, [budget.name]))
            budget.take(taker)
            budget.take(taker)
            [(part, _)] = set(query(taker, rows, [budget.name])) - before
            taker.commit()
            query(other, f"{rows} AND part = %s FOR UPDATE", [budget.name, part])
            budget.take(taker)
            assert len(taker.session.transaction.branches) == 1
            taker.commit()
            other.rollback()


def test_a_rollback_restores_the_amount(cluster, budget):
    with cluster.connect() as connection:
        budget.take(connection, 100)
        with pytest.raises(BudgetExhaustedError):
            budget.take(connection)
        connection.rollback()
        assert budget.remaining(connection) == 100


def test_a_top_up_is_seen_by_its_own_transaction_and_then_by_other_processes(cluster, budget):
    other_budget = Budget(budget.name)
    with cluster.connect() as connection, cluster.connect(autocommit=True) as other:
        other_budget.take(other, 100)
        budget.top_up(connection, 10)
        Budget(budget.name).take(connection, 6)
        connection.commit()
        other_budget.take(other, 4)
        assert budget.remaining(connection) == 0


def test_it_joins_an_orm_sessions_transaction(cluster, budget):
    engine = shardsql.create_engine(cluster.path)
    with orm.Session(engine) as session:
        budget.take(session, 5)
        session.commit()
    with engine.connect() as connection:
        budget.take(connection, 1)
        connection.commit()
        assert budget.remaining(connection) == 94
    engine.dispose()


def test_it_joins_an_asyncio_sessions_transaction(cluster, budget):
    async def spend():
        engine = create_async_engine(cluster.engine_url)
        async with AsyncSession(engine) as session:
            await session.run_sync(budget.take, 50)
            await session.commit()
        await engine.dispose()

    asyncio.run(spend())
    assert budget.remaining(cluster.connect(autocommit=True)) == 50


def test_another_drivers_connection_is_refused(cluster, budget):
    with pytest.raises(TypeError, match="needs a shardsql connection"):
        budget.take(cluster.reference())


@pytest.mark.parametrize("amount", [-1, 1.5, "3", True])
def test_amounts_must_be_non_negative_integers(cluster, budget, amount):
    with pytest.raises(shardsql.DataError, match="whole units"):
        budget.take(cluster.connect(), amount)


def test_a_table_that_is_not_sharded_is_refused(cluster):
    with cluster.connect() as connection:
        Budget("x", "plain").create_table(connection)
        with pytest.raises(shardsql.NotSupportedError, match="key: part"):
            Budget("x", "plain").top_up(connection, 1)
        with pytest.raises(shardsql.NotSupportedError, match="key: part"):
            Budget("x", "plain").take(connection)


def _drain_budget(path, name, seed):
    budget, rng, spent = Budget(name), random.Random(seed), 0
    with shardsql.connect(path) as connection:
        for max_amount in (5, 1):
            for _ in range(2000):
                amount = rng.randint(1, max_amount)
                try:
                    budget.take(connection, amount)
                except BudgetExhaustedError:
                    connection.rollback()
                    break
                except shardsql.OperationalError as error:
                    if error.args[0] != 1213:
                        raise
                    continue
                should_commit = rng.random() < 0.8
                spent += amount * should_commit
                (connection.commit if should_commit else connection.rollback)()
    return spent


def test_processes_drain_it_to_exactly_zero(cluster, budget):
    with cluster.connect(autocommit=True) as connection:
        budget.top_up(connection, 400)
        with multiprocessing.get_context("fork").Pool(8) as pool:
            spent = pool.starmap(_drain_budget, [(cluster.path, budget.name, seed) for seed in range(8)])
        assert sum(spent) == 500
        assert query(connection, "SELECT MAX(remaining) FROM budgets WHERE name = %s", [budget.name]) == [(0,)]
