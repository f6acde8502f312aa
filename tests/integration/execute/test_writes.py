"""Random writes compared with an unsharded server, and races. SHARDSQL_WRITE_SEEDS sets the number of schemas.

SHARDSQL_TRIGGERS=all adds the triggers, and RETURNING beside triggers, that are known to give different results.
"""

import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pymysql
import pytest
from pymysql.constants.CLIENT import FOUND_ROWS

from tests.generate.writes import (
    DIVERGENT_TRIGGERS,
    PARENTS,
    TABLES,
    TRIGGERS,
    WriteGenerator,
    build_create_table,
    generate_split_layouts,
)
from tests.support import LAYOUTS, assert_same, capture_outcome, query

KEY_ERRORS = {1062, 1451, 1452, 1761, 1762}
SEED_COUNT = int(os.environ.get("SHARDSQL_WRITE_SEEDS", "4"))
# Every fourth seed splits its tables, and a split table can't have triggers.
TRIGGER_SEEDS = [seed for seed in range(SEED_COUNT // 2) if seed % 4 != 3]


def execute_write(connection, sql):
    """Execute `sql`, and return its error, or else its row count, insert id and returned rows."""
    try:
        with connection.cursor() as cursor:
            cursor.execute(sql)
            rows = list(cursor.fetchall()) if cursor.description else []
            # Where no id is generated, that of an upsert of several rows is an accident of the server's.
            is_id_ambiguous = not sql.startswith("INSERT INTO") or "DUPLICATE" in sql
            insert_id = None if is_id_ambiguous and ("), (" in sql or "SELECT" in sql) else cursor.lastrowid
            return cursor.rowcount, insert_id, Counter(rows) if sql.startswith("DELETE") else rows
    except pymysql.Error as error:
        # A statement that breaks several keys may report any of them.
        return "a broken key" if error.args[0] in KEY_ERRORS else error.args


def create_triggers(plain, sharded, writes):
    """Create random triggers on both connections, except those that shardsql refuses, and return their SQL."""
    created, allow_divergent = [], os.environ.get("SHARDSQL_TRIGGERS") == "all"
    writes.uses_returning &= allow_divergent  # See test_trigger_differences.py.
    for sql in writes.generate_triggers(TRIGGERS + DIVERGENT_TRIGGERS * allow_divergent):
        if (outcome := capture_outcome(sharded, sql)).error:
            assert "a trigger that sets a key" in outcome.message, sql  # A generated column may depend on any other.
        else:
            query(plain, sql)
            created.append(sql)
    assert created
    return created


@pytest.mark.parametrize(
    ("seed", "has_triggers"),
    [*((seed, False) for seed in range(SEED_COUNT)), *((seed, True) for seed in TRIGGER_SEEDS)],
)
@pytest.mark.usefixtures("_require_innodb_foreign_keys")
def test_random_writes(make_cluster, reference, seed, has_triggers):
    rng = random.Random(seed)
    writes, flag = WriteGenerator(rng, seed, reference.kind == "mariadb"), rng.choice([0, FOUND_ROWS])
    cluster = make_cluster({"r": writes.rule}, generate_split_layouts(rng) if seed % 4 == 3 else TABLES)
    cluster.reference()
    sharded = cluster.connect(autocommit=seed % 2 == 0, client_flag=flag)
    with reference.connect(cluster.name, client_flag=flag) as plain:
        log = list(writes.generate_definitions())
        for sql in log:
            assert assert_same(plain, sharded, sql).error is None
        log += create_triggers(plain, sharded, writes) if has_triggers else []
        for _ in range(150):
            sql = writes.generate_statement()
            context = "\n".join([sql, f"client_flag: {flag}", *log])
            actual = execute_write(sharded, sql)
            if has_triggers and actual[0] == 1235 and "has triggers" in actual[1]:
                continue  # The documented refusal to move a row to another library.
            expected = execute_write(plain, sql)
            assert actual == expected, context
            for table in PARENTS if expected[0] else ():
                select_all = f"SELECT * FROM {table}"
                assert Counter(query(sharded, select_all)) == Counter(query(plain, select_all)), context
    sharded.commit()
    verified = cluster.cli("verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr


@pytest.fixture(scope="module")
def shop(make_module_cluster):
    cluster = make_module_cluster({"r": LAYOUTS["modulo"]}, TABLES)
    connection = cluster.connect(autocommit=True)
    for table in PARENTS:
        query(connection, build_create_table(table, "UNIQUE (code)"))
    query(connection, "INSERT INTO users (id) VALUES (1), (2), (3), (4)")
    return cluster


def run_racing_scripts(cluster, *scripts):
    """Run each script on a connection of its own, and return the codes of the errors."""

    def run_script(script):
        with cluster.connect(autocommit=True) as connection:
            return [outcome.error[1] for sql in script if (outcome := capture_outcome(connection, sql)).error]

    with ThreadPoolExecutor(len(scripts)) as threads:
        return [code for codes in threads.map(run_script, scripts) for code in codes]


def test_exactly_one_concurrent_insert_of_a_unique_key_succeeds(shop):
    script = [f"INSERT INTO users (code) VALUES ('u{n}')" for n in range(15)]
    assert run_racing_scripts(shop, *[script] * 4) == [1062] * 45


@pytest.mark.parametrize(("prefix", "more"), [("p", ""), ("s", ", code = VALUES(code)")])
def test_racing_upserts_all_count(shop, prefix, more):
    upsert = "INSERT INTO users (code, n) VALUES ('{}{}', 1) ON DUPLICATE KEY UPDATE n = n + 1{}"
    assert run_racing_scripts(shop, *[[upsert.format(prefix, n, more) for n in range(10)]] * 4) == []
    assert query(shop.connect(autocommit=True), f"SELECT n FROM users WHERE code LIKE '{prefix}%'") == [(4,)] * 10


def test_children_follow_a_parent_that_moves_while_they_are_inserted(shop):
    connection = shop.connect(autocommit=True)
    query(connection, "INSERT INTO orders (id, ref) VALUES (5000, 1)")
    moves = [f"UPDATE orders SET ref = {n % 4 + 1} WHERE id = 5000" for n in range(20)]
    errors = run_racing_scripts(shop, moves, *[["INSERT INTO items (ref) VALUES (5000)"] * 20] * 2)
    assert set(errors) <= {1213}
    routed = query(connection, "SELECT id FROM items WHERE ref = 5000 ORDER BY id")
    assert routed == query(connection, "SELECT id FROM items WHERE ref + 0 = 5000 ORDER BY id")
    assert len(routed) >= 40 - len(errors)


def test_no_child_outlives_a_parent_in_another_library(shop):
    connection, users = shop.connect(autocommit=True), range(9000, 9020)
    query(connection, "INSERT INTO users (id) VALUES " + ", ".join(f"({user})" for user in users))
    deletes = [f"DELETE FROM users WHERE id = {user}" for user in users]
    assert set(
        run_racing_scripts(shop, deletes, [f"INSERT INTO messages (ref) VALUES ({user})" for user in users])
    ) <= {1452, 1213}
    assert query(connection, "SELECT * FROM messages WHERE ref NOT IN (SELECT id FROM users)") == []


@pytest.mark.parametrize("table", list(PARENTS))
@pytest.mark.parametrize("rest", ["VALUES ()", "() VALUES ()", "(n) VALUES (1)", "(n) SELECT 1 FROM users LIMIT 1"])
def test_generated_ids_are_reported(shop, table, rest):
    with shop.connect() as connection, connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO {table} {rest}")
        assert query(connection, f"SELECT id FROM {table} WHERE id = LAST_INSERT_ID()") == [(cursor.lastrowid,)]


def test_an_upsert_by_a_local_key_indexes_only_new_rows(make_cluster):
    connection = make_cluster({"r": LAYOUTS["modulo"]}, {"days": {"rule": "r", "key": "ref"}}).connect(autocommit=True)
    query(connection, "CREATE TABLE days (id BIGINT AUTO_INCREMENT PRIMARY KEY, ref INT UNIQUE, n INT)")
    upsert = "INSERT INTO days (ref, n) VALUES (1, 1), (2, 1), (1, 1) ON DUPLICATE KEY UPDATE n = n + 1"
    assert [capture_outcome(connection, upsert).rowcount for _ in range(2)] == [4, 6]
    ids = [number for (number,) in query(connection, "SELECT id FROM days ORDER BY ref")]
    assert query(connection, "SELECT n FROM days WHERE id IN %s ORDER BY ref", [ids]) == [(4,), (2,)]
    with pytest.raises(pymysql.IntegrityError):
        query(connection, "INSERT INTO days VALUES (%s, 3, 0)", [ids[0]])
