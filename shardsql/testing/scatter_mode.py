"""Context managers that forbid or allow unplanned scatters. Both apply to every thread."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from shardsql.observability import scatter_check

_open_scopes: dict[object, bool] = {}
"""The setting of each open `with` block, oldest first. Threads and tasks may exit them in any order."""


def forbid_scatter() -> AbstractContextManager[None]:
    """Return a context in which a statement that would query every library raises UnplannedScatterError."""
    return _set_scatter_policy(forbidden=True)


def allow_scatter() -> AbstractContextManager[None]:
    """Return a context in which scatters are allowed."""
    return _set_scatter_policy(forbidden=False)


@contextmanager
def _set_scatter_policy(forbidden: bool) -> Iterator[None]:
    key = object()
    scatter_check.is_forbidden = _open_scopes[key] = forbidden
    try:
        yield
    finally:
        del _open_scopes[key]
        scatter_check.is_forbidden = [False, *_open_scopes.values()][-1]
