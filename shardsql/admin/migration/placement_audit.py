"""Checks that rows written by another system are unique and in the shards that the rules expect, and repairs them."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import batched
from typing import Any

from shardsql.admin.inspection.shard_checker import ShardChecker
from shardsql.admin.migration.discovery import AdoptionProblem, ExistingTable
from shardsql.codec import json_rows
from shardsql.metadata.catalog import Key, Table, quote_ident
from shardsql.metadata.placement import Placement, Shard
from shardsql.relocation import bulk_io
from shardsql.relocation.connections import AdminConnections, flush_redo_logs

_ROWS_PER_DELETE = 500


class RowAuditor:
    """Audits existing tables against `placement`, the cluster's state after adoption. Nothing may write to them."""

    def __init__(self, connections: AdminConnections, placement: Placement) -> None:
        self._connections, self._placement = connections, placement
        self._checker = ShardChecker(connections.cluster, placement, connections.acquire)
        self.row_counts: Counter[str] = Counter()
        """The row count of each table at its last audit."""

    def find_problems(self, existing: ExistingTable) -> list[AdoptionProblem]:
        """Return the misplaced, orphaned and duplicate rows, or the differing copies, of the table `existing`."""
        table = self._placement.tables[existing.name]
        if table.rule is None:
            return list(self._check_copies(table, list(existing.shard_definitions)))
        misplaced = list(self._check_row_placement(table))
        # If no row is misplaced, a key can have duplicates only if it lacks a routing column.
        indexed = {index.key for index in table.indexes}
        keys = [key for key in table.unique_keys if all(key.columns) and (misplaced or key.name in indexed)]
        return misplaced + [*self._find_duplicates(table, key) for key in keys]

    def _check_copies(self, table: Table, shards: list[Shard]) -> Iterator[AdoptionProblem]:
        expected, mismatched = self._checker.compare_copies(table, shards)
        self.row_counts[table.name] = expected.row_count
        for shard, actual in mismatched.items():
            text = (
                f"the copy {shard} ({actual.row_count:,} rows) differs from {shards[0]} ({expected.row_count:,} rows)"
            )
            yield AdoptionProblem("copy", table.name, text, repairable=True)

    def _check_row_placement(self, table: Table) -> Iterator[AdoptionProblem]:
        # A row is moved by its key, and must not replace one that conflicts on a key that was not checked.
        movable = table.identity_columns is not None and all(all(key.columns) for key in table.unique_keys)
        self.row_counts[table.name] = 0
        for shard in self._placement.get_shards(table):
            target_counts = self._checker.count_rows_by_target(table, shard)
            self.row_counts[table.name] += target_counts.total()
            for target, count in target_counts.items():
                if target is None and table.parent_foreign_key:
                    text = f"{count:,} of the rows in {shard} have no parent in {table.parent_foreign_key.parent}"
                    yield AdoptionProblem("orphaned", table.name, text)
                elif target != shard:
                    note = "" if movable else "; only a table with plain unique keys can be repaired"
                    text = f"{count:,} of the rows in {shard} belong in {target}{note}"
                    yield AdoptionProblem("misplaced", table.name, text, movable)

    def _find_duplicates(self, table: Table, key: Key) -> Iterator[AdoptionProblem]:
        """Yield a problem for the values of `key` that occur in more than one row.

        The values are sorted in a temporary file, since they may not fit in memory.
        """
        shards = self._placement.get_shards(table)
        counts: Counter[tuple[tuple[int, ...], bool]] = Counter()
        examples = {}
        with closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE entries (form, written, digest, shard)")
            for shard_index, shard in enumerate(shards):
                database.executemany(
                    f"INSERT INTO entries VALUES (?, ?, ?, {shard_index})", self._iter_key_entries(table, key, shard)
                )
            query = (
                "SELECT GROUP_CONCAT(shard), COUNT(DISTINCT digest) = 1 AND COUNT(digest) = COUNT(*), MIN(written)"
                " FROM entries GROUP BY form HAVING COUNT(*) > 1"
            )
            for shard_indexes, identical, example in database.execute(query):
                group = tuple(sorted(map(int, shard_indexes.split(",")))), bool(identical)
                counts[group] += 1
                examples[group] = example
        for (shard_indexes, identical), count in counts.items():
            values = (
                f"{count:,} of the values of ({', '.join(key.columns)}), such as {examples[shard_indexes, identical]},"
            )
            shard_names = " and ".join(str(shards[shard_index]) for shard_index in shard_indexes)
            if not identical:
                yield AdoptionProblem("conflict", table.name, f"{values} are in different rows in {shard_names}")
            elif key.columns == table.identity_columns:
                yield AdoptionProblem(
                    "duplicated", table.name, f"{values} are in identical rows in {shard_names}", repairable=True
                )

    def _iter_key_entries(self, table: Table, key: Key, shard: Shard) -> Iterator[tuple[str, str, Any]]:
        """Yield, for each row of `shard`, its normalized key, its key as stored, and a digest of the whole row."""
        types = [table.get_column(name).type for name in key.columns]
        expressions = [
            f"LEFT({quote_ident(name)}, {prefix})" if prefix else quote_ident(name)
            for name, prefix in zip(key.columns, key.prefixes, strict=True)
        ]
        digest = f"SHA2({bulk_io.build_values_expression(bulk_io.get_stored_columns(table))}, 224)"
        not_null = " AND ".join(f"{quote_ident(name)} IS NOT NULL" for name in key.columns)
        for block in self._checker.read_rows(
            shard, [*map(json_rows.build_value_encoder, types, expressions, strict=True), digest], not_null
        ):
            normal_forms = self._connections.cluster.key_normalizer.normalize_rows(
                types, [tuple(row[:-1]) for row in block]
            )
            for form, row in zip(normal_forms, block, strict=True):
                yield repr(form), ", ".join(map(repr, row[:-1])), row[-1]

    def repair_table(self, name: str) -> None:
        """Move the misplaced rows of the table `name`, which must have no conflicts.

        A row is deleted only after its copy is durable. An interruption between the two leaves a duplicate, which the
        next repair fixes like any other: the misplaced row replaces the identical one.
        """
        table = self._placement.tables[name]
        shards, columns = self._placement.get_shards(table), bulk_io.get_stored_columns(table)
        identity = [table.get_column(name) for name in table.identity_columns or ()]
        expressions = [bulk_io.build_values_expression(columns), *bulk_io.build_encoded_columns(identity)]
        for shard in shards:
            for block, indexes in self._checker.locate_rows(table, shard, expressions):
                misplaced = defaultdict(list)
                for row, index in zip(block, indexes, strict=True):
                    if index is not None and shards[index] != shard:
                        misplaced[shards[index]].append(row[: len(expressions)])
                for target, group in misplaced.items():
                    with self._connections.acquire(target.datanode) as connection:
                        loader = bulk_io.BulkLoader(connection, columns, "REPLACE")
                        loader.add_rows(target.qualified_name, [row[0] for row in group])
                        loader.flush()
                flush_redo_logs(self._connections, {target.datanode for target in misplaced})
                keys = [row[1:] for group in misplaced.values() for row in group]
                with self._connections.acquire(shard.datanode) as connection:
                    for batch in batched(keys, _ROWS_PER_DELETE, strict=False):
                        connection.execute(
                            f"DELETE FROM {shard.qualified_name} WHERE {bulk_io.build_key_condition(identity, batch)}"
                        )
