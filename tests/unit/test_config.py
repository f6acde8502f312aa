"""Reading schema.yaml."""

import traceback
from datetime import datetime
from pathlib import Path

import pytest
import yaml

from shardsql.config import load_schema
from shardsql.errors import SchemaError
from shardsql.metadata.schema import Address, Broadcast, Child, Embedded, Sharded, Single, Timeouts

ROOT = Path(__file__).parents[2]
BASE_YAML = "name: shop\ndatanodes:\n  dn1: embedded\n  dn2: embedded\n"
RULE = BASE_YAML + "rules:\n  by_user:\n    function: routing_table\n"
TABLES = RULE + "    libraries: [dn1, dn2]\ntables:\n"
DATANODE = "name: shop\ndatanodes:\n  dn1: "


@pytest.fixture
def path(tmp_path):
    return tmp_path.resolve() / "schema.yaml"


@pytest.fixture
def load(path):
    def load(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_schema(path)

    return load


@pytest.fixture
def address(load):
    return lambda url: load(DATANODE + url).datanodes["dn1"].primary


@pytest.fixture(autouse=True)
def _unset_variables(monkeypatch):
    for name in ("SHOP_DN1", "SHOP_DN2", "UNSET_IN_TESTS"):
        monkeypatch.delenv(name, raising=False)


def test_the_example_runs_on_embedded_datanodes(monkeypatch):
    monkeypatch.chdir(ROOT)
    schema = load_schema("schema.yaml")
    assert schema.path == ROOT.resolve() / "schema.yaml"
    assert schema.datanodes["dn2"].primary == Embedded(ROOT.resolve() / ".shardsql" / "shop" / "dn2")
    assert schema.rules["by_user"].libraries == ("dn1",) * 50 + ("dn2",) * 50
    assert schema.tables["orders"] == Sharded("by_user", "user_id")
    assert schema.tables["order_items"] == Child("orders", "order_id")
    assert schema.tables["products"] == Broadcast()


def test_the_examples_variables_point_at_the_compose_servers(monkeypatch):
    for line in (ROOT / "schema.yaml").read_text().splitlines():
        if export := line.partition("export ")[2]:
            monkeypatch.setenv(*export.split("="))
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    for name, datanode in load_schema(ROOT / "schema.yaml").datanodes.items():
        assert services[name]["ports"] == [f"127.0.0.1:{datanode.primary.port}:3306"]
        assert services[name]["environment"]["MYSQL_ROOT_PASSWORD"] == datanode.primary.password


@pytest.mark.parametrize(
    "save",
    [lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n"), lambda text: text.replace("\n", "  \n")],
    ids=["BOM", "CRLF", "trailing spaces"],
)
def test_files_as_editors_save_them(load, save):
    text = (ROOT / "schema.yaml").read_text()
    assert load(save(text)) == load(text)


def test_rules_tables_and_settings_are_optional(load):
    schema = load(BASE_YAML + "rules:\ntables:\n")
    assert (schema.rules, schema.tables, schema.timeouts) == ({}, {}, Timeouts())
    assert (schema.consistent_snapshot, schema.gather_limit) == (False, 256 * 2**20)


def test_settings(load):
    schema = load(BASE_YAML + "timeouts: {connect: 0.5, statement: ${UNSET_IN_TESTS:-30}}\nconsistent_snapshot: true")
    assert (schema.timeouts, schema.consistent_snapshot) == (Timeouts(connect=0.5, statement=30), True)


@pytest.mark.parametrize(("text", "size"), [("4096", 4096), ("64MB", 2**26), ("1.5 GiB", 3 * 2**29), ("2k", 2048)])
def test_sizes(load, text, size):
    assert load(f"{BASE_YAML}gather_limit: {text}").gather_limit == size


def test_tables(load):
    tables = load(
        TABLES + "  c: {parent: b, key: b_id, ids: uuid}\n  b: {parent: a, key: a_id}\n"
        "  a: {rule: by_user, key: id, ids: snowflake}\n  d: single"
    ).tables
    assert list(tables.values()) == [
        Child("b", "b_id", "uuid"),
        Child("a", "a_id"),
        Sharded("by_user", "id", "snowflake"),
        Single(),
    ]


def test_library_ranges_come_in_any_order(load):
    rule = load(RULE + "    libraries: {3: dn1, 1 - 2: dn2, '0': dn1}\n    exact_text: true").rules["by_user"]
    assert (rule.libraries, rule.exact_text) == (("dn1", "dn2", "dn2", "dn1"), True)


def test_no_type_is_guessed(load):
    schema = load("""
name: 007
datanodes: {no: embedded, 1: embedded}
rules:
  on: {function: routing_table, libraries: &both [no, 1], pins: {007: 1, 7: 0, "8": 1, no: 1}}
  s: {function: partition_by_string, libraries: *both, count: 2, length: 1_024, slice: 1:3}
  d: {function: range, libraries: *both, bounds: [2025-01-01]}
tables: {2024: {rule: on, key: null}}
""")
    assert (schema.name, schema.rules["on"].libraries) == ("007", ("no", "1"))
    assert schema.rules["on"].options == {"pins": {"007": 1, 7: 0, "8": 1, "no": 1}}
    assert schema.rules["s"].options == {"count": (2,), "length": (1024,), "slice": "1:3"}
    assert schema.rules["d"].options == {"bounds": (datetime(2025, 1, 1),)}
    assert schema.tables == {"2024": Sharded("on", "null")}


def test_a_users_function_gets_the_other_keys(load, tmp_path, monkeypatch):
    (tmp_path / "regions.py").write_text("def place(key, libraries, table): return table[key]")
    monkeypatch.syspath_prepend(tmp_path)
    schema = load(BASE_YAML + "rules:\n  r: {function: regions:place, libraries: [dn1, dn2], table: {no: 1, 44: 0}}")
    assert [schema.rules["r"].library_of(key) for key in ("no", 44)] == [1, 0]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("mysql://db1", Address("db1")),
        ("mariadb://app:p%40s@s+@db1:3307/", Address("db1", 3307, "app", "p@s@s+")),
        ("mysql://app@[::1]:3307", Address("::1", 3307, "app")),
        ("mysql://app@/?unix_socket=/run/my@1.sock", Address(user="app", unix_socket="/run/my@1.sock")),
        ("mysql://db1?ssl_ca=/ca.pem", Address("db1", ssl_mode="verify_identity", ssl_ca="/ca.pem")),
        ("mysql://db1?ssl_ca=/ca.pem&ssl_mode=VERIFY_CA", Address("db1", ssl_mode="verify_ca", ssl_ca="/ca.pem")),
    ],
)
def test_urls(address, url, expected):
    assert address(url) == expected


def test_relative_paths_are_beside_the_file(address, path):
    parsed = address("mysql://db1?ssl_cert=tls/me.pem&ssl_key=me.key")
    assert (parsed.ssl_cert, parsed.ssl_key) == (str(path.parent / "tls/me.pem"), str(path.parent / "me.key"))


@pytest.mark.parametrize("password", ["p@:/#%?&=+ é", "%41", "${HOME}", "a\nb: [", "007", ""])
@pytest.mark.parametrize(
    "url",
    [
        "mysql://app:${PASSWORD}@db1",
        '"mysql://${UNSET_IN_TESTS:-app}:${PASSWORD}@db1"',
        "${UNSET_IN_TESTS:-mysql://app:${PASSWORD}@db1}",
        "{url: mysql://app:${PASSWORD}@db1}",
    ],
)
def test_a_password_in_a_variable_arrives_intact(address, monkeypatch, url, password):
    monkeypatch.setenv("PASSWORD", password)
    assert address(url) == Address("db1", user="app", password=password)


@pytest.mark.parametrize(
    ("url", "value", "expected"),
    [
        ("${PART}", "mysql://app:a%2Fb@db1:3307", Address("db1", 3307, "app", "a/b")),
        ("${PART}?ssl_mode=required", "mysql://app@db1", Address("db1", user="app", ssl_mode="required")),
        ("mysql://app@${PART}", "[::1]:3307", Address("::1", 3307, "app")),
        ("mysql://${PART}@db1", "app:a/b", Address("db1", user="app", password="a/b")),
        ("mysql://?unix_socket=${PART}", "/a&b%20", Address(unix_socket="/a&b%20")),
        ("mysql://${PART:-db1}  # ${UNSET_IN_TESTS}", "", Address("db1")),
    ],
)
def test_a_variable_may_hold_any_part_of_a_url(address, monkeypatch, url, value, expected):
    monkeypatch.setenv("PART", value)
    assert address(url) == expected


def test_replicas(load):
    schema = load(DATANODE + "{url: mysql://db1, replicas: [mysql://app:${UNSET_IN_TESTS:-hunter2}@db2]}")
    assert schema.datanodes["dn1"].replicas == (Address("db2", user="app", password="hunter2"),)
    assert "hunter2" not in repr(schema)


ERRORS = [
    ("# nothing", 1, "the file is empty"),
    ("- name", 1, "the file must be a mapping"),
    (b"name: shop\n# caf\xe9", 2, "the file is not UTF-8"),
    ("name: shop\n\x00", 2, "a control character"),
    ("name: shop\ndatanodes:\n\tdn1: embedded", 3, "does not allow a tab here; use spaces"),
    (TABLES + "  users\xa0: broadcast", 10, "a no-break space"),
    (BASE_YAML + "rules: [a,\nb", 6, "(while parsing a flow sequence, from line 5)"),
    (RULE + "    slice: -3:\n", 8, "quote a value that ends in a colon"),
    (BASE_YAML + "rules: *nothing", 5, "an undefined alias"),
    (BASE_YAML + "rules: &loop [*loop]", 5, "contains itself"),
    (BASE_YAML + "<<: {}", 5, "merge keys (<<) are not supported"),
    (BASE_YAML + "[a]: b", 5, "a key must be a name"),
    ("name: !ENV NAME", 1, "tags are not supported"),
    (BASE_YAML + "  dn1: embedded", 5, "duplicate key 'dn1'; it is already on line 3"),
    (BASE_YAML + "tabels: {}", 5, "unknown key 'tabels'; did you mean 'tables'?"),
    (BASE_YAML + "colour: {}", 5, "unknown key 'colour'; choose from 'name', "),
    (BASE_YAML + "proxy: {require_tls: true}", 5, "'proxy.require_tls' needs 'proxy.tls_cert'"),
    (BASE_YAML + "proxy: {max_packet: lots}", 5, "'proxy.max_packet' must be a size"),
    ("name: shop\ndatanode: {}", 2, "unknown key 'datanode'; did you mean 'datanodes'?"),
    ("name: shop", 1, "the file needs the key 'datanodes'"),
    ("name: shop\ndatanodes: {}", 2, "'datanodes' must list at least one"),
    ("name: shop\ndatanodes: [embedded]", 2, "'datanodes' must be a mapping"),
    (BASE_YAML.replace("shop", ""), 1, "'name' must be text"),
    (BASE_YAML.replace("shop", "my shop"), 1, "invalid cluster name 'my shop'"),
    (BASE_YAML.replace("shop", "shop_"), 1, "invalid cluster name 'shop_'"),
    (BASE_YAML.replace("dn2", "dn__2"), 4, "invalid datanode name 'dn__2'"),
    (BASE_YAML.replace("shop", "s" * 25), 1, "longer than 24 characters"),
    (BASE_YAML.replace("dn2", "d" * 17), 4, "longer than 16 characters"),
    (RULE.replace("by_user", "r" * 21), 6, "longer than 20 characters"),
    (RULE + "  By_User: {}", 8, "the rules 'by_user' and 'By_User' differ only by case"),
    (BASE_YAML + "timeouts: {conect: 1}", 5, "did you mean 'connect'?"),
    (BASE_YAML + "timeouts:\n  hung: 5s", 6, "'timeouts.hung' must be a number of seconds"),
    (BASE_YAML + "timeouts: {hung: 0}", 5, "'timeouts.hung' must be above 0"),
    (BASE_YAML + "consistent_snapshot: on", 5, "must be true or false"),
    (BASE_YAML + "gather_limit: lots", 5, "must be a size above 0, such as 256MB"),
    (DATANODE + "${UNSET_IN_TESTS}", 3, "the environment variable UNSET_IN_TESTS is not set"),
    (DATANODE + "${PYTEST_CURENT_TEST}", 3, "did you mean PYTEST_CURRENT_TEST?"),
    (DATANODE + "${A-b}", 3, "a variable is written ${NAME} or ${NAME:-default}"),
    (DATANODE + "${A", 3, "this one is not closed"),
    (DATANODE + "postgres://db1", 3, "datanode 'dn1': expected mysql://user:password@host:port, or `embedded`"),
    (DATANODE, 3, "expected mysql://"),
    (DATANODE + "mysql://db1:65536", 3, "host or port is invalid"),
    (DATANODE + "mysql://db1/shop", 3, "must not name a database"),
    (DATANODE + "mysql://app@", 3, "needs a host, or the option unix_socket"),
    (DATANODE + "mysql://db1?sslmode=required", 3, "unknown URL option; did you mean 'ssl_mode'?"),
    (DATANODE + "mysql://db1?ssl_mode=require", 3, "unknown ssl_mode; did you mean 'required'?"),
    (DATANODE + "mysql://db1?ssl_ca=a&ssl_ca=b", 3, "ssl_ca is given twice"),
    (DATANODE + "mysql://db1?ssl_ca=", 3, "ssl_ca has no value"),
    (DATANODE + "mysql://db1?ssl_key=k", 3, "ssl_key needs ssl_cert"),
    (DATANODE + "{uri: embedded}", 3, "unknown key 'uri'; did you mean 'url'?"),
    (DATANODE + "\n    url: embedded\n    replicas:\n    - embedded", 6, "a replica cannot be embedded"),
    (DATANODE + "{url: embedded, replicas: db2}", 3, "'datanodes.dn1.replicas' must be a list"),
    (RULE, 6, "'rules.by_user' needs the key 'libraries'"),
    (RULE + "    librarys: [dn1]", 8, "unknown key 'librarys'; did you mean 'libraries'?"),
    (RULE + "    libraries: [dn1]\n    pin: {}", 9, "unknown key 'pin'; did you mean 'pins'?"),
    (RULE + "    libraries: [dn1]\n    pins: {1: 0, 1: 0}", 9, "duplicate key 1"),
    (RULE + "    libraries: [dn1]\n    pins: {1: 1}", 9, "rule 'by_user': `pins` puts 1 in library 1"),
    (TABLES.replace("routing_table", "hashmod"), 7, "unknown function 'hashmod'; did you mean 'hash_mod'?"),
    (TABLES.replace("routing_table", "nowhere:f"), 7, "nowhere:f cannot be imported"),
    (TABLES.replace("routing_table", "range"), 6, "`bounds` is missing"),
    (TABLES.replace("routing_table", "range\n    bounds: [1, 2]"), 9, "`libraries` lists 2, but `bounds` makes 3"),
    (RULE + "    libraries: 100", 8, "`libraries` must be a list such as"),
    (RULE + "    libraries: []", 8, "must list 1 to 4096 libraries, not 0"),
    (RULE + "    libraries: {0: [dn1]}", 8, "must name one datanode"),
    (RULE + "    libraries:\n    - dn1\n    - DN2", 10, "unknown datanode 'DN2'; did you mean 'dn2'?"),
    (
        RULE + "    libraries:\n      0-49: dn1\n      52-99: dn2",
        10,
        "a gap in `libraries`: no datanode has libraries 50-51",
    ),
    (RULE + "    libraries: {1-4: dn1}", 8, "no datanode has library 0"),
    (RULE + "    libraries:\n      0-50: dn1\n      50-99: dn2", 10, "0-50 and 50-99 both have library 50"),
    (RULE + "    libraries: {9-0: dn1}", 8, "the range 9-0 runs backwards"),
    (RULE + "    libraries: {0..9: dn1}", 8, "'0..9' is not a library number or a range"),
    (RULE + "    libraries: {0-4096: dn1}", 8, "at most 4096 libraries"),
    (TABLES + "  t: brodcast", 10, "unknown kind of table 'brodcast'; did you mean 'broadcast'?"),
    (TABLES + "  t: by_user", 10, "table 't' must be broadcast, single or {rule: RULE, key: COLUMN}"),
    (TABLES + "  t: {rule: by_usr, key: id}", 10, "unknown rule 'by_usr'; did you mean 'by_user'?"),
    (BASE_YAML + "tables: {t: {rule: r, key: id}}", 5, "unknown rule 'r'; none is defined"),
    (TABLES + "  t: {rule: by_user}", 10, "'tables.t' needs the key 'key'"),
    (TABLES + "  t: {rule: by_user, key: ''}", 10, "'tables.t.key' must be filled in"),
    (TABLES + "  t: {rule: by_user, key: [a, b]}", 10, "'tables.t.key' must be text"),
    (TABLES + "  t: {rule: by_user, key: id, ids: snow}", 10, "did you mean 'snowflake'?"),
    (TABLES + "  t: {key: id}", 10, "needs exactly one of 'rule' and 'parent'"),
    (TABLES + "  t: {rule: by_user, parent: u, key: id}", 10, "needs exactly one of 'rule' and 'parent'"),
    (TABLES + "  orders: single\n  t: {parent: order, key: k}", 11, "unknown parent 'order'; did you mean 'orders'?"),
    (TABLES + "  u: broadcast\n  t: {parent: u, key: k}", 11, "the parent 'u' is not sharded"),
    (TABLES + "  a: {parent: b, key: k}\n  b: {parent: a, key: k}", 11, "a cycle of parents: a -> b -> a"),
]


@pytest.mark.parametrize(("content", "line", "cause"), ERRORS, ids=[cause for _, _, cause in ERRORS])
def test_an_error_gives_file_line_and_cause(load, path, content, line, cause):
    with pytest.raises(SchemaError) as raised:
        load(content)
    assert str(raised.value).startswith(f"{path}, line {line}: ")
    assert cause in str(raised.value)


def test_a_missing_file(path):
    with pytest.raises(SchemaError, match=r"schema\.yaml: cannot read the schema: No such file"):
        load_schema(path)


@pytest.mark.parametrize(
    "content",
    [
        DATANODE + "mysql://app:hunter2",
        DATANODE + "mysql://app:hunter2/x@db1",
        DATANODE + "mysql://app:1?hunter2@db1",
        DATANODE + "mysql://app:1#hunter2@db1",
        DATANODE + "msyql://app:hunter2@db1",
        DATANODE + "mysql://app:hunter2@db1: x",
        DATANODE + '"mysql://app:hunter2@db1',
        DATANODE + "[mysql://app:hunter2@db1]",
        DATANODE + "{url: mysql://app:x,hunter2@db1}",
        DATANODE + "{url: mysql://app:x,*hunter2}",
        DATANODE + "{mysql://app:hunter2@db1}",
        DATANODE + "{url: embedded, replicas: mysql://app:hunter2@db1}",
        DATANODE + "{url: embedded, password: hunter2}",
        DATANODE + "mysql://app:${PASSWORD:hunter2}@db1",
        "name: shop\ndatanodes: mysql://app:hunter2@db1",
        "name: shop\ndatanodes: {mysql://app:hunter2@db1}",
        RULE + "    libraries: [mysql://app:hunter2@db1]",
    ],
)
def test_no_error_shows_a_password(load, content):
    with pytest.raises(SchemaError) as raised:
        load(content)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
