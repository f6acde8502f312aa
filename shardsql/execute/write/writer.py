"""Batched physical writes of known rows and of their global index entries."""

import re
from collections import defaultdict
from collections.abc import Sequence

from shardsql.cluster.pool import Settings
from shardsql.error_codes import ER_DUP_ENTRY
from shardsql.errors import Error, IntegrityError, get_error_code, get_error_message
from shardsql.execute.context import ExecutionContext
from shardsql.execute.global_indexes import route_entries
from shardsql.execute.physical_tables import (
    build_in_conditions,
    execute_sequentially,
    group_by_library,
    split_into_chunks,
)
from shardsql.execute.routed_statement import execute_broadcast
from shardsql.execute.write.row_batch import RowBatch
from shardsql.metadata.catalog import SHARD_KEY_COLUMN, GlobalIndex, Table, quote_ident, quote_idents
from shardsql.metadata.schema import Broadcast
from shardsql.transaction.branch import RowLocation
from shardsql.transport.result import Result

_Statement = tuple[str, str]
"""A (datanode, SQL) pair."""


class BatchWriter:
    """Collects statements for one table's libraries.

    Each datanode executes its own in the order that they were added.
    """

    def __init__(self, context: ExecutionContext, table: Table, overrides: Settings) -> None:
        self.context, self.table, self._overrides = context, table, overrides
        self._libraries = context.placement.get_libraries(table)
        self._statements: list[_Statement] = []
        self._barriers: list[int] = []
        self._index_by_sql: dict[str, GlobalIndex] = {}

    def __len__(self) -> int:
        return len(self._statements)

    def add_statement(self, library: int, verb: str, clauses: str, table: str | None = None) -> str:
        """Queue the statement `verb table clauses` for `library`, and return its SQL."""
        datanode, database = self._libraries[library]
        sql = f"{verb} {quote_ident(database)}.{quote_ident(table or self.table.name)} {clauses}"
        self._statements.append((datanode, sql))
        return sql

    def add_barrier(self) -> None:
        """Make all datanodes finish the statements queued so far before any starts a later one."""
        self._barriers.append(len(self._statements))

    def insert_rows(
        self, batch: RowBatch, locations: Sequence[RowLocation], verb: str = "INSERT INTO", suffix: str = ""
    ) -> None:
        """Queue the inserts of `batch` at `locations`, in order of library and part name.

        Rows of one part keep their order.
        """
        columns = batch.get_insert_columns()
        rows = list(map(",".join, zip(*columns.values(), strict=True))) or [""] * batch.row_count
        if self.table.split is None:
            self._add_inserts(
                [location.library for location in locations], rows, verb, list(columns), suffix, self.table.name
            )
            return
        groups = defaultdict(list)
        for location, part, row in zip(locations, batch.get_part_names(), rows, strict=True):
            groups[location.library, part].append(row)
        for (number, part), group in sorted(groups.items()):
            self._add_inserts([number] * len(group), group, verb, list(columns), suffix, part)

    def insert_entries(
        self,
        index: GlobalIndex,
        batch: RowBatch,
        locations: Sequence[RowLocation],
        rows: Sequence[int] | None = None,
        suffix: str = "",
    ) -> None:
        """Queue the inserts of the entries of `index` for `batch`, or only for the row indexes in `rows`."""
        row_indexes, numbers = self._route_entries(index, batch, rows)
        keys = list(map(",".join, zip(*map(batch.get_literals, index.columns), strict=True)))
        entries = [f"{keys[row_index]},{locations[row_index].shard_key}" for row_index in row_indexes]
        for sql in self._add_inserts(
            numbers, entries, "INSERT INTO", [*index.columns, SHARD_KEY_COLUMN], suffix, index.table
        ):
            self._index_by_sql[sql] = index

    def _add_inserts(
        self, numbers: list[int], rows: list[str], verb: str, columns: list[str], suffix: str, table: str
    ) -> list[str]:
        column_list = quote_idents(columns)
        if len(rows) == 1:
            return [self.add_statement(numbers[0], verb, f"({column_list}) VALUES ({rows[0]}) {suffix}", table)]
        return [
            self.add_statement(number, verb, f"({column_list}) VALUES ({'),('.join(chunk)}) {suffix}", table)
            for number, group in sorted(group_by_library(numbers, rows).items())
            for chunk in split_into_chunks(group)
        ]

    def delete_by_key(self, table: str, key: str, columns: Sequence[str], values: dict[int, list[str]]) -> None:
        """Queue the deletes of the rows whose unique `key` is in each library's `values`.

        Only the multi-table form of DELETE accepts FORCE INDEX, without which a small table could be scanned and fully
        locked.
        """
        for number, group in sorted(values.items()):
            target = f"{quote_ident(self._libraries[number].database)}.{quote_ident(table)}"
            for condition in build_in_conditions(columns, group):
                if len(group) == len(columns) == 1:
                    self.add_statement(number, "DELETE FROM", f"WHERE {condition}", table)
                else:
                    self.add_statement(
                        number, f"DELETE {target} FROM", f"FORCE INDEX ({quote_ident(key)}) WHERE {condition}", table
                    )

    def delete_entries(self, index: GlobalIndex, batch: RowBatch, rows: Sequence[int] | None = None) -> None:
        """Queue the deletes of the entries of `index` for `batch`, or only for the row indexes in `rows`."""
        row_indexes, numbers = self._route_entries(index, batch, rows)
        self.delete_by_key(
            index.table,
            "PRIMARY",
            index.columns,
            group_by_library(numbers, batch.format_in_list(index.columns, row_indexes)),
        )

    def _route_entries(
        self, index: GlobalIndex, batch: RowBatch, rows: Sequence[int] | None
    ) -> tuple[Sequence[int], list[int]]:
        """Return the rows that have an entry in `index`, and each entry's library.

        A key that contains NULL has no entry.
        """
        row_indexes, index_table = (
            batch.get_non_null_rows(index.columns, rows),
            self.context.placement.tables[index.table],
        )
        keys = [batch.get_keys(column.name) for column in index_table.routing_columns]
        if row_indexes != range(batch.row_count):
            keys = [[values[row_index] for row_index in row_indexes] for values in keys]
        return row_indexes, route_entries(self.context, index_table, keys, len(row_indexes))

    def flush(self, concurrent: bool = True) -> list[Result]:
        """Execute the queued statements, and return their results in order.

        Unless `concurrent`, one datanode at a time.
        """
        statements, barriers = self._statements, self._barriers
        self._statements, self._barriers = [], []
        if not statements:
            return []
        if isinstance(self.table.layout, Broadcast):
            return execute_broadcast(self.context, [sql for _, sql in statements], self._overrides)
        self.context.library_count += len(statements)
        try:
            if len(statements) == 1:
                return [self.context.dispatcher.execute_single(*statements[0], writes=True, overrides=self._overrides)]
            return [*self._execute_round(group, concurrent) for group in _split_into_rounds(statements, barriers)]
        except IntegrityError as error:
            raise self._translate_index_error(error) from None

    def _execute_round(self, statements: list[_Statement], concurrent: bool) -> list[Result]:
        batches = defaultdict(list)
        for datanode, sql in statements:
            batches[datanode].append(sql)
        if concurrent:
            results = self.context.dispatcher.execute_batches(batches, writes=True, overrides=self._overrides)
        else:
            results = execute_sequentially(self.context, batches, writes=True, overrides=self._overrides)
        ordered = {datanode: iter(datanode_results) for datanode, datanode_results in results.items()}
        return [next(ordered[datanode]) for datanode, _ in statements]

    def _translate_index_error(self, error: IntegrityError) -> Error:
        """Rewrite a duplicate key error from a global index table so that it names the user's unique key."""
        index = self._index_by_sql.get(self.context.statement.failed_sql or "")
        if index is not None and get_error_code(error) == ER_DUP_ENTRY:
            key = (
                f"{self.table.name}.{index.key}"
                if self.context.cluster.server_properties.flavor.qualifies_key_names
                else index.key
            )
            error.args = (ER_DUP_ENTRY, re.sub(r"'[^']*'$", lambda _: f"'{key}'", get_error_message(error)))
        return error


def _split_into_rounds(statements: list[_Statement], barriers: list[int]) -> list[list[_Statement]]:
    """Split `statements` into round trips at `barriers`, except where both sides of a barrier are for one datanode."""
    rounds: list[list[_Statement]] = [[]]
    for start, end in zip([0, *barriers], [*barriers, len(statements)], strict=True):
        segment = statements[start:end]
        if segment and rounds[-1] and len({datanode for datanode, _ in (*rounds[-1], *segment)}) > 1:
            rounds.append([])
        rounds[-1] += segment
    return rounds
