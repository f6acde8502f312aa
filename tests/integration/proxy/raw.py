"""Raw protocol commands on an authenticated PyMySQL connection, so that replies can be compared undecoded."""

import socket
import struct

import pymysql
from pymysql.constants import COMMAND
from pymysql.protocol import FieldDescriptorPacket

from tests.integration.proxy.running import HOST


def catch_error_code(operation, *arguments, **options):
    """Call `operation` and return the code of the database error that it raises, or None."""
    try:
        operation(*arguments, **options)
    except pymysql.Error as error:
        return error.args[0]
    return None


def build_packet(payload, sequence_id=0):
    return (len(payload) | sequence_id << 24).to_bytes(4, "little") + payload


def connect_raw(port):
    """Connect to `port`, and return the socket and the server's handshake packet."""
    sock = socket.create_connection((HOST, port), timeout=30)
    size = int.from_bytes(sock.recv(4, socket.MSG_WAITALL)[:3], "little")
    return sock, sock.recv(size, socket.MSG_WAITALL)


def read_until_closed(sock):
    received = b""
    try:
        while data := sock.recv(65536):
            received += data
    except ConnectionResetError:
        pass
    return received


def send_command(connection, code, payload=b""):
    connection._execute_command(code, payload)
    return connection._read_packet()


def _read_until_eof(connection):
    packets = []
    while not (reply := connection._read_packet()).is_eof_packet():
        packets.append(reply.get_all_data())
    return packets


def _read_columns(connection):
    return [FieldDescriptorPacket(data, "utf8") for data in _read_until_eof(connection)]


def fetch_result(connection, code, payload):
    """Send a command, and return the column definitions and the row packets."""
    first = send_command(connection, code, payload)
    return ([], []) if first.is_ok_packet() else (_read_columns(connection), _read_until_eof(connection))


def prepare_statement(connection, sql):
    """Prepare `sql`, and return the statement id and the column definitions."""
    statement_id, columns, parameters = struct.unpack_from(
        "<xIHH", send_command(connection, COMMAND.COM_STMT_PREPARE, sql).get_all_data()
    )
    if parameters:
        _read_until_eof(connection)
    return statement_id, _read_columns(connection) if columns else []


def execute_statement(connection, statement_id, *parameters):
    """Execute `statement_id`. Each of `parameters` is a type code and the value's bytes, or None for NULL."""
    payload = struct.pack("<IBI", statement_id, 0, 1)
    if parameters:
        null_bitmap = sum(1 << index for index, (_, data) in enumerate(parameters) if data is None)
        payload += null_bitmap.to_bytes((len(parameters) + 7) // 8, "little") + b"\1"
        payload += b"".join(struct.pack("<H", type_code) for type_code, _ in parameters)
        payload += b"".join(data or b"" for _, data in parameters)
    return fetch_result(connection, COMMAND.COM_STMT_EXECUTE, payload)


def prefix_length(data):
    return bytes([len(data)]) + data
