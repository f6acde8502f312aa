"""The id generators on real servers. Each generator instance simulates one process."""

import asyncio
import itertools
import multiprocessing
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from greenlet import getcurrent
from sqlalchemy.util import await_only, greenlet_spawn

from shardsql.cluster.cluster import open_cluster
from shardsql.cluster.id_factory import create_id_factory
from shardsql.cluster.ids import (
    IdRegistry,
    counters,
    get_id_column_error,
    snowflake,
    ticket,
    transfer_counters,
)
from shardsql.errors import ClusterError, NotSupportedError, OperationalError, ProgrammingError
from shardsql.metadata.catalog import Column, ColumnType, Key, Table
from shardsql.metadata.schema import Broadcast, Sharded, Single
from shardsql.transport import waiting

RULES = {"r": {"function": "routing_table", "libraries": ["dn1"]}}
COUNTER_GENERATORS = ("segment", "ticket", "snowflake")
EPOCH_MS = 1477958400000
SNOWFLAKE_YEAR = 365 * 86_400_000 << 22
_counter_ids = itertools.count(1)


def make_table(ids="segment", column_type="bigint"):
    column = Column("id", ColumnType(column_type), nullable=False, auto_increment=ids != "uuid")
    primary = Key("PRIMARY", ("id",), (None,), unique=True)
    return Table("t", Sharded("r", "id", ids), (column,), (primary,), rule="r", counter_id=next(_counter_ids))


def take_individually(ids, table, count, **options):
    return [ids.generate_ids(table, 1, **options)[0] for _ in range(count)]


def is_increasing(values):
    return all(a < b for a, b in itertools.pairwise(values))


def create_stale_router(cluster):
    """Return a view of `cluster` that keeps the current placement until it is refreshed."""
    return cluster.create_pool({})


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    return open_cluster(make_module_cluster(RULES, {}).path)


@pytest.fixture
def ids(cluster):
    return IdRegistry(cluster.pool)


@pytest.fixture
def other(cluster):
    return IdRegistry(cluster.pool)


@pytest.fixture
def round_trips(monkeypatch):
    """Return a list that records "read" or "write" for each round trip to a counter."""
    round_trips, exchange = [], counters.Counter.execute_batch

    def record(self, placement, datanode, *statements):
        round_trips.append("read" if all(sql.startswith("SELECT") for sql in statements) else "write")
        return exchange(self, placement, datanode, *statements)

    monkeypatch.setattr(counters.Counter, "execute_batch", record)
    return round_trips


@pytest.mark.parametrize("layout", [Sharded("r", "id"), Broadcast()])
def test_a_single_process_counts_without_gaps_in_few_round_trips(ids, round_trips, layout):
    table = replace(make_table(column_type="int"), layout=layout)
    generated = [number for count in [1, 7, 1, 1, 50, 3] * 500 for number in ids.generate_ids(table, count)]
    assert generated == list(range(1, len(generated) + 1))
    assert len(round_trips) < 25


def test_a_single_process_generates_the_ids_that_one_server_would(ids, datanodes):
    table, rng = make_table(column_type="int"), random.Random(1)
    with datanodes[0].connect() as connection, connection.cursor() as cursor:
        cursor.execute("CREATE DATABASE plain_ids")
        cursor.execute("CREATE TABLE plain_ids.t (id INT AUTO_INCREMENT PRIMARY KEY)")
        for _ in range(400):
            cursor.execute("INSERT INTO plain_ids.t VALUES ()")
            assert list(ids.generate_ids(table, 1)) == [cursor.lastrowid]
            if rng.random() < 0.3:
                explicit = cursor.lastrowid + rng.choice([-3, 0, 1, 2, 9, 700])
                ids.record_explicit_id(table, explicit)
                if explicit > cursor.lastrowid:
                    cursor.execute("INSERT INTO plain_ids.t VALUES (%s)", [explicit])


def test_short_lived_processes_waste_few_ids(cluster):
    table = make_table(column_type="int")
    assert [IdRegistry(cluster.pool).generate_ids(table, 1)[0] for _ in range(5)] == [1, 2, 3, 4, 5]
    take_individually(IdRegistry(cluster.pool), table, 100)
    assert IdRegistry(cluster.pool).generate_ids(table, 1)[0] < 5 + 3 * 100


def test_blocks_shrink_when_use_slows(ids, monkeypatch):
    table = make_table()
    take_individually(ids, table, 1000)
    end, later = ids.get_upper_bound(table), time.monotonic() + 3600
    monkeypatch.setattr(time, "monotonic", lambda: later)
    take_individually(ids, table, end - 1000)
    assert end < ids.get_upper_bound(table) < end + 10


def test_bigint_ids_map_to_the_requested_libraries(ids, other):
    table = make_table()
    assert list(ids.generate_ids(table, 4, [7, 7, 8, 0], 100)) == [7, 107, 108, 200]
    assert list(ids.generate_ids(table, 2, [1, 2], 3)) == [202, 203]
    expected = random.Random(2).choices(range(100), k=300)
    generated = [process.generate_ids(table, 1, [library], 100)[0] for library in expected for process in (ids, other)]
    assert [number % 100 for number in generated[::2]] == [number % 100 for number in generated[1::2]] == expected
    assert len(set(generated)) == 600


def test_narrow_columns_stay_dense(ids):
    assert list(ids.generate_ids(make_table(column_type="int"), 3, [7, 7, 7], 100)) == [1, 2, 3]


@pytest.mark.parametrize("kind", COUNTER_GENERATORS)
def test_racing_threads_and_processes_never_repeat(cluster, kind):
    table, processes = make_table(kind), [IdRegistry(cluster.pool) for _ in range(3)]

    def generate_ids(process):
        return [number for count in [1, 3, 1, 20] * 10 for number in process.generate_ids(table, count)]

    with ThreadPoolExecutor(6) as pool:
        batches = list(pool.map(generate_ids, processes * 2))
    assert all(map(is_increasing, batches))
    assert len(set().union(*batches)) == 6 * 250
    assert IdRegistry(cluster.pool).get_upper_bound(table) > max(map(max, batches))


def test_greenlets_on_one_thread_share_blocks_without_gaps(ids, monkeypatch):
    monkeypatch.setattr(waiting, "_bridge", waiting.AsyncBridge(lambda: getcurrent().parent is not None, await_only))
    table = make_table()

    async def main():
        return await asyncio.gather(*(greenlet_spawn(take_individually, ids, table, 20) for _ in range(30)))

    assert sorted(itertools.chain(*asyncio.run(main()))) == list(range(1, 601))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", [*COUNTER_GENERATORS, "uuid"])
def test_a_forked_child_shares_nothing_with_its_parent(ids, kind):
    table = make_table(kind, "char(36)" if kind == "uuid" else "bigint")
    before = take_individually(ids, table, 40)
    fork = multiprocessing.get_context("fork")
    results = fork.Queue()
    child = fork.Process(target=lambda: results.put(take_individually(ids, table, 40)), daemon=True)
    child.start()
    own_ids, other_ids = take_individually(ids, table, 40), results.get(timeout=30)
    child.join()
    assert len({*before, *own_ids, *other_ids}) == 120
    if kind == "snowflake":
        assert own_ids[0] >> 12 & 1023 != other_ids[0] >> 12 & 1023


@pytest.mark.parametrize("kind", ["segment", "ticket"])
def test_the_next_id_follows_an_explicit_one(ids, other, kind):
    table = make_table(kind)
    ids.record_explicit_id(table, 500)
    assert take_individually(ids, table, 2) == [501, 502]
    assert other.generate_ids(table, 1)[0] > 502


@pytest.mark.parametrize("kind", COUNTER_GENERATORS)
@pytest.mark.parametrize("stride", [1, 100])
def test_ascending_explicit_ids_cost_few_writes_and_old_ones_none(ids, other, round_trips, kind, stride):
    table = make_table(kind)
    explicit = range(50 * SNOWFLAKE_YEAR, 50 * SNOWFLAKE_YEAR + 3000 * stride, stride)
    for number in explicit:
        ids.record_explicit_id(table, number)
    assert len(round_trips) < 50
    round_trips.clear()
    for number in explicit:
        ids.record_explicit_id(table, number)
    assert not round_trips
    assert min(*take_individually(ids, table, 2), *take_individually(other, table, 2)) > explicit[-1]


@pytest.mark.parametrize("kind", COUNTER_GENERATORS)
def test_checked_ids_avoid_another_process_s_explicit_ids(ids, other, kind):
    table = make_table(kind)
    for distance in (1, 2, 5, 1, 1000, 1, 3, 100 << 22):
        take_individually(other, table, 3)
        explicit = take_individually(ids, table, 20)[-1] + distance
        other.record_explicit_id(table, explicit)
        assert explicit not in take_individually(ids, table, 6, sync=True)


def test_checked_ids_avoid_the_lower_explicit_ids_of_a_statement(ids, other):
    table = make_table()
    own_ids, other_ids = take_individually(ids, table, 20)[-1], take_individually(other, table, 20)[-1]
    other.record_explicit_id(table, other_ids + 1)
    assert ids.generate_ids(table, 1, sync=True)[0] > other_ids > own_ids + 1


def test_a_check_is_one_read_and_leaves_no_gap(ids, round_trips):
    table = make_table()
    take_individually(ids, table, 20)
    ids.record_explicit_id(table, 22)
    round_trips.clear()
    assert list(ids.generate_ids(table, 1, sync=True)) == [23]
    assert round_trips == ["read"]


@pytest.mark.parametrize("kind", COUNTER_GENERATORS)
def test_ids_reinserted_as_explicit_ids_do_not_inflate_the_counter(cluster, ids, kind):
    table, generated = make_table(kind), []
    for _ in range(60):
        generated += IdRegistry(cluster.pool).generate_ids(table, 1)
        ids.record_explicit_id(table, generated[-1])
    assert generated[-1] - generated[0] < (10_000 << 22 if kind == "snowflake" else 130)


@pytest.mark.parametrize("kind", COUNTER_GENERATORS)
def test_a_minimum_id_reaches_processes_that_see_the_new_definition(ids, other, kind):
    table = make_table(kind)
    take_individually(other, table, 20)
    ids.raise_floor(table, 50 * SNOWFLAKE_YEAR)
    altered = replace(table, definition_version=table.definition_version + 1)
    assert 0 <= other.generate_ids(altered, 1)[0] - 50 * SNOWFLAKE_YEAR < (2 << 22 if kind == "snowflake" else 1)
    last = ids.generate_ids(altered, 1)[0]
    ids.raise_floor(altered, 5)
    assert ids.generate_ids(altered, 1)[0] > last >= 50 * SNOWFLAKE_YEAR


@pytest.mark.parametrize("kind", ["segment", "ticket"])
@pytest.mark.parametrize("column_type", ["tinyint", "int unsigned", "bigint", "bigint unsigned"])
def test_a_column_is_used_to_its_end_and_then_refuses(ids, kind, column_type):
    table = make_table(kind, column_type)
    limit = table.id_column.type.bounds[1]
    ids.record_explicit_id(table, limit + 1)
    ids.record_explicit_id(table, limit - 2)
    assert take_individually(ids, table, 2) == [limit - 1, limit]
    with pytest.raises(OperationalError, match=f"1467.*run out of ids that fit {column_type}"):
        ids.generate_ids(table, 1)


def test_widening_an_exhausted_column_allows_more_ids(ids):
    table = make_table(column_type="tinyint")
    ids.generate_ids(table, 127)
    assert list(ids.generate_ids(replace(make_table(column_type="int"), counter_id=table.counter_id), 1)) == [128]


@pytest.mark.parametrize("kind", COUNTER_GENERATORS)
def test_forget_deletes_one_table_s_rows(cluster, ids, kind):
    dropped, kept = make_table(kind), make_table(kind)
    take_individually(ids, dropped, 3)
    last = take_individually(ids, kept, 3)[-1]
    ids.delete_counter(dropped.counter_id)
    assert ids.get_upper_bound(dropped) == 1
    assert ids.get_upper_bound(kept) > last


def test_tickets_alternate_between_datanodes_at_one_round_trip_a_call(ids, round_trips):
    table = make_table("ticket")
    generated = take_individually(ids, table, 10)
    assert generated in (list(range(1, 11)), list(range(2, 12)))
    assert list(ids.generate_ids(table, 3)) == [generated[-1] + 1, generated[-1] + 3, generated[-1] + 5]
    assert len(round_trips) == 11


def test_tickets_are_served_while_either_datanode_is_down(make_cluster, make_server, datanodes, monkeypatch):
    killable = make_server("--innodb-flush-log-at-trx-commit=1")
    orders = ([killable, datanodes[0]], [datanodes[0], killable])
    ids, other = (IdRegistry(open_cluster(make_cluster(RULES, {}, order).path).pool) for order in orders)
    table = make_table("ticket")
    before = [take_individually(process, table, 4) for process in (ids, other)]
    killable.kill()
    for process, parity, generated in zip((ids, other), (0, 1), before, strict=True):
        process.record_explicit_id(table, 100)
        generated.extend(take_individually(process, table, 4, sync=True))
        assert generated[4:] == list(range(102 - parity, 109, 2))
    killable.start()
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + ticket._BACKOFF_SECONDS)
    for process, generated in zip((ids, other), before, strict=True):
        generated.extend(take_individually(process, table, 4))
        assert is_increasing(generated)
        assert {number % 2 for number in generated[-4:]} == {0, 1}


def test_no_id_repeats_as_datanodes_are_added_and_removed(make_cluster, make_server, datanodes):
    cluster = open_cluster(make_cluster(RULES, {}, [*datanodes, make_server()]).path)
    addresses = cluster.placement.datanodes
    tables = {make_table(kind): [] for kind in COUNTER_GENERATORS}
    processes = []
    for names in (["dn1"], ["dn1", "dn3"], ["dn1", "dn2", "dn3"], ["dn3", "dn2"], ["dn2"], ["dn1", "dn2"]):
        processes.append(IdRegistry(create_stale_router(cluster)))
        for (table, generated), process in itertools.product(tables.items(), processes):
            generated += [*take_individually(process, table, 3), *process.generate_ids(table, 40)]
        old = cluster.placement
        new = replace(old, home=names[0], datanodes={name: addresses[name] for name in names})
        leases = f"SELECT counter, worker, leased_until FROM {old.meta_database}.workers ORDER BY counter, worker"
        transfer_counters(cluster.pool, old, new)
        assert cluster.pool.execute(new.home, leases).rows == cluster.pool.execute(old.home, leases).rows
        cluster.publish_placement(old, new)
    assert [len(set(generated)) for generated in tables.values()] == [21 * 43] * 3


def test_a_move_that_crashes_after_the_handover_is_aborted(make_cluster, monkeypatch):
    monkeypatch.setattr(counters, "_SEAL_TIMEOUT", 0.1)
    cluster, table = open_cluster(make_cluster(RULES, {}).path), make_table()
    old = cluster.placement
    new = replace(old, home="dn2")
    transfer_counters(cluster.pool, old, new)
    assert IdRegistry(create_stale_router(cluster)).generate_ids(table, 1)[0] > 0
    with pytest.raises(ClusterError, match="changed the cluster meanwhile"):
        cluster.publish_placement(old, new)


def test_a_snowflake_id_contains_its_timestamp(ids):
    assert (ids.generate_ids(make_table("snowflake"), 1)[0] >> 22) + EPOCH_MS == pytest.approx(
        time.time() * 1000, abs=2000
    )


@pytest.mark.parametrize(("modulus", "reached"), [(2, 2), (16, 16), (100, 80), (1024, 220)])
def test_slow_snowflake_ids_spread_under_any_modulus(ids, monkeypatch, modulus, reached):
    monkeypatch.setattr(snowflake, "_get_monotonic_ms", itertools.count(0, 25).__next__)
    assert len({number % modulus for number in take_individually(ids, make_table("snowflake"), 300)}) >= reached


def test_a_snowflake_batch_can_outgrow_a_millisecond(ids):
    generated = ids.generate_ids(make_table("snowflake"), 20_000)
    assert is_increasing(generated)
    assert len({number >> 12 & 1023 for number in generated}) == 1


def test_snowflake_ids_rise_when_the_clocks_step_back(ids, other, monkeypatch):
    table = make_table("snowflake")
    generated = take_individually(ids, table, 50)
    monkeypatch.setattr(snowflake, "_SERVER_CLOCK", f"{snowflake._SERVER_CLOCK} - 3600000")
    monkeypatch.setattr(snowflake, "_get_monotonic_ms", lambda: -3_600_000)
    other_ids = take_individually(other, table, 50)
    ids.get_upper_bound(table)
    generated += take_individually(ids, table, 50)
    assert is_increasing(generated)
    assert not set(generated) & set(other_ids)


def test_a_paused_process_cannot_collide_with_the_next_holder_of_its_worker_id(cluster, monkeypatch):
    monkeypatch.setattr(snowflake, "WORKER_COUNT", 1)
    monkeypatch.setattr(snowflake, "_LEASE_MS", 3)
    monkeypatch.setattr(snowflake, "_SERVER_CLOCK", "1000")
    monkeypatch.setattr(snowflake, "_get_monotonic_ms", lambda: 0)
    table, processes = make_table("snowflake"), [IdRegistry(cluster.pool) for _ in range(3)]
    generated = [number for process in processes * 6 for number in process.generate_ids(table, 5000)]
    assert len(set(generated)) == 90_000


def test_the_last_snowflake_id_stops_only_its_own_table(ids):
    full = make_table("snowflake")
    ids.record_explicit_id(full, 2**63 - 1)
    with pytest.raises(OperationalError, match="run out of ids"):
        ids.generate_ids(full, 1)
    assert ids.generate_ids(make_table("snowflake"), 1)[0] < 2**62 + 2**61


@pytest.mark.parametrize(
    ("column_type", "kind", "length"),
    [
        ("char(36)", str, 36),
        ("varchar(255)", str, 36),
        ("uuid", str, 36),
        ("char(32)", str, 32),
        ("binary(16)", bytes, 16),
        ("varbinary(40)", bytes, 16),
    ],
)
def test_uuids_fit_their_column_and_rise(ids, monkeypatch, column_type, kind, length):
    table = make_table("uuid", column_type)
    generated = [*take_individually(ids, table, 200), *ids.generate_ids(table, 200, sync=True)]
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    generated += ids.generate_ids(table, 200)
    assert is_increasing(generated)
    assert {(type(value), len(value)) for value in generated} == {(kind, length)}
    parsed = [uuid.UUID(bytes=value) if kind is bytes else uuid.UUID(value) for value in generated]
    assert {(value.version, value.variant) for value in parsed} == {(7, uuid.RFC_4122)}
    assert parsed[0].int >> 80 == pytest.approx(time.time() * 1000, abs=2000)


@pytest.mark.parametrize(
    ("kind", "column_type", "words"),
    [
        ("segment", "tinyint", None),
        ("snowflake", "bigint unsigned", None),
        ("uuid", "uuid", None),
        ("snowflake", "int", "t.id is int, but snowflake ids need 63 bits; make it BIGINT"),
        ("ticket", "double", "make it INT or BIGINT"),
        ("uuid", "int", "no column for `ids: uuid`"),
        ("uuid", "char(20)", "t.id is char(20), which no uuid fits"),
        ("uuid", "binary(20)", "which no uuid fits"),
    ],
)
def test_incompatible_id_columns_are_reported(kind, column_type, words):
    reason = get_id_column_error(make_table(kind, column_type))
    assert reason is None if words is None else words in reason


def test_uuid_cannot_fill_auto_increment():
    assert "drop AUTO_INCREMENT" in get_id_column_error(replace(make_table(), layout=Sharded("r", "id", "uuid")))


def test_a_standalone_generator_shares_the_tables_counter(make_cluster):
    cluster, table = open_cluster(make_cluster(RULES, {}).path), make_table()
    next_id = create_id_factory(cluster, "t")
    with pytest.raises(ProgrammingError, match="1146"):
        next_id()
    tables = {"t": table, "lone": replace(table, name="lone", layout=Single(), rule=None)}
    cluster.placement_store.publish(cluster.placement, replace(cluster.placement, tables=tables))
    assert [next_id(), *cluster.ids.generate_ids(table, 1), next_id()] == [1, 2, 3]
    with pytest.raises(NotSupportedError, match="table lone"):
        create_id_factory(cluster, "lone")()
