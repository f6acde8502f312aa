"""Seeded mixes of crashes, pauses, KILLs, partitions and failovers lose no acknowledged write and tear no transfer.

SHARDSQL_FAULT_SEEDS selects other seeds than the default two: one, such as `7`, or an inclusive range, such as `0-49`.
Each pytest process has its own servers, so several can run at once.
"""

import os
import sys
from collections import defaultdict
from contextlib import ExitStack, closing

import pytest

from tests.integration.cluster.replication.fault_injection import Scenario
from tests.integration.cluster.replication.network import PartitionableRelay
from tests.integration.cluster.replication.workload import TRANSFERS
from tests.support import start_servers
from tests.support.replication import get_replication_flags

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the relays identify clients through /proc")

DEFAULT_SEEDS = (0, 1)
"""Their faults leave `failover` no reason to refuse."""
ROLLED_BACK_CODES = ("1205", "1213", "3024")


def get_seeds():
    if not (selection := os.environ.get("SHARDSQL_FAULT_SEEDS")):
        return DEFAULT_SEEDS
    first, _, last = selection.partition("-")
    return range(int(first), int(last or first) + 1)


@pytest.fixture(scope="module")
def relays():
    """Relays to three members for dn1 and one server for dn2."""
    with ExitStack() as stack:
        servers = [stack.enter_context(server) for server in start_servers(4, *get_replication_flags(), durable=True)]
        yield [stack.enter_context(closing(PartitionableRelay(server))) for server in servers]


def find_violations(journal, entries):
    """Return the operations that break each guarantee, leaving out the guarantees that hold."""
    amounts = defaultdict(list)
    for _, operation_id, amount in entries:
        amounts[operation_id].append(amount)
    writes = [record for record in journal if record["kind"] != "read"]
    acknowledged = [record for record in writes if "error" not in record]
    transfer_accounts = {account for accounts in TRANSFERS.values() for account in accounts}
    deposits = [record for record in acknowledged if record["kind"] == "deposit"]
    violations = {
        "lost": [record for record in acknowledged if record["id"] not in amounts],
        "torn": [row for row in entries if row[0] in transfer_accounts and sum(amounts[row[1]])],
        "committed after a rollback was reported": [
            record for record in writes if record.get("error", [""])[0] in ROLLED_BACK_CODES and record["id"] in amounts
        ],
        "stale": [
            read
            for read in journal
            if read["kind"] == "read" and "error" not in read
            if any(deposit["ended"] < read["id"] and deposit["id"] > read["result"] for deposit in deposits)
        ],
    }
    return {guarantee: operations for guarantee, operations in violations.items() if operations}


@pytest.mark.parametrize("seed", get_seeds())
def test_faults_lose_and_tear_nothing(seed, relays, make_cluster, capsys):
    with closing(Scenario(seed, make_cluster, relays[:3], relays[3])) as scenario:
        try:
            scenario.set_up()
            scenario.inject_faults()
            scenario.heal()
        finally:
            print(*scenario.events, sep="\n")  # pytest shows this for a failure, or with -rP.
        journal, entries = scenario.read_journal(), scenario.read_entries()
        prepared_branches = scenario.list_prepared_branches()
    acknowledged_count = sum(record["kind"] != "read" and "error" not in record for record in journal)
    error_count = sum("error" in record for record in journal)
    with capsys.disabled():
        print(
            f"\nseed {seed}: {acknowledged_count} writes acknowledged, {error_count} operations failed,"
            f" {scenario.failover_count} failovers"
        )
    assert find_violations(journal, entries) == {}
    assert prepared_branches == []
    assert "Traceback" not in scenario.error_path.read_text()
    assert acknowledged_count > 0
    assert error_count or scenario.failover_count, "the faults had no effect"
    assert scenario.failover_count or seed not in DEFAULT_SEEDS
