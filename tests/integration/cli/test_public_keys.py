"""The keys of `--json` and the attributes of log records are public, whatever the Python fields are called."""

import json
import logging

import pytest
from click.testing import CliRunner

from shardsql.cli import main
from tests.support import LAYOUTS, query

FAULT_KEYS = ["kind", "table", "text"]


@pytest.fixture
def cluster(make_cluster):
    """An empty cluster whose file lists the table `t`."""
    return make_cluster({"r": LAYOUTS["one_each"]}, {"t": {"rule": "r", "key": "id"}})


@pytest.fixture
def filled_cluster(cluster):
    connection = cluster.connect(autocommit=True)
    query(connection, "CREATE TABLE t (id INT PRIMARY KEY)")
    query(connection, "INSERT INTO t VALUES (0), (1)")
    return cluster


def run_json(cluster, *words):
    result = CliRunner().invoke(main, ["--schema", str(cluster.path), *words, "--json"])
    assert result.stdout, (result.stderr, result.exception)
    return json.loads(result.stdout)


def test_route_and_explain(filled_cluster):
    assert list(run_json(filled_cluster, "route", "t", "1")[0]) == ["key", "library", "datanode", "database"]
    explanation = run_json(filled_cluster, "explain", "SELECT COUNT(*) FROM t")
    assert list(explanation) == list(explanation["inputs"][0]) == ["kind", "does", "why", "sql", "libraries", "inputs"]


def test_status_and_recover(filled_cluster):
    status = run_json(filled_cluster, "status")
    assert list(status) == ["name", "home", "datanodes", "members", "tables", "in_doubt", "ddl", "move"]
    assert list(status["datanodes"][0]) == ["name", "address", "libraries", "rows", "error"]
    assert list(status["tables"][0]) == ["name", "layout", "rows", "estimated", "skew", "rows_by_datanode"]
    assert list(run_json(filled_cluster, "recover")) == ["commits", "in_doubt", "ddl"]


def test_check(filled_cluster):
    report = run_json(filled_cluster, "check")
    assert (list(report), list(report["findings"][0])) == (["ok", "findings"], ["level", "subject", "message"])
    assert report["findings"][0]["message"] == "2 datanodes, 1 rule, 1 table"


def test_plan(filled_cluster):
    filled_cluster.schema["rules"]["r"]["libraries"] = ["dn1", "dn1"]
    filled_cluster.save()
    plan = run_json(filled_cluster, "plan")
    expected = ["changes", "rows", "bytes", "bytes_sent", "share_of_keys", "before", "after", "obstacles", "warnings"]
    assert list(plan) == expected
    assert list(plan["changes"][0]) == ["summary", "rows", "bytes"]
    assert list(plan["before"]["dn1"]) == ["libraries", "rows", "bytes"]


def test_verify(filled_cluster):
    filled_cluster.servers[0].run(f"INSERT INTO {filled_cluster.name}__r_00_g1.t VALUES (3)")
    report = run_json(filled_cluster, "verify")
    assert (list(report), list(report["faults"][0])) == (["tables", "rows", "faults", "repaired"], FAULT_KEYS)


def test_load(cluster, reference):
    source = f"{cluster.name}_source"
    reference.run(f"CREATE DATABASE {source}")
    reference.run(f"CREATE TABLE {source}.t (id INT PRIMARY KEY) SELECT 1 id")
    report = run_json(cluster, "load", "--from", f"{reference.url}/{source}")
    assert report == {"rows": {"t": 1}, "kept": 0, "copied_again": [], "left_behind": []}


def test_adopt(cluster):
    databases = cluster.schema["rules"]["r"]["databases"] = [f"old_{cluster.name}_{number}" for number in range(2)]
    cluster.save()
    for server, database in zip(cluster.servers, databases, strict=True):
        server.run(f"CREATE DATABASE {database}")
        server.run(f"CREATE TABLE {database}.t (id INT PRIMARY KEY) SELECT 1 id")
    cluster.servers[0].run(f"CREATE TABLE {databases[0]}.other (id INT PRIMARY KEY)")
    report = run_json(cluster, "adopt", "--dry-run")
    assert list(report) == ["adopted", "tables", "faults", "repaired", "absent", "left_alone"]
    assert list(report["tables"][0]) == ["name", "layout", "rows"]
    assert list(report["faults"][0]) == [*FAULT_KEYS, "repairable"]
    assert report["left_alone"] == [{"datanode": "dn1", "database": databases[0], "table": "other"}]


def test_log_record_attributes(filled_cluster, caplog):
    caplog.set_level(logging.DEBUG, "shardsql.statements")
    query(filled_cluster.connect(), "SELECT id FROM t WHERE id = 1")
    (record,) = [record for record in caplog.records if record.name == "shardsql.statements"]
    standard = {*vars(logging.makeLogRecord({})), "message", "asctime"}
    assert set(vars(record)) - standard == {"shape", "route", "libraries", "milliseconds", "error"}
