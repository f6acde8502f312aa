"""The connection table of all workers.

It is in shared memory, so that the connection limit, SHOW PROCESSLIST and KILL span the workers.
"""

import ctypes
import fcntl
import mmap
import os
import tempfile
import time
from collections.abc import Iterator

_MAX_CONNECTION_ID = 2**31 - 1


class ConnectionSlot(ctypes.Structure):
    """The shared record of one connection.

    Only its worker writes to it, except for `killed_id` and `killed_command`.
    """

    _fields_ = (
        ("id", ctypes.c_uint32),
        ("worker", ctypes.c_uint32),
        ("user", ctypes.c_int32),
        ("killed_id", ctypes.c_uint32),
        ("command", ctypes.c_uint64),
        ("killed_command", ctypes.c_uint64),
        ("since", ctypes.c_double),
        ("host", ctypes.c_char * 64),
        ("info", ctypes.c_char * 100),
    )
    id: int
    worker: int
    """The worker's process id, or 0 while the slot is free."""
    user: int
    """An index into `proxy.users`, or -1 before authentication."""
    command: int
    """A counter that is odd while a command is running.

    It only increases, so a late KILL QUERY can't hit the next command.
    """
    killed_id: int
    killed_command: int
    since: float
    host: bytes
    info: bytes

    @property
    def is_busy(self) -> bool:
        return bool(self.command & 1)


class ConnectionSlots:
    """A fixed array of slots, shared with forked workers. Iteration yields the slots in use."""

    def __init__(self, count: int) -> None:
        # The kernel frees a file lock when its holder dies.
        self._lock = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        memory = mmap.mmap(-1, count * ctypes.sizeof(ConnectionSlot))
        self._slots = [
            ConnectionSlot.from_buffer(memory, index * ctypes.sizeof(ConnectionSlot)) for index in range(count)
        ]

    def __iter__(self) -> Iterator[ConnectionSlot]:
        return (slot for slot in self._slots if slot.worker)

    def allocate_slot(self, host: str) -> ConnectionSlot | None:
        """Allocate a slot for a client at `host`, or return None if all are in use.

        Only one thread per process may call this.
        """
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        try:
            for index, slot in enumerate(self._slots, start=1):
                if not slot.worker:
                    # Each slot's id advances by the slot count, so ids are unique.
                    next_id = slot.id + len(self._slots)
                    slot.id = next_id if slot.id and next_id <= _MAX_CONNECTION_ID else index
                    slot.user, slot.host, slot.since = -1, host.encode()[:64], time.monotonic()
                    slot.command += 2 - slot.is_busy
                    slot.worker = os.getpid()
                    return slot
            return None
        finally:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)

    def release_worker_slots(self, worker: int) -> None:
        for slot in self:
            if slot.worker == worker:
                slot.worker = 0
