"""The execution context of one plan."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.pool import Settings
from shardsql.codec.json_rows import SQL_PREFIX
from shardsql.errors import Error, build_unsupported_error
from shardsql.metadata.catalog import ColumnType
from shardsql.metadata.placement import Placement
from shardsql.plan.plans import Selection, SideEffects
from shardsql.sql.lexer import LiteralRows
from shardsql.sql.templates import Template
from shardsql.transaction.auxiliary import open_auxiliary_dispatcher
from shardsql.transaction.dispatcher import Dispatcher
from shardsql.transaction.statement_context import StatementContext
from shardsql.transaction.transaction import Transaction
from shardsql.transaction.variables import Variables
from shardsql.transport.result import Result

SelectionTypes = dict[tuple[Selection, object], tuple[ColumnType, ...]]


class PlanNotApplicableError(Exception):
    """Raised with a reason, before any change, when only a more general plan can handle these rows or values."""


@dataclass(slots=True)
class ExecutionContext:
    """The inputs and services that one plan uses while it executes. A statement may execute several plans."""

    cluster: Cluster
    placement: Placement
    variables: Variables
    transaction: Transaction
    dispatcher: Dispatcher
    execute: Callable[[str], Result]
    """Executes logical SQL as a part of this statement."""
    execute_rewritten: Callable[[str, bool], Result]
    """Executes logical SQL instead of this statement. The second argument says whether to stream."""
    uses_guards: bool
    literals: Sequence[str] = ()
    rows: LiteralRows | None = None
    effects: SideEffects = field(default_factory=SideEffects)
    lock_clause: str = ""
    uses_current_time: bool = False
    selection_types: SelectionTypes = field(default_factory=dict)
    """The types that servers have reported for this plan's selections."""
    strategy: str = ""
    library_count: int = 0
    """The number of libraries that the plan has queried."""
    gathered_bytes: int = 0
    """The number of bytes that the statement has gathered."""
    typed_json: bool = False
    """Whether rows use the slower encoding that preserves the scalar types in any JSON document."""
    allow_invalid_dates: bool = False

    @property
    def statement(self) -> StatementContext:
        return self.dispatcher.statement

    def relax_date_checks(self, settings: Settings) -> Settings:
        """Return `settings` with an sql_mode that preserves stored dates in a UNION or temporary table.

        `settings` is returned unchanged unless `allow_invalid_dates` is set.
        """
        if not self.allow_invalid_dates:
            return settings
        return {**settings, "sql_mode": _relax_date_modes(settings.get("sql_mode", self.variables.sql_mode))}

    def require_typed_json(self, sql_values: set[str]) -> None:
        """Raise PlanNotApplicableError if `sql_values`, from `find_sql_values`, need the typed JSON encoding."""
        if SQL_PREFIX in sql_values and self.typed_json:
            raise build_unsupported_error(
                "gathering JSON that holds a binary value of a type that no SQL can write", "store it anew"
            )
        if SQL_PREFIX in sql_values:
            raise PlanNotApplicableError("a JSON value needs the typed encoding")

    def render_sql(self, template: Template, **fields: object) -> str:
        """Format `template` with the statement's literals, the session's counters and `fields`."""
        return template.format(*self.literals, **self.variables.counters, **fields)

    def format_values(self) -> str:
        return ",".join([f"({','.join(row)})" for row in self.rows or ()])

    def begin_distributed(self) -> None:
        """Prepare to send several queries, by fixing the timestamp if the statement uses it."""
        if self.uses_current_time:
            self.fix_timestamp()

    def fix_timestamp(self) -> None:
        """Set one timestamp for the statement, so that NOW() is the same on every datanode."""
        if "timestamp" not in self.variables.session_settings and "timestamp" not in self.statement.overrides:
            now = time.time() + self.cluster.server_properties.clock_offset
            self.statement.add_overrides({"timestamp": f"{now:.6f}"})

    @contextmanager
    def open_auxiliary_context(self, dirty_reads: bool = False) -> Iterator[ExecutionContext]:
        """Yield a copy of this context on auxiliary connections, which take no lock and open no snapshot.

        They see the latest committed rows. With `dirty_reads`, which is for finding the rows to lock, they also see
        uncommitted rows, and the libraries that they query count as this plan's.
        """
        variables = self.variables.create_auxiliary()
        with open_auxiliary_dispatcher(self.dispatcher, variables) as dispatcher:
            if dirty_reads:
                dispatcher.statement.add_overrides({"transaction_isolation": "'READ-UNCOMMITTED'"})
            auxiliary = replace(
                self, variables=variables, transaction=dispatcher.transaction, dispatcher=dispatcher, lock_clause=""
            )
            try:
                yield auxiliary
            except Error, PlanNotApplicableError:
                raise
            except BaseException:
                dispatcher.abandon(was_begun=False)
                raise
            if dirty_reads:
                self.library_count = auxiliary.library_count


@functools.lru_cache
def _relax_date_modes(sql_mode: str) -> str:
    modes = [mode for mode in sql_mode.strip("'").split(",") if mode not in ("", "NO_ZERO_IN_DATE", "TRADITIONAL")]
    return f"'{','.join([*modes, 'ALLOW_INVALID_DATES'])}'"
