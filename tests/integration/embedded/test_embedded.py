"""Embedded servers: sharing between processes, shutdown, and startup errors."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pymysql
import pytest

from shardsql.embedded import server
from shardsql.embedded.installation import find_program
from shardsql.errors import OperationalError
from tests.support import query, wait_until

CLIENT_SCRIPT = """
import os, sys
from pathlib import Path
from shardsql.embedded import server as embedded_server

directory = Path(sys.argv[1])
embedded_server.start_server(directory)
{}
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def directory(tmp_path):
    path = tmp_path / "dn 1"
    yield path
    server.release_server(path)


@pytest.fixture
def other_user(directory):
    """Yield a function that starts a process that uses the server, runs `then`, and exits when its stdin is closed."""

    def start(then=""):
        command = [sys.executable, "-c", CLIENT_SCRIPT.format(then), directory]
        process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert process.stdout.readline() == b"ready\n"
        return process

    with ExitStack() as stack:
        yield start


def run_statements(address, *statements):
    with pymysql.connect(unix_socket=address.unix_socket, user=address.user, autocommit=True) as connection:
        return [query(connection, sql) for sql in statements][-1]


def read_server_pid(directory):
    return int((directory / "server.pid").read_text())


def is_process_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def stop_client(process):
    process.stdin.close()
    assert process.wait(60) == 0


def test_the_server_is_private_durable_and_utf8mb4(directory):
    directory.mkdir(mode=0o755)
    address = server.start_server(directory)
    settings = "SELECT @@skip_networking, @@innodb_flush_log_at_trx_commit, @@character_set_server"
    assert run_statements(address, settings) == [(1, 1, "utf8mb4")]
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


def test_threads_share_one_server_and_one_release_stops_it(directory):
    with ThreadPoolExecutor(4) as threads:
        started = set(threads.map(lambda _: (server.start_server(directory), read_server_pid(directory)), range(4)))
    [(_, pid)] = started
    server.release_server(directory)
    assert not is_process_alive(pid)


def test_a_killed_server_is_restarted_with_its_commits(directory):
    address = server.start_server(directory)
    run_statements(address, "CREATE DATABASE d", "CREATE TABLE d.t (n INT)", "INSERT INTO d.t VALUES (7)")
    pid = read_server_pid(directory)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_process_alive(pid))
    assert server.start_server(directory) == address
    assert run_statements(address, "SELECT n FROM d.t") == [(7,)]


def test_the_server_outlives_its_starter_and_stops_with_its_last_user(directory, other_user):
    first = other_user()
    pid = read_server_pid(directory)
    last = other_user()
    address = server.start_server(directory)
    stop_client(first)
    server.release_server(directory)
    assert run_statements(address, "SELECT 1") == [(1,)]
    assert read_server_pid(directory) == pid
    stop_client(last)
    assert not is_process_alive(pid)


def test_processes_that_start_together_get_one_server(directory, other_user):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: other_user(), range(3)))
    assert (directory / "server.log").read_text().count("ready for connections") == 1


def test_the_server_stops_when_its_user_is_killed(directory, other_user):
    user = other_user()
    pid = read_server_pid(directory)
    user.kill()
    assert wait_until(lambda: not is_process_alive(pid))


def test_a_server_that_is_stopping_is_replaced(directory, other_user):
    user = other_user()
    user.kill()
    user.wait()
    assert run_statements(server.start_server(directory), "SELECT 1") == [(1,)]


def test_a_forked_child_does_not_keep_the_server_by_accident(directory, other_user):
    user = other_user("if not os.fork(): sys.stdin.read(); os._exit(0)")
    pid = read_server_pid(directory)
    user.kill()
    assert wait_until(lambda: not is_process_alive(pid))


def test_a_forked_child_starts_and_exits_without_stopping_the_server(directory, other_user):
    other_user("if not os.fork(): embedded_server.start_server(directory); sys.exit()\nassert os.wait()[1] == 0")
    pid = read_server_pid(directory)
    assert run_statements(server.start_server(directory), "SELECT 1") == [(1,)]
    assert read_server_pid(directory) == pid


def test_a_path_too_long_for_a_socket(tmp_path):
    directory = tmp_path / ("long" * 30)
    address = server.start_server(directory)
    try:
        assert run_statements(address, "SELECT 1") == [(1,)]
        assert stat.S_IMODE(Path(address.unix_socket).parent.stat().st_mode) == 0o700
    finally:
        server.release_server(directory)


def test_a_deleted_directory_gets_a_new_server(directory):
    run_statements(server.start_server(directory), "CREATE DATABASE old")
    pid = read_server_pid(directory)
    shutil.rmtree(directory)
    assert run_statements(server.start_server(directory), "SHOW DATABASES LIKE 'old'") == []
    assert not is_process_alive(pid)


def test_data_keeps_the_kind_of_server_that_made_it(directory, monkeypatch):
    version = run_statements(server.start_server(directory), "SELECT VERSION()")
    server.release_server(directory)
    monkeypatch.setenv("SHARDSQL_SERVER", "mariadb" if find_program().kind == "mysql" else "mysql")
    assert run_statements(server.start_server(directory), "SELECT VERSION()") == version


def test_a_failure_to_start_quotes_the_log(make_server):
    with pytest.raises(OperationalError, match=r"unknown variable 'no-such-setting=1'.*server\.log"):
        make_server("--no-such-setting=1")


@pytest.mark.parametrize(
    ("choice", "cause"),
    [("postgres-17", "not mysql, mariadb or the path"), (shutil.which("echo"), "not a MySQL or MariaDB server")],
)
def test_a_wrong_program_is_named_and_leaves_no_data(directory, monkeypatch, choice, cause):
    monkeypatch.setenv("SHARDSQL_SERVER", choice)
    with pytest.raises(OperationalError, match=cause):
        server.start_server(directory)
    assert not (directory / "data").exists()


def test_without_the_extra_the_error_names_it(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDSQL_SERVER", "mysql")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(OperationalError, match=r"shardsql\[embedded\]"):
        server.start_server(directory)
    assert [path for path in (tmp_path / "shardsql").iterdir() if path.is_dir()] == []


def test_an_unusable_cache_only_costs_time(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDSQL_SERVER", str(find_program().path))
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert run_statements(server.start_server(directory), "SELECT 1") == [(1,)]


def test_a_test_server_can_hang_crash_and_come_back(make_server):
    server = make_server(durable=True)
    server.run("CREATE DATABASE kept")
    server.pause()
    with pytest.raises(OperationalError, match="timed out"):
        server.connect(read_timeout=0.2)
    server.resume()
    assert server.run("SELECT 1") == [(1,)]
    server.kill()
    with pytest.raises(OperationalError, match="refused"):
        server.connect()
    server.start()
    assert server.run("SHOW DATABASES LIKE 'kept'") == [("kept",)]
