"""Retrying statements that fail because the router's placement is stale, or the cluster is being changed."""

import re
import time

from shardsql.cluster.cluster_lock import is_cluster_locked
from shardsql.ddl.executor import recover_ddl
from shardsql.error_codes import (
    CR_SERVER_LOST,
    ER_BAD_DB_ERROR,
    ER_BAD_FIELD_ERROR,
    ER_LOCK_DEADLOCK,
    ER_NO_SUCH_TABLE,
    ER_SP_DOES_NOT_EXIST,
    ER_TABLE_DEF_CHANGED,
    ER_VIEW_INVALID,
)
from shardsql.errors import ClusterError, Error, get_error_code, get_error_message
from shardsql.metadata.placement import Placement
from shardsql.relocation import fences
from shardsql.sql.classify import get_verb
from shardsql.transaction.dispatcher import Dispatcher
from shardsql.transaction.transaction import Transaction
from shardsql.transport import waiting

_MISSING_OBJECT_CODES = (ER_BAD_DB_ERROR, ER_NO_SUCH_TABLE, ER_VIEW_INVALID)
_POSSIBLY_STALE_CODES = (*_MISSING_OBJECT_CODES, ER_BAD_FIELD_ERROR, ER_SP_DOES_NOT_EXIST, ER_TABLE_DEF_CHANGED)
_MAX_WAIT_IN_TRANSACTION = 2.0
"""The maximum wait inside a transaction, in seconds. The change may itself be waiting for this transaction."""
_MAX_SPECULATIVE_RETRIES = 10


def choose_placement(transaction: Transaction, placement: Placement) -> Placement:
    """Return the latest placement, or `placement` if a datanode's snapshot may predate a move to that datanode."""
    latest, datanodes = transaction.cluster.placement, set(transaction.branches)
    if datanodes and (datanodes - set(latest.datanodes) or datanodes & _find_move_targets(placement, latest)):
        return placement
    return latest


def _find_move_targets(old: Placement, new: Placement) -> set[str]:
    """Return the datanodes that received rows between placements `old` and `new`."""
    datanodes: set[str] = set()
    for name, table in new.tables.items():
        if (old_table := old.tables.get(name)) is not None:
            old_libraries, new_libraries = old.get_libraries(old_table), new.get_libraries(table)
            if old_libraries != new_libraries:
                datanodes.update(library.datanode for library in set(new_libraries) - set(old_libraries))
    return datanodes


class RetryPolicy:
    """Decides whether to retry one statement. A failed statement has changed nothing."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._transaction, self._cluster = dispatcher, dispatcher.transaction, dispatcher.cluster
        self._start_time = time.monotonic()
        self._speculative_retries = 0

    def should_retry(self, error: Error, placement: Placement, is_first_statement: bool) -> bool:
        """Return whether to retry after `error`, first refreshing the placement or waiting for a change if necessary.

        `placement` is the one that the statement used.
        """
        transaction, code = self._transaction, get_error_code(error)
        restartable = is_first_statement and not transaction.application_xid
        if code != ER_SP_DOES_NOT_EXIST and get_verb(self._dispatcher.statement.failed_sql or "") == "CALL":
            if transaction.is_open and _is_fence_error(error, placement):
                raise self._transaction.abort_with_retryable_error("a table is being changed or moved")
            return False  # A procedure keeps what it did before it failed, so it can't simply run again.
        if code == ER_LOCK_DEADLOCK:
            return restartable and self._should_retry_deadlock()
        if code not in _POSSIBLY_STALE_CODES:
            return False
        fenced = code == ER_TABLE_DEF_CHANGED or _is_fence_error(error, placement)
        if restartable and fenced:
            transaction.restart()
        if self._cluster.refresh_placement() is placement:
            if code == ER_TABLE_DEF_CHANGED:
                return restartable and self._consume_retry()
            return fenced and self._wait_for_change(error, placement, restartable)
        if restartable:
            transaction.restart()
        elif code == ER_TABLE_DEF_CHANGED or (fenced and choose_placement(transaction, placement) is placement):
            raise self._transaction.abort_with_retryable_error("the cluster changed during the transaction")
        return choose_placement(transaction, placement) is not placement

    def _should_retry_deadlock(self) -> bool:
        """Reopen the transaction and return True if a move or DDL may have caused the deadlock.

        A fence locks many tables at once, and the server resolves a resulting deadlock by rolling back this
        transaction.
        """
        placement = self._cluster.refresh_placement()
        if not (placement.move or placement.alteration) or not self._consume_retry():
            return False
        self._transaction.reopen()
        return True

    def _consume_retry(self) -> bool:
        """Count a retry that has no evidence of a change, and return whether it is within the limit."""
        self._speculative_retries += 1
        return self._speculative_retries <= _MAX_SPECULATIVE_RETRIES

    def _wait_for_change(self, error: Error, placement: Placement, restartable: bool) -> bool:
        """Wait for the process that is changing the cluster or, if it has died, undo or finish its work."""
        if is_cluster_locked(self._cluster):
            self._sleep_before_retry(placement, restartable)
        elif self._cluster.refresh_placement() is not placement:
            return True  # The change finished between the two checks.
        elif placement.alteration:
            self._finish_ddl(restartable)
        elif not self._consume_retry():
            raise ClusterError(f"a part of the cluster is missing: {get_error_message(error)}")
        elif placement.move:
            waiting.run_blocking(lambda: fences.abort_abandoned_move(self._cluster))
        return True

    def _sleep_before_retry(self, placement: Placement, restartable: bool) -> None:
        elapsed = time.monotonic() - self._start_time
        # A move that has fenced one datanode may be waiting for this transaction on the next.
        blocks_move = placement.move is not None and len(placement.move.fenced_datanodes) > 1
        if not restartable and (blocks_move or elapsed > _MAX_WAIT_IN_TRANSACTION):
            raise self._transaction.abort_with_retryable_error("a table is being changed or moved")
        self._dispatcher.check_deadline()
        waiting.sleep(min(0.25, 0.005 + elapsed / 10))

    def _finish_ddl(self, restartable: bool) -> None:
        if not restartable:
            raise self._transaction.abort_with_retryable_error("DDL was interrupted")
        try:
            waiting.run_blocking(lambda: recover_ddl(self._cluster))
        except Error as cause:
            raise ClusterError(
                f"DDL was interrupted, and `shardsql recover` must finish it: {get_error_message(cause)}"
            ) from None


def _is_fence_error(error: Error, placement: Placement) -> bool:
    """Return whether `error` is about a missing object that `placement` lists, rather than an application mistake."""
    message, is_missing = get_error_message(error), get_error_code(error) in _MISSING_OBJECT_CODES
    if f"{placement.name}__" in message:
        return bool(placement.alteration) or (is_missing and placement.model_database not in message)
    if is_missing and _is_in_named_library(message, placement):
        return True
    return is_missing and any(
        f"'{placement.name}.{name}'" in message for name in (*placement.tables, *placement.views) if placement.move
    )


def _is_in_named_library(message: str, placement: Placement) -> bool:
    """Return whether `message` names an operator-named database, or one of the cluster's tables in it.

    Such a database may also contain other tables, whose names an application can get wrong.
    """
    database, _, name = message.partition("'")[2].rpartition("'")[0].lower().partition(".")
    if database not in map(str.lower, placement.named_databases):
        return False
    return not name or any(name == part.lower() for table in placement.tables.values() for part in table.part_names)


def translate_error(error: Error, placement: Placement) -> Error:
    """Replace the physical database and table names in `error` with the logical ones that the application knows."""
    if get_error_code(error) not in (None, CR_SERVER_LOST) and not isinstance(error, ClusterError):
        error.args = (*error.args[:-1], translate_message(get_error_message(error), placement))
    return error


def translate_message(message: str, placement: Placement) -> str:
    """Replace the physical database and table names in `message` with logical ones."""
    message = re.sub(rf"(?<=[`'.]){re.escape(placement.name)}__[\w-]+(?=[`'.])", placement.name, message)
    for database in (database for database in placement.named_databases if database in message):
        message = re.sub(rf"(?<=[`']){re.escape(database)}(?=`?\.)", placement.name, message)
    for table in (table for table in placement.tables.values() if table.split):
        parts = "|".join(map(re.escape, table.part_names))
        message = re.sub(rf"(?<=[`'.])(?:{parts})(?=[`.]|_chk_)", table.name.replace("\\", r"\\"), message)
    return message
