"""An authenticated client: its session, and the state that the proxy keeps for it."""

import time
from collections.abc import Callable
from contextlib import suppress

from shardsql.error_codes import ER_BAD_DB_ERROR, ER_KILL_DENIED_ERROR, ER_NO_SUCH_THREAD
from shardsql.errors import Error, OperationalError
from shardsql.observability import tracing
from shardsql.proxy.connection_slots import ConnectionSlot
from shardsql.proxy.protocol import responses
from shardsql.proxy.protocol.charsets import LATIN1, UTF8, convert_latin1_sql, get_charset
from shardsql.proxy.worker_context import WorkerContext
from shardsql.session.session import Session
from shardsql.sql.lexer import LiteralRows
from shardsql.transport.result import Result


class Client:
    def __init__(
        self, worker: WorkerContext, slot: ConnectionSlot, user: str, host: str, cipher: tuple[str, str, int] | None
    ) -> None:
        self.worker, self.slot, self.user, self.host, self._cipher = worker, slot, user, host, cipher
        self.database = worker.cluster.placement.name
        self.charset = self.result_charset = UTF8
        """`charset` is the character set of the client's statements, and `result_charset` that of its results."""
        self.holds_snapshot = False
        """Whether a snapshot transaction is emulating LOCK TABLES ... READ LOCAL."""
        self.session: Session

    def open_session(
        self, database: str, collation_id: int, found_rows: bool, is_cancelled: Callable[[], bool]
    ) -> None:
        """Create the session with the database, collation and flags from the handshake."""
        if database:
            self.use_database(database)
        collation = self.worker.server_info.collations.get(collation_id)
        if collation and collation.charset != "binary":
            self.charset = self.result_charset = get_charset(collation.charset)
        self.session = session = Session(
            self.worker.cluster, autocommit=True, found_rows=found_rows, consecutive_ids=True, is_cancelled=is_cancelled
        )
        session.read_from = self.worker.cluster.schema.reads.source
        if self.worker.server_info.has_id_increment:  # JDBC multiplies by this variable to compute a batch's keys.
            session.variables.set_value("auto_increment_increment", "1")
        if collation and collation.charset == self.charset.name and not (self.charset is UTF8 and collation.is_default):
            session.variables.set_value("collation_connection", f"'{collation.name}'")

    def unwrap_comments(self, sql: str) -> str:
        """Return `sql` with /*! ... */ unwrapped, so that the authorized text is the text that runs."""
        if "/*" not in sql:
            return sql
        properties = self.worker.cluster.server_properties
        return self.session.variables.lexer.unwrap_comments(sql, properties.version, properties.flavor.is_mariadb)

    def convert_charset(self, sql: str) -> str:
        if self.charset is not LATIN1 or sql.isascii():
            return sql
        return convert_latin1_sql(sql, self.session.variables.lexer, self.session.placement)

    def execute(self, sql: str, stream: bool = False, rows: LiteralRows | None = None) -> Result:
        session = self.session
        if tracing.is_enabled():
            return tracing.trace_statement(session, sql, lambda: session.execute(sql, stream, rows))
        return session.execute(sql, stream, rows)

    def cancel_stream(self) -> None:
        """Stop the datanodes that are still sending rows after a failure."""
        with suppress(Error):
            self.session.dispatcher.cancel_statement()
        with suppress(Error):
            self.session.end_stream()

    def get_status_flags(self) -> int:
        transaction, variables = self.session.transaction, self.session.variables
        status = responses.AUTOCOMMIT if variables.autocommit else 0
        if transaction.is_explicit or transaction.used_tables or transaction.abort_cause:
            status |= responses.IN_TRANSACTION | (responses.IN_READ_ONLY if transaction.is_read_only else 0)
        return status if variables.lexer.backslash_escapes else status | responses.NO_BACKSLASH_ESCAPES

    def use_database(self, database: str) -> None:
        """Raise "Unknown database" unless `database` is the logical one, whether or not a datanode has it."""
        if database != self.database:
            raise OperationalError(ER_BAD_DB_ERROR, f"Unknown database '{database[:64]}'")

    def kill_connection(self, connection_id: int, only_query: bool) -> None:
        """Request the termination of the connection `connection_id` or, with `only_query`, of its current command."""
        target = next((slot for slot in self.worker.slots if slot.id == connection_id), None)
        if target is None:
            raise OperationalError(ER_NO_SUCH_THREAD, f"Unknown thread id: {connection_id}")
        if target.user != self.slot.user:
            raise OperationalError(ER_KILL_DENIED_ERROR, f"You are not owner of thread {connection_id}")
        if not only_query:
            target.killed_id = connection_id
        elif (command := target.command) & 1:
            target.killed_command = command

    def get_proxy_variables(self) -> dict[str, str | int]:
        """Return the variables whose value for this client differs from their value on a datanode."""
        settings, properties = self.worker.settings, self.worker.cluster.server_properties
        return {
            "character_set_client": self.charset.name,
            "character_set_results": self.result_charset.name,
            "init_connect": "",
            "max_allowed_packet": min(settings.max_packet, properties.max_packet),
            "max_connections": settings.max_connections,
            "socket": "",
        }

    def get_server_status(self) -> dict[str, str | int]:
        slots = list(self.worker.slots)
        cipher, version, _ = self._cipher or ("", "", 0)
        return {
            "Ssl_cipher": cipher,
            "Ssl_version": version,
            "Threads_connected": len(slots),
            "Threads_running": sum(slot.is_busy for slot in slots),
            "Uptime": int(time.monotonic() - self.worker.start_time),
        }
