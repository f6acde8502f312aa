"""Reading outside a session's transaction, on pooled auxiliary connections."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardsql.transaction.dispatcher import Dispatcher
from shardsql.transaction.transaction import Transaction
from shardsql.transaction.variables import Variables


@contextmanager
def open_auxiliary_dispatcher(parent: Dispatcher, variables: Variables) -> Iterator[Dispatcher]:
    """Yield a dispatcher on auxiliary connections with `variables`, which must have autocommit on.

    It has the deadline, settings and cancellation of `parent`'s statement, and does not open `parent`'s snapshot.
    """
    pool = parent.cluster.pool
    transaction = Transaction(parent.cluster, variables, found_rows=False, connect=pool.acquire)
    dispatcher = Dispatcher(transaction, parent.is_cancelled, parent.statement.create_auxiliary())
    try:
        yield dispatcher
    finally:
        for connection in transaction.connections.values():
            pool.release(connection)
