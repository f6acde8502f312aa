"""Writes that are known to fire triggers differently from one server.

Each is a strict expected failure. When one is fixed, remove its mark, and move its kind of trigger from
DIVERGENT_TRIGGERS to TRIGGERS in generate/writes.py.
"""

import pytest

from tests.support import LAYOUTS, assert_same, query

TABLES = {"users": {"rule": "r", "key": "id"}, "messages": {"rule": "r", "key": "id"}}
SCRIPT = [
    "CREATE TABLE users (id INT PRIMARY KEY, code INT UNIQUE, revision INT DEFAULT 0)",
    (
        "CREATE TABLE messages (id INT PRIMARY KEY, user_id INT,"
        " FOREIGN KEY (user_id) REFERENCES users (id) ON DELETE CASCADE)"
    ),
    "INSERT INTO users (id, code) VALUES (1, 10), (2, 20)",
    "INSERT INTO messages VALUES (1, 2)",
    "CREATE TRIGGER first_revision BEFORE INSERT ON users FOR EACH ROW SET NEW.revision = NEW.revision + 100",
    "CREATE TRIGGER next_revision BEFORE UPDATE ON users FOR EACH ROW SET NEW.revision = NEW.revision + 1",
    "CREATE TRIGGER reject_insert AFTER INSERT ON messages FOR EACH ROW SIGNAL SQLSTATE '45000'",
    "CREATE TRIGGER reject_delete BEFORE DELETE ON messages FOR EACH ROW SIGNAL SQLSTATE '45000'",
]
WRITES = {
    "a staged UPDATE that changes no value fires no trigger": "UPDATE users SET code = 10 WHERE id = 1",
    "a staged upsert that changes no value fires no trigger": (
        "INSERT INTO users (id, code) VALUES (3, 10) ON DUPLICATE KEY UPDATE code = VALUES(code)"
    ),
    "RETURNING misses what BEFORE INSERT assigned": "INSERT IGNORE INTO users (id, code) VALUES (3, 30) RETURNING *",
    "VALUES() misses what BEFORE INSERT assigned": (
        "INSERT INTO users VALUES (3, 10, 5) ON DUPLICATE KEY UPDATE revision = VALUES(revision)"
    ),
    "AFTER INSERT fires for a row that a foreign key rejects": "INSERT IGNORE INTO messages VALUES (2, 9)",
    "a cascade that the router enforces fires the child's trigger": "DELETE FROM users WHERE id = 2",
}


@pytest.fixture(scope="module")
def connections(make_module_cluster):
    cluster = make_module_cluster({"r": LAYOUTS["one_each"]}, TABLES)
    connections = cluster.reference(), cluster.connect()
    for connection in connections:
        for sql in SCRIPT:
            query(connection, sql)
    return connections


@pytest.mark.parametrize(
    "sql",
    [
        pytest.param(sql, marks=pytest.mark.xfail(reason=reason, raises=AssertionError), id=reason)
        for reason, sql in WRITES.items()
    ],
)
def test_write_fires_triggers_as_one_server(connections, reference, sql):
    if "RETURNING" in sql and reference.kind != "mariadb":
        pytest.skip("only MariaDB has RETURNING")
    try:
        assert_same(*connections, sql)
        for table in TABLES:
            assert_same(*connections, f"SELECT * FROM {table}")
    finally:
        for connection in connections:
            connection.rollback()
