"""Tables split inside their libraries, compared with an unsharded server."""

import json

import pymysql
import pytest

from shardsql import load_schema
from shardsql.admin.inspection.verify import verify_cluster
from shardsql.admin.resharding.apply import apply_schema
from shardsql.cluster.cluster import Cluster
from shardsql.ddl.executor import DdlExecutor
from shardsql.relocation.progress import Progress
from tests.support import LAYOUTS, query
from tests.support.compare import assert_same, capture_outcome

RULES = {
    "by_user": LAYOUTS["one_each"],
    "dealt": {"function": "routing_table", "libraries": ["dn1", "dn2"], "buckets": 3},
}
BY_ORDER = {"key": "order_id", "function": "routing_table", "tables": 3}
TABLES = {
    "users": {"rule": "by_user", "key": "id"},
    "orders": {"rule": "by_user", "key": "user_id", "id_column": "order_id", "split": BY_ORDER},
    "lines_": {"rule": "by_user", "key": "user_id", "split": BY_ORDER},
    "notes": {"parent": "orders", "key": "order_id"},
    "logs": {"rule": "dealt", "key": "k", "split": "buckets"},
}
SCRIPT = [
    "CREATE TABLE users (id INT PRIMARY KEY, n INT NOT NULL DEFAULT 0)",
    """CREATE TABLE orders (order_id BIGINT NOT NULL {ids} PRIMARY KEY, user_id INT NOT NULL, code VARCHAR(8) UNIQUE,
        state ENUM('new', 'paid', 'done') NOT NULL DEFAULT 'new', total INT CHECK (total >= 0), KEY by_total (total),
        FOREIGN KEY (user_id) REFERENCES users (id) ON DELETE CASCADE)""",
    "CREATE TABLE lines_ (user_id INT, order_id BIGINT, n INT, qty INT, PRIMARY KEY (user_id, order_id, n))",
    """CREATE TABLE notes (id INT PRIMARY KEY, order_id BIGINT NOT NULL,
        FOREIGN KEY (order_id) REFERENCES orders (order_id) ON DELETE CASCADE ON UPDATE CASCADE)""",
    "CREATE TABLE logs (k INT, body TEXT)",
    "INSERT INTO users (id) VALUES (1), (2), (3), (4), (5)",
    "INSERT INTO orders VALUES "
    + ", ".join(f"({n}, {n % 4 + 1}, 'c{n}', {n % 3 + 1}, {n * 7 % 31})" for n in range(1, 25)),
    "INSERT INTO lines_ VALUES " + ", ".join(f"({n // 2 % 4 + 1}, {n // 2}, {n % 2}, {n})" for n in range(2, 36)),
    "INSERT INTO notes VALUES " + ", ".join(f"({n}, {n * 2})" for n in range(1, 11)),
    "INSERT INTO logs VALUES " + ", ".join(f"({n % 7}, 'b{n % 5}')" for n in range(20)) + ", (NULL, 'none')",
]


def _create_populated_cluster(cluster_factory, **options):
    cluster = cluster_factory(RULES, TABLES)
    connections = cluster.reference(**options), cluster.connect(**options)
    for connection, ids in zip(connections, ("AUTO_INCREMENT", ""), strict=True):
        for sql in SCRIPT:
            query(connection, sql.format(ids=ids))
        connection.commit()
    return cluster, connections


@pytest.fixture(scope="module")
def shop(make_module_cluster):
    return _create_populated_cluster(make_module_cluster)


@pytest.fixture
def both(shop):
    yield shop[1]
    for connection in shop[1]:
        connection.rollback()


def _assert_same_rows(connections):
    for table in TABLES:
        assert assert_same(*connections, f"SELECT * FROM {table}").error is None
    for order in range(1, 32):  # By the index, and in the one part.
        assert_same(*connections, f"SELECT * FROM orders WHERE order_id = {order}")


def test_rows_are_in_the_parts_that_the_functions_choose(shop):
    cluster, _ = shop
    for library, server in enumerate(cluster.servers):
        for part in range(3):
            stored = server.run(f"SELECT user_id, order_id FROM {cluster.name}__by_user_0{library}_g1.orders_{part}")
            assert {(user % 2, order % 3) for user, order in stored} == {(library, part)}
        tables = server.run(f"SHOW TABLES FROM {cluster.name}__dealt_0{library}_g1")
        assert [name for (name,) in tables] == [["logs_0", "logs_2"], ["logs_1"]][library]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM orders WHERE user_id = 2 AND order_id = 5",
        "SELECT orders.total + 1, orders.* FROM orders WHERE order_id IN (3, 6, 7)",
        "SELECT * FROM orders FORCE INDEX (by_total) WHERE user_id = 2 ORDER BY total DESC LIMIT 2, 3",
        "SELECT state + 0, order_id FROM orders WHERE user_id = 3 ORDER BY state, order_id",
        "SELECT order_id FROM orders WHERE code = 'C7' FOR UPDATE",
        "SELECT user_id, COUNT(*), AVG(total) FROM orders GROUP BY user_id HAVING COUNT(*) > 2",
        "SELECT COUNT(DISTINCT user_id), MAX(total) FROM orders",
        "SELECT DISTINCT user_id FROM orders",
        "SELECT order_id, RANK() OVER (PARTITION BY user_id ORDER BY total) FROM orders",
        "SELECT * FROM orders JOIN lines_ USING (user_id, order_id)",
        "SELECT * FROM orders o JOIN lines_ l ON l.order_id = o.order_id WHERE o.user_id = 2",
        "SELECT COUNT(*) FROM orders o JOIN lines_ l ON l.user_id = o.user_id",
        "SELECT * FROM orders a JOIN orders b USING (user_id) WHERE user_id = 2 AND a.order_id = 1 AND b.order_id = 5",
        "SELECT o.order_id, l.qty FROM orders o LEFT JOIN lines_ l USING (user_id, order_id)",
        "SELECT u.id, COUNT(o.order_id) FROM users u LEFT JOIN orders o ON o.user_id = u.id GROUP BY u.id",
        "SELECT u.id, SUM(total) FROM users u JOIN orders o ON o.user_id = u.id GROUP BY u.id",
        "SELECT id FROM users WHERE id IN (SELECT user_id FROM orders)",
        "SELECT id, (SELECT MAX(total) FROM orders WHERE user_id = users.id) FROM users WHERE id = 2",
        "SELECT * FROM notes JOIN orders USING (order_id)",
        "SELECT k, COUNT(*) FROM logs GROUP BY k",
        "SELECT * FROM logs WHERE k = 5 OR k IS NULL",
        "SELECT * FROM logs WHERE k BETWEEN 2 AND 3",
        "SHOW TABLES",
        "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE()",
    ],
)
def test_reads(both, sql):
    assert assert_same(*both, sql).rows


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("INSERT INTO orders (order_id, user_id) VALUES (28, 1), (29, 1), (30, 2)", None),
        ("INSERT INTO orders (order_id, user_id) VALUES (25 + 1, 1)", None),
        ("INSERT INTO orders (order_id, user_id) VALUES (5, 1)", 1062),
        ("INSERT INTO orders (order_id, user_id, code) VALUES (30, 2, 'c1')", 1062),
        ("INSERT INTO orders (order_id, user_id) VALUES (30, 9)", 1452),
        ("INSERT INTO orders (order_id, user_id) VALUES (5, 1) ON DUPLICATE KEY UPDATE total = orders.total + 1", None),
        ("INSERT INTO orders (order_id, user_id, code) VALUES (30, 2, 'c1') ON DUPLICATE KEY UPDATE total = 0", None),
        ("INSERT INTO lines_ VALUES (2, 1, 0, 1), (2, 2, 0, 1) ON DUPLICATE KEY UPDATE qty = lines_.qty + 9", None),
        ("INSERT INTO lines_ VALUES (2, 1, 0, 1) ON DUPLICATE KEY UPDATE order_id = 26", None),
        ("REPLACE INTO orders (order_id, user_id, code) VALUES (3, 1, 'c5')", None),
        ("INSERT INTO logs SELECT user_id, code FROM orders", None),
        ("INSERT INTO notes VALUES (20, 7)", None),
        ("UPDATE orders SET total = total + 1 WHERE orders.user_id = 2", None),
        ("UPDATE orders SET total = 0 ORDER BY total DESC LIMIT 4", None),
        ("UPDATE orders SET order_id = 27 WHERE order_id = 4", None),
        ("UPDATE orders SET user_id = 2 WHERE order_id IN (2, 4, 6)", None),
        ("UPDATE lines_ SET order_id = order_id + 100", None),
        ("UPDATE logs SET k = k + 2", None),
        ("UPDATE users u JOIN orders o ON o.user_id = u.id SET u.n = u.n + 1", None),
        ("UPDATE lines_ l JOIN orders o USING (user_id, order_id) SET l.qty = o.total", None),
        ("DELETE FROM lines_ WHERE lines_.qty > 20", None),
        ("DELETE FROM lines_ WHERE lines_.user_id = 2 LIMIT 100", None),
        ("DELETE FROM lines_ WHERE EXISTS (SELECT 1 FROM users WHERE id = lines_.user_id AND id < 3)", None),
        ("DELETE lines_ FROM lines_ JOIN users ON id = user_id WHERE id > 2", None),
        ("DELETE FROM orders WHERE total < 12", None),
        ("DELETE FROM users WHERE id = 3", None),
    ],
)
def test_writes(both, sql, error):
    outcome = assert_same(*both, sql)
    assert (outcome.error and outcome.error[1]) == error
    assert error or outcome.rowcount
    _assert_same_rows(both)


def test_an_error_names_the_table_and_not_its_part(both):
    with pytest.raises(pymysql.IntegrityError, match=r"for key '(lines_\.)?PRIMARY'"):
        query(both[1], "INSERT INTO lines_ VALUES (2, 1, 0, 1)")


def test_a_point_read_queries_one_part(both):
    query(both[1], "SELECT * FROM orders WHERE user_id = 2 AND order_id = 5")
    assert (both[1].session.strategy, both[1].session.library_count) == ("route", 1)
    for order in ("9", "'13'", "17.0", "1e0"):
        assert assert_same(*both, f"SELECT * FROM orders WHERE user_id = 2 AND order_id = {order}").rows
    assert query(both[1], "EXPLAIN SELECT * FROM orders WHERE user_id = 2")


def test_a_locking_read_locks_its_rows_in_every_part(shop, both):
    query(both[1], "SELECT * FROM orders WHERE user_id = 2 FOR UPDATE")
    other = shop[0].connect(autocommit=True)
    assert {user for (user,) in query(other, "SELECT user_id FROM orders FOR UPDATE SKIP LOCKED")} >= {1, 3}
    assert not query(other, "SELECT * FROM orders WHERE user_id = 2 FOR UPDATE SKIP LOCKED")


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO orders (user_id, total) VALUES (1, 99), (1, 99), (1, 99)",
        "INSERT INTO orders (user_id, total) SELECT 1, 99 FROM users LIMIT 3",
        "INSERT IGNORE INTO orders (user_id, total, code) VALUES (1, 99, ''), (1, 99, 'c1'), (1, 99, 1), (1, 99, 2)",
    ],
)
def test_ids_for_a_column_that_is_not_auto_increment(both, sql):
    query(both[1], sql)
    ids = [order_id for (order_id,) in query(both[1], "SELECT order_id FROM orders WHERE total = 99 ORDER BY 1")]
    assert len(ids) == 3
    assert ids[0] == query(both[1], "SELECT LAST_INSERT_ID()")[0][0] > 24
    assert all(query(both[1], f"SELECT 1 FROM orders WHERE order_id = {order_id}") for order_id in ids)


@pytest.mark.parametrize(
    "sql",
    [
        "RENAME TABLE logs TO journal",
        "CREATE TRIGGER stamp BEFORE INSERT ON logs FOR EACH ROW SET NEW.body = ''",
        "ALTER TABLE lines_ ADD CONSTRAINT positive CHECK (qty > 0)",
        "ALTER TABLE lines_ MODIFY order_id VARCHAR(20)",
    ],
)
def test_what_parts_cannot_have_is_refused(both, sql):
    with pytest.raises(pymysql.NotSupportedError):
        query(both[1], sql)


class _ConcurrentWrites(Progress):
    """Moves rows to other parts after they have been copied."""

    def __init__(self, connections):
        super().__init__()
        self._connections = connections

    def start_step(self, step):
        if step == "catching up":
            for sql in (
                "UPDATE orders SET total = total + 1, user_id = 5 - user_id WHERE order_id < 9",
                "UPDATE orders SET order_id = order_id + 100 WHERE code = 'c4'",
                "UPDATE logs SET k = k + 1",
            ):
                assert assert_same(*self._connections, sql).rowcount


def test_ddl_and_moves_reach_every_part(make_cluster, monkeypatch, reference):
    cluster, connections = _create_populated_cluster(make_cluster, autocommit=True)
    run_step, alter_sql = DdlExecutor.execute_step, "ALTER TABLE orders ADD extra INT NOT NULL DEFAULT 7 AFTER user_id"

    def run_step_or_fail(self, step, *arguments):
        if step.table == "orders_1":
            raise pymysql.OperationalError(1114, "The table is full")
        run_step(self, step, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(DdlExecutor, "execute_step", run_step_or_fail)
        with pytest.raises(pymysql.OperationalError, match="half done"):
            query(connections[1], alter_sql)
    for sql, error in {
        alter_sql: None,
        "ALTER TABLE orders DROP CONSTRAINT orders_chk_1": 1091 if reference.kind == "mariadb" else None,
        "CREATE UNIQUE INDEX one_qty ON lines_ (qty)": None,
        "INSERT INTO lines_ VALUES (2, 3, 9, 2)": 1062,
        "ALTER TABLE lines_ ADD UNIQUE (user_id, n)": 1062,
        "ALTER TABLE orders MODIFY total INT CHECK (total < 99)": None,
        "TRUNCATE logs": None,
        "INSERT INTO logs VALUES (1, 'a'), (2, 'b'), (3, 'c')": None,
    }.items():
        for outcome in (capture_outcome(connection, sql) for connection in connections):
            assert (outcome.error and outcome.error[1]) == error, sql
    cluster.schema["rules"]["dealt"]["libraries"] = ["dn2", "dn1"]
    cluster.schema["tables"]["orders"]["split"] = {"key": "total", "function": "hash_mod", "tables": 2}
    cluster.save()
    assert cluster.cli("plan").returncode == 0
    admin_cluster = Cluster(load_schema(cluster.path))
    apply_schema(admin_cluster, admin_cluster.schema, _ConcurrentWrites(connections))
    assert verify_cluster(admin_cluster).problems == []
    _assert_same_rows(connections)
    listed = json.loads(cluster.cli("status", "--json").stdout)["tables"]
    assert [entry["rows"] for entry in listed if entry["name"] == "orders"] == [24]
    query(connections[1], "DROP TABLE logs")
    tables_sql = f"SELECT table_name FROM information_schema.tables WHERE table_schema LIKE '{cluster.name}\\_%'"
    remaining = {name for server in cluster.servers for (name,) in server.run(tables_sql)}
    assert {name for name in remaining if name.startswith(("logs", "orders"))} == {"orders", "orders_0", "orders_1"}
