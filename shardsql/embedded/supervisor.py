"""Keeps a server running for as long as some process uses it.

The state is three file locks in the server's directory, because the kernel releases a lock however its holder dies.

Every user holds users.lock in shared mode; the supervisor waits for it in exclusive mode, then stops the server. The
supervisor and the server hold running.lock, so it is free once both have exited. The one user that is starting the
server, or waiting for it to stop, holds gate.lock.

The supervisor is this file run as a script. It imports only the standard library, to start fast and stay small.
"""

import ctypes
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

STOP_TIMEOUT = 60
"""Seconds that a server may take to shut down before it is killed."""
POLL_INTERVAL = 0.01
_PR_SET_PDEATHSIG = 1

_open_locks: set[FileLock] = set()
_open_locks_mutex = threading.RLock()


class FileLock:
    """An flock that a forked child does not inherit. It excludes other threads as well as other processes."""

    def __init__(self, path: Path) -> None:
        with _open_locks_mutex:
            self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            _open_locks.add(self)

    def acquire(self, *, shared: bool = False) -> None:
        fcntl.flock(self.descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)

    def try_acquire(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def is_free(self) -> bool:
        free = self.try_acquire()
        self.release()
        return free

    def close(self) -> None:
        with _open_locks_mutex:
            if self in _open_locks:
                _open_locks.remove(self)
                os.close(self.descriptor)
                self.descriptor = -1


@contextmanager
def hold_file_lock(path: Path) -> Iterator[FileLock]:
    """Hold an exclusive lock on the file `path` for the duration of the block."""
    lock = FileLock(path)
    try:
        lock.acquire()
        yield lock
    finally:
        lock.close()


def _close_inherited_locks() -> None:
    for lock in list(_open_locks):
        lock.close()
    _open_locks_mutex.release()


os.register_at_fork(
    before=_open_locks_mutex.acquire, after_in_parent=_open_locks_mutex.release, after_in_child=_close_inherited_locks
)


class Lease:
    """One user's claim on the server in `directory`. While any lease is held, the server is not stopped."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.log_path = directory / "server.log"
        # Kept open, so that the lease can still be ended after its directory is deleted.
        self._startup_lock = FileLock(directory / "gate.lock")
        self._users_lock = FileLock(directory / "users.lock")
        self._running_lock = FileLock(directory / "running.lock")

    @contextmanager
    def hold_startup_lock(self) -> Iterator[None]:
        """Hold the lock that serialises starting the server and waiting for it to stop."""
        self._startup_lock.acquire()
        try:
            yield
        finally:
            self._startup_lock.release()

    def register_user(self) -> None:
        """Register as a user of the server, waiting if it is being stopped. The caller holds the startup lock."""
        self._users_lock.acquire(shared=True)

    def is_orphaned(self) -> bool:
        """Return whether the directory has been deleted."""
        return os.fstat(self._users_lock.descriptor).st_nlink == 0

    def is_running(self) -> bool:
        return not self._running_lock.is_free()

    def launch_server(self, command: Sequence[str]) -> None:
        """Start `command` under a supervisor.

        The caller holds the startup lock and has checked that no server is running.
        """
        with hold_file_lock(self.directory / "running.lock") as running_lock, self.log_path.open("ab") as log:
            subprocess.run(
                [sys.executable, "-I", "-S", __file__, str(running_lock.descriptor), *command],
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[running_lock.descriptor],
                start_new_session=True,  # Ctrl-C in one user's terminal must not stop everyone's server.
                check=False,  # A failure shows as a server that is not running, with the cause in the log.
            )

    def unregister_user(self) -> None:
        """Unregister as a user, without waiting for the server to stop."""
        self._users_lock.release()

    def close(self) -> None:
        """Unregister as a user and, if there is no other, wait until the server has stopped."""
        try:
            self.unregister_user()
            with self.hold_startup_lock():
                if self._users_lock.is_free():
                    self.wait_until_stopped()
                else:
                    # Returns at once if the holders are other users, and after the stop if it is the supervisor.
                    self._users_lock.acquire(shared=True)
                    self._users_lock.release()
        finally:
            for lock in (self._users_lock, self._running_lock, self._startup_lock):
                lock.close()

    def wait_until_stopped(self) -> None:
        deadline = time.monotonic() + STOP_TIMEOUT + 5
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)


def _set_parent_death_signal() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _stop_when_unused(server: subprocess.Popen[bytes], users_lock: FileLock) -> None:
    users_lock.acquire()
    server.terminate()
    server.send_signal(signal.SIGCONT)  # A suspended process would never see the request.
    time.sleep(STOP_TIMEOUT)
    server.kill()


def _supervise_server(running_fd: int, command: Sequence[str]) -> None:
    # The supervisor may outlive the user that launched it, so it must not be that user's child to reap.
    if os.fork():
        return
    users_lock = FileLock(Path("users.lock"))
    server = subprocess.Popen(command, pass_fds=[running_fd], preexec_fn=_set_parent_death_signal)  # noqa: PLW1509 (no threads yet)
    signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    threading.Thread(target=_stop_when_unused, args=(server, users_lock), daemon=True).start()
    server.wait()


if __name__ == "__main__":
    _supervise_server(int(sys.argv[1]), sys.argv[2:])
