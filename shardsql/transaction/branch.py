"""Transaction branches, savepoints and row locations."""

from dataclasses import dataclass, field
from typing import NamedTuple

from shardsql.transport.connection import ServerConnection


class RowLocation(NamedTuple):
    """The library number of a row, and the shard key literal that maps to it."""

    library: int
    shard_key: str


@dataclass(slots=True, eq=False)
class Savepoint:
    """A savepoint. It is sent with the next statement to each datanode, so setting one costs no round trip."""

    name: str | None
    number: int

    def __str__(self) -> str:
        return f"s{self.number}"


@dataclass(slots=True, eq=False)
class Branch:
    """The part of a transaction that is on one datanode."""

    connection: ServerConnection
    xid: str | None
    """The XA id, or None on the first datanode, which uses a local transaction."""
    begin_statements: list[str]
    """The statements that start the branch and have not been sent yet."""
    has_writes: bool = False
    is_prepared: bool = False
    held_guards: set[int] = field(default_factory=set)
    savepoints: set[Savepoint] = field(default_factory=set)

    @property
    def rollback_sql(self) -> str:
        if self.xid is None:
            return "ROLLBACK"
        return f"XA ROLLBACK {self.xid}" if self.is_prepared else f"XA END {self.xid};XA ROLLBACK {self.xid}"
