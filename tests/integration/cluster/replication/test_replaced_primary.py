"""A paused primary resumes after a promotion, while some routers still have the old topology."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import pymysql
import pytest

from shardsql.cluster.replication.lease import LEASE_SECONDS
from shardsql.cluster.xa.recovery import Xid
from tests.support import query, wait_until
from tests.support.replication import is_writable
from tests.support.resharding import open_isolated_cluster


def replace_primary(bank):
    bank.primary.pause()
    bank.fail_over()
    bank.primary.resume()
    return next(filter(is_writable, bank.replicas))


def test_the_old_primary_stays_fenced_until_routers_refresh_and_acknowledges_nothing(open_bank):
    bank = open_bank()
    old, ids = bank.primary, range(0, 24, 2)
    replace_primary(bank)

    def write(number):
        with pytest.raises(pymysql.OperationalError, match="Lost connection"):
            old.run(f"UPDATE {bank.accounts} SET balance = 1 WHERE id = {number}")
        return time.monotonic()

    with ThreadPoolExecutor(len(ids)) as threads:
        writes = [threads.submit(write, number) for number in ids]
        waiting = "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'UPDATE%'"
        wait_until(lambda: len(old.run(waiting)) == len(ids))
        start_time = time.monotonic()
        assert "must be rebuilt" in bank.cli("failover", "dn1", "--rejoin").stderr
    assert min(future.result() for future in writes) >= start_time + LEASE_SECONDS
    assert not is_writable(old)


@pytest.mark.parametrize(("first", "second", "account"), [("dn1", "dn2", 1), ("dn2", "dn1", 0)])
def test_recovery_does_not_trust_the_old_primary_about_a_later_commit(open_bank, first, second, account):
    bank = open_bank()
    name, router = bank.cluster.name, open_isolated_cluster(bank.cluster)
    members = router.topology.get_replica_set("dn1")
    members.refresh_topology()
    members.next_refresh = members.expires_at = math.inf
    servers = {"dn1": replace_primary(bank), "dn2": bank.cluster.servers[1]}
    xid, table = Xid(f"{name}:ab:999999", first, 999999), f"{name}__bank_0{account}_g1.accounts"
    servers[first].run(f"INSERT INTO {name}__meta.decisions VALUES ('{xid.transaction}', FALSE)")
    with servers[second].connect() as coordinator:
        query(coordinator, f"XA START {xid}")
        query(coordinator, f"UPDATE {table} SET balance = 7 WHERE id = {account}")
        query(coordinator, f"XA END {xid}")
        query(coordinator, f"XA PREPARE {xid}")
    router.recovery.run_recovery_pass()
    router.pool.close_idle_connections()
    assert bank.cli("recover").returncode == 0
    assert servers[second].run(f"SELECT balance FROM {table} WHERE id = {account}") == [(7,)]
