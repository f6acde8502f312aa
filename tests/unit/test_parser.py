"""The parser's trees, offsets and errors. These tests need no server, and pass with or without sqlglot[c]."""

import pytest
import sqlglot

from shardsql.sql import ast as s
from shardsql.sql.expression_parser import MAX_NESTING, NestingDepthError
from shardsql.sql.lexer import get_lexer
from shardsql.sql.statement_parser import StatementParser
from shardsql.sql.token_stream import ParseError, TokenStream


def parse_statement(sql, sql_mode=""):
    return StatementParser(sql, get_lexer(sql_mode)).read_statement()


def get_source(sql, node):
    return sql[node.start : node.end]


def format_tree(sql, node):
    """Return a leaf's source text, or the node's operator or class name followed by its children."""
    children = [format_tree(sql, child) for child in node.iter_children()]
    label = getattr(node, "operator", type(node).__name__)
    return f"{label}[{', '.join(children)}]" if children else get_source(sql, node)


def format_condition(condition, sql_mode=""):
    sql = f"SELECT 1 FROM t WHERE {condition}"
    return format_tree(sql, parse_statement(sql, sql_mode).where)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("a = 1", "=[a, 1]"),
        ("t.a <=> -1", "<=>[t.a, -1]"),
        ("a >= - 1", "GenericExpression[a, 1]"),
        ("+a < 'x' 'y'", "<[a, 'x' 'y']"),
        ("a != 1", "GenericExpression[a, 1]"),
        ("a IN (1, 2)", "In[a, Row[1, 2]]"),
        ("(a, b) IN ((1, 2))", "In[Row[a, b], Row[Row[1, 2]]]"),
        ("a NOT IN (1)", "GenericExpression[a, Row[1]]"),
        ("a BETWEEN 1 AND 2", "Between[a, 1, 2]"),
        ("a NOT BETWEEN 1 AND 2", "GenericExpression[a, 1, 2]"),
        ("a IS NOT NULL", "GenericExpression[a]"),
        ("a NOT LIKE 'x' ESCAPE '!'", "GenericExpression[a, 'x']"),
        ("a SOUNDS LIKE b", "GenericExpression[a, b]"),
        ("1 MEMBER OF (a)", "GenericExpression[1, a]"),
        ("a << 1 > b DIV 2", "GenericExpression[a, 1, b, 2]"),
        ("a = b COLLATE utf8mb4_bin", "GenericExpression[a, b, utf8mb4_bin]"),
        ("a->>'$.b' = 1", "=[GenericExpression[a], 1]"),
        ("POSITION(a IN b) = 1", "=[Call[a, b], 1]"),
        ("CAST(a * b AT TIME ZONE 'UTC' AS DATETIME)", "Call[GenericExpression[a, b]]"),
        ("CASE a WHEN 1 THEN b ELSE c END", "GenericExpression[a, 1, b, c]"),
        ("a < b + INTERVAL 1 DAY", "GenericExpression[a, b, GenericExpression[1]]"),
        ("(@v := a + 1)", "Variable[GenericExpression[a, 1]]"),
        ("qualify = glob", "=[qualify, glob]"),
    ],
)
def test_expression_tree(condition, expected):
    assert format_condition(condition) == expected


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("a OR b AND c", "OR[a, AND[b, c]]"),
        ("(a OR b) AND c", "AND[OR[a, b], c]"),
        ("a && b AND c || d", "OR[AND[a, b, c], d]"),
        ("a XOR b AND c = 1", "GenericExpression[a, b, c, 1]"),
        ("a XOR b OR c", "OR[GenericExpression[a, b], c]"),
        ("NOT a = 1 AND b = 2", "AND[GenericExpression[a, 1], =[b, 2]]"),
        ("a BETWEEN 1 AND 2 AND b", "AND[Between[a, 1, 2], b]"),
        ("a = 1 + 2", "GenericExpression[a, 1, 2]"),
        ("a = 1 = 0", "GenericExpression[a, 1, 0]"),
        ("a = 1 IS NULL", "GenericExpression[a, 1]"),
        ("a = 1 IN (0)", "GenericExpression[a, 1, Row[0]]"),
    ],
)
def test_operator_precedence(condition, expected):
    assert format_condition(condition) == expected


def test_pipes_as_concat_changes_precedence():
    assert format_condition("a = 1 || b") == "OR[=[a, 1], b]"
    assert format_condition("a = 1 || b", "PIPES_AS_CONCAT") == "GenericExpression[a, 1, b]"


def test_ansi_quotes_makes_double_quotes_delimit_identifiers():
    assert isinstance(parse_statement('SELECT "a"').items[0].expression, s.Literal)
    assert parse_statement('SELECT "a"', "ANSI_QUOTES").items[0].expression.name == "a"


def test_no_backslash_escapes_ends_a_string_after_a_backslash():
    assert format_condition(r"a = '\' OR b = '\'", "NO_BACKSLASH_ESCAPES") == r"OR[=[a, '\'], =[b, '\']]"
    assert format_condition(r"a = '\' OR b = \''") == r"=[a, '\' OR b = \'']"


def test_sql_mode_does_not_affect_other_users_of_sqlglot():
    parse_statement('SELECT "a"', "ANSI_QUOTES")
    assert sqlglot.transpile('SELECT "a" ORDER BY 1', read="mysql") == ["SELECT 'a' ORDER BY 1"]


def test_comments_and_hints_are_not_tokens():
    assert TokenStream("SELECT /*+ BKA(t) */ a -- b\n# c\n;", get_lexer("")).get_identifiers() == {"select", "a"}


def test_predicate_spans_include_parentheses_and_unary_operators():
    predicates = ["(a) = ('é')", "NOT b", "+c < 2", "d IS NOT NULL", "e LIKE 'x' ESCAPE '!'", "1 MEMBER OF (f)"]
    sql = "SELECT 1 FROM t WHERE " + " /* ü */ AND\n".join(predicates)
    assert [get_source(sql, node) for node in parse_statement(sql).where.operands] == predicates


def test_expressions_with_the_same_operators_have_their_own_operands():
    assert format_condition("a = 1 AND (bb = 22 AND c = 3)") == "AND[=[a, 1], AND[=[bb, 22], =[c, 3]]]"
    assert format_condition("bb = 22 AND a") == "AND[=[bb, 22], a]"


def test_long_operator_chain():
    sql = "SELECT 1 FROM t WHERE " + " OR ".join(f"a = {value}" for value in range(1500))
    assert [get_source(sql, node.right) for node in parse_statement(sql).where.operands] == list(map(str, range(1500)))


def test_select_clauses():
    sql = "SELECT DISTINCT a x FROM d.t LEFT JOIN u USING (k) GROUP BY a HAVING b ORDER BY a DESC LIMIT 2, 3 FOR UPDATE"
    select = parse_statement(sql)
    assert (select.distinct, select.items[0].alias, select.lock.exclusive) == (True, "x", True)
    assert (select.source.kind, select.source.using, select.source.left.table.database) == ("LEFT", ("k",), "d")
    clauses = (*select.group, select.having, *select.order, select.limit.offset, select.limit.count)
    assert [get_source(sql, node) for node in clauses] == ["a", "b", "a DESC", "2", "3"]


def test_union_with_cte():
    query = parse_statement("WITH c AS (SELECT 1) SELECT * FROM c UNION ALL (SELECT 2) ORDER BY 1")
    assert (type(query), query.ctes[0].name, len(query.operands), len(query.order)) == (s.Compound, "c", 2, 1)


def test_insert_clauses():
    sql = "INSERT IGNORE INTO t (a, b) VALUES (1, (2)), (3, 4 + 5) ON DUPLICATE KEY UPDATE b = VALUES(b)"
    insert = parse_statement(sql)
    assert (insert.ignore, insert.columns, insert.assignments[0].column.name) == (True, ("a", "b"), "b")
    assert [[get_source(sql, item) for item in row.items] for row in insert.rows] == [["1", "(2)"], ["3", "4 + 5"]]


def test_update_clauses():
    sql = "UPDATE t SET a = b = 1, c = 2 WHERE d LIMIT 1"
    assert [format_tree(sql, item.value) for item in parse_statement(sql).assignments] == ["=[b, 1]", "2"]


@pytest.mark.parametrize("sql", ["DELETE t FROM t JOIN u ON t.a = u.a", "DELETE FROM t.* USING t, u"])
def test_multi_table_delete_targets(sql):
    assert [target.name for target in parse_statement(sql).targets] == ["t"]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT 'a", "a quote or a comment is not closed"),
        ("SELECT 1 +", "near ''"),
        ("SELECT (1 +) FROM t", "near ') FROM t'"),
        ("SELECT a IN 1", "near '1'"),
        ("SELECT a LIKE b ESCAPE 1", "near '1'"),
        ("SELECT 1; SELECT 2", "near '; SELECT 2'"),
        ("SELECT 1 LIMIT a", "near 'a'"),
    ],
)
def test_syntax_error_message(sql, expected):
    with pytest.raises(ParseError) as raised:
        parse_statement(sql)
    assert str(raised.value) == expected


def test_nesting_limit():
    assert format_condition("(" * MAX_NESTING + "a" + ")" * MAX_NESTING) == "a"
    for condition in ("(" * (MAX_NESTING + 1) + "a" + ")" * (MAX_NESTING + 1), "NOT " * 5000 + "a"):
        with pytest.raises(NestingDepthError):
            format_condition(condition)
