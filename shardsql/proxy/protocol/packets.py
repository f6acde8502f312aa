"""Packet I/O on a client's socket. All input from the client is untrusted."""

import socket
import ssl
from contextlib import suppress

from shardsql.error_codes import ER_MALFORMED_PACKET, ER_NET_PACKET_TOO_LARGE, ER_NET_PACKETS_OUT_OF_ORDER
from shardsql.transport.packets import MAX_PAYLOAD_BYTES, frame_payload

_READ_BYTES = 2**16
_LENGTH_PREFIX_SIZES = {252: 2, 253: 3, 254: 8}


class ProtocolError(Exception):
    """A fatal connection error. `code` and `text` are sent to the client if it is still connected."""

    def __init__(self, code: int = ER_MALFORMED_PACKET, text: str = "Malformed communication packet") -> None:
        super().__init__(code, text)
        self.code, self.text = code, text


class PacketReader:
    """Reads the fields of one packet in order."""

    def __init__(self, data: bytes, offset: int = 0) -> None:
        self._data, self._offset = data, offset

    @property
    def at_end(self) -> bool:
        return self._offset >= len(self._data)

    def read_bytes(self, size: int) -> bytes:
        start, self._offset = self._offset, self._offset + size
        if self._offset > len(self._data):
            raise ProtocolError
        return self._data[start : self._offset]

    def skip_prefix(self, prefix: bytes) -> bool:
        """Consume `prefix` if it comes next, and return whether it did."""
        matches = self._data.startswith(prefix, self._offset)
        self._offset += matches * len(prefix)
        return matches

    def read_integer(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.read_bytes(size), "little", signed=signed)

    def read_length_encoded(self) -> bytes:
        size = self.read_integer(1)
        if size in (251, 255):
            raise ProtocolError
        return self.read_bytes(self.read_integer(_LENGTH_PREFIX_SIZES[size]) if size in _LENGTH_PREFIX_SIZES else size)

    def read_null_terminated(self) -> bytes:
        end = self._data.find(b"\0", self._offset)
        if end < 0:
            raise ProtocolError
        return self.read_bytes(end + 1 - self._offset)[:-1]

    def read_remaining(self) -> bytes:
        return self.read_bytes(len(self._data) - self._offset)


class PacketChannel:
    """A buffered client socket that frames packets and checks their sequence ids."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._buffer, self._offset = b"", 0
        self._write_buffer: list[bytes] = []
        self.sequence_id = 0
        """The sequence id of the next packet in either direction. Each command restarts from 0."""
        self.cipher: tuple[str, str, int] | None = None

    def read_packet(self, limit: int, no_read_ahead: bool = False) -> bytes:
        """Read one payload of up to `limit` bytes. Use `no_read_ahead` when a TLS handshake may follow."""
        parts = []
        while True:
            header = int.from_bytes(self._read_bytes(4, no_read_ahead), "little")
            size = header & MAX_PAYLOAD_BYTES
            if header >> 24 != self.sequence_id:
                raise ProtocolError(ER_NET_PACKETS_OUT_OF_ORDER, "Got packets out of order")
            self.sequence_id = (self.sequence_id + 1) % 256
            if (limit := limit - size) < 0:
                raise ProtocolError(ER_NET_PACKET_TOO_LARGE, "Got a packet bigger than 'max_allowed_packet' bytes")
            parts.append(self._read_bytes(size, no_read_ahead))
            if size < MAX_PAYLOAD_BYTES:
                return b"".join(parts)

    def read_command(self, limit: int) -> bytes:
        """Reset the sequence id and read the next command, of up to `limit` bytes."""
        self.sequence_id = 0
        if self._offset == len(self._buffer):
            data = self._socket.recv(_READ_BYTES)
            # Fast path: this is nearly always one complete packet with sequence id 0.
            if int.from_bytes(data[:4], "little") == len(data) - 4 <= limit:
                self.sequence_id = 1
                return data[4:]
            self._buffer, self._offset = data, 0
        return self.read_packet(limit)

    def _read_bytes(self, size: int, no_read_ahead: bool) -> bytes:
        """Read `size` bytes. Memory grows with the bytes received, not with the size that a header declares."""
        missing = self._offset + size - len(self._buffer)
        if missing > 0:
            parts = [self._buffer[self._offset :]]
            while missing > 0:
                parts.append(self._socket.recv(min(missing, _READ_BYTES) if no_read_ahead else _READ_BYTES))
                if not parts[-1]:
                    raise ConnectionResetError("the client closed the connection")
                missing -= len(parts[-1])
            self._buffer, self._offset = b"".join(parts), 0
        self._offset += size
        return self._buffer[self._offset - size : self._offset]

    def write(self, *payloads: bytes) -> None:
        """Frame `payloads` and buffer them until `flush`."""
        sequence_id, buffer = self.sequence_id, self._write_buffer
        for payload in payloads:
            buffer.append(frame_payload(payload, sequence_id))
            sequence_id = (sequence_id + 1 + len(payload) // MAX_PAYLOAD_BYTES) % 256
        self.sequence_id = sequence_id

    def write_framed(self, packets: bytes, count: int) -> None:
        self._write_buffer.append(packets)
        self.sequence_id = (self.sequence_id + count) % 256

    def send(self, packets: bytes) -> None:
        """Send `packets`, a complete framed response, without buffering."""
        self._socket.sendall(packets)

    def flush(self) -> None:
        if self._write_buffer:
            data, self._write_buffer = b"".join(self._write_buffer), []
            self._socket.sendall(data)

    def start_tls(self, context: ssl.SSLContext) -> None:
        self._socket = tls_socket = context.wrap_socket(self._socket, server_side=True, do_handshake_on_connect=False)
        tls_socket.do_handshake()
        self.cipher = tls_socket.cipher()

    def fileno(self) -> int:
        return self._socket.fileno()

    def shutdown(self, how: int) -> None:
        """Shut down the raw socket to wake a blocked thread.

        Any thread may call this, which is not true of the TLS shutdown.
        """
        with suppress(OSError):
            socket.socket.shutdown(self._socket, how)

    def close(self) -> None:
        self._socket.close()
