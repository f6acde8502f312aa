"""Temporary servers on loopback. They run under the embedded supervisor, so none outlives pytest."""

import os
import shutil
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pymysql

from shardsql.embedded import server
from shardsql.embedded.installation import find_program
from shardsql.embedded.supervisor import Lease

HOST = "127.0.0.1"

# Creating a table in each of 100 libraries is mostly waiting for the disk, unless these are set.
NO_SYNC_FLAGS = ("--innodb-flush-log-at-trx-commit=0", "--innodb-doublewrite=0", "--innodb-file-per-table=OFF")
NO_SYNC_FLAGS_BY_KIND = {
    "mysql": ("--innodb-flush-method=nosync", "--innodb-log-writer-threads=OFF", "--sync-binlog=0"),
    "mariadb": ("--innodb-flush-method=nosync", "--debug-no-sync"),
}


def query(connection, sql, params=None):
    """Execute `sql` on any PEP 249 connection, and return its rows as a list of tuples."""
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return list(map(tuple, cursor.fetchall())) if cursor.description else []


def wait_until(condition, timeout=30):
    """Return the first true value of `condition()`, or fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return value


def find_unused_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A running server of the kind that SHARDSQL_SERVER names. Only a `durable` one keeps every commit when killed."""

    def __init__(self, *flags, durable=False, program=None):
        self.program = program or find_program()
        self.kind = self.program.kind
        self.port = find_unused_port()
        self.url = f"mysql://root@{HOST}:{self.port}"
        self.directory = Path(tempfile.mkdtemp(prefix="shardsql-test-"))
        sync_flags = () if durable else (*NO_SYNC_FLAGS, *NO_SYNC_FLAGS_BY_KIND[self.kind])
        self.flags = [f"--bind-address={HOST}", f"--port={self.port}", f"--server-id={self.port}", *sync_flags, *flags]
        self._lease = Lease(self.directory)
        self._pid = None
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def start(self):
        """Start the server. After `kill`, it keeps its data and port."""
        server.ensure_running(self._lease, self.flags, self.program)
        self._pid = int((self.directory / "server.pid").read_text())

    def kill(self):
        """Send SIGKILL, and wait until the process has exited."""
        if self._pid and self._lease.is_running():
            os.kill(self._pid, signal.SIGKILL)
            self._lease.wait_until_stopped()
        self._pid = None

    def pause(self):
        """Send SIGSTOP, so that connections stay open but get no reply."""
        os.kill(self._pid, signal.SIGSTOP)
        # The signal takes a moment to reach each thread, in which one could still answer.
        threads = Path(f"/proc/{self._pid}/task")
        wait_until(lambda: all("State:\tT" in status.read_text() for status in threads.glob("*/status")))

    def resume(self):
        os.kill(self._pid, signal.SIGCONT)

    def close(self):
        """Stop the server and delete its data."""
        if self.directory.exists():
            self.kill()
            self._lease.close()
            shutil.rmtree(self.directory)

    def connect(self, database=None, autocommit=True, **options):
        login = {"host": HOST, "port": self.port, "user": "root", "ssl_disabled": True}
        return pymysql.connect(database=database, autocommit=autocommit, **(login | options))

    def run(self, sql, params=None):
        with self.connect() as connection:
            return query(connection, sql, params)

    def engine_url(self, database):
        return f"mysql+pymysql://root@{HOST}:{self.port}/{database}"


def start_servers(count, *flags, **options):
    """Start `count` servers in parallel. The caller closes them."""
    with ThreadPoolExecutor(count) as threads:
        futures = [threads.submit(Server, *flags, **options) for _ in range(count)]
    return [future.result() for future in futures]
