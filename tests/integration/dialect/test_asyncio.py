"""The async engine: other tasks run while it waits, and a task may be cancelled at any await."""

import asyncio
import gc
import itertools
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest
import sqlalchemy as sa
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from tests.support import LAYOUTS, query, wait_until
from tests.support.shop_models import TABLES, Base, User

TRANSFER = (
    "UPDATE accounts SET balance = balance - 1 WHERE id = 0",
    "UPDATE accounts SET balance = balance + 1 WHERE id = 1",
)
ROOT = Path(__file__).parents[3]
TOTAL = "SELECT SUM(balance) FROM accounts"
LOCK_ALL = "SELECT balance FROM accounts FOR UPDATE"


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    cluster = make_module_cluster(
        {"by_user": LAYOUTS["one_each"]}, TABLES | {"accounts": {"rule": "by_user", "key": "id"}}
    )
    connection = cluster.connect(autocommit=True)
    query(connection, "CREATE TABLE accounts (id INT PRIMARY KEY, balance INT)")
    connection.cursor().executemany("INSERT INTO accounts VALUES (%s, 0)", [(n,) for n in range(3000)])
    return cluster


@pytest.fixture
def run(cluster):
    """Return `run(scenario)`, which awaits `scenario(engine)` on a new event loop."""

    async def run_with_engine(scenario):
        engine = create_async_engine(cluster.engine_url, pool_size=20)
        try:
            return await asyncio.wait_for(scenario(engine), 120)
        finally:
            await engine.dispose()

    return lambda scenario: asyncio.run(run_with_engine(scenario))


async def run_transfer(engine):
    async with engine.begin() as connection:
        for sql in TRANSFER:
            await connection.execute(text(sql))


async def fetch_scalar(engine, sql):
    async with engine.begin() as connection:
        return await connection.scalar(text(sql))


async def wait_until_running(cluster, fragment):
    def is_running():
        statements = (sql or "" for server in cluster.servers for *_, sql in server.run(processlist_sql))
        return any(fragment in sql for sql in statements)

    processlist_sql = "SELECT info FROM information_schema.processlist"
    await asyncio.to_thread(wait_until, is_running)


@types.coroutine
def cancel_at_await(await_index, coroutine, repeat):
    """Await `coroutine`, and cancel the task at await `await_index`; if `repeat`, also at the next three."""
    task, resume, value = asyncio.current_task(), coroutine.send, None
    for count in itertools.count():
        try:
            future = resume(value)
        except StopIteration as finished:
            return finished.value
        if await_index <= count <= await_index + 3 * repeat:
            task.cancel()
        try:
            resume, value = coroutine.send, (yield future)
        except asyncio.CancelledError as error:
            resume, value = coroutine.throw, error


def test_nothing_on_the_loop_connects_reads_files_imports_or_sleeps(make_cluster):
    """In a new process, so that every first time is covered: connecting, DDL, planning, refilling ids."""
    cluster = make_cluster({"by_user": LAYOUTS["one_each"]}, TABLES)
    program = """
        import asyncio, select, sys, threading, time, traceback
        from sqlalchemy import func, select as sql_select
        from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
        from tests.support.shop_models import Base, Order, User

        def note(event):
            frames = [frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(sys._getframe())]
            if threading.current_thread() is threading.main_thread() and "shardsql.dbapi" in frames:
                print(event, frames[:12])

        class Poll:
            def __init__(self, make=select.poll):
                self.real = make()
                self.register = self.real.register

            def poll(self, milliseconds):
                if milliseconds:
                    note("poll")
                return self.real.poll(milliseconds)

        async def main(engine):
            async with engine.begin() as connection:
                await connection.run_sync(Base.metadata.create_all)
            async with AsyncSession(engine) as session:
                session.add_all(User(email=f"{n}", orders=[Order(number=n, total=1)]) for n in range(5))
                await session.commit()
                totals = sql_select(Order.status, func.avg(Order.total)).join(User).group_by(Order.status)
                print(len((await session.execute(totals)).all()))
            await engine.dispose()

        engine = create_async_engine(sys.argv[1])
        events = ("import", "open", "socket.connect", "socket.getaddrinfo", "subprocess.Popen")
        sys.addaudithook(lambda event, details: event in events and note((event, details[0])))
        select.poll = Poll
        time.sleep = lambda seconds, sleep=time.sleep: (note("sleep"), sleep(seconds))
        asyncio.run(main(engine))
    """
    command = [sys.executable, "-c", textwrap.dedent(program), cluster.engine_url]
    process = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False, cwd=ROOT)
    assert (process.stdout, process.stderr) == ("1\n", "")


@pytest.mark.parametrize(
    ("waiter", "seen_as"),
    [(TRANSFER[1], "balance + 1"), (LOCK_ALL, "FOR UPDATE"), ("ALTER TABLE accounts ADD KEY (balance)", "")],
)
def test_a_task_can_release_the_lock_that_another_waits_for(cluster, run, waiter, seen_as):
    async def wait(engine):
        async with engine.connect() as connection:
            await connection.execute(text(waiter))

    async def scenario(engine):
        async with engine.connect() as holder:
            await holder.execute(text(LOCK_ALL))
            waiter_task = asyncio.create_task(wait(engine))
            await (wait_until_running(cluster, seen_as) if seen_as else asyncio.sleep(0.3))
            assert not waiter_task.done()
        await waiter_task

    run(scenario)


def test_cancelling_a_slow_query_stops_it_on_the_server(cluster, run):
    async def scenario(engine):
        slow = asyncio.create_task(
            fetch_scalar(engine, "SELECT SLEEP(600) FROM accounts WHERE id IN (0, 1) FOR UPDATE")
        )
        await wait_until_running(cluster, "SLEEP(600)")
        slow.cancel()
        with pytest.raises(asyncio.CancelledError):
            await slow
        await run_transfer(engine)

    run(scenario)


def test_many_tasks_share_an_engine_and_its_ids(run):
    async def sign_up(engine, number):
        async with AsyncSession(engine, expire_on_commit=False) as session, session.begin():
            session.add(user := User(email=f"task{number}"))
        return user.id

    async def scenario(engine):
        async with engine.begin() as connection:
            await connection.run_sync(Base.metadata.create_all)
        ids = await asyncio.gather(*(sign_up(engine, number) for number in range(60)))
        async with AsyncSession(engine) as session:
            assert [(await session.get(User, row_id)).email for row_id in ids] == [f"task{n}" for n in range(60)]
            user = await session.get(User, ids[0])
            with pytest.raises(sa.exc.StatementError, match="MissingGreenlet"):
                len(user.orders)

    run(scenario)


@pytest.mark.parametrize(("autocommit", "again"), [(False, False), (False, True), (True, True)])
def test_cancelling_at_every_await_leaves_all_or_nothing(cluster, run, again, autocommit):
    async def run_single_statement(engine):
        async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            await connection.execute(text("UPDATE accounts SET balance = balance + 2 * id - 1 WHERE id IN (0, 1)"))

    async def attempt(engine, await_index):
        await cancel_at_await(await_index, (run_single_statement if autocommit else run_transfer)(engine), again)

    async def scenario(engine):
        for await_index in itertools.count():
            await run_transfer(engine)  # Every attempt starts from a connection that is open, so none is skipped.
            (outcome,) = await asyncio.gather(attempt(engine, await_index), return_exceptions=True)
            assert await fetch_scalar(engine, f"{TOTAL} WHERE id IN (0, 1) FOR UPDATE") == 0
            if outcome is None:
                break
            assert isinstance(outcome, asyncio.CancelledError)
        assert await_index >= 4

    run(scenario)


def test_a_commit_that_has_begun_is_finished_before_the_cancellation(cluster, run):
    async def commit(connection, await_index):
        await cancel_at_await(await_index, connection.commit(), repeat=True)

    async def scenario(engine):
        for await_index in range(3):
            before = await fetch_scalar(engine, f"{TOTAL} WHERE id = 1")
            async with engine.connect() as connection:
                for sql in TRANSFER:
                    await connection.execute(text(sql))
                with pytest.raises(asyncio.CancelledError):
                    await asyncio.create_task(commit(connection, await_index))
            assert await fetch_scalar(engine, f"{TOTAL} WHERE id = 1") == before + 1

    run(scenario)


def test_cancelling_while_connecting(run):
    async def attempt(engine, await_index):
        await cancel_at_await(await_index, run_transfer(engine), repeat=False)

    async def scenario(engine):
        for await_index in range(12):
            await asyncio.gather(attempt(engine, await_index), return_exceptions=True)
            assert await fetch_scalar(engine, f"{TOTAL} FOR UPDATE") == 0
            await engine.dispose()

    run(scenario)


def test_streaming_to_the_end_and_stopping_early(run):
    async def scenario(engine):
        ids = text("SELECT id FROM accounts ORDER BY id")
        async with engine.connect() as connection:
            assert [row_id async for row_id in await connection.stream_scalars(ids)] == list(range(3000))
            async with connection.stream(ids) as result:
                assert await result.fetchmany(2) == [(0,), (1,)]
            assert await connection.scalar(text("SELECT COUNT(*) FROM accounts")) == 3000

    run(scenario)


def test_cancelling_a_stream_releases_its_locks(run):
    async def read(engine):
        async with engine.connect() as connection, connection.stream(text(LOCK_ALL)) as result:
            async for _ in result:
                pass

    async def attempt(engine, await_index):
        await cancel_at_await(await_index, read(engine), repeat=False)

    async def scenario(engine):
        for await_index in range(10):
            await run_transfer(engine)
            (outcome,) = await asyncio.gather(attempt(engine, await_index), return_exceptions=True)
            assert outcome is None or isinstance(outcome, asyncio.CancelledError)
        assert await fetch_scalar(engine, f"{TOTAL} FOR UPDATE") == 0

    run(scenario)


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_two_phase(run, ending):
    def run_two_phase(connection):
        transaction = connection.begin_twophase()
        for sql in TRANSFER:
            connection.execute(text(sql))
        transaction.prepare()
        getattr(transaction, ending)()

    async def scenario(engine):
        before = await fetch_scalar(engine, f"{TOTAL} WHERE id = 1")
        async with engine.connect() as connection:
            await connection.run_sync(run_two_phase)
        assert await fetch_scalar(engine, f"{TOTAL} WHERE id = 1") == before + (ending == "commit")
        assert await fetch_scalar(engine, TOTAL) == 0

    run(scenario)


def test_a_dropped_connection_releases_its_locks(run):
    async def scenario(engine):
        connection = await engine.connect()
        await connection.execute(text("UPDATE accounts SET balance = 5 WHERE id IN (0, 1)"))
        with pytest.warns(sa.exc.SAWarning, match="garbage collector"):  # noqa: PT031
            del connection
            gc.collect()
        assert await fetch_scalar(engine, f"{TOTAL} FOR UPDATE") == 0

    run(scenario)
