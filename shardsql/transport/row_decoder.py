"""Decodes row packets, and wraps short results that the proxy can forward without decoding."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pymysql.err import raise_mysql_exception
from pymysql.protocol import FieldDescriptorPacket

from shardsql.transport.result import UNKNOWN_COUNT, Field, Result, ResultMetadata, Row
from shardsql.transport.values import Decoder, get_decoder

OK, NULL, EOF, ERROR = 0, 251, 254, 255
MORE_RESULTS = 8
"""The status flag which indicates that another result follows."""
_LENGTH_BYTES = {252: 3, 253: 4, 254: 9}
_EOF_PACKET_BYTES = 9


@functools.lru_cache(maxsize=8192)
def parse_metadata(packets: tuple[bytes, ...]) -> tuple[ResultMetadata, tuple[Decoder, ...]]:
    """Parse the column definition `packets` into result metadata and a decoder for each column.

    The result is cached, since definitions are slow to parse and rarely change.
    """
    columns: list[Any] = [FieldDescriptorPacket(packet, "utf8") for packet in packets]
    fields = tuple(
        Field(c.name, c.type_code, c.length, c.scale, c.flags, c.charsetnr, c.table_name, (c.org_table, c.org_name))
        for c in columns
    )
    metadata = ResultMetadata(fields, tuple(column.description() for column in columns))
    return metadata, tuple(get_decoder(field.type_code, field.charset) for field in fields)


def read_row_packets(
    read: Callable[[], bytes], decoders: Sequence[Decoder] | None, max_rows: int
) -> tuple[list[Any], bytes]:
    """Return up to `max_rows` rows, and the EOF packet if it was reached.

    If `decoders` is None, the rows are returned as undecoded packets. Reading also stops after about `max_rows`
    kilobytes.
    """
    rows: list[Any] = []
    remaining_bytes = max_rows * 1024
    while max_rows and remaining_bytes > 0:
        data = read()
        if data[0] == EOF and len(data) < 9:
            return rows, data
        if data[0] == ERROR:
            raise_mysql_exception(data)
        max_rows -= 1
        remaining_bytes -= len(data)
        if decoders is None:
            rows.append(data)
            continue
        row, offset = [], 0
        for decode in decoders:
            size = data[offset]
            if size < NULL:
                offset += size + 1
                row.append(decode(data[offset - size : offset]))
            elif size == NULL:
                offset += 1
                row.append(None)
            else:
                start = offset + _LENGTH_BYTES[size]
                offset = start + int.from_bytes(data[offset + 1 : start], "little")
                row.append(decode(data[start:offset]))
        rows.append(tuple(row))
    return rows, b""


class PackedRows(Sequence[Row]):
    """The rows of a result, which are decoded on first access."""

    __slots__ = ("_decoded", "_size", "definitions", "framed")

    def __init__(self, definitions: bytes, framed: bytes, size: int) -> None:
        self.definitions, self.framed, self._size = definitions, framed, size
        """The packets before the rows, and those of the rows, numbered as in the first reply to a command."""
        self._decoded: list[Row] | None = None

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        return self._decode_rows()[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self._decode_rows())

    def get_payloads(self) -> list[bytes]:
        """Return the undecoded payload of each row."""
        return _split_payloads(self.framed)

    def _decode_rows(self) -> list[Row]:
        if self._decoded is None:
            read = iter([*self.get_payloads(), bytes([EOF])]).__next__
            self._decoded, _ = read_row_packets(read, _parse_framed_metadata(self.definitions)[1], UNKNOWN_COUNT)
        return self._decoded


def parse_packed_result(data: bytes) -> Result | None:
    """Return a Result with undecoded rows if `data` is exactly one complete result set, or else None."""
    eof_offset = len(data) - _EOF_PACKET_BYTES
    if eof_offset < _EOF_PACKET_BYTES or data[:4] != b"\1\0\0\1" or not OK < data[4] < NULL:
        return None
    offset, count, start = 5, 0, 0
    while offset < eof_offset and not data[offset + 2]:
        first_byte = data[offset + 4]
        offset += 4 + data[offset] + (data[offset + 1] << 8)
        count += 1
        if first_byte >= EOF:
            if start or first_byte == ERROR:
                return None
            start, count = offset, 0
    if (
        offset != eof_offset
        or not start
        or data[offset] != 5
        or data[offset + 4] != EOF
        or data[offset + 7] & MORE_RESULTS
    ):
        return None
    metadata, _, definitions = _parse_framed_metadata(data[:start])
    return Result(
        count,
        None,
        data[offset + 5] | data[offset + 6] << 8,
        metadata,
        PackedRows(definitions, data[start:offset], count),
    )


@functools.lru_cache(maxsize=4096)
def _parse_framed_metadata(framed: bytes) -> tuple[ResultMetadata, tuple[Decoder, ...], bytes]:
    """Parse the packets that precede a result's rows into metadata and decoders.

    Also returns the cached copy of `framed`, whose hash is already computed.
    """
    return *parse_metadata(tuple(_split_payloads(framed)[1:-1])), framed


def _split_payloads(framed: bytes) -> list[bytes]:
    payloads, offset = [], 0
    while offset < len(framed):
        start = offset + 4
        offset = start + int.from_bytes(framed[offset : offset + 3], "little")
        payloads.append(framed[start:offset])
    return payloads
