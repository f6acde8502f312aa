"""A logical connection's transaction across its server connections."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.pool import NO_SETTINGS, Settings
from shardsql.cluster.xa import deadlocks
from shardsql.cluster.xa.recovery import Xid, generate_transaction_name
from shardsql.error_codes import (
    CR_SERVER_LOST,
    ER_CANT_CHANGE_TX_CHARACTERISTICS,
    ER_SP_DOES_NOT_EXIST,
    ER_XA_RBROLLBACK,
    ER_XAER_RMFAIL,
)
from shardsql.errors import Error, OperationalError, build_retryable_error, get_error_code, get_error_message
from shardsql.metadata.placement import build_guard_name
from shardsql.rules import Key
from shardsql.transaction import two_phase_commit
from shardsql.transaction.branch import Branch, RowLocation, Savepoint
from shardsql.transaction.connections import SessionConnections
from shardsql.transaction.read_routing import ReplicaRouting
from shardsql.transaction.state import TransactionState
from shardsql.transaction.variables import Variables
from shardsql.transport.connection import ServerConnection

_LOCK_WAIT_VARIABLE = "innodb_lock_wait_timeout"
UNKNOWN_OUTCOME = "the outcome of the commit is unknown"


@functools.lru_cache(maxsize=1024)
def build_guard_expression(meta_database: str, guards: tuple[int, ...]) -> str:
    """Build a SQL expression that opens the tables of `guards` and evaluates to NULL."""
    subqueries = [f"(SELECT NULL FROM {meta_database}.{build_guard_name(version)} WHERE 0)" for version in guards]
    return f"COALESCE({', '.join(subqueries)})" if len(subqueries) > 1 else subqueries[0]


def build_xa_state_error(state: str) -> Error:
    """Build the server's error for a statement that an XA transaction does not allow in `state`."""
    return OperationalError(
        ER_XAER_RMFAIL, f"XAER_RMFAIL: The command cannot be executed when global transaction is in the {state} state"
    )


class Transaction:
    """A distributed transaction: its branches, and the setup that each needs before its next statement.

    Other classes read its attributes, and change them only through its methods.
    """

    def __init__(
        self,
        cluster: Cluster,
        variables: Variables,
        found_rows: bool,
        connect: Callable[[str], ServerConnection] | None = None,
        consecutive_ids: bool = False,
    ) -> None:
        self.cluster, self.variables = cluster, variables
        self.found_rows = found_rows
        self.consecutive_ids = consecutive_ids
        """Whether the client derives the ids of a multi-row INSERT from the first one."""
        self.connections = SessionConnections(cluster, found_rows, connect)
        is_routed = cluster.topology.replicated and connect is None
        self.routing = ReplicaRouting(cluster, self.connections, found_rows) if is_routed else None
        """The policy that sends reads to replicas, or None if every statement goes to primaries."""
        self.state = TransactionState.IDLE
        self.branches: dict[str, Branch] = {}
        self.savepoints: list[Savepoint] = []
        self.isolation: str | None = None
        self.read_only: bool | None = None
        """With `isolation`, the characteristics that were set for this transaction only."""
        self.application_xid: str | None = None
        """The xid, while the application is acting as its own XA coordinator."""
        self.abort_cause: Error | None = None
        """In the states ABORTED and PREPARED, the error that blocks statements; usually a lost connection."""
        self.row_locations: dict[tuple[str, Key], RowLocation] = {}
        """Cached global index entries for the rows that this transaction has inserted or locked."""
        self.used_tables = False
        """Whether a table has been accessed. A server does not start a transaction until then."""
        self.deadlock_tag = ""
        self._xid: Xid | None = None
        self._session_mode = ("", False)
        """The session's isolation and read-only mode when the first datanode joined.

        Changes apply to the next transaction.
        """
        self._has_snapshot = False
        self._before_rollback: tuple[TransactionState, str | None, bool | None, list[Savepoint]] = (
            self.state,
            None,
            None,
            [],
        )
        """The state, isolation, read-only mode and savepoints of the transaction that was last rolled back."""

    @property
    def is_explicit(self) -> bool:
        """Whether the transaction was begun by the application, or for one statement."""
        return self.state.is_explicit

    @property
    def is_open(self) -> bool:
        return self.state.is_explicit or not self.variables.autocommit

    @property
    def is_in_progress(self) -> bool:
        """Whether a single server would consider the transaction started."""
        return self.state.is_explicit or self.used_tables

    @property
    def isolation_level(self) -> str:
        return self.isolation or (self._session_mode[0] if self.branches else self.variables.isolation)

    @property
    def has_repeatable_reads(self) -> bool:
        """Whether repeating a non-locking read returns the same rows."""
        return self.is_open and not self.isolation_level.startswith("READ")

    @property
    def is_read_only(self) -> bool:
        if self.read_only is not None:
            return self.read_only
        return self._session_mode[1] if self.branches else self.variables.read_only

    @property
    def is_prepared(self) -> bool:
        return any(branch.is_prepared for branch in self.branches.values())

    def get_connection(self, datanode: str) -> ServerConnection:
        """Return the connection to `datanode`, for a new branch or work outside one.

        Reconnect if it died while idle.
        """
        if self.routing and (replica := self.routing.choose_connection(datanode)):
            return replica
        connection = self.connections.get(datanode)
        if connection is None or connection.is_disconnected():
            return self.connections.reconnect(datanode)
        return connection

    def begin(self, isolation: str | None, read_only: bool | None) -> None:
        """Begin a transaction, after the previous one has ended. None selects the session's characteristic."""
        self.state, self.isolation, self.read_only = TransactionState.ACTIVE, isolation, read_only

    def begin_application_xa(self, xid: str) -> None:
        """Begin a transaction that the application coordinates as `xid`. None may be in progress."""
        self.restart()
        self.state, self.application_xid = TransactionState.ACTIVE, xid

    def set_characteristics(self, isolation: str | None, read_only: bool | None) -> None:
        """Set the `isolation` and `read_only` mode of the next transaction only. None leaves one unchanged."""
        if self.is_in_progress:
            raise OperationalError(
                ER_CANT_CHANGE_TX_CHARACTERISTICS,
                "Transaction characteristics can't be changed while a transaction is in progress",
            )
        self.restart()
        self.isolation = isolation or self.isolation
        self.read_only = self.read_only if read_only is None else read_only

    def start_branch(self, datanode: str) -> Branch:
        """Add a branch on `datanode` to the transaction.

        XA can't start inside an open transaction, so every datanode except the first starts with XA START.
        """
        if self._has_snapshot:
            raise self.abort_with_retryable_error(
                f"datanode {datanode} joined the cluster after this transaction's snapshot"
            )
        connection, variables, xid = self.get_connection(datanode), self.variables, self.application_xid
        mode = (variables.isolation, variables.read_only)
        if self.branches:
            xid = self._allocate_branch_xid(connection)
        else:
            self._session_mode = mode
        begin_statements = []
        if self.isolation or self.read_only is not None or mode != self._session_mode:
            level = Variables.get_server_isolation(self.isolation_level).replace("-", " ")
            begin_statements.append(
                f"SET TRANSACTION ISOLATION LEVEL {level}, READ {'ONLY' if self.is_read_only else 'WRITE'}"
            )
        if xid or variables.autocommit:
            begin_statements.append(f"XA START {xid}" if xid else "BEGIN")
        branch = self.branches[datanode] = Branch(connection, xid, begin_statements)
        return branch

    def _allocate_branch_xid(self, connection: ServerConnection) -> str:
        """Register `connection` as an additional branch, and return the xid for that branch."""
        cluster, connections = self.cluster, [branch.connection for branch in self.branches.values()]
        if cluster.can_read_lock_waits is None:
            cluster.detect_lock_wait_access(connection.datanode)
        self.deadlock_tag = deadlocks.build_transaction_tag(cluster.placement.name, [*connections, connection])
        name = (
            self._xid.transaction if self._xid else generate_transaction_name(cluster.placement.name, connections[0].id)
        )
        self._xid = Xid(name, connections[0].datanode, connection.id)
        return self.application_xid or str(self._xid)

    def get_lock_wait_settings(self, datanode: str) -> Settings:
        """Return the lock wait timeout for `datanode` that breaks deadlocks if the login can't see lock waits.

        A cycle across datanodes has a member that holds a lock on one and waits on an earlier one, in order of name.
        Only such waits are limited, so of two transactions that wait for each other, one continues.
        """
        if self.cluster.can_read_lock_waits is not False or datanode >= max(self.branches, default=datanode):
            return NO_SETTINGS
        seconds = max(1, round(self.cluster.schema.timeouts.deadlock))
        return {
            _LOCK_WAIT_VARIABLE: str(
                min(seconds, int(self.variables.session_settings.get(_LOCK_WAIT_VARIABLE, seconds)))
            )
        }

    def build_setup_statements(
        self,
        connection: ServerConnection,
        branch: Branch | None,
        guards: tuple[int, ...],
        overrides: Settings = NO_SETTINGS,
    ) -> list[str]:
        """Return the statements to send on `connection` before the next statement.

        The guard statement, if any, is last.
        """
        if self.deadlock_tag and self.cluster.can_read_lock_waits is False:
            overrides = self.get_lock_wait_settings(connection.datanode) | overrides
        settings = self.variables.session_settings | overrides if overrides else self.variables.session_settings
        statements = (
            [set_sql]
            if connection.settings is not settings
            and (set_sql := self.cluster.pool.build_set_statement(connection, settings))
            else []
        )
        if branch:
            if branch.begin_statements:
                statements += branch.begin_statements
                branch.begin_statements = []
            if self.savepoints:
                statements += [
                    f"SAVEPOINT {savepoint}" for savepoint in self.savepoints if savepoint not in branch.savepoints
                ]
                branch.savepoints = set(self.savepoints)
            if branch.held_guards.issuperset(guards):
                return statements
            branch.held_guards.update(guards)
        if guards:
            statements.append("DO " + build_guard_expression(self.cluster.placement.meta_database, guards))
        return statements

    def can_inline_guards(self, datanode: str) -> bool:
        """Return whether the next statement on `datanode` may open its guards in a subquery of its own.

        If a guard is missing, the statement can keep a lock on its table that only a restart of the transaction
        releases, and an application's XA transaction is never restarted. A primary connection detects a failover from
        the COMMIT. A statement log would also record the guards' names.
        """
        if self.branches or self.application_xid or (datanode in self.cluster.topology.replicated and not self.is_open):
            return False
        return not (self.connections.get(datanode) or self.get_connection(datanode)).logs_statements

    def first_branch_holds_guards(self, guards: tuple[int, ...]) -> bool:
        """Return whether the first branch, which decides the commit, has written and holds `guards`.

        If so, a write on another datanode needs no guard: a fence waits for every datanode, and that write commits only
        with the first branch.
        """
        first = next(iter(self.branches.values()))
        return first.has_writes and first.held_guards.issuperset(guards)

    def begin_table_access(self) -> None:
        """Prepare the transaction for its first statement that accesses a table.

        A datanode that only answered SELECT @@version need not remain the first branch, whose commit is the cheap one.
        """
        if self.branches and not any(branch.has_writes for branch in self.branches.values()):
            with self.routing.preserve_target() if self.routing else nullcontext():
                self.restart()
        self._start_home_branch_if_needed()
        self.used_tables = True

    def record_table_access(self) -> None:
        """Record that a statement without a plan, such as CALL, may access tables."""
        self.used_tables = self.is_open

    def _start_home_branch_if_needed(self) -> None:
        """Make home the first branch if the session has temporary tables, which MySQL rejects in an XA branch."""
        if self.variables.temporary_tables and not self.branches:
            self.start_branch(self.cluster.placement.home)

    @contextmanager
    def begin_snapshot(self) -> Iterator[None]:
        """Enclose the opening of a cluster snapshot. An error restarts the transaction; success fixes its datanodes."""
        # Rolling back to a savepoint that is older than a server's snapshot would drop the snapshot.
        savepoints, self.savepoints = self.savepoints, []
        try:
            yield
        except Error:
            self.restart()
            raise
        finally:
            self.savepoints = savepoints
        self.used_tables = self._has_snapshot = True

    def commit(self) -> None:
        if self.application_xid:
            raise OperationalError(
                ER_XAER_RMFAIL, "XAER_RMFAIL: The command cannot be executed in a global transaction"
            )
        abort_cause, xid = self.abort_cause, self._xid
        begin_statements = self._finalize_branches() if xid else ()
        if abort_cause:
            self._reset_state()
            raise self._build_aborted_error(abort_cause)
        branches = self._reset_state(TransactionState.COMMITTING)
        try:
            if xid and len(branches) > 1:
                two_phase_commit.commit_branches(self.cluster, branches, xid, begin_statements)
            elif branches:
                branches[0].connection.on_wait = None
                branches[0].connection.execute("COMMIT")
        except Error:
            if len(branches) == 1:
                two_phase_commit.roll_back_branches(branches)
            self.state = TransactionState.IDLE
            raise
        finally:
            if self.routing:
                self.routing.record_commit(branches)
        self.state = TransactionState.IDLE

    def prepare_application_xa(self, home: str, write_decision: Callable[[], object]) -> None:
        """Call `write_decision`, which starts a branch on `home`, and then prepare every branch, that one last."""
        self.raise_if_aborted()
        try:
            write_decision()
            last = self.branches[home]
            others = [branch for branch in self.branches.values() if branch is not last and not branch.begin_statements]
            two_phase_commit.prepare_branches(others)
        except Error as error:
            two_phase_commit.roll_back_branches(list(self.branches.values()))
            self.branches = {}
            self.abort(error, connection_lost=True)
            raise
        except BaseException:
            self.disconnect()  # Some branches may be prepared, and XA ROLLBACK must then look for them.
            raise
        self.branches = {branch.connection.datanode: branch for branch in (*others, last)}
        try:
            two_phase_commit.prepare_branches([last])
        except BaseException:
            self.disconnect()  # Home may be prepared, and then the others must stay so.
            raise
        self.state, self.abort_cause = TransactionState.PREPARED, build_xa_state_error("PREPARED")

    def _finalize_branches(self) -> list[str]:
        """Determine which branches commit, and return the statements that the first needs before the decision.

        A datanode can join but receive no statement, if another datanode that the statement needed was down.
        """
        first, *others = self.branches.values()
        if self.is_read_only:  # The servers refused whatever writes were tried.
            for branch in others:
                branch.has_writes = False
        self.branches = {
            name: branch for name, branch in self.branches.items() if branch is first or not branch.begin_statements
        }
        if not any(branch.has_writes for branch in others):
            return []
        is_unstarted = first.begin_statements or (
            "autocommit" in self.variables.session_settings and "autocommit" not in first.connection.settings
        )
        return self.build_setup_statements(first.connection, first, ()) if is_unstarted else []

    def rollback(self) -> None:
        if self.application_xid and self.is_prepared:
            self.disconnect()  # It now belongs to the application's coordinator, and outlives this connection.
            return
        self._before_rollback = (self.state, self.isolation, self.read_only, self.savepoints)
        if branches := self._reset_state():
            two_phase_commit.roll_back_branches(branches)

    def reopen(self) -> None:
        """Start a transaction with the characteristics and named savepoints of the one last rolled back."""
        state, self.isolation, self.read_only, savepoints = self._before_rollback
        self.state, self.abort_cause = state if state is TransactionState.ACTIVE else TransactionState.IDLE, None
        self.savepoints = [savepoint for savepoint in savepoints if savepoint.name is not None]

    def restart(self) -> None:
        """Roll back and reopen the transaction, releasing its locks, so that its first statement can be retried."""
        state, xid = self.state, self.application_xid
        self.rollback()
        self.reopen()
        self.state, self.application_xid = state if state.is_explicit else TransactionState.IDLE, xid

    def abort(self, cause: Error, connection_lost: bool) -> None:
        """Roll back all branches because one datanode has rolled back with `cause`.

        An application expects that after a deadlock. If `connection_lost`, or if it is the XA coordinator, it must end
        the transaction itself; otherwise its later statements could commit without the earlier ones.
        """
        was_open, xid = self.is_open, self.application_xid
        if self.routing:
            self.routing.record_abort()
        self.rollback()
        if xid or (connection_lost and was_open):
            self.state, self.abort_cause, self.application_xid = TransactionState.ABORTED, cause, xid

    def abandon(self, was_begun: bool) -> None:
        """Close every connection and end the transaction without waiting, after an exception left its state unknown.

        `was_begun` is the value that `is_explicit` had when the interrupted call started. It is safe to call again.
        """
        for connection in self.connections.values():
            connection.interrupt()
        # A prepared transaction outlives its connections, and XA COMMIT or XA ROLLBACK finishes it by its xid.
        if self.application_xid and self.is_prepared:
            self._reset_state()
            return
        cause, xid = self.abort_cause, self.application_xid
        if not cause and (was_begun or xid or not self.variables.autocommit):
            is_committing = self.state is TransactionState.COMMITTING
            reason = f"{UNKNOWN_OUTCOME}: it was interrupted" if is_committing else "the statement was interrupted"
            cause = OperationalError(CR_SERVER_LOST, reason)
        self._reset_state(self.state)  # If this is interrupted too, the next call must still find COMMITTING.
        self.state, self.abort_cause, self.application_xid = (
            TransactionState.ABORTED if cause else TransactionState.IDLE,
            cause,
            xid,
        )

    def abort_with_retryable_error(self, cause: str) -> Error:
        """Roll back as a deadlock victim does, and return a retryable error that names `cause`."""
        error = build_retryable_error(cause)
        self.abort(error, connection_lost=False)
        return error

    def raise_if_aborted(self) -> None:
        """Raise the error that blocks statements in the states ABORTED and PREPARED."""
        if self.abort_cause:
            raise self._build_aborted_error(self.abort_cause)

    @staticmethod
    def _build_aborted_error(cause: Error) -> Error:
        """Build the error for a statement in a transaction that `cause` has aborted."""
        if get_error_code(cause) == ER_XAER_RMFAIL or get_error_message(cause).startswith(UNKNOWN_OUTCOME):
            return OperationalError(*cause.args)
        code = CR_SERVER_LOST if get_error_code(cause) == CR_SERVER_LOST else ER_XA_RBROLLBACK
        return OperationalError(code, f"the transaction was rolled back: {get_error_message(cause)}")

    def disconnect(self) -> None:
        self._reset_state()
        self.connections.close_all()

    def _reset_state(self, state: TransactionState = TransactionState.IDLE) -> list[Branch]:
        """Enter `state`, clear everything else about the transaction, and return the branches that it had."""
        if self.routing:
            self.routing.release_replicas()
        self.state = state
        branches = list(self.branches.values())
        self.branches, self.savepoints, self.row_locations = {}, [], {}
        self.deadlock_tag = ""
        self.used_tables = self._has_snapshot = False
        self.isolation = self.read_only = self.application_xid = self.abort_cause = self._xid = None
        return branches

    def discard_branches(self) -> None:
        """Clear the transaction's state without contacting the servers. The caller ends the branches."""
        self._reset_state()

    def set_savepoint(self, name: str | None) -> Savepoint:
        if name is not None:
            self.savepoints = [savepoint for savepoint in self.savepoints if savepoint.name != name.lower()]
        # Reusing numbers keeps the servers' lists of savepoints short.
        savepoint = Savepoint(name and name.lower(), self.savepoints[-1].number + 1 if self.savepoints else 0)
        if self.is_open:
            self.savepoints.append(savepoint)
        return savepoint

    def get_savepoint(self, name: str) -> Savepoint:
        for savepoint in self.savepoints:
            if savepoint.name == name.lower():
                return savepoint
        raise OperationalError(ER_SP_DOES_NOT_EXIST, f"SAVEPOINT {name} does not exist")

    def release_savepoint(self, savepoint: Savepoint) -> None:
        self.savepoints = list(itertools.takewhile(lambda other: other is not savepoint, self.savepoints))

    def roll_back_to_savepoint(self, savepoint: Savepoint) -> None:
        self.release_savepoint(savepoint)
        self.savepoints.append(savepoint)
        self.row_locations = {}
        affected = [branch for branch in self.branches.values() if savepoint in branch.savepoints]
        for branch in affected:
            branch.held_guards = set()  # The server may release the metadata locks taken since.
        for error in two_phase_commit.execute_concurrently(affected, lambda _: f"ROLLBACK TO {savepoint}").values():
            self.abort(error, connection_lost=True)
            raise self._build_aborted_error(error)

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Enclose one statement's work, and undo it on every datanode if it fails on any.

        An interruption is left to the session, which calls `abandon`.
        """
        if not self.is_open:
            self.state, self.used_tables = TransactionState.SINGLE_STATEMENT, True
            try:
                self._start_home_branch_if_needed()
                yield
            except Exception as error:
                if (self.is_open or self.abort_cause) and self._can_undo(error):
                    self.rollback()
                raise
            self.commit()
            return
        savepoint = self.set_savepoint(None)
        try:
            yield
        except Exception as error:
            if savepoint in self.savepoints and self._can_undo(error):
                self.roll_back_to_savepoint(savepoint)
            raise
        finally:
            self.release_savepoint(savepoint)

    def _can_undo(self, error: Exception) -> bool:
        """Return whether the connections can execute a ROLLBACK without replacing `error` by their own."""
        return isinstance(error, Error) or not any(
            connection.has_pending_results or connection.is_interrupted for connection in self.connections.values()
        )

    def choose_datanode(self) -> str:
        """Return a datanode that is already in use, or else the first that accepts a connection."""
        members = self.cluster.placement.datanodes
        for datanode in (
            *self.branches,
            *(name for name, connection in self.connections.items() if not connection.is_disconnected()),
        ):
            if datanode in members:
                return datanode
        names = [library.datanode for library in self.cluster.placement.broadcast_libraries]
        *others, last = sorted(names, key=self.cluster.pool.unreachable.__contains__)
        for datanode in others:
            try:
                self.get_connection(datanode)
            except Error:
                continue
            return datanode
        return last
