"""The ids that an INSERT reports: `lastrowid` in its reply, and the session's LAST_INSERT_ID().

Each way of executing an INSERT describes its rows with an InsertIds. Only `report_insert_ids` sets the two values.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shardsql.execute.context import ExecutionContext
from shardsql.transport.result import Result


class InsertIds(NamedTuple):
    """The ids of the rows that a statement, or a part of one, wrote. As in the protocol, 0 means none."""

    first_generated: int = 0
    """The first generated id of a row that was inserted."""
    last_row: int = 0
    """The id of the last row, even if explicit or its row was updated. It matters only if none was generated."""
    has_gaps: bool = False
    """Whether the generated ids are not consecutive, although the client expects them to be."""


class InsertOutcome(NamedTuple):
    """The result of a part of an INSERT, whose `ids` have not been reported yet."""

    result: Result
    ids: InsertIds


def merge_insert_ids(parts: Sequence[InsertIds]) -> InsertIds:
    """Merge the ids of the `parts` of one upsert, which are in row order. A part that changed no row has no ids."""
    return InsertIds(
        next((part.first_generated for part in parts if part.first_generated), 0),
        next((part.last_row for part in reversed(parts) if part.last_row), 0),
    )


def report_insert_ids(context: ExecutionContext, result: Result, ids: InsertIds) -> Result:
    """Set LAST_INSERT_ID() and the `lastrowid` of `result` from `ids` as one server would, and return `result`.

    `lastrowid` is the first generated id, or else the last row's id. Only a generated id changes LAST_INSERT_ID().
    """
    if ids.first_generated:
        context.variables.counters["last_insert_id"] = ids.first_generated
    if result.metadata is None:  # The reply to RETURNING has no insert id.
        # A client that derives the other ids from the first must get 0 rather than derive wrong ones.
        result.lastrowid = 0 if ids.has_gaps else (ids.first_generated or ids.last_row) % 2**64
    return result
