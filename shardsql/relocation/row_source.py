"""The input of a copy: rows that one connection reads, from a datanode or from a server outside the cluster."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from shardsql.relocation import bulk_io
from shardsql.relocation.row_locator import RowFinder
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Row

_MERGED_BLOCK_ROWS = 1000


@dataclass(frozen=True)
class RowSource:
    """The rows of `tables` that match `condition`. `connection` must have `bulk_io.COPY_SETTINGS`."""

    connection: ServerConnection
    tables: Sequence[str]
    """Table expressions with the same columns. Each may have an alias, index hints and joins."""
    condition: str = "TRUE"
    lock_clause: str = ""
    parent_finders: Sequence[RowFinder] = ()
    """For each of `tables`, the function that finds its rows' parents. Needed only if shard keys are looked up."""
    merges_blocks: bool = False
    """Whether to merge small blocks, so that parents need fewer lookups. All `parent_finders` must be equivalent."""

    def read_blocks(self, expressions: Sequence[str]) -> Iterator[tuple[list[Row], RowFinder]]:
        """Yield non-empty blocks of the values of `expressions`, each with the function that finds its parents."""
        select_list = ", ".join(expressions)
        selects = [
            f"SELECT {select_list} FROM {table} WHERE {self.condition} {self.lock_clause}" for table in self.tables
        ]
        blocks = bulk_io.stream_queries(self.connection, selects)
        for index, block in _merge_small_blocks(blocks) if self.merges_blocks else blocks:
            yield block, self.parent_finders[index] if self.parent_finders else _reject_parent_lookup


def _reject_parent_lookup(table: str, _select_list: str, _condition: str) -> Iterable[Row]:
    raise ValueError(f"rows of {table} must be looked up, but the RowSource has no parent_finders")


def _merge_small_blocks(blocks: Iterable[tuple[int, list[Row]]]) -> Iterator[tuple[int, list[Row]]]:
    """Concatenate small `blocks`, discarding the index of their source."""
    pending: list[Row] = []
    for _, block in blocks:
        pending += block
        if (
            len(pending) >= _MERGED_BLOCK_ROWS
            or len(block) > _MERGED_BLOCK_ROWS // 10
            or len(block[0][0] or b"") > 2**16
        ):
            yield 0, pending
            pending = []
    if pending:
        yield 0, pending
