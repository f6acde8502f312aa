"""Each statement's route and time reach logging and OpenTelemetry, and its literals do not."""

import logging
from contextlib import suppress

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import shardsql
from shardsql.observability import tracing
from tests.support import LAYOUTS, query


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    cluster = make_module_cluster({"r": LAYOUTS["modulo"]}, {"t": {"rule": "r", "key": "id"}})
    query(cluster.connect(), "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(20))")
    return cluster


@pytest.fixture
def records(caplog):
    caplog.set_level(logging.DEBUG, "shardsql.statements")
    return lambda: [record for record in caplog.records if record.name == "shardsql.statements"]


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)  # A provider that is set can't be unset.
    return exporter.get_finished_spans


def test_tracing_is_disabled_by_default():
    assert not tracing.is_enabled()


def test_log_has_route_and_time(cluster, records):
    with cluster.connect() as connection:
        query(connection, "SELECT name FROM t WHERE id = %s", [4])
        query(connection, "SELECT name FROM t WHERE id IN (1, 2) ORDER BY name")
        connection.commit()
    assert [(record.route, record.libraries, record.shape) for record in records()] == [
        ("route", 1, "SELECT name FROM t WHERE id = ?"),
        ("scatter", 2, "SELECT name FROM t WHERE id IN ? ORDER BY name"),
        ("dn1+dn2", 0, "COMMIT"),
    ]
    first = records()[0]
    assert first.milliseconds > 0
    assert first.getMessage() == f"route, 1 libraries, {first.milliseconds:.2f} ms: {first.shape}"


def test_spans_are_children_of_the_applications(cluster, spans):
    with cluster.connect() as connection, trace.get_tracer("app").start_as_current_span("request"):
        query(connection, "select * from t")
        with pytest.raises(shardsql.ProgrammingError):
            query(connection, "DELETE FROM missing")
    read, failed, request = spans()
    assert (read.name, read.kind, read.parent) == ("SELECT", trace.SpanKind.CLIENT, request.context)
    assert (read.attributes["shardsql.route"], read.attributes["shardsql.libraries"]) == ("scatter", 4)
    assert (read.attributes["db.namespace"], read.attributes["db.query.text"]) == (cluster.name, "select * from t")
    assert (failed.status.status_code, failed.attributes["error.type"]) == (trace.StatusCode.ERROR, "1146")


@pytest.mark.parametrize(
    "sql",
    [
        """SELECT 'secret', "secret", N'secret', 'a\\'secret', 'a''secret' FROM t WHERE name IN ('secret', 10110011)""",
        "SELECT 10110011, -1.10110011, .10110011, 1e10110011, 0x10110011, 0b10110011, b'10110011', X'10110011'",
        "SELECT /* secret */ 1 /*! + 10110011 */ -- secret\n # it's secret",
        "SELECT 1 /* secret",
        "SELECT 'secret",
        "SELECT * FROM t WHERE name = 'O'secret'",
        "INSERT INTO t VALUES (10110011, 'secret'), (10110011, 'secret')",
        "INSERT INTO t VALUES (10110011 + 1, LOWER('secret'))",
        "SET @a = 'secret'",
        "CREATE USER 'secret' IDENTIFIED BY 'secret'",
    ],
)
def test_no_literal_is_reported(cluster, records, spans, sql):
    with cluster.connect() as connection, suppress(shardsql.Error):
        query(connection, sql)
    (record,), (span,) = records(), spans()
    reported = f"{record.getMessage()} {record.args} {span.to_json()}"
    assert sql.split()[0] in reported
    assert "secret" not in reported
    assert "10110011" not in reported
