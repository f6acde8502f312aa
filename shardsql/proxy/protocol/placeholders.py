"""Classifying each `?` of a prepared statement.

Its value is sent as a literal, whose meaning depends on its position.
"""

from typing import Literal

from shardsql.sql.lexer import Lexer
from shardsql.sql.token_list import TokenList

PlaceholderRole = Literal["value", "count", "sort key", "operand"]
"""The syntactic role of a placeholder.

A value is stored in or compared with a column, so a plain literal is enough and the router can decode it. A count
follows LIMIT or OFFSET, and must be a bare number. As a sort key, a bare number would be an ordinal. An operand is
anything else; a date there must keep its type.
"""

_VALUE_PREFIXES = ("=", "<", ">", "<=", ">=", "<>", "!=", "<=>", "BETWEEN", "AND")
_ARITHMETIC = ("+", "-", "*", "/", "%", "DIV", "MOD")


def classify_placeholders(sql: str, offsets: list[int], lexer: Lexer, mariadb: bool) -> list[PlaceholderRole]:
    """Return the role of the placeholder at each of `offsets` in `sql`."""
    if not offsets:
        return []
    tokens = TokenList(sql, lexer)
    sort_keys = set() if mariadb else _find_sort_keys(tokens)  # MariaDB also treats such a parameter as an ordinal.
    roles: dict[int, PlaceholderRole] = {}
    lists, after_row, previous = [""], False, ""  # IN, VALUES or "" for each open parenthesis.
    for i, token in enumerate(tokens):
        list_kind = previous in ("(", ",") and lists[-1]
        if token.keyword == "(":
            kind = "VALUES" if previous == "VALUE" or (previous == "," and after_row) else list_kind or previous
            lists.append(kind if kind in ("IN", "VALUES") and tokens[i + 1].keyword not in ("SELECT", "WITH") else "")
        if token.keyword != ",":
            after_row = token.keyword == ")" and len(lists) > 1 and lists.pop() == "VALUES"
        if token.keyword == "?":
            if previous in ("LIMIT", "OFFSET") or (previous == "," and tokens[i - 3].keyword == "LIMIT"):
                roles[token.start] = "count"
            elif i in sort_keys:
                roles[token.start] = "sort key"
            elif (list_kind or _is_compared(tokens, i)) and tokens[i + 1].keyword not in _ARITHMETIC:
                roles[token.start] = "value"
        previous = token.keyword
    return [roles.get(offset, "operand") for offset in offsets]


def _is_compared(tokens: TokenList, index: int) -> bool:
    """Return whether the placeholder at `index` is compared with or assigned to a column.

    A variable would take the literal's type.
    """
    return tokens[index - 1].keyword in _VALUE_PREFIXES and tokens[index - 2].keyword not in ("@", "@@")


def _find_sort_keys(tokens: TokenList) -> set[int]:
    """Return the index of the first token of each ORDER BY or GROUP BY item, after any opening parentheses."""
    keys = set()
    for by_index in (index for index, token in enumerate(tokens) if token.keyword == "BY"):
        for first, stop in tokens.iter_list_items(by_index + 1):
            keys.add(next((index for index in range(first, stop) if tokens[index].keyword != "("), first))
    return keys
