"""The datanodes must hold the cluster that the file names."""

import logging
import os
import shutil

import pytest

import shardsql
from shardsql.cluster.cluster import open_cluster
from tests.integration.transaction.bank import ACCOUNT_COUNT, FORK_CONTEXT, create_bank, deposit, read_balances
from tests.support import query

COUNT = "SELECT COUNT(*) FROM accounts"


def count_with_new_router(cluster):
    """Count the accounts through a copy of the schema file.

    State is cached per path, so this simulates a new process.
    """
    copy = cluster.path.with_name(f"{os.urandom(4).hex()}.yaml")
    shutil.copy(cluster.path, copy)
    with shardsql.connect(copy) as connection:
        return query(connection, COUNT)


@pytest.mark.parametrize("emptied", [0, 1])
def test_an_emptied_datanode_is_an_error_and_is_not_reinitialized(make_cluster, emptied):
    bank = create_bank(make_cluster)
    connection, server = bank.connect(), bank.servers[emptied]
    for database in bank.databases(server):
        server.run(f"DROP DATABASE `{database}`")
    with pytest.raises(shardsql.ClusterError, match=f"dn{emptied + 1} .* is empty"):
        count_with_new_router(bank)
    open_cluster(bank.path).pool.close_idle_connections()  # As a server that was replaced would have.
    with pytest.raises(shardsql.ClusterError, match="is empty"):
        query(connection, COUNT)
    assert bank.databases(server) == []


def test_another_cluster_of_the_same_name(make_cluster, reference):
    bank = create_bank(make_cluster)
    create_bank(make_cluster, [reference], name=bank.name)
    bank.schema["datanodes"]["dn2"] = reference.url
    bank.save()
    with pytest.raises(shardsql.ClusterError, match="another cluster that is also named"):
        count_with_new_router(bank)


def test_swapped_urls(make_cluster):
    bank = create_bank(make_cluster)
    bank.schema["datanodes"] = {"dn1": bank.servers[1].url, "dn2": bank.servers[0].url}
    bank.save()
    with pytest.raises(shardsql.ClusterError, match="the cluster knows as dn2"):
        count_with_new_router(bank)


def test_one_server_listed_twice(make_cluster, datanodes):
    with pytest.raises(shardsql.ClusterError, match="same server"):
        create_bank(make_cluster, [datanodes[0], datanodes[0]])


def test_a_file_that_disagrees_routes_as_the_cluster_does_and_logs_one_line(make_cluster, caplog):
    bank = create_bank(make_cluster)
    bank.schema["rules"]["bank"]["libraries"] = ["dn2", "dn1", "dn2"]
    bank.schema["datanodes"] = dict(reversed(bank.schema["datanodes"].items()))
    bank.save()
    with caplog.at_level(logging.WARNING, "shardsql"):
        for account in range(3):
            deposit(bank.connect(autocommit=True), account)
    assert read_balances(bank, 0, 1, 2) == [1, 1, 1]
    assert query(bank.connect(), COUNT) == [(ACCOUNT_COUNT,)]
    assert len([message for message in caplog.messages if "shardsql plan" in message]) == 1


def test_several_processes_create_the_cluster_at_once(make_cluster):
    rules = {"bank": {"function": "routing_table", "libraries": ["dn1", "dn2"]}}
    cluster, start = make_cluster(rules, {"accounts": {"rule": "bank", "key": "id"}}), FORK_CONTEXT.Barrier(6)

    def create_and_insert(number):
        start.wait(60)
        connection = cluster.connect(autocommit=True)
        query(connection, "CREATE TABLE IF NOT EXISTS accounts (id INT PRIMARY KEY)")
        query(connection, "INSERT INTO accounts VALUES (%s)", [number])

    processes = [FORK_CONTEXT.Process(target=create_and_insert, args=(number,), daemon=True) for number in range(6)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * 6
    assert cluster.count_stored_rows("accounts") == [3, 3]
