"""Reads on replicas. A server's id is its port, so a read can report which server ran it."""

import asyncio
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pymysql
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

from tests.integration.cluster.replication.conftest import ACCOUNT_COUNT, ReplicatedBank
from tests.support import query, wait_until
from tests.support.relay import Relay
from tests.support.replication import get_gtid_position, start_replication, wait_for_replicas

SERVER_ID_SQL = "SELECT @@server_id FROM accounts WHERE id = %s"


@pytest.fixture(scope="module")
def module_bank(make_module_cluster, trio, datanodes):
    bank = ReplicatedBank(make_module_cluster, trio, datanodes[0], semi_sync=False)
    yield bank
    bank.close()


@pytest.fixture
def bank(module_bank):
    bank = module_bank
    bank.cluster.schema["reads"] = {"source": "replica", "wait": 5}
    bank.set_replicas(*(replica.url for replica in bank.replicas))
    yield bank
    bank.close()
    for replica in bank.replicas:
        start_replication(replica, bank.primary)
    wait_for_replicas(bank.primary, *bank.replicas)


def get_serving_port(connection, key=0, suffix=""):
    return query(connection, SERVER_ID_SQL + suffix, [key])[0][0]


def count_reads_by_port(connection, count=60):
    return Counter(get_serving_port(connection) for _ in range(count))


def get_ports(*servers):
    return {server.port for server in servers}


def connect_for_reads(bank, expected=None, **reads):
    """Return an autocommit connection, once the `expected` ports serve its reads. By default, wait for any replica."""
    bank.cluster.schema["reads"] |= reads
    bank.cluster.save()
    connection = bank.connect(autocommit=True)
    wait_until(
        lambda: (
            set(count_reads_by_port(connection, 20)) == expected
            if expected
            else get_serving_port(connection) != bank.primary.port
        )
    )
    return connection


def test_the_default_is_the_primary_and_options_choose_otherwise(bank):
    del bank.cluster.schema["reads"]
    bank.cluster.save()
    assert count_reads_by_port(bank.connect(autocommit=True)) == {bank.primary.port: 60}
    connection = bank.connect(autocommit=True, read_from="replica")
    wait_until(lambda: set(count_reads_by_port(connection)) == get_ports(*bank.replicas))

    engine, statement = sqlalchemy.create_engine(bank.cluster.engine_url), sqlalchemy.text(SERVER_ID_SQL % 0)
    with engine.connect() as plain, engine.execution_options(read_from="replica").connect() as chosen:
        assert plain.scalar(statement.execution_options(read_from="replica")) in get_ports(*bank.replicas)
        assert plain.scalar(statement) == bank.primary.port
        assert chosen.scalar(statement) in get_ports(*bank.replicas)
        assert chosen.scalar(statement, execution_options={"read_from": "primary"}) == bank.primary.port
        with pytest.raises(sqlalchemy.exc.ProgrammingError, match="read_from must be 'primary' or 'replica'"):
            plain.scalar(statement.execution_options(read_from="slave"))
    engine.dispose()


def test_an_async_engine_reads_its_writes_on_replicas(bank):
    connect_for_reads(bank, get_ports(*bank.replicas))

    async def run():
        engine = create_async_engine(bank.cluster.engine_url)
        async with engine.begin() as connection:
            await connection.exec_driver_sql("UPDATE accounts SET balance = 31 WHERE id = 2")
        async with engine.connect() as connection:
            row = (await connection.exec_driver_sql("SELECT balance, @@server_id FROM accounts WHERE id = 2")).one()
        await engine.dispose()
        return row

    assert asyncio.run(run()) in {(31, port) for port in get_ports(*bank.replicas)}


def test_round_robin(bank):
    assert count_reads_by_port(connect_for_reads(bank, get_ports(*bank.replicas))) == {
        replica.port: 30 for replica in bank.replicas
    }


def test_weighted(bank):
    light, heavy = bank.replicas
    bank.set_replicas(light.url, {"url": heavy.url, "weight": 3})
    assert count_reads_by_port(connect_for_reads(bank, get_ports(light, heavy), balancer="weighted")) == {
        light.port: 15,
        heavy.port: 45,
    }


def test_least_connections(bank):
    connection, holder = (
        connect_for_reads(bank, get_ports(*bank.replicas), balancer="least_connections"),
        bank.connect(),
    )
    (free,) = get_ports(*bank.replicas) - {get_serving_port(holder)}
    assert count_reads_by_port(connection) == {free: 60}
    holder.commit()
    assert count_reads_by_port(connection) == {replica.port: 30 for replica in bank.replicas}


def test_fastest(bank):
    slow, quick = bank.replicas
    with Relay(slow, delay=0.02) as relay:
        bank.set_replicas(relay.url, quick.url)
        assert count_reads_by_port(connect_for_reads(bank, get_ports(quick), balancer="fastest")) == {quick.port: 60}


def test_hash_keeps_each_key_on_one_replica(bank):
    connection, keys = connect_for_reads(bank, balancer="hash"), range(0, ACCOUNT_COUNT, 2)
    wait_until(lambda: {get_serving_port(connection, key) for key in keys} == get_ports(*bank.replicas))
    for key in keys:
        assert len({get_serving_port(connection, key, f" AND balance > -{n}") for n in range(1, 6)}) == 1


def test_locking_reads_and_write_transactions_use_the_primary(bank):
    connection, primary = connect_for_reads(bank, get_ports(*bank.replicas)), bank.primary.port
    assert (
        get_serving_port(connection, 0, " FOR UPDATE")
        == get_serving_port(connection, 0, " LOCK IN SHARE MODE")
        == primary
    )
    for level in ("SERIALIZABLE", "CONSISTENT SNAPSHOT"):
        query(connection, f"SET TRANSACTION ISOLATION LEVEL {level}")
        connection.begin()
        assert get_serving_port(connection) == primary
        connection.commit()

    connection.begin()
    assert get_serving_port(connection) != primary
    query(connection, "SAVEPOINT early")
    query(connection, "UPDATE accounts SET balance = 77 WHERE id = 1")
    assert count_reads_by_port(connection, 4) == {primary: 4}
    query(connection, "ROLLBACK TO early")
    connection.commit()
    assert query(connection, "SELECT balance FROM accounts WHERE id = 1") == [(0,)]
    assert get_serving_port(connection) != primary


def test_a_transaction_keeps_its_replica_and_its_snapshot(bank):
    writer, reader = connect_for_reads(bank, get_ports(*bank.replicas)), bank.connect()
    total = "SELECT SUM(balance) FROM accounts"
    query(reader, "SELECT 1 FROM accounts WHERE id = 1")  # So that the replica joins as an XA branch.
    [(before,)] = query(reader, total)
    query(writer, "UPDATE accounts SET balance = balance + 5 WHERE id = 4")
    wait_for_replicas(bank.primary, *bank.replicas)
    assert query(reader, total) == [(before,)]
    assert set(count_reads_by_port(reader)) in [get_ports(replica) for replica in bank.replicas]
    reader.commit()
    assert query(reader, total) == [(before + 5,)]


@pytest.mark.parametrize("wait", [0, 0.02])
def test_no_stale_read_of_our_own_write_behind_delayed_replicas(bank, wait):
    reader, writer = connect_for_reads(bank, wait=wait, max_lag=1000), bank.connect()
    committed = bank.connect(init_command="SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
    for replica in bank.replicas:
        start_replication(replica, bank.primary, delay=100)
    wait_until(lambda: committed.rollback() or get_serving_port(committed) != bank.primary.port)
    for balance in range(100, 110):
        writer.autocommit(balance % 2)
        query(writer, "UPDATE accounts SET balance = %s WHERE id IN (6, %s)", [balance, 6 + balance % 3 // 2])
        writer.commit()
        assert query(committed, "SELECT balance FROM accounts WHERE id = 6") == [(balance,)]
        assert query(reader, "SELECT MAX(balance) FROM accounts WHERE id BETWEEN 6 AND 7") == [(balance,)]
    query(writer, "UPDATE accounts SET balance = 0")
    assert bank.replicas[0].run(f"SELECT balance FROM {bank.accounts} WHERE id = 6") == [(0,)]


def test_a_replica_that_lags_leaves_and_returns(bank):
    lagging, current = bank.replicas
    connection = connect_for_reads(bank, get_ports(lagging, current), max_lag=1)
    start_replication(lagging, bank.primary, delay=100)
    bank.primary.run(f"UPDATE {bank.accounts} SET balance = balance + 1 WHERE id = 8")
    wait_until(lambda: set(count_reads_by_port(connection)) == get_ports(current))

    def get_members():
        return {member["address"]: member for member in json.loads(bank.cli("status", "--json").stdout)["members"]}

    primary, behind = wait_until(
        lambda: (
            (found := get_members())[f"127.0.0.1:{lagging.port}"]["note"]
            and (found[f"127.0.0.1:{bank.primary.port}"], found[f"127.0.0.1:{lagging.port}"])
        )
    )
    assert (primary["role"], behind["role"], behind["serves_reads"]) == ("primary", "replica", False)
    assert behind["lag"] >= 1
    start_replication(lagging, current)  # A replica of a replica serves like any other.
    wait_until(lambda: set(count_reads_by_port(connection)) == get_ports(lagging, current))


def test_a_replica_that_dies_fails_no_read_and_returns(bank):
    connection, holder = connect_for_reads(bank, get_ports(*bank.replicas)), bank.connect()
    pinned_port = get_serving_port(holder)
    dead, alive = sorted(bank.replicas, key=lambda replica: replica.port != pinned_port)
    dead.kill()
    assert set(count_reads_by_port(connection)) == get_ports(alive)
    with pytest.raises(pymysql.OperationalError, match=r"1213.*a replica could not go on"):
        get_serving_port(holder)
    assert get_serving_port(holder) == alive.port
    dead.start()
    wait_until(lambda: set(count_reads_by_port(connection)) == get_ports(dead, alive))


def test_a_statement_timeout_cancels_on_the_replica(bank):
    bank.cluster.schema["timeouts"] = {"statement": 1}
    connection = connect_for_reads(bank, get_ports(*bank.replicas))
    del bank.cluster.schema["timeouts"]
    with pytest.raises(pymysql.OperationalError, match="3024"):
        query(connection, "SELECT SLEEP(100) FROM accounts WHERE id = 0")


def test_ddl_is_seen_at_once_though_the_replicas_lack_it(bank):
    connection = connect_for_reads(bank, max_lag=1000, wait=0)
    for replica in bank.replicas:
        start_replication(replica, bank.primary, delay=100)
    assert bank.cli("sql", "ALTER TABLE accounts ADD note INT INVISIBLE DEFAULT 3").returncode == 0
    assert query(connection, "SELECT note FROM accounts WHERE id = 0") == [(3,)]
    assert count_reads_by_port(connection) == {bank.primary.port: 60}


def test_a_large_combine_leaves_no_transaction_on_a_replica(bank):
    connection = connect_for_reads(bank, get_ports(*bank.replicas))
    query(connection, "CREATE TABLE entries (account INT, n INT, PRIMARY KEY (account, n))")
    query(connection, "INSERT INTO entries VALUES " + ",".join(f"({n % 7}, {n})" for n in range(800)))
    wait_until(lambda: set(count_reads_by_port(connection)) == get_ports(*bank.replicas))
    assert query(connection, "SELECT COUNT(*) FROM entries a JOIN entries b ON a.n = b.n + 1") == [(799,)]
    wait_until(lambda: {get_gtid_position(replica) for replica in bank.replicas} == {get_gtid_position(bank.primary)})


def test_a_library_moves_while_replicas_serve_reads(bank):
    connection, stop = connect_for_reads(bank, get_ports(*bank.replicas), max_lag=1000), threading.Event()
    start_replication(bank.replicas[0], bank.primary, delay=1)

    def read():
        servers = Counter()
        for _ in range(100_000):
            assert query(connection, "SELECT COUNT(*) FROM accounts") == [(ACCOUNT_COUNT,)]
            servers.update((get_serving_port(connection, 0), get_serving_port(connection, 1)))
            if stop.wait(0.002):
                break
        return servers

    bank.cluster.schema["rules"]["bank"]["libraries"] = ["dn2", "dn1"]
    bank.cluster.save()
    with ThreadPoolExecutor(1) as thread:
        read_future = thread.submit(read)
        process = bank.cli("apply", "--yes")
        stop.set()
    assert process.returncode == 0, process.stderr
    assert read_future.result()[bank.replicas[1].port]
    wait_until(lambda: {get_serving_port(connection, 1) for _ in range(4)} == get_ports(*bank.replicas))
