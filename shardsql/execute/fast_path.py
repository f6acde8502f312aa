"""Fast paths for the most common plans, in which one literal is the shard key and everything else is precomputed.

A fast path returns None, having changed nothing, if the literals need the general execution path.
"""

import functools
import string
from collections.abc import Callable, Sequence

from shardsql.cluster.key_normalizer import KeyNormalizer, UnknownValue, coerce_to_column
from shardsql.error_codes import ER_DUP_ENTRY
from shardsql.errors import DataError, IntegrityError, get_error_code
from shardsql.metadata.catalog import ColumnType, Table, quote_ident, quote_idents
from shardsql.metadata.placement import Placement
from shardsql.metadata.schema import Sharded
from shardsql.plan.keys import get_part_field
from shardsql.plan.plans import AllOf, Constraint, Distribute, KeyConstraint, LibraryTarget, PartTarget, Plan, Route
from shardsql.rules import Rule
from shardsql.sql.lexer import Lexer, LiteralRows
from shardsql.sql.templates import Template, quote_identifier, split_at_field
from shardsql.transaction.dispatcher import INLINE_IN_WHERE, Dispatcher
from shardsql.transport.result import Result

FastPath = Callable[[Dispatcher, Sequence[str], LiteralRows | None, bool], Result | None]
"""A function that executes a plan, given the dispatcher, the statement's literals, its rows, and whether to stream."""
_KeyRouter = Callable[[str], int | None]
"""A function that maps a literal to the number that a rule assigns it, or to None if that is uncertain."""


class FastPathBuilder:
    """Builds fast paths for one placement."""

    def __init__(self, placement: Placement, normalizer: KeyNormalizer) -> None:
        self.placement, self._normalizer = placement, normalizer
        self._libraries = {
            rule: [(datanode, quote_ident(database)) for datanode, database in libraries]
            for rule, libraries in placement.libraries.items()
        }

    def build_fast_path(self, plan: Plan, lexer: Lexer) -> FastPath | None:
        """Return the fast path for `plan`, or None if it has none."""
        match plan.strategy:
            case Route(target=LibraryTarget() as target, needs_home=False) as route if not plan.effects:
                return self._build_key_route(route, target, lexer)
            case Distribute(rows=None) as insert if _is_simple_insert(insert):
                return self._build_single_row_insert(insert, lexer)
        return None

    def _build_key_route(self, route: Route, target: LibraryTarget, lexer: Lexer) -> FastPath | None:
        single_key = _get_single_key(target.constraint)
        choose_template = self._build_part_selector(target.parts, route.sql, lexer) if target.parts else None
        if single_key is None or (target.parts and choose_template is None):
            return None
        slot, find_number = (
            single_key[0],
            self._build_key_router(self.placement.rules[target.rule], single_key[1], lexer),
        )
        libraries, default_template, writes = self._libraries[target.rule], route.sql, route.is_write
        inliner, needs_counters = INLINE_IN_WHERE if route.ends_with_where else None, _has_other_fields(route.sql)

        def execute_route(
            dispatcher: Dispatcher, literals: Sequence[str], _: LiteralRows | None, stream: bool
        ) -> Result | None:
            number, template = (
                find_number(literals[slot]),
                choose_template(literals) if choose_template else default_template,
            )
            if number is None or template is None:
                return None
            datanode, database = libraries[number]
            if needs_counters:
                sql = template.format(*literals, db=database, **dispatcher.transaction.variables.counters)
            else:
                sql = template.format(*literals, db=database)
            return dispatcher.execute_single(datanode, sql, writes, stream, inliner=inliner)

        return execute_route

    def _build_part_selector(
        self, parts: PartTarget, sql: Template, lexer: Lexer
    ) -> Callable[[Sequence[str]], Template | None] | None:
        """For a split table, build a function that returns the template for the part that the literals select."""
        table, *others = parts.tables
        if (
            others
            or table.split is None
            or table.split.interleaved
            or (single_key := _get_single_key(parts.constraint)) is None
        ):
            return None
        slot, find_number = single_key[0], self._build_key_router(table.split.rule, single_key[1], lexer)
        fragments, names = (
            split_at_field(sql, get_part_field(table)),
            [quote_identifier(part) for part in table.part_names],
        )
        return lambda literals: None if (part := find_number(literals[slot])) is None else names[part].join(fragments)

    def _build_single_row_insert(self, insert: Distribute, lexer: Lexer) -> FastPath | None:
        table, given_columns = insert.table, [column.lower() for column in insert.columns]
        assert table.key_column is not None
        assert table.rule is not None
        key_name, id_name = table.key_column.name.lower(), table.id_column and table.id_column.name.lower()
        generates_id = bool(id_name) and id_name not in given_columns
        columns = [*given_columns, id_name] if id_name and generates_id else given_columns
        if key_name not in columns or (generates_id and not insert.fails_on_duplicate):
            return None
        key_index, id_index = columns.index(key_name), columns.index(id_name) if id_name else None
        find_number = self._build_key_router(
            self.placement.rules[table.rule], table.key_column.type, lexer, storing=True
        )
        libraries, into_clause = (
            self._libraries[table.rule],
            f"{quote_ident(table.name)} ({quote_idents(columns)}) VALUES",
        )

        def build_sql(database: str, values: list[str], suffix: str) -> str:
            return f"{insert.verb} {database}.{into_clause} ({','.join(values)}) {suffix}"

        def build_guarded_sql(database: str, values: list[str], suffix: str, _: str, guard_sql: str) -> str:
            return build_sql(
                database,
                [*values[:key_index], f"IFNULL({guard_sql}, {values[key_index]})", *values[key_index + 1 :]],
                suffix,
            )

        def execute_insert(
            dispatcher: Dispatcher, literals: Sequence[str], rows: LiteralRows | None, _: bool
        ) -> Result | None:
            if rows is None or len(rows) != 1 or len(values := list(rows[0])) != len(given_columns):
                return None
            ids, counts = dispatcher.cluster.ids, dispatcher.transaction.variables.counters
            if generates_id and key_index == id_index:
                values.append(str(ids.generate_ids(table, 1)[0]))
            if (number := find_number(values[key_index].strip())) is None:
                return None
            if generates_id and key_index != id_index:
                values.append(str(ids.generate_ids(table, 1, [number], len(libraries))[0]))
            elif not generates_id and id_index is not None:
                if not (explicit_id := _parse_unsigned(values[id_index])):
                    return None
                ids.record_explicit_id(table, explicit_id)
            (datanode, database), suffix = libraries[number], insert.suffix.format(*literals, **counts)
            inliner = functools.partial(build_guarded_sql, database, values, suffix)
            try:
                result = dispatcher.execute_single(datanode, build_sql(database, values, suffix), True, inliner=inliner)
            except IntegrityError as error:
                if generates_id and get_error_code(error) == ER_DUP_ENTRY and values[-1] in str(error):
                    return None  # Another process may have inserted this id as an explicit one.
                raise
            if generates_id:
                counts["last_insert_id"] = int(values[-1])
            return result

        return execute_insert

    def _build_key_router(self, rule: Rule, column: ColumnType, lexer: Lexer, storing: bool = False) -> _KeyRouter:
        max_value = column.bounds[1] if column.kind == "integer" else 0
        get_library, parse_literal, normalize = rule.library_of, lexer.decode_literal, self._normalizer.normalize_keys

        def route_literal(text: str) -> int | None:
            try:
                if max_value and 0 < (number := _parse_unsigned(text)) <= max_value:
                    return get_library(number)
                if (key := coerce_to_column(column, parse_literal(text), storing)) is None or isinstance(
                    key, UnknownValue
                ):
                    return None
                return get_library(normalize(column, [key], rule.exact_text)[0])
            except DataError:
                return None

        return route_literal


def _has_other_fields(template: Template) -> bool:
    """Return whether `template` has a field besides literals and `db`. Passing unused fields slows `format`."""
    return any(field and field != "db" and not field.isdigit() for _, field, _, _ in string.Formatter().parse(template))


def _parse_unsigned(text: str) -> int:
    """Parse `text` as an unsigned integer literal, or return 0 if it is not one."""
    return int(text) if text.isdigit() and text.isascii() and len(text) < 21 else 0


def _get_single_key(constraint: Constraint | None) -> tuple[int, ColumnType] | None:
    """Return the slot of the one literal that the key must equal, and the key's type; or None if there is none."""
    keys = constraint.parts[0] if isinstance(constraint, AllOf) else constraint
    if not isinstance(keys, KeyConstraint) or keys.domain.index or len(keys.values) != 1:
        return None
    (value,) = keys.values
    return (int(value[1:-1]), keys.domain.type) if value[0] == "{" and value[1:-1].isdigit() else None


def _is_simple_insert(insert: Distribute) -> bool:
    """Return whether a row needs only a library from the router, and an id that its server will report."""
    table: Table = insert.table
    if (
        not isinstance(table.layout, Sharded)
        or table.split
        or table.indexes
        or (table.key_column and table.key_column.generated)
    ):
        return False
    has_simple_id = table.id_column is None or (
        table.id_column.auto_increment and table.id_column.type.kind == "integer"
    )
    return has_simple_id and all(key.server_enforced for key in table.foreign_keys)
