import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shardsql import SchemaError, load_schema
from shardsql.importers.cobar import import_cobar
from shardsql.importers.shardingsphere import import_shardingsphere
from shardsql.metadata.schema import Broadcast, Sharded, Single

DATA = Path(__file__).parents[1] / "data"
CASES = json.loads((DATA / "placement.json").read_text())


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    def load(text):
        monkeypatch.setenv("DN1_PASSWORD", "one")
        monkeypatch.setenv("DN2_PASSWORD", "two")
        (tmp_path / "schema.yaml").write_text(text)
        return load_schema(tmp_path / "schema.yaml")

    return load


def _get_test_vectors(**rule):
    return [pair for case in CASES if case["rule"] == rule and case["libraries"] == 3 for pair in case["vectors"]]


def _build_edited_importer(tmp_path, file, old, new):
    shutil.copytree(DATA, tmp_path / "data")
    path = tmp_path / "data" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    return (lambda: import_cobar(path.parent)) if file.startswith("cobar") else (lambda: import_shardingsphere(path))


def test_cobars_servers_and_tables(loaded):
    text = import_cobar(DATA / "cobar")
    schema = loaded(text)
    assert "s3cret" not in text
    assert (schema.name, schema.adopt_from) == ("market", "market_main")
    servers = [
        (str(node.primary), node.primary.password, *map(str, node.replicas)) for node in schema.datanodes.values()
    ]
    assert servers == [
        ("db1.example.com:3306", "one", "db1b.example.com:3306"),
        ("db2.example.com:3307", "two", "db2b.example.com:3307"),
    ]
    assert schema.tables["offers"] == schema.tables["bids"] == Sharded("byMember", "member_id")
    assert schema.tables["notices"] == Single()
    assert schema.rules["byMember"].libraries == ("dn1", "dn1", "dn2")
    assert schema.databases["byMember"] == ("market1", "market2", "market3")
    assert schema.databases["byRegion"] == ("market3", "market1")


def test_keys_map_to_the_same_libraries_as_in_cobar(loaded):
    rules, slots = loaded(import_cobar(DATA / "cobar")).rules, {"count": [2, 1], "length": [256, 512]}
    for rule, vectors in {
        "byMember": _get_test_vectors(function="partition_by_long", **slots),
        "byLogin": _get_test_vectors(function="partition_by_string", **slots, slice=":"),
        "byRegion": [["north", 0], ["North", 1], ["south", 1], [44, 0], ["44", 0], [46, 1], ["zürich", 0]],
    }.items():
        assert vectors
        assert [[key, rules[rule].library_of(key)] for key, _ in vectors] == vectors


def test_cobar_hashes_eight_characters_unless_told_otherwise(tmp_path, loaded):
    rule = loaded(
        _build_edited_importer(tmp_path, "cobar/rule.xml", '<property name="hashSlice">:</property>', "")()
    ).rules["byLogin"]
    assert len({rule.library_of(f"12345678{letter * 3}") for letter in "abcdefghij"}) == 1


def test_shardingspheres_layout(loaded):
    text = import_shardingsphere(DATA / "shardingsphere.yaml")
    schema = loaded(text)
    orders, items, users = (schema.tables[name] for name in ("t_order", "t_order_item", "t_user"))
    assert "s3cret" not in text
    assert orders.rule == items.rule == users.rule
    assert schema.databases[orders.rule] == ("store_0", "store_1")
    assert (orders.key, orders.ids, orders.id_column, users.split) == ("user_id", "snowflake", "order_id", None)
    assert [orders.split.rule.libraries[orders.split.rule.library_of(key)] for key in (4, 7)] == [
        "t_order_0",
        "t_order_1",
    ]
    assert [items.split.rule.libraries[items.split.rule.library_of(key)] for key in (4, 7)] == ["item_1", "item_2"]
    assert schema.tables["t_address"] == Broadcast()


@pytest.mark.parametrize(
    ("table", "vectors"),
    [
        ("t_log", _get_test_vectors(function="hash_mod", hash="java")),
        ("t_band", [[9, 0], [10, 1], [19, 1], [20, 2], [34, 3], [35, 4]]),
    ],
)
def test_automatic_tables_are_interleaved_across_the_data_sources(loaded, table, vectors):
    schema = loaded(import_shardingsphere(DATA / "shardingsphere.yaml"))
    layout = schema.tables[table]
    assert vectors
    for key, index in vectors:
        assert layout.split.rule.libraries[layout.split.rule.library_of(key)] == f"{table}_{index}"
        assert schema.rules[layout.rule].library_of(key) == index % 2


@pytest.fixture
def sphere(tmp_path, loaded):
    """Return `sphere(old, new)`, which imports the ShardingSphere sample with `old` replaced by `new`."""
    return lambda old, new: loaded(_build_edited_importer(tmp_path, "shardingsphere.yaml", old, new)())


def test_mod_reads_a_number_in_a_text_column(sphere):
    schema = sphere("HASH_MOD", "MOD")
    layout, keys = schema.tables["t_log"], [-1, 5, "5", "007", "20240101000000000000001"]
    assert [layout.split.rule.library_of(key) for key in keys] == [int(key) % 3 for key in keys]
    assert [schema.rules[layout.rule].library_of(key) for key in keys] == [int(key) % 3 % 2 for key in keys]


@pytest.mark.parametrize(
    ("code", "vectors"),
    [
        ("user_id % 2", [[6, 0], [7, 1], ["6", 0], ["8", 0], ["9", 1]]),
        ("(user_id % 2)", [[6, 0], [7, 1]]),
        ("user_id.intdiv(10) % 2", [[9, 0], [10, 1], [25, 0]]),
        ("Math.abs(user_id.hashCode()) % 2", [["a", 1], ["b", 0], ["zzzzzz", 0]]),
        ("Math.abs(user_id.hashCode() % 2)", [["a", 1], ["b", 0], ["zzzzzz", 0]]),
    ],
)
def test_inline_algorithms(sphere, code, vectors):
    schema = sphere("user_id % 2", code)
    rule = schema.rules[schema.tables["t_user"].rule]
    assert [[key, rule.library_of(key)] for key, _ in vectors] == vectors


@pytest.mark.parametrize("single", ["{tables: [ds_1.t_config]}", "{tables: ['*.*'], defaultDataSource: ds_1}"])
def test_unsharded_tables_are_adopted_from_where_they_are(sphere, single):
    schema = sphere("- !BROADCAST", f"- !SINGLE {single}\n- !BROADCAST")
    assert (schema.adopt_from, schema.datanodes["dn1"].primary.host) == ("store_1", "db2.example.com")
    assert schema.rules[schema.tables["t_user"].rule].libraries == ("dn2", "dn1")


@pytest.mark.parametrize(
    ("source", "login"),
    [
        ("standardJdbcUrl: URL\n    username: app\n    password: ~", ("app", "", "preferred")),
        ("url: URL?user=me&password=s3cret&sslMode=VERIFY_CA", ("me", "two", "verify_ca")),
        ("jdbcUrl: URL?useSSL=true&requireSSL=true", ("root", "", "required")),
        ("<<: {url: other, username: app, password: s3cret}\n    url: URL", ("app", "two", "preferred")),
    ],
)
def test_ways_to_write_a_data_source(sphere, source, login):
    url = "jdbc:mysql://db2.example.com/store_1"
    schema = sphere(f"jdbcUrl: {url}\n    username: app\n    password:", source.replace("URL", url))
    server = schema.datanodes["dn2"].primary
    assert (server.host, server.user, server.password, server.ssl_mode) == ("db2.example.com", *login)


def test_a_standby_with_another_password_has_its_own_variable(tmp_path):
    text = _build_edited_importer(tmp_path, "cobar/schema.xml", "s3cret", "other")()
    assert "${DN1_PASSWORD}@db1.example.com" in text
    assert "${DN1_STANDBY1_PASSWORD}@db1b.example.com" in text


def test_the_cluster_is_not_named_after_an_existing_database(tmp_path, loaded):
    text = _build_edited_importer(tmp_path, "cobar/schema.xml", '"market"', '"market1"')()
    assert "can't be called 'market1'" in text
    assert loaded(text).name == "choose-a-name"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("cobar/rule.xml", "PartitionByLong", "Dimension2PartitionFunction", "line 13: .* Dimension2PartitionFunction"),
        ("cobar/rule.xml", "text(${login})", "(text(${login}) + 1) % 3", "line 8: .* the algorithm"),
        ("cobar/rule.xml", "256,512", "256,256", "line 13: Cobar would not load"),
        ("cobar/rule.xml", "</rule>", "</rule><rule/>", "line 4: .* has 2 rules"),
        ("cobar/rule.xml", '"rule.dtd"', '"rule.dtd" [<!ENTITY x SYSTEM "regions.txt">]', "line 2: the entity 'x'"),
        ("cobar/rule.xml", "regions.txt", "absent.txt", "absent.txt: cannot read"),
        ("cobar/schema.xml", '"part$0-2"', '"part$0-1"', "line 5: 'runs' makes 3 shards"),
        ("cobar/schema.xml", '"part$0-2"', '"part$0-999999999"', "line 5: the range"),
        ("cobar/schema.xml", 'dataNode="main"/>', 'dataNode="part$0-1"/>', "line 8: .* has no rule"),
        ("cobar/schema.xml", "</schema>", '</schema><schema name="b"/>', "--name .*market, b"),
        ("cobar/schema.xml", "</dataNode>", "", "line 41: not well-formed"),
        ("cobar/rule.xml", "com.alibaba.cobar.route.function", "com.example", "line 13: .* com.example.Partition"),
        ("cobar/schema.xml", '"part$0-2"', '"part$0-2, main"', "line 5: .* no key of 'offers' reaches; if main"),
        ("cobar/schema.xml", "db2b.example.com:3307", "db1.example.com:3306", "line 5: .* a primary and a standby"),
        ("shardingsphere.yaml", "t_order_${0..1}", "t_order_${0..2}", "line 16: .* reaches; if t_order_2"),
        ("shardingsphere.yaml", "t_order_${0..1}", "t_order_${000..010}", "line 16: .* the Groovy expression 000"),
        ("shardingsphere.yaml", "${0..1}.t", "${(0..1).collect{it}}.t", "line 16: .* the Groovy expression"),
        ("shardingsphere.yaml", "sharding-count: 3", "sharding-count: 0", "line 54: 'sharding-count' must"),
        ("shardingsphere.yaml", "keyGenerateStrategy", "keyGenerator", "line 19: .* the key 'keyGenerator'"),
        ("shardingsphere.yaml", "username: app", "username: $${USER::app}", "line 4: .* a placeholder"),
        ("shardingsphere.yaml", "password: s3cret", "password: *s3cret", "line 7: not YAML: found undefined alias$"),
        ("shardingsphere.yaml", "- !BROADCAST", "- !SINGLE {tables: [ds_0.a, ds_1.b]}\n- !SINGLE", "line 60: .* both"),
        ("cobar/regions.txt", "44=0", "44=2", "line 4: '44' can't go to data node 2"),
        ("shardingsphere.yaml", "ds_${user_id % 2}", "ds_${user_id / 2}", "line 43: .* the inline algorithm"),
        ("shardingsphere.yaml", "ds_${user_id % 2}", "ds_${user_id % 3}", "line 41: .* to ds_2"),
        ("shardingsphere.yaml", "${0..1}.t", "${'id'.execute()}.t", "line 16: .* the Groovy expression"),
        ("shardingsphere.yaml", "HASH_MOD", "CLASS_BASED", "line 53: .* CLASS_BASED"),
        ("shardingsphere.yaml", "sharding-count: 3", "sharding-count: 3, start-offset: 1", "line 54: .* start-offset"),
        ("shardingsphere.yaml", "standard: {shardingColumn: user", "hint: {shardingColumn: user", "line 36: .* hint"),
        ("shardingsphere.yaml", "!BROADCAST", "!ENCRYPT", "line 60: .* !ENCRYPT"),
        ("shardingsphere.yaml", "SNOWFLAKE", "NANOID", "line 59: .* NANOID"),
        ("shardingsphere.yaml", "jdbc:mysql://db2", "jdbc:postgresql://db2", "line 9: .* 'ds_1'"),
    ],
)
def test_what_has_no_equivalent_is_refused_by_name_and_line(tmp_path, file, old, new, message):
    with pytest.raises(SchemaError, match=message):
        _build_edited_importer(tmp_path, file, old, new)()


@pytest.mark.parametrize("file", ["cobar/schema.xml", "cobar/rule.xml", "cobar/regions.txt", "shardingsphere.yaml"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, file):
    run = _build_edited_importer(tmp_path, file, "\n", "\n")
    clean, path = run(), tmp_path / "data" / file
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n"))
    assert run() == clean


def test_the_output_is_utf_8_in_any_locale():
    command = [sys.executable, "-m", "shardsql", "import", "cobar", DATA / "cobar"]
    process = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"}, capture_output=True, check=True)
    assert "zürich: 0" in process.stdout.decode()
