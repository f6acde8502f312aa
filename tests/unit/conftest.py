"""Unit tests run without a server. One that starts a server or opens a connection fails."""

import socket
import threading

import pytest

from shardsql.embedded import server


def _fail_test():
    pytest.fail("a test in tests/unit must not use a server; move it to tests/integration")


@pytest.fixture(scope="session")
def _shared_servers():
    _fail_test()


@pytest.fixture(autouse=True)
def _forbid_servers(monkeypatch):
    # Integration tests that ran earlier in this process leave maintenance threads, which may still connect.
    exempt_threads = set(threading.enumerate()) - {threading.current_thread()}

    def forbid_function(function):
        return lambda *args, **kwargs: (
            function(*args, **kwargs) if threading.current_thread() in exempt_threads else _fail_test()
        )

    monkeypatch.setattr(server, "ensure_running", forbid_function(server.ensure_running))
    monkeypatch.setattr(socket.socket, "connect", forbid_function(socket.socket.connect))
