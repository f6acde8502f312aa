"""The syntax tree, in as much detail as routing needs. Every node records its offsets in the source text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal as OneOf
from typing import dataclass_transform

AGGREGATES = frozenset(
    [
        "AVG",
        "BIT_AND",
        "BIT_OR",
        "BIT_XOR",
        "COUNT",
        "GROUP_CONCAT",
        "JSON_ARRAYAGG",
        "JSON_OBJECTAGG",
        "MAX",
        "MIN",
        "STD",
        "STDDEV",
        "STDDEV_POP",
        "STDDEV_SAMP",
        "ST_COLLECT",
        "SUM",
        "VAR_POP",
        "VAR_SAMP",
        "VARIANCE",
    ]
)


@dataclass_transform(frozen_default=True, eq_default=False)
def node_dataclass[N: Node](cls: type[N]) -> type[N]:
    """Make `cls` a frozen dataclass that compares by identity.

    Two references to one column are then distinct nodes.
    """
    return dataclass(frozen=True, eq=False)(cls)


@dataclass(frozen=True, eq=False)
class Node:
    """A syntax node that spans the offsets from `start` to `end`."""

    start: int
    end: int

    def iter_children(self) -> Iterator[Node]:
        for value in vars(self).values():
            if isinstance(value, Node):
                yield value
            elif isinstance(value, tuple):
                yield from (item for item in value if isinstance(item, Node))

    def walk(self, enter_subqueries: bool = True) -> Iterator[Node]:
        """Yield this node and its descendants, in field order."""
        stack: list[Node] = [self]
        while stack:
            current = stack.pop()
            yield current
            if enter_subqueries or not isinstance(current, Subquery):
                stack += reversed(list(current.iter_children()))


@node_dataclass
class Column(Node):
    name: str
    table: str | None = None
    database: str | None = None


@node_dataclass
class Star(Node):
    table: str | None = None
    database: str | None = None


@node_dataclass
class Literal(Node):
    pass


@node_dataclass
class Variable(Node):
    name: str
    """The name, including its @ or @@ prefix."""
    value: Node | None = None
    """The assigned value in `@name := value`."""


@node_dataclass
class Ordering(Node):
    expression: Node
    descending: bool = False


@node_dataclass
class Window(Node):
    name: str | None
    partition: tuple[Node, ...] = ()
    order: tuple[Ordering, ...] = ()


@node_dataclass
class Call(Node):
    name: str
    """The function name, in upper case."""
    arguments: tuple[Node, ...] = ()
    distinct: bool = False
    window: Window | None = None

    @property
    def is_aggregate(self) -> bool:
        return self.name in AGGREGATES and self.window is None


@node_dataclass
class Subquery(Node):
    query: Query
    exists: bool = False


@node_dataclass
class LogicalOperation(Node):
    operator: OneOf["AND", "OR"]
    operands: tuple[Node, ...]


@node_dataclass
class Comparison(Node):
    operator: OneOf["=", "<=>", "<", "<=", ">", ">="]
    left: Node
    right: Node


@node_dataclass
class Row(Node):
    items: tuple[Node, ...]


@node_dataclass
class In(Node):
    subject: Node
    members: Row | Subquery


@node_dataclass
class Between(Node):
    subject: Node
    low: Node
    high: Node


@node_dataclass
class GenericExpression(Node):
    """Any other operation. Routing uses only its operands."""

    operands: tuple[Node, ...] = ()


@node_dataclass
class SelectItem(Node):
    expression: Node
    alias: str | None = None


@node_dataclass
class Limit(Node):
    count: Literal
    offset: Literal | None = None


@node_dataclass
class Lock(Node):
    exclusive: bool
    wait_option: str
    """NOWAIT, SKIP LOCKED, WAIT n, or an empty string."""
    tables: tuple[str, ...] = ()


@node_dataclass
class Into(Node):
    variables: tuple[str, ...]
    """The target variables; empty if the target is a file."""


@node_dataclass
class TableName(Node):
    name: str
    database: str | None = None


@node_dataclass
class TableSource(Node):
    """A table in a FROM clause. Its span includes the partitions, alias and index hints."""

    table: TableName
    alias: str | None = None
    partitioned: bool = False

    @property
    def exposed_name(self) -> str:
        return self.alias or self.table.name


@node_dataclass
class DerivedTable(Node):
    query: Query
    alias: str
    columns: tuple[str, ...] = ()
    lateral: bool = False


@node_dataclass
class TableFunction(Node):
    call: Node
    alias: str


@node_dataclass
class Join(Node):
    kind: OneOf["INNER", "LEFT", "RIGHT"]
    left: Node
    right: Node
    on: Node | None = None
    using: tuple[str, ...] = ()
    natural: bool = False


@node_dataclass
class Cte(Node):
    name: str
    columns: tuple[str, ...]
    query: Query
    recursive: bool


@node_dataclass
class Query(Node):
    ctes: tuple[Cte, ...]
    order: tuple[Ordering, ...]
    limit: Limit | None
    lock: Lock | None
    into: Into | None


@node_dataclass
class Select(Query):
    options: GenericExpression
    """The SELECT keyword with the hints and modifiers that follow it."""
    items: tuple[SelectItem, ...]
    source: Node | None
    where: Node | None
    group: tuple[Ordering, ...]
    having: Node | None
    windows: tuple[Window, ...]
    distinct: bool
    rollup: bool
    calc_found_rows: bool
    """Whether the query has SQL_CALC_FOUND_ROWS."""


@node_dataclass
class Compound(Query):
    """UNION, INTERSECT, EXCEPT, a parenthesized query, or VALUES (which has no operands)."""

    operands: tuple[Query, ...]


@node_dataclass
class Assignment(Node):
    column: Column
    value: Node


@node_dataclass
class Write(Node):
    ctes: tuple[Cte, ...]
    source: Node
    assignments: tuple[Assignment, ...]
    """The assignments of SET or ON DUPLICATE KEY UPDATE."""
    returning: tuple[SelectItem, ...]
    ignore: bool


@node_dataclass
class Insert(Write):
    source: TableSource
    columns: tuple[str, ...] | None
    rows: tuple[Row, ...]
    query: Query | None
    body: GenericExpression
    """The span from after the column list to the end of the rows or the query."""
    row_alias: str | None
    replace: bool


@node_dataclass
class Update(Write):
    where: Node | None
    order: tuple[Ordering, ...]
    limit: Limit | None


@node_dataclass
class Delete(Update):
    targets: tuple[TableName, ...]
    """The tables to delete from; empty in the single-table form."""


def split_conjuncts(condition: Node | None) -> list[Node]:
    """Return the operands of the top-level ANDs in `condition`."""
    if isinstance(condition, LogicalOperation) and condition.operator == "AND":
        return [*split_conjuncts(operand) for operand in condition.operands]
    return [condition] if condition else []
