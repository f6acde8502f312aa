"""The number of round trips for each kind of statement. On a real network they are most of its cost."""

import pytest

from tests.support import LAYOUTS, query
from tests.support.relay import Relay

TABLES = {
    "users": {"rule": "r", "key": "id"},
    "orders": {"rule": "r", "key": "user_id"},
    "items": {"parent": "orders", "key": "order_id"},
}
SETUP = (
    "CREATE TABLE users (id BIGINT PRIMARY KEY, n INT)",
    "CREATE TABLE orders (id BIGINT AUTO_INCREMENT PRIMARY KEY, user_id BIGINT, n INT)",
    "CREATE TABLE items (order_id BIGINT, line INT, FOREIGN KEY (order_id) REFERENCES orders (id))",
    "INSERT INTO users VALUES (1, 1), (2, 2), (3, 3), (4, 4)",
    "INSERT INTO orders (id, user_id) VALUES (8, 4)",
    "COMMIT",
)
CASES = {
    "a point read": (["SELECT * FROM users WHERE id = 2"], [1, 0]),
    "a read by a global index": (["SELECT * FROM orders WHERE id = 8"], [1, 0]),
    "a read of an id that no row has": (["SELECT * FROM orders WHERE id = 16"], [2, 0]),
    "a read of no children": (["SELECT * FROM items WHERE order_id = 8"], [2, 0]),
    "an update that changes nothing": (["UPDATE orders SET n = NULL WHERE id = 8"], [1, 0]),
    "a delete by a global index": (["DELETE FROM orders WHERE id = 8"], [2, 0]),
    "a scatter": (["SELECT * FROM users ORDER BY n LIMIT 2"], [1, 1]),
    "a combine": (["SELECT AVG(n) FROM users"], [2, 1]),
    "a write on one datanode": (["UPDATE users SET n = n + 1 WHERE id IN (2, 4)", "COMMIT"], [2, 0]),
    "a savepoint": (["SAVEPOINT a", "UPDATE users SET n = n + 1 WHERE id = 2", "RELEASE SAVEPOINT a"], [1, 0]),
    "an insert into every library": (["INSERT INTO users VALUES (5, 0), (6, 0), (7, 0), (8, 0)"], [1, 1]),
    "an order and its items": (
        ["INSERT INTO orders (id, user_id) VALUES (12, 4)", "INSERT INTO items VALUES (12, 1), (12, 2)"],
        [2, 0],
    ),
    "a write on two datanodes": (
        ["UPDATE users SET n = n + 1 WHERE id = 2", "UPDATE users SET n = n + 1 WHERE id = 1", "COMMIT"],
        [3, 3],
    ),
}


@pytest.fixture(scope="module")
def relayed(make_module_cluster, datanodes):
    with (
        Relay(datanodes[0]) as first,
        Relay(datanodes[1]) as second,
        make_module_cluster({"r": LAYOUTS["modulo"]}, TABLES, [first, second]).connect() as connection,
    ):
        for sql in SETUP:
            query(connection, sql)
        yield connection, (first, second)


def _find_client_ports(connection, relays):
    """Return the client port of `connection` on each relay, found by a marker query since maintenance uses the relays
    too.
    """
    query(connection, "SELECT 'the marker' FROM users")
    return [next(port for port, data in reversed(relay.requests) if b"the marker" in data) for relay in relays]


@pytest.mark.parametrize(("statements", "most"), CASES.values(), ids=CASES)
def test_requests_to_each_datanode(relayed, statements, most):
    connection, relays = relayed
    ports = _find_client_ports(connection, relays)
    for _ in range(2):  # The first time also asks for types.
        connection.rollback()
        before = [len(relay.requests) for relay in relays]
        for sql in statements:
            query(connection, sql)
    counts = [
        sum(sender == port for sender, _ in relay.requests[start:])
        for relay, port, start in zip(relays, ports, before, strict=True)
    ]
    assert 0 < sum(counts) <= sum(most)
    assert max(counts) <= max(most)
