"""Whole plans, compared with those recorded in data/plans/cases.yaml. SHARDSQL_RECORD=1 records them again."""

import dataclasses
from enum import Enum

import pytest

from shardsql.errors import NotSupportedError
from shardsql.metadata.catalog import ColumnType, Table
from shardsql.metadata.serialization import FORMAT, deserialize_placement
from shardsql.metadata.server_flavor import MYSQL
from shardsql.plan import planner
from shardsql.plan.plans import Domain, KeyConstraint, LibraryTarget, Output, Rewrite, Route
from shardsql.plan.scopes import PlanningContext
from shardsql.sql.lexer import get_lexer
from shardsql.sql.statement_parser import StatementParser
from shardsql.sql.templates import ParameterizedSql
from tests.support.plan_cases import PLACEMENT_PATH, assert_recorded, load_cases

ROW_COUNTS = {"users": 10_000, "orders": 100_000, "items": 500_000, "parts": 2000, "events": 50_000}


@pytest.fixture(scope="module")
def context():
    return PlanningContext(
        placement=deserialize_placement(PLACEMENT_PATH.read_text(), FORMAT, PLACEMENT_PATH),
        lexer=get_lexer(""),
        flavor=MYSQL,
        folds_table_names=False,
        temporary_tables=frozenset(),
        describe_table=lambda _: None,
        get_row_count=lambda table: ROW_COUNTS.get(table.name, 10),
    )


def describe_plans(context, sql):
    """Return the direct plan of `sql` and, unless that applies whatever the literals are, the distributed plan."""
    text = ParameterizedSql(*context.lexer.split_literals(context.lexer.extract_rows(sql)[0]))
    plans = {}
    try:
        plan = planner.plan_statement(text, StatementParser(text.sql, context.lexer), context)
        # Versions number the DDL statements of the schema, so they would change in every case along with it.
        plans["direct"] = describe_value(dataclasses.replace(plan, definition_versions=()))
        if not is_always_applicable(plan.strategy):
            plans["distributed"] = describe_value(
                planner.plan_distributed(text, context, plan.effects, allow_pushdown=True)
            )
    except NotSupportedError as error:
        plans["refused"] = error.args[-1]
    return plans


def is_always_applicable(strategy):
    """Return whether `strategy` needs no fallback: a rewrite, or a route to a datanode or by a single key."""
    if not isinstance(strategy, Route):
        return isinstance(strategy, Rewrite)
    target = strategy.target
    return not isinstance(target, LibraryTarget) or (
        isinstance(target.constraint, KeyConstraint) and len(target.constraint.values) == 1 and not target.parts
    )


def describe_value(value):
    """Convert a plan, or a part of one, to YAML data. Fields that are empty or have their default are omitted."""
    match value:
        case Table() | Enum():
            return value.name
        case ColumnType():
            return value.sql
        case Domain():
            kind = "split key" if value.split else f"global index {value.index}" if value.index else "shard key"
            return f"{kind} of {value.rule}" + (", inherited" if value.inherited else "")
        case Output():
            return ", ".join(filter(None, [value.sql, describe_value(value.type), value.merge_function]))
        case tuple() | list():
            return list(map(describe_value, value))
        case _ if dataclasses.is_dataclass(value):
            return describe_fields(value)
        case _:
            return value


def describe_fields(value):
    fields = {}
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        is_default = not item if field.default is dataclasses.MISSING else item == field.default
        if not is_default or (type(item) is int and field.default is dataclasses.MISSING):
            fields[field.name] = describe_value(item)
    return {type(value).__name__: fields}


@pytest.mark.parametrize("case", load_cases(), ids=lambda case: case["title"])
def test_plan_is_as_recorded(context, case):
    assert_recorded(case, "plan", describe_plans(context, case["sql"]))


def test_titles_are_unique():
    titles = [case["title"] for case in load_cases()]
    assert len(set(titles)) == len(titles)
