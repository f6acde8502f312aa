"""plan, apply, add-datanode, remove-datanode and verify, as an operator runs them."""

import json
import random
import signal
from collections import Counter

import pytest
import yaml
from click.testing import CliRunner

from shardsql.admin.inspection.verify import verify_cluster
from shardsql.admin.resharding import balance, schema_editor
from shardsql.cli import main
from shardsql.relocation.progress import Progress
from tests.support import Server
from tests.support.resharding import assert_no_leftovers, open_isolated_cluster, open_stale_connection
from tests.support.server import query

TABLES = {"users": {"rule": "r", "key": "id"}, "posts": {"parent": "users", "key": "user_id"}, "tags": "broadcast"}
USER_COUNT = 600


@pytest.fixture(scope="module")
def third():
    with Server() as server:
        yield server


@pytest.fixture
def site(make_cluster):
    cluster = make_cluster({"r": {"function": "routing_table", "libraries": {"0-2": "dn1", "3-5": "dn2"}}}, TABLES)
    with open_stale_connection(cluster, autocommit=True) as connection:
        query(connection, "CREATE TABLE users (id INT PRIMARY KEY, email VARCHAR(20) UNIQUE)")
        query(connection, "CREATE TABLE posts (user_id INT, n INT, PRIMARY KEY (user_id, n))")
        query(connection, "CREATE TABLE tags (name VARCHAR(9) PRIMARY KEY)")
        query(connection, "INSERT INTO users VALUES " + ",".join(f"({n}, 'u{n}')" for n in range(USER_COUNT)))
        query(connection, "INSERT INTO posts SELECT id, 1 FROM users")
        query(connection, "INSERT INTO tags VALUES ('news')")
    return cluster


def invoke_cli(cluster, *arguments):
    """Invoke the CLI on `cluster` in this process, which is much faster than a subprocess."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        return CliRunner().invoke(main, ["--schema", str(cluster.path), *arguments], catch_exceptions=False)
    finally:
        signal.signal(signal.SIGTERM, handler)


def assert_success(result):
    assert result.exit_code == 0, result.stdout + result.stderr
    return result.stdout


def test_plan_predicts_a_rebuild_and_changes_nothing(site):
    site.schema["rules"]["r"] = {"function": "consistent_hash", "libraries": ["dn1", "dn2", "dn2"]}
    site.save()
    version, databases = open_isolated_cluster(site).placement.version, list(map(site.databases, site.servers))
    plan = json.loads(assert_success(invoke_cli(site, "plan", "--json")))
    refused = invoke_cli(site, "apply")
    assert (refused.exit_code, "add --yes" in refused.stderr) == (1, True)
    assert (open_isolated_cluster(site).placement.version, list(map(site.databases, site.servers))) == (
        version,
        databases,
    )

    assert "Copied 1,800 rows" in assert_success(invoke_cli(site, "apply", "--yes"))
    rule = open_isolated_cluster(site).placement.rules["r"]
    moved = sum(rule.libraries[rule.library_of(n)] != ("dn1" if n % 6 < 3 else "dn2") for n in range(USER_COUNT))
    assert (plan["rows"], plan["share_of_keys"]) == (3 * USER_COUNT, round(moved / USER_COUNT, 4))
    assert [plan["after"][name]["rows"] for name in ("dn1", "dn2")] == [
        2 * n + 1 for n in site.count_stored_rows("users")
    ]


def test_add_then_remove_a_datanode_and_keep_the_comments(site, third, monkeypatch):
    monkeypatch.setenv("THIRD_PORT", str(third.port))
    site.path.write_text("# The site.\n" + site.path.read_text().replace("rules:", "rules:  # By user."))
    site.servers.append(third)
    assert_success(invoke_cli(site, "add-datanode", "dn3", "mysql://root@127.0.0.1:${THIRD_PORT}", "--yes"))
    assert (site.count_stored_rows("users"), site.count_stored_rows("tags")) == ([200, 200, 200], [1, 1, 1])
    assert_success(invoke_cli(site, "remove-datanode", "dn1", "--yes"))
    assert (site.count_stored_rows("users"), site.count_stored_rows("tags")) == ([0, 300, 300], [0, 1, 1])
    text = site.path.read_text()
    assert all(kept in text for kept in ("# The site.", "# By user.", "${THIRD_PORT}"))
    assert "dn1" not in text
    assert_no_leftovers(site)


def test_a_datanode_that_cannot_join_leaves_the_file_alone(site, third):
    text = site.path.read_text()
    third.run(f"CREATE DATABASE {site.name}")
    third.run(f"CREATE TABLE {site.name}.theirs (id INT)")
    for name, url, cause in [
        ("dn3", site.servers[1].url, "the cluster knows as dn2"),
        ("dn3", third.url, "tables that shardsql did not create"),
        ("dn2", third.url, "at another URL"),
        ("dn3", "postgres://nowhere", "as edited"),
        ("dn3: embedded\n  dn4", third.url, "as edited"),
    ]:
        failed = invoke_cli(site, "add-datanode", name, url, "--yes")
        assert failed.exit_code == 1
        assert cause in failed.stderr
    assert site.path.read_text() == text


def test_verify_finds_each_kind_of_fault_and_repairs_rows(site):
    first, second = site.servers
    library = f"{site.name}__r_0{{}}_g1".format
    index = open_isolated_cluster(site).placement.tables["users"].indexes[0].table
    assert "1,201 rows in 3 tables" in assert_success(invoke_cli(site, "verify"))
    first.run(f"INSERT INTO {library(0)}.users VALUES (1003, 'stray')")
    first.run(f"INSERT INTO {library(0)}.posts VALUES (4, 2)")
    first.run(f"UPDATE {library(1)}.{index} SET _shard_key = _shard_key + 1 LIMIT 1")
    failed = invoke_cli(site, "verify", "--json")
    assert failed.exit_code == 1
    found = {(fault["kind"], fault["table"]) for fault in json.loads(failed.stdout)["faults"]}
    assert found == {("misplaced", "users"), ("misplaced", "posts"), ("index", "users")}

    assert "Repaired" in assert_success(invoke_cli(site, "verify", "--repair"))
    connection = site.connect(autocommit=True)
    assert query(connection, "SELECT id FROM users WHERE email = 'stray'") == [(1003,)]
    assert query(connection, "SELECT n FROM posts WHERE user_id = 4 ORDER BY n") == [(1,), (2,)]

    placement = open_isolated_cluster(site).placement
    second.run(f"UPDATE {site.name}.tags SET name = 'News'")
    second.run(f"ALTER TABLE {placement.libraries['r'][4].database}.posts ADD extra INT")
    index = placement.libraries["r"][0].qualify_table(placement.tables["users"].indexes[0].table)
    first.run(f"UPDATE {index} SET _shard_key = _shard_key + 1")
    faults = verify_cluster(open_isolated_cluster(site)).problems
    assert {fault[:2] for fault in faults} == {("copy", "tags"), ("definition", "posts"), ("index", "users")}


def test_repair_loses_neither_of_two_rows_with_one_key(site):
    site.servers[0].run(f"INSERT INTO {site.name}__r_00_g1.users VALUES (1, 'twin')")
    failed = invoke_cli(site, "verify", "--repair")
    assert (failed.exit_code, "nothing was switched" in failed.stderr) == (1, True)
    assert sum(site.count_stored_rows("users")) == USER_COUNT + 1


def test_a_layout_that_cannot_work_is_refused_by_plan(site):
    site.schema["tables"]["users"]["key"] = "nickname"
    site.save()
    failed = invoke_cli(site, "plan")
    assert (failed.exit_code, "must have the column 'nickname'" in failed.stderr) == (1, True)


def test_rows_without_parents_cannot_become_children(site):
    connection = site.connect(autocommit=True)
    query(connection, "CREATE TABLE likes (user_id INT)")
    query(connection, "INSERT INTO likes VALUES (1), (NULL), (7777)")
    site.schema["tables"]["likes"] = {"parent": "users", "key": "user_id"}
    site.save()
    failed = invoke_cli(site, "apply", "--yes")
    assert (failed.exit_code, "likes has rows without a parent in users" in failed.stderr) == (1, True)
    query(connection, "DELETE FROM likes WHERE user_id = 7777")
    assert_success(invoke_cli(site, "apply", "--yes"))
    assert query(connection, "SELECT user_id FROM likes ORDER BY 1") == [(None,), (1,)]
    assert_no_leftovers(site)


def test_the_rate_limits_the_copy(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr("time.sleep", lambda seconds: clock.append(clock.pop() + seconds))
    progress = Progress(rate=500)
    for _ in range(10):
        progress.record_rows(1000)
    assert clock[0] == pytest.approx(120, abs=0.2)


def test_a_new_datanode_gets_its_share_of_equal_libraries_in_whole_ranges():
    placed = balance.rebalance_for_addition(["a"] * 50 + ["b"] * 50, [1] * 100, "c")
    assert placed == (*"a" * 33, *"c" * 17, *"b" * 34, *"c" * 16)


def test_balancing_weighs_library_size_over_count():
    assert balance.rebalance_for_addition("aaaabb", [10, 1, 1, 8, 5, 5], "c") == tuple("caaabb")
    assert balance.rebalance_for_addition("ab", [1, 1], "c") == ("a", "b")
    assert balance.rebalance_for_removal("abccc", [9, 1, 4, 4, 1], "c", "ab") == tuple("abbba")


@pytest.mark.parametrize("seed", range(20))
def test_libraries_move_only_to_a_new_datanode_and_no_further_move_would_help(seed):
    rng = random.Random(seed)
    before, weights = rng.choices("abc", k=40), [rng.paretovariate(2) for _ in range(40)]
    after, loads = balance.rebalance_for_addition(before, weights, "d"), Counter()
    for datanode, weight in zip(after, weights, strict=True):
        loads[datanode] += weight
    assert all(new in (old, "d") for old, new in zip(before, after, strict=True))
    assert all(weight >= loads[name] - loads["d"] - 1e-9 for name, weight in zip(after, weights, strict=True))


BLOCK_STYLE_YAML = """\
datanodes:  # one
  dn1: mysql://a:${P:-${Q}}@h  # two
  dn2:
    url: embedded
# three
rules:
  r:
    libraries:
      0: dn1  # four
      # five
      1-2: dn2  # six
  s:
    libraries:
    - dn1
    - dn2
    function: f
"""
FLOW_STYLE_YAML = """\
datanodes: {dn1: "mysql://h", dn2: embedded}  # one
rules: {r: {libraries: {0: dn1,  # two
  1-2: dn2}}, s: {libraries: [dn1, dn2], function: f}}  # three"""


@pytest.mark.parametrize("text", [BLOCK_STYLE_YAML, FLOW_STYLE_YAML], ids=["block", "flow"])
@pytest.mark.parametrize("url", ["mysql://u:p@h:1/?ssl_mode=required", 'mysql://u:"#, x: ]@h'])
def test_edits_keep_comments_and_style(text, url):
    edited = schema_editor.set_libraries(schema_editor.add_datanode(text, "dn3", url), {"r": "aab", "s": "cd"})
    loaded = yaml.safe_load(edited)
    assert list(loaded["datanodes"].items())[2] == ("dn3", url)
    assert loaded["rules"] == {
        "r": {"libraries": {"0-1": "a", 2: "b"}},
        "s": {"libraries": ["c", "d"], "function": "f"},
    }
    assert all(f"# {word}" in edited for word in ("one", "two", "three", "four", "five", "six") if word in text)
    assert schema_editor.remove_datanode(schema_editor.add_datanode(text, "dn3", url), "dn3") == text
    for name, other in (("dn1", "dn2"), ("dn2", "dn1")):
        assert list(yaml.safe_load(schema_editor.remove_datanode(text, name))["datanodes"]) == [other]
