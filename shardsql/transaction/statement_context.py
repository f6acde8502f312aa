"""The state that lasts for one of the application's statements."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from shardsql.cluster.pool import NO_SETTINGS, Settings


class StatementContext:
    """The deadline, guards, settings and statistics of one statement, including its retries and nested statements.

    `Dispatcher.begin_statement` creates it. Other classes read its attributes, and change them through its methods.
    """

    __slots__ = (
        "deadline",
        "failed_sql",
        "guards",
        "library_count",
        "nesting_depth",
        "overrides",
        "strategy",
        "takes_locks",
        "timed_out",
    )

    def __init__(self, deadline: float | None = None) -> None:
        self.deadline = deadline
        """The `time.monotonic()` value at which the statement is cancelled. It does not apply to streamed rows."""
        self.timed_out = False
        """Whether the statement was cancelled, by its deadline or by the client."""
        self.guards: tuple[int, ...] = ()
        """The definition versions that the statement depends on."""
        self.overrides: Settings = NO_SETTINGS
        """The session variables that the statement needs on every connection, such as its timestamp."""
        self.takes_locks = False
        self.nesting_depth = 0
        """The number of nested statements in progress, such as those of a cascading foreign key."""
        self.failed_sql: str | None = None
        """The physical statement that caused the last error."""
        self.strategy = "route"
        """The execution strategy: route, scatter, combine and so on."""
        self.library_count = 0
        """The number of libraries that the statement has queried."""

    @property
    def is_past_deadline(self) -> bool:
        return bool(self.deadline and time.monotonic() > self.deadline)

    def add_plan_guards(self, guards: tuple[int, ...]) -> None:
        """Add the `guards` of a plan that is about to execute. This is faster than `add_guards`, and keeps repeats."""
        self.guards = (*self.guards, *guards) if self.guards else guards

    def add_guards(self, *versions: int) -> None:
        """Make the rest of the statement depend on the definition `versions`."""
        self.guards = tuple(dict.fromkeys((*self.guards, *versions)))

    def add_overrides(self, settings: Settings) -> None:
        """Apply `settings` on every connection for the rest of the statement."""
        self.overrides = self.overrides | settings

    def record_strategy(self, strategy: str) -> None:
        self.strategy = strategy

    def record_libraries(self, library_count: int) -> None:
        self.library_count += library_count

    def record_locking(self) -> None:
        self.takes_locks = True

    def record_timeout(self) -> None:
        self.timed_out = True

    def record_failure(self, sql: str) -> None:
        self.failed_sql = sql

    @contextmanager
    def enter_nested(self, settings: Settings) -> Iterator[None]:
        """Add `settings` for a nested statement, and restore the outer statement's guards and settings afterwards."""
        guards, overrides = self.guards, self.overrides
        self.overrides = overrides | settings
        self.nesting_depth += 1
        try:
            yield
        finally:
            self.nesting_depth -= 1
            self.guards, self.overrides = guards, overrides

    def create_auxiliary(self) -> StatementContext:
        """Create the context for this statement's reads on auxiliary connections, with its deadline and settings."""
        auxiliary = StatementContext(self.deadline)
        auxiliary.overrides = self.overrides
        return auxiliary

    def reset_for_retry(self) -> None:
        """Discard the guards, settings and statistics of a failed attempt. The deadline covers all attempts."""
        self.guards, self.overrides, self.takes_locks, self.failed_sql = (), NO_SETTINGS, False, None
        self.strategy, self.library_count = "route", 0

    def finish(self) -> None:
        """Stop checking the deadline and looking for deadlocks. The application reads a stream at its own pace."""
        self.deadline, self.takes_locks = None, False
