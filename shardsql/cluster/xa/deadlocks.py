"""Finding deadlocks that span datanodes, which no single server can see.

Every transaction in a cycle is waiting for a statement. One that spans datanodes starts its statements with a tag
that lists all its server connections, so the servers' lock waits can be joined into one graph.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from shardsql.cluster.locks import acquire_named_lock, release_named_lock
from shardsql.cluster.pool import NO_SETTINGS, ConnectionPool
from shardsql.error_codes import (
    ER_DBACCESS_DENIED_ERROR,
    ER_KILL_DENIED_ERROR,
    ER_SPECIFIC_ACCESS_DENIED_ERROR,
    ER_TABLEACCESS_DENIED_ERROR,
    UNREACHABLE_CODES,
)
from shardsql.errors import Error, get_error_code
from shardsql.transport import waiting
from shardsql.transport.connection import ServerConnection

_LOCK_WAIT_TABLES = {
    False: "(SELECT requesting_engine_transaction_id requesting_trx_id, blocking_engine_transaction_id blocking_trx_id"
    " FROM performance_schema.data_lock_waits)",
    True: "information_schema.innodb_lock_waits",
}
_TRX_CACHE_SECONDS = 0.11
"""The delay before reading innodb_trx.

It refreshes only after 0.1 s without a read, so only one detector runs at a time.
"""
ACCESS_DENIED_CODES = (
    ER_DBACCESS_DENIED_ERROR,
    ER_KILL_DENIED_ERROR,
    ER_TABLEACCESS_DENIED_ERROR,
    ER_SPECIFIC_ACCESS_DENIED_ERROR,
)
"""The errors for an account that may not read the lock waits, or interrupt another account's statement."""
_DETECTOR_SETTINGS = {"wait_timeout": "3"}
"""Makes the server disconnect a stalled detector, which releases its lock."""

ConnectionId = tuple[str, int]


class LockWait(NamedTuple):
    waiter: ConnectionId
    holder: ConnectionId
    start_time: str
    statement: str


def build_transaction_tag(cluster: str, connections: Iterable[ServerConnection]) -> str:
    """Return the SQL comment that identifies `connections` as one transaction of `cluster`."""
    return f"/* {cluster} {' '.join(f'{c.datanode}={c.id}' for c in connections)} */ "


def can_read_lock_waits(pool: ConnectionPool, datanode: str) -> bool:
    try:
        for table in (_LOCK_WAIT_TABLES[pool.server_properties.flavor.is_mariadb], "information_schema.innodb_trx"):
            pool.execute(datanode, f"SELECT COUNT(*) FROM {table} t")
    except Error as error:
        if get_error_code(error) not in ACCESS_DENIED_CODES:
            raise
        return False
    return pool.server_properties.flavor.is_mariadb or bool(pool.execute(datanode, "SELECT @@performance_schema").value)


def resolve_deadlocks(pool: ConnectionPool) -> None:
    """Interrupt one transaction of each cycle. Its router rolls it back and reports 1213."""
    lock_name = f"{pool.placement.name}:deadlocks"
    for datanode in _get_reachable_datanodes(pool):
        try:
            with pool.use_auxiliary(datanode, _DETECTOR_SETTINGS) as connection:
                if acquire_named_lock(connection, lock_name, 0):
                    _kill_victims(pool)
                    release_named_lock(connection, lock_name)
                pool.apply_settings(connection, NO_SETTINGS)
            return
        except Error as error:
            if get_error_code(error) not in UNREACHABLE_CODES:
                raise
            pool.mark_unreachable(datanode)


def _get_reachable_datanodes(pool: ConnectionPool) -> list[str]:
    return sorted(set(pool.placement.datanodes) - pool.unreachable)


def _kill_victims(pool: ConnectionPool) -> None:
    cluster = pool.placement.name
    waits = _read_lock_waits(pool)
    # The servers are not read at one instant. A wait seen in two reads existed throughout the interval.
    if _select_victims(cluster, waits):
        for datanode, connection_id in _select_victims(cluster, waits & _read_lock_waits(pool)):
            pool.execute(datanode, pool.server_properties.flavor.build_kill_statement("QUERY", connection_id))


def _read_lock_waits(pool: ConnectionPool) -> set[LockWait]:
    waiting.sleep(_TRX_CACHE_SECONDS)
    query = (
        "SELECT r.trx_mysql_thread_id, b.trx_mysql_thread_id, r.trx_wait_started, CAST(r.trx_query AS BINARY)"
        f" FROM {_LOCK_WAIT_TABLES[pool.server_properties.flavor.is_mariadb]} w"
        " JOIN information_schema.innodb_trx r ON r.trx_id = w.requesting_trx_id AND r.trx_state = 'LOCK WAIT'"
        " JOIN information_schema.innodb_trx b ON b.trx_id = w.blocking_trx_id AND b.trx_lock_structs > 0"
    )
    waits: set[LockWait] = set()
    for datanode in _get_reachable_datanodes(pool):
        try:
            for waiter, holder, start_time, statement in pool.execute(datanode, query).rows:
                text = (statement or b"").decode(errors="replace")
                waits.add(LockWait((datanode, waiter), (datanode, holder), str(start_time), text))
        except Error as error:
            if get_error_code(error) not in UNREACHABLE_CODES:
                raise
            pool.mark_unreachable(datanode)
    return waits


def _select_victims(cluster: str, waits: set[LockWait]) -> list[ConnectionId]:
    """Return the waiting connections of one tagged transaction in each cycle: the one that started waiting last."""
    owner: dict[ConnectionId, ConnectionId] = {}
    for wait in waits:
        if tag := re.match(rf"\s*/\* {re.escape(cluster)} ((?:[\w-]+=\d+ )+)\*/", wait.statement):
            members = [(name, int(number)) for name, number in re.findall(r"([\w-]+)=(\d+)", tag[1])]
            owner |= dict.fromkeys(members, min(members))
    waits_by_owner: defaultdict[ConnectionId, list[LockWait]] = defaultdict(list)
    for wait in waits:
        waits_by_owner[owner.get(wait.waiter, wait.waiter)].append(wait)
    graph = {node: {owner.get(w.holder, w.holder) for w in edges} - {node} for node, edges in waits_by_owner.items()}
    victims: list[ConnectionId] = []
    while cycle := _find_cycle(graph):
        victim = max(
            cycle, key=lambda node: (node in owner, max(wait.start_time for wait in waits_by_owner[node]), node)
        )
        del graph[victim]
        if victim in owner:
            victims += {wait.waiter for wait in waits_by_owner[victim]}
    return victims


def _find_cycle(graph: dict[ConnectionId, set[ConnectionId]]) -> list[ConnectionId]:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []
