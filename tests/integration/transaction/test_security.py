"""The documented privileges, passwords and TLS."""

import logging
import re
import secrets
import signal
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

import shardsql
from shardsql.cluster.cluster import open_cluster
from tests.integration.transaction.bank import (
    assert_raises_code,
    count_decisions,
    create_bank,
    deposit,
    read_balances,
    signal_routers_in_commit,
    wait_for_recovery,
)
from tests.integration.transaction.test_waiting import provoke_deadlock
from tests.support import Server, query, wait_until

PASSWORD = "c0rrect-Horse"
DOCUMENTED_GRANTS = re.search(r"(?s)```sql\n(.*?)```", (Path(__file__).parents[3] / "docs/security.md").read_text())[1]
RUNTIME_GRANTS, DDL_GRANTS, DEADLOCK_GRANTS = (group.splitlines()[1:] for group in DOCUMENTED_GRANTS.split("\n\n"))
DEADLOCK_ORDER = [("id = 0", "id = 1"), ("id = 1", "id = 0")]


def create_user(servers, name, grants):
    """Create a user with only `grants` on `servers`, and return the datanode URLs for it."""
    user = f"app{secrets.token_hex(4)}"
    for server in servers:
        account = f"{user}@'127.0.0.1'"
        server.run(f"CREATE USER {account} IDENTIFIED BY '{PASSWORD}'")
        for grant in grants:
            if server.kind == "mysql" or "MySQL only" not in grant:
                server.run(grant.partition(";")[0].replace("shop", name).replace("TO app", f"TO {account}"))
    return {f"dn{n}": server.url.replace("root", f"{user}:{PASSWORD}") for n, server in enumerate(servers, start=1)}


@pytest.fixture(scope="module")
def owned(make_module_cluster, datanodes):
    """Return a cluster that was created with only the documented privileges."""
    name = f"least{secrets.token_hex(4)}"
    urls = create_user(datanodes, name, RUNTIME_GRANTS + DDL_GRANTS + DEADLOCK_GRANTS)
    return create_bank(make_module_cluster, name=name, datanodes=urls)


def test_the_documented_privileges_suffice(owned):
    connection = owned.connect(autocommit=True)
    for sql in (
        "CREATE TABLE rates (code INT AUTO_INCREMENT PRIMARY KEY, rate INT)",
        "INSERT INTO rates (rate) VALUES (3)",
        "ALTER TABLE accounts ADD email VARCHAR(20) UNIQUE",
        "CREATE INDEX by_balance ON accounts (balance)",
        "UPDATE accounts SET email = 'a' WHERE id = 1",
    ):
        query(connection, sql)
    assert query(connection, "SELECT id, rate FROM accounts, rates WHERE email = 'A'") == [(1, 3)]
    query(connection, "DROP TABLE rates")
    assert set(provoke_deadlock(owned, *DEADLOCK_ORDER)) == {None, 1213}
    assert open_cluster(owned.path).can_read_lock_waits


def test_a_login_with_only_runtime_privileges(owned, make_cluster):
    urls = create_user(owned.servers, owned.name, RUNTIME_GRANTS)
    settings = {"name": owned.name, "datanodes": urls, "timeouts": {"deadlock": 1}}
    bank = make_cluster(owned.schema["rules"], owned.schema["tables"], **settings)
    with signal_routers_in_commit(bank, signal.SIGKILL, [(("after", "commit"), (10, 11))]):
        wait_for_recovery(bank)
    connection = bank.connect()
    query(connection, "START TRANSACTION WITH CONSISTENT SNAPSHOT")
    assert query(connection, "SELECT SUM(balance) FROM accounts WHERE id IN (10, 11)") == [(2,)]
    before = read_balances(bank, 0, 1)
    assert set(provoke_deadlock(bank, *DEADLOCK_ORDER)) == {None, 1213}
    assert read_balances(bank, 0, 1) == [balance + 1 for balance in before]
    assert open_cluster(bank.path).can_read_lock_waits is False
    wait_until(lambda: not count_decisions(bank))


def test_a_login_that_cannot_recover_is_warned_once(owned, make_cluster, caplog):
    if owned.servers[0].kind == "mariadb":
        pytest.skip("MariaDB asks no privilege for XA RECOVER")
    urls = create_user(
        owned.servers, owned.name, [grant for grant in RUNTIME_GRANTS if "XA_RECOVER_ADMIN" not in grant]
    )
    cluster = open_cluster(
        make_cluster(owned.schema["rules"], owned.schema["tables"], name=owned.name, datanodes=urls).path
    )
    cluster.recovery.run_recovery_pass()
    cluster.recovery.run_recovery_pass()
    assert caplog.text.count("XA_RECOVER_ADMIN") == 1


def test_no_password_is_shown_or_stored(owned, make_cluster, caplog):
    caplog.set_level(logging.DEBUG)
    connection, cluster = owned.connect(), open_cluster(owned.path)
    deposit(connection, 20, 21)
    backends = list(connection.session.transaction.connections.values())
    outputs = [connection, cluster.schema, cluster.placement, vars(cluster), shardsql.create_engine(owned.path)]
    outputs += [vars(backend) for backend in backends]

    def capture_error(operation):
        with pytest.raises(shardsql.Error) as raised:
            operation()
        return [raised.value, traceback.format_exception(raised.value)]

    owned.servers[1].run(f"KILL {backends[1].id}")
    wait_until(backends[1].is_disconnected)
    outputs += capture_error(connection.commit)
    url = owned.schema["datanodes"]["dn1"]
    for invalid_url in (
        url.replace(PASSWORD, PASSWORD + "x"),
        url + "/db",
        url + "?ssl_ca=absent.pem",
        url.replace("@", ""),
    ):
        outputs += capture_error(make_cluster({}, {}, datanodes={"dn1": invalid_url}).connect)
    for arguments in (["status", "--json"], ["check"]):
        process = owned.cli(*arguments)
        assert "dn1" in process.stdout, process.stderr
        outputs.append(process)
    for server in owned.servers:
        tables = server.run(f"SHOW TABLES FROM {owned.name}__meta")
        outputs += [server.run(f"SELECT * FROM {owned.name}__meta.`{table}`") for (table,) in tables]
    assert PASSWORD not in repr(outputs) + caplog.text


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """Yield a server whose certificate is for 127.0.0.1, with a user that requires a client certificate."""
    directory, authority = tmp_path_factory.mktemp("tls"), trustme.CA(key_type=trustme.KeyType.RSA)
    files = {"ca": authority.cert_pem, "other_ca": trustme.CA().cert_pem}
    for name, identity in (("server", "127.0.0.1"), ("client", "app@example.com")):
        issued = authority.issue_cert(identity, key_type=trustme.KeyType.RSA)
        files |= {name: issued.cert_chain_pems[0], f"{name}_key": issued.private_key_pem}
    paths = {name: directory / f"{name}.pem" for name in files}
    for name, pem in files.items():
        pem.write_to_path(paths[name])
    flags = (f"--ssl-ca={paths['ca']}", f"--ssl-cert={paths['server']}", f"--ssl-key={paths['server_key']}")
    with Server(*flags) as server:
        server.run("CREATE USER certified@'127.0.0.1' REQUIRE X509")
        server.run("GRANT ALL ON *.* TO certified@'127.0.0.1'")
        yield SimpleNamespace(server=server, paths=paths)


def connect_with_url(make_cluster, tls, url):
    url = url.format(port=tls.server.port, **tls.paths)
    return make_cluster({}, {}, [tls.server], name="secure", datanodes={"dn1": url}).connect()


@pytest.mark.parametrize(
    ("url", "encrypted"),
    [
        ("mysql://root@127.0.0.1:{port}", True),
        ("mysql://root@127.0.0.1:{port}?ssl_mode=disabled", False),
        ("mysql://root@127.0.0.1:{port}?ssl_mode=required", True),
        ("mysql://root@127.0.0.1:{port}?ssl_ca={ca}", True),
        ("mysql://root@localhost:{port}?ssl_ca={ca}&ssl_mode=verify_ca", True),
        ("mysql://certified@127.0.0.1:{port}?ssl_ca={ca}&ssl_cert={client}&ssl_key={client_key}", True),
    ],
)
def test_tls_is_used_as_the_url_says(make_cluster, tls, url, encrypted):
    connection = connect_with_url(make_cluster, tls, url)
    assert query(connection, "SELECT LENGTH(REPEAT('x', 9)), REPEAT('x', 100000)") == [(9, "x" * 100000)]
    cipher = "SHOW SESSION STATUS LIKE 'Ssl_cipher'"
    session_result, pool_result = (
        connection.session.transaction.connections["dn1"].execute(cipher),
        connection.session.cluster.pool.execute("dn1", cipher),
    )
    assert [bool(result.rows[0][1]) for result in (session_result, pool_result)] == [encrypted] * 2


@pytest.mark.parametrize(
    "url",
    [
        "mysql://root@127.0.0.1:{port}?ssl_ca={other_ca}",
        "mysql://root@127.0.0.1:{port}?ssl_mode=verify_ca",
        "mysql://root@localhost:{port}?ssl_ca={ca}",
    ],
)
def test_a_certificate_that_fails_verification_is_refused(make_cluster, tls, url):
    with pytest.raises(shardsql.OperationalError, match=r"(?i)dn1.*certificate"):
        connect_with_url(make_cluster, tls, url)


def test_a_user_who_must_show_a_certificate_is_refused_without_one(make_cluster, tls):
    with assert_raises_code(1045, "dn1"):
        connect_with_url(make_cluster, tls, "mysql://certified@127.0.0.1:{port}?ssl_ca={ca}")


def test_required_tls_never_falls_back_to_plain_text(make_cluster, make_server, tls):
    plain = make_server("--skip-ssl" if tls.server.kind == "mariadb" else "--tls-version=")
    with pytest.raises(shardsql.OperationalError, match=r"dn1.*SSL"):
        make_cluster({}, {}, [plain], datanodes={"dn1": plain.url + "?ssl_mode=required"}).connect()
    assert query(make_cluster({}, {}, [plain]).connect(), "SELECT 1") == [(1,)]
