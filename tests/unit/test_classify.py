"""Statement classification and redaction, which need no server."""

import pytest

from shardsql.sql.classify import get_verb
from shardsql.sql.lexer import get_lexer


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select 1", "SELECT"),
        (" (SELECT 1)", "("),
        ("/* a\nb */ -- c\n# d\ncall p()", "CALL"),
        ("SELECTED", "SELECTED"),
        ("-- SELECT", ""),
        ("/* SELECT", ""),
        ("'SELECT'", ""),
        ("", ""),
    ],
)
def test_verb_is_the_first_keyword_outside_comments(sql: str, expected: str) -> None:
    assert get_verb(sql) == expected


@pytest.mark.parametrize(
    ("sql", "sql_mode", "expected"),
    [
        ("SELECT `a#` FROM t WHERE a = 'x' AND b IN (1, 2) -- note", "", "SELECT `a#` FROM t WHERE a = ? AND b IN ?"),
        ('SELECT "a", .5, 0b101 /* unclosed', "", "SELECT ?, ?, ?"),
        ('SELECT "a", \'unclosed', "ANSI_QUOTES", 'SELECT "a", ?'),
    ],
)
def test_redaction_removes_literals_and_comments(sql: str, sql_mode: str, expected: str) -> None:
    assert get_lexer(sql_mode).redact_statement(sql) == expected
