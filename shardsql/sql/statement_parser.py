"""Parser for the clauses of SELECT, INSERT, UPDATE and DELETE, in MySQL's grammar and with their source offsets."""

from dataclasses import replace
from typing import Any

from sqlglot.tokenizer_core import TokenType

from shardsql.sql import ast as s
from shardsql.sql.expression_parser import QUERY_KEYWORDS, ExpressionParser, NestingDepthError

_SELECT_OPTIONS = [
    "ALL",
    "DISTINCT",
    "DISTINCTROW",
    "HIGH_PRIORITY",
    "STRAIGHT_JOIN",
    "SQL_SMALL_RESULT",
    "SQL_BIG_RESULT",
    "SQL_BUFFER_RESULT",
    "SQL_CACHE",
    "SQL_NO_CACHE",
    "SQL_CALC_FOUND_ROWS",
]
_WRITE_OPTIONS = ("LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "QUICK", "IGNORE")
_NON_ALIAS_KEYWORDS = frozenset(
    [
        "CROSS",
        "EXCEPT",
        "FETCH",
        "FOR",
        "FORCE",
        "FROM",
        "GROUP",
        "HAVING",
        "IGNORE",
        "INNER",
        "INTERSECT",
        "INTO",
        "JOIN",
        "LEFT",
        "LIMIT",
        "LOCK",
        "NATURAL",
        "ON",
        "ORDER",
        "PARTITION",
        "PROCEDURE",
        "RETURNING",
        "RIGHT",
        "SET",
        "STRAIGHT_JOIN",
        "UNION",
        "USE",
        "USING",
        "WHERE",
        "WINDOW",
        "WITH",
    ]
)
_JOIN_KEYWORDS = ("JOIN", "INNER", "CROSS", "LEFT", "RIGHT", "NATURAL", "STRAIGHT_JOIN")


class StatementParser(ExpressionParser):
    """A parser for one query or write statement."""

    def read_statement(self) -> s.Query | s.Write:
        """Parse the whole input as one statement. Raise ParseError if that fails or tokens remain."""
        try:
            statement = self._read_statement()
        except RecursionError:
            raise NestingDepthError from None
        if not self.at_end:
            self.raise_parse_error()
        return statement

    def _read_statement(self) -> s.Query | s.Write:
        start = self.next_start
        if self.keyword in ("INSERT", "REPLACE"):
            return self._read_insert(start)
        ctes = self._read_ctes()
        if self.keyword in ("UPDATE", "DELETE"):
            return self._read_update(start, ctes) if self.keyword == "UPDATE" else self._read_delete(start, ctes)
        return self._read_query_body(start, ctes)

    def read_query(self) -> s.Query:
        return self._read_query_body(self.next_start, self._read_ctes())

    def _read_parenthesized_query(self) -> s.Query:
        with self.track_depth():
            return self.read_subquery(self.next_start).query

    def _read_ctes(self) -> tuple[s.Cte, ...]:
        if not self.accept("WITH"):
            return ()
        recursive = self.accept("RECURSIVE")

        def read_cte() -> s.Cte:
            start, name = self.next_start, self.read_name()
            columns = self.read_parenthesized(self.read_name) if self.keyword == "(" else ()
            self.expect("AS")
            query = self._read_parenthesized_query()
            return s.Cte(start, self.previous_end, name, columns, query, recursive)

        return self.read_list(read_cte)

    def _read_query_body(self, start: int, ctes: tuple[s.Cte, ...]) -> s.Query:
        is_unparenthesized = self.keyword == "SELECT"
        operands = [self._read_query_operand()]
        while self.accept_any("UNION", "INTERSECT", "EXCEPT"):
            self.accept_any("ALL", "DISTINCT")
            operands.append(self._read_query_operand())
        order = self.read_orderings() if self.accept("ORDER", "BY") else ()
        limit, into = self._read_limit(), self._read_into()
        lock = self._read_lock()
        into = into or self._read_into()
        first = operands[0]
        if is_unparenthesized and len(operands) == 1:
            into = into or first.into
            return replace(
                first, start=start, end=self.previous_end, ctes=ctes, order=order, limit=limit, lock=lock, into=into
            )
        return s.Compound(
            start, self.previous_end, ctes, order, limit, lock, into or operands[-1].into, tuple(operands)
        )

    def _read_query_operand(self) -> s.Query:
        start = self.next_start
        if self.keyword == "(":
            return self._read_parenthesized_query()
        if self.accept("VALUES"):
            if "SELECT" in self.skip_to("UNION", "ORDER", "LIMIT", "ON"):
                self.raise_parse_error()
            return s.Compound(start, self.previous_end, (), (), None, None, None, ())
        self.expect("SELECT")
        modifiers = set(iter(lambda: self.accept_any(*_SELECT_OPTIONS), ""))
        options = s.GenericExpression(start, self.next_start)
        items, into = self.read_list(self._read_select_item), self._read_into()
        source = self._read_sources() if self.accept("FROM") and not self.accept("DUAL") else None
        where = self._read_where()
        group = self.read_orderings() if self.accept("GROUP", "BY") else ()
        rollup = self.accept("WITH", "ROLLUP")
        having = self.read_expression(variable=True) if self.accept("HAVING") else None
        windows = self.read_list(self._read_named_window) if self.accept("WINDOW") else ()
        return s.Select(
            start, self.previous_end, (), (), None, None, into, options, items, source, where, group, having, windows,
            distinct=bool(modifiers & {"DISTINCT", "DISTINCTROW"}),
            rollup=rollup,
            calc_found_rows="SQL_CALC_FOUND_ROWS" in modifiers,
        )  # fmt: skip

    def _read_select_item(self) -> s.SelectItem:
        start, previous = self.next_start, self.in_select_item
        self.in_select_item = True
        expression = self.read_expression(variable=False)
        self.in_select_item = previous
        alias = self._read_alias(allow_string=True)
        return s.SelectItem(start, self.previous_end, expression, alias)

    def _read_alias(self, allow_string: bool = False) -> str | None:
        kind = self._current_token.token_type
        if self.accept("AS") or kind == TokenType.IDENTIFIER or (allow_string and kind == TokenType.STRING):
            return self.read_name()
        is_offset_clause = self.keyword == "OFFSET" and self.peek(1).isdigit()
        return (
            self.read_name()
            if kind == TokenType.VAR and self.keyword not in _NON_ALIAS_KEYWORDS and not is_offset_clause
            else None
        )

    def _read_named_window(self) -> s.Window:
        start = self.next_start
        self.read_name()
        self.expect("AS")
        return self.read_window(start)

    def _read_where(self) -> s.Node | None:
        return self.read_expression(variable=True) if self.accept("WHERE") else None

    def _read_row_count(self) -> s.Literal:
        if not self.keyword.isdigit():
            self.raise_parse_error()
        previous, self.literals_are_variable = self.literals_are_variable, not self.in_select_item
        literal = self.read_literal()
        self.literals_are_variable = previous
        return literal

    def _read_limit(self) -> s.Limit | None:
        start = self.next_start
        if self.accept("LIMIT"):
            count, offset = self._read_row_count(), None
            if self.accept(","):
                offset, count = count, self._read_row_count()
            elif self.accept("OFFSET"):
                offset = self._read_row_count()
            return s.Limit(start, self.previous_end, count, offset)
        offset = self._read_row_count() if self.accept("OFFSET") else None
        if offset is None and self.keyword != "FETCH":
            return None
        self.accept_any("ROW", "ROWS")
        self.expect("FETCH")
        self.accept_any("FIRST", "NEXT")
        count = self._read_row_count()
        self.accept_any("ROW", "ROWS")
        self.expect("ONLY")
        return s.Limit(start, self.previous_end, count, offset)

    def _read_into(self) -> s.Into | None:
        start = self.next_start
        if not self.accept("INTO"):
            return None
        if self.keyword != "@":
            self.skip_to("FROM", "FOR", "LOCK")
            return s.Into(start, self.previous_end, ())
        variables = self.read_list(self.read_variable_name)
        return s.Into(start, self.previous_end, variables)

    def _read_lock(self) -> s.Lock | None:
        start, exclusive = self.next_start, self.accept("FOR", "UPDATE")
        if not (exclusive or self.accept("FOR", "SHARE") or self.accept("LOCK", "IN", "SHARE", "MODE")):
            return None
        tables = tuple(name.name for name in self.read_list(self.read_table_name)) if self.accept("OF") else ()
        wait_option = "SKIP LOCKED" if self.accept("SKIP", "LOCKED") else self.accept_any("NOWAIT", "WAIT")
        if wait_option == "WAIT":
            wait_option += " " + self.read_token().text
        return s.Lock(start, self.previous_end, exclusive, wait_option, tables)

    def _read_sources(self) -> s.Node:
        start, left = self.next_start, self._read_join()
        while self.accept(","):
            right = self._read_join()
            left = s.Join(start, self.previous_end, "INNER", left, right)
        return left

    def _read_join(self) -> s.Node:
        start, left = self.next_start, self._read_source()
        while self.keyword in _JOIN_KEYWORDS:
            natural = self.accept("NATURAL")
            side: Any = self.accept_any("LEFT", "RIGHT")
            self.accept_any("INNER", "CROSS", "OUTER")
            if not self.accept_any("JOIN", "STRAIGHT_JOIN"):
                self.raise_parse_error()
            right = self._read_join() if side and not natural else self._read_source()
            on = (
                self.read_expression(variable=True) if not self.is_at("ON", "DUPLICATE") and self.accept("ON") else None
            )
            using = self.read_parenthesized(self.read_name) if self.is_at("USING", "(") and self.accept("USING") else ()
            left = s.Join(start, self.previous_end, side or "INNER", left, right, on, using, natural)
        return left

    def _read_source(self) -> s.Node:
        start, lateral = self.next_start, self.is_at("LATERAL", "(") and self.accept("LATERAL")
        if self.keyword == "(" and self.is_at_subquery():
            query, alias = self._read_parenthesized_query(), self._read_alias()
            columns = self.read_parenthesized(self.read_name) if self.keyword == "(" else ()
            return s.DerivedTable(start, self.previous_end, query, alias or self.raise_parse_error(), columns, lateral)
        if self.accept("("):
            with self.track_depth():
                inner = self._read_sources()
            self.expect(")")
            return replace(inner, start=start, end=self.previous_end)
        if self.is_at("JSON_TABLE", "("):
            call, alias = self._read_operand(), self._read_alias()
            return s.TableFunction(start, self.previous_end, call, alias or self.raise_parse_error())
        table, partitioned = self.read_table_name(), self._accept_partitions()
        alias = self._read_alias()
        while self.keyword in ("USE", "FORCE", "IGNORE"):
            self.skip_to("(")
            self.read_parenthesized(self.read_name)
        return s.TableSource(start, self.previous_end, table, alias, partitioned)

    def _accept_partitions(self) -> bool:
        return self.accept("PARTITION") and bool(self.read_parenthesized(self.read_name))

    def _read_write_options(self) -> bool:
        """Consume the verb and its modifiers, and return whether IGNORE is among them."""
        self.read_token()
        return "IGNORE" in set(iter(lambda: self.accept_any(*_WRITE_OPTIONS), ""))

    def _read_assignment(self) -> s.Assignment:
        column = self.read_column()
        if not isinstance(column, s.Column) or not self.accept_any("=", ":="):
            self.raise_parse_error()
        value = self.read_expression(variable=True)
        return s.Assignment(column.start, self.previous_end, column, value)

    def _read_returning(self) -> tuple[s.SelectItem, ...]:
        return self.read_list(self._read_select_item) if self.accept("RETURNING") else ()

    def _read_row_value(self) -> s.Node:
        """Parse one value of a VALUES row. The node's span includes the value's own parentheses."""
        start, value = self.next_start, self.read_expression(variable=True)
        return s.GenericExpression(start, self.previous_end, (value,))

    def _read_values_row(self) -> s.Row:
        self.accept("ROW")
        start, values = self.next_start, self.read_parenthesized(self._read_row_value)
        return s.Row(start, self.previous_end, values)

    def _read_insert(self, start: int) -> s.Insert:
        is_replace, ignore = self.keyword == "REPLACE", self._read_write_options()
        self.accept("INTO")
        table, partitioned = self.read_table_name(), self._accept_partitions()
        source = s.TableSource(table.start, self.previous_end, table, None, partitioned)
        columns = None
        if self.keyword == "(" and not self.is_at_subquery():
            columns = tuple(
                column.name for column in self.read_parenthesized(self.read_column) if isinstance(column, s.Column)
            )
        body, query = self.next_start, None
        rows: tuple[s.Row, ...] = ()
        if self.keyword in ("(", *QUERY_KEYWORDS):
            query = self.read_query()
        elif self.accept("SET"):
            pairs = self.read_list(self._read_assignment)
            columns = tuple(pair.column.name for pair in pairs)
            starts = [self.sql.index("=", pair.column.end) + 1 for pair in pairs]
            values = (
                s.GenericExpression(offset, pair.end, (pair.value,)) for offset, pair in zip(starts, pairs, strict=True)
            )
            rows = (s.Row(body, self.previous_end, tuple(values)),)
        elif self.accept_any("VALUES", "VALUE"):
            rows = self.read_list(self._read_values_row)
        else:
            self.raise_parse_error()
        body_node = s.GenericExpression(body, self.previous_end)
        row_alias = self.read_name() if self.accept("AS") else None
        if row_alias and self.keyword == "(":
            self.read_parenthesized(self.read_name)
        assignments = self.read_list(self._read_assignment) if self.accept("ON", "DUPLICATE", "KEY", "UPDATE") else ()
        returning = self._read_returning()
        return s.Insert(
            start, self.previous_end, (), source, assignments, returning, ignore, columns, rows, query, body_node,
            row_alias, is_replace,
        )  # fmt: skip

    def _read_update(self, start: int, ctes: tuple[s.Cte, ...]) -> s.Update:
        ignore, source = self._read_write_options(), self._read_sources()
        self.expect("SET")
        assignments, where = self.read_list(self._read_assignment), self._read_where()
        order = self.read_orderings() if self.accept("ORDER", "BY") else ()
        limit = self._read_limit()
        return s.Update(start, self.previous_end, ctes, source, assignments, (), ignore, where, order, limit)

    def _read_delete(self, start: int, ctes: tuple[s.Cte, ...]) -> s.Delete:
        ignore, starts_with_from = self._read_write_options(), self.accept("FROM")
        saved_index = self._index
        self.skip_to("USING", "WHERE")
        is_multi_table = not starts_with_from or self.keyword == "USING"
        self._index = saved_index
        targets = self.read_list(self._read_delete_target) if is_multi_table else ()
        if is_multi_table:
            self.expect("USING" if starts_with_from else "FROM")
        source, where = self._read_sources(), self._read_where()
        order = self.read_orderings() if self.accept("ORDER", "BY") else ()
        limit, returning = self._read_limit(), self._read_returning()
        return s.Delete(start, self.previous_end, ctes, source, (), returning, ignore, where, order, limit, targets)

    def _read_delete_target(self) -> s.TableName:
        node = self.read_column()
        if isinstance(node, s.Star):
            return s.TableName(node.start, node.end, node.table or "", node.database)
        return s.TableName(node.start, node.end, node.name, node.table)
