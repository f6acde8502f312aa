"""The output of a copy: the shards that receive rows, and the source expression for each of their columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardsql.codec import json_rows
from shardsql.metadata.catalog import SHARD_KEY_COLUMN, Column, ColumnType, Table, quote_ident, quote_idents
from shardsql.metadata.placement import Shard
from shardsql.relocation import bulk_io
from shardsql.relocation.row_locator import get_placement_columns, get_split_columns


class TypedExpression(NamedTuple):
    type: ColumnType
    sql: str


@dataclass(frozen=True, eq=False)
class ColumnMapping:
    """Maps the rows of a source to the rows of `table` in `targets`."""

    table: Table
    targets: Sequence[Shard]
    routes_by_key: bool = False
    """Whether each row goes only to the target that its key selects. `targets` must then be all of the shards."""
    builds_index: bool = False
    """Whether `table` is a global index and the source has the rows of the indexed table, rather than entries."""
    expressions: Mapping[str, str] = frozendict()
    """SQL over the source, by target column name. Any other column is read from the source column of its name."""
    shard_key: TypedExpression | None = None
    """The shard key of a row's root ancestor, if the source has it. Otherwise it is looked up through the parents."""

    def get_expression(self, column: Column) -> str:
        return self.expressions.get(column.name) or quote_ident(column.name)

    def build_values_expression(self) -> str:
        """Return the expression that formats a target row as SQL literals.

        An index entry is empty if its key contains a NULL, and lacks the shard key if that must be looked up.
        """
        if not self.builds_index:
            return bulk_io.build_values_expression(bulk_io.get_stored_columns(self.table), self.expressions)
        *key_columns, shard_key_column = self.table.columns
        columns, expressions = list(key_columns), dict(self.expressions)
        if self.shard_key:
            columns.append(replace(shard_key_column, type=self.shard_key.type))
            expressions[SHARD_KEY_COLUMN] = self.shard_key.sql
        entry = bulk_io.build_values_expression(columns, expressions)
        has_null = " OR ".join(f"{self.get_expression(column)} IS NULL" for column in key_columns)
        return f"IF({has_null}, _binary'', {entry})"

    def build_routing_expressions(self) -> list[str]:
        """Return the expressions for the encoded values that select a row's target."""
        if not self.routes_by_key:
            return []
        columns = get_placement_columns(self.table) + get_split_columns(self.table)
        encoded = [self.build_encoded_value(column) for column in columns]
        if self.shard_key and not self.table.owner:
            encoded[0] = json_rows.build_value_encoder(*self.shard_key)
        return encoded

    def build_encoded_value(self, column: Column) -> str:
        return json_rows.build_value_encoder(column.type, self.get_expression(column))

    def build_insert_select(self, target: Shard, from_clause: str, verb: str = "INSERT") -> str:
        """Return the statement that copies the rows of `from_clause` to `target` within one server."""
        columns = bulk_io.get_stored_columns(self.table)
        names, values = quote_idents([column.name for column in columns]), ", ".join(map(self.get_expression, columns))
        return f"{verb} INTO {target.qualified_name} ({names}) SELECT {values} {from_clause}"
