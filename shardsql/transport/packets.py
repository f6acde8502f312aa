"""MySQL packet framing over a non-blocking socket that waits through `waiting`."""

import select
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress

from shardsql.error_codes import CR_SERVER_LOST
from shardsql.errors import OperationalError
from shardsql.transport import waiting

CALLBACK_INTERVAL = 0.25
"""Seconds between a waiting connection's calls to its wait callback."""
_FAST_POLL_MILLISECONDS = 10
"""Most replies arrive within this time, and so avoid the overhead of the wait callback."""
MAX_PAYLOAD_BYTES = 2**24 - 1
"""A packet of this length is continued by the next."""

WaitCallbackRef = Callable[[], Callable[[float], None] | None]
"""A weak reference to a callback that takes the seconds waited so far, and may abort by raising TimeoutError."""


def wait_with_callback(descriptor: int, writing: bool, callback_ref: WaitCallbackRef) -> None:
    """Wait until `descriptor` is readable, or writable if `writing`, invoking the callback at regular intervals."""
    start_time = 0.0
    while not waiting.wait_until_ready(descriptor, CALLBACK_INTERVAL, writing):
        start_time = start_time or time.monotonic() - CALLBACK_INTERVAL
        if callback := callback_ref():
            callback(time.monotonic() - start_time)


def frame_payload(payload: bytes, sequence_id: int = 0) -> bytes:
    """Split `payload` into packets with headers, numbered from `sequence_id`."""
    if len(payload) < MAX_PAYLOAD_BYTES:
        return (len(payload) | sequence_id << 24).to_bytes(4, "little") + payload
    parts = [payload[start : start + MAX_PAYLOAD_BYTES] for start in range(0, len(payload) + 1, MAX_PAYLOAD_BYTES)]
    return b"".join(
        (len(part) | index % 256 << 24).to_bytes(4, "little") + part for index, part in enumerate(parts, sequence_id)
    )


class PacketStream:
    """A buffered reader and writer of MySQL packets on one socket."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket, self._descriptor = sock, sock.fileno()
        self._count_decrypted_bytes: Callable[[], int] = sock.pending if isinstance(sock, ssl.SSLSocket) else int
        self._buffer, self._offset = b"", 0
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)
        self.callback_ref: WaitCallbackRef = lambda: None
        self.connected = True

    def read(self) -> bytes:
        """Return the next payload, joining packets that continue one another."""
        buffer, start = self._buffer, self._offset + 4
        if start - 4 == len(buffer):
            self._buffer = buffer = self._receive()
            self._offset, start = 0, 4
        if start > len(buffer):
            buffer, start = self._fill_buffer(4), 4
        size = buffer[start - 4] | buffer[start - 3] << 8 | buffer[start - 2] << 16
        if start + size > len(buffer):
            buffer, start = self._fill_buffer(4 + size), 4
        self._offset = end = start + size
        return buffer[start:end] if size < MAX_PAYLOAD_BYTES else buffer[start:end] + self.read()

    def peek(self) -> bytes:
        """Return all buffered, unread bytes without consuming them. Waits for at least one byte."""
        if self._offset == len(self._buffer):
            self._buffer, self._offset = self._receive(), 0
        return self._buffer[self._offset :]

    def read_with_raw_bytes(self, count: int) -> tuple[list[bytes], bytes]:
        """Return the next `count` payloads and their raw packets.

        The latter is empty if the buffer had to be refilled.
        """
        buffer, start = self._buffer, self._offset
        payloads = [self.read() for _ in range(count)]
        return payloads, buffer[start : self._offset] if buffer is self._buffer else b""

    def skip_bytes(self, expected: bytes) -> bool:
        """Consume `expected` if the buffer continues with those bytes, and return whether it did."""
        if expected and self._buffer.startswith(expected, self._offset):
            self._offset += len(expected)
            return True
        return False

    def _fill_buffer(self, required_bytes: int) -> bytes:
        parts = [self._buffer[self._offset :]]
        required_bytes -= len(parts[0])
        while required_bytes > 0:
            parts.append(self._receive())
            required_bytes -= len(parts[-1])
        self._buffer, self._offset = b"".join(parts), 0
        return self._buffer

    def _receive(self) -> bytes:
        try:
            while True:
                if not self._count_decrypted_bytes() and (
                    waiting.is_on_event_loop() or not self._poll.poll(_FAST_POLL_MILLISECONDS)
                ):
                    wait_with_callback(self._descriptor, False, self.callback_ref)
                try:
                    data = self._socket.recv(2**16)
                except BlockingIOError, ssl.SSLWantReadError:
                    continue
                if not data:
                    raise ConnectionResetError("the server closed the connection")
                return data
        except OSError as error:
            raise self._handle_connection_loss(error) from None

    def send(self, payload: bytes) -> None:
        remaining: bytes | memoryview = frame_payload(payload)
        try:
            while True:
                try:
                    sent = self._socket.send(remaining)
                except BlockingIOError, ssl.SSLWantWriteError:
                    wait_with_callback(self._descriptor, True, self.callback_ref)
                    continue
                if sent == len(remaining):
                    return
                remaining = memoryview(remaining)[sent:]
        except OSError as error:
            raise self._handle_connection_loss(error) from None

    def try_send(self, payload: bytes) -> bool:
        """Send a payload of a few bytes unless that would block, and return whether it was sent.

        A failure leaves the socket open, for the next read or send to report.
        """
        with suppress(OSError):
            if self.connected and waiting.wait_until_ready(self._descriptor, 0, writing=True):
                return bool(self._socket.send(frame_payload(payload)))
        return False

    def is_readable(self) -> bool:
        return self._offset < len(self._buffer) or bool(self._poll.poll(0))

    def close(self) -> None:
        self.connected = False
        self._count_decrypted_bytes = lambda: (
            1
        )  # A read then fails at once, instead of polling a descriptor that may be reused.
        self._socket.close()

    def __del__(self) -> None:
        with suppress(AttributeError):  # An exception may have cut __init__ short.
            self._socket.close()

    def _handle_connection_loss(self, error: OSError) -> OperationalError:
        self.close()
        return OperationalError(CR_SERVER_LOST, f"Lost connection to MySQL server during query ({error})")
