"""Finds or installs the MySQL or MariaDB server executable, and creates data directories for it."""

import functools
import hashlib
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
lazy import asyncio
lazy from concurrent.futures import ThreadPoolExecutor

from shardsql.embedded.supervisor import hold_file_lock
from shardsql.error_codes import CR_CONN_HOST_ERROR
from shardsql.errors import OperationalError

ServerKind = Literal["mysql", "mariadb"]

_SBIN_DIRECTORIES = ("/usr/local/sbin", "/usr/sbin", "/sbin")
_DEFAULT_MYSQL_VERSION = "8.4"
_CREATOR_FILE = "shardsql-made-by"
"""A file in each data directory that holds the kind and the path of the program that created it."""
_REDO_LOG_OPTIONS = {"mysql": "--loose-innodb-redo-log-capacity={}M", "mariadb": "--innodb-log-file-size={}M"}

logger = logging.getLogger("shardsql")


@dataclass(frozen=True, slots=True)
class ServerProgram:
    """A mysqld or mariadbd executable."""

    kind: ServerKind
    path: Path
    version: str

    def build_command(self, data_dir: Path, *, redo_megabytes: int = 64) -> list[str]:
        """Return the start of a command line that serves `data_dir` and ignores the machine's option files."""
        as_root = ["--user=root"] if os.geteuid() == 0 else []
        redo_log = _REDO_LOG_OPTIONS[self.kind].format(redo_megabytes)
        return [str(self.path), "--no-defaults", *as_root, f"--datadir={data_dir}", redo_log]


def build_startup_error(cause: str) -> OperationalError:
    return OperationalError(CR_CONN_HOST_ERROR, f"cannot start an embedded server: {cause}")


def extract_failure_cause(log: str) -> str:
    """Return the lines of a server's `log` that explain why it stopped."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"\bERROR\b", line)]
    return "; ".join(errors[:3] or lines[-3:]) or "it printed nothing"


def find_program(choice: str | None = None) -> ServerProgram:
    """The program for new data. `choice` is `mysql`, `mysql-X.Y`, `mariadb` or a path; by default $SHARDSQL_SERVER."""
    choice = choice or os.environ.get("SHARDSQL_SERVER")
    if not choice:
        return next(_iter_installed_programs(), None) or _ensure_conda_mysql()
    if match := re.fullmatch(r"mysql(?:-([0-9]+\.[0-9]+))?", choice):
        return _ensure_conda_mysql(match[1] or _DEFAULT_MYSQL_VERSION)
    if choice == "mariadb":
        for program in _iter_installed_programs():
            if program.kind == "mariadb":
                return program
        raise build_startup_error("MariaDB is needed, but mariadbd is not on PATH; install mariadb-server")
    path = shutil.which(Path(choice).expanduser())
    if path is None:
        raise build_startup_error(
            f"SHARDSQL_SERVER is {choice!r}, which is not mysql, mariadb or the path of a program"
        )
    return _identify_program(Path(path).resolve())


def find_program_for_data(data_dir: Path) -> ServerProgram:
    """Return the server program for the existing `data_dir`. Neither kind of server can read the other's files."""
    kind, _, path = (data_dir / _CREATOR_FILE).read_text().strip().partition(" ")
    choice = os.environ.get("SHARDSQL_SERVER", "")
    for candidate in (choice if os.sep in choice else "", path):
        if shutil.which(Path(candidate).expanduser()) and (program := find_program(candidate)).kind == kind:
            return program
    return find_program(kind)


def create_data_directory(program: ServerProgram, data_dir: Path) -> None:
    """Create `data_dir` atomically. Its root account has no password."""

    def populate_directory(staging: Path) -> None:
        try:
            template = _get_template_directory(program)
        except OSError:  # The cache only saves time, and some accounts have no home directory for it.
            _create_system_tables(program, staging)
        else:
            shutil.copytree(template, staging, dirs_exist_ok=True)
        (staging / _CREATOR_FILE).write_text(f"{program.kind} {program.path}\n")

    _build_directory_once(data_dir, populate_directory)


def _build_directory_once(target: Path, populate: Callable[[Path], None]) -> Path:
    """Create the directory `target` with `populate`, unless it exists.

    Only one process builds it, and it appears under its name only when it is complete.
    """
    if target.exists():
        return target
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with hold_file_lock(target.with_name(f"{target.name}.lock")):
        if target.exists():
            return target
        prefix = f"{target.name}.partial-"
        for abandoned in target.parent.glob(f"{prefix}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
        try:
            populate(staging)
            staging.rename(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return target


def _get_cache_directory() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (Path's may raise)
    return base.absolute() / "shardsql"


def _get_template_directory(program: ServerProgram) -> Path:
    """Return a cached, freshly initialised data directory. Copying it is many times faster than initialising one."""
    digest = hashlib.sha256(f"{program.path} {program.version}".encode()).hexdigest()[:12]
    return _build_directory_once(
        _get_cache_directory() / f"{program.kind}-data-{digest}", functools.partial(_create_system_tables, program)
    )


def _create_system_tables(program: ServerProgram, data_dir: Path) -> None:
    with tempfile.TemporaryDirectory() as temp_dir:  # A starting MariaDB deletes any temporary tables that it finds.
        if program.kind == "mysql":
            command = [*program.build_command(data_dir, redo_megabytes=8), "--initialize-insecure"]
        else:
            command = [
                _find_mariadb_installer(program),
                "--no-defaults",
                "--datadir=.",  # The script splits paths at spaces.
                "--auth-root-authentication-method=normal",
                "--skip-test-db",
                "--skip-name-resolve",
                _REDO_LOG_OPTIONS["mariadb"].format(64),
            ]
        _run_command([*command, f"--tmpdir={temp_dir}"], cwd=data_dir)
    (data_dir / "auto.cnf").unlink(missing_ok=True)  # It holds the server's UUID, which copies must not share.


def _find_mariadb_installer(program: ServerProgram) -> str:
    base = program.path.parent.parent
    path = os.pathsep.join([str(base / "bin"), str(base / "scripts"), *os.get_exec_path()])
    installer = shutil.which("mariadb-install-db", path=path)
    if installer is None:
        raise build_startup_error(f"{program.path} has no mariadb-install-db; install mariadb-server")
    return installer


def _iter_installed_programs() -> Iterator[ServerProgram]:
    for directory in (*os.get_exec_path(), *_SBIN_DIRECTORIES):
        for name in ("mysqld", "mariadbd"):
            if executable := shutil.which(name, path=directory):
                yield _identify_program(Path(executable).resolve())


@functools.cache
def _identify_program(path: Path) -> ServerProgram:
    # The file name is not reliable: MariaDB installs itself as mysqld too.
    output = _run_command([str(path), "--no-defaults", "--version"])
    version = re.search(r"\bVer (\d.*)", output)
    if version is None:
        raise build_startup_error(f"{path} is not a MySQL or MariaDB server")
    return ServerProgram("mariadb" if "MariaDB" in version[1] else "mysql", path, version[1])


def _run_command(command: Sequence[str], cwd: Path | None = None) -> str:
    process = subprocess.run(
        command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
    )
    if process.returncode:
        raise build_startup_error(f"{command[0]} failed: {extract_failure_cause(process.stdout + process.stderr)}")
    return process.stdout


def _ensure_conda_mysql(version: str = _DEFAULT_MYSQL_VERSION) -> ServerProgram:
    prefix = _get_cache_directory() / f"mysql-{version}"
    _build_directory_once(prefix, functools.partial(_install_mysql, version, prefix))
    return _identify_program(prefix / "bin" / "mysqld")


def _install_mysql(version: str, prefix: Path, staging: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise build_startup_error(
            "MySQL is not installed. Run `pip install 'shardsql[embedded]'` to let shardsql download it, "
            "or set SHARDSQL_SERVER to the path of a mysqld or mariadbd"
        ) from None

    async def install_packages() -> None:
        virtual_packages = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [f"mysql-server {version}.*"], virtual_packages=virtual_packages)
        await rattler.install(records, staging, alternative_target_prefix=prefix, show_progress=False)

    logger.warning("Installing MySQL %s from conda-forge into %s; this happens once", version, prefix)
    try:
        with ThreadPoolExecutor(1) as executor:  # The caller's thread may already be running an event loop.
            executor.submit(asyncio.run, install_packages()).result()
    except Exception as error:  # rattler's exceptions have no base class of their own.
        raise build_startup_error(f"installing MySQL {version} from conda-forge failed: {error}") from error
