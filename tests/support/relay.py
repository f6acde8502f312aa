"""A loopback TCP relay in front of a server, which adds latency and records requests."""

import socket
import threading
import time
from contextlib import suppress

HOST = "127.0.0.1"


class Relay:
    """Substitutes for a Server in a cluster, and adds `delay` seconds to each round trip."""

    def __init__(self, server, delay=0.0):
        self.server, self.delay = server, delay
        self.requests = []
        """The client port and the payload of each request."""
        self._listener = socket.create_server((HOST, 0))
        self._sockets = []
        self.url = f"mysql://root@{HOST}:{self._listener.getsockname()[1]}?ssl_mode=disabled"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def __getattr__(self, name):
        return getattr(self.server, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sock in (self._listener, *self._sockets):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, (_, port) = self._listener.accept()
                server = socket.create_connection((HOST, self.server.port))
                self._sockets += [client, server]
                threading.Thread(target=self._forward_data, args=(client, server, port), daemon=True).start()
                threading.Thread(target=self._forward_data, args=(server, client, None), daemon=True).start()

    def _forward_data(self, source, target, client_port):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(2**20):
                if client_port:
                    self.requests.append((client_port, data))
                    time.sleep(self.delay)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
