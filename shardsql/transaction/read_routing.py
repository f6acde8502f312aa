"""Routing non-locking reads to replicas.

A transaction reads from replicas only if its first statement on a table may, and then from one member of each datanode.
At its first statement that needs the primary, it releases the replicas and does not use them again.
"""

import re
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol, cast, get_args

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.replication import status
from shardsql.cluster.replication.balancers import BALANCERS
from shardsql.cluster.replication.connections import DemotedError, PrimaryConnection, ReplicaConnection
from shardsql.cluster.replication.member import Member
from shardsql.cluster.replication.replica_set import ReplicaSet
from shardsql.cluster.replication.status import GtidSet
from shardsql.error_codes import (
    CR_SERVER_LOST,
    ER_BAD_DB_ERROR,
    ER_BAD_FIELD_ERROR,
    ER_NO_SUCH_TABLE,
    ER_SP_DOES_NOT_EXIST,
    ER_TABLE_DEF_CHANGED,
    ER_VIEW_INVALID,
)
from shardsql.errors import Error, ProgrammingError, build_retryable_error, get_error_code, get_error_message
from shardsql.metadata.placement import Placement
from shardsql.metadata.schema import ReadFrom
from shardsql.plan.plans import DatanodeTarget, KeyConstraint, LibraryTarget, Plan, Route
from shardsql.sql.classify import READ_ONLY_COMMAND_VERBS, get_verb
from shardsql.sql.command_parser import CLUSTER_SNAPSHOT
from shardsql.transaction.branch import Branch
from shardsql.transaction.connections import SessionConnections

_PRIMARY_LEVELS = ("SERIALIZABLE", CLUSTER_SNAPSHOT)
_POSSIBLE_LAG_CODES = (
    ER_BAD_DB_ERROR,
    ER_BAD_FIELD_ERROR,
    ER_NO_SUCH_TABLE,
    ER_SP_DOES_NOT_EXIST,
    ER_VIEW_INVALID,
    ER_TABLE_DEF_CHANGED,
)
"""Errors that replication lag can cause: a missing database, column, table or routine, or an outdated definition."""
_SERVER_LOCAL_FUNCTION = re.compile(r"(?i)_LOCKS?\b|CONNECTION_ID|_SHORT\b")

_last_write_times: dict[str, dict[str, float]] = {}
"""By cluster id, the time of this process's last write on each datanode. A pool's connections may span Clusters."""


class RoutedTransaction(Protocol):
    """What `ReplicaRouting` uses of a transaction. It is passed to each call, which avoids a reference cycle."""

    @property
    def branches(self) -> Mapping[str, Branch]: ...
    @property
    def used_tables(self) -> bool: ...
    @property
    def isolation_level(self) -> str: ...
    @property
    def application_xid(self) -> str | None: ...
    @property
    def abort_cause(self) -> Error | None: ...

    def rollback(self) -> None: ...
    def reopen(self) -> None: ...
    def restart(self) -> None: ...


class ReplicaRouting:
    """The policy that chooses between primaries and replicas for one session's transactions.

    The session notifies it before and after each statement, and the transaction when it needs a connection or ends.
    """

    def __init__(self, cluster: Cluster, connections: SessionConnections, found_rows: bool) -> None:
        self._cluster, self._connections, self._found_rows = cluster, connections, found_rows
        self._write_times = _last_write_times.setdefault(cluster.placement.id, {})
        balancer = cluster.schema.reads.balancer
        self._balancer, self._balances_by_key, self._counts_readers = (
            BALANCERS[balancer],
            balancer == "hash",
            balancer == "least_connections",
        )
        self._self_reference: weakref.ref[object] = weakref.ref(self)
        self._placement = cluster.placement
        """The placement at the transaction's first read on replicas."""
        self._chosen_replicas: dict[str, ReplicaConnection | None] = {}
        """Each datanode's replica connection for the transaction or, in autocommit, the statement.

        None means the primary.
        """
        self._on_replicas = False
        self._allows_replica = False
        """Whether the application allows the current statement on replicas, and it has not failed on one."""
        self._needs_primary = False
        """Whether the current statement, and therefore all its parts, must use primaries."""
        self._written_datanodes: set[str] | None = None
        """The datanodes that the current statement has used, if it may write; otherwise None."""
        self._aborted_replicas: list[ReplicaConnection] | None = None
        """The replicas that were in use, if the current statement's failure ended the transaction."""
        self._is_command = False
        self._balancing_key = ""

    def begin_statement(self, read_from: ReadFrom) -> None:
        """Record the application's `read_from` setting for the next statement."""
        self._allows_replica = read_from == "replica"

    def route_plan(
        self, transaction: RoutedTransaction, plan: Plan, literals: Sequence[str], placement: Placement
    ) -> None:
        """Choose between replicas and primaries before `plan` executes."""
        first = plan.strategy
        route = first if isinstance(first, Route) else None
        if plan.is_write or (route and route.is_write):
            self._begin_write(transaction)
        elif route and route.target is DatanodeTarget.ANY and not plan.definition_versions:
            return  # Any server can answer it.
        elif (
            not self._allows_replica
            or self._needs_primary
            or plan.lock_clause
            or not plan.definition_versions
            or self._requires_primary(transaction, plan, route)
        ):
            self._use_primaries(transaction)
        elif self._on_replicas:
            self._continue_on_replicas(transaction, plan, placement)
        elif not transaction.used_tables:
            self._on_replicas, self._placement = True, placement
        if self._balances_by_key and self._on_replicas:
            self._balancing_key = _get_balancing_key(route, literals)

    def route_command(self, transaction: RoutedTransaction, sql: str) -> None:
        """Switch to primaries before the unplanned statement `sql`, if it may write."""
        self._is_command = True
        if get_verb(sql) not in READ_ONLY_COMMAND_VERBS:
            self._begin_write(transaction).update(self._cluster.topology.replicated)

    def end_attempt(self, transaction: RoutedTransaction) -> None:
        """Record the time of the writes of one attempt at a statement, and clear its routing state."""
        self._needs_primary, self._is_command, self._aborted_replicas = False, False, None
        if self._written_datanodes is not None:
            self._write_times.update(dict.fromkeys(self._written_datanodes, time.monotonic()))
            self._written_datanodes = None
        if self._on_replicas and not transaction.used_tables:
            self.release_replicas()

    def _begin_write(self, transaction: RoutedTransaction) -> set[str]:
        self._use_primaries(transaction)
        if self._written_datanodes is None:
            self._written_datanodes = set()
        return self._written_datanodes

    def _requires_primary(self, transaction: RoutedTransaction, plan: Plan, route: Route | None) -> bool:
        """Return whether `plan` depends on locks, or on other state that only the primary has."""
        if (
            self._connections.is_bound_to_home
            or transaction.application_xid
            or plan.pins_home_connection
            or transaction.isolation_level in _PRIMARY_LEVELS
        ):
            return True
        return bool(
            route
            and (route.target is DatanodeTarget.HOME or route.needs_home)
            and _SERVER_LOCAL_FUNCTION.search(route.sql)
        )

    def _use_primaries(self, transaction: RoutedTransaction) -> None:
        self._needs_primary = True
        if self._on_replicas:
            if _get_replica_connections(transaction):
                transaction.restart()
            self.release_replicas()

    def _continue_on_replicas(self, transaction: RoutedTransaction, plan: Plan, placement: Placement) -> None:
        """Check that a transaction already on replicas can execute `plan` there, and switch or abort if it can't."""
        connections = _get_replica_connections(transaction)
        if placement is not self._placement:
            if connections and not self._placement.definition_versions.issuperset(plan.definition_versions):
                transaction.rollback()
                raise build_retryable_error("a table was changed during a transaction that was reading from replicas")
            self._placement = placement
        # Without a snapshot, each statement must see what this process has committed since the last.
        if transaction.isolation_level.startswith("READ") and not all(map(self._has_applied_writes, connections)):
            self._use_primaries(transaction)

    def choose_connection(self, datanode: str) -> ReplicaConnection | None:
        """Return the replica connection to use for `datanode`, or None to use its primary."""
        if self._written_datanodes is not None:
            self._written_datanodes.add(datanode)
        if not self._on_replicas or datanode not in self._cluster.topology.replicated:
            return None
        if datanode not in self._chosen_replicas:
            self._chosen_replicas[datanode] = self._choose_replica(self._cluster.topology.get_replica_set(datanode))
        return self._chosen_replicas[datanode]

    def _choose_replica(self, replica_set: ReplicaSet) -> ReplicaConnection | None:
        if time.monotonic() > replica_set.next_refresh:
            replica_set.schedule_refresh()
        # A replica with an older placement may have tables that are half copied, or defined otherwise.
        version = self._placement.version
        candidates, oldest_version = replica_set.rotation
        if oldest_version < version:
            candidates = [
                candidate for candidate in candidates if (state := candidate.state) and state.version >= version
            ]
        while candidates:
            member = self._balancer(candidates, next(replica_set.read_counter), self._balancing_key)
            connection = self._connect_to_replica(replica_set, member)
            if connection and self._has_applied_writes(connection):
                if self._counts_readers:
                    member.readers.add(self._self_reference)
                return connection
            candidates = [other for other in candidates if other is not member]
        return None

    def _connect_to_replica(self, replica_set: ReplicaSet, member: Member) -> ReplicaConnection | None:
        connection = self._connections.get(member.key)
        if isinstance(connection, ReplicaConnection) and not connection.is_disconnected():
            return connection
        if self._connections.discard(member.key):
            member.fresh_as_of = 0.0  # It may have restarted, and lost its latest transactions.
        try:
            return self._connections.add(member.key, self._cluster.topology.connect_replica(member, self._found_rows))
        except Error:
            replica_set.exclude_from_reads(member)
            return None

    def _has_applied_writes(self, connection: ReplicaConnection) -> bool:
        """Return whether the replica has applied this process's writes, waiting briefly for it.

        A write costs nothing extra. The first read after it queries the primary's replication position.
        """
        member, cluster = connection.member, self._cluster
        if member.fresh_as_of >= self._write_times.get(connection.datanode, 0):
            return True
        now = time.monotonic()
        with suppress(Error):
            position = cluster.pool.execute(connection.datanode, connection.flavor.gtid_query).value
            if status.wait_for_position(connection, position, cluster.schema.reads.wait):
                member.fresh_as_of = max(member.fresh_as_of, now)
                return True
            member.catch_up_target = member.catch_up_target or (now, GtidSet.parse(position))
            connection.replica_set.exclude_from_reads(member)
        return False

    def should_retry_on_primary(self, transaction: RoutedTransaction, error: Error, is_first_statement: bool) -> bool:
        """Return whether to retry on primaries after `error`, and if so switch to them."""
        if (
            self._is_command
            or transaction.application_xid
            or (transaction.abort_cause and self._aborted_replicas is None)
        ):
            return False
        code, replicas = (
            get_error_code(error),
            self._aborted_replicas or [connection for connection in self._chosen_replicas.values() if connection],
        )
        lost = [connection for connection in replicas if connection.closed] if code == CR_SERVER_LOST else []
        for connection in lost:
            connection.replica_set.exclude_from_reads(connection.member)
        switched = not lost and self._is_demotion_error(transaction, error)
        if not (lost or switched or (replicas and code in _POSSIBLE_LAG_CODES)):
            return False
        if is_first_statement:
            if self._aborted_replicas is not None:
                transaction.reopen()
            self._use_primaries(transaction)
            self._allows_replica = False
            return True
        if isinstance(error, DemotedError) or not (
            lost or switched or f"{self._placement.name}__" in get_error_message(error)
        ):
            return False
        transaction.rollback()
        cause = "a datanode changed its primary" if switched else "a replica could not go on with the transaction"
        raise build_retryable_error(f"{cause} ({get_error_message(error)})")

    def _is_demotion_error(self, transaction: RoutedTransaction, error: Error) -> bool:
        """Return whether the statement failed, certainly without changing anything, because a primary was demoted."""
        if isinstance(error, DemotedError):
            return True
        if get_error_code(error) != CR_SERVER_LOST or not (transaction.abort_cause or self._written_datanodes is None):
            return False
        closed = [
            connection
            for connection in self._connections.values()
            if isinstance(connection, PrimaryConnection) and connection.closed
        ]
        return bool(closed) and all(connection.is_demoted() for connection in closed)

    def record_abort(self) -> None:
        """Record the replicas in use, before a failure rolls the transaction back."""
        self._aborted_replicas = [connection for connection in self._chosen_replicas.values() if connection]

    def record_commit(self, branches: Sequence[Branch]) -> None:
        """Record the time of a commit of `branches`, so that later reads wait for replicas to apply it."""
        if written := [branch.connection.datanode for branch in branches if branch.has_writes]:
            self._write_times.update(dict.fromkeys(written, time.monotonic()))

    @contextmanager
    def preserve_target(self) -> Iterator[None]:
        """Keep the choice between replicas and primaries across a restart of the transaction."""
        on_replicas = self._on_replicas
        yield
        self._on_replicas = on_replicas

    def release_replicas(self) -> None:
        """Stop using the chosen replicas. Their connections stay open."""
        self._on_replicas = False
        if self._counts_readers:
            for connection in filter(None, self._chosen_replicas.values()):
                connection.member.readers.discard(self._self_reference)
        self._chosen_replicas = {}


def validate_read_from(read_from: object) -> ReadFrom:
    """Return `read_from` if it is "primary" or "replica", or raise ProgrammingError."""
    for source in get_args(ReadFrom):
        if read_from == source:
            return cast(ReadFrom, source)
    raise ProgrammingError(f"read_from must be 'primary' or 'replica', not {read_from!r}")


def _get_replica_connections(transaction: RoutedTransaction) -> list[ReplicaConnection]:
    connections = (branch.connection for branch in transaction.branches.values())
    return [connection for connection in connections if isinstance(connection, ReplicaConnection)]


def _get_balancing_key(route: Route | None, literals: Sequence[str]) -> str:
    """Return the shard key that the statement looks up or, if it has none, its joined literals."""
    keys = route.target.constraint if route and isinstance(route.target, LibraryTarget) else None
    if isinstance(keys, KeyConstraint) and keys.values:
        with suppress(KeyError):
            return keys.values[0].format(*literals)
    return ",".join(literals)
