"""Every kind of layout change, with writes at every step, compared with an unsharded server that gets the same
writes.
"""

import itertools
import random

import pymysql
import pytest

from shardsql.admin.resharding.apply import repair_tables
from tests.support import Server
from tests.support.resharding import (
    FENCED_STEPS,
    HookedProgress,
    add_datanode,
    assert_no_leftovers,
    open_isolated_cluster,
    open_stale_connection,
    run_apply,
)
from tests.support.server import query

LAYOUTS = {
    "users": {"rule": "by_user", "key": "id"},
    "orders": {"rule": "by_user", "key": "user_id"},
    "items": {"parent": "orders", "key": "order_id"},
    "visits": {"rule": "by_user", "key": "user_id"},
    "labels": {"rule": "by_user", "key": "user_id"},
    "label_uses": {"rule": "by_user", "key": "user_id"},
    "products": "broadcast",
}
SETUP_SCRIPT = """
CREATE TABLE products (id INT PRIMARY KEY, price INT NOT NULL);
CREATE TABLE users (id BIGINT PRIMARY KEY, email VARCHAR(40) UNIQUE, edits INT NOT NULL DEFAULT 0);
CREATE TABLE orders (id BIGINT PRIMARY KEY, user_id BIGINT NOT NULL, region INT NOT NULL, product_id INT, KEY (region),
  FOREIGN KEY (user_id) REFERENCES users (id) ON DELETE CASCADE,
  FOREIGN KEY (product_id) REFERENCES products (id) ON DELETE SET NULL);
CREATE TABLE items (id BIGINT PRIMARY KEY, order_id BIGINT NOT NULL, quantity INT,
  FOREIGN KEY (order_id) REFERENCES orders (id) ON DELETE CASCADE);
CREATE TABLE visits (user_id BIGINT, page VARCHAR(10), KEY (page(3) DESC));
CREATE TABLE labels (user_id BIGINT, name VARCHAR(10), PRIMARY KEY (user_id, name));
CREATE TABLE label_uses (user_id BIGINT, name VARCHAR(10), n INT, PRIMARY KEY (user_id, name, n),
  FOREIGN KEY (user_id, name) REFERENCES labels (user_id, name) ON DELETE CASCADE ON UPDATE CASCADE);
CREATE TABLE notes (id BIGINT AUTO_INCREMENT PRIMARY KEY, user_id BIGINT NOT NULL, text VARCHAR(20));
CREATE TABLE folders (id INT PRIMARY KEY, parent INT, FOREIGN KEY (parent) REFERENCES folders (id) ON DELETE CASCADE);
CREATE TRIGGER counting BEFORE INSERT ON users FOR EACH ROW SET NEW.edits = NEW.edits + 1;
CREATE VIEW top_folders AS SELECT id FROM folders WHERE parent IS NULL;
CREATE VIEW note_texts AS SELECT text FROM notes;
CREATE FUNCTION twice(n INT) RETURNS INT DETERMINISTIC RETURN 2 * n;
CREATE PROCEDURE add_folder(n INT) INSERT INTO folders VALUES (n, NULL)
"""
READS = [
    *(f"SELECT * FROM {name}" for name in (*LAYOUTS, "notes", "folders", "top_folders", "note_texts")),
    "SELECT twice(id) FROM users",
    "SELECT o.id, COUNT(i.id) FROM orders o LEFT JOIN items i ON i.order_id = o.id GROUP BY o.id",
]


@pytest.fixture(scope="module")
def third():
    with Server() as server:
        yield server


@pytest.fixture(autouse=True)
def _small_tables_count_as_large(monkeypatch):
    monkeypatch.setattr("shardsql.relocation.task_copier.LARGE_TABLE_ROWS", 10)


class Shop:
    def __init__(self, cluster):
        self.cluster = cluster
        self.sharded, self.plain = open_stale_connection(cluster, autocommit=True), cluster.reference(autocommit=True)
        self._rng, self._customer_ids = random.Random(6), itertools.count(1)
        self.run(*SETUP_SCRIPT.split(";\n"), "INSERT INTO products VALUES (0, 0)")
        for _ in range(8):
            self.add_customer()

    def run(self, *statements):
        for sql in statements:
            assert query(self.sharded, sql) == query(self.plain, sql)

    def pick_value(self, table, column="id"):
        return self._rng.choice(query(self.plain, f"SELECT DISTINCT {column} FROM {table} ORDER BY 1"))[0]

    def add_customer(self):
        n = next(self._customer_ids)
        chain = [f"({10 * n + depth}, {10 * n + depth - 1 if depth else 'NULL'})" for depth in range(7)]
        self.run(
            f"INSERT INTO products VALUES ({n}, {n})",
            f"INSERT INTO users (id, email) VALUES ({n}, 'user{n}@example.com')",
            f"INSERT INTO orders VALUES ({2 * n}, {n}, {n % 7}, {n}), ({2 * n + 1}, {n}, {n % 5}, 0)",
            f"INSERT INTO items VALUES ({3 * n}, {2 * n}, 1), ({3 * n + 1}, {2 * n + 1}, 2)",
            f"INSERT INTO visits VALUES ({n}, 'home'), ({n}, 'home'), (NULL, 'p{n}')",
            f"INSERT INTO labels VALUES ({n}, 'red')",
            f"INSERT INTO label_uses VALUES ({n}, 'red', 1), ({n}, 'red', 2)",
            f"INSERT INTO notes VALUES ({n}, {n}, 'note {n}')",
            f"INSERT INTO folders VALUES {', '.join(chain)}",
        )

    def run_random_writes(self, step):
        if step in FENCED_STEPS or step == "creating tables":
            return
        self.add_customer()
        pick, number = self.pick_value, self._rng.randrange(1000)
        self.run(
            f"UPDATE users SET email = CONCAT('{number}', email) WHERE id = {pick('users')} AND LENGTH(email) < 30",
            f"UPDATE orders SET user_id = {pick('users')}, region = {number} WHERE id = {pick('orders')}",
            f"UPDATE labels SET name = 'n{number}' WHERE user_id = {pick('labels', 'user_id')}",
            f"UPDATE notes SET user_id = {number} WHERE id = {pick('notes')}",
            f"DELETE FROM labels WHERE user_id = {pick('labels', 'user_id')}",
            f"DELETE FROM products WHERE id = {pick('products')} AND id > 0",
            f"DELETE FROM visits WHERE user_id = {pick('users')} LIMIT 1",
            f"DELETE FROM users WHERE id = {pick('users')}",
            f"DELETE FROM folders WHERE id = {pick('top_folders')}",
        )

    def apply_under_writes(self):
        stages = run_apply(self.cluster, self.run_random_writes)
        self.check()
        return stages

    def check(self):
        lookups = [
            f"SELECT * FROM {table} WHERE id = {self.pick_value(table)}" for table in ("orders", "items", "notes")
        ]
        for sql in (*READS, *lookups):
            assert sorted(query(self.sharded, sql), key=repr) == sorted(query(self.plain, sql), key=repr), sql
        assert_no_leftovers(self.cluster)


@pytest.fixture(scope="module")
def shop(make_module_cluster):
    """Yield a shop that the module's tests share. Each test modifies it, and must work from any prior state."""
    rules = {"by_user": {"function": "routing_table", "libraries": ["dn1", "dn2"]}}
    shop = Shop(make_module_cluster(rules, LAYOUTS))
    with shop.sharded:
        yield shop


def test_a_datanode_joins_and_takes_a_library(shop, third):
    add_datanode(shop.cluster, third)
    shop.cluster.schema["rules"]["by_user"]["libraries"] = ["dn1", "dn3"]
    assert shop.apply_under_writes() == ["add datanode dn3", "move by_user library 1 from dn2 to dn3"]
    row_counts = shop.cluster.count_stored_rows("users")
    assert (row_counts[1], row_counts[2]) == (0, query(shop.plain, "SELECT COUNT(*) FROM users WHERE id % 2")[0][0])
    with pytest.raises(pymysql.IntegrityError):
        query(shop.sharded, f"INSERT INTO orders VALUES (9999, {shop.pick_value('users')}, 0, -1)")


def test_a_rule_gets_another_function_and_more_libraries(shop):
    shop.cluster.schema["rules"]["by_user"] = {"function": "hash_mod", "libraries": ["dn2", "dn1", "dn2"]}
    assert shop.apply_under_writes() == ["rebuild rule by_user as hash_mod over 3 libraries"]


def test_a_parent_gets_another_key(shop):
    shop.cluster.schema["tables"]["orders"]["key"] = "region"
    assert shop.apply_under_writes() == ["make orders sharded by by_user on region"]


def test_tables_change_between_single_sharded_and_broadcast(shop):
    shop.run("INSERT INTO notes VALUES (5000, 1, 'gone')", "DELETE FROM notes WHERE id = 5000")
    tables = shop.cluster.schema["tables"]
    tables |= {"notes": {"rule": "by_user", "key": "user_id"}, "visits": "broadcast", "products": "single"}
    assert len(shop.apply_under_writes()) == 1
    assert sum(map(bool, shop.cluster.count_stored_rows("notes"))) > 1
    assert generate_next_id(shop, "notes") > 5000


def generate_next_id(shop, table):
    with shop.sharded.cursor() as cursor:
        cursor.execute(f"INSERT INTO {table} (user_id) VALUES (1)")
        generated_id = cursor.lastrowid
        cursor.execute(f"DELETE FROM {table} WHERE id = {generated_id}")
    return generated_id


def test_repair_keeps_every_row_under_writes(shop):
    admin_cluster = open_isolated_cluster(shop.cluster)
    repair_tables(admin_cluster, {"items"}, HookedProgress(shop.run_random_writes))
    admin_cluster.pool.close_idle_connections()
    shop.check()


def test_removing_the_home_datanode_migrates_its_unsharded_objects(shop):
    schema, before = shop.cluster.schema, generate_next_id(shop, "notes")
    del schema["datanodes"]["dn1"]
    schema["tables"]["notes"] = "single"
    rule = schema["rules"]["by_user"]
    rule["libraries"] = ["dn2"] * len(rule["libraries"])
    assert shop.apply_under_writes()[-1] == "remove datanode dn1, making dn2 home"
    assert generate_next_id(shop, "notes") > before
    shop.run("CALL add_folder(-1)", "UPDATE top_folders SET id = -2 WHERE id = -1", "ALTER TABLE users ADD age INT")
    shop.run_random_writes("after")
    shop.check()


def test_a_removed_datanode_can_be_added_again(shop):
    add_datanode(shop.cluster, shop.cluster.servers[0], "dn1")
    shop.cluster.schema["rules"]["by_user"]["libraries"][0] = "dn1"
    run_apply(shop.cluster)
    shop.check()


TYPES = {
    "TINYINT": ["-128", "127"],
    "BIGINT UNSIGNED": ["18446744073709551615", "0"],
    "INT(6) ZEROFILL": ["42", "0"],
    "DECIMAL(65,30)": ["-" + "9" * 35 + "." + "9" * 30, "0.1"],
    "FLOAT": ["1234567.875", "3.402823466e38"],
    "DOUBLE": ["0.1e0 + 0.2e0", "4.9e-324"],
    "BIT(64)": ["0xFFFFFFFFFFFFFFFF", "b'0'"],
    "YEAR": ["0", "2155"],
    "DATE": ["'0000-00-00'", "'2024-02-29'"],
    "DATETIME(6)": ["'9999-12-31 23:59:59.999999'", "'2024-00-00'"],
    "TIMESTAMP(3) NULL": ["'2024-10-27 01:30:00.123'", "'0000-00-00'"],
    "TIME(6)": ["'-838:59:59'", "'-00:00:00.000001'"],
    "CHAR(9)": ["'NULL'", "' a'"],
    "VARCHAR(20)": [r"'it''s \\ \0\n\Z 😀 '", "'),('"],
    "VARCHAR(9) CHARACTER SET latin1": ["X'E981FF27'", "''"],
    "VARCHAR(9) CHARACTER SET sjis": ["X'955C'", "X'815F'"],
    "VARCHAR(9) CHARACTER SET utf16": ["X'005C0027'", "X'D83DDE00'"],
    "BINARY(4)": ["X'00FF'", "X'5C27'"],
    "LONGBLOB": ["REPEAT(X'00275CFFC3', 150000)", "''"],
    "ENUM('2', '1', '')": ["'1'", "'no such member'"],
    "SET('a', '1', 'c')": ["'a,c'", "''"],
    "JSON": ["""'{"a": [1.0, 1e300, "\\\\u0000\\\\"é"], "b": null}'""", "JSON_OBJECT('price', 1.10)"],
    "GEOMETRY": ["ST_GeomFromText('POINT(0.1 2)', 4326)", "ST_GeomFromText('LINESTRING(0 0,1 1)')"],
    "INT INVISIBLE": ["7", "8"],
}
MARIADB_TYPES = {"UUID": ["'123e4567-e89b-12d3-a456-426655440000'", "UUID()"], "INET6": ["'::1'", "'2001:db8::ff'"]}
SPECIAL_TABLE_NAME = "odd `t' %s {0}"


@pytest.mark.parametrize(
    "rule",
    [
        {"function": "routing_table", "libraries": ["dn2", "dn1"]},
        {"function": "consistent_hash", "libraries": ["dn1", "dn2", "dn2"]},
    ],
    ids=["remapped", "rebuilt"],
)
def test_every_type_arrives_exact_whether_copied_or_replayed(make_cluster, rule):
    rules = {"r": {"function": "routing_table", "libraries": ["dn1", "dn2"]}}
    cluster = make_cluster(rules, {SPECIAL_TABLE_NAME: {"rule": "r", "key": "k`ey"}})
    types = TYPES | (MARIADB_TYPES if cluster.servers[0].kind == "mariadb" else {})
    table, names = "`" + SPECIAL_TABLE_NAME.replace("`", "``") + "`", [f"c{number}" for number in range(len(types))]
    connection = cluster.connect(autocommit=True)
    query(connection, "SET sql_mode = '', time_zone = '+05:30'")
    columns = ", ".join(map(" ".join, zip(names, types, strict=True)))
    generated = "stored_one INT AS (c0 + 1) STORED, virtual_one INT AS (c0 + 2) VIRTUAL"
    query(connection, f"CREATE TABLE {table} (`k``ey` VARCHAR(9) PRIMARY KEY, {columns}, {generated})")
    projections = [
        f"{name} + 0e0" if kind == "FLOAT" else f"SHA2(CAST({name} AS BINARY), 256)"
        for name, kind in zip(names, types, strict=True)
    ]
    select = f"SELECT `k``ey`, {', '.join(projections)}, c19 + 0, stored_one, virtual_one FROM {table}"
    batches, expected = itertools.count(), []

    def insert(step):
        if step in ("copying", "comparing checksums", "fencing"):
            batch = next(batches)
            for number, row in enumerate([*zip(*types.values(), strict=True), ["NULL"] * len(types)]):
                values = f"'É''\\\\{batch}{number}', {', '.join(row)}"
                query(connection, f"INSERT INTO {table} (`k``ey`, {', '.join(names)}) VALUES ({values})")
            # Rows are read where they were first written, before any switch has touched them.
            expected.extend(row for row in query(connection, select) if row[0][3:-1] == str(batch))

    cluster.schema["rules"]["r"] = rule
    run_apply(cluster, insert)
    assert len(expected) >= 9
    assert sorted(query(connection, select)) == sorted(expected)
    assert_no_leftovers(cluster)
