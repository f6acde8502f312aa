"""A router uses a primary only while other servers confirm it."""

from contextlib import ExitStack

import pymysql
import pytest

from shardsql.cluster.replication.lease import LEASE_SECONDS
from tests.support import query, wait_until
from tests.support.relay import Relay
from tests.support.replication import is_writable, set_semi_sync

READ = "SELECT balance FROM accounts WHERE id = 0"


@pytest.fixture
def make_partitioned_router(make_cluster):
    """Return a function that gives a connection whose relays to the replicas and to dn2 can be cut."""
    with ExitStack() as stack:

        def make(bank):
            *replicas, witness = (stack.enter_context(Relay(one)) for one in (*bank.replicas, bank.cluster.servers[1]))
            cluster = make_cluster({}, {}, [])
            dn1 = {"url": bank.primary.url, "replicas": [replica.url for replica in replicas]}
            cluster.schema = bank.cluster.schema | {"datanodes": {"dn1": dn1, "dn2": witness.url}}
            cluster.schema["timeouts"] = {"connect": 1}
            cluster.save()
            connection = cluster.connect(autocommit=True)
            assert query(connection, READ) == [(0,)]
            return connection, replicas, witness

        yield make


def cut(*relays):
    for relay in relays:
        relay.__exit__()


def read_after_lease(connection):
    query(connection, f"SELECT SLEEP({LEASE_SECONDS}) FROM accounts WHERE id = 0")
    return query(connection, READ)


@pytest.mark.parametrize("restarts", [False, True], ids=["paused", "restarted without semi-sync"])
def test_a_router_that_reaches_only_the_replaced_primary_refuses(open_bank, make_partitioned_router, restarts):
    bank = open_bank()
    connection, replicas, witness = make_partitioned_router(bank)
    cut(*replicas, witness)
    bank.primary.kill() if restarts else bank.primary.pause()
    bank.fail_over()
    query(bank.connect(autocommit=True), "UPDATE accounts SET balance = 777 WHERE id = 0")
    bank.primary.start() if restarts else bank.primary.resume()
    for statement in (READ, "UPDATE accounts SET balance = 1 WHERE id = 0"):
        with pytest.raises(pymysql.OperationalError, match="neither its replicas nor other datanodes"):
            query(connection, statement)
    assert bank.fail_over("--rejoin")["problems"] == []


@pytest.mark.parametrize("semi_sync", [True, False])
@pytest.mark.parametrize("lost", ["replicas", "witness"])
def test_replicas_or_witnesses_alone_confirm_a_primary(open_bank, make_partitioned_router, semi_sync, lost):
    connection, replicas, witness = make_partitioned_router(open_bank(semi_sync=semi_sync))
    cut(*replicas) if lost == "replicas" else cut(witness, *replicas[:semi_sync])
    assert read_after_lease(connection) == [(0,)]


def test_removing_lost_replicas_from_the_file_frees_a_primary_without_witnesses(open_bank, make_cluster):
    bank = open_bank()
    cluster = make_cluster({}, {}, [bank.primary], timeouts={"connect": 1})
    cluster.schema["datanodes"]["dn1"] = bank.cluster.schema["datanodes"]["dn1"]
    cluster.save()
    connection = cluster.connect(autocommit=True)
    query(connection, "CREATE TABLE t (id INT PRIMARY KEY)")
    for replica in bank.replicas:
        replica.pause()
    with pytest.raises(pymysql.OperationalError, match="remove them from the schema file"):
        wait_until(lambda: query(connection, "SELECT * FROM t"))
    set_semi_sync(bank.primary, False)
    cluster.schema["datanodes"]["dn1"] = bank.primary.url
    cluster.save()
    query(connection, "INSERT INTO t VALUES (1)")
    assert query(connection, "SELECT * FROM t") == [(1,)]


def test_no_promotion_while_the_witnesses_could_confirm_the_old_primary(open_bank):
    bank = open_bank()
    with Relay(bank.cluster.servers[1]) as witness:
        bank.cluster.schema["datanodes"]["dn2"] = witness.url
        bank.cluster.save()
    bank.primary.pause()
    assert "can't be recorded on dn2" in bank.cli("failover", "dn1").stderr
    assert not any(map(is_writable, bank.replicas))
