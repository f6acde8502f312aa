"""The SQLAlchemy dialect `mysql+shardsql`: SQLAlchemy's own MySQL dialect, over our driver."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sqlalchemy import exc, pool
from sqlalchemy.dialects.mysql.mariadb import MariaDBDialect
from sqlalchemy.dialects.mysql.mysqldb import MySQLExecutionContext_mysqldb
from sqlalchemy.dialects.mysql.pymysql import MySQLDialect_pymysql
from sqlalchemy.engine import URL
from sqlalchemy.util import concurrency

from shardsql import dbapi
from shardsql.error_codes import CR_SERVER_LOST
from shardsql.errors import InterfaceError, SchemaError, get_error_code
from shardsql.sql.command_parser import CLUSTER_SNAPSHOT
from shardsql.transport import waiting

_URL_OPTIONS = ("charset", "collation", "init_command", "read_from", "sql_mode")

# SQLAlchemy 2.1 renamed it.
_await: Callable[[Awaitable[Any]], Any] = vars(concurrency).get("await_") or vars(concurrency)["await_only"]
_deferred_cancellations: ContextVar[list[asyncio.CancelledError] | None] = ContextVar("put_off", default=None)
"""While a task is committing, the cancellations to raise after the commit finishes."""


class _DialectExecutionContext(MySQLExecutionContext_mysqldb):
    def create_cursor(self) -> Any:
        cursor: Any = super().create_cursor()
        cursor.read_from = self.execution_options.get("read_from", cursor.read_from)
        return cursor


class ShardsqlDialect(MySQLDialect_pymysql):
    execution_ctx_cls = _DialectExecutionContext
    driver = "shardsql"
    supports_statement_cache = True
    supports_server_side_cursors = True
    _sscursor = dbapi.SSCursor

    @classmethod
    def import_dbapi(cls) -> Any:
        return dbapi

    @classmethod
    def get_async_dialect_cls(cls, url: URL) -> type[AsyncShardsqlDialect]:
        return AsyncShardsqlDialect

    def create_connect_args(self, url: URL, _translate_args: Any = None) -> Any:
        if url.host or url.username or not url.database:
            raise SchemaError(
                "the URL names the schema file: mysql+shardsql:///schema.yaml, or with four slashes an absolute path"
            )
        if unknown := set(url.query).difference(_URL_OPTIONS):
            raise SchemaError(
                f"the URL option '{min(unknown)}' is not one of {', '.join(_URL_OPTIONS)};"
                " datanodes' options go in the schema file"
            )
        # An option that is given twice takes its last value.
        options = {name: values[-1] for name, values in url.normalized_query.items()}
        return [Path(url.database).absolute()], options

    def connect(self, *arguments: Any, client_flag: int = 0, **options: Any) -> Any:
        # The ORM checks that an UPDATE matched its row, whether or not that changed it.
        return self._open_connection(*arguments, client_flag=client_flag | dbapi.FOUND_ROWS, **options)

    def _open_connection(self, *arguments: Any, **options: Any) -> dbapi.Connection:
        return dbapi.Connection(*arguments, **options)

    def initialize(self, connection: Any) -> None:
        super().initialize(connection)
        # A MariaDB sequence lives on one server. A column that names one gets the cluster's ids, as it would on MySQL.
        self.supports_sequences = False

    def on_connect(self) -> Any:
        """Skip the parent's SET NAMES, which would undo the `collation` option.

        Server connections already use utf8mb4.
        """
        return None

    def get_isolation_level_values(self, dbapi_conn: Any) -> Any:
        levels: Sequence[str] = super().get_isolation_level_values(dbapi_conn)
        return (*levels, CLUSTER_SNAPSHOT.replace("-", " "))

    def get_isolation_level(self, dbapi_connection: Any) -> Any:
        return dbapi_connection.session.variables.isolation.replace("-", " ")

    def do_ping(self, dbapi_connection: Any) -> Any:
        dbapi_connection.session.ping()
        return True

    def is_disconnect(self, e: Exception, connection: Any, cursor: Any) -> bool:
        return get_error_code(e) == CR_SERVER_LOST or (isinstance(e, InterfaceError) and e.args == (0, ""))


class _AsyncCursor(dbapi.Cursor):
    async def _async_soft_close(self) -> None:
        """Do nothing, since a buffered cursor holds no server resources. SQLAlchemy awaits this method."""


class _AsyncConnection(dbapi.Connection):
    """A connection whose waits yield to the event loop through SQLAlchemy's greenlet (see transport/waiting.py)."""

    def cursor(self, cursor: type | None = None) -> dbapi.Cursor:
        _require_greenlet()
        return super().cursor(cursor)

    def commit(self) -> None:
        """Commit, deferring task cancellation until a commit across datanodes has finished.

        If such a commit were cancelled halfway, its rows would stay locked until recovery finished it.
        """
        if len(self.session.transaction.branches) < 2:
            super().commit()
            return
        cancellations: list[asyncio.CancelledError] = []
        token = _deferred_cancellations.set(cancellations)
        try:
            super().commit()
        finally:
            _deferred_cancellations.reset(token)
            if cancellations:
                raise cancellations[0]

    def terminate(self) -> None:
        """Close the connection without waiting, which is safe from the garbage collector."""
        if self._session:
            session, self._session = self._session, None
            session.transaction.disconnect()


def _require_greenlet() -> None:
    """Raise MissingGreenlet outside SQLAlchemy's greenlet, where a wait would block every other task."""
    if not concurrency.in_greenlet():
        raise exc.MissingGreenlet(
            "an async engine was used without `await`, as a lazy load does; load it eagerly, or use run_sync()"
        )


def _await_in_greenlet(awaitable: Awaitable[Any]) -> Any:
    cancellations = _deferred_cancellations.get()
    return _await(awaitable if cancellations is None else _await_uncancelled(awaitable, cancellations))


async def _await_uncancelled(awaitable: Awaitable[Any], cancellations: list[asyncio.CancelledError]) -> Any:
    """Await `awaitable` to completion, appending any cancellation to `cancellations` instead of raising it."""
    task = asyncio.ensure_future(awaitable)
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as cancellation:
            cancellations.append(cancellation)
    return task.result()


class AsyncShardsqlDialect(ShardsqlDialect):
    is_async = True
    has_terminate = True
    supports_statement_cache = True

    @classmethod
    def get_pool_class(cls, url: URL) -> type[pool.Pool]:
        return pool.AsyncAdaptedQueuePool

    def _open_connection(self, *arguments: Any, **options: Any) -> dbapi.Connection:
        _require_greenlet()
        waiting.set_async_bridge(waiting.AsyncBridge(concurrency.in_greenlet, _await_in_greenlet))
        return _AsyncConnection(*arguments, cursorclass=_AsyncCursor, **options)

    def do_terminate(self, dbapi_connection: Any) -> None:
        dbapi_connection.terminate()


class MariaDbShardsqlDialect(MariaDBDialect, ShardsqlDialect):
    """The `mariadb+shardsql` dialect, for applications whose types depend on a URL that begins with `mariadb`."""

    supports_statement_cache = True

    @classmethod
    def get_async_dialect_cls(cls, url: URL) -> type[AsyncShardsqlDialect]:
        return AsyncMariaDbShardsqlDialect


class AsyncMariaDbShardsqlDialect(MariaDbShardsqlDialect, AsyncShardsqlDialect):
    supports_statement_cache = True
