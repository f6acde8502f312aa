"""Deciding whether SUM(x) / COUNT(x) can replace AVG(x), where x is an integer or a DECIMAL.

The two are displayed alike, but can differ in the digits that an enclosing expression reads:

- An expression that reads AVG as a DOUBLE gets a floating-point division, but a DECIMAL quotient has a limited scale.
  For 30 / 7, `AVG(x) + 0e0` is 4.285714285714286 and `SUM(x) / COUNT(x) + 0e0` is 4.285714285.
- MySQL 9 also rounds a quotient to its declared scale, but not AVG.
"""

import re
from dataclasses import dataclass

from shardsql.plan.predicates import get_post_filter_clauses
from shardsql.plan.scopes import Scopes
from shardsql.plan.sql_rewriter import SqlRewriter
from shardsql.sql import ast as s
from shardsql.sql.templates import ParameterizedSql, Template

_EXACT_LITERAL = re.compile(r"-?[0-9]{0,30}(?:\.[0-9]{0,30})?|(?i:NULL|TRUE|FALSE)")
_BINARY_OPERATION = re.compile(r"[\s(]*\?[\s)]*([-+*/<>=]|<=|>=|<>|!=|<=>)[\s(]*\?[\s)]*")
"""Matches an arithmetic operation or a comparison, with `?` for each operand."""
_ARITHMETIC_OPERATORS = ("+", "-", "*", "/")
_FLOAT_CAST = re.compile(r"(?i)\b(?:DOUBLE|FLOAT|REAL)\b")
_DECIMAL_READERS = frozenset({"ABS", "CEIL", "CEILING", "CONCAT", "CONCAT_WS", "FLOOR", "FORMAT", "ROUND", "TRUNCATE"})
"""Functions that never read a DECIMAL argument as a DOUBLE."""
_EXACT_FUNCTIONS = (_DECIMAL_READERS - {"CONCAT", "CONCAT_WS", "FORMAT"}) | {
    *("AVG", "MAX", "MIN", "SUM"),
    *("COALESCE", "GREATEST", "IF", "IFNULL", "LEAST", "MOD", "NULLIF"),
}
"""Functions whose result is an integer or a DECIMAL if all their arguments are."""


@dataclass(frozen=True, slots=True)
class LiteralOperation:
    """An operation between an AVG and a literal, whose type decides whether the AVG is read as a DOUBLE.

    That type can differ between the statements that share a plan, so the server must choose the kind of division.
    """

    node: s.Node
    call: s.Call
    operand: s.Node
    """The AVG `call`, or a reference to its alias."""
    literal: s.Literal
    is_comparison: bool

    def render(self, rewriter: SqlRewriter, total: Template, count: Template) -> Template:
        """Render the operation with the quotient of `total` and `count` in place of the AVG."""
        literal = rewriter.render(self.literal)
        # FLOOR of a DOUBLE or a string is a DOUBLE. Otherwise it has scale 0, and leaves the type of `total` unchanged.
        typed = rewriter.render(self.node, {self.operand: f"(IF(TRUE, {total}, FLOOR({literal})) / {count})"})
        if not self.is_comparison:
            return typed
        # A string literal is compared with a DECIMAL as a DECIMAL.
        exact = rewriter.render(self.node, {self.operand: f"({total} / {count})"})
        return f"(IF(CHARSET({literal}) = 'binary', {typed}, {exact}) <> 0)"


class AverageAnalyzer:
    """Analyzes how one SELECT block uses its AVG calls."""

    def __init__(self, scopes: Scopes, text: ParameterizedSql, select: s.Select) -> None:
        self._scopes, self._text, self._select = scopes, text, select

    def plan_split(self, call: s.Call) -> list[LiteralOperation] | None:
        """Return the operations to rewrite when a quotient replaces the AVG `call`, or None if no quotient can."""
        scopes, select = self._scopes, self._select
        ref = scopes.refs.get(call.arguments[0]) if call.arguments else None
        if ref and ref.column and ref.column.type.kind == "float":
            return []
        uses = [call, *(node for node, item in scopes.aliases.items() if item.expression is call)]
        if scopes.context.rounds_quotients:
            return [] if self._is_only_displayed(uses) else None
        if select.group and not select.rollup:  # A server that groups in a temporary table also uses the quotient.
            return []
        operations = []
        for clause in get_post_filter_clauses(select):
            for parent in clause.walk():
                for use in (child for child in parent.iter_children() if child in uses):
                    if self._is_read_exactly(parent, clause):
                        continue
                    operator = self._get_binary_operator(parent)
                    literal = next((child for child in parent.iter_children() if isinstance(child, s.Literal)), None)
                    if operator is None or literal is None:
                        return None
                    operations.append(
                        LiteralOperation(parent, call, use, literal, operator not in _ARITHMETIC_OPERATORS)
                    )
        return operations

    def _is_only_displayed(self, uses: list[s.Node]) -> bool:
        """Return whether nothing reads the digits of `uses` beyond their declared scale."""
        select = self._select
        is_derived = any(source.query is select for source in self._scopes.sources.values())
        if select.into or not (select is self._scopes.statement or is_derived):
            return False
        rounded_nodes = [*(item.expression for item in select.items), *(term.expression for term in select.order)]
        return all(node in rounded_nodes for node in uses)

    def _is_read_exactly(self, parent: s.Node, clause: s.Node) -> bool:
        """Return whether `parent`, a node of `clause`, is known not to read a DECIMAL operand as a DOUBLE."""
        if isinstance(parent, s.SelectItem | s.Ordering):
            return True
        if isinstance(parent, s.Call) and (parent.name in _DECIMAL_READERS or self._is_exact_cast(parent)):
            return True
        # IF and CASE read their operands as the type that they are themselves read as.
        return self._is_exact(parent if self._get_binary_operator(parent) else clause)

    def _is_exact_cast(self, call: s.Call) -> bool:
        if call.name not in ("CAST", "CONVERT") or not call.arguments:
            return False
        return not _FLOAT_CAST.search(self._text.sql[call.arguments[0].end : call.end])

    def _is_exact(self, node: s.Node) -> bool:
        """Return whether `node` is known to compute only with integers and DECIMALs."""
        scopes, having = self._scopes, self._select.having
        match node:
            case s.Literal():
                # A cached plan is reused with other literals in HAVING, which may have other types.
                is_variable = having is not None and having.start <= node.start < having.end
                return not is_variable and bool(_EXACT_LITERAL.fullmatch(self._text.get_source_text(node)))
            case s.Column() if node in scopes.aliases:
                return self._is_exact(scopes.aliases[node].expression)
            case s.Column():
                column_type = scopes.get_type(scopes.refs[node]) if node in scopes.refs else None
                return column_type is not None and column_type.kind in ("integer", "decimal")
            case s.Call(name="COUNT"):
                return True
            case s.Call():
                return node.name in _EXACT_FUNCTIONS and all(map(self._is_exact, node.arguments))
            case s.Row() if self._text.get_list_slot(node) is not None:  # The planner doesn't see its members.
                return False
            case s.Variable() | s.Subquery():
                return False
            case _:
                return all(map(self._is_exact, node.iter_children()))

    def _get_binary_operator(self, node: s.Node) -> str | None:
        operands, sql = list(node.iter_children()), self._text.sql
        if not isinstance(node, s.Comparison | s.GenericExpression) or len(operands) != 2:
            return None
        left, right = operands
        operators = f"{sql[node.start : left.start]}?{sql[left.end : right.start]}?{sql[right.end : node.end]}"
        return match[1] if (match := _BINARY_OPERATION.fullmatch(operators)) else None
