"""The tokenizer, and the SET and SHOW parser that the session and the proxy share."""

import pytest

from shardsql.errors import ProgrammingError
from shardsql.sql import command_parser as commands
from shardsql.sql.lexer import get_lexer
from shardsql.sql.token_list import TokenList
from shardsql.sql.token_stream import ParseError, TokenStream
from shardsql.sql.tokenizer import tokenize_sql

LEXER = get_lexer("")


def parse_set(sql):
    tokens = TokenStream(sql, LEXER)
    tokens.expect("SET")
    return commands.parse_set(tokens)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("a<=>b->>'$'<<1;;", ["a", "<=>", "b", "->>", "'$'", "<", "<", "1"]),
        ("@a.b:=@@x.y,@`z`", ["@a.b", ":=", "@@", "x", ".", "y", ",", "@", "`z`"]),
        ("t.1e5+.5+1.e3+1a", ["t", ".", "1e5", "+", ".5", "+", "1.e3", "+", "1a"]),
        ("x'61' t.x'61' 'a''b'`c``d`", ["x'61'", "t", ".", "x", "'61'", "'a''b'", "`c``d`"]),
        ("1--1 -- a\r'\n/* ' */ {# b\n2", ["1", "-", "-", "1", "{", "2"]),
        ("a\xa0b", ["a\xa0b"]),
    ],
)
def test_token_boundaries(sql, expected):
    assert [sql[token.start : token.end] for token in tokenize_sql(sql, LEXER)] == expected


@pytest.mark.parametrize("sql", ["'a", "`a", "/* a", "a\x7f"])
def test_unclosed_text_and_control_characters_are_parse_errors(sql):
    with pytest.raises(ParseError):
        TokenStream(sql, LEXER)


@pytest.mark.parametrize("sql", ["'a", "1e0FROM", "@ a", "\\N", "$$", "{# #}", "a\xa0b", "😀", "@é.b", "1€", "1$"])
def test_token_list_rejects_ambiguous_text(sql):
    with pytest.raises(ProgrammingError, match="SQL syntax near"):
        TokenList(f"SELECT {sql}", LEXER)


def test_set_assignments():
    sql = "SET NAMES 'utf8' COLLATE DEFAULT, @A := f(1, 2), LOCAL `X` = ON, @@global.y = 1 + 2"
    names, user, *system = parse_set(sql).assignments
    assert names == commands.CharsetAssignment("utf8", None)
    assert user == commands.UserAssignment("@a", "f(1, 2)", "@A := f(1, 2)")
    assert [(item.scope, item.name, item.value_sql) for item in system] == [
        ("LOCAL", "x", "ON"),
        ("GLOBAL", "y", "1 + 2"),
    ]


def test_set_without_assignments():
    statement = parse_set("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY")
    assert statement == commands.SetTransaction("SESSION", commands.Characteristics("READ-COMMITTED", True, False))
    assert parse_set("SET PASSWORD = ''") == commands.SetOther("PASSWORD")


@pytest.mark.parametrize("sql", ["SET", "SET a", "SET @a =", "SET a = 1)", "SET 'a' = 1", "SET GLOBAL @@session.a = 1"])
def test_malformed_set_is_a_parse_error(sql):
    with pytest.raises(ParseError):
        parse_set(sql)


@pytest.mark.parametrize(
    ("sql", "subject", "databases"),
    [
        ("SHOW FULL TABLES FROM d WHERE a IN (b)", "TABLES", ["d"]),
        ("SHOW COLUMNS FROM t IN d", "COLUMNS", ["d"]),
        ("SHOW INDEX FROM e.where FROM d", "INDEX", ["d"]),
        ("SHOW TABLE STATUS", "TABLE STATUS", []),
        ("SHOW CREATE DATABASE IF NOT EXISTS d", "CREATE DATABASE", ["d"]),
        ("SHOW", "", []),
    ],
)
def test_show_subject_and_databases(sql, subject, databases):
    tokens = TokenStream(sql, LEXER)
    statement = commands.parse_show(tokens)
    assert statement.subject == subject
    assert [tokens.tokens[index].text for index in statement.database_indexes] == databases


def test_shown_database_is_replaced():
    tokens = TokenStream("SHOW TABLES FROM a WHERE tables_in_a = 'a';", LEXER)
    assert commands.replace_shown_database(tokens, "a", "b") == "SHOW TABLES FROM `b` WHERE `Tables_in_b` = 'a'"
