"""init and load."""

import json
from contextlib import suppress

import pytest
import yaml

from shardsql.admin.inspection.verify import verify_cluster
from shardsql.admin.migration import table_loader
from shardsql.admin.migration.layout_advisor import LayoutAdvisor
from shardsql.admin.migration.load import DatabaseLoader
from shardsql.admin.migration.source_database import SourceDatabase
from shardsql.cluster.cluster import open_cluster
from shardsql.cluster.introspection import read_definitions
from shardsql.errors import ClusterError, SchemaError
from shardsql.metadata.schema import Broadcast, Child, Sharded, Single
from shardsql.relocation.progress import Progress
from shardsql.rules import Rule
from tests.integration.admin.migration import school
from tests.integration.admin.migration.conftest import RULES, assert_matches_school, assert_success, invoke_cli
from tests.support import query

PARENT_CHILD_TABLES = {"users": {"rule": "main", "key": "region"}, "posts": {"parent": "users", "key": "user_id"}}


class StoppedError(Exception):
    pass


class StepCallback(Progress):
    """Calls `callback` once, after `step` has begun and `rows` of its rows have been read."""

    def __init__(self, step, callback, rows=0):
        super().__init__()
        self._step, self._callback, self._rows, self._threshold = step, callback, rows, None

    def start_step(self, step):
        self._threshold = self.row_count + self._rows if step == self._step else None
        self.record_rows(0)

    def record_rows(self, count):
        super().record_rows(count)
        if self._threshold is not None and self.row_count >= self._threshold:
            self._threshold = self._step = None
            self._callback()


def raise_stopped():
    raise StoppedError


def run_load(cluster, source, progress=None, **options):
    with SourceDatabase(source.url) as reader:
        return DatabaseLoader(open_cluster(cluster.path), reader, **options).load_database(progress or Progress())


def build_sequence_sql(count):
    digits = "(SELECT 0 d" + "".join(f" UNION SELECT {digit}" for digit in range(1, 10)) + ")"
    number = "a.d + 10 * b.d + 100 * c.d + 1000 * e.d + 1"
    return f"(SELECT {number} n FROM {digits} a, {digits} b, {digits} c, {digits} e HAVING n <= {count}) numbers"


@pytest.fixture
def blog(source):
    source.run(
        "CREATE TABLE users (id INT PRIMARY KEY, region INT NOT NULL)",
        "CREATE TABLE posts (id INT PRIMARY KEY AUTO_INCREMENT, user_id INT, likes INT, KEY (likes))",
        f"INSERT INTO users SELECT n, n % 7 FROM {build_sequence_sql(20)}",
        f"INSERT INTO posts SELECT n, NULLIF(n % 21, 0), n % 5 FROM {build_sequence_sql(3500)}",
    )
    return source


def read_tables(connection):
    return [query(connection, f"SELECT * FROM {name} ORDER BY id") for name in PARENT_CHILD_TABLES]


def assert_matches_source(cluster, source):
    with source.connect() as connection:
        assert read_tables(cluster.connect(autocommit=True)) == read_tables(connection)
    assert verify_cluster(open_cluster(cluster.path)).problems == []


def test_what_init_writes_loads_as_it_is(make_cluster, school_source):
    cluster = make_cluster({}, {})
    urls = [server.url for server in cluster.servers]
    arguments = ("init", "--from", school_source.url, "--datanode", *urls, "--libraries", 2)
    assert "exists" in invoke_cli(cluster, *arguments).stderr
    cluster.path.unlink()
    assert_success(invoke_cli(cluster, *arguments))
    text = cluster.path.read_text()
    assert yaml.safe_load(text)["tables"] == school.LAYOUTS
    assert "# 2 rows. Small, and used by Student" in text
    assert cluster.path.stat().st_mode & 0o077 == 0
    assert (
        json.loads(assert_success(invoke_cli(cluster, "load", "--from", school_source.url, "--json")))["rows"][
            "Comment"
        ]
        == 195
    )
    assert_matches_school(cluster, school_source)
    with pytest.raises(ClusterError, match="already has Attachment, Campus"):
        run_load(cluster, school_source)


def test_a_split_table_is_loaded_and_dumped(make_cluster, blog):
    split = {"key": "likes", "function": "routing_table", "tables": ["posts_0", "posts_1"]}
    cluster = make_cluster(RULES, PARENT_CHILD_TABLES | {"posts": {"rule": "main", "key": "user_id", "split": split}})
    run_load(cluster, blog)
    assert_matches_source(cluster, blog)
    count_sql = "SELECT COUNT(*) FROM posts WHERE user_id = 4 AND likes = 3"
    with blog.connect() as connection:
        assert query(cluster.connect(autocommit=True), count_sql) == query(connection, count_sql)
    other = make_cluster(RULES, PARENT_CHILD_TABLES)
    assert_success(invoke_cli(other, "sql", stdin=assert_success(invoke_cli(cluster, "dump"))))
    assert_matches_source(other, blog)


def test_a_load_reads_one_snapshot(make_cluster, blog):
    cluster = make_cluster(RULES, PARENT_CHILD_TABLES)
    with blog.connect() as connection:
        before = read_tables(connection)
    change = ("UPDATE users SET region = region + 1", "DELETE FROM posts WHERE id % 2")
    run_load(cluster, blog, StepCallback("Copying posts", lambda: blog.run(*change)))
    assert read_tables(cluster.connect()) == before


@pytest.mark.parametrize(
    ("change", "again", "kept"),
    [
        ("UPDATE posts SET likes = 9 WHERE id > 3400", [], 2000),
        ("UPDATE posts SET likes = 9 WHERE id = 1", ["posts"], 0),
        ("UPDATE users SET region = region + 1 WHERE id = 1", ["posts"], 0),
        ("ALTER TABLE users ADD name TEXT", ["posts"], 0),
    ],
    ids=["rows yet to copy", "a copied row", "a copied row's library", "a definition"],
)
def test_a_resumed_load_ends_with_the_source_as_it_now_is(make_cluster, blog, monkeypatch, change, again, kept):
    monkeypatch.setattr(table_loader, "CHECKPOINT_BYTES", 1)
    monkeypatch.setattr(table_loader, "_MIN_ROWS_TO_DEFER_INDEXES", 1)
    cluster = make_cluster(RULES, PARENT_CHILD_TABLES)
    with pytest.raises(StoppedError):
        run_load(cluster, blog, StepCallback("Copying posts", raise_stopped, rows=2000))
    blog.run(change)
    outcome = run_load(cluster, blog)
    assert outcome.recopied_tables == again
    assert outcome.reused_row_count >= kept if kept else outcome.reused_row_count == 0
    assert_matches_source(cluster, blog)


def test_a_copy_that_differs_is_detected_and_the_next_attempt_repairs_it(make_cluster, blog):
    cluster = make_cluster(RULES, PARENT_CHILD_TABLES)
    corrupt_copy = StepCallback(
        "Verifying posts", lambda: query(cluster.connect(autocommit=True), "UPDATE posts SET likes = 8")
    )
    with pytest.raises(ClusterError, match="copy of posts differs"):
        run_load(cluster, blog, corrupt_copy)
    with suppress(StoppedError):
        run_load(cluster, blog, StepCallback("Creating triggers", raise_stopped))
    assert run_load(cluster, blog).reused_row_count == 3520
    assert_matches_source(cluster, blog)


def test_what_cannot_be_loaded_is_named_before_any_row_is_copied(make_cluster, blog):
    cluster = make_cluster(RULES, PARENT_CHILD_TABLES)
    blog.run(
        "CREATE TRIGGER tidy AFTER DELETE ON users FOR EACH ROW DELETE FROM posts WHERE user_id = OLD.id",
        "CREATE EVENT nightly ON SCHEDULE EVERY 1 DAY DISABLE DO SET @a = 1",
        "CREATE TABLE log (line TEXT) ENGINE=MyISAM SELECT 'x' AS line",
        "INSERT INTO posts VALUES (9000, 404, 0)",
    )
    with pytest.raises(ClusterError, match=r"event nightly: .*--skip-refused"):
        run_load(cluster, blog)
    with pytest.raises(ClusterError, match="posts has user_id = 404, which users lacks"):
        run_load(cluster, blog, skip_unsupported=True)
    assert cluster.count_stored_rows("users") == [0, 0]
    blog.run("DELETE FROM posts WHERE id = 9000")
    skipped = run_load(cluster, blog, skip_unsupported=True).skipped_objects
    assert [text.partition(":")[0] for text in skipped] == ["event nightly", "trigger tidy"]
    assert query(cluster.connect(autocommit=True), "SELECT * FROM log") == [("x",)]
    assert_matches_source(cluster, blog)


def test_the_clusters_own_database_is_no_source(make_cluster, source):
    cluster = make_cluster(RULES, {})
    query(cluster.connect(), "CREATE TABLE notes (id INT)")
    source.url = f"{cluster.servers[0].url}/{cluster.name}"
    with pytest.raises(ClusterError, match="the cluster's own database"):
        run_load(cluster, source)


@pytest.mark.parametrize("url", ["mysql://me:secret@127.0.0.1", "mysql://me:secret@127.0.0.1/db?nonsense=1"])
def test_a_bad_url_is_not_repeated(url):
    with pytest.raises(SchemaError, match="--from") as raised:
        SourceDatabase(url)
    assert "secret" not in str(raised.value)


def test_layouts_are_proposed_for_edge_case_tables(source):
    table_specs = {
        "lands (id INT PRIMARY KEY)": (5, "n"),
        "users (id INT PRIMARY KEY, land INT NOT NULL, FOREIGN KEY (land) REFERENCES lands (id))": (300, "n, 1"),
        "rarely (id INT PRIMARY KEY, user INT, FOREIGN KEY (user) REFERENCES users (id))": (300, "n, NULL"),
        "dangling (id INT PRIMARY KEY, user INT NOT NULL, FOREIGN KEY (user) REFERENCES users (id))": (300, "n, n + 1"),
        "stats (land INT, n INT, PRIMARY KEY (land, n), FOREIGN KEY (land) REFERENCES lands (id))": (300, "1, n"),
        "heap (n INT)": (300, "n"),
        "old (id INT PRIMARY KEY) ENGINE=MyISAM": (300, "n"),
        "audited (id INT PRIMARY KEY)": (300, "n"),
        "stamped (id INT PRIMARY KEY)": (300, "n"),
    }  # fmt: skip
    statements = ["SET foreign_key_checks = 0"]
    for text, (count, values) in table_specs.items():
        statements += [
            f"CREATE TABLE {text}",
            f"INSERT INTO {text.split()[0]} SELECT {values} FROM {build_sequence_sql(count)}",
        ]
    source.run(
        *statements,
        "CREATE TRIGGER audit AFTER INSERT ON audited FOR EACH ROW INSERT INTO old VALUES (NEW.id)",
        "CREATE TRIGGER stamp BEFORE INSERT ON stamped FOR EACH ROW SET NEW.id = NEW.id + 1",
    )

    def propose_layouts(ignore_programs):
        with SourceDatabase(source.url) as reader:
            definitions, rule = read_definitions(reader.connection, source.name), Rule("r", "routing_table", ("dn1",))
            return {
                name: choice.layout
                for name, choice in LayoutAdvisor(reader, definitions, rule, ignore_programs).choose_layouts().items()
            }

    expected = {"lands": Broadcast(), "stats": Sharded("r", "n")}
    expected |= dict.fromkeys(("users", "rarely", "dangling"), Sharded("r", "id"))
    expected |= dict.fromkeys(("heap", "old", "audited", "stamped"), Single())
    assert propose_layouts(False) == expected
    source.run("DELETE FROM dangling WHERE user > 300")
    expected |= {"dangling": Child("users", "user"), "audited": Sharded("r", "id"), "stamped": Sharded("r", "id")}
    assert propose_layouts(True) == expected
