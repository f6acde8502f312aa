"""Random SELECTs whose results are deterministic, except for which collation-equal string represents a group."""

import random
from typing import NamedTuple

from tests.generate.schemas import VALUES

_NUMERIC_KINDS = ("int", "decimal", "double")
_COMPOSABLE_KINDS = (*_NUMERIC_KINDS, "text", "exact", "date", "datetime")
"""Kinds that keep their meaning through UNION, COALESCE and CASE."""
_COERCED_KEY_LITERALS = ["'5'", "'05'", "5.0", "5e0", "'5 boxes'", "2.5", "NULL", "TRUE", "0x05", "- 3"]


class Term(NamedTuple):
    sql: str
    kind: str


class QueryGenerator:
    """Generates SELECTs. Those with the same `structure_seed` differ only in literals, so they may share a plan."""

    def __init__(self, columns, structure_seed, literal_seed):
        self.tables = dict(columns)
        self.rng, self.literal_rng = random.Random(structure_seed), random.Random(literal_seed)
        self.has_ambiguous_text = False
        """Whether the server may return any of several strings that are equal under their collation."""
        self._name_count = 0

    def generate_statement(self):
        ctes = []
        while self.draw_boolean(0.12):
            sql, kinds = self.generate_query(1, [])
            name = self.name("w")
            ctes.append(f"{name} AS ({sql})")
            self.tables[name] = {f"x{index}": kind for index, kind in enumerate(kinds)}
        sql, _ = self.generate_query(2, [], is_top_level=True)
        return f"WITH {', '.join(ctes)} {sql}" if ctes else sql

    def draw_boolean(self, probability):
        return self.rng.random() < probability

    def name(self, prefix):
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def generate_query(self, depth, outer, kinds=None, is_top_level=False, allow_limit=True):
        if depth and self.draw_boolean(0.1):
            kinds = kinds or self.rng.choices(_COMPOSABLE_KINDS, k=self.rng.randint(1, 2))
            operator = self.rng.choice(["UNION", "UNION ALL", "UNION ALL", "INTERSECT", "EXCEPT"])
            self.has_ambiguous_text = True
            sides = [self.generate_select(depth - 1, outer, kinds)[0] for _ in range(2)]
            sql = f" {operator} ".join(sides)
        else:
            sql, kinds = self.generate_select(depth, outer, kinds)
        if "json" not in kinds and (is_top_level or allow_limit) and self.draw_boolean(0.5 if is_top_level else 0.15):
            sql += self.generate_order_by(len(kinds), has_limit=not is_top_level or self.draw_boolean(0.6))
        return sql, kinds

    def generate_order_by(self, column_count, has_limit):
        terms = [
            self.rng.choice([f"{index + 1}", f"x{index}"]) + self.rng.choice(["", " DESC"])
            for index in self.rng.sample(range(column_count), column_count)
        ]
        self.has_ambiguous_text |= has_limit
        limit = f" LIMIT {self.literal_rng.choice([0, 1, 2, 3, 5, 9])}" if has_limit else ""
        offset = f" OFFSET {self.literal_rng.randint(0, 4)}" if has_limit and self.draw_boolean(0.3) else ""
        return f" ORDER BY {', '.join(terms)}{limit}{offset}"

    def generate_select(self, depth, outer, kinds):
        source, scope = self.generate_from_clause(depth, outer)
        conditions = [self.generate_condition(scope, depth, outer) for _ in range(self.rng.choice([0, 0, 1, 1, 2]))]
        if outer and self.draw_boolean(0.8):
            conditions.append(self.generate_equality(scope, outer))
        where = f" WHERE {' AND '.join(conditions)}" if conditions else ""
        item_kinds, group_clause = kinds or [None] * self.rng.randint(1, 4), ""
        if self.draw_boolean(0.35):
            items, group_clause = self.generate_grouping(scope, item_kinds, rollup=kinds is None and not outer)
        else:
            items = [self.generate_select_item(scope, kind, depth) for kind in item_kinds]
        distinct = (
            self.draw_boolean(0.15) and "ROLLUP" not in group_clause and all(item.kind != "json" for item in items)
        )
        self.has_ambiguous_text |= distinct
        select_list = ", ".join(f"{item.sql} AS x{index}" for index, item in enumerate(items))
        return f"SELECT {'DISTINCT ' * distinct}{select_list} FROM {source}{where}{group_clause}", [
            item.kind for item in items
        ]

    def generate_grouping(self, scope, item_kinds, rollup):
        self.has_ambiguous_text = True
        rollup = rollup and self.draw_boolean(0.1)
        usable = [term for term in scope if term.kind in (_NUMERIC_KINDS if rollup else VALUES) and term.kind != "json"]
        count = self.rng.choice([0, 1, 1, 1, 2]) if usable else 0
        groups = list(dict.fromkeys(self.choose_column(usable) for _ in range(count)))
        if groups and not rollup and self.draw_boolean(0.15):
            groups[0] = Term(f"{self.choose_column(scope, 'int').sql} % 3", "int")
        items = []
        for kind in item_kinds:
            candidates = [group for group in groups if kind in (None, group.kind)]
            items.append(
                self.rng.choice(candidates)
                if candidates and self.draw_boolean(0.5)
                else self.generate_aggregate(scope, kind)
            )
        group_clause = (
            f" GROUP BY {', '.join(group.sql for group in groups)}{' WITH ROLLUP' * rollup}" if groups else ""
        )
        if self.draw_boolean(0.25):
            group_clause += (
                f" HAVING {self.generate_aggregate(scope, 'int').sql} {self.choose_operator()}"
                f" {self.choose_literal('int').sql}"
            )
        return items, group_clause

    def generate_aggregate(self, scope, kind):
        distinct = "DISTINCT " * self.draw_boolean(0.25)
        kind = kind or self.rng.choice(["int", "int", "decimal", "exact", None])
        comparable = [term for term in scope if term.kind != "json"]
        if kind == "int" and self.draw_boolean(0.7):
            count_argument = self.rng.choice(["*", distinct + self.choose_column(comparable).sql])
            return Term(f"COUNT({count_argument})", "int")
        if kind in ("decimal", "double") and self.draw_boolean(0.8):
            sum_argument = self.generate_expression(
                scope, "double" if kind == "double" else self.rng.choice(["int", "decimal"])
            )
            return Term(f"{self.rng.choice(['SUM', 'AVG'])}({distinct}{sum_argument.sql})", kind)
        if kind == "exact" and self.draw_boolean(0.3):
            concat_argument = self.choose_column(scope, "int").sql
            return Term(
                f"GROUP_CONCAT({distinct}{concat_argument} ORDER BY {concat_argument} + 0) COLLATE utf8mb4_bin", "exact"
            )
        # MIN of an ENUM or a SET depends on whether the server reads it from an index.
        term = self.choose_column([term for term in comparable if term.kind not in ("enum", "set", "bit")], kind)
        return Term(f"{self.rng.choice(['MIN', 'MAX'])}({term.sql})", term.kind)

    def generate_select_item(self, scope, kind, depth):
        if kind in (None, "int") and self.draw_boolean(0.08):
            comparable = [term for term in scope if term.kind != "json"]
            function = self.rng.choice(
                ["RANK()", "DENSE_RANK()", "COUNT(*)", f"MAX({self.choose_column(scope, 'int').sql})"]
            )
            partition = f"PARTITION BY {self.choose_column(comparable).sql} " * self.draw_boolean(0.7)
            return Term(f"{function} OVER ({partition}ORDER BY {self.choose_column(comparable).sql})", "int")
        if depth and kind in (None, *_COMPOSABLE_KINDS) and self.draw_boolean(0.1):
            return self.generate_scalar_subquery(scope, kind or self.rng.choice(_COMPOSABLE_KINDS), depth)
        return (
            self.choose_column(scope)
            if kind is None and self.draw_boolean(0.75)
            else self.generate_expression(scope, kind)
        )

    def generate_scalar_subquery(self, outer, kind, depth):
        self.has_ambiguous_text = True
        source, scope = self.generate_from_clause(depth - 1, [])
        where = f" WHERE {self.generate_equality(scope, outer)}" if self.draw_boolean(0.7) else ""
        if self.draw_boolean(0.7):
            return Term(f"(SELECT {self.generate_aggregate(scope, kind).sql} FROM {source}{where})", kind)
        return Term(
            f"(SELECT {self.choose_column(scope, kind).sql} FROM {source}{where} ORDER BY 1 DESC LIMIT 1)", kind
        )

    def generate_from_clause(self, depth, outer):
        sql, scope = self.generate_source(depth)
        for _ in range(self.rng.choice([0, 0, 0, 1, 1, 2] if not outer else [0, 0, 0, 1])):
            right, right_scope = self.generate_source(depth)
            if self.draw_boolean(0.1):
                nested, nested_scope = self.generate_source(0)
                right = (
                    f"({right} {self.rng.choice(['JOIN', 'LEFT JOIN'])} {nested}"
                    f" ON {self.generate_equality(right_scope, nested_scope)})"
                )
                right_scope += nested_scope
            on = [self.generate_equality(scope, right_scope)] if self.draw_boolean(0.9) else []
            if not on or self.draw_boolean(0.3):
                on.append(self.generate_condition(scope + right_scope, 0, []))
            kind = self.rng.choice(["JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN"])
            sql, scope = f"{sql} {kind} {right} ON {' AND '.join(on)}", scope + right_scope
        return sql, scope

    def generate_source(self, depth):
        alias = self.name("t")
        if depth and self.draw_boolean(0.2):
            sql, kinds = self.generate_query(depth - 1, [])
            return f"({sql}) AS {alias}", [Term(f"{alias}.x{index}", kind) for index, kind in enumerate(kinds)]
        table = self.rng.choice([*self.tables, "users", "orders", "orders", "items", list(self.tables)[-1]])
        return f"{table} {alias}", [Term(f"{alias}.{column}", kind) for column, kind in self.tables[table].items()]

    def choose_column(self, scope, kind=None):
        """Choose a column of `kind` from `scope`, often a key. Return a constant if there is none."""
        candidates = [term for term in scope if kind in (None, term.kind)]
        keys = [term for term in candidates if term.sql.endswith((".id", ".k"))]
        if candidates:
            return self.rng.choice(keys if keys and self.draw_boolean(0.4) else candidates)
        kind = kind or "int"
        value = VALUES[kind][2]
        casts = {"date": f"DATE({value})", "datetime": f"CAST({value} AS DATETIME(3))", "int": f"ABS({value})"}
        return Term(casts.get(kind, f"({value} COLLATE utf8mb4_bin)" if kind == "exact" else value), kind)

    def choose_literal(self, kind):
        return Term(self.literal_rng.choice(VALUES[kind]), kind)

    def choose_operator(self):
        return self.rng.choice(["=", "=", "=", "<", "<=", ">", ">=", "<>", "<=>"])

    def generate_expression(self, scope, kind):
        kind = kind or self.rng.choice(_COMPOSABLE_KINDS)
        first = self.choose_column(scope, kind).sql
        if kind not in _COMPOSABLE_KINDS or self.draw_boolean(0.6):
            return Term(first, kind)
        second = self.choose_column(scope, kind).sql
        forms = [
            f"COALESCE({first}, {second})",
            f"CASE WHEN {self.generate_condition(scope, 0, [])} THEN {first} ELSE {second} END",
        ]
        if kind in _NUMERIC_KINDS:
            forms += [f"({first} + {second})", f"({first} * {self.choose_literal('int').sql})", f"COALESCE({first}, 0)"]
        if kind == "decimal":
            forms += [f"({self.choose_column(scope, 'int').sql} / 7)"]
        if kind == "int":
            forms += [f"({first} IS NULL)", "ABS(1)"]
        return Term(self.rng.choice(forms), kind)

    def generate_equality(self, left_scope, right_scope):
        kinds = sorted({term.kind for term in left_scope} & {term.kind for term in right_scope} - {"json"})
        kind = self.rng.choice(kinds) if kinds and self.draw_boolean(0.25) else "int"
        right_kind = self.rng.choice(["decimal", "double"]) if kind == "int" and self.draw_boolean(0.05) else kind
        sides = [self.choose_column(left_scope, kind).sql, self.choose_column(right_scope, right_kind).sql]
        if self.draw_boolean(0.6) and kind == "int":
            keys = [
                [term.sql for term in side if term.sql.endswith((".id", ".k"))] for side in (left_scope, right_scope)
            ]
            sides = [
                self.rng.choice(side_keys) if side_keys else side for side_keys, side in zip(keys, sides, strict=True)
            ]
        return f" {'=' if self.draw_boolean(0.9) else self.choose_operator()} ".join(self.rng.sample(sides, 2))

    def generate_condition(self, scope, depth, outer):
        if self.draw_boolean(0.2):
            parts = [self.generate_condition(scope, depth, outer) for _ in range(2)]
            return f"{'NOT ' * self.draw_boolean(0.2)}({self.rng.choice([' AND ', ' OR ', ' OR ']).join(parts)})"
        if depth and self.draw_boolean(0.35):
            return self.generate_subquery_predicate(scope, depth)
        sql, kind = self.choose_column([term for term in scope + outer * self.draw_boolean(0.2) if term.kind != "json"])
        negation = "NOT " * self.draw_boolean(0.2)
        match self.rng.randrange(8):
            case 0:
                return f"{sql} IS {negation}NULL"
            case 1 | 2:
                members = [self.choose_literal(kind).sql for _ in range(self.literal_rng.randint(1, 5))]
                return f"{sql} {negation}IN ({', '.join(members + ['NULL'] * self.draw_boolean(0.1))})"
            case 3:
                return f"{sql} {negation}BETWEEN {self.choose_literal(kind).sql} AND {self.choose_literal(kind).sql}"
            case 4 if kind == "int":
                return f"{sql} {self.choose_operator()} {self.literal_rng.choice(_COERCED_KEY_LITERALS)}"
            case 5:
                return self.generate_equality(scope, scope)
        return f"{sql} {self.choose_operator()} {self.choose_literal(kind).sql}"

    def generate_subquery_predicate(self, scope, depth):
        negation, outer = "NOT " * self.draw_boolean(0.3), scope if self.draw_boolean(0.5) else []
        kind = self.rng.choice(["int", "int", "int", "text", "decimal"])
        subject = self.choose_column(scope, kind).sql
        match self.rng.randrange(6):
            case 0 | 1:
                return f"{negation}EXISTS ({self.generate_query(depth - 1, scope)[0]})"
            case 2:
                return f"{subject} {self.choose_operator()} {self.generate_scalar_subquery(scope, kind, depth).sql}"
            case 3:
                comparison = self.rng.choice(["> ALL", "= ANY", "<= ANY", "<> ALL"])
                return f"{subject} {comparison} ({self.generate_query(depth - 1, outer, [kind], allow_limit=False)[0]})"
        return f"{subject} {negation}IN ({self.generate_query(depth - 1, outer, [kind], allow_limit=False)[0]})"
