"""A loopback relay in front of a server, which can be partitioned from chosen processes.

Every client uses the same address for the server, as in production, so the relay identifies a client by its process.
"""

import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from tests.support.server import HOST


class PartitionableRelay:
    """Data to and from a blocked process is held back until it is unblocked, as TCP does across a partition."""

    def __init__(self, server):
        self.server = server
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"mysql://root@{HOST}:{self.port}?ssl_mode=disabled"
        self._blocked_pids = frozenset()
        self._sockets = set()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def block(self, *pids):
        self._blocked_pids |= set(pids)

    def unblock_all(self):
        self._blocked_pids = frozenset()

    def close(self):
        self.unblock_all()
        for sock in (self._listener, *tuple(self._sockets)):
            _close_socket(sock)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, (_, client_port) = self._listener.accept()
                threading.Thread(target=self._serve_client, args=(client, client_port), daemon=True).start()

    def _serve_client(self, client, client_port):
        ownership = {}

        def wait_while_blocked():
            while any(is_owner(pid) for pid in self._blocked_pids):
                time.sleep(0.02)

        def is_owner(pid):
            if pid not in ownership:
                ownership[pid] = _has_connection(pid, client_port, self.port)
            return ownership[pid]

        def forward(source, target):
            with suppress(OSError):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while data := source.recv(2**16):
                    wait_while_blocked()
                    target.sendall(data)
            wait_while_blocked()
            with suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)

        wait_while_blocked()
        with suppress(OSError), client, socket.create_connection((HOST, self.server.port)) as upstream:
            self._sockets |= {client, upstream}
            replies = threading.Thread(target=forward, args=(upstream, client), daemon=True)
            replies.start()
            forward(client, upstream)
            replies.join()
            self._sockets -= {client, upstream}


def _close_socket(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()


def _has_connection(pid, local_port, remote_port):
    """Return whether process `pid` has the TCP connection between these loopback ports open."""
    ports = f":{local_port:04X} 0100007F:{remote_port:04X} "
    with Path("/proc/net/tcp").open() as table:
        inode = next((line.split()[9] for line in table if ports in line), None)
    with suppress(OSError):  # The process has exited.
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if descriptor.readlink().name == f"socket:[{inode}]":
                    return True
    return False
