"""The logical connection: its statement loop, with retries, result streams and recovery from interruptions."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from shardsql.cluster.cluster import Cluster
from shardsql.errors import Error, get_error_code, get_error_message
from shardsql.execute.context import ExecutionContext
from shardsql.execute.plan_cache import CachedPlan, PlanCache
from shardsql.metadata.placement import Placement
from shardsql.metadata.schema import ReadFrom
from shardsql.metadata.server_flavor import ServerFlavor
from shardsql.session import attempt
from shardsql.session import retry as session_retry
from shardsql.session.commands import diagnostics
from shardsql.sql.lexer import Lexer, LiteralRows
from shardsql.transaction.auxiliary import open_auxiliary_dispatcher
from shardsql.transaction.dispatcher import Dispatcher
from shardsql.transaction.statement_context import StatementContext
from shardsql.transaction.transaction import Transaction
from shardsql.transaction.variables import Variables
from shardsql.transport.result import Result, Row

_STREAM_IDLE_SECONDS = 60
"""A connection with an open stream counts as active this long after each block: the default net_write_timeout."""


class Session:
    """A logical connection to the cluster, with its variables and its transaction."""

    def __init__(
        self,
        cluster: Cluster,
        autocommit: bool = False,
        found_rows: bool = False,
        *,
        consecutive_ids: bool = False,
        is_cancelled: Callable[[], bool] = bool,
        dispatcher: Dispatcher | None = None,
    ) -> None:
        """Create a session on connections of its own or, if `dispatcher` is given, on that dispatcher's."""
        if dispatcher is None:
            variables = Variables(cluster.server_properties, autocommit, cluster.schema.consistent_snapshot)
            transaction = Transaction(cluster, variables, found_rows, consecutive_ids=consecutive_ids)
            dispatcher = Dispatcher(transaction, is_cancelled)
        self.cluster, self.placement = cluster, cluster.placement
        self.dispatcher, self.transaction = dispatcher, dispatcher.transaction
        self.variables = self.transaction.variables
        self.read_from: ReadFrom = "primary"
        """The target of the next statement, if it is a non-locking read."""
        self.plan_cache = cluster.get_singleton(PlanCache)
        self.is_pinned = False
        """Whether the session keeps `placement` fixed and skips guards.

        Only a process changing the cluster may do so.
        """
        self.last_error: Row | None = None
        """The error of the last statement, as a row of SHOW ERRORS."""
        self._activity = self.transaction.connections.activity
        self._streaming_result: Result | None = None
        self._is_abandoning = self._was_begun = False
        """Whether `_abandon` is still to be completed, and its argument."""
        cluster.clients.add(self)

    @property
    def statement(self) -> StatementContext:
        """The current statement or, between statements, the last one."""
        return self.dispatcher.statement

    @property
    def strategy(self) -> str:
        return self.statement.strategy

    @property
    def library_count(self) -> int:
        return self.statement.library_count

    @property
    def lexer(self) -> Lexer:
        return self.variables.lexer

    @property
    def flavor(self) -> ServerFlavor:
        return self.cluster.server_properties.flavor

    def execute(self, sql: str, stream: bool = False, rows: LiteralRows | None = None) -> Result:
        """Execute `sql`, retrying it if the placement was stale.

        If `rows` is given, `sql` is an INSERT with `VALUES ()` as a placeholder for them.
        """
        if not sql.isascii():
            sql.encode(errors="surrogateescape")  # A UnicodeEncodeError here does not cost the transaction.
        return self.run_guarded(self._execute_with_retries, sql, stream, rows)

    def run_guarded[*Arguments, T](self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call `work`, and leave every connection with no unread results, or closed, whatever it raises.

        Every entry point goes through here. An exception that is not a database error ends the transaction.
        """
        transaction, activity = self.transaction, self._activity
        if self._is_abandoning:
            self._abandon()
        was_begun, is_nested = transaction.state.is_explicit, activity.until == math.inf
        try:
            try:
                activity.until = math.inf
                return work(*arguments)
            except Error:
                if not self._streaming_result and transaction.connections.has_pending_results:
                    self.dispatcher.cancel_statement()
                raise
        except Error:
            raise
        except BaseException:
            # No call comes before this assignment, so a signal handler can't run before it either.
            self._is_abandoning, self._was_begun = True, was_begun
            self._abandon()
            raise
        finally:
            if not is_nested:
                activity.until = 0.0  # An exception in the next line must not leave it infinite.
                activity.until = time.monotonic() + (_STREAM_IDLE_SECONDS if self._streaming_result else 0)

    def _abandon(self) -> None:
        """Discard the statement, the stream and the transaction. If this is interrupted, the next call repeats it."""
        try:
            self.dispatcher.abandon(self._was_begun)
        finally:
            self._discard_stream()
        self._is_abandoning = False

    def _discard_stream(self) -> None:
        if self._streaming_result:
            self._streaming_result.is_truncated = True
        self._streaming_result = None

    def _execute_with_retries(self, sql: str, stream: bool, rows: LiteralRows | None) -> Result:
        transaction, dispatcher, counts = self.transaction, self.dispatcher, self.variables.counters
        if self._streaming_result:
            self.end_stream()
        statement = dispatcher.begin_statement(self.cluster.state.schema.timeouts.statement)
        retry, routing = None, transaction.routing
        if routing:
            routing.begin_statement(self.read_from)
        try:
            while True:
                is_first_statement = not transaction.used_tables
                if self.placement is not self.cluster.state.placement and not self.is_pinned:
                    self.advance_placement()
                try:
                    result = attempt.execute_attempt(self, sql, stream, rows)
                    break
                except Error as error:
                    counts["row_count"] = -1
                    if not (routing and routing.should_retry_on_primary(transaction, error, is_first_statement)):
                        retry = retry or session_retry.RetryPolicy(dispatcher)
                        if self.is_pinned or not retry.should_retry(error, self.placement, is_first_statement):
                            raise self._record_error(error) from None
                finally:
                    if routing:
                        routing.end_attempt(transaction)
                statement.reset_for_retry()
        finally:
            if statement.deadline or statement.takes_locks:
                statement.finish()
        if statement.strategy != diagnostics.DIAGNOSTICS_STRATEGY:
            counts["warning_count"], self.last_error = result.warnings, None
        if result.metadata is None:
            counts["row_count"] = result.rowcount
        elif statement.timed_out:  # An interrupted SLEEP() returns without an error.
            dispatcher.cancel_statement()
            raise dispatcher.build_timeout_error()
        else:
            counts["row_count"] = -1
            if result.stream:
                result.stream, self._streaming_result = self._stream_blocks(result, result.stream), result
        return result

    def create_context(self, placement: Placement) -> ExecutionContext:
        """Create the execution context for one statement under `placement`."""
        return ExecutionContext(
            self.cluster,
            placement,
            self.variables,
            self.transaction,
            self.dispatcher,
            functools.partial(attempt.execute_nested, self),
            self.execute_rewritten,
            not self.is_pinned,
        )

    def create_pinned_context(self, placement: Placement) -> ExecutionContext:
        """Pin the session to `placement` permanently, and create an execution context without guards."""
        self.placement, self.is_pinned = placement, True
        return self.create_context(placement)

    def execute_rewritten(self, sql: str, stream: bool) -> Result:
        """Execute `sql` on behalf of the current statement, without the retry loop."""
        return attempt.execute_attempt(self, sql, stream, None)

    def plan_statement(self, texts: tuple[str, ...], literals: Sequence[str]) -> CachedPlan:
        """Plan the statement made of `texts` and `literals`, and add the plan to the cache."""
        return attempt.plan_statement(self, texts, literals)

    def advance_placement(self) -> bool:
        """Switch to the latest placement if the transaction's snapshots allow it, and return whether it changed."""
        previous, self.placement = self.placement, session_retry.choose_placement(self.transaction, self.placement)
        return previous is not self.placement

    def use_latest_placement(self) -> None:
        """Switch to the latest placement unconditionally, after the transaction has ended."""
        self.placement = self.cluster.placement

    @contextmanager
    def pin_placement(self, placement: Placement) -> Iterator[None]:
        """Execute the enclosed statements under `placement`, without guards."""
        previous, self.placement, self.is_pinned = (self.placement, self.is_pinned), placement, True
        try:
            yield
        finally:
            self.placement, self.is_pinned = previous

    def _stream_blocks(self, result: Result, blocks: Iterator[list[Row]]) -> Iterator[list[Row]]:
        row_count, blocks = 0, self.dispatcher.monitor_stream(blocks)
        try:
            while not result.is_truncated and (block := self.run_guarded(self._read_block, blocks)) is not None:
                row_count += len(block)
                yield block
        except Error as error:
            raise self._record_error(error) from None
        except BaseException:
            result.is_truncated = True  # This generator has ended, which must not look like the end of the rows.
            raise
        if not result.is_truncated:
            self.variables.counters.update(found_rows=row_count, warning_count=result.warnings)

    def _read_block(self, blocks: Iterator[list[Row]]) -> list[Row] | None:
        if (block := next(blocks, None)) is None:
            self._streaming_result = None
        return block

    def _record_error(self, error: Error) -> Error:
        error = session_retry.translate_error(error, self.placement)
        self.last_error, self.variables.counters["warning_count"] = (
            ("Error", get_error_code(error), get_error_message(error)),
            1,
        )
        return error

    def end_stream(self, expected: Result | None = None) -> None:
        """Discard the unread rows of the streaming result. If `expected` is given, do so only if it is that result."""
        if self._streaming_result and (expected is None or expected is self._streaming_result):
            self.run_guarded(self._drain_stream, self._streaming_result)

    def _drain_stream(self, result: Result) -> None:
        try:
            has_unread_rows = sum(map(len, result.iter_blocks())) > 0
        except Error:
            self._discard_stream()
            raise
        result.is_truncated |= has_unread_rows
        self._streaming_result = None
        self.dispatcher.drain_results()

    @contextmanager
    def open_auxiliary_session(self) -> Iterator[Session]:
        """Yield an autocommit session on pooled auxiliary connections, which reads the latest committed data."""
        variables = Variables(self.cluster.server_properties, autocommit=True, cluster_snapshot=False)
        variables.isolation = "READ-COMMITTED"
        variables.drop_inherited()
        with open_auxiliary_dispatcher(self.dispatcher, variables) as dispatcher:
            session = Session(self.cluster, dispatcher=dispatcher)
            try:
                yield session
            finally:
                self.cluster.clients.discard(session)

    @contextmanager
    def open_internal_session(self) -> Iterator[Session]:
        """Yield an autocommit session on new connections, which ignores the servers' global defaults."""
        with closing(Session(self.cluster, autocommit=True)) as session:
            session.variables.drop_inherited()
            yield session

    def commit(self) -> None:
        self.run_guarded(self._commit)

    def _commit(self) -> None:
        if self._streaming_result:
            self.end_stream()
        self.transaction.commit()

    def rollback(self) -> None:
        self.run_guarded(self._roll_back)

    def _roll_back(self) -> None:
        if self._streaming_result:
            with suppress(Error):
                self.end_stream()
        self.transaction.rollback()

    def set_autocommit(self, enabled: bool) -> None:
        self.run_guarded(self._set_autocommit, enabled)

    def _set_autocommit(self, enabled: bool) -> None:
        if enabled and not self.variables.autocommit:
            self.commit()
        self.variables.autocommit = enabled
        self.variables.update_derived_state()

    def ping(self) -> None:
        """Raise if the open transaction has been lost.

        An idle connection that has died is replaced when next needed.
        """
        self.run_guarded(self._ping)

    def _ping(self) -> None:
        self.dispatcher.begin_statement(timeout=None)
        try:
            for branch in list(self.transaction.branches.values()):
                if not branch.connection.has_pending_results:  # Reading its stream will report a lost connection.
                    self.dispatcher.execute_single(branch.connection.datanode, "DO 0")
        except Error:
            self._discard_stream()  # The failure has cancelled it.
            raise
        self.transaction.raise_if_aborted()

    def close(self) -> None:
        self.run_guarded(self._close)

    def _close(self) -> None:
        self._streaming_result = None
        self.cluster.clients.discard(self)
        if self.transaction.branches and not self.transaction.connections.has_pending_results:
            self.transaction.rollback()  # Closing alone would release the locks a moment later than we return.
        self.transaction.disconnect()
