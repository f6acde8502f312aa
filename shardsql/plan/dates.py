"""Handling of stored dates that sql_mode treats as invalid, such as 2024-00-00 and 2024-02-31.

A table returns them unchanged, but a UNION or a temporary table converts them to zeros. A relaxed sql_mode prevents
that, and may be used wherever it does not change the statement's own result.
"""

import calendar
import re

from shardsql.plan.scopes import Scopes
from shardsql.sql import ast as s
from shardsql.sql.templates import ParameterizedSql

_VALIDATED_KINDS = ("date", "datetime")
_TEMPORAL_KINDS = (*_VALIDATED_KINDS, "timestamp", "time")
_DATE_FUNCTION = re.compile(r"(?!FROM_|MAKE|SEC_)\w*(DATE|TIME|DAY|WEEK|MONTH|QUARTER|YEAR|EXTRACT|_TZ|TO_SECONDS)")
_DATE_CAST = re.compile(r"(?i)\bDATE(?:TIME)?\s*(?:\(\s*\d\s*\)\s*)?\)$")
_INTERVAL = re.compile(r"(?i)INTERVAL\b")
_INVALID_DATE = re.compile(r"-(?:00-\d\d|\d\d-00|0?2-(?:3[01]|(29))|(?:0?[469]|11)-31)(?!\d)")


def has_invalid_date(text: str) -> bool:
    """Return whether `text` may contain an invalid date."""
    for match in _INVALID_DATE.finditer(text):
        year = text[max(match.start() - 4, 0) : match.start()]
        if not (match[1] and year.isdecimal() and calendar.isleap(int(year))):
            return True
    return False


def can_relax_date_mode(scopes: Scopes, text: ParameterizedSql) -> bool:
    """Return whether the statement reads date columns and converts no other values to dates."""
    column_types = (
        column.type for source in scopes.sources.values() if source.table for column in source.table.columns
    )
    if not any(column.kind in _VALIDATED_KINDS for column in column_types):
        return False
    for node in scopes.statement.walk():
        if isinstance(node, s.Call) and node.name == "STR_TO_DATE":
            return False
        for part in (part for operand in _get_date_operands(node, text.sql) for part in operand.walk()):
            column = scopes.get_type(scopes.refs[part]) if part in scopes.refs else None
            if isinstance(part, s.Column | s.Variable) and not (column and column.kind in _TEMPORAL_KINDS):
                return False
    return True


def _get_date_operands(node: s.Node, sql: str) -> list[s.Node]:
    """Return the operands that `node` interprets as dates."""
    if not isinstance(node, s.Call | s.GenericExpression):
        return []
    operands = list(node.iter_children())
    values = [operand for operand in operands if not _INTERVAL.match(sql, operand.start)]
    if isinstance(node, s.GenericExpression):
        return values if values != operands else []
    is_date_cast = node.name in ("CAST", "CONVERT") and _DATE_CAST.search(sql, node.start, node.end)
    return values if is_date_cast or _DATE_FUNCTION.match(node.name) else []
