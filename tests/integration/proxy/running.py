"""Runs `shardsql serve` in a subprocess."""

import subprocess
import sys
import tempfile

import pymysql

HOST = "127.0.0.1"
USERS = {"app": "s3cret", "other": "pässword"}


class ProxyProcess:
    def __init__(self, schema_path, *options):
        self._stderr_file = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed on exit)
        command = [sys.executable, "-m", "shardsql", "serve", "--schema", schema_path, "--port", "0", *options]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._stderr_file, text=True)
        banner_fields = self.process.stdout.readline().split()
        assert banner_fields, self.read_stderr()
        self.database, self.port = banner_fields[1], int(banner_fields[-1].rpartition(":")[2])

    def connect(self, user="app", **options):
        login = {"user": user, "password": USERS.get(user, "").encode(), "database": self.database}
        defaults = {"autocommit": True, "ssl_disabled": True, "read_timeout": 60}
        return pymysql.connect(host=HOST, port=self.port, **(login | defaults | options))

    def read_stderr(self):
        self._stderr_file.seek(0)
        return self._stderr_file.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process, self._stderr_file:
            self.process.terminate()
            self.process.wait()
            assert "Traceback" not in (errors := self.read_stderr()), errors
