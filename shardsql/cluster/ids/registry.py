"""The registry of each table's id generator."""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import assert_never

from shardsql.cluster.ids.base import IdGenerator, NewIds
from shardsql.cluster.ids.columns import get_generator_name, get_id_type
from shardsql.cluster.ids.counters import Counter, get_counter_datanodes
from shardsql.cluster.ids.segment import SegmentGenerator
from shardsql.cluster.ids.snowflake import SnowflakeGenerator
from shardsql.cluster.ids.ticket import TicketGenerator
from shardsql.cluster.ids.uuid7 import Uuid7Generator
from shardsql.cluster.pool import ConnectionPool
from shardsql.errors import Error
from shardsql.metadata.catalog import Table
from shardsql.metadata.schema import IdGeneratorName

_TABLES = ("counters", "workers")
_instances: weakref.WeakSet[IdRegistry] = weakref.WeakSet()


class IdRegistry:
    """Generates ids for tables that have an `id_column`.

    It uses only auxiliary connections, so a rollback frees no ids.
    """

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._generators: dict[tuple[int, IdGeneratorName], IdGenerator] = {}
        _instances.add(self)

    def generate_ids(
        self,
        table: Table,
        count: int,
        libraries: Sequence[int] | None = None,
        library_count: int = 1,
        sync: bool = False,
    ) -> NewIds:
        """Return `count` new ids for `table`, in increasing order.

        With `libraries`, each BIGINT segment id is the next free number that equals its entry modulo `library_count`.
        With `sync`, the ids also avoid those that other processes have inserted explicitly, at the cost of one read.
        """
        if count < 1:
            return ()
        id_generator = self._get_generator(table)
        # A new definition may have come with AUTO_INCREMENT = N.
        if sync or id_generator.definition_version != table.definition_version:
            id_generator.sync_with_counter()
            id_generator.definition_version = table.definition_version
        return id_generator.generate_ids(table, count, libraries, library_count)

    def record_explicit_id(self, table: Table, highest: int) -> None:
        """Advance past the explicit id `highest`, before it is written.

        An id too large for the column is ignored, because the server will reject it.
        """
        column = get_id_type(table)
        if column.kind == "integer" and 0 < highest <= column.bounds[1]:
            self._get_generator(table).advance_past(table, highest, expect_more=True)

    def raise_floor(self, table: Table, lowest: int) -> None:
        """Apply AUTO_INCREMENT = `lowest`. Other processes follow once they see the table's new definition version."""
        column = get_id_type(table)
        if column.kind == "integer" and lowest > 1:
            self._get_generator(table).advance_past(table, min(lowest - 1, column.bounds[1]), expect_more=False)

    def get_upper_bound(self, table: Table) -> int:
        """Return a number above every id that any process has generated or recorded for `table`."""
        return self._get_generator(table).get_upper_bound()

    def delete_counter(self, counter: int) -> None:
        """Delete the rows of a dropped table's `counter`.

        Any that remain are harmless, because counter numbers are not reused.
        """
        for key in list(self._generators):
            if key[0] == counter:
                self._generators.pop(key, None)
        placement = self._pool.placement
        sql = ";".join(f"DELETE FROM {placement.meta_database}.{name} WHERE counter = {counter}" for name in _TABLES)
        for datanode in get_counter_datanodes(placement):
            with suppress(Error):
                self._pool.execute(datanode, sql)

    def _get_generator(self, table: Table) -> IdGenerator:
        key = (table.counter_id, get_generator_name(table))
        return self._generators.get(key) or self._generators.setdefault(key, self._create_generator(table))

    def _create_generator(self, table: Table) -> IdGenerator:
        counter = Counter(self._pool, table.counter_id)
        id_generator: IdGenerator
        match name := get_generator_name(table):
            case "segment":
                id_generator = SegmentGenerator(counter)
            case "ticket":
                id_generator = TicketGenerator(counter)
            case "snowflake":
                id_generator = SnowflakeGenerator(counter)
            case "uuid":
                id_generator = Uuid7Generator()
            case _:
                assert_never(name)
        id_generator.definition_version = table.definition_version
        return id_generator


def _reset_after_fork() -> None:
    """Discard the generators in a forked child.

    Blocks and leases belong to the parent, as do locks that its other threads held.
    """
    for ids in _instances:
        ids._generators.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
