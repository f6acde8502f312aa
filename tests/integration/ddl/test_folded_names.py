"""Servers with lower_case_table_names=1, which store table names in lower case and match them in any."""

from contextlib import ExitStack

import pytest

import shardsql
from shardsql.embedded.installation import ServerProgram, find_program
from tests.support import LAYOUTS, Cluster, assert_same, start_servers

RULES = {"main": LAYOUTS["modulo"]}
TABLES = {"users": {"rule": "main", "key": "id"}, "orders": {"rule": "main", "key": "user_id"}, "cities": "broadcast"}

STATEMENTS = [
    "CREATE TABLE Cities (id INT PRIMARY KEY, Name VARCHAR(20))",
    "CREATE TABLE Users (id INT PRIMARY KEY, Email VARCHAR(20) UNIQUE, city INT)",
    (
        "CREATE TABLE ORDERS (id INT AUTO_INCREMENT PRIMARY KEY, user_id INT NOT NULL, total INT,"
        " FOREIGN KEY (user_id) REFERENCES USERS (id) ON DELETE CASCADE)"
    ),
    "CREATE TABLE IF NOT EXISTS uSERS (other INT)",
    "INSERT INTO CITIES VALUES (1, 'Oslo'), (2, 'Lima')",
    "INSERT INTO users VALUES (1, 'a', 1), (2, 'b', 2), (3, 'c', 1), (4, 'd', 2)",
    "INSERT INTO Users VALUES (5, 'e', 1)",
    "INSERT INTO Orders VALUES (1, 1, 10), (2, 2, 20), (3, 2, 30), (4, 3, 40)",
    "SELECT Users.Email FROM USERS WHERE users.id = 2",
    "SELECT id FROM Users WHERE email = 'c'",
    "SELECT U.id, SUM(o.total) FROM Users u JOIN ORDERS O ON o.user_id = U.id GROUP BY u.id",
    "SELECT Cities.Name, COUNT(*) FROM users JOIN cities ON CITIES.id = USERS.city GROUP BY 1",
    "SELECT a.id, B.id FROM Users A JOIN Orders b ON b.id = a.city",
    "WITH Big AS (SELECT * FROM Orders WHERE total > 15) SELECT COUNT(*) FROM Big",
    "UPDATE USERS SET Users.id = 6 WHERE id = 5",
    "DELETE U FROM Users u WHERE u.id = 2",
    "ALTER TABLE Orders ADD note VARCHAR(9) DEFAULT 'x'",
    "CREATE INDEX by_total ON ORDERS (total)",
    "SELECT * FROM orders",
    "CREATE VIEW Totals AS SELECT user_id, SUM(total) AS total FROM Orders GROUP BY user_id",
    "SELECT * FROM TOTALS",
    "CREATE TABLE Copied AS SELECT * FROM Users",
    "RENAME TABLE COPIED TO Kept",
    "SELECT * FROM KEPT",
    "CREATE TEMPORARY TABLE USERS (only_here INT)",
    "INSERT INTO Users VALUES (7)",
    "SELECT * FROM users",
    "DROP TABLE Users",
    "SELECT * FROM Users",
    "SHOW TABLES",
    "SHOW COLUMNS FROM CITIES",
    "TRUNCATE Orders",
    "SELECT COUNT(*) FROM orders",
    "DROP VIEW totals",
    "DROP TABLE ORDERS, kept",
    "SHOW TABLES",
]


class FoldingProgram(ServerProgram):
    """A server program with lower_case_table_names=1. MySQL also needs the flag to initialize its data directory."""

    def build_command(self, data_dir, **options):
        return [*super().build_command(data_dir, **options), "--lower-case-table-names=1"]


@pytest.fixture(scope="module")
def folding():
    """Yield three servers that fold table names: two datanodes and the reference."""
    plain = find_program()
    program = FoldingProgram(plain.kind, plain.path, f"{plain.version} folding")  # A version has its own template.
    with ExitStack() as stack:
        yield [stack.enter_context(server) for server in start_servers(3, program=program)]


def test_a_name_means_the_same_table_in_any_case(folding, tmp_path):
    cluster = Cluster(tmp_path, folding[:2], RULES, TABLES, lambda: folding[2])
    reference, sharded = cluster.reference(autocommit=True), cluster.connect(autocommit=True)
    for sql in STATEMENTS:
        assert assert_same(reference, sharded, sql).error is None, sql
    assert assert_same(reference, sharded, "INSERT INTO USERS VALUES (8, 'a', 1)").error[1] == 1062
    assert cluster.count_stored_rows("users") == [2, 2]
    assert cluster.cli("route", "USERS", "1").stdout == cluster.cli("route", "users", "1").stdout != ""
    assert cluster.cli("verify").returncode == 0
    cluster.close()


def test_capitals_in_the_file_are_refused_before_anything_is_made(folding, make_cluster):
    cluster = make_cluster(RULES, {"Users": TABLES["users"]}, servers=folding[:2])
    with pytest.raises(shardsql.Error, match="in lower case; change Users"):
        cluster.connect().cursor().execute("SELECT 1")
    assert cluster.databases(folding[0]) == []
    assert "change Users" in cluster.cli("check").stdout


def test_datanodes_that_differ_in_folding_are_refused(folding, datanodes, make_cluster):
    cluster = make_cluster(RULES, TABLES, servers=[datanodes[0], folding[0]])
    with pytest.raises(shardsql.Error, match=r"dn2 .* differs from the others in lower_case_table_names"):
        cluster.connect().cursor().execute("SELECT 1")
