"""A switch leaves every member replicating, or says which one can't."""

from contextlib import ExitStack

import pytest
import trustme

from tests.support import query, start_servers
from tests.support.replication import (
    get_replication_flags,
    get_source_port,
    is_writable,
    reset_replication,
    wait_for_replicas,
)


def use_login(bank, password, privileges="ALL"):
    user = bank.cluster.name
    bank.primary.run(f"CREATE USER {user}@'127.0.0.1' IDENTIFIED BY '{password}'")
    bank.primary.run(f"GRANT ALL ON *.* TO {user}@'127.0.0.1'")
    if privileges != "ALL":
        bank.primary.run(f"REVOKE REPLICATION SLAVE ON *.* FROM {user}@'127.0.0.1'")
    wait_for_replicas(bank.primary, *bank.replicas)
    url, *replicas = (f"mysql://{user}:{password}@127.0.0.1:{server.port}" for server in (bank.primary, *bank.replicas))
    bank.cluster.schema["datanodes"]["dn1"] = {"url": url, "replicas": replicas}
    bank.cluster.save()


@pytest.mark.parametrize(
    ("password", "privileges", "reason"),
    [("p" * 100, "ALL", "has 100 bytes"), ("short", "no replication", "lacks the privilege REPLICATION SLAVE")],
    ids=["password", "privilege"],
)
def test_a_login_that_cannot_replicate_stops_a_switch_before_it_begins(open_bank, password, privileges, reason):
    bank = open_bank()
    use_login(bank, password, privileges)
    assert reason in " ".join(bank.cli("failover", "dn1").stderr.split())
    assert is_writable(bank.primary)
    assert [get_source_port(replica) for replica in bank.replicas] == [bank.primary.port] * 2


def test_a_member_that_fails_to_follow_is_an_error(open_bank):
    bank = open_bank(semi_sync=False)
    winner, broken = bank.replicas
    prefix = "MASTER TO MASTER" if broken.kind == "mariadb" else "REPLICATION SOURCE TO SOURCE"
    for statement in ("STOP REPLICA", f"CHANGE {prefix}_PASSWORD = 'wrong'", "START REPLICA"):
        broken.run(statement)
    process = bank.cli("failover", "dn1", "--to", f"127.0.0.1:{winner.port}")
    assert process.returncode == 1
    assert f"{broken.port} does not replicate from the primary" in " ".join(process.stderr.split())
    assert f"{broken.port} replicates" not in process.stdout
    assert is_writable(winner)


def test_roles_are_persisted_on_mysql(open_bank):
    bank = open_bank()
    if bank.primary.kind == "mariadb":
        pytest.skip("MariaDB has no SET PERSIST")
    bank.fail_over()
    persisted = "SELECT * FROM performance_schema.persisted_variables"
    old, new = (dict(server.run(persisted)) for server in (bank.primary, bank.replicas[0]))
    names = ("read_only", "super_read_only", "rpl_semi_sync_source_enabled")
    assert [old[name] for name in names] == ["ON", "ON", "OFF"]
    assert [new[name] for name in names] == ["OFF", "OFF", "ON"]


def test_the_old_primary_follows_a_winner_that_requires_tls(make_cluster, tmp_path):
    certificate = trustme.CA().issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    flags = (f"--ssl-cert={tmp_path}/server.pem", f"--ssl-key={tmp_path}/server.pem")
    with ExitStack() as stack:
        old, new = (stack.enter_context(server) for server in start_servers(2, *get_replication_flags(), *flags))
        reset_replication(old, new)
        cluster = make_cluster({}, {}, [old])
        cluster.schema["datanodes"]["dn1"] = {"url": old.url, "replicas": [new.url]}
        cluster.save()
        connection = cluster.connect(autocommit=True)
        query(connection, "CREATE TABLE t (id INT PRIMARY KEY)")
        new.run("SET GLOBAL require_secure_transport = ON")
        process = cluster.cli("failover", "dn1")
        assert process.returncode == 0, process.stderr
        assert get_source_port(old) == new.port
        connection.close()
