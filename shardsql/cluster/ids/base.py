"""The base class of the four id generators."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from shardsql.metadata.catalog import Table

NewIds = Sequence[int] | Sequence[str] | Sequence[bytes]


class IdGenerator(ABC):
    """One process's id generator for one table.

    The table is passed to each call, because ALTER can change its column.
    """

    definition_version: int
    """The version of the table definition under which ids were last generated."""

    @abstractmethod
    def generate_ids(self, table: Table, count: int, libraries: Sequence[int] | None, library_count: int) -> NewIds:
        """Return `count` new ids in increasing order."""
        ...

    @abstractmethod
    def sync_with_counter(self) -> None:
        """Advance past the explicit ids and floors that other processes have recorded."""

    @abstractmethod
    def advance_past(self, table: Table, highest: int, expect_more: bool) -> None:
        """Advance past every id up to `highest`. `expect_more` means that higher explicit ids are likely to follow."""

    @abstractmethod
    def get_upper_bound(self) -> int:
        """Return a number above every id that any process has generated or recorded."""
        ...
