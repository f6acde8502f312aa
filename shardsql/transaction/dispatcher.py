"""Sending statements to datanodes within the transaction, and handling the effect of each failure on it."""

import logging
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from shardsql.cluster.pool import NO_SETTINGS, Settings
from shardsql.cluster.xa import deadlocks
from shardsql.error_codes import (
    CR_SERVER_LOST,
    ER_DUP_ENTRY,
    ER_LOCK_WAIT_TIMEOUT,
    ER_QUERY_INTERRUPTED,
    ER_QUERY_TIMEOUT,
    ER_STATEMENT_TIMEOUT,
)
from shardsql.errors import Error, OperationalError, build_retryable_error, get_error_code, get_error_message
from shardsql.sql.classify import get_verb
from shardsql.transaction.branch import Branch
from shardsql.transaction.cancellation import ROLLBACK_CODES, QueryCanceller
from shardsql.transaction.statement_context import StatementContext
from shardsql.transaction.transaction import UNKNOWN_OUTCOME, Transaction, build_guard_expression
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result, Row

log = logging.getLogger("shardsql")

Batches = Mapping[str, Sequence[str]]
GuardInliner = Callable[[str, str], str]
"""A function that embeds a NULL-valued guard expression in a statement without changing the statement's effect."""
INLINE_IN_WHERE: GuardInliner = "{} AND {} IS NULL".format

_STATEMENT_SEPARATOR = "\n;"
"""The separator between statements. Its line break terminates any trailing comment in the user's SQL."""
_DEADLOCK_CHECK_INTERVAL = 0.2
_INTERRUPTIONS = (ER_QUERY_INTERRUPTED, ER_STATEMENT_TIMEOUT, ER_QUERY_TIMEOUT)
"""KILL QUERY, and the statement time limits of MariaDB and MySQL."""
_FATAL_CODES = (CR_SERVER_LOST, ER_QUERY_INTERRUPTED, *ROLLBACK_CODES)


class Dispatcher:
    """Sends a session's statements to datanodes, and handles timeouts, cancellation and errors."""

    def __init__(
        self,
        transaction: Transaction,
        is_cancelled: Callable[[], bool] = bool,
        statement: StatementContext | None = None,
    ) -> None:
        self.transaction, self.cluster = transaction, transaction.cluster
        self.statement = statement or StatementContext()
        """The current statement or, between statements, the last one."""
        self.last_connection: ServerConnection | None = None
        self.is_cancelled = is_cancelled
        """Returns whether the current statement has been cancelled externally. Polled while waiting for a datanode."""
        self._next_deadlock_check = 0.0
        self._canceller = QueryCanceller(transaction)
        self._active_connections: Collection[ServerConnection] = ()
        """The connections of the current request. The id of any other closed connection may have been reassigned."""
        self._has_fatal_error = False
        """Whether one datanode of the current request has ended the transaction."""
        # A connection that is dropped must close its sockets at once, not at the next GC.
        self_reference = weakref.ref(self)
        self._on_wait = lambda connection: (
            dispatcher._handle_wait(connection) if (dispatcher := self_reference()) else None
        )

    def begin_statement(self, timeout: float | None) -> StatementContext:
        """Create and return the context of a new statement, which is cancelled after `timeout` seconds, if given."""
        statement = self.statement = StatementContext(timeout and time.monotonic() + timeout)
        return statement

    def execute_single(
        self,
        datanode: str,
        sql: str,
        writes: bool = False,
        stream: bool = False,
        overrides: Settings = NO_SETTINGS,
        *,
        inliner: GuardInliner | None = None,
    ) -> Result:
        """Execute `sql` on `datanode`.

        With an `inliner`, the statement can open the guards itself, which saves a reply.
        """
        transaction, statement = self.transaction, self.statement
        guards = statement.guards
        if statement.deadline:
            self.check_deadline()
        branch = transaction.branches.get(datanode)
        inlined_guards: tuple[int, ...] = ()
        if branch is None:
            is_open = transaction.is_open
            # With a deadline, COMMIT is a statement of its own, so a timeout before it has committed nothing.
            needs_commit = writes and statement.deadline and not is_open
            if inliner and guards and not needs_commit and transaction.can_inline_guards(datanode):
                sql, inlined_guards, guards = (
                    inliner(sql, build_guard_expression(self.cluster.state.placement.meta_database, guards)),
                    guards,
                    (),
                )
            if is_open:
                branch = transaction.start_branch(datanode)
            elif transaction.isolation or transaction.read_only is not None:
                with transaction.atomic():  # SET TRANSACTION holds for this statement alone.
                    return self.execute_single(datanode, sql, writes, False, overrides)
            elif writes and guards:
                return self._execute_guarded_write(transaction.get_connection(datanode), sql, overrides)
        connection = self.last_connection = branch.connection if branch else transaction.get_connection(datanode)
        if writes and branch:
            branch.has_writes = True
            if branch.xid and transaction.first_branch_holds_guards(guards):
                guards = ()
        connection.on_wait, self._active_connections = self._on_wait, (connection,)
        unread_count = 0
        try:
            setup = transaction.build_setup_statements(
                connection, branch, guards, statement.overrides | overrides if overrides else statement.overrides
            )
            unread_count = len(setup)
            connection.send(
                ";".join([*setup, transaction.deadlock_tag + sql]) if setup else transaction.deadlock_tag + sql
            )
            while unread_count:
                connection.receive()
                unread_count -= 1
            result = latest = connection.receive(stream)
            while connection.has_pending_results and not latest.stream:
                latest.next_result = latest = connection.receive()
        except Error as error:
            statement.record_failure(sql)
            if unread_count:
                raise self.handle_error(
                    self._handle_setup_error(connection, branch, setup[-unread_count], error)
                ) from None
            # A client that killed its own statement gets the server's error, as it would from one server.
            is_router_kill = writes and not branch and statement.timed_out and not self.is_cancelled()
            raise self.handle_error(self._handle_commit_error(connection, error) if is_router_kill else error) from None
        except BaseException as error:
            raise self.handle_error(error) from None
        if inlined_guards and branch:
            branch.held_guards.update(inlined_guards)
        return result

    def _execute_guarded_write(self, connection: ServerConnection, sql: str, overrides: Settings) -> Result:
        """Execute an autocommit write between BEGIN and COMMIT, since a guard lasts only for its transaction."""
        connection.on_wait, self.last_connection, self._active_connections = self._on_wait, connection, (connection,)
        results: list[Result] = []
        try:
            *setup, guard = self.transaction.build_setup_statements(
                connection, None, self.statement.guards, self.statement.overrides | overrides
            )
            setup += ["BEGIN", guard]
            connection.send(f"{';'.join(setup)};{sql}{_STATEMENT_SEPARATOR}COMMIT")
            errors = self._read_results(connection, None, setup, [sql, "COMMIT"], False, results)
            if errors and results:
                errors = [(self._handle_commit_error(connection, errors[0][0]), sql)]
            if errors and not connection.closed:
                connection.on_wait = None
                try:
                    connection.execute("ROLLBACK")
                except Error:
                    connection.close()
        except BaseException as error:
            raise self.handle_error(error) from None
        if errors:
            self.statement.record_failure(sql)
            raise self.handle_error(errors[0][0])
        return results[0]

    def execute_batches(
        self, batches: Batches, writes: bool = False, stream: bool = False, overrides: Settings = NO_SETTINGS
    ) -> dict[str, list[Result]]:
        """Execute each datanode's statements in order, on all datanodes concurrently.

        With `stream`, only the last result of each datanode streams.
        """
        transaction = self.transaction
        if self.statement.deadline:
            self.check_deadline()
        if transaction.is_open:
            connections = {
                name: (transaction.branches.get(name) or transaction.start_branch(name)).connection for name in batches
            }
        elif transaction.isolation or transaction.read_only is not None:
            with transaction.atomic():
                return self.execute_batches(batches, writes, False, overrides)
        else:
            connections = {name: transaction.get_connection(name) for name in batches}
        self._active_connections = connections.values()
        pending = {name: list(self._split_into_packets(statements)) for name, statements in batches.items()}
        results: dict[str, list[Result]] = {name: [] for name in batches}
        errors: list[tuple[Error, str]] = []
        try:
            while pending and not errors:
                sent = []
                for name, packets in pending.items():
                    try:
                        sent.append(
                            (name, self._send_packet(connections[name], packets[0], writes, overrides), packets.pop(0))
                        )
                    except Error as error:
                        errors.append((error, ""))
                pending = {name: packets for name, packets in pending.items() if packets}
                for name, setup, packet in sent:
                    branch, streams = transaction.branches.get(name), stream and name not in pending
                    errors += self._read_results(connections[name], branch, setup, packet, streams, results[name])
                    # The transaction is over, so the other datanodes need not keep waiting for locks.
                    self._has_fatal_error = any(get_error_code(error) in _FATAL_CODES for error, _ in errors)
        except BaseException as error:
            raise self.handle_error(error) from None
        finally:
            self._has_fatal_error = False
        if errors:
            failure, failed_sql = min(errors, key=lambda failed: _get_error_priority(failed[0]))
            self.statement.record_failure(failed_sql)
            raise self.handle_error(failure)
        return results

    def _send_packet(
        self, connection: ServerConnection, packet: list[str], writes: bool, overrides: Settings
    ) -> list[str]:
        """Send `packet` preceded by its setup statements, and return those setup statements."""
        transaction = self.transaction
        branch = transaction.branches.get(connection.datanode)
        setup = transaction.build_setup_statements(
            connection,
            branch,
            self.statement.guards,
            self.statement.overrides | overrides if overrides else self.statement.overrides,
        )
        if writes and branch:
            branch.has_writes = True
        connection.on_wait = self._on_wait
        connection.send(_STATEMENT_SEPARATOR.join([*setup, *(transaction.deadlock_tag + sql for sql in packet)]))
        return setup

    def check_deadline(self) -> None:
        """Cancel the statement and raise if it is past its deadline.

        A statement may consist of many round trips, each too short to reach `_handle_wait`.
        """
        if self.statement.is_past_deadline:
            self.statement.record_timeout()
            self.cancel_statement()
            raise self.build_timeout_error()

    def _split_into_packets(self, statements: Sequence[str]) -> Iterator[list[str]]:
        capacity = self.cluster.server_properties.max_packet // 5  # A character is at most four bytes.
        packet: list[str] = []
        for sql in statements:
            if packet and capacity < len(sql):
                yield packet
                capacity, packet = self.cluster.server_properties.max_packet // 5, []
            packet.append(sql)
            capacity -= len(sql) + len(self.transaction.deadlock_tag)
        yield packet

    def _read_results(
        self,
        connection: ServerConnection,
        branch: Branch | None,
        setup: list[str],
        packet: list[str],
        stream: bool,
        results: list[Result],
    ) -> list[tuple[Error, str]]:
        self.last_connection = connection
        for position, sql in enumerate([*setup, *packet], -len(setup)):
            try:
                result = connection.receive(stream and position == len(packet) - 1)
            except Error as error:
                return [(self._handle_setup_error(connection, branch, sql, error) if position < 0 else error, sql)]
            if position >= 0:
                results.append(result)
        return []

    def _handle_setup_error(self, connection: ServerConnection, branch: Branch | None, sql: str, error: Error) -> Error:
        """Handle the failure of the setup statement `sql`, and return the error to raise.

        A missing guard only means a stale plan. After any other failure the connection's state is unknown, so it is
        closed.
        """
        if get_verb(sql) == "DO":
            if branch:
                branch.held_guards = set()
        elif not connection.closed:
            connection.close()
            return OperationalError(
                CR_SERVER_LOST,
                f"datanode {connection.datanode} could not join the transaction: {get_error_message(error)}",
            )
        return error

    def _handle_commit_error(self, connection: ServerConnection, error: Error) -> Error:
        """Return the error to raise for a failed statement that commits. An interrupted one may have committed."""
        if connection.closed or not (self.statement.timed_out or get_error_code(error) in _INTERRUPTIONS):
            return error
        connection.close()
        return OperationalError(
            CR_SERVER_LOST, f"{UNKNOWN_OUTCOME} (datanode {connection.datanode}: {get_error_message(error)})"
        )

    def monitor_stream(self, blocks: Iterator[list[Row]]) -> Iterator[list[Row]]:
        """Yield `blocks` of streamed rows, passing any error to `handle_error`."""
        while True:
            try:
                block = next(blocks)
            except StopIteration:
                return
            except BaseException as error:
                raise self.handle_error(error) from None
            yield block

    def handle_error(self, error: BaseException) -> BaseException:
        """Put the transaction in the state that a single server would after `error`, and return the error to raise."""
        transaction, code = self.transaction, get_error_code(error)
        if not isinstance(error, Error):
            # Setup statements may be recorded as sent but be unsent. The session does the rest, in `abandon`.
            for connection in self._active_connections:
                connection.interrupt()
            return error
        self.cancel_statement()
        if lost := [name for name, branch in transaction.branches.items() if branch.connection.closed]:
            if code not in (CR_SERVER_LOST, *ROLLBACK_CODES):
                error = OperationalError(
                    CR_SERVER_LOST, f"datanode {lost[0]} was lost after: {get_error_message(error)}"
                )
            transaction.abort(error, connection_lost=code not in ROLLBACK_CODES)
            return error
        if code not in ROLLBACK_CODES:
            if self.statement.timed_out and code != CR_SERVER_LOST:
                return self.build_timeout_error()
            if self._is_deadlock_victim(code):
                error = build_retryable_error("Deadlock found across datanodes when trying to get lock")
            elif not (code == ER_LOCK_WAIT_TIMEOUT and self.cluster.server_properties.rollback_on_timeout):
                return error
        transaction.abort(error, connection_lost=False)
        return error

    def _is_deadlock_victim(self, code: int | None) -> bool:
        """Return whether a deadlock detector or the fallback lock wait timeout ended the statement."""
        transaction = self.transaction
        if not (transaction.deadlock_tag and self.statement.takes_locks):
            return False
        if code == ER_LOCK_WAIT_TIMEOUT:
            return any(
                transaction.get_lock_wait_settings(connection.datanode) for connection in self._active_connections
            )
        return code == ER_QUERY_INTERRUPTED

    def build_timeout_error(self) -> Error:
        if self.is_cancelled():
            return OperationalError(ER_QUERY_INTERRUPTED, "Query execution was interrupted")
        seconds = self.cluster.schema.timeouts.statement
        return OperationalError(
            ER_QUERY_TIMEOUT, f"the statement was cancelled after {seconds:g} s (timeouts.statement)"
        )

    def abandon(self, was_begun: bool) -> None:
        """Close every connection and end the transaction, after an exception that is not a database error."""
        self._has_fatal_error, self._active_connections = False, ()
        self._canceller.abandon(was_begun)

    def cancel_statement(self) -> None:
        """Kill the queries that are still running or sending rows, and discard their results."""
        self._canceller.cancel_queries()

    def drain_results(self) -> None:
        try:
            for connection in self.transaction.connections.values():
                if connection.has_pending_results:
                    connection.drain()
        except BaseException as error:
            raise self.handle_error(error) from None

    @contextmanager
    def monitor_connection(self, connection: ServerConnection) -> Iterator[None]:
        """Register the auxiliary `connection` so that it is cancelled with the current statement."""
        connection.on_wait = self._on_wait
        try:
            with self._canceller.register_auxiliary(connection):
                yield
        except Error:
            if self.statement.timed_out:
                raise self.build_timeout_error() from None
            raise

    def _handle_wait(self, connection: ServerConnection) -> None:
        """Check for timeouts, cancellation and deadlocks while `connection` is waiting for its datanode."""
        now = time.monotonic()
        if self.statement.is_past_deadline or self.is_cancelled():
            self.statement.record_timeout()
            self._canceller.kill_queries()  # At every poll, since a kill can fall between two statements of a batch.
        elif self._has_fatal_error or self._canceller.is_draining:
            self._canceller.kill_queries()
        elif (
            self.statement.takes_locks
            and self.transaction.deadlock_tag
            and self.cluster.can_read_lock_waits
            and now >= self._next_deadlock_check
        ):
            self._detect_deadlocks()
        self._canceller.raise_if_unresponsive(connection)

    def _detect_deadlocks(self) -> None:
        try:
            deadlocks.resolve_deadlocks(self.cluster.pool)
        except Error as error:
            if get_error_code(error) in deadlocks.ACCESS_DENIED_CODES:
                log.warning("falling back on timeouts.deadlock, since deadlocks can't be found: %s", error)
                self.cluster.record_lock_waits_denied()
            else:
                log.debug("could not look for deadlocks: %s", error)
        self._next_deadlock_check = time.monotonic() + _DEADLOCK_CHECK_INTERVAL


def _get_error_priority(error: Error) -> int:
    """Return the sort key that chooses which of several errors to raise; the lowest wins.

    Errors that end the transaction come first. A single server checks a row's values before its keys.
    """
    code = get_error_code(error)
    if code == CR_SERVER_LOST:
        return 0
    if code in ROLLBACK_CODES:
        return 1
    if code == ER_QUERY_INTERRUPTED:
        return 2
    return 4 if code == ER_DUP_ENTRY else 3
