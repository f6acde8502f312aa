"""Adoption, under an imported schema, of rows that were placed by the legacy systems' formulas without shardsql."""

import json
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import pymysql
import pytest
import yaml

from shardsql import SchemaError, load_schema
from shardsql.admin.inspection.verify import verify_cluster
from shardsql.admin.migration.adopt import adopt_tables
from shardsql.admin.resharding.apply import apply_schema
from shardsql.cluster.cluster import Cluster, open_cluster
from shardsql.ddl.executor import DdlExecutor
from shardsql.errors import ClusterError
from shardsql.importers.cobar import import_cobar
from shardsql.importers.shardingsphere import import_shardingsphere
from tests.integration.proxy.running import USERS, ProxyProcess
from tests.support import query
from tests.support.compare import assert_same, capture_outcome

DATA = Path(__file__).parents[2] / "data"
CASES = json.loads((DATA / "placement.json").read_text())


def _get_test_vectors(kind, **rule):
    """Return keys of type `kind`, each with the index among three libraries that the legacy system computed.

    Keys with trailing spaces are omitted: the legacy systems distinguish 'a' from 'a ', and a server does not.
    """
    pairs = [pair for case in CASES if (case["rule"], case["libraries"]) == (rule, 3) for pair in case["vectors"]]
    return {key: index for key, index in pairs if type(key) is kind and str(key) == str(key).rstrip()}


class LegacySystem:
    """The databases of a legacy sharded system, and a reference server that also gets every row."""

    def __init__(self, cluster, locations):
        self.cluster, self.reference = cluster, cluster.reference(autocommit=True)
        self.names = [name for _, name in locations]
        self.connections = []
        for server, name in locations:
            server.run(f"CREATE DATABASE {name}")
            self.connections.append(server.connect(name, autocommit=True))

    def create(self, table, body, shards, logical_body=None):
        query(self.reference, f"CREATE TABLE {table} ({logical_body or body})")
        for index, name in shards:
            query(self.connections[index], f"CREATE TABLE {name} ({body.replace('#', name[-1])})")

    def insert(self, table, row, *shards):
        query(self.reference, f"INSERT INTO {table} VALUES %s", [row])
        for index, name in shards:
            query(self.connections[index], f"INSERT INTO {name} VALUES %s", [row])

    def rows(self, index, sql):
        return list(query(self.connections[index], sql))

    def snapshot_tables(self):
        tables = [(connection, name) for connection in self.connections for (name,) in query(connection, "SHOW TABLES")]
        return [
            (query(connection, f"SHOW CREATE TABLE {name}"), query(connection, f"SELECT * FROM {name}"))
            for connection, name in tables
        ]

    def adopt(self, **options):
        return adopt_tables(Cluster(load_schema(self.cluster.path)), **options)

    def assert_same_results(self, *statements):
        connection = self.cluster.connect(autocommit=True)
        return [assert_same(self.reference, connection, sql) for sql in statements]


@pytest.fixture
def old_system(make_cluster):
    systems = []

    def make(imported, locations):
        schema = yaml.safe_load(imported)
        extra = {key: schema[key] for key in ("adopt_from",) if key in schema}
        systems.append(LegacySystem(make_cluster(schema["rules"], schema["tables"], **extra), locations))
        return systems[-1]

    yield make
    for connection in (connection for system in systems for connection in system.connections):
        connection.close()


@pytest.fixture
def market(old_system, datanodes, tmp_path):
    """Return a Cobar system with a default node, and three more nodes that three rules share."""
    prefix = f"market{secrets.token_hex(3)}x"
    shutil.copytree(DATA / "cobar", tmp_path / "cobar")
    file = tmp_path / "cobar" / "schema.xml"
    file.write_text(file.read_text().replace("/market", f"/{prefix}"))
    first_server, second_server = datanodes
    locations = [
        (first_server, f"{prefix}1"),
        (first_server, f"{prefix}2"),
        (second_server, f"{prefix}3"),
        (first_server, f"{prefix}_main"),
    ]
    old = old_system(import_cobar(file.parent), locations)
    old.create("notices", "id INT AUTO_INCREMENT PRIMARY KEY, body TEXT", [(3, "notices")])
    old.create("unlisted", "id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES notices (id)", [(3, "unlisted")])
    old.insert("notices", (1, "hello"), (3, "notices"))
    old.insert("unlisted", (1,), (3, "unlisted"))
    offers = "id INT AUTO_INCREMENT PRIMARY KEY, member_id BIGINT NOT NULL, title VARCHAR(20)"
    old.create("offers", offers, [(index, "offers") for index in range(3)])
    old.create("logins", "login VARCHAR(60) COLLATE utf8mb4_bin, visits INT", [(n, "logins") for n in range(3)])
    old.create("branches", "region VARCHAR(9) PRIMARY KEY", [(2, "branches"), (0, "branches")])
    slots = {"count": [2, 1], "length": [256, 512]}
    old.members = _get_test_vectors(int, function="partition_by_long", **slots)
    old.logins = _get_test_vectors(str, function="partition_by_string", **slots, slice=":")
    for serial, (member, index) in enumerate(old.members.items(), 1):
        old.insert("offers", (serial, member, f"offer {serial}"), (index, "offers"))
    for login, index in old.logins.items():
        old.insert("logins", (login, 1), (index, "logins"))
    for region, index in {"north": 2, "south": 0}.items():
        old.insert("branches", (region,), (index, "branches"))
    return old


def test_a_cobar_layout_reads_and_writes_rows_placed_beforehand(market):
    with pytest.raises(ClusterError, match="shardsql adopt"):
        market.cluster.connect()
    process = market.cluster.cli("adopt")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Adopted 5 tables" in process.stdout
    assert "yours to create: bids" in process.stdout
    connection = market.cluster.connect(autocommit=True)
    for table, column, keys in (("offers", "member_id", market.members), ("logins", "login", market.logins)):
        assert len(keys) > 20
        for key in keys:
            assert assert_same(market.reference, connection, f"SELECT * FROM {table} WHERE {column} = %s", [key]).rows
    outcomes = market.assert_same_results(
        "SELECT * FROM offers WHERE id = 9",
        "SELECT * FROM branches WHERE region = 'north'",
        "INSERT INTO offers VALUES (9, 256, 'taken')",
        "DELETE FROM notices",
        "INSERT INTO offers VALUES (1000, 300, 'new')",
        "UPDATE offers SET member_id = 600 WHERE id = 2",
        "INSERT INTO notices (body) VALUES ('again')",
        "SELECT * FROM offers LEFT JOIN notices USING (id)",
    )
    assert [outcome.error and outcome.error[1] for outcome in outcomes] == [None, None, 1062, 1451, *[None] * 4]
    assert market.rows(1, "SELECT id FROM offers WHERE member_id = 300") == [(1000,)]
    assert market.rows(2, "SELECT member_id FROM offers WHERE id = 2") == [(600,)]
    query(connection, "CREATE TABLE bids (member_id BIGINT)")
    query(connection, "INSERT INTO bids VALUES (256)")
    assert market.rows(1, "SELECT * FROM bids") == [(256,)]
    assert verify_cluster(open_cluster(market.cluster.path)).problems == []


def test_the_audit_changes_nothing_until_a_repair_is_chosen(market):
    query(market.connections[0], "INSERT INTO offers VALUES (500, 700, 'astray')")
    query(market.reference, "INSERT INTO offers VALUES (500, 700, 'astray')")
    market.insert("offers", (501, 300, "twice"), (1, "offers"), (2, "offers"))
    market.insert("offers", (502, 1, "mine"), (0, "offers"))
    query(market.connections[1], "INSERT INTO offers VALUES (502, 300, 'theirs')")
    before = market.snapshot_tables()
    process = market.cluster.cli("adopt", "--repair", "--json")
    faults = json.loads(process.stdout)["faults"]
    assert process.returncode == 1
    assert sorted(fault["kind"] for fault in faults) == ["conflict", "duplicated", "misplaced", "misplaced"]
    first, _, third = (f"{name}.offers" for name in market.names[:3])
    assert faults[0]["text"] == f"1 of the rows in {first} on dn1 belong in {third} on dn2"
    assert market.snapshot_tables() == before
    query(market.connections[1], "DELETE FROM offers WHERE id = 502")
    assert not market.adopt().adopted
    with pytest.raises(ClusterError, match="shardsql adopt"):
        market.cluster.connect()
    report = market.adopt(repair=True)
    assert (report.adopted, len(report.repaired)) == (True, 3)
    assert all(
        outcome.rows
        for outcome in market.assert_same_results("SELECT * FROM offers", "SELECT * FROM offers WHERE member_id = 700")
    )
    connection = market.cluster.connect()
    query(connection, "INSERT INTO offers (member_id) VALUES (1)")
    assert query(connection, "SELECT LAST_INSERT_ID()")[0][0] > 502


def test_definitions_must_agree_and_the_file_can_be_corrected(market):
    query(market.connections[1], "ALTER TABLE offers ADD extra INT")
    query(market.connections[2], "RENAME TABLE logins TO elsewhere")
    texts = [fault.text for fault in market.adopt().problems]
    assert len(texts) == 2
    assert texts[0].startswith(f"{market.names[1]}.offers on dn1 has column 4, `extra`")
    assert texts[1] == f"{market.names[2]}.logins on dn2 is missing"
    query(market.connections[1], "ALTER TABLE offers DROP extra")
    query(market.connections[2], "RENAME TABLE elsewhere TO logins")
    databases = market.cluster.schema["rules"]["byMember"]["databases"] = [market.names[n] for n in (1, 0, 2)]
    market.cluster.save()
    assert {fault.kind for fault in market.adopt(dry_run=True).problems} == {"misplaced"}
    databases[:2] = market.names[:2]
    market.cluster.save()
    assert market.adopt().adopted


@pytest.fixture
def store(old_system, datanodes, tmp_path):
    """Return a ShardingSphere system with two databases of two tables each."""
    prefix = f"store{secrets.token_hex(3)}"
    file = tmp_path / "rules.yaml"
    file.write_text((DATA / "shardingsphere.yaml").read_text().replace("/store_", f"/{prefix}_"))
    old = old_system(import_shardingsphere(file), [(server, f"{prefix}_{n}") for n, server in enumerate(datanodes)])
    old.create("t_address", "id INT PRIMARY KEY, city VARCHAR(9)", [(0, "t_address"), (1, "t_address")])
    old.insert("t_address", (1, "Oslo"), (0, "t_address"), (1, "t_address"))
    address_key = "FOREIGN KEY (address) REFERENCES t_address (id)"
    old.create("t_user", f"user_id INT PRIMARY KEY, address INT, {address_key}", [(0, "t_user"), (1, "t_user")])
    orders = "order_id BIGINT PRIMARY KEY, user_id INT NOT NULL, total INT, KEY (user_id), CHECK (total >= 0)"
    orders += ", FOREIGN KEY (user_id) REFERENCES t_user (user_id)"
    old.create("t_order", orders, [(index, f"t_order_{part}") for index in (0, 1) for part in (0, 1)])
    items = "id INT PRIMARY KEY, order_id BIGINT, user_id INT"
    old.create("t_order_item", items, [(index, f"item_{part}") for index in (0, 1) for part in (1, 2)])
    for user in range(4):
        old.insert("t_user", (user, 1), (user % 2, "t_user"))
    for serial in range(12):
        order, user = 2**60 + serial, serial // 3
        old.insert("t_order", (order, user, serial), (user % 2, f"t_order_{order % 2}"))
        old.insert("t_order_item", (serial, order, user), (user % 2, f"item_{order % 2 + 1}"))
    old.create("t_log", "code VARCHAR(60) COLLATE utf8mb4_bin", [(part % 2, f"t_log_{part}") for part in range(3)])
    old.codes = _get_test_vectors(str, function="hash_mod", hash="java")
    for code, part in old.codes.items():
        old.insert("t_log", (code,), (part % 2, f"t_log_{part}"))
    return old


def test_a_shardingsphere_layout_reads_and_writes_rows_placed_beforehand(store):
    query(store.connections[1], "UPDATE t_address SET city = 'Bern'")
    query(store.connections[0], "INSERT INTO item_1 VALUES (50, 7, 0)")
    query(store.reference, "INSERT INTO t_order_item VALUES (50, 7, 0)")
    assert sorted(fault.kind for fault in store.adopt().problems) == ["copy", "misplaced"]
    assert store.adopt(repair=True).adopted
    connection = store.cluster.connect(autocommit=True)
    assert len(store.codes) > 20
    for code in store.codes:
        assert assert_same(store.reference, connection, "SELECT * FROM t_log WHERE code = %s", [code]).rows
    outcomes = store.assert_same_results(
        f"SELECT * FROM t_order WHERE user_id = 1 AND order_id = {2**60 + 4}",
        f"SELECT * FROM t_order WHERE order_id = {2**60 + 7}",
        "SELECT * FROM t_order_item WHERE order_id = 7",
        "SELECT * FROM t_order o JOIN t_order_item i ON i.order_id = o.order_id WHERE o.user_id IN (1, 2)",
        "INSERT INTO t_address VALUES (2, 'Lima')",
        "INSERT INTO t_user VALUES (5, 2)",
        "INSERT INTO t_order VALUES (8, 5, 1)",
        "UPDATE t_order SET total = total + 1 WHERE user_id = 2",
        "DELETE FROM t_order WHERE user_id = 0",
        "ALTER TABLE t_order ADD note TEXT, ADD KEY by_user (user_id, total)",
        "SELECT * FROM t_order JOIN t_user USING (user_id) JOIN t_address ON id = address",
        "SHOW TABLES",
        "DELETE FROM t_user WHERE user_id = 5",
    )
    assert [outcome.error and outcome.error[1] for outcome in outcomes] == [*[None] * 12, 1451]
    assert store.rows(1, "SELECT order_id FROM t_order_0 WHERE user_id = 5") == [(8,)]
    query(connection, "INSERT INTO t_order (user_id) VALUES (0)")
    ((new_id,),) = query(connection, "SELECT LAST_INSERT_ID()")
    assert new_id > 2**60 + 11
    assert store.rows(0, f"SELECT order_id FROM t_order_{new_id % 2} WHERE user_id = 0") == [(new_id,)]
    assert verify_cluster(open_cluster(store.cluster.path)).problems == []


def test_a_move_leaves_other_tables_and_their_database_alone(store):
    query(store.connections[1], "CREATE TABLE foreign_ (id INT)")
    assert "foreign_" in [shard.table for shard in store.adopt().ignored_tables]
    stale = store.cluster.connect(autocommit=True)
    assert assert_same(store.reference, stale, "SELECT * FROM t_order").rows
    for rule in store.cluster.schema["rules"].values():
        rule["libraries"] = ["dn1", "dn1"]
    store.cluster.save()
    admin_cluster = Cluster(load_schema(store.cluster.path))
    apply_schema(admin_cluster, admin_cluster.schema)
    for table in ("t_order", "t_log"):
        assert assert_same(store.reference, stale, f"SELECT * FROM {table}").rows
    assert store.rows(1, "SHOW TABLES") == [("foreign_",), ("t_address",)]
    assert verify_cluster(admin_cluster).problems == []


def test_an_interrupted_adoption_can_be_run_again(store, monkeypatch):
    """Adoption is interrupted during preparation, and then after each takeover step, before that step is recorded."""
    run_step, seen = DdlExecutor.execute_step, set()

    def run_step_and_interrupt(self, step, *arguments):
        run_step(self, step, *arguments)
        if not seen or (step.sql.startswith("ALTER") and step.sql not in seen):
            seen.add(step.sql)
            raise KeyboardInterrupt

    monkeypatch.setattr(DdlExecutor, "execute_step", run_step_and_interrupt)
    for _ in range(20):
        with suppress(KeyboardInterrupt):
            assert store.adopt().adopted
            break
    assert len(seen) > 3
    assert verify_cluster(open_cluster(store.cluster.path)).problems == []
    assert store.assert_same_results("SELECT * FROM t_order")[0].rows


def test_the_proxy_keeps_clients_out_of_adopted_databases(store):
    store.cluster.schema["proxy"] = {"users": USERS}
    store.cluster.save()
    store.adopt()
    with ProxyProcess(store.cluster.path) as proxy, proxy.connect() as client:
        assert assert_same(store.reference, client, "SELECT * FROM t_order").rows
        for sql in ("SELECT * FROM {}.t_order_0", "DELETE FROM {}.t_address", "SHOW TABLES FROM {}"):
            assert capture_outcome(client, sql.format(store.names[0])).error[1] == 1044


def test_a_table_that_appears_later_is_neither_hidden_nor_dropped(store):
    store.adopt()
    store.create("t_band", "amount INT", [(part % 2, f"t_band_{part}") for part in range(5)])
    store.insert("t_band", (20,), (0, "t_band_2"))
    with pytest.raises(pymysql.OperationalError, match="shardsql adopt"):
        query(store.cluster.connect(), "CREATE TABLE IF NOT EXISTS t_band (amount INT)")
    assert list(store.adopt().layouts) == ["t_band"]
    assert store.assert_same_results("SELECT * FROM t_band WHERE amount > 19")[0].rows


def test_the_clusters_own_database_cannot_be_adopted_from(make_cluster):
    cluster = make_cluster({}, {}, name="shop", adopt_from="shop")
    with pytest.raises(SchemaError, match="give it another `name`"):
        load_schema(cluster.path)
