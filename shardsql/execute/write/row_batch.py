"""Batches of rows of one table that are being written or deleted, and the location of each row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from shardsql.cluster.key_normalizer import UnknownValue, coerce_to_column, decode_key
from shardsql.codec import json_rows
from shardsql.codec.json_rows import EncodedValue
from shardsql.error_codes import ER_NO_REFERENCED_ROW_2
from shardsql.errors import IntegrityError, build_unsupported_error
from shardsql.execute import global_indexes
from shardsql.execute.context import ExecutionContext, PlanNotApplicableError
from shardsql.metadata.catalog import Column, ForeignKey, Table, quote_ident, quote_idents
from shardsql.metadata.placement import Placement
from shardsql.plan.keys import get_routing_domains
from shardsql.plan.plans import Domain
from shardsql.rules import Key
from shardsql.transaction.branch import RowLocation

DEFAULT_LOCATION = RowLocation(0, "NULL")

EncodedRow = list[EncodedValue]
"""A row's encoded values in the table's column order. A row read from a library ends with that library's number."""


@dataclass(slots=True)
class RowBatch:
    """Rows of one table, as columns of SQL literals.

    If it is built from the user's SQL, its keys may be undeterminable. If it is built from encoded rows, they never
    are.
    """

    context: ExecutionContext
    table: Table
    row_count: int
    column_literals: dict[str, Sequence[str]]
    """Literals by lowercase column name, in statement order. With `encoded_rows`, only the columns requested so far."""
    encoded_rows: Sequence[EncodedRow] = ()
    key_cache: dict[str, Sequence[Key]] = field(default_factory=dict)

    @classmethod
    def from_encoded_rows(cls, context: ExecutionContext, table: Table, rows: Sequence[EncodedRow]) -> RowBatch:
        return cls(context, table, len(rows), {}, rows)

    def select_rows(self, rows: Sequence[int]) -> RowBatch:
        """Return a batch of the rows whose indexes are in `rows`."""
        literals: dict[str, Sequence[str]] = {
            name: [texts[row_index] for row_index in rows] for name, texts in self.column_literals.items()
        }
        keys: dict[str, Sequence[Key]] = {
            name: [values[row_index] for row_index in rows] for name, values in self.key_cache.items()
        }
        return RowBatch(
            self.context,
            self.table,
            len(rows),
            literals,
            self.encoded_rows and [self.encoded_rows[row_index] for row_index in rows],
            keys,
        )

    def replace_column(self, name: str, texts: Sequence[str], keys: Sequence[Key]) -> RowBatch:
        """Return a copy of the batch in which the column `name` has the literals `texts` and the values `keys`."""
        literals, key_cache = self.column_literals | {name.lower(): texts}, self.key_cache | {name.lower(): keys}
        return RowBatch(self.context, self.table, self.row_count, literals, self.encoded_rows, key_cache)

    def get_insert_columns(self) -> dict[str, Sequence[str]]:
        if self.encoded_rows:
            return {
                column.name: self.get_literals(column.name) for column in self.table.columns if not column.generated
            }
        return self.column_literals

    def get_literals(self, name: str) -> Sequence[str]:
        """Return the column `name` as SQL.

        It contains only literals, so it can be repeated in an index entry or a check.
        """
        name = name.lower()
        if not self.encoded_rows:
            self.get_keys(name)
        elif name not in self.column_literals:
            position, column = self.table.get_position(name), self.table.get_column(name).type
            self.column_literals[name] = [json_rows.format_literal(column, row[position]) for row in self.encoded_rows]
        return self.column_literals.get(name, ())

    def get_keys(self, name: str) -> Sequence[Key]:
        """Return the values of the column `name` as they will be stored.

        Raise PlanNotApplicableError if only a server can determine them.
        """
        name = name.lower()
        if (keys := self.key_cache.get(name)) is None:
            column = self.table.get_column(name)
            keys = self._decode_keys(column) if self.encoded_rows or not self.row_count else self._parse_keys(column)
            self.key_cache[name] = keys
        return keys

    def _decode_keys(self, column: Column) -> Sequence[Key]:
        position = self.table.get_position(column.name)
        if column.type.is_routable:
            return [decode_key(column.type, row[position]) for row in self.encoded_rows]
        return [row[position] for row in self.encoded_rows]

    def _parse_keys(self, column: Column) -> Sequence[Key]:
        texts = self.column_literals.get(column.name.lower())
        if texts is None or column.generated:
            raise PlanNotApplicableError(f"key column {column.name} is generated or has no value in the statement")
        digits = "".join(texts) if column.type.kind == "integer" else ""
        if digits.isascii() and digits.isdigit() and max(map(len, texts)) <= 20:
            numbers = list(map(int, texts))
            if max(numbers) <= column.type.bounds[1]:
                return numbers
        parse_literal = self.context.variables.lexer.decode_literal
        parsed = [coerce_to_column(column.type, parse_literal(text.strip()), for_insert=True) for text in texts]
        keys = [key for key in parsed if not isinstance(key, UnknownValue)]
        if len(keys) < len(parsed) or (None in keys and not column.nullable and column != self.table.id_column):
            raise PlanNotApplicableError(f"only a server can evaluate a value of key column {column.name}")
        if column.type.name == "binary":  # A short literal is padded when it is stored, but not when it is compared.
            self.column_literals[column.name.lower()] = [
                f"X'{key.hex()}'" if isinstance(key, bytes) else "NULL" for key in keys
            ]
        return keys

    def get_non_null_rows(self, names: Sequence[str], candidates: Iterable[int] | None = None) -> Sequence[int]:
        """Return the indexes of the rows with no NULL in the columns `names`.

        A zero date has no key, but is not NULL.
        """
        rows = range(self.row_count) if candidates is None else list(candidates)
        for name in names:
            if None in self.get_keys(name):
                texts = self.get_literals(name)
                rows = [row_index for row_index in rows if texts[row_index].strip().upper() != "NULL"]
        return rows

    def format_in_list(self, names: Sequence[str], rows: Iterable[int]) -> list[str]:
        """Format the columns `names` of `rows` as the items of an IN list."""
        columns = [self.get_literals(name) for name in names]
        if len(columns) == 1:
            return [columns[0][row_index].strip() for row_index in rows]
        return ["(" + ",".join([column[row_index].strip() for column in columns]) + ")" for row_index in rows]

    def get_key_tuples(self, names: Sequence[str], rows: Iterable[int]) -> list[tuple[Key, ...]]:
        columns = [self.get_keys(name) for name in names]
        return [tuple([column[row_index] for column in columns]) for row_index in rows]

    def get_lookup_keys(self, names: Sequence[str]) -> global_indexes.LookupKeys:
        rows = self.get_non_null_rows(names)
        return dict(zip(self.format_in_list(names, rows), self.get_key_tuples(names, rows), strict=True))

    def get_source_library(self, row_index: int) -> int:
        """Return the number of the library that the encoded row at `row_index` was read from."""
        return int(self.encoded_rows[row_index][-1] or 0)

    def get_part_names(self) -> list[str]:
        """Return the name of the physical table for each row."""
        table, key = self.table, self.table.split_key
        if table.split is None or key is None:
            return [table.name] * self.row_count
        numbers = global_indexes.route_keys(self.context, table.split.rule, key.type, self.get_keys(key.name))
        return [table.part_names[number] for number in numbers]

    def locate_rows(self) -> list[RowLocation]:
        """Return the location in which each row must be stored."""
        table, context = self.table, self.context
        if table.rule is None or table.key_column is None:
            return [DEFAULT_LOCATION] * self.row_count
        if table.orphaned:
            raise build_unsupported_error(
                f"adding rows to {table.name} while it has rows whose parents were dropped", "truncate it first"
            )
        keys, texts = self.get_keys(table.key_column.name), self.get_literals(table.key_column.name)
        domain = get_key_domain(context, table)
        if domain is None:
            raise self._build_missing_parent_error()
        if domain.index is None:
            return list(
                map(
                    RowLocation,
                    global_indexes.route_by_rule_name(context, table.rule, domain.type, keys),
                    texts,
                    strict=True,
                )
            )
        return self._locate_parents(domain.index, keys, texts)

    def _locate_parents(self, index: str, keys: Sequence[Key], texts: Sequence[str]) -> list[RowLocation]:
        """Lock each row's parent and return its location. The lock keeps that valid for the whole transaction."""
        context, cache = self.context, self.context.transaction.row_locations
        uncached = {
            text.strip(): (key,)
            for key, text in zip(keys, texts, strict=True)
            if key is not None and (index, key) not in cache
        }
        if uncached:
            locations = global_indexes.lock_parents(context, context.placement.tables[index], uncached)
            if len(locations) < len(uncached):
                raise self._build_missing_parent_error()
            cache.update({(index, key): locations[text] for text, (key,) in uncached.items()})
        return [DEFAULT_LOCATION if key is None else cache[index, key] for key in keys]

    def _build_missing_parent_error(self) -> IntegrityError:
        assert self.table.parent_foreign_key is not None
        return build_foreign_key_error(self.context, self.table.parent_foreign_key, ER_NO_REFERENCED_ROW_2)


def get_id_column(table: Table) -> Column | None:
    """Return the column of `table` that receives generated ids, from the router or from a single table's server."""
    return table.id_column or next((column for column in table.columns if column.auto_increment), None)


class _KeyDomainCache:
    def __init__(self) -> None:
        self.current: tuple[Placement | None, dict[str, Domain | None]] = (None, {})


def get_key_domain(context: ExecutionContext, table: Table) -> Domain | None:
    """Return the domain that maps the key of `table` to a library, or None if its `parent:` table is missing."""
    cache = context.cluster.get_singleton(_KeyDomainCache)
    placement, domains = cache.current
    if placement is not context.placement:
        _, domains = cache.current = (context.placement, {})
    if table.name not in domains:
        domains[table.name] = (
            get_routing_domains(context.placement, table).get(table.key_column.name.lower())
            if table.key_column
            else None
        )
    return domains[table.name]


def build_foreign_key_error(context: ExecutionContext, key: ForeignKey, code: int) -> IntegrityError:
    """Build MySQL's error `code` (1451 or 1452) for a violation of `key`."""
    action = "add or update a child" if code == ER_NO_REFERENCED_ROW_2 else "delete or update a parent"
    return IntegrityError(
        code,
        f"Cannot {action} row: a foreign key constraint fails"
        f" ({quote_ident(context.placement.name)}.{quote_ident(key.table)},"
        f" CONSTRAINT {quote_ident(key.name)} FOREIGN KEY ({quote_idents(key.columns)})"
        f" REFERENCES {quote_ident(key.parent)} ({quote_idents(key.parent_columns)}))",
    )
