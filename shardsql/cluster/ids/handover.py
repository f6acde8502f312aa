"""Transferring counters and leases when the datanodes that store them change."""

from collections.abc import Sequence
from itertools import batched

from shardsql.cluster.ids.counters import SEAL_ROW, get_counter_datanodes
from shardsql.cluster.pool import ConnectionPool
from shardsql.metadata.placement import Placement
from shardsql.transport.result import Row

_COLUMNS = {
    "counters": (("counter",), ("next_id", "explicit_id")),
    "workers": (("counter", "worker"), ("leased_until",)),
}
"""The key columns and value columns of each table. Values only increase, so the higher of two copies is current."""
_BATCH_SIZE = 1000


def transfer_counters(pool: ConnectionPool, old: Placement, new: Placement) -> None:
    """Copy the counters and leases to the datanodes that store them under `new`.

    Call this just before each attempt to publish `new` over `old`, once new datanodes are prepared. The old datanodes
    are sealed first, so a router that still has `old` can't allocate ids that the copies would miss.
    """
    if get_counter_datanodes(old) == get_counter_datanodes(new):
        return
    for datanode in get_counter_datanodes(old):
        _merge_rows(pool, datanode, "counters", [(SEAL_ROW, old.version + 1, 0)])
    for source in get_counter_datanodes(old):
        for table, (key, values) in _COLUMNS.items():
            select = (
                f"SELECT {', '.join(key + values)} FROM {old.meta_database}.{table} WHERE counter <>"
                f" {SEAL_ROW} FOR UPDATE"
            )
            rows = pool.execute(source, select).rows
            for target in get_counter_datanodes(new)[: 1 if table == "workers" else 2]:
                if target != source:
                    _merge_rows(pool, target, table, rows)


def _merge_rows(pool: ConnectionPool, datanode: str, table: str, rows: Sequence[Row]) -> None:
    key, values = _COLUMNS[table]
    updates = ", ".join(f"{name} = GREATEST({name}, VALUES({name}))" for name in values)
    for batch in batched(rows, _BATCH_SIZE, strict=False):
        tuples = ", ".join(f"({', '.join(map(str, row))})" for row in batch)
        pool.execute(
            datanode,
            f"INSERT INTO {pool.placement.meta_database}.{table} ({', '.join(key + values)}) VALUES {tuples}"
            f" ON DUPLICATE KEY UPDATE {updates}",
        )
