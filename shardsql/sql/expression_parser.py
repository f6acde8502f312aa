"""Expression parser. sqlglot parses the operators.

Operands are parsed here, because sqlglot rewrites function calls.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlglot.parsers.mysql import MySQLParser
from sqlglot.tokenizer_core import TokenType

from shardsql.sql import ast as s
from shardsql.sql.lexer import Lexer
from shardsql.sql.operators import ExpressionTemplate
from shardsql.sql.token_stream import ParseError, TokenStream
from shardsql.sql.tokenizer import QUOTED_TOKEN_TYPES, Token

MAX_NESTING = 32

_LOGICAL_OPERATORS = frozenset({*MySQLParser.DISJUNCTION, *MySQLParser.CONJUNCTION, TokenType.XOR})
_COMPARISON_OPERATORS = frozenset({*MySQLParser.EQUALITY, *MySQLParser.COMPARISON})
_TERM_OPERATORS = frozenset({*MySQLParser.TERM, TokenType.AMP, TokenType.PIPE})
_FACTOR_OPERATORS = frozenset(MySQLParser.FACTOR)
_PREFIX_OPERATORS = frozenset(MySQLParser.UNARY_PARSERS)
_PREDICATE_OPERATORS = frozenset(MySQLParser.RANGE_PARSERS)
_ESCAPE_TOKEN_TYPES = frozenset({TokenType.STRING, TokenType.NATIONAL_STRING, TokenType.NULL, TokenType.PLACEHOLDER})
_LITERAL_TOKEN_TYPES = (QUOTED_TOKEN_TYPES - {TokenType.IDENTIFIER}) | {
    TokenType.NUMBER,
    TokenType.NULL,
    TokenType.TRUE,
    TokenType.FALSE,
}
_NILADIC_FUNCTIONS = frozenset(
    [
        "CURRENT_DATE",
        "CURRENT_TIME",
        "CURRENT_TIMESTAMP",
        "CURRENT_USER",
        "LOCALTIME",
        "LOCALTIMESTAMP",
        "UTC_DATE",
        "UTC_TIME",
        "UTC_TIMESTAMP",
        "DEFAULT",
    ]
)
_KEYWORD_ARGUMENT_FUNCTIONS = frozenset({"EXTRACT", "TIMESTAMPADD", "TIMESTAMPDIFF", "GET_FORMAT"})
_ARGUMENT_SEPARATORS = (",", "FROM", "FOR", "IN", "ORDER", "BY", "ASC", "DESC", "SEPARATOR", "LIMIT", "OFFSET")
_ARGUMENT_TERMINATORS = frozenset(
    {"AS", "USING", "RETURNING", "COLUMNS", "DEFAULT", "NULL", "ERROR", "LEVEL", "AT", "ON"}
)
QUERY_KEYWORDS = ("SELECT", "WITH")


class NestingDepthError(ParseError):
    """The statement is nested too deeply to parse."""


class ExpressionParser(TokenStream):
    """A parser for expressions that records the source span of each node."""

    def __init__(self, sql: str, lexer: Lexer, tokens: list[Token] | None = None) -> None:
        super().__init__(sql, lexer, tokens)
        self.variable_literals: list[s.Node] = []
        """The literals whose values no plan depends on. A plan does depend on a label, a type or an ordinal."""
        self.literals_are_variable = False
        self.in_select_item = False
        self._depth = 0

    def read_query(self) -> s.Query:
        raise NotImplementedError

    def is_at_subquery(self) -> bool:
        """Return whether the next parenthesis contains a query, at any depth of opening parentheses."""
        index = self._index
        while self.keywords[index] == "(":
            index += 1
        if self.keywords[index] not in QUERY_KEYWORDS and not (
            self.keywords[index] == "VALUES" and index == self._index + 1
        ):
            return False
        saved_index, is_query = self._index, True
        for depth in range(index - saved_index - 1, 0, -1):
            self._index = saved_index + depth + 1
            self.skip_to()
            is_query = is_query and self.peek(1) in (")", "UNION", "INTERSECT", "EXCEPT", "ORDER", "LIMIT")
        self._index = saved_index
        return is_query

    def read_subquery(self, start: int, exists: bool = False) -> s.Subquery:
        self.expect("(")
        query = self.read_query()
        self.expect(")")
        return s.Subquery(start, self.previous_end, query, exists)

    @contextmanager
    def track_depth(self) -> Iterator[None]:
        """Count one nesting level for the duration of the block, and raise NestingDepthError past MAX_NESTING."""
        if self._depth > MAX_NESTING:
            raise NestingDepthError
        self._depth += 1
        yield
        self._depth -= 1

    def read_expression(self, variable: bool | None = None) -> s.Node:
        """Parse one expression.

        `variable` says whether its literals may vary under one plan; None inherits the setting.
        """
        start, previous = self.next_start, self.literals_are_variable
        self.literals_are_variable = previous if variable is None else variable and not self.in_select_item
        template = ExpressionTemplate()
        with self.track_depth():
            self._scan_expression(template)
        self.literals_are_variable = previous
        return template.build_node(start, self.previous_end)

    def read_orderings(self) -> tuple[s.Ordering, ...]:
        def read_ordering() -> s.Ordering:
            start, expression = self.next_start, self.read_expression(variable=False)
            descending = self.accept_any("ASC", "DESC") == "DESC"
            return s.Ordering(start, self.previous_end, expression, descending)

        return self.read_list(read_ordering)

    def read_window(self, start: int) -> s.Window:
        if not self.accept("("):
            name = self.read_name()
            return s.Window(start, self.previous_end, name)
        base = None if self.keyword in ("PARTITION", "ORDER", "ROWS", "RANGE", ")") else self.read_name()
        partition = tuple(term.expression for term in self.read_orderings()) if self.accept("PARTITION", "BY") else ()
        order = self.read_orderings() if self.accept("ORDER", "BY") else ()
        self._skip_to_closing_paren()
        return s.Window(start, self.previous_end, base, partition, order)

    def read_literal(self) -> s.Literal:
        start = self.next_start
        self.read_token()
        while (
            self._previous_token.token_type in QUOTED_TOKEN_TYPES and self._current_token.token_type == TokenType.STRING
        ):
            self._index += 1
        literal = s.Literal(start, self.previous_end)
        if self.literals_are_variable:
            self.variable_literals.append(literal)
        return literal

    def read_column(self) -> s.Column | s.Star:
        start, parts = self.next_start, [self.read_name()]
        while len(parts) < 3 and self.accept("."):
            if self.accept("*"):
                return s.Star(start, self.previous_end, *reversed(parts))
            parts.append(self.read_name())
        return s.Column(start, self.previous_end, *reversed(parts))

    def _scan_expression(self, template: ExpressionTemplate) -> None:
        """Append an expression to `template`. The scan methods only delimit operands; sqlglot builds the tree."""
        self._scan_predicate(template)
        while self._current_token.token_type in _LOGICAL_OPERATORS:
            self._scan_operator(template)
            self._scan_predicate(template)

    def _scan_operator(self, template: ExpressionTemplate, token_count: int = 1) -> None:
        for _ in range(token_count):
            # Under PIPES_AS_CONCAT, || has the token type and the precedence of ^.
            template.symbols.append("^" if self._current_token.token_type == TokenType.CARET else self.keyword)
            self._index += 1

    def _scan_predicate(self, template: ExpressionTemplate) -> None:
        self._scan_comparison_operand(template)
        while True:
            token_type = self._current_token.token_type
            if token_type in _COMPARISON_OPERATORS:
                self._scan_operator(template)
                self._scan_comparison_operand(template)
            elif token_type in _PREDICATE_OPERATORS:
                self._scan_predicate_suffix(template)
            elif self.accept("MEMBER", "OF"):
                self.expect("(")
                template.symbols += ("MEMBER OF", "(")
                self._scan_expression(template)
                self.expect(")")
                template.symbols.append(")")
            elif token_type == TokenType.NOT and self._lookahead_token.token_type in _PREDICATE_OPERATORS:
                self._scan_operator(template)
            elif token_type == TokenType.NOT and self._lookahead_token.token_type == TokenType.NULL:
                self._scan_operator(template, 2)
            else:
                break
        template.operands[-1].end = self.previous_end

    def _scan_comparison_operand(self, template: ExpressionTemplate) -> None:
        self._scan_arithmetic(template)
        if self.accept("SOUNDS", "LIKE"):
            template.symbols += ("SOUNDS", "LIKE")
            self._scan_arithmetic(template)

    def _scan_predicate_suffix(self, template: ExpressionTemplate) -> None:
        """Append IN, IS, BETWEEN, LIKE or REGEXP, with its right side, to `template`."""
        token_type = self._current_token.token_type
        self._scan_operator(template)
        if token_type == TokenType.IN:
            start = self.next_start
            members = self.read_subquery(start) if self.is_at_subquery() else self._read_row(start)
            template.symbols.append("(")
            template.add_operand(members, start, self.previous_end)
            template.symbols.append(")")
        elif token_type == TokenType.IS:
            self.accept("NOT")
            self.read_token()
            template.symbols.append("NULL")
        elif token_type == TokenType.BETWEEN:
            self._scan_arithmetic(template)
            self.accept("AND")
            template.symbols.append("AND")
            self._scan_arithmetic(template)
        else:
            self._scan_arithmetic(template)
            if self.accept("ESCAPE"):
                if self.keyword == "@":
                    self.read_variable_name()
                elif self._current_token.token_type in _ESCAPE_TOKEN_TYPES:
                    self.read_token()
                else:
                    self.raise_parse_error()
                template.symbols += ("ESCAPE", "NULL")

    def _scan_arithmetic(self, template: ExpressionTemplate) -> None:
        self._scan_product(template)
        while True:
            if self._current_token.token_type in _TERM_OPERATORS:
                self._scan_operator(template)
            elif self.keyword in ("<", ">") and self.peek(1) == self.keyword:  # A shift operator is two tokens.
                self._scan_operator(template, 2)
            else:
                return
            self._scan_product(template)

    def _scan_product(self, template: ExpressionTemplate) -> None:
        self._scan_factor(template)
        while self.accept("AT", "TIME", "ZONE"):
            template.symbols += ("AT", "TIME", "ZONE")
            self._scan_unary(template)
        while self._current_token.token_type in _FACTOR_OPERATORS:
            self._scan_operator(template)
            self._scan_factor(template)

    def _scan_factor(self, template: ExpressionTemplate) -> None:
        self._scan_unary(template)
        while self._current_token.token_type == TokenType.CARET:
            self._scan_operator(template)
            self._scan_unary(template)

    def _scan_unary(self, template: ExpressionTemplate) -> None:
        start, operator = self.next_start, self.keyword
        if operator == "-" and self._lookahead_token.token_type == TokenType.NUMBER and self.sql[start + 1].isdigit():
            template.add_operand(s.Literal(self.read_token().start, self.read_literal().end), start, self.previous_end)
        elif self._current_token.token_type in _PREFIX_OPERATORS:
            operand_index = len(template.operands)
            self._scan_operator(template)
            if operator == "NOT":
                self._scan_predicate(template)
            else:
                self._scan_unary(template)
            template.operands[operand_index].start = start
        else:
            template.add_operand(self._read_operand(), start, self.previous_end)

    def _read_operand(self) -> s.Node:
        start, keyword, kind = self.next_start, self.keyword, self._current_token.token_type
        if self._previous_token.token_type == TokenType.COLLATE:
            return s.GenericExpression(start, self.read_token().end)
        if kind in _LITERAL_TOKEN_TYPES:
            return self.read_literal()
        if keyword == "(":
            if self.is_at_subquery():
                return self.read_subquery(start)
            row = self._read_row(start)
            return row.items[0] if len(row.items) == 1 else row
        if keyword in ("@", "@@"):
            name = self.read_variable_name()
            value = self.read_expression() if self.accept(":=") else None
            return s.Variable(start, self.previous_end, name, value)
        if keyword == "*":
            return s.Star(start, self.read_token().end)
        if keyword in ("EXISTS", "ANY", "SOME", "ALL") and self.peek(1) == "(":
            self.read_token()
            return self.read_subquery(start, exists=keyword == "EXISTS")
        if operands := self._read_special_form(keyword):
            return s.GenericExpression(start, self.previous_end, operands)
        if keyword and self.peek(1) == "(":
            return self._read_call(start, self.read_token().text.upper())
        if keyword in _NILADIC_FUNCTIONS:
            return s.Call(start, self.read_token().end, keyword)
        column = self.read_column()
        if self.keyword == "(":
            return self._read_call(start, "STORED FUNCTION")
        if self.accept_any("->", "->>"):
            return s.GenericExpression(start, self.read_literal().end, (column,))
        return column

    def _read_special_form(self, keyword: str) -> tuple[s.Node, ...]:
        """Parse syntax that starts with `keyword` and is not a function call, such as CASE, and return its operands."""
        is_typed_literal = keyword in ("DATE", "TIME", "TIMESTAMP") or keyword.startswith("_")
        if is_typed_literal and self._lookahead_token.token_type in _LITERAL_TOKEN_TYPES - {TokenType.NULL}:
            self.read_token()
            return (self.read_literal(),)
        if self.accept("CASE"):
            operands = []
            while not self.accept("END"):
                self.accept_any("WHEN", "THEN", "ELSE")
                operands.append(self.read_expression())
            return tuple(operands)
        if self.accept("INTERVAL"):
            amount = self.read_expression()
            if not isinstance(amount, s.Row):  # INTERVAL(n, a, b) is a function.
                self.read_token()
            return (amount,)
        if self.accept("BINARY") or (self.is_at("ROW", "(") and self.accept("ROW")):
            template = ExpressionTemplate()
            self._scan_unary(template)
            return (template.build_node(self.next_start, self.previous_end),)
        return ()

    def _read_row(self, start: int) -> s.Row:
        items = self.read_parenthesized(self.read_expression)
        return s.Row(start, self.previous_end, items)

    def _read_call(self, start: int, name: str) -> s.Call:
        self.expect("(")
        distinct = self.accept_any("DISTINCT", "ALL", "LEADING", "TRAILING", "BOTH") == "DISTINCT"
        if name in _KEYWORD_ARGUMENT_FUNCTIONS:
            self.read_token()
        arguments: list[s.Node] = []
        while self.keyword != ")":
            if arguments and (self.keyword in _ARGUMENT_TERMINATORS or name == "CONVERT"):
                break
            while self._is_at_argument_separator():
                self.read_token()
            if self.keyword != ")":
                arguments.append(self._read_argument(name))
        self._skip_to_closing_paren()
        if name == "MATCH":
            self.expect("AGAINST", "(")
            arguments.append(self._read_argument(name))
            self._skip_to_closing_paren()
        while self.accept("FROM", "FIRST") or self.accept("RESPECT", "NULLS") or self.accept("IGNORE", "NULLS"):
            pass
        window = self.read_window(self.next_start) if self.accept("OVER") else None
        return s.Call(start, self.previous_end, name, tuple(arguments), distinct, window)

    def _is_at_argument_separator(self) -> bool:
        """Return whether the next token separates arguments.

        OFFSET is not reserved, so a keyword that is a whole argument is a column name.
        """
        if self.keyword in (",", "ASC", "DESC"):
            return True
        return self.keyword in _ARGUMENT_SEPARATORS and self.peek(1) not in (",", ")")

    def _read_argument(self, function: str) -> s.Node:
        if function in ("POSITION", "MATCH"):  # In these functions, IN is not an operator.
            start, template = self.next_start, ExpressionTemplate()
            self._scan_arithmetic(template)
            return template.build_node(start, self.previous_end)
        return self.read_expression(variable=False if function in s.AGGREGATES else None)

    def _skip_to_closing_paren(self) -> None:
        """Skip past the closing parenthesis. The skipped types, frames and modifiers reference no column."""
        if "SELECT" in self.skip_to():
            self.raise_parse_error()
        self.expect(")")
