"""XA branch names, and recovery of the prepared branches that a dead or stalled router left.

A transaction's first datanode holds its commit decision: a row that commits together with that datanode's own work.
"""

import logging
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched
from typing import Literal, NamedTuple

from shardsql.cluster.pool import ConnectionPool
from shardsql.cluster.replication.connections import PrimaryConnection
from shardsql.cluster.replication.durability import PROBE_SETTINGS, confirm_replication, is_waiting_for_replica
from shardsql.error_codes import (
    ER_LOCK_NOWAIT,
    ER_LOCK_WAIT_TIMEOUT,
    ER_NO_SUCH_THREAD,
    ER_SPECIFIC_ACCESS_DENIED_ERROR,
    ER_XA_RBROLLBACK,
    ER_XAER_NOTA,
    ER_XAER_RMERR,
)
from shardsql.errors import Error, get_error_code
from shardsql.transport import waiting
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Row

log = logging.getLogger("shardsql")

FORMAT_ID = 0x53514C
"""Together with the cluster's name, distinguishes the routers' XA transactions from other software's."""
APPLICATION_FORMAT_ID = FORMAT_ID + 1
"""The format id of branches that the application coordinates, and that only it may complete."""
STALL_TIMEOUT = 4.0
"""The seconds after which a stalled commit's connections are killed, so that other routers can complete it."""
_GRACE_SECONDS = 0.1
_LOCK_CONFLICT_CODES = (ER_LOCK_WAIT_TIMEOUT, ER_LOCK_NOWAIT)
_ACCESS_DENIED_CODES = (ER_SPECIFIC_ACCESS_DENIED_ERROR, ER_XAER_RMERR)
_MAX_LISTED, _DELETE_BATCH_SIZE = 50_000, 500

Outcome = Literal["commit", "rollback", "undecided"]


class Xid(NamedTuple):
    """The id of one branch.

    Its connection ids let any router kill the connections of one that has stalled mid-commit.
    """

    transaction: str
    """`<cluster>:<token>:<first connection>`, never reused. It is the key of the decision."""
    first_datanode: str
    connection_id: int

    def __str__(self) -> str:
        return f"'{self.transaction}','{self.first_datanode}:{self.connection_id}',{FORMAT_ID}"


class PreparedBranch(NamedTuple):
    """A prepared branch and the datanode that holds it."""

    datanode: str
    xid: Xid


class RawXid(NamedTuple):
    """An XID as XA RECOVER reports it."""

    format_id: int
    name: bytes
    qualifier: bytes


def generate_transaction_name(cluster: str, first_connection_id: int) -> str:
    return f"{cluster}:{os.urandom(12).hex()}:{first_connection_id}"


def build_xa_recover(pool: ConnectionPool) -> str:
    """Return the statement that lists a server's prepared branches.

    Without CONVERT XID, MySQL sends their bytes as text.
    """
    return pool.server_properties.flavor.xa_recover_statement


def parse_xids(pool: ConnectionPool, rows: Iterable[Row]) -> list[RawXid]:
    """Parse the `rows` of XA RECOVER, including other software's branches."""
    xids = []
    for format_id, length, _, data in rows:
        text = data.encode() if isinstance(data, str) else data
        raw = text if pool.server_properties.flavor.is_mariadb else bytes.fromhex(text.decode().removeprefix("0x"))
        xids.append(RawXid(format_id, raw[:length], raw[length:]))
    return xids


def filter_router_xids(pool: ConnectionPool, xids: Iterable[RawXid]) -> list[Xid]:
    """Return the branches in `xids` that this cluster's routers coordinate."""
    name = re.escape(pool.placement.name.encode())
    pattern = re.compile(rb"(%s:[0-9a-f]+:\d+) ([\w-]+):(\d+)" % name)
    matches = (pattern.fullmatch(xid.name + b" " + xid.qualifier) for xid in xids if xid.format_id == FORMAT_ID)
    return [Xid(match[1].decode(), match[2].decode(), int(match[3])) for match in matches if match]


def filter_application_xids(pool: ConnectionPool, xids: Iterable[RawXid]) -> list[RawXid]:
    """Return the branches in `xids` that this cluster's applications coordinate, with their original qualifiers."""
    prefix = f"{pool.placement.name}:".encode()
    return [
        xid._replace(qualifier=xid.qualifier.removeprefix(prefix))
        for xid in xids
        if xid.format_id == APPLICATION_FORMAT_ID and xid.qualifier.startswith(prefix)
    ]


def list_all_xids(pool: ConnectionPool, datanode: str) -> list[RawXid]:
    """Return every prepared branch on `datanode`, including other software's."""
    return parse_xids(pool, pool.execute(datanode, build_xa_recover(pool)).rows)


def list_router_xids(pool: ConnectionPool, datanode: str) -> list[Xid]:
    """Return the prepared branches on `datanode` that this cluster's routers coordinate."""
    return filter_router_xids(pool, list_all_xids(pool, datanode))


def build_decision_insert(pool: ConnectionPool, transaction: str) -> str:
    """Return the statement that records the commit decision. It fails with a duplicate key if recovery vetoed first."""
    return f"INSERT INTO {pool.placement.meta_database}.decisions VALUES ('{transaction}', FALSE)"


def read_outcome(pool: ConnectionPool, xid: Xid, force_veto: bool) -> Outcome:
    """Branches prepare while the row is on its way, so a missing row proves nothing while its connection lives.

    To `force_veto` is to veto it then. A commit counts only once replicas have it, or a failover could take it back.
    """
    table = f"{pool.placement.meta_database}.decisions"
    query = (
        f"SELECT vetoed FROM {table} WHERE xid = '{xid.transaction}'"
        f" LIMIT 1 {pool.server_properties.flavor.share_lock_clause} NOWAIT"
    )
    may_arrive = not _is_disconnected(pool, xid.first_datanode, _get_first_connection_id(xid.transaction))
    try:
        with pool.use_auxiliary(xid.first_datanode, PROBE_SETTINGS) as connection:
            rows = connection.execute(query).rows
            if may_arrive and not rows:
                if not force_veto:
                    return "undecided"
                connection.execute(f"BEGIN;INSERT IGNORE INTO {table} VALUES ('{xid.transaction}', TRUE)\n;COMMIT")
                rows = connection.execute(query).rows
            committed = rows and not rows[0][0]
            if committed and isinstance(connection, PrimaryConnection):
                confirm_replication(connection, pool.placement.meta_database)
    except Error as error:
        if get_error_code(error) in _LOCK_CONFLICT_CODES:
            return "undecided"
        raise
    return "commit" if committed else "rollback"


def is_any_committed(pool: ConnectionPool, connection: ServerConnection, transactions: Iterable[str]) -> bool:
    """Return whether any of `transactions` has committed. `connection` must be to their first datanode."""
    names = ", ".join(f"'{name}'" for name in transactions)
    query = f"SELECT 1 FROM {pool.placement.meta_database}.decisions WHERE xid IN ({names}) AND NOT vetoed LIMIT 1"
    return bool(names and connection.execute(query).rows)


def complete_branch(pool: ConnectionPool, branch: PreparedBranch, decision: Outcome) -> bool:
    """Commit or roll back `branch`.

    Return False if it no longer exists, or is still attached to its owner's connection.
    """
    with pool.use_auxiliary(branch.datanode) as connection:
        try:
            connection.execute(f"XA {decision.upper()} {branch.xid}")
        except Error as error:
            if get_error_code(error) not in (ER_XAER_NOTA, ER_XA_RBROLLBACK):
                raise
            return get_error_code(error) == ER_XA_RBROLLBACK
    return True


def wait_for_detach() -> None:
    """Sleep briefly before completing another connection's branch.

    Most prepared branches have a live router that will complete them. Also, MariaDB exposes a branch to other
    connections shortly before InnoDB has detached it from a closing one.
    """
    waiting.sleep(_GRACE_SECONDS)


def list_undecided(pool: ConnectionPool, datanode: str) -> set[str]:
    """Return the transactions that have inserted their decision on `datanode` and not yet committed it."""
    query = f"SELECT xid FROM {pool.placement.meta_database}.decisions"
    with pool.use_auxiliary(datanode, PROBE_SETTINGS) as connection:
        written = connection.execute(f"SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED;{query}").rows
        names = {xid.decode() for (xid,) in set(written) - set(connection.execute(query).rows)}
    return {name for name in names if name.count(":") == 2}


def abort_undecided(pool: ConnectionPool, datanode: str, transaction: str) -> None:
    """Roll back an undecided `transaction` by killing its first connection.

    The id is still valid: a restart would have decided the transaction.
    """
    _kill_connection(pool, datanode, _get_first_connection_id(transaction))


def _get_first_connection_id(transaction: str) -> int:
    return int(transaction.rpartition(":")[2])


def _is_disconnected(pool: ConnectionPool, datanode: str, connection_id: int) -> bool:
    """Return whether the connection `connection_id` no longer exists on `datanode`.

    The process list hides other accounts' connections; EXPLAIN rejects those too, but with a different error. The list
    is checked first, because MariaDB does not explain a connection while it waits for a row lock.
    """
    explain_prefix = pool.server_properties.flavor.explain_connection_prefix
    with pool.use_auxiliary(datanode) as connection:
        if _is_in_process_list(connection, connection_id):
            return False
        try:
            connection.execute(f"{explain_prefix} {connection_id}")
        except Error as error:
            return get_error_code(error) == ER_NO_SUCH_THREAD
    return False


def _detaches_on_prepare(pool: ConnectionPool, datanode: str) -> bool:
    """Return whether a prepared branch there leaves its connection, so that any other can finish it."""
    rows = pool.execute(datanode, "SHOW VARIABLES LIKE 'xa_detach_on_prepare'").rows
    return any(value == "ON" for _, value in rows)


def _is_in_process_list(connection: ServerConnection, connection_id: int) -> bool:
    return bool(connection.execute(f"SELECT 1 FROM information_schema.processlist WHERE id = {connection_id}").rows)


def _kill_connection(pool: ConnectionPool, datanode: str, connection_id: int) -> None:
    with pool.use_auxiliary(datanode) as connection:
        if is_waiting_for_replica(connection, connection_id):
            return  # Its router has not stopped, and no KILL ends that wait.
        log.warning("ending connection %d on %s, which has stopped in the middle of a commit", connection_id, datanode)
        try:
            connection.execute(connection.flavor.build_kill_statement("CONNECTION", connection_id))
        except Error as error:
            if get_error_code(error) != ER_NO_SUCH_THREAD:
                raise
        _wait_for_disconnect(connection, connection_id)


def _wait_for_disconnect(connection: ServerConnection, connection_id: int) -> None:
    for _ in range(20):
        listed = _is_in_process_list(connection, connection_id)
        wait_for_detach()
        if not listed:
            return


class Recovery:
    """Completes abandoned prepared branches and deletes obsolete decisions."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._first_seen: dict[PreparedBranch, float] = {}
        self._warned = False
        self.placement_versions: frozenset[int] = frozenset()
        """The placement versions that the last recovery pass found."""

    def list_prepared_branches(
        self, datanodes: Iterable[str] | None = None
    ) -> tuple[list[PreparedBranch], list[Error]]:
        """Return the prepared branches on `datanodes` (default: all), and the errors of the datanodes that failed."""
        branches: list[PreparedBranch] = []
        failures = []
        for datanode in self._pool.placement.datanodes if datanodes is None else datanodes:
            try:
                branches += [PreparedBranch(datanode, xid) for xid in list_router_xids(self._pool, datanode)]
            except Error as error:
                failures.append(error)
        return branches, failures

    def run_recovery_pass(self) -> list[tuple[PreparedBranch, Outcome]]:
        """Complete the branches that can be completed now, and delete the decisions that no branch needs."""
        placement, meta = self._pool.placement, self._pool.placement.meta_database
        # The order matters. A committed decision's branches were all prepared before it, on datanodes that some copy
        # of the placement named by then. So one that is listed first, and has no branch afterwards, is obsolete.
        decisions = self._query_datanodes(
            placement.datanodes, f"SELECT xid, vetoed FROM {meta}.decisions LIMIT {_MAX_LISTED}"
        )
        if any(decisions.values()):  # A replaced primary lacks the branches that were prepared on its successor.
            self._pool.topology.refresh_primaries()
        # A pooled connection can outlive a cluster that is dropped and created again under the same name.
        versions = self._query_datanodes(
            decisions, f"SELECT version FROM {meta}.placement WHERE cluster = '{placement.id}'"
        )
        versions = {datanode: rows for datanode, rows in versions.items() if rows}
        branches, failures = self.list_prepared_branches(versions)
        if not self._warned and any(get_error_code(failure) in _ACCESS_DENIED_CODES for failure in failures):
            self._warned = True
            log.warning("commits in doubt can't be finished until the datanodes' login is granted XA_RECOVER_ADMIN")
        unreachable = frozenset(placement.datanodes) - set(versions)
        self._pool.set_unreachable(unreachable)
        self.placement_versions = observed = frozenset(
            version for group in versions.values() for (version,) in group if version
        )
        finished = self.resolve_branches(
            [branch for branch in branches if branch.xid.first_datanode not in unreachable]
        )
        if any(decisions.values()) and not (unreachable or failures) and max(observed, default=0) <= placement.version:
            with suppress(Error):  # The next recovery pass retries.
                self._delete_obsolete_decisions(decisions, [branch.xid for branch in branches])
        return finished

    def _delete_obsolete_decisions(self, decisions: dict[str, Sequence[Row]], prepared_xids: list[Xid]) -> None:
        """Delete the `decisions` that no branch needs, and that none would need after a failover."""
        pool = self._pool
        for datanode in decisions:
            with pool.use_auxiliary(datanode, PROBE_SETTINGS) as connection:
                if isinstance(
                    connection, PrimaryConnection
                ):  # A branch whose XA COMMIT no replica has would come back prepared.
                    prepared_xids += filter_router_xids(
                        pool, parse_xids(pool, connection.execute(build_xa_recover(pool)).rows)
                    )
                    confirm_replication(connection, pool.placement.meta_database)
        needed = {xid.transaction.encode() for xid in prepared_xids}
        for datanode, rows in decisions.items():
            with suppress(Error):
                self._delete_decisions(datanode, [row for row in rows if row[0] not in needed])

    def resolve_branches(self, branches: list[PreparedBranch]) -> list[tuple[PreparedBranch, Outcome]]:
        """Complete those of `branches` that their own routers are not about to complete."""
        now = time.monotonic()
        self._first_seen = first_seen = {branch: self._first_seen.get(branch, now) for branch in branches}
        if not branches:
            return []
        wait_for_detach()
        remaining, _ = self.list_prepared_branches({branch.datanode for branch in branches})
        if not first_seen.keys().isdisjoint(remaining):  # A replaced primary lacks its successor's decisions.
            self._pool.topology.refresh_primaries()
        finished: list[tuple[PreparedBranch, Outcome]] = []
        for branch in filter(first_seen.__contains__, remaining):
            try:
                decision = self._resolve_branch(branch, is_stalled=now - first_seen[branch] >= STALL_TIMEOUT)
            except Error as error:
                log.info("recovery must leave %s for now: %s", branch.xid.transaction, error)
                continue
            if decision:
                log.info("recovery: %s of %s on %s", decision, branch.xid.transaction, branch.datanode)
                finished.append((branch, decision))
        return finished

    def _resolve_branch(self, branch: PreparedBranch, is_stalled: bool) -> Outcome | None:
        pool, xid = self._pool, branch.xid
        decision = read_outcome(pool, xid, force_veto=is_stalled)
        if decision == "undecided" and is_stalled and xid.transaction in list_undecided(pool, xid.first_datanode):
            abort_undecided(pool, xid.first_datanode, xid.transaction)
            decision = read_outcome(pool, xid, force_veto=True)
        if decision == "undecided":
            return None
        if complete_branch(pool, branch, decision):
            return decision
        # Only the owner's connection can have blocked this, so the server has not restarted and the id is valid.
        if (
            is_stalled
            and not _detaches_on_prepare(pool, branch.datanode)
            and xid in list_router_xids(pool, branch.datanode)
        ):
            _kill_connection(pool, branch.datanode, xid.connection_id)
            if complete_branch(pool, branch, decision):
                return decision
        return None

    def _query_datanodes(self, datanodes: Iterable[str], query: str) -> dict[str, Sequence[Row]]:
        """Run `query` on `datanodes`, and return the rows of each one that responds."""
        results = {}
        for datanode in datanodes:
            with suppress(Error):
                results[datanode] = self._pool.execute(datanode, query, PROBE_SETTINGS).rows
        return results

    def _delete_decisions(self, datanode: str, decisions: list[Row]) -> None:
        """Delete `decisions` from `datanode`. A veto is kept while the connection whose decision it blocks is open."""
        pool = self._pool
        obsolete = [
            f"SELECT X'{xid.hex()}' xid"
            for xid, vetoed in decisions
            if not vetoed or _is_disconnected(pool, datanode, _get_first_connection_id(xid.decode()))
        ]
        # For an IN list the servers scan the table, and then wait for the rows of commits under way.
        table = f"{pool.placement.meta_database}.decisions"
        joined = f"obsolete STRAIGHT_JOIN {table} d FORCE INDEX (PRIMARY) ON d.xid = obsolete.xid"
        for batch in map(" UNION ALL ".join, batched(obsolete, _DELETE_BATCH_SIZE, strict=False)):
            pool.execute(datanode, f"BEGIN;DELETE d FROM ({batch}) {joined}\n;COMMIT", PROBE_SETTINGS)
