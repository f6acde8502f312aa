"""Reporting each statement's route and duration to logging and OpenTelemetry. Literals are user data, and omitted."""

import functools
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from shardsql.error_codes import ER_PARSE_ERROR
from shardsql.errors import get_error_code
from shardsql.metadata.placement import Placement
from shardsql.metadata.server_flavor import ServerFlavor
from shardsql.observability import scatter_check

log = logging.getLogger("shardsql.statements")

_MAX_FINGERPRINT_LENGTH = 1000
_VERB = re.compile(r"[\s(]*([A-Za-z]*)")


class _Redactor(Protocol):
    def redact_statement(self, sql: str) -> str: ...


class TracedSession(Protocol):
    """What a report reads from a session. `strategy` and `library_count` describe its last statement."""

    @property
    def placement(self) -> Placement: ...
    @property
    def flavor(self) -> ServerFlavor: ...
    @property
    def lexer(self) -> _Redactor: ...
    @property
    def strategy(self) -> str: ...
    @property
    def library_count(self) -> int: ...


@dataclass
class _StatementReport:
    """The attributes of a statement's log record. The field names are public."""

    shape: str
    route: str = ""
    libraries: int = 0


def is_enabled() -> bool:
    """Return whether statements must be traced, for logging, OpenTelemetry or the scatter check."""
    return (
        scatter_check.is_forbidden
        or log.isEnabledFor(logging.DEBUG)
        or ("opentelemetry.trace" in sys.modules and _get_tracer() is not None)
    )


def trace_statement[T](session: TracedSession, sql: str, execute: Callable[[], T]) -> T:
    """Call `execute`, and report the fingerprint, route and duration of `sql`."""
    report = _StatementReport(session.lexer.redact_statement(sql)[:_MAX_FINGERPRINT_LENGTH])
    checks_scatter = scatter_check.is_forbidden and scatter_check.SCATTER_COMMENT not in sql
    token = scatter_check.checked_fingerprint.set(report.shape if checks_scatter else None)
    with _record_report(session, report):
        try:
            return execute()
        finally:
            scatter_check.checked_fingerprint.reset(token)
            report.route, report.libraries = session.strategy, session.library_count


def trace_transaction_end(session: TracedSession, verb: str, datanodes: Iterable[str], end: Callable[[], None]) -> None:
    """Call `end`, and report the COMMIT or ROLLBACK on `datanodes` that `verb` names."""
    with _record_report(session, _StatementReport(verb, route="+".join(datanodes))):
        end()


@contextmanager
def _record_report(session: TracedSession, report: _StatementReport) -> Iterator[None]:
    match = _VERB.match(report.shape)
    verb = match[1].upper() if match and match[1] else "SQL"
    error_code, start_time = None, time.perf_counter()
    with _start_span(verb) as span:
        try:
            yield
        except BaseException as error:
            # Not its message, which quotes values. In a malformed statement, there is no telling what is a literal.
            error_code = str(get_error_code(error) or type(error).__name__)
            if get_error_code(error) == ER_PARSE_ERROR:
                report.shape = verb
            raise
        finally:
            _log_report(report, error_code, (time.perf_counter() - start_time) * 1000)
            if span is not None:
                _set_span_attributes(span, session, report, error_code)


def _log_report(report: _StatementReport, error_code: str | None, milliseconds: float) -> None:
    details = {
        "shape": report.shape,
        "route": report.route,
        "libraries": report.libraries,
        "milliseconds": milliseconds,
        "error": error_code,
    }
    outcome = f", error {error_code}" if error_code else ""
    message = "%s, %d libraries, %.2f ms%s: %s"
    log.debug(message, report.route, report.libraries, milliseconds, outcome, report.shape, extra=details)


def _set_span_attributes(span: Any, session: TracedSession, report: _StatementReport, error_code: str | None) -> None:
    span.set_attributes(
        {
            "db.system.name": session.flavor.name.lower(),
            "db.namespace": session.placement.name,
            "db.query.text": report.shape,
            "shardsql.route": report.route,
            "shardsql.libraries": report.libraries,
        }
    )
    if error_code:
        span.set_attribute("error.type", error_code)
        span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR)


def _start_span(name: str) -> Any:
    if (tracer := _get_tracer()) is None:
        return nullcontext()
    kind = sys.modules["opentelemetry.trace"].SpanKind.CLIENT
    return tracer.start_as_current_span(name, kind=kind, record_exception=False, set_status_on_exception=False)


def _get_tracer() -> Any:
    """Return the OpenTelemetry tracer, or None unless the application has imported it and set a tracer provider."""
    # The attribute is missing while another thread is still importing the module.
    get_provider = getattr(sys.modules.get("opentelemetry.trace"), "get_tracer_provider", None)
    return get_provider and _get_provider_tracer(get_provider())


@functools.lru_cache(maxsize=1)
def _get_provider_tracer(provider: Any) -> Any:
    trace = sys.modules["opentelemetry.trace"]
    is_noop = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if is_noop else provider.get_tracer("shardsql")
