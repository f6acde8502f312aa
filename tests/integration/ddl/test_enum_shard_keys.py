"""An ALTER that renumbers the members of an ENUM shard key keeps every row reachable."""

from tests.support import LAYOUTS, query


def test_children_are_found_by_id_after_the_members_are_renumbered(make_cluster):
    tables = {"orders": {"rule": "r", "key": "region"}, "items": {"parent": "orders", "key": "order_id"}}
    cluster = make_cluster({"r": LAYOUTS["hash"]}, tables)
    connection = cluster.connect(autocommit=True)
    for statement in (
        "CREATE TABLE orders (id INT PRIMARY KEY, region ENUM('eu', 'us', 'asia', 'latam') NOT NULL)",
        "CREATE TABLE items (id INT PRIMARY KEY, order_id INT NOT NULL)",
        "INSERT INTO orders VALUES (1, 'eu'), (2, 'us'), (3, 'asia'), (4, 'latam')",
        "INSERT INTO items VALUES (11, 1), (12, 2), (13, 3), (14, 4)",
        "ALTER TABLE orders MODIFY region ENUM('africa', 'eu', 'us', 'asia', 'latam') NOT NULL",
    ):
        query(connection, statement)
    for order_id in range(1, 5):
        assert query(connection, "SELECT order_id FROM items WHERE id = %s", [order_id + 10]) == [(order_id,)]
    assert cluster.cli("verify").returncode == 0
