from contextlib import ExitStack

import pytest

from tests.integration.transaction.bank import create_bank, reset_accounts
from tests.support import start_servers


@pytest.fixture(scope="module")
def _module_bank(make_module_cluster):
    return create_bank(make_module_cluster)


@pytest.fixture
def bank(_module_bank):
    """Yield a cluster with even accounts on dn1 and odd accounts on dn2."""
    yield _module_bank
    reset_accounts(_module_bank)


@pytest.fixture(scope="module")
def _module_bank_of_three(make_module_cluster, datanodes, reference):
    return create_bank(make_module_cluster, [*datanodes, reference])


@pytest.fixture
def bank_of_three(_module_bank_of_three):
    yield _module_bank_of_three
    reset_accounts(_module_bank_of_three)


@pytest.fixture(scope="module")
def mortal_servers():
    """Yield two durable servers with binary logs, which tests may kill."""
    with ExitStack() as stack:
        flags = ("--log-bin=binlog", "--sync-binlog=1")
        yield [stack.enter_context(server) for server in start_servers(2, *flags, durable=True)]
