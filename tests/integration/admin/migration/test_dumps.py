"""shardsql dump, and dumps on the standard input of shardsql sql."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pymysql
import pytest

from shardsql.admin.backup.dump import dump_cluster
from shardsql.cluster.cluster import open_cluster
from shardsql.relocation.progress import Progress
from shardsql.sql.lexer import get_lexer
from shardsql.sql.script_splitter import ScriptSplitter
from tests.integration.admin.migration import school
from tests.integration.admin.migration.conftest import RULES, assert_matches_school, assert_success, invoke_cli
from tests.support import query, wait_until

DUMP_HEADER = "/*!40014 SET @OLD_FOREIGN_KEY_CHECKS=@@FOREIGN_KEY_CHECKS, FOREIGN_KEY_CHECKS=0 */;\n"
DUMP_FOOTER = "/*!40014 SET FOREIGN_KEY_CHECKS=@OLD_FOREIGN_KEY_CHECKS */;\n"
PARENT_CHILD_TABLES = {"parents": {"rule": "main", "key": "region"}, "kids": {"parent": "parents", "key": "parent"}}
CHILDREN_FIRST_DUMP = """
DROP TABLE IF EXISTS kids; CREATE TABLE kids (id INT PRIMARY KEY, parent INT);
SET autocommit = 0; INSERT INTO kids VALUES (1, 7), (2, {parent}); COMMIT;
DROP TABLE IF EXISTS parents; CREATE TABLE parents (id INT PRIMARY KEY, region INT);
INSERT INTO parents VALUES (7, 1), (8, 2); COMMIT;
"""


def restore_unsharded(database, data):
    script = ScriptSplitter(lambda: get_lexer(""))
    statements = [*script.feed(data.decode(errors="surrogateescape")), *script.flush()]
    database.run(*(statement.sql.encode(errors="surrogateescape") for statement in statements))


@pytest.fixture(scope="module")
def restored(make_module_cluster, reference):
    """Return a cluster restored from the server's own `mysqldump --routines` of the database in school.py."""
    cluster = make_module_cluster(RULES, school.LAYOUTS)
    assert_success(invoke_cli(cluster, "sql", stdin=(Path(__file__).parent / f"{reference.kind}.dump").read_bytes()))
    return cluster


def test_a_mysqldump_file_loads(restored, school_source):
    assert_matches_school(restored, school_source)


def test_a_dump_restores_into_one_server_and_into_another_layout(
    restored, school_source, source, make_cluster, tmp_path
):
    assert_success(invoke_cli(restored, "dump", "--output", tmp_path / "backup.sql"))
    assert [path.name for path in tmp_path.iterdir()] == ["backup.sql"]
    data = (tmp_path / "backup.sql").read_bytes()
    assert b"\r" not in data
    restore_unsharded(source, data)
    with source.connect() as connection:
        assert school.fetch_results(connection) == school_source.answers
        school.assert_counters_and_triggers(connection)
    layouts = {"Essay": {"rule": "h", "key": "Id"}, "Student": {"parent": "Essay", "key": "BestEssayId"}}
    other = make_cluster({"h": {"function": "hash_mod", "libraries": ["dn2", "dn1"]}}, layouts | {"Staff": "broadcast"})
    assert_success(invoke_cli(other, "sql", stdin=data))
    assert_matches_school(other, school_source)


def test_children_may_come_first_even_over_an_earlier_copy(make_cluster):
    cluster = make_cluster(RULES, PARENT_CHILD_TABLES)
    script = "".join(DUMP_HEADER + CHILDREN_FIRST_DUMP.format(parent=parent) + DUMP_FOOTER for parent in (7, 8))
    assert_success(invoke_cli(cluster, "sql", stdin=script))
    joined = "SELECT k.id, p.id FROM kids k JOIN parents p ON p.id = k.parent ORDER BY 1"
    assert query(cluster.connect(autocommit=True), joined) == [(1, 7), (2, 8)]


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        (CHILDREN_FIRST_DUMP.format(parent=9) + DUMP_FOOTER, "line 4: Cannot add or update a child row"),
        (CHILDREN_FIRST_DUMP.format(parent=8) + "ROLLBACK;", "rows of kids were waiting"),
        (CHILDREN_FIRST_DUMP.format(parent=8), "the dump is cut short"),
        (DUMP_FOOTER + "LOCK TABLES kids WRITE;", "line 3: shardsql does not support LOCK"),
    ],
    ids=["a row without a parent", "rollback", "no ending", "a lock outside the dump"],
)
def test_a_dump_that_cannot_be_loaded_whole_fails(make_cluster, script, complaint):
    process = invoke_cli(make_cluster(RULES, PARENT_CHILD_TABLES), "sql", stdin=DUMP_HEADER + script)
    assert process.exit_code == 1
    assert complaint in process.stderr


def test_dumps_under_concurrent_transfers_are_consistent(make_cluster, source):
    cluster = make_cluster(
        RULES, {"accounts": {"rule": "main", "key": "id"}, "moves": {"rule": "main", "key": "payer"}}
    )
    connection, stop, committed = cluster.connect(autocommit=True), threading.Event(), []
    query(connection, "CREATE TABLE accounts (id INT PRIMARY KEY, balance INT)")
    query(connection, "CREATE TABLE moves (id INT PRIMARY KEY AUTO_INCREMENT, payer INT, payee INT)")
    query(connection, f"INSERT INTO accounts VALUES {','.join(f'({n}, 0)' for n in range(30))}")

    def transfer(seed):
        writer_connection, rng = cluster.connect(), random.Random(seed)
        for _ in range(20_000):
            if stop.is_set():
                return
            payer, payee = sorted(rng.sample(range(30), 2))
            try:
                query(writer_connection, f"UPDATE accounts SET balance = balance - 1 WHERE id = {payer}")
                query(writer_connection, f"UPDATE accounts SET balance = balance + 1 WHERE id = {payee}")
                query(writer_connection, f"INSERT INTO moves (payer, payee) VALUES ({payer}, {payee})")
                writer_connection.commit()
                committed.append(payer)
            except pymysql.OperationalError as error:
                if error.args[0] != 1213:
                    raise
                writer_connection.rollback()

    class SlowProgress(Progress):
        def record_rows(self, count):
            """Transfers commit between the reads of any two libraries."""
            initial_count = len(committed)
            wait_until(lambda: len(committed) > initial_count + 3)

    dumps = [[] for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(transfer, seed) for seed in range(3)]
        try:
            for chunks in dumps:
                dump_cluster(open_cluster(cluster.path), chunks.append, SlowProgress())
        finally:
            stop.set()
    assert [writer.result() for writer in writers] == [None] * 3
    mismatch_sql = """SELECT id FROM accounts a WHERE balance <>
        (SELECT COUNT(*) FROM moves WHERE payee = a.id) - (SELECT COUNT(*) FROM moves WHERE payer = a.id)"""
    counts = []
    for chunks in dumps:
        source.run("DROP TABLE IF EXISTS accounts, moves")
        restore_unsharded(source, b"".join(chunks))
        with source.connect() as plain:
            assert query(plain, mismatch_sql) == []
            assert query(plain, "SELECT COUNT(*), SUM(balance) FROM accounts") == [(30, 0)]
            counts += query(plain, "SELECT COUNT(*) FROM moves")
    assert len(set(counts)) == len(dumps)
