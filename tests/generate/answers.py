"""Result comparison that allows for strings that are equal under a collation."""

from collections import Counter

from tests.support import capture_outcome
from tests.support.compare import has_order_by

_COLLATION_FOLDING = str.maketrans("ABZáü", "abzau")


def find_difference(reference, sharded, sql, fold_text):
    """Run `sql` on both connections and describe how the results differ, or return None."""
    expected, actual = capture_outcome(reference, sql), capture_outcome(sharded, sql)
    if (expected.error, expected.columns) != (actual.error, actual.columns):
        return f"expected {expected.message or expected.columns}, got {actual.message or actual.columns}"
    expected_rows, actual_rows = (
        Counter(_format_row(row, fold_text) for row in outcome.rows) for outcome in (expected, actual)
    )
    if expected_rows != actual_rows:
        return (
            f"missing {list((expected_rows - actual_rows).elements())[:4]},"
            f" extra {list((actual_rows - expected_rows).elements())[:4]}"
        )
    for left, right in zip(expected.rows, actual.rows, strict=True) if has_order_by(sql) else ():
        if _format_row(left, True) != _format_row(right, True):
            return f"out of order: expected {left}, got {right}"
    return None


def _format_row(row, fold_text):
    """Format `row` with each value's type and scale."""
    return repr([_normalize_value(value, fold_text) for value in row])


def _normalize_value(value, fold_text):
    if isinstance(value, float):
        return float(f"{value:.12g}") + 0.0
    return value.translate(_COLLATION_FOLDING).rstrip(" ") if fold_text and isinstance(value, str) else value
