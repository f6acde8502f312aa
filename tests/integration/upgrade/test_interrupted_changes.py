"""A move or an ALTER that the first release left unfinished is finished by this version.

Each file in data/upgrade is a dump of both datanodes, taken after the release's process was killed. The dumps stand for
users' stored clusters, so they must never be regenerated with newer code.
"""

import re
from pathlib import Path

import pymysql
import pytest
from pymysql.constants.CLIENT import MULTI_STATEMENTS

from tests.support import LAYOUTS, query
from tests.support.libraries import assert_libraries_consistent
from tests.support.resharding import assert_no_leftovers, run_apply

DUMP_DIRECTORY = Path(__file__).parents[2] / "data" / "upgrade"
TABLES = {"users": {"rule": "r", "key": "id"}, "orders": {"rule": "r", "key": "user_id"}, "rates": "broadcast"}
ORIGINAL_RULE = LAYOUTS["one_each"]
TARGET_RULE = LAYOUTS["hash"]
ALTER_SQL = "ALTER TABLE users ADD level INT NOT NULL DEFAULT 7, ADD UNIQUE (code)"
USERS = [(number, 100 + number) for number in range(1, 9)]
ORDERS = [(number, number % 8 + 1, 10 * number) for number in range(1, 13)]


def restore_cluster(make_cluster, datanodes, dump_name, rule):
    """Load the dump `dump_name` into `datanodes`, and return a cluster whose schema file has `rule`."""
    dump = (DUMP_DIRECTORY / datanodes[0].kind / f"{dump_name}.sql").read_text()
    for number, server in enumerate(datanodes, start=1):
        dump = dump.replace(f"<dn{number} port>", str(server.port))
    _, *scripts = re.split(r"(?m)^-- Datanode \w+\n", dump)
    for server, script in zip(datanodes, scripts, strict=True):
        with server.connect(client_flag=MULTI_STATEMENTS) as connection, connection.cursor() as cursor:
            cursor.execute(script)
            while cursor.nextset():
                pass
    return make_cluster({"r": rule}, TABLES, name=dump_name)


def assert_original_rows(connection):
    assert query(connection, "SELECT id, code FROM users ORDER BY id") == USERS
    assert query(connection, "SELECT * FROM orders ORDER BY id") == ORDERS
    assert query(connection, "SELECT * FROM rates") == [(1, 5)]
    for order in ORDERS:  # Routed by the global index.
        assert query(connection, "SELECT * FROM orders WHERE id = %s", order[:1]) == [order]


def assert_move_finishes(cluster):
    """Assert that `cluster` accepts reads and writes during its interrupted move, and that `apply` finishes it."""
    connection = cluster.connect(autocommit=True)
    assert_original_rows(connection)
    query(connection, "UPDATE orders SET total = total + 1")
    run_apply(cluster)
    query(connection, "UPDATE orders SET total = total - 1")
    assert_original_rows(connection)
    assert_no_leftovers(cluster)
    assert len(connection.session.placement.libraries["r"]) == len(TARGET_RULE["libraries"])
    query(connection, "INSERT INTO orders (user_id, total) VALUES (1, 0)")
    assert query(connection, "SELECT LAST_INSERT_ID()")[0][0] > len(ORDERS)


def assert_alter_applied(cluster):
    connection = cluster.connect(autocommit=True)
    assert_original_rows(connection)
    assert query(connection, "SELECT * FROM users ORDER BY id") == [(*user, 7) for user in USERS]
    with pytest.raises(pymysql.IntegrityError, match="Duplicate entry '101'"):
        query(connection, "INSERT INTO users (id, code) VALUES (10, 101)")
    assert_libraries_consistent(cluster)
    assert_no_leftovers(cluster)


@pytest.mark.parametrize("dump_name", ["move_copied", "move_fenced", "move_switched"])
def test_apply_finishes_an_interrupted_move(make_cluster, datanodes, dump_name):
    cluster = restore_cluster(make_cluster, datanodes, dump_name, TARGET_RULE)
    assert '"move":' in datanodes[0].run(f"SELECT document FROM {dump_name}__meta.placement")[0][0]
    assert_move_finishes(cluster)


def test_recover_finishes_an_alter_that_changed_only_one_library(make_cluster, datanodes):
    cluster = restore_cluster(make_cluster, datanodes, "alter_partial", ORIGINAL_RULE)
    result = cluster.cli("recover")
    assert f"DDL finished: {ALTER_SQL}" in " ".join(result.stdout.split()), result.stdout + result.stderr
    assert_alter_applied(cluster)
