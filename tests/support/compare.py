"""Compares shardsql's result for a statement with that of an unsharded reference server."""

import math
import re
from dataclasses import dataclass, field

import pymysql

from shardsql.errors import get_error_code

# Independent of shardsql's own tokenizer, so that one mistake cannot hide in both.
TOKEN_PATTERN = re.compile(
    r"""'(?:\\.|[^'\\])*' | "(?:\\.|[^"\\])*" | `[^`]*` | /\*.*?\*/ | (?:--\s|\#)[^\n]* | [\w.@$]+ | [()]""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Outcome:
    columns: list | None = None
    rows: list = field(default_factory=list)
    rowcount: int | None = None
    error: tuple | None = None
    """The exception's class and its MySQL number."""
    message: str = ""


def capture_outcome(connection, sql, params=None):
    """Execute `sql` and return its Outcome. Only database errors are caught."""
    try:
        with connection.cursor() as cursor:
            cursor.execute(sql, params)
            if cursor.description is None:
                return Outcome(rowcount=cursor.rowcount)
            names = [name for name, *_ in cursor.description]
            return Outcome(names, list(cursor.fetchall()), cursor.rowcount)
    except pymysql.Error as error:
        return Outcome(error=(type(error), get_error_code(error)), message=str(error))


def assert_same(reference, sharded, sql, params=None):
    """Run a statement on both connections, require the same outcome, and return it.

    The same error on both sides passes, so check `.error` where a mistyped statement would go unnoticed.
    """
    __tracebackhide__ = True
    expected, actual = capture_outcome(reference, sql, params), capture_outcome(sharded, sql, params)
    context = f"{sql}\nparameters: {params!r}\nreference: {expected.message or 'ok'}\nsharded: {actual.message or 'ok'}"
    assert actual.error == expected.error, context
    assert actual.columns == expected.columns, context
    expected_rows, actual_rows = (
        [tuple(map(StrictValue, row)) for row in (rows if has_order_by(sql) else sorted(rows, key=_get_sort_key))]
        for rows in (expected.rows, actual.rows)
    )
    assert actual_rows == expected_rows, context
    assert actual.rowcount == expected.rowcount, context
    return actual


def has_order_by(sql):
    """Return whether `sql` has an ORDER BY outside all parentheses."""
    depth = 0
    for token in TOKEN_PATTERN.findall(sql):
        depth += (token == "(") - (token == ")")
        if depth == 0 and token.upper() == "ORDER":
            return True
    return False


class StrictValue:
    """A value that equals only one of the same Python type and decimal scale. Floats may differ by summation order."""

    __hash__ = None

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return repr(self.value)

    def __eq__(self, other):
        if type(self.value) is type(other.value) is float:
            return math.isclose(self.value, other.value, rel_tol=1e-12)
        return type(self.value) is type(other.value) and repr(self) == repr(other)


def _get_sort_key(row):
    """Return a sort key for `row`. Floats come last, so rounding can't reorder rows that differ in other columns."""
    exact = ["" if isinstance(value, float) else repr(value) for value in row]
    return exact, [float(f"{value:.10g}") for value in row if isinstance(value, float)]
