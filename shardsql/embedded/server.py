"""Embedded datanodes: real servers, private to one account, that run while some process uses them."""

import atexit
import hashlib
import os
import socket
import stat
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from shardsql.embedded.installation import (
    ServerProgram,
    build_startup_error,
    create_data_directory,
    extract_failure_cause,
    find_program,
    find_program_for_data,
)
from shardsql.embedded.supervisor import POLL_INTERVAL, Lease
from shardsql.metadata.schema import Address

_START_TIMEOUT = 300
"""In seconds. It is long because it includes crash recovery."""
_MAX_SOCKET_PATH_LENGTH = 100
"""In bytes. Linux allows 107 and macOS 103."""

_FLAGS = (
    "--character-set-server=utf8mb4",
    "--skip-log-bin",
    "--max-connections=1000",
    "--innodb-buffer-pool-size=128M",
    "--key-buffer-size=1M",
    # Every library has its own copy of each table, and a scatter opens them all.
    "--table-open-cache=8000",
    "--table-open-cache-instances=2",
    "--table-definition-cache=8000",
    # The kernel's asynchronous I/O contexts are limited per machine, and a few dozen servers exhaust them.
    "--innodb-use-native-aio=OFF",
    "--innodb-buffer-pool-load-at-startup=OFF",
    "--innodb-buffer-pool-dump-at-shutdown=OFF",
)
_FLAGS_BY_KIND = {
    "mysql": (
        "--loose-mysqlx=OFF",
        "--schema-definition-cache=2000",
        "--tablespace-definition-cache=8000",
        "--innodb-log-buffer-size=16M",
        # performance_schema stays on, since it shows lock waits. Its statistics are what takes the memory.
        "--performance-schema-digests-size=200",
        "--performance-schema-error-size=0",
        "--performance-schema-events-statements-history-long-size=100",
        "--performance-schema-events-transactions-history-long-size=100",
    ),
    "mariadb": (
        "--aria-pagecache-buffer-size=32M",
        "--log-warnings=1",  # At the default, every check that the server is alive writes a line.
    ),
}

_leases: dict[Path, Lease] = {}
_directory_locks: dict[Path, threading.Lock] = {}
"""One lock per directory, so that different servers start in parallel."""
_disabled_roots: set[Path] = set()


def start_server(directory: Path) -> Address:
    """Start the server in `directory` unless it is running, and keep it alive until `release_server` or exit.

    Call this before each new connection: it is cheap, and it restarts a server that has died.
    """
    directory = directory.resolve()
    with _directory_locks.setdefault(directory, threading.Lock()):
        if not _disabled_roots.isdisjoint(directory.parents):
            raise build_startup_error(f"the server in {directory} was stopped for good")
        try:
            if directory in _leases and _leases[directory].is_orphaned():
                _leases.pop(directory).close()
            if directory not in _leases:
                _create_private_directory(directory)
                _leases[directory] = _create_lease(directory)
            elif not _is_listening(get_socket_path(directory)):
                ensure_running(_leases[directory], ["--skip-networking"])
            return Address(unix_socket=str(get_socket_path(directory)), user="root", ssl_mode="disabled")
        except OSError as error:
            raise build_startup_error(str(error)) from error


def release_server(directory: Path) -> None:
    """Release this process's lease on the server in `directory`.

    If it was the last, wait until the server has stopped.
    """
    directory = directory.resolve()
    with _directory_locks.setdefault(directory, threading.Lock()):
        if lease := _leases.pop(directory, None):
            lease.close()


def disable_servers(root: Path) -> None:
    """Release every server under `root`, and prevent a late recovery pass from restarting it."""
    root = root.resolve()
    _disabled_roots.add(root)
    _release_servers([directory for directory in list(_directory_locks) if root in directory.parents])


def ensure_running(lease: Lease, flags: Sequence[str], program: ServerProgram | None = None) -> None:
    """Register as a user of the server of `lease`, and wait until it is ready.

    If it is not running, start it with `flags` added to its command line.
    """
    path = get_socket_path(lease.directory)
    deadline = time.monotonic() + _START_TIMEOUT
    log_offset = None
    with lease.hold_startup_lock():
        lease.register_user()
        while not (lease.is_running() and _is_ready(path)):
            if time.monotonic() > deadline:
                raise build_startup_error(f"no answer in {_START_TIMEOUT} s; see {lease.log_path}")
            if lease.is_running():
                time.sleep(POLL_INTERVAL)
            elif log_offset is None:
                log_offset = lease.log_path.stat().st_size if lease.log_path.exists() else 0
                lease.launch_server([*_prepare_server(lease.directory, program), *flags])
            else:
                output = lease.log_path.read_bytes()[log_offset:].decode(errors="replace")
                raise build_startup_error(f"{extract_failure_cause(output)} (from {lease.log_path})")


def get_socket_path(directory: Path) -> Path:
    """Return the socket path of the server in `directory`.

    It is in that directory unless the path would be too long.
    """
    path = directory / "server.sock"
    if len(bytes(path)) <= _MAX_SOCKET_PATH_LENGTH:
        return path
    # Not $TMPDIR: every user of the server must arrive at the same path, whatever its environment.
    socket_dir = Path(f"/tmp/shardsql-{os.geteuid()}")
    _create_private_directory(socket_dir)
    identity = b"%s %d" % (bytes(directory), directory.stat().st_ino)
    return socket_dir / f"{hashlib.sha256(identity).hexdigest()[:24]}.sock"


def _create_lease(directory: Path) -> Lease:
    lease = Lease(directory)
    try:
        ensure_running(lease, ["--skip-networking"])
    except BaseException:
        lease.close()
        raise
    return lease


def _prepare_server(directory: Path, program: ServerProgram | None) -> list[str]:
    """Create the directories that the server needs, and return its command line."""
    data_dir, temp_dir, path = directory / "data", directory / "tmp", get_socket_path(directory)
    if not data_dir.exists():
        program = program or find_program()
        create_data_directory(program, data_dir)
    program = program or find_program_for_data(data_dir)
    temp_dir.mkdir(exist_ok=True)
    # After a crash, MySQL refuses to start if any process has come to have the id in this file.
    Path(f"{path}.lock").unlink(missing_ok=True)
    path_flags = [f"--socket={path}", f"--pid-file={directory / 'server.pid'}", f"--tmpdir={temp_dir}"]
    return [*program.build_command(data_dir), *path_flags, *_FLAGS, *_FLAGS_BY_KIND[program.kind]]


def _create_private_directory(directory: Path) -> None:
    """Create `directory` if necessary, and restrict it to the current user.

    The server's root account has no password, so the directory's mode is the only access control.
    """
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise build_startup_error(f"{directory} is not a directory that belongs to this user")
    if stat.S_IMODE(status.st_mode) != 0o700:
        directory.chmod(0o700)


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:  # Alive, with a full backlog.
            return True
        except OSError:
            return False
        return True


def _is_ready(path: Path) -> bool:
    """Return whether the server at `path` sends its handshake. A server listens for some time before it is ready."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
            return bool(probe.recv(1024))
        except OSError:
            return False


def _release_servers(directories: Sequence[Path]) -> None:
    # Unregistering from every server before waiting for any lets them shut down together.
    for directory in directories:
        if lease := _leases.get(directory):
            lease.unregister_user()
    for directory in directories:
        release_server(directory)


def _reset_after_fork() -> None:
    """Clear the inherited state: a forked child holds no lease until it calls `start_server` itself."""
    _leases.clear()
    _directory_locks.clear()


atexit.register(lambda: _release_servers(list(_leases)))
os.register_at_fork(after_in_child=_reset_after_fork)
