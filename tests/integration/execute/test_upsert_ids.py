"""An upsert by a global key never lets a library generate an id, which could be that of a row being inserted."""

import pytest

from tests.support import LAYOUTS, query


@pytest.mark.parametrize("key", ["id", "team"])
def test_an_upsert_does_not_use_the_counter_of_the_library(make_cluster, key):
    cluster = make_cluster({"r": LAYOUTS["one_each"]}, {"users": {"rule": "r", "key": key}})
    connection = cluster.connect(autocommit=True)
    query(connection, "CREATE TABLE users (id INT AUTO_INCREMENT PRIMARY KEY, team INT, code CHAR(9) UNIQUE, n INT)")
    query(connection, "INSERT INTO users VALUES (2, 0, 'a', 1)")
    # A library's exhausted counter yields this row's id again, so the collision needs no race.
    cluster.servers[0].run(f"INSERT INTO {cluster.name}__r_00_g1.users VALUES ({2**31 - 1}, 0, 'b', 1)")
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO users (team, code, n) VALUES (0, 'a', 1) ON DUPLICATE KEY UPDATE n = n + 1")
        assert (cursor.rowcount, cursor.lastrowid) == (2, 2)
    assert query(connection, "SELECT code, n FROM users ORDER BY code") == [("a", 2), ("b", 1)]
