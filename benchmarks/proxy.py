"""A running proxy for the benchmarks."""

from contextlib import contextmanager

from tests.integration.proxy.running import ProxyProcess


@contextmanager
def run_proxy(schema_path):
    """Run `shardsql serve` on `schema_path`, and yield its port."""
    with ProxyProcess(schema_path) as proxy:
        yield proxy.port
