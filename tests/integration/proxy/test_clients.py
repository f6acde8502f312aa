"""Third-party MySQL clients, run against the proxy."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.integration.proxy.running import HOST, USERS, ProxyProcess
from tests.support import LAYOUTS, query


def run_program(program, *arguments, stdin=None):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    process = subprocess.run(
        [program, *map(str, arguments)], input=stdin, capture_output=True, timeout=120, check=False
    )
    assert (process.returncode, process.stderr) == (0, b""), process.stdout[-500:]
    return process.stdout


def build_proxy_options(proxy):
    return "--no-defaults", f"-h{HOST}", f"-P{proxy.port}", "-uapp", f"-p{USERS['app']}"


def build_server_options(server):
    return "--no-defaults", f"-h{HOST}", f"-P{server.port}", "-uroot"


@pytest.mark.parametrize("charset", ["utf8mb4", "latin1"])
def test_the_mariadb_client(cluster, proxy, reference, charset):
    script = b"""SELECT * FROM kinds ORDER BY id; DESCRIBE accounts; SHOW CREATE TABLE settings;
        BEGIN; UPDATE accounts SET balance = id; SELECT SUM(balance), ROW_COUNT() FROM accounts; ROLLBACK;
        SELECT 1 / 0 AS q; SHOW WARNINGS; SELECT DATABASE();"""
    options = "--table", f"--default-character-set={charset}", cluster.name
    expected = run_program("mariadb", *build_server_options(reference), *options, stdin=script)
    assert run_program("mariadb", *build_proxy_options(proxy), *options, stdin=script) == expected
    assert b"app@127.0.0.1" in run_program("mariadb", *build_proxy_options(proxy), *options, "-e", "status")


@pytest.mark.parametrize("options", [(), ("--single-transaction", "--routines")])
def test_mysqldump_to_one_server(cluster, proxy, reference, through, options):
    dump = run_program("mysqldump", *build_proxy_options(proxy), *options, cluster.name)
    assert f"{cluster.name}__".encode() not in dump
    copy = f"{cluster.name}_copy{len(options)}"
    reference.run(f"CREATE DATABASE {copy}")
    run_program("mariadb", *build_server_options(reference), copy, stdin=dump)
    with reference.connect(copy) as restored:
        for sql in ("SHOW TABLES", "SELECT * FROM kinds ORDER BY id", "SELECT * FROM accounts ORDER BY id"):
            assert query(restored, sql) == query(through, sql)


def test_mysqldump_from_one_server(cluster, make_cluster, plain, reference):
    dump = run_program(
        "mysqldump", *build_server_options(reference), "--skip-add-locks", cluster.name, "kinds", "accounts"
    )
    tables = {name: {"rule": "r", "key": "id"} for name in ("kinds", "accounts")}
    empty = make_cluster({"r": LAYOUTS["one_each"]}, tables, proxy={"users": USERS})
    with ProxyProcess(empty.path) as proxy, proxy.connect() as proxied:
        run_program("mariadb", *build_proxy_options(proxy), stdin=dump)
        assert query(proxied, "SELECT * FROM kinds ORDER BY id") == query(plain, "SELECT * FROM kinds ORDER BY id")
    assert empty.count_stored_rows("accounts") == [20, 20]


@pytest.mark.parametrize("prepares", ["native", "emulated"])
def test_php(cluster, proxy, reference, prepares):
    def run_php_client(port, user, password):
        script = Path(__file__).with_name("client.php")
        return json.loads(run_program("php", script, port, cluster.name, user, password, prepares))

    expected = run_php_client(reference.port, "root", "")
    assert expected["duplicate"] == ["23000", 1062]
    assert run_php_client(proxy.port, "app", USERS["app"]) == expected


def test_sysbench(cluster, proxy, through):
    login = f"--mysql-host={HOST}", f"--mysql-port={proxy.port}", "--mysql-user=app", f"--mysql-password={USERS['app']}"
    command = "sysbench", "oltp_read_write", *login, f"--mysql-db={cluster.name}", "--table-size=400"
    run_program(*command, "prepare")
    assert b"transactions:" in run_program(*command, "--threads=2", "--events=20", "--time=0", "run")
    assert query(through, "SELECT COUNT(*), MAX(id) FROM sbtest1") == [(400, 400)]
    assert cluster.count_stored_rows("sbtest1") == [200, 200]
    run_program(*command, "cleanup")
