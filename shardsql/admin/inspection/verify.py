"""Checks that the datanodes' tables and rows match the placement. Each table is read in one cluster-wide snapshot."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardsql.admin.exclusive_access import acquire_cluster_lock
from shardsql.admin.inspection.definition_diff import format_difference, normalize_definition
from shardsql.admin.inspection.shard_checker import ShardChecker
from shardsql.admin.preconditions import check_no_interrupted_move
from shardsql.cluster.cluster import Cluster
from shardsql.codec.json_rows import EncodedValue
from shardsql.ddl.steps import build_physical_definition, rename_checks
from shardsql.error_codes import MISSING_OBJECT_CODES
from shardsql.errors import Error, get_error_code
from shardsql.metadata.catalog import SHARD_KEY_COLUMN, Column, GlobalIndex, Table, quote_ident
from shardsql.metadata.placement import Library, Shard
from shardsql.relocation import bulk_io
from shardsql.relocation.connections import AdminConnections
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Row

Columns = list[Sequence[EncodedValue]]


class Problem(NamedTuple):
    """An inconsistency that verification found in one table."""

    kind: Literal["definition", "misplaced", "index", "copy"]
    table: str
    text: str

    @property
    def repairable(self) -> bool:
        return self.kind in ("misplaced", "index")


@dataclass
class VerificationReport:
    table_count: int = 0
    row_count: int = 0
    problems: list[Problem] = field(default_factory=list)


def verify_cluster(cluster: Cluster, on_table: Callable[[str], None] = lambda _: None) -> VerificationReport:
    """Check every table, calling `on_table` with its name first.

    DDL and moves are blocked meanwhile; reads and writes are not.
    """
    with acquire_cluster_lock(cluster), closing(AdminConnections(cluster)) as connections:
        placement, report = cluster.placement, VerificationReport()
        check_no_interrupted_move(placement)
        for table in (table for table in placement.tables.values() if not table.owner):
            on_table(table.name)
            with connections.open_snapshot(placement.datanodes) as readers:
                verifier = _TableVerifier(cluster, readers)
                report.problems += verifier.find_problems(table)
            report.table_count += 1
            report.row_count += verifier.row_count
        return report


class _TableVerifier:
    def __init__(self, cluster: Cluster, readers: Mapping[str, ServerConnection]) -> None:
        self._placement = cluster.placement
        self._checker = ShardChecker(cluster, cluster.placement, lambda datanode: nullcontext(readers[datanode]))
        self._locator = self._checker.locator
        self.row_count = 0

    def find_problems(self, table: Table) -> list[Problem]:
        tables = [table, *(self._placement.tables[index.table] for index in table.indexes)]
        if problems := [
            Problem("definition", table.name, text) for member in tables for text in self._check_definitions(member)
        ]:
            return problems
        if table.rule is None:
            return list(self._check_copies(table))
        problems = [Problem("misplaced", table.name, text) for text in self._check_row_placement(table)]
        for index in table.indexes:
            problems += [Problem("index", table.name, text) for text in self._check_global_index(table, index)]
        return problems

    def _check_definitions(self, table: Table) -> Iterator[str]:
        """Yield a message for each shard whose definition differs from the catalog's.

        The shards of a global index are compared with the first.
        """
        expected = None if table.owner else normalize_definition(build_physical_definition(self._placement, table))
        for shard in self._placement.get_shards(table):
            library, name = shard.library, shard.table
            try:
                create_sql, triggers = self._checker.read_definition(shard)
            except Error as error:
                if get_error_code(error) not in MISSING_OBJECT_CODES:
                    raise
                yield f"{name} is missing from {_format_library(library)}"
                continue
            actual = normalize_definition(rename_checks(create_sql, name, table.name))
            expected = expected or actual
            if actual != expected:
                yield f"{name} in {_format_library(library)} {format_difference(actual, expected)}"
            if mismatched := set(triggers) ^ {trigger for trigger, _ in table.triggers}:
                yield f"{name} in {_format_library(library)} differs in the triggers {', '.join(sorted(mismatched))}"

    def _check_copies(self, table: Table) -> Iterator[Problem]:
        shards = self._placement.get_shards(table)
        expected, mismatched = self._checker.compare_copies(table, shards)
        self.row_count += expected.row_count
        for shard, actual in mismatched.items():
            counts = f"{actual.row_count} rows, against {expected.row_count} on {shards[0].datanode}"
            yield Problem("copy", table.name, f"the copy of {table.name} on {shard.datanode} differs: {counts}")

    def _check_row_placement(self, table: Table) -> Iterator[str]:
        parent_key = table.parent_foreign_key
        if parent_key and (table.orphaned or parent_key.parent not in self._placement.tables):
            return
        for shard in self._placement.get_shards(table):
            if parent_key:
                row_count, misplaced_count = self._checker.count_misplaced_children(table, shard)
            else:
                counts = self._checker.count_rows_by_target(table, shard)
                row_count, misplaced_count = counts.total(), counts.total() - counts[shard]
            self.row_count += row_count
            if misplaced_count:
                location = f"{shard.table} in {_format_library(shard.library)}"
                yield f"{misplaced_count} of the rows of {location} belong elsewhere"

    def _check_global_index(self, table: Table, index: GlobalIndex) -> Iterator[str]:
        """Yield a message if `index` disagrees with the rows of `table`, or has misplaced entries.

        The (key, library) pairs of the two are compared by sums of hashes, which take constant memory.
        """
        index_table = self._placement.tables[index.table]
        key, totals = index_table.columns[:-1], Counter[str]()
        not_null = " AND ".join(f"{quote_ident(column.name)} IS NOT NULL" for column in key)
        for library_number in range(len(self._placement.get_libraries(table))):
            for columns in self._read_columns(self._placement.get_library_shards(table, library_number), key, not_null):
                totals["rows"] += len(columns[0])
                totals["hashes"] += self._sum_entry_hashes(key, columns, [library_number] * len(columns[0]))
            for columns in self._read_columns(
                self._placement.get_library_shards(index_table, library_number), index_table.columns
            ):
                count, key_values = (
                    len(columns[0]),
                    [columns[index_table.get_position(key_column.name)] for key_column in index_table.routing_columns],
                )
                row_libraries = self._locator.route_shard_keys(
                    table, columns[index_table.get_position(SHARD_KEY_COLUMN)]
                )
                totals["entries"] += count
                totals["hashes"] -= self._sum_entry_hashes(key, columns, row_libraries)
                totals["misplaced"] += count - self._locator.get_libraries(
                    index_table, key_values, count, _find_no_rows
                ).count(library_number)
        label = f"the global index for {table.name}'s key {index.key}"
        if totals["hashes"]:
            yield f"{label} disagrees with the table: {totals['entries']} entries for {totals['rows']} rows"
        if totals["misplaced"]:
            yield f"{totals['misplaced']} of the entries in {label} are in the wrong library"

    def _sum_entry_hashes(self, key: Sequence[Column], columns: Columns, libraries: Sequence[int]) -> int:
        normal_forms = [
            self._locator.normalize_keys(column.type, values) for column, values in zip(key, columns, strict=False)
        ]
        return sum(hash(repr(entry)) for entry in zip(*normal_forms, libraries, strict=True))

    def _read_columns(
        self, shards: Sequence[Shard], columns: Sequence[Column], where: str = "TRUE"
    ) -> Iterator[Columns]:
        for shard in shards:
            for block in self._checker.read_rows(shard, bulk_io.build_encoded_columns(columns), where):
                yield list(zip(*block, strict=True))


def _find_no_rows(*_: str) -> list[Row]:
    return []


def _format_library(library: Library) -> str:
    return f"{library.database} on {library.datanode}"
