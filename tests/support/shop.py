"""The model-written shop corpus: its layout, its rows, and cases to compare on any two PEP 249 connections."""

import re
from pathlib import Path

import yaml

from tests.support.cluster import LAYOUTS
from tests.support.compare import assert_same
from tests.support.server import query

DIRECTORY = Path(__file__).parent.parent / "data" / "shop"
CASES = yaml.safe_load((DIRECTORY / "cases.yaml").read_text())
SCRIPT = (DIRECTORY / "schema.sql").read_text() + (DIRECTORY / "data.sql").read_text()
TABLES = {
    "customers": {"rule": "customer", "key": "id"},
    **{table: {"rule": "customer", "key": "customer_id"} for table in ("orders", "order_items", "archive")},
    "reviews": {"rule": "product", "key": "product_id"},
    "accounts": {"rule": "login", "key": "login"},
    "products": "broadcast",
}


def build_rules(layout):
    return {"customer": LAYOUTS[layout], "product": LAYOUTS["hash"], "login": LAYOUTS["ring"]}


def load_data(connection):
    for sql in filter(None, SCRIPT.split(";\n")):
        query(connection, sql)
    connection.commit()


def check_case(reference, sharded, case):
    """Run one case on both connections, and roll it back."""
    statements = [case["sql"]] if isinstance(case["sql"], str) else case["sql"]
    try:
        outcomes = [assert_same(reference, sharded, sql, case.get("params")) for sql in statements]
        assert (outcomes[-1].error is not None) == (case["kind"] == "error"), outcomes[-1].message
        if any(re.search(r"(?i)\b(INSERT|UPDATE|DELETE|REPLACE)\b", sql) for sql in statements):
            for table in re.findall(r"CREATE TABLE (\w+)", SCRIPT):
                assert_same(reference, sharded, f"SELECT * FROM {table}")
    finally:
        reference.rollback()
        sharded.rollback()
