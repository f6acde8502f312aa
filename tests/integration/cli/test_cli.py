"""The command line, as a user runs it."""

import json

import pytest

from shardsql.sql.lexer import get_lexer
from shardsql.sql.script_splitter import ScriptSplitter
from tests.support import LAYOUTS, query

SCRIPT = """\
-- a comment; with a semicolon
CREATE TABLE users (id INT PRIMARY KEY, name TEXT); /* another; */
CREATE TABLE orders (id INT PRIMARY KEY, user_id INT, seller INT, FOREIGN KEY (seller) REFERENCES users (id));
/*!40101 SET NAMES utf8mb4 */;
DELIMITER //
CREATE TRIGGER g BEFORE INSERT ON users FOR EACH ROW BEGIN SET NEW.name = TRIM(NEW.name); END//
delimiter ;
INSERT INTO users VALUES (1, ' a;\\'b '), (2, 'two
lines'), (4, NULL) # no delimiter"""


@pytest.fixture(scope="module")
def shop(make_module_cluster):
    tables = {"users": {"rule": "r", "key": "id"}, "orders": {"rule": "r", "key": "user_id"}}
    cluster = make_module_cluster({"r": LAYOUTS["modulo"]}, tables)
    assert "not created yet" in cluster.cli("check").stdout
    assert cluster.databases(cluster.servers[0]) == []
    loaded = cluster.cli("sql", input=SCRIPT)
    assert loaded.returncode == 0, loaded.stderr
    return cluster


def run_json_command(cluster, *arguments):
    process = cluster.cli(*arguments, "--json")
    assert process.returncode == 0, process.stdout + process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_a_script_is_split_identically_for_any_chunk_size(size):
    script = ScriptSplitter(lambda: get_lexer(""))
    statements = [
        statement for offset in range(0, len(SCRIPT), size) for statement in script.feed(SCRIPT[offset : offset + size])
    ]
    statements += script.flush()
    assert [statement.line for statement in statements] == [2, 3, 4, 6, 8]
    assert statements[3].sql.endswith("TRIM(NEW.name); END")
    assert statements[4].sql == SCRIPT[SCRIPT.index("INSERT INTO") :]


def test_a_script_prints_rows_and_stops_at_its_first_error(shop):
    process = shop.cli("sql", input="SELECT * FROM users ORDER BY id;\nSELECT nothing FROM users;\nDELETE FROM users;")
    assert process.stdout == "id\tname\n1\ta;'b\n2\ttwo\\nlines\n4\tNULL\n"
    assert process.returncode == 1
    assert process.stderr.startswith("Error: line 2: Unknown column 'nothing'")
    assert shop.count_stored_rows("users") == [2, 1]


def test_route(shop):
    routes = run_json_command(shop, "route", "users", 5, -2)
    assert [(route["library"], route["datanode"]) for route in routes] == [(1, "dn2"), (2, "dn1")]
    assert "did you mean users?" in shop.cli("route", "user", 1).stderr


@pytest.mark.parametrize(
    ("sql", "kind", "libraries"),
    [
        ("DELETE FROM orders WHERE user_id = 1 AND FALSE", "staged", {}),
        ("UPDATE users SET name = 'x' WHERE id = 1", "route", {"dn2": [1]}),
        ("SELECT name FROM users WHERE id IN (1, 2)", "scatter", {"dn1": [2], "dn2": [1]}),
        ("SELECT COUNT(*) FROM users", "combine", {}),
        ("INSERT INTO users VALUES (7, 'x')", "distribute", {"dn2": [3]}),
    ],
)
def test_explain_runs_nothing(shop, sql, kind, libraries):
    explanation = run_json_command(shop, "explain", sql)
    assert (explanation["kind"], explanation["libraries"]) == (kind, libraries)
    assert explanation["why"]
    assert query(shop.connect(autocommit=True), "SELECT COUNT(*), SUM(name = 'x') FROM users") == [(3, 0)]


def test_status(shop):
    status = run_json_command(shop, "--schema", shop.path, "status")
    assert [(entry["libraries"], entry["rows"]) for entry in status["datanodes"]] == [(2, 2), (2, 1)]
    assert [(entry["name"], entry["skew"]) for entry in status["tables"]] == [("orders", None), ("users", 1.33)]
    assert (status["in_doubt"], status["ddl"]) == ([], None)


def test_check_says_what_would_colocate_a_key(shop):
    costs = {
        finding["subject"]: finding["message"]
        for finding in run_json_command(shop, "check")["findings"]
        if finding["level"] == "cost"
    }
    assert set(costs) == {"orders(id)", "orders(seller)"}
    assert "{rule: r, key: seller}" in costs["orders(seller)"]


def test_a_missing_schema_is_one_line(shop):
    process = shop.cli("status", "--schema", "missing.yaml")
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "missing.yaml" in process.stderr
