"""Answers do not depend on the servers' default session variables."""

import json
import secrets
import threading
from contextlib import ExitStack, contextmanager

import pytest

from shardsql.cluster.cluster import open_cluster
from shardsql.cluster.replication.member import TimeoutConnection
from shardsql.ddl import executor
from shardsql.embedded.installation import find_program
from tests.integration.proxy.running import USERS, ProxyProcess
from tests.support import LAYOUTS, Server, assert_same, capture_outcome, query, wait_until
from tests.support.libraries import assert_libraries_consistent

IS_MARIADB = find_program().kind == "mariadb"
TIME_LIMIT = {"max_statement_time": 0.3} if IS_MARIADB else {"max_execution_time": 300}
TABLES = {name: {"rule": "r", "key": "id"} for name in ("t", "u")}
mysql_only = pytest.mark.skipif(IS_MARIADB, reason="MariaDB lacks the variable")


@pytest.fixture(scope="module")
def servers():
    """Two servers that start with autocommit=0. The second one's system time zone is UTC+5."""
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        started = []
        for zone in ("UTC0", "XXX-5"):
            patch.setenv("TZ", zone)
            server = stack.enter_context(Server("--autocommit=0"))
            server.connect = _with_autocommit(server.connect)
            started.append(server)
        patch.undo()
        yield started


def _with_autocommit(connect):
    """MySQL's handshake reports autocommit as on even when it is off, so PyMySQL does not set it."""
    return lambda *arguments, **options: connect(*arguments, **options, init_command="SET autocommit = 1")


@pytest.fixture
def set_globals(servers):
    """set_globals(*servers, **variables), on both servers by default. It is undone after the test."""
    with ExitStack() as stack:

        def assign(*chosen, **variables):
            for server in chosen or servers:
                connection = stack.enter_context(server.connect())
                for name, value in variables.items():
                    [(previous,)] = query(connection, f"SELECT @@GLOBAL.{name}")
                    query(connection, f"SET GLOBAL {name} = %s", [value])
                    stack.callback(query, connection, f"SET GLOBAL {name} = %s", [previous])

        yield assign


@pytest.fixture
def cluster(make_cluster, servers):
    return make_cluster({"r": LAYOUTS["one_each"]}, TABLES, servers, proxy={"users": USERS})


def connect_reference(cluster):
    """Connect to an unsharded database on the first datanode's server, which has the same settings."""
    cluster.servers[0].run(f"CREATE DATABASE IF NOT EXISTS one_{cluster.name}")
    return cluster.servers[0].connect(f"one_{cluster.name}")


def compare(cluster, *statements):
    """Run the statements on one server and on the cluster, and return the error codes."""
    with connect_reference(cluster) as reference, cluster.connect(autocommit=True) as sharded:
        outcomes = [assert_same(reference, sharded, sql) for sql in statements]
    return [outcome.error[1] for outcome in outcomes if outcome.error]


def build_insert(table, rows):
    return f"INSERT INTO {table} VALUES " + ",".join(map(repr, rows))


def run_cli(cluster, *words, **options):
    done = cluster.cli(*words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def hold_row(connection, seconds):
    query(connection, "BEGIN")
    query(connection, "SELECT * FROM t WHERE id = 1 FOR UPDATE")
    timer = threading.Timer(seconds, connection.commit)
    timer.start()
    yield
    timer.join()


def test_autocommit_off_loses_no_row(cluster):
    with cluster.connect(autocommit=True) as connection:
        query(connection, "CREATE TABLE t (id INT PRIMARY KEY)")
        query(connection, "SET autocommit = 1")
        for key in range(4):
            query(connection, f"INSERT INTO t VALUES ({key})")
    with ProxyProcess(cluster.path) as proxy, proxy.connect() as connection:
        query(connection, "INSERT INTO t VALUES (4)")
    assert cluster.count_stored_rows("t") == [3, 2]


def test_every_kind_of_connection_pins_its_variables(cluster, set_globals):
    set_globals(sql_select_limit=0, sql_safe_updates=1, completion_type=2, lc_messages="de_DE", **TIME_LIMIT)
    opened = open_cluster(cluster.path)
    monitor = TimeoutConnection(opened.schema, "dn2", opened.topology.resolve_address("dn2"), 5)
    for server_connection in (
        opened.connect("dn2"),
        opened.pool.connect_unverified("dn2", multi_statements=False),
        monitor,
    ):
        values = f"@@autocommit, @@sql_safe_updates, @@completion_type, @@lc_messages, @@{next(iter(TIME_LIMIT))}"
        assert server_connection.execute(f"SELECT {values}").rows == [(1, 0, "NO_CHAIN", "en_US", 0)]
        server_connection.close()


@pytest.mark.parametrize("level", ["REPEATABLE READ", "CONSISTENT SNAPSHOT"])
def test_an_explicit_isolation_level_survives_a_new_default(cluster, set_globals, level):
    writer = cluster.connect(autocommit=True)
    query(writer, "CREATE TABLE t (id INT PRIMARY KEY, n INT)")
    query(writer, "INSERT INTO t VALUES (0, 100), (1, 100)")
    set_globals(**{"tx_isolation" if IS_MARIADB else "transaction_isolation": "READ-COMMITTED"})
    reader = cluster.connect()
    query(reader, f"SET SESSION TRANSACTION ISOLATION LEVEL {level}")
    assert query(reader, "SELECT n FROM t") == [(100,), (100,)]
    query(writer, "UPDATE t SET n = n + 1")
    assert query(reader, "SELECT n FROM t") == [(100,), (100,)]


def test_a_pooled_connection_returns_to_read_committed(cluster):
    opened = open_cluster(cluster.path)
    reading = f"SELECT CONNECTION_ID(), @@{'tx_isolation' if IS_MARIADB else 'transaction_isolation'}"
    [(connection_id, level)] = opened.pool.execute("dn2", reading, {"transaction_isolation": "'READ-UNCOMMITTED'"}).rows
    assert level == "READ-UNCOMMITTED"
    assert opened.pool.execute("dn2", reading).rows == [(connection_id, "READ-COMMITTED")]


def test_sql_select_limit_applies_only_to_the_outermost_select(cluster, set_globals):
    set_globals(sql_select_limit=5)
    assert compare(
        cluster,
        "CREATE TABLE t (id INT PRIMARY KEY, u INT, g INT, a INT, b INT, c INT, d INT)",
        build_insert("t (id, u, g)", [(n, n, n // 2) for n in range(60)]),
        "SELECT @@sql_select_limit",
        "SELECT COUNT(DISTINCT CONCAT('x', u)) FROM t",
        "SELECT * FROM t ORDER BY id",
        "SELECT id FROM t ORDER BY id LIMIT 20",
        "SELECT g, COUNT(*) FROM t GROUP BY g ORDER BY g DESC",
        "ALTER TABLE t ADD UNIQUE (u)",
        "SELECT id FROM t WHERE u = 59",
        "INSERT INTO t (id, u) VALUES (500, 59)",
        "CREATE TABLE u SELECT id, g FROM t",
        "INSERT INTO u SELECT id + 101, g FROM t" + " ORDER BY id RETURNING id" * IS_MARIADB,
        "UPDATE t SET u = u + 100",
        "SET sql_select_limit = 18446744073709551615",
        "SELECT * FROM u",
        "SET sql_select_limit = DEFAULT",
        "SELECT u FROM t ORDER BY id",
        "DELETE FROM t WHERE g >= 0",
    ) == [1062]


def test_new_connections_follow_set_global(cluster, set_globals):
    existing = cluster.connect(autocommit=True)
    query(existing, "CREATE TABLE t (id INT PRIMARY KEY)")
    query(existing, "INSERT INTO t VALUES (1), (2), (3)")
    set_globals(cluster.servers[0], sql_select_limit=2, div_precision_increment=1)
    wait_until(lambda: len(query(cluster.connect(autocommit=True), "SELECT id FROM t")) == 2)
    sql = "SELECT CONCAT(id / 3) FROM t ORDER BY id"
    assert query(cluster.connect(), sql) == [("0.3",), ("0.7",)]
    assert query(existing, sql) == [("0.3333",), ("0.6667",), ("1.0000",)]


def test_sql_safe_updates_applies_only_to_the_applications_statement(cluster, set_globals):
    set_globals(sql_safe_updates=1)
    assert (
        compare(
            cluster,
            "CREATE TABLE t (id INT PRIMARY KEY, u INT UNIQUE, n INT)",
            "CREATE TABLE u (id INT, t_id INT, FOREIGN KEY (t_id) REFERENCES t (id) ON DELETE CASCADE)",
            build_insert("t", [(n, n, n) for n in range(40)]),
            build_insert("u", [(n + 1, n) for n in range(40)]),
            "UPDATE t SET n = 0",
            "UPDATE t SET u = u + 100",
            "DELETE FROM t WHERE n = 1",
            "UPDATE t SET u = u + 100 WHERE id < 3",
            "UPDATE u SET id = id + 101 ORDER BY id LIMIT 2",
            "DELETE FROM t WHERE id IN (1, 2)",
            "SET sql_safe_updates = 0",
            "DELETE FROM t WHERE n = 5",
            "SELECT * FROM t",
            "SELECT * FROM u",
        )
        == [1175] * 3
    )


def test_max_join_size_does_not_limit_internal_statements(cluster, set_globals):
    set_globals(max_join_size=20)
    assert (
        compare(
            cluster,
            "CREATE TABLE t (id INT PRIMARY KEY, u INT)",
            build_insert("t", [(n, n) for n in range(100)]),
            "ALTER TABLE t ADD UNIQUE (u)",
            "UPDATE t SET u = u + 1000",
            "SELECT @@max_join_size, @@sql_big_selects",
            "SET sql_big_selects = 1",
            "SELECT * FROM t",
        )
        == []
    )


def test_a_time_limit_applies_to_the_statements_that_it_does_on_one_server(cluster, set_globals):
    compare(cluster, "CREATE TABLE t (id INT PRIMARY KEY, u INT UNIQUE)", "INSERT INTO t VALUES (1, 1)")
    set_globals(**TIME_LIMIT)
    open_cluster(cluster.path).pool.refresh_session_defaults()
    outcomes = []
    for connect in (lambda: connect_reference(cluster), lambda: cluster.connect(autocommit=True)):
        with connect() as holder, connect() as connection, hold_row(holder, 1.2):
            statements = ("SELECT * FROM t WHERE id = 1 FOR UPDATE", "DELETE FROM t WHERE id = 1")
            outcomes.append([capture_outcome(connection, sql).error for sql in statements])
    assert outcomes[0][0] is not None
    assert outcomes[1] == outcomes[0]


def test_every_datanode_has_the_home_datanodes_values(cluster, set_globals):
    set_globals(
        cluster.servers[1],
        div_precision_increment=1,
        default_week_format=3,
        lc_time_names="de_DE",
        group_concat_max_len=4,
        sql_mode="ANSI",
        foreign_key_checks=0,
        default_storage_engine="MyISAM",
    )
    selected = "id / 3, WEEK(at), MONTHNAME(at), UNIX_TIMESTAMP(at), (SELECT GROUP_CONCAT('abcdefg'))"
    assert (
        compare(
            cluster,
            "CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMP NULL)",
            "INSERT INTO t VALUES (1, '2022-01-01 00:00:00'), (2, '2022-01-01 00:00:00')",
            f"SELECT {selected} FROM t WHERE id = 1",
            "SET time_zone = '+02:00', lc_time_names = 'fr_FR'",
            "SELECT * FROM t",
            "SET time_zone = SYSTEM, lc_time_names = DEFAULT",
            "SELECT * FROM t",
            f"SELECT {selected} FROM t WHERE id = 1",
        )
        == []
    )


def test_an_explicit_default_time_zone_holds_on_every_datanode(cluster, set_globals):
    set_globals(cluster.servers[0], time_zone="-03:30")
    assert (
        compare(
            cluster,
            "CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMP NULL)",
            "INSERT INTO t VALUES (1, '2022-01-01 00:00:00'), (2, '2022-01-01 00:00:00')",
            "UPDATE t SET id = id + 11",
            "SELECT id, at, UNIX_TIMESTAMP(at) FROM t",
        )
        == []
    )


def test_implicit_timestamp_defaults_in_a_transaction(cluster, set_globals):
    set_globals(explicit_defaults_for_timestamp=0)
    errors = compare(
        cluster,
        "SET timestamp = 1700000000",
        "CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMP)",
        "BEGIN",
        "INSERT INTO t VALUES (1, NULL), (2, NULL)",
        "SELECT COUNT(at) FROM t",
        "INSERT INTO t SELECT id + 3, NULL FROM t",
        "SELECT * FROM t",
    )
    assert errors == []


def test_a_read_only_default_applies_only_to_the_application(cluster, set_globals):
    set_globals(**{"tx_read_only" if IS_MARIADB else "transaction_read_only": 1})
    connection = cluster.connect(autocommit=True)
    assert capture_outcome(connection, "CREATE TABLE t (id INT PRIMARY KEY)").error[1] == 1792
    query(connection, "SET SESSION TRANSACTION READ WRITE")
    query(connection, "CREATE TABLE t (id INT PRIMARY KEY)")
    query(connection, "INSERT INTO t VALUES (1), (2)")
    assert cluster.count_stored_rows("t") == [1, 1]


@mysql_only
def test_sql_require_primary_key(cluster, set_globals):
    compare(cluster, "CREATE TABLE u (id INT, t_id INT)")
    set_globals(sql_require_primary_key=1)
    open_cluster(cluster.path).pool.close_idle_connections()  # Open connections keep the previous value.
    assert compare(
        cluster,
        "CREATE TABLE t (id INT)",
        "CREATE TABLE t (id INT PRIMARY KEY, n INT)",
        *(build_insert(table, [(n, n + 1) for n in range(400)]) for table in "tu"),
        "SELECT COUNT(*), SUM(t.n), SUM(u.id) FROM t LEFT JOIN u ON u.t_id = t.n",
        "INSERT INTO u SELECT id + 1001, n FROM t WHERE id < 3",
        "UPDATE t JOIN u ON u.t_id = t.id SET t.n = 0 WHERE u.id < 3",
        "UPDATE u SET id = id + 2001 WHERE t_id < 9",
        "SELECT * FROM t",
        "SELECT * FROM u",
    ) == [3750]


@mysql_only
@pytest.mark.parametrize("is_privileged", [True, False])
def test_generated_invisible_primary_keys(cluster, set_globals, is_privileged):
    set_globals(sql_generate_invisible_primary_key=1, show_gipk_in_create_table_and_information_schema=0)
    if not is_privileged:
        log_in_without_global_privileges(cluster)
    assert (
        compare(
            cluster,
            "CREATE TABLE t (id INT, n INT)",
            "INSERT INTO t VALUES (0, 0), (1, 1)",
            "INSERT INTO t SELECT id + 1, n FROM t",
            "INSERT INTO t VALUES (1 + 1, 5)",
            "UPDATE t SET id = id + 1",
            "ALTER TABLE t ADD m INT",
            "SELECT COUNT(DISTINCT my_row_id) FROM t",
            "DELETE FROM t WHERE n = 5",
            "SELECT * FROM t",
        )
        == []
    )


def log_in_without_global_privileges(cluster):
    user = f"app{secrets.token_hex(4)}"
    for number, server in enumerate(cluster.servers, start=1):
        server.run(f"CREATE USER {user}@'127.0.0.1'")
        server.run(f"GRANT ALL ON `{cluster.name}%`.* TO {user}@'127.0.0.1'")
        cluster.schema["datanodes"][f"dn{number}"] = server.url.replace("root@", f"{user}@")
    cluster.save()


def test_a_packet_limit_of_one_megabyte(cluster, set_globals):
    set_globals(max_allowed_packet=2**20)
    body = json.dumps({f"k{n}": "é€" for n in range(60)}, ensure_ascii=False)
    inserts = [build_insert("t", [(n, f"{n}{body}") for n in range(at, at + 500)]) for at in range(1, 2501, 500)]
    assert (
        compare(
            cluster,
            "CREATE TABLE t (id INT PRIMARY KEY, body TEXT)",
            "CREATE TABLE u LIKE t",
            *inserts,
            "SELECT COUNT(DISTINCT body) FROM t",
            "INSERT INTO u SELECT id + 1, body FROM t",
            "UPDATE u SET id = id + 10001",
            "SELECT COUNT(*), SUM(CRC32(u.body)) FROM t JOIN u ON u.id = t.id + 10002",
        )
        == []
    )


def test_loads_moves_and_dumps_under_restrictive_defaults(cluster, make_cluster, set_globals, tmp_path):
    with connect_reference(cluster) as source:
        query(source, "SET time_zone = '+00:00'")
        query(source, "CREATE TABLE t (id INT PRIMARY KEY, u INT UNIQUE, at TIMESTAMP NOT NULL, body TEXT)")
        query(source, "CREATE TABLE u (id INT, n INT)")
        query(source, build_insert("t", [(n, -n, "2022-01-01 00:00:00", "€" * 400) for n in range(2000)]))
        query(source, build_insert("u", [(n, n) for n in range(20)]))
    generated_keys = {} if IS_MARIADB else {"sql_generate_invisible_primary_key": 1}
    set_globals(
        sql_select_limit=2,
        sql_safe_updates=1,
        sql_quote_show_create=0,
        explicit_defaults_for_timestamp=0,
        max_allowed_packet=2**20,
        completion_type=1,
        **generated_keys,
    )
    run_cli(cluster, "load", "--from", f"{cluster.servers[0].url}/one_{cluster.name}")
    cluster.schema["rules"]["r"]["libraries"] = ["dn2", "dn1"]
    cluster.save()
    run_cli(cluster, "apply", "--yes")
    run_cli(cluster, "verify")
    restored = make_cluster({"r": LAYOUTS["one_each"]}, TABLES, cluster.servers)
    run_cli(restored, "sql", input=run_cli(cluster, "dump"))
    with connect_reference(cluster) as source:
        for one in (cluster, restored):
            for sql in ("SELECT * FROM t LIMIT 5000", "SELECT * FROM u LIMIT 5000", "SELECT id FROM t WHERE u = -1999"):
                assert assert_same(source, one.connect(autocommit=True), sql).rows


def test_check_compares_replicas_too(cluster, servers, set_globals):
    set_globals(servers[1], sql_select_limit=7)
    cluster.schema["datanodes"] = {"dn1": {"url": servers[0].url, "replicas": [servers[1].url]}}
    cluster.schema["rules"]["r"]["libraries"] = ["dn1", "dn1"]
    cluster.save()
    with servers[1].connect() as connection:
        set_globals(servers[1], read_only=1)
        findings = json.loads(run_cli(cluster, "check", "--json"))["findings"]
        assert not query(connection, f"SHOW DATABASES LIKE '{cluster.name}%'")
    warnings = {finding["subject"]: finding["message"] for finding in findings if finding["level"] == "warning"}
    assert f"dn1@127.0.0.1:{servers[1].port} has '7'" in warnings["sql_select_limit"]
    assert "time_zone" in warnings


def test_a_partitioned_table_in_the_system_tablespace(cluster):
    assert cluster.servers[0].run("SELECT @@innodb_file_per_table") == [(0,)]
    assert (
        compare(
            cluster,
            "CREATE TABLE t (id INT PRIMARY KEY) PARTITION BY RANGE (id)"
            " (PARTITION p0 VALUES LESS THAN (5), PARTITION p1 VALUES LESS THAN MAXVALUE)",
            "INSERT INTO t VALUES (1), (2), (7)",
            "ALTER TABLE t ADD n INT",
            "SELECT * FROM t",
        )
        == []
    )


def test_ddl_that_one_datanode_refuses_is_undone(cluster, set_globals):
    set_globals(cluster.servers[0], innodb_file_per_table=1)
    connection = cluster.connect(autocommit=True)
    query(connection, "CREATE TABLE t (id INT PRIMARY KEY, n INT)")
    create = "CREATE TABLE u (id INT PRIMARY KEY, n INT UNIQUE) ROW_FORMAT=COMPRESSED"
    for statement in (create, "ALTER TABLE t ROW_FORMAT=COMPRESSED"):
        outcome = capture_outcome(connection, statement)
        assert outcome.error[1] in (1005, 1031, 1478)
        assert "half done" not in outcome.message
        assert_libraries_consistent(cluster)
    query(connection, "CREATE TABLE u LIKE t")
    query(connection, "INSERT INTO t VALUES (1, 1), (2, 2)")


def test_stored_programs_that_one_datanode_refuses_are_undone(cluster, monkeypatch):
    log_in_without_global_privileges(cluster)
    connection, user = cluster.connect(autocommit=True), cluster.schema["datanodes"]["dn1"][8:].partition("@")[0]
    query(connection, "CREATE TABLE t (id INT PRIMARY KEY, n INT)")
    cluster.servers[1].run(f"REVOKE CREATE ROUTINE, ALTER ROUTINE ON `{cluster.name}%`.* FROM {user}@'127.0.0.1'")
    for server in cluster.servers:
        server.run("SET GLOBAL log_bin_trust_function_creators = 1")
    assert capture_outcome(connection, "CREATE FUNCTION f() RETURNS INT DETERMINISTIC RETURN 1").error[1] == 1044
    assert capture_outcome(connection, "SELECT f()").error[1] == 1305
    run_step = executor.DdlExecutor.execute_with_retry

    def refuse_trigger_on_dn2(executor, server_connection, sql, *settings):
        run_step(
            executor,
            server_connection,
            "REFUSED" if server_connection.datanode == "dn2" and "CREATE TRIGGER" in sql else sql,
            *settings,
        )

    monkeypatch.setattr(executor.DdlExecutor, "execute_with_retry", refuse_trigger_on_dn2)
    assert (
        capture_outcome(connection, "CREATE TRIGGER g BEFORE INSERT ON t FOR EACH ROW SET NEW.n = 9").error[1] == 1064
    )
    query(connection, "INSERT INTO t VALUES (1, 1), (2, 2)")
    assert query(connection, "SELECT n FROM t ORDER BY id") == [(1,), (2,)]
    assert_libraries_consistent(cluster)


def test_a_table_that_someone_else_put_in_a_library_is_kept(cluster):
    connection, library = cluster.connect(autocommit=True), f"{cluster.name}__r_01_g1"
    cluster.servers[1].run(f"CREATE TABLE {library}.t (theirs INT)")
    assert capture_outcome(connection, "CREATE TABLE t (id INT PRIMARY KEY)").error[1] == 1050
    assert cluster.servers[1].run(f"SELECT theirs FROM {library}.t") == []
    query(connection, "CREATE TABLE u (id INT PRIMARY KEY)")
