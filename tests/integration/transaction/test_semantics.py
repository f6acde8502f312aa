"""A transaction across datanodes behaves as one on one server does."""

import random

import pytest
import sqlalchemy

import shardsql
from shardsql.cluster.cluster import open_cluster
from tests.integration.transaction.bank import (
    ACCOUNT_COUNT,
    assert_raises_code,
    catch_error_code,
    count_prepared,
    deposit,
    read_balances,
)
from tests.support import assert_same, query, wait_until

SELECT_ALL = "SELECT * FROM accounts ORDER BY id"
INCREMENT = "UPDATE accounts SET balance = balance + 1 WHERE id "
FAILING_WRITES = [
    "INSERT INTO accounts VALUES (1000, 0), (1002, 0), (1, 0)",
    "INSERT INTO accounts VALUES (1001, 0), (1003, 0), (2, 0)",
    "UPDATE accounts SET balance = IF(id = 7, 2000000, 5) WHERE id < 9",
    "UPDATE accounts SET balance = IF(id = 6, NULL, 5)",
]
SCRIPTS = {
    "failed statements in a transaction": [
        "BEGIN",
        INCREMENT + "= 0",
        *FAILING_WRITES,
        INCREMENT + "= 1",
        *FAILING_WRITES,
        "COMMIT",
    ],
    "failed statements first": [*FAILING_WRITES, INCREMENT + "IN (0, 1)", "COMMIT"],
    "savepoint before a datanode joins": [
        *(
            "BEGIN",
            INCREMENT + "= 0",
            "SAVEPOINT a",
            INCREMENT + "= 1",
            "SAVEPOINT b",
            INCREMENT + "IN (2, 3)",
            "ROLLBACK TO b",
        ),
        *(
            SELECT_ALL,
            "ROLLBACK TO A",
            "ROLLBACK TO b",
            INCREMENT + "= 5",
            "RELEASE SAVEPOINT a",
            "ROLLBACK TO a",
            "COMMIT",
        ),
    ],
    "savepoint before any joins": [
        "BEGIN",
        "SAVEPOINT a",
        INCREMENT + "< 4",
        "ROLLBACK TO a",
        INCREMENT + "> 8",
        "COMMIT",
    ],
    "read only": [
        "START TRANSACTION READ ONLY",
        SELECT_ALL,
        INCREMENT + "= 1",
        INCREMENT + "= 0",
        "COMMIT",
        INCREMENT + "= 1",
    ],
    "read only, once": ["SET TRANSACTION READ ONLY", INCREMENT + "= 1", "COMMIT", INCREMENT + "< 2", "COMMIT"],
    "read only, for the session": ["SET SESSION TRANSACTION READ ONLY", INCREMENT + "= 0", INCREMENT + "= 1", "COMMIT"],
    "read only from the next": [
        "BEGIN",
        INCREMENT + "= 0",
        "SET SESSION TRANSACTION READ ONLY",
        INCREMENT + "= 1",
        "COMMIT",
    ],
    "variables": [
        *("BEGIN", INCREMENT + "= 0", "SET @n = 41, time_zone = '+05:00', div_precision_increment = 7"),
        *(
            "UPDATE accounts SET balance = @n WHERE id = 1",
            "SELECT FROM_UNIXTIME(id), id / 3 FROM accounts WHERE id = 1",
        ),
        *("ROLLBACK", "SELECT @n, FROM_UNIXTIME(id) FROM accounts WHERE id < 2"),
    ],
    "begin commits": ["BEGIN", INCREMENT + "< 2", "BEGIN", INCREMENT + "< 4", "ROLLBACK"],
    "chain": ["BEGIN", INCREMENT + "< 2", "COMMIT AND CHAIN", INCREMENT + "< 4", "ROLLBACK"],
    "DDL commits": ["BEGIN", INCREMENT + "< 2", "DROP TABLE IF EXISTS absent", "ROLLBACK"],
    "autocommit commits": ["SET autocommit = 0", INCREMENT + "< 2", "SET autocommit = 1", "ROLLBACK"],
    "a comment at the end": [INCREMENT + "= 1 -- why", INCREMENT + "IN (1, 2, 3, 4) # why", "COMMIT"],
    "a temporary table": [
        *("CREATE TEMPORARY TABLE notes (a INT)", "BEGIN", INCREMENT + "= 1", "INSERT INTO notes VALUES (1)", "COMMIT"),
        "SELECT * FROM notes",
    ],
    "XA": [
        *(
            "XA START 'x'",
            INCREMENT + "< 2",
            "COMMIT",
            "XA END 'x'",
            "XA COMMIT 'x'",
            "XA PREPARE 'x'",
            "XA COMMIT 'x'",
        ),
        *("XA START 'y', 'z'", INCREMENT + "< 4", "XA END 'y', 'z'", "XA ROLLBACK 'y', 'z'"),
        *("XA START 'x'", INCREMENT + "= 1", "XA END 'x'", "XA COMMIT 'x' ONE PHASE"),
    ],
}


@pytest.fixture
def pair(bank):
    """Return a function that connects to an unsharded server and to the cluster, which have the same rows."""
    plain = bank.reference(autocommit=True)
    query(plain, "DROP TABLE IF EXISTS accounts")
    query(plain, "CREATE TABLE accounts (id INT PRIMARY KEY, balance INT NOT NULL, CHECK (balance < 1000000))")
    query(plain, "INSERT INTO accounts VALUES " + ",".join(f"({n}, 0)" for n in range(ACCOUNT_COUNT)))
    return lambda autocommit: (bank.reference(autocommit), bank.connect(autocommit=autocommit))


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("script", SCRIPTS)
def test_as_on_one_server(pair, script, autocommit):
    connections = pair(autocommit)
    for sql in (*SCRIPTS[script], SELECT_ALL):
        assert_same(*connections, sql)
    assert_same(*pair(True), SELECT_ALL)


@pytest.mark.parametrize("autocommit", [False, True])
def test_random_transactions_as_on_one_server(pair, autocommit):
    connections, rng = pair(autocommit), random.Random(3)
    choices = [
        "BEGIN",
        "COMMIT",
        "ROLLBACK",
        *FAILING_WRITES,
        INCREMENT + "< 6",
        *(f"{INCREMENT}= {n}" for n in range(4)),
    ]
    choices += [
        f"{verb} {name}" for verb in ("SAVEPOINT", "SAVEPOINT", "ROLLBACK TO", "RELEASE SAVEPOINT") for name in "ab"
    ]
    for _ in range(600):
        assert_same(*connections, rng.choice(choices))
        if rng.random() < 0.1:
            assert_same(*connections, SELECT_ALL)
    assert_same(*connections, SELECT_ALL)


@pytest.mark.parametrize(
    ("before", "between", "sees_commits"),
    [
        ([], [], False),
        (["SET TRANSACTION ISOLATION LEVEL READ COMMITTED"], [], True),
        (["SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED"], [], True),
        (["SET TRANSACTION ISOLATION LEVEL READ COMMITTED", "BEGIN", "COMMIT"], [], False),
        ([], ["SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED"], False),
    ],
)
def test_the_isolation_level_holds_on_a_datanode_that_joins_later(bank, before, between, sees_commits):
    reader, read = bank.connect(), "SELECT balance FROM accounts WHERE id = "
    for sql in (*before, read + "0", *between, read + "1"):
        query(reader, sql)
    deposit(bank.connect(autocommit=True), 1)
    assert query(reader, read + "1") == [(int(sees_commits),)]


def test_a_pooled_connection_comes_back_without_its_transaction(bank):
    engine = shardsql.create_engine(bank.path, pool_size=1, max_overflow=0)
    with engine.connect().execution_options(isolation_level="READ COMMITTED") as connection:
        for sql in (INCREMENT + "< 2", "SAVEPOINT a"):
            connection.exec_driver_sql(sql)
    with engine.connect() as connection:
        assert connection.get_isolation_level() == "REPEATABLE READ"
        assert connection.exec_driver_sql("SELECT SUM(balance) FROM accounts").scalar() == 0
        deposit(bank.connect(autocommit=True), 0, 1)
        assert connection.exec_driver_sql("SELECT SUM(balance) FROM accounts").scalar() == 0
        with pytest.raises(sqlalchemy.exc.OperationalError, match="1305"):
            connection.exec_driver_sql("ROLLBACK TO a")
    engine.dispose()


def kill_server_connection(cluster, connection, datanode):
    server, server_connection = (
        cluster.servers[int(datanode[2:]) - 1],
        connection.session.transaction.connections[datanode],
    )
    server.run(f"KILL {server_connection.id}")
    wait_until(server_connection.is_disconnected)


@pytest.mark.parametrize("datanode", ["dn1", "dn2"])
def test_no_write_commits_once_a_lock_it_relied_on_is_lost(bank, datanode):
    connection, written = bank.connect(), int(datanode == "dn1")
    query(connection, "SELECT * FROM accounts WHERE id IN (0, 1) FOR UPDATE")
    deposit(connection, written)
    kill_server_connection(bank, connection, datanode)
    with assert_raises_code(2013, datanode):
        connection.commit()
    assert read_balances(bank, 0, 1) == [0, 0]


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
def test_a_first_datanode_that_got_no_statement_still_decides_in_a_transaction(bank_of_three, autocommit, end):
    connection = bank_of_three.connect(autocommit=autocommit)
    connection.begin()
    deposit(connection, 0, amount=0)
    transaction = connection.session.transaction
    transaction.restart()
    transaction.record_table_access()
    transaction.start_branch("dn1")  # As when another datanode that the statement needed was down.
    deposit(connection, 1, 2)
    query(connection, end)
    assert read_balances(bank_of_three, 1, 2) == [int(end == "COMMIT")] * 2


@pytest.fixture
def engine(bank):
    engine = shardsql.create_engine(bank.path)
    yield engine
    engine.dispose()


@pytest.mark.parametrize("accounts", [(), (0,), (1,), (1, 0)])
@pytest.mark.parametrize(
    ("prepare", "end"), [(True, "commit"), (False, "commit"), (True, "rollback"), (False, "rollback")]
)
def test_begin_twophase(bank, engine, accounts, prepare, end):
    with engine.connect() as connection:
        transaction = connection.begin_twophase()
        for account in accounts:
            connection.exec_driver_sql(f"{INCREMENT}= {account}")
        if prepare:
            transaction.prepare()
            assert read_balances(bank, 0, 1) == [0, 0]
        getattr(transaction, end)()
    assert read_balances(bank, 0, 1) == [int(end == "commit" and n in accounts) for n in (0, 1)]
    assert not count_prepared(bank)


@pytest.mark.parametrize("verb", ["COMMIT", "ROLLBACK"])
def test_a_prepared_transaction_waits_for_its_coordinator(bank, verb):
    connection = bank.connect()
    for sql in ("XA START 'order 7'", INCREMENT + "< 2", "XA END 'order 7'", "XA PREPARE 'order 7'"):
        query(connection, sql)
    with assert_raises_code(1399, "PREPARED"):
        deposit(connection, 5)
    connection.close()
    assert open_cluster(bank.path).recovery.run_recovery_pass() == []
    other = bank.connect(autocommit=True)
    assert [row[3] for row in query(other, "XA RECOVER")] in (["order 7"], [b"order 7"])
    wait_until(lambda: catch_error_code(query, other, f"XA {verb} 'order 7'") is None)
    assert (count_prepared(bank), read_balances(bank, 0, 1)) == (0, [int(verb == "COMMIT")] * 2)


def test_a_coordinator_cannot_commit_what_was_lost(bank):
    connection = bank.connect()
    query(connection, "XA START 'x'")
    deposit(connection, 0, 1)
    kill_server_connection(bank, connection, "dn2")
    query(connection, "XA END 'x'")
    with assert_raises_code(2013, "dn2"):
        query(connection, "XA PREPARE 'x'")
    with assert_raises_code(2013, "rolled back"):
        query(connection, "XA COMMIT 'x'")
    query(connection, "XA ROLLBACK 'x'")
    assert (count_prepared(bank), read_balances(bank, 0, 1)) == (0, [0, 0])
