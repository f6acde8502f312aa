"""Operator precedence, resolved by sqlglot's parser.

sqlglot rewrites function calls and records no spans, so it is given only a template of each expression: the operators,
with each operand replaced by its index. The template of `f(a) = 1 AND b` is `0 = 1 AND 2`.
"""

import functools
from dataclasses import dataclass
from typing import Any

import sqlglot.errors
from sqlglot import exp
from sqlglot.dialects.mysql import MySQL
from sqlglot.tokenizer_core import Token, TokenType

from shardsql.sql import ast as s
from shardsql.sql.token_stream import ParseError
from shardsql.sql.tokenizer import TOKEN_TYPES

_DIALECT = MySQL()
_MAX_CACHED_TEMPLATE_LENGTH = 64
_COMPARISONS: dict[type, Any] = {
    exp.EQ: "=",
    exp.NullSafeEQ: "<=>",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
}


@dataclass(slots=True)
class Operand:
    """An operand's node, and a span that includes its parentheses and its prefix and postfix operators."""

    node: s.Node
    start: int
    end: int


class ExpressionTemplate:
    """The operators and operands of one expression, in source order."""

    def __init__(self) -> None:
        self.symbols: list[str] = []
        self.operands: list[Operand] = []

    def add_operand(self, node: s.Node, start: int, end: int) -> None:
        self.symbols.append(str(len(self.operands)))
        self.operands.append(Operand(node, start, end))

    def build_node(self, start: int, end: int) -> s.Node:
        """Return the expression's syntax tree. If its root is an operator, that node spans `start` to `end`."""
        if len(self.symbols) == 1:
            return self.operands[0].node
        parse = _parse_template_cached if len(self.symbols) <= _MAX_CACHED_TEMPLATE_LENGTH else _parse_template
        return self._convert_tree(parse(tuple(self.symbols)), (start, end))

    def _convert_tree(self, tree: exp.Expr, span: tuple[int, int] | None = None) -> s.Node:
        """Convert `tree` to a node. Operators that routing uses are kept; of the others, only the operands."""
        if isinstance(tree, exp.Literal):
            return self.operands[int(tree.this)].node
        children = list(tree.iter_expressions())
        is_flat = all(isinstance(child, exp.Literal) for child in children)
        leaves = children if is_flat else tree.find_all(exp.Literal)
        operands = [self.operands[index] for index in sorted(int(leaf.this) for leaf in leaves)]
        span = span or (operands[0].start, operands[-1].end)
        if isinstance(tree, exp.And | exp.Or):
            parts = list(tree.flatten(unnest=False))
            # sqlglot may parse `a XOR b AND c` from the left, but on the server AND has higher precedence.
            if isinstance(tree, exp.Or) or not any(isinstance(part, exp.Xor) for part in parts):
                return s.LogicalOperation(
                    *span, "AND" if isinstance(tree, exp.And) else "OR", tuple(map(self._convert_tree, parts))
                )
        nodes = [operand.node for operand in operands]
        if is_flat:
            if type(tree) in _COMPARISONS:
                return s.Comparison(*span, _COMPARISONS[type(tree)], *nodes)
            if isinstance(tree, exp.Between):
                return s.Between(*span, *nodes)
            if isinstance(tree, exp.In) and isinstance(nodes[1], s.Row | s.Subquery):
                return s.In(*span, nodes[0], nodes[1])
        return s.GenericExpression(*span, tuple(nodes))


def _parse_template(symbols: tuple[str, ...]) -> exp.Expr:
    """Parse `symbols` with sqlglot. The result is cached and shared between threads, so callers must not modify it."""
    tokens = [
        Token(TokenType.NUMBER if symbol.isdigit() else TOKEN_TYPES.get(symbol, TokenType.VAR), symbol)
        for symbol in symbols
    ]
    try:
        (tree,) = _DIALECT.parser().parse_into(exp.Condition, tokens)
    except sqlglot.errors.ParseError as error:
        if isinstance(error.__cause__, RecursionError):
            raise RecursionError from None
        raise ParseError("the operators do not form an expression") from error
    if tree is None:
        raise ParseError("an operand is missing")
    return tree


_parse_template_cached = functools.lru_cache(maxsize=512)(_parse_template)
