"""Fixtures for tests of behaviour that differs between server versions. CI runs them on every tested version."""

import pytest

from tests.integration.admin.migration.conftest import RULES, source  # noqa: F401 (a fixture)
from tests.support import assert_same

BY_ID = {"rule": "main", "key": "id"}


@pytest.fixture
def connect_both(make_cluster):
    """connect_both(tables): autocommit connections to the reference server and to a new cluster."""

    def connect(tables):
        cluster = make_cluster(RULES, tables)
        return cluster.reference(autocommit=True), cluster.connect(autocommit=True)

    return connect


def assert_all_same(connections, *statements):
    """Require each statement to succeed, with the same result on both connections."""
    for sql in statements:
        outcome = assert_same(*connections, sql)
        assert outcome.error is None, f"{sql}: {outcome.message}"
