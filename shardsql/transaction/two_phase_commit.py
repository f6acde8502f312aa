"""Atomic commit and rollback across a transaction's datanodes. docs/internals/commit.md has the protocol."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.replication.connections import DemotedError
from shardsql.cluster.xa import recovery
from shardsql.error_codes import CR_SERVER_LOST, ER_DUP_ENTRY, ER_GET_ERRNO, ER_XAER_NOTA
from shardsql.errors import (
    Error,
    OperationalError,
    build_retryable_error,
    build_unsupported_error,
    get_error_code,
    get_error_message,
)
from shardsql.transaction.branch import Branch
from shardsql.transport import waiting

_DECISION_LOOKUP_TIMEOUT = 2


def execute_concurrently(branches: Sequence[Branch], build_sql: Callable[[Branch], str]) -> dict[Branch, Error]:
    """Send a statement to every branch, then read each reply, and return the errors. No statement timeout applies."""
    failures: dict[Branch, Error] = {}
    for branch in branches:
        branch.connection.on_wait = None
        try:
            branch.connection.send(build_sql(branch))
        except Error as error:
            failures[branch] = error
    for branch in branches:
        try:
            if branch not in failures:
                branch.connection.receive_all()
        except Error as error:
            failures[branch] = error
    return failures


def execute_or_raise(branches: Sequence[Branch], build_sql: Callable[[Branch], str]) -> None:
    """Execute a statement on every branch concurrently, and raise the first error."""
    for error in execute_concurrently(branches, build_sql).values():
        raise error


def roll_back_branches(branches: Sequence[Branch]) -> None:
    """Roll back `branches`.

    This cannot fail: closing a connection rolls back, and recovery handles a prepared branch that has no decision.
    """
    started = [branch for branch in branches if not branch.begin_statements and not branch.connection.closed]
    for branch in execute_concurrently(started, lambda branch: branch.rollback_sql):
        try:  # After a deadlock, XA END fails.
            branch.connection.execute(f"XA ROLLBACK {branch.xid}" if branch.xid else "ROLLBACK")
        except Error:
            branch.connection.close()


def commit_branches(
    cluster: Cluster, branches: Sequence[Branch], xid: recovery.Xid, begin_statements: Sequence[str]
) -> None:
    """Commit `branches` atomically, in one phase if possible.

    `begin_statements` start the first branch's transaction, if no statement has reached it.
    """
    writers = [branch for branch in branches if branch.has_writes]
    readers = [branch for branch in branches if not branch.has_writes]
    # A reader's locks may be what makes the writes valid, as when a foreign key was checked there.
    if writers and (lost := [branch.connection.datanode for branch in readers if branch.connection.is_disconnected()]):
        roll_back_branches(branches)
        raise OperationalError(CR_SERVER_LOST, f"datanode {lost[0]}: the connection was lost before the commit")
    one_phase = cluster.server_properties.flavor.has_durable_one_phase_commit
    if not begin_statements and (writers in ([], [branches[0]]) or (len(writers) == 1 and one_phase)):
        try:
            execute_or_raise(writers, _build_one_phase_commit)
        except Error:
            roll_back_branches(branches)
            raise
        _release_readers(readers)
    else:
        _commit_in_two_phases(cluster, branches, xid, begin_statements)


def _build_one_phase_commit(branch: Branch) -> str:
    return f"XA END {branch.xid};XA COMMIT {branch.xid} ONE PHASE" if branch.xid else "COMMIT"


def _release_readers(readers: Sequence[Branch]) -> None:
    for branch in execute_concurrently(readers, lambda branch: branch.rollback_sql if branch.xid else "COMMIT"):
        branch.connection.close()


def _commit_in_two_phases(
    cluster: Cluster, branches: Sequence[Branch], xid: recovery.Xid, begin_statements: Sequence[str]
) -> None:
    """Prepare the other branches, commit the first with the decision row, then commit the others.

    Each of the three round trips must end before the next begins, or recovery could reach a different decision.
    """
    first, *others = branches
    try:
        prepare_branches(
            [branch for branch in others if branch.has_writes],
            {first: ";".join([*begin_statements, recovery.build_decision_insert(cluster.pool, xid.transaction)])},
        )
    except Error as error:
        vetoed = get_error_code(error) == ER_DUP_ENTRY
        if begin_statements or vetoed:
            # It is not known which begin statements ran, and a veto lasts until disconnection.
            first.connection.close()
        roll_back_branches(branches)
        if vetoed:
            raise build_retryable_error("the commit stood still for so long that it was taken for abandoned") from None
        raise
    try:
        first.connection.execute("COMMIT")
    except Error as error:
        if isinstance(error, DemotedError) or not _is_commit_recorded(cluster, branches, xid, error):
            roll_back_branches(branches)
            raise
    failures = execute_concurrently(
        others, lambda branch: f"XA COMMIT {branch.xid}" if branch.has_writes else branch.rollback_sql
    )
    # It is committed. A branch that is unknown was finished by a recovery pass, and one that failed will be.
    unfinished = [branch for branch, error in failures.items() if get_error_code(error) != ER_XAER_NOTA]
    for branch in unfinished:
        branch.connection.close()
    if unfinished:
        cluster.trigger_recovery()
    else:
        cluster.ensure_recovery_ran()


def prepare_branches(branches: Sequence[Branch], extra_statements: dict[Branch, str] | None = None) -> None:
    """Prepare `branches`. `extra_statements` for other branches are sent in the same round trip."""
    statements = {branch: f"XA END {branch.xid};XA PREPARE {branch.xid}" for branch in branches} | (
        extra_statements or {}
    )
    failures = execute_concurrently(list(statements), statements.__getitem__)
    for branch in branches:
        branch.is_prepared = branch not in failures
    for error in failures.values():
        if get_error_code(error) == ER_GET_ERRNO and "mhnsw" in get_error_message(error):
            raise build_unsupported_error(
                "a two-phase commit of a write to a table with a VECTOR INDEX, which MariaDB's mhnsw can't prepare",
                "write that table in a transaction that uses one datanode",
            ) from None
        raise error


def _is_commit_recorded(cluster: Cluster, branches: Sequence[Branch], xid: recovery.Xid, error: Error) -> bool:
    """Return whether the deciding COMMIT took effect although its reply was lost.

    If the decision row can't be read either, close the connections and raise, since nothing may be rolled back.
    """
    branches[0].connection.close()
    outcome = "undecided"

    def is_decided() -> bool:
        nonlocal outcome
        outcome = recovery.read_outcome(cluster.pool, xid, force_veto=True)
        return outcome != "undecided"

    with suppress(Error):
        waiting.wait_until(is_decided, _DECISION_LOOKUP_TIMEOUT)
        if outcome == "commit":
            return True
        # A finished commit's row is deleted in time, but not while one of its branches is still prepared.
        if outcome == "rollback" and any(_is_prepared(cluster, branch) for branch in branches[1:] if branch.has_writes):
            return False
    for branch in branches:
        branch.connection.close()
    raise OperationalError(
        CR_SERVER_LOST,
        f"the outcome of the commit is unknown; it will be all or nothing ({get_error_message(error)})",
    )


def _is_prepared(cluster: Cluster, branch: Branch) -> bool:
    return any(str(xid) == branch.xid for xid in recovery.list_router_xids(cluster.pool, branch.connection.datanode))
