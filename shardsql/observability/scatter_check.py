"""A test-time check that rejects a statement about to query every library because it has no usable key."""

from contextvars import ContextVar
from typing import Protocol

from shardsql.error_codes import ER_UNKNOWN_ERROR
from shardsql.errors import ProgrammingError

SCATTER_COMMENT = "/* scatter */"
"""The comment that marks a statement as an intentional scatter."""

is_forbidden = False
"""Whether unplanned scatters raise. Process-wide, since the application under test may use other threads."""
checked_fingerprint: ContextVar[str | None] = ContextVar("checked_fingerprint", default=None)
"""The fingerprint of the current statement if it is not allowed to scatter; otherwise None."""


class UnplannedScatterError(ProgrammingError):
    """Raised instead of a scatter, before the statement is sent to any library."""


class _ScatterContext(Protocol):
    @property
    def uses_guards(self) -> bool: ...


def check_scatter_allowed(context: _ScatterContext) -> None:
    """Raise UnplannedScatterError if the current statement is not allowed to query every library."""
    # DDL reads whole tables through contexts without guards, and no key could help it.
    if (fingerprint := checked_fingerprint.get()) is not None and context.uses_guards:
        raise UnplannedScatterError(
            ER_UNKNOWN_ERROR,
            f"unplanned scatter: this statement would ask every library: {fingerprint};"
            f" filter on a shard key or a unique"
            f" key, or mark it with the comment {SCATTER_COMMENT} or with shardsql.testing.allow_scatter()",
        )
