"""Logins, limits, bad packets, KILL and shutdown."""

import datetime
import os
import random
import signal
import socket
import ssl
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pymysql
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pymysql import _auth
from pymysql.constants import CLIENT, COMMAND

from tests.integration.proxy import raw
from tests.integration.proxy.raw import build_packet, catch_error_code, connect_raw, prefix_length, read_until_closed
from tests.integration.proxy.running import HOST
from tests.support import query, wait_until

SCRAMBLE_FUNCTIONS = {
    b"mysql_native_password": _auth.scramble_native_password,
    b"caching_sha2_password": _auth.scramble_caching_sha2,
}
FLAGS = CLIENT.PROTOCOL_41 | CLIENT.SECURE_CONNECTION | CLIENT.PLUGIN_AUTH
QUIT = build_packet(b"\1")


def build_login_payload(handshake, plugin, password=b"s3cret"):
    rest = handshake.partition(b"\0")[2]
    scramble = SCRAMBLE_FUNCTIONS[plugin](password, rest[4:12] + rest[31:43])
    return struct.pack("<IIB23x", FLAGS, 2**24, 45) + b"app\0" + prefix_length(scramble) + plugin + b"\0"


def is_running(servers, fragment):
    sql = "SELECT 1 FROM information_schema.processlist WHERE INSTR(info, %s) AND id <> CONNECTION_ID()"
    return any(server.run(sql, [fragment]) for server in servers)


@pytest.mark.parametrize("plugin", SCRAMBLE_FUNCTIONS)
@pytest.mark.parametrize("password", [b"s3cret", b"wrong"])
def test_both_authentication_plugins(proxy, plugin, password):
    sock, handshake = connect_raw(proxy.port)
    with sock:
        sock.sendall(
            build_packet(build_login_payload(handshake, plugin, password), 1)
            + build_packet(b"\3SELECT 'in' AS side")
            + QUIT
        )
        output = read_until_closed(sock)
    assert (b"side" in output, b"Access denied" in output) == (password == b"s3cret", password != b"s3cret")


def test_only_listed_users_log_in(proxy):
    for user, password in (("app", ""), ("app", "pässword"), ("root", ""), ("nobody", "s3cret"), ("", "")):
        assert catch_error_code(proxy.connect, user, password=password.encode()) == 1045
    with proxy.connect("other", database=None) as other:
        assert query(other, "SELECT COUNT(*) FROM accounts") == [(40,)]


def test_no_command_runs_before_a_login(proxy, through):
    for number in (0, 1):
        sock, _ = connect_raw(proxy.port)
        with sock:
            sock.sendall(build_packet(b"\3DELETE FROM accounts", number))
            assert read_until_closed(sock)[4] == 0xFF
    assert query(through, "SELECT COUNT(*) FROM accounts") == [(40,)]


@pytest.mark.parametrize(
    ("proxy_settings", "cause"),
    [
        ({}, "no `proxy.users`"),
        ({"users": {"app": ""}}, "empty password"),
        ({"users": {"a": "b"}, "tls_cert": "no"}, "tls_cert"),
    ],
)
def test_invalid_settings_prevent_startup(make_cluster, proxy_settings, cause):
    process = make_cluster({}, {}, proxy=proxy_settings).cli("serve", "--port", 0)
    assert process.returncode == 1
    assert cause in process.stderr


def test_tls(start_proxy, tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=proxy")
    years = datetime.datetime(2000, 1, 1), datetime.datetime(2200, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *years).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    (tmp_path / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    proxy = start_proxy(tls_cert="cert.pem", tls_key="key.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(tmp_path / "cert.pem")
    with proxy.connect(ssl=context, ssl_disabled=False) as secure:
        assert query(secure, "SHOW STATUS LIKE 'Ssl_version'")[0][1].startswith("TLS")
        assert query(secure, "SELECT REPEAT('x', 300000)") == [("x" * 300000,)]
    assert catch_error_code(proxy.connect) == 3159


def test_limits(start_proxy):
    proxy = start_proxy(max_connections=2, max_packet="1KB", login_timeout=1.5, idle_timeout=1.5)
    first = proxy.connect()
    silent, _ = connect_raw(proxy.port)
    assert catch_error_code(proxy.connect) == 1040
    assert catch_error_code(query, first, f"SELECT '{'x' * 1024}'") == 1153
    first.close()
    with silent:
        assert read_until_closed(silent) == b""
    admitted = []  # A closed connection's slot is freed a moment later, so a second attempt could be refused.
    wait_until(lambda: catch_error_code(lambda: admitted.append(proxy.connect())) is None)
    with admitted[0] as idle:
        idle._sock.settimeout(30)
        assert read_until_closed(idle._sock) == b""


def mutate_bytes(rng, data):
    data = bytearray(data[: rng.randrange(1, len(data) + 1)] if rng.random() < 0.3 else data)
    for _ in range(rng.randrange(4)):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 251, 252, 253, 254, 255, rng.randrange(256)])
    return bytes(data)


def test_a_malformed_packet_harms_only_its_own_connection(proxy, through):
    rng = random.Random(1)
    values = [
        (3, b"\1\0\0\0"),
        (253, prefix_length(b"abc")),
        (12, prefix_length(b"\xe8\7\2\3\4\5\6")),
        (11, b"\0"),
        (5, b"\1" * 8),
    ]
    bound = b"\0\1" + b"".join(struct.pack("<H", kind) for kind, _ in values) + b"".join(data for _, data in values)
    commands = [
        *[b"\x17\1\0\0\0\0\1\0\0\0" + bound] * 4,
        b"\x18\1\0\0\0\1\0data",
        b"\x16SELECT a.id, ? FROM accounts a",
        b"\3SET NAMES latin1, @@session.time_zone = @a",
        b"\3SHOW COLUMNS FROM `kinds` /*! WHERE 1.5 */",
        b"\x11app\0\2ab\0\x2d\0mysql_native_password\0",
        b"\4accounts\0%",
        b"\x1b\0\0",
        b"\x19\1\0\0\0",
    ]
    query(through, "BEGIN")
    for iteration in range(300):
        sock, handshake = connect_raw(proxy.port)
        valid = build_packet(build_login_payload(handshake, b"mysql_native_password"), 1)
        if iteration % 3:
            fuzzed = [build_packet(mutate_bytes(rng, rng.choice(commands))) for _ in range(6)]
            stream = valid + build_packet(b"\x16SELECT ?, ?, ?, ?, ?") + b"".join(fuzzed) + rng.randbytes(iteration % 7)
        else:
            stream = mutate_bytes(rng, valid)
        with sock:
            sock.sendall(stream)
            with suppress(OSError):
                sock.shutdown(socket.SHUT_WR)
            read_until_closed(sock)
    assert query(through, "SELECT COUNT(*) FROM accounts") == [(40,)]
    assert proxy.read_stderr() == ""


@pytest.mark.parametrize("asleep", [False, True])
def test_a_client_that_disconnects_is_rolled_back(datanodes, proxy, through, asleep):
    client = proxy.connect(autocommit=False)
    query(client, "UPDATE accounts SET balance = 9")
    if asleep:
        client._execute_command(COMMAND.COM_QUERY, "SELECT SLEEP(601)")
        wait_until(lambda: is_running(datanodes, "SLEEP(601)"))
    client._force_close()
    assert query(through, "SELECT DISTINCT balance FROM accounts FOR UPDATE") == [(0,)]


def test_kill_reaches_every_worker(datanodes, start_proxy):
    proxy = start_proxy("--workers", "3")
    with proxy.connect() as killer, proxy.connect("other") as other_user, ThreadPoolExecutor(4) as threads:
        victims = [proxy.connect(autocommit=False) for _ in range(4)]
        query(victims[0], "UPDATE accounts SET balance = 3 WHERE id < 3")
        sleeps = [f"SELECT SLEEP(61{n}) FROM accounts" for n in range(len(victims))]
        outcomes = [threads.submit(catch_error_code, query, *pair) for pair in zip(victims, sleeps, strict=True)]
        wait_until(lambda: all(is_running(datanodes, sql[7:17]) for sql in sleeps))
        assert catch_error_code(query, other_user, f"KILL {victims[0].thread_id()}") == 1095
        for victim in victims:
            query(killer, f"KILL QUERY {victim.thread_id()}")
        assert [outcome.result() for outcome in outcomes] == [1317] * 4
        assert query(victims[0], "SELECT SUM(balance) FROM accounts") == [(6,)]
        for victim in victims:
            raw.send_command(killer, COMMAND.COM_PROCESS_KILL, struct.pack("<I", victim.thread_id()))
            assert catch_error_code(query, victim, "SELECT 1") in (2006, 2013)
        assert query(killer, "SELECT DISTINCT balance FROM accounts FOR UPDATE") == [(0,)]


def test_kill_stops_rows_that_are_streaming(proxy, through):
    with proxy.connect() as victim:
        cursor = victim.cursor(pymysql.cursors.SSCursor)
        cursor.execute("SELECT REPEAT(a.name, 100) FROM accounts a, accounts b, accounts c, accounts d")
        query(through, f"KILL QUERY {victim.thread_id()}")
        assert catch_error_code(cursor.fetchall) == 1317
        assert query(victim, "SELECT COUNT(*) FROM accounts") == [(40,)]


def test_a_worker_that_dies_is_replaced(start_proxy):
    proxy = start_proxy("--workers", "2", max_connections=1)
    with proxy.connect() as orphan:
        listing = subprocess.run(["pgrep", "-P", str(proxy.process.pid)], capture_output=True, check=True)
        for worker in listing.stdout.split():
            os.kill(int(worker), signal.SIGKILL)
        wait_until(lambda: catch_error_code(orphan.ping, reconnect=False))
    wait_until(lambda: catch_error_code(lambda: proxy.connect().close()) is None)


def test_a_lost_datanode_is_an_error_that_a_client_can_read(datanodes, through):
    query(through, "BEGIN")
    query(through, "UPDATE accounts SET name = 'lost' WHERE id = 4")
    ((connection_id, _),) = query(
        through, "SELECT CONNECTION_ID(), IS_USED_LOCK('none')"
    )  # Then it is the home datanode's.
    datanodes[0].run("KILL %s", [connection_id])
    with pytest.raises(pymysql.OperationalError, match=r"1158.*datanode dn1:"):
        query(through, "SELECT * FROM accounts WHERE id = 4")
    through.rollback()
    assert query(through, "SELECT name FROM accounts WHERE id = 4") == [("n4",)]


def is_listening(port):
    with socket.socket() as sock:
        return sock.connect_ex((HOST, port)) == 0


@pytest.mark.parametrize("workers", ["1", "2"])
def test_sigterm_lets_transactions_end(start_proxy, through, workers):
    proxy = start_proxy("--workers", workers)
    with proxy.connect() as idle, proxy.connect(autocommit=False) as busy:
        query(busy, "REPLACE INTO notes (id, words) VALUES (20, %s)", [workers])
        proxy.process.send_signal(signal.SIGTERM)
        idle._sock.settimeout(30)
        assert read_until_closed(idle._sock) == b""
        wait_until(lambda: not is_listening(proxy.port))
        query(busy, "REPLACE INTO notes (id, words) VALUES (21, %s)", [workers])
        busy.commit()
        assert proxy.process.wait(30) == 0
    assert query(through, "SELECT words FROM notes WHERE id IN (20, 21)") == [(workers,)] * 2


def test_draining_times_out(start_proxy, through):
    proxy = start_proxy(drain_timeout=0.2)
    with proxy.connect(autocommit=False) as stuck:
        query(stuck, "UPDATE accounts SET balance = 9")
        proxy.process.terminate()
        assert proxy.process.wait(30) == 0
    assert query(through, "SELECT DISTINCT balance FROM accounts FOR UPDATE") == [(0,)]
