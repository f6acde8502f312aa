"""One cluster and one proxy for the tests that neither stop nor reconfigure it."""

import json
from contextlib import ExitStack

import pytest

from tests.integration.proxy.running import USERS, ProxyProcess
from tests.support import LAYOUTS, Cluster, query

_BY_ID = {"rule": "r", "key": "id"}
TABLES = {
    **dict.fromkeys(("accounts", "kinds", "notes", "sbtest1", "visits"), _BY_ID),
    "orders": {"rule": "r", "key": "account"},
    "flakes": {"rule": "r", "key": "account", "ids": "snowflake"},
    "tickets": {"rule": "r", "key": "account", "ids": "ticket"},
}
_KINDS_DDL = """(id INT PRIMARY KEY, tiny TINYINT, big BIGINT UNSIGNED, filled INT(6) ZEROFILL, price DECIMAL(30,10),
    single FLOAT, twice DOUBLE, fixed DOUBLE(12,3), day DATE, moment DATETIME(3), stamp TIMESTAMP NULL, span TIME(6),
    year YEAR, words VARCHAR(20), raw VARBINARY(20), bits BIT(12), choice ENUM('a','b'), doc JSON)"""
_KINDS_ROWS = r"""
    (1, -128, 18446744073709551615, 42, 0.0000000001, 0.5, 1e15, 2.5, '2024-02-29', '2024-02-29 01:02:03.400',
     '2020-01-01 00:00:00', '-838:59:58.000001', 1999, 'é😀', X'00FFFB', 2049, 'b', '{"a": [1, 2]}'),
    (2, 0, 0, 0, -12345678901234567890.5, -1e20, 1.2345678901234567e-10, 0, '0000-00-00', '0000-00-00', NULL,
     '00:00:00', 0, '', '', 0, 'a', 'null'),
    (3, 1, 1, 1234567, 0, 1e-20, 1e-16, -0.125, '0001-01-01', '0999-01-01', '2001-02-03 04:05:06', '-00:00:00.5', 2155,
     'a''b\\', 'x', 1, 'a', '1'),
    (4, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
    (5, 1, 1, 1, 1, 100000, 123456789012345, 1, '2024-12-31', '9999-12-31 23:59:59.999', NULL, '30:00:00', 1901,
     'x', 'x', 1, 'a', '[]'),
    (6, 1, 1, 1, 1, 0, 1234567890123456.7, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)"""
_SETUP_STATEMENTS = (
    "SET sql_mode = ''",
    "CREATE TABLE accounts (id BIGINT PRIMARY KEY AUTO_INCREMENT, name VARCHAR(40), balance INT NOT NULL DEFAULT 0)",
    "INSERT INTO accounts (id, name) VALUES " + ", ".join(f"({n}, 'n{n}')" for n in range(1, 41)),
    "CREATE TABLE notes (id INT PRIMARY KEY, words LONGTEXT, raw LONGBLOB)",
    f"CREATE TABLE kinds {_KINDS_DDL}",
    f"INSERT INTO kinds VALUES {_KINDS_ROWS}",
    "CREATE TABLE settings (name VARCHAR(20) PRIMARY KEY, value INT)",
)


@pytest.fixture(scope="package")
def served(datanodes, reference, tmp_path_factory):
    """Yield a cluster that has the same rows as its reference, and its proxy."""
    directory, rules = tmp_path_factory.mktemp("proxy"), {"r": LAYOUTS["modulo"]}
    cluster = Cluster(directory, datanodes, rules, TABLES, lambda: reference, proxy={"users": USERS})
    with ExitStack() as stack:
        stack.callback(cluster.close)
        proxy = stack.enter_context(ProxyProcess(cluster.path))
        for connection in (cluster.reference(autocommit=True), stack.enter_context(proxy.connect())):
            for sql in _SETUP_STATEMENTS:
                query(connection, sql)
        yield cluster, proxy


@pytest.fixture
def cluster(served):
    return served[0]


@pytest.fixture
def proxy(served):
    return served[1]


@pytest.fixture
def through(proxy):
    with proxy.connect() as connection:
        yield connection


@pytest.fixture
def plain(cluster):
    with cluster.reference(autocommit=True) as connection:
        yield connection


@pytest.fixture
def start_proxy(cluster, tmp_path):
    """Yield `start_proxy(*options, **settings)`, which starts another proxy for the same cluster."""

    def start(*options, **settings):
        path = tmp_path / "schema.yaml"
        path.write_text(json.dumps(cluster.schema | {"proxy": {"users": USERS, **settings}}, ensure_ascii=False))
        return stack.enter_context(ProxyProcess(path, *options))

    with ExitStack() as stack:
        yield start
