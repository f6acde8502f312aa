"""The harness of the fault-injection test: a cluster behind relays, router processes, and the faults of one seed.

A seed fixes the choice and order of the faults. Their timing against the workload varies from run to run.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pymysql

from tests.integration.cluster.replication import workload
from tests.support import query, wait_until
from tests.support.replication import (
    is_writable,
    reset_replication,
    set_semi_sync,
    start_replication,
    wait_for_replicas,
)

RULES = {"bank": {"function": "routing_table", "libraries": ["dn1", "dn2"]}}
TABLES = {"entries": {"rule": "bank", "key": "account"}}
_PROGRESS_TIMEOUT = 30
_CLIENTS = (
    "SELECT id FROM information_schema.processlist"
    " WHERE id <> CONNECTION_ID() AND user = 'root' AND command NOT LIKE 'Binlog Dump%'"
)


def get_pid(server):
    return int((server.directory / "server.pid").read_text())


def kill_clients(server, scope="CONNECTION"):
    """Send a plain KILL, which is hard on MariaDB, to every client of `server`."""
    with server.connect() as connection:
        for (client_id,) in query(connection, _CLIENTS):
            with suppress(pymysql.Error):  # It has disconnected.
                query(connection, f"KILL {scope} {client_id}")


def reset_member(server):
    """Make `server` a writable server with no history, whatever an earlier seed left on it."""
    set_semi_sync(server, False)
    kill_clients(server)
    wait_until(lambda: not server.run(f"{_CLIENTS} AND command = 'Killed'"))
    server.run("STOP REPLICA")
    server.run("SET GLOBAL read_only = 0")
    for format_id, length, _, data in server.run("XA RECOVER"):
        with suppress(pymysql.OperationalError):  # MariaDB reports that an empty branch was already rolled back.
            server.run("XA ROLLBACK %s, %s, %s", [data[:length], data[length:], format_id])
    if server.kind == "mysql":
        server.run("RESET PERSIST")
    reset_replication(server)


class Scenario:
    """One seed's cluster. dn1 is a primary with one or two semi-synchronous replicas, and dn2 is a single server."""

    def __init__(self, seed, make_cluster, member_relays, plain_relay):
        self.random = random.Random(seed)
        self.events = []
        self.failover_count = 0
        self.members = [relay.server for relay in member_relays[: self.random.choice([2, 3, 3])]]
        self.primary, self.plain = self.members[0], plain_relay.server
        self.relays = {relay.server: relay for relay in (*member_relays, plain_relay)}
        self.routers = []
        self._crashed, self._paused, self._partitions = {}, set(), set()
        self._partitioned_from_operator = None
        self._start_time = time.monotonic()
        timeouts = {"connect": 1, "hung": 4} | self.random.choice([{}, {"statement": 0.5}])
        self.cluster = make_cluster(RULES, TABLES, [member_relays[0], plain_relay], timeouts=timeouts)
        self.cluster.schema["datanodes"]["dn1"] = {
            "url": member_relays[0].url,
            "replicas": [self.relays[replica].url for replica in self.replicas],
        }
        self.cluster.save()
        self.journal_path = self.cluster.path.with_name("journal.jsonl")
        self.error_path = self.cluster.path.with_name("routers.log")
        self.journal_path.touch()
        self.log_event(f"{len(self.replicas)} replicas, timeouts {timeouts}, files in {self.cluster.path.parent}")

    @property
    def replicas(self):
        return [member for member in self.members if member is not self.primary]

    def get_name(self, server):
        return "dn2" if server is self.plain else f"member {self.members.index(server)}"

    def log_event(self, text):
        self.events.append(f"{time.monotonic() - self._start_time:5.1f} s  {text}")

    def read_journal(self):
        return [json.loads(line) for line in self.journal_path.read_text().split("\n")[:-1]]

    def set_up(self):
        for server in self.relays:
            if server is not self.plain:
                reset_member(server)
        for replica in self.replicas:
            is_mariadb = replica.kind == "mariadb"
            replica.run(
                f"CHANGE {'MASTER TO MASTER' if is_mariadb else 'REPLICATION SOURCE TO SOURCE'}_CONNECT_RETRY=1"
            )
            start_replication(replica, self.relays[self.primary])
        set_semi_sync(self.primary, True, replicas=len(self.replicas))
        with self.cluster.connect(autocommit=True) as connection:
            query(connection, workload.CREATE_TABLE)
        wait_for_replicas(*self.members)
        self.routers = [self.start_router(), self.start_router()]
        self.wait_for_progress()

    def start_router(self):
        with self.error_path.open("a") as errors:
            command = [sys.executable, "-m", workload.__name__, self.cluster.path, self.journal_path]
            return subprocess.Popen(command, stderr=errors)

    def wait_for_progress(self):
        """Wait until every router has begun and completed an operation of each kind."""
        since = time.monotonic_ns()
        missing = {(router.pid, kind) for router in self.routers for kind in workload.KINDS}
        while missing:
            time.sleep(0.1)
            records = [record for record in self.read_journal() if record["id"] > since]
            missing -= {(record["pid"], record["kind"]) for record in records if "error" not in record}
            assert not (errors := self.error_path.read_text()).count("Traceback"), errors
            assert time.monotonic_ns() < since + _PROGRESS_TIMEOUT * 10**9, (
                f"no success in {_PROGRESS_TIMEOUT} s for {missing}; the last operations were {records[-4:]}"
            )
        self.log_event("every router works")

    def inject_faults(self):
        """Disturb the cluster, usually while commits wait for replicas, and then try to replace the primary."""
        if self.random.random() < 0.25:
            self.fail_over()
        if self.random.random() < 0.7:
            self.partition_replicas()
            self.sleep(0.2, 0.5)
        faults = [
            self.restart_primary,
            self.restart_other_server,
            self.kill_primary_clients,
            self.kill_router,
            self.pause_router,
            self.pause_other_server,
            self.wait_for_recovery_pass,
        ]
        for fault in self.random.sample(faults, 2):
            fault()
            self.sleep(0.1, 0.7)
        old_primary = self.primary
        is_router_isolated = self.random.random() < 0.5
        if is_router_isolated:
            self.isolate_router()
        self.random.choice([self.crash_server, self.pause_server, self.partition_primary])(old_primary)
        self.fail_over()
        self.resume_all()
        if is_router_isolated and old_primary not in self._crashed and self.random.random() < 0.5:
            self.crash_server(old_primary)
        self.start_crashed_servers()
        self.sleep(0.5, 1.5)

    def sleep(self, min_seconds, max_seconds):
        time.sleep(self.random.uniform(min_seconds, max_seconds))

    def wait_for_recovery_pass(self):
        self.log_event("wait for a recovery pass")
        self.sleep(2, 3)

    def restart_primary(self):
        self.crash_server(self.primary)
        self.start_crashed_servers()
        self.sleep(0.5, 2)

    def restart_other_server(self):
        self.crash_server(self.random.choice([self.plain, *self.replicas]))
        self.start_crashed_servers()

    def pause_other_server(self):
        server = self.random.choice([self.plain, *self.replicas])
        self.pause_server(server)
        self.sleep(0.5, 2)
        self.resume_server(server)

    def kill_primary_clients(self):
        scope = self.random.choice(["QUERY", "CONNECTION"])
        self.log_event(f"KILL {scope} of every client of {self.get_name(self.primary)}")
        kill_clients(self.primary, scope)

    def kill_router(self):
        self.log_event("kill -9 router 1, and start another")
        self.routers[1].kill()
        self.routers[1].wait()
        self.routers[1] = self.start_router()

    def pause_router(self):
        index = self.random.randrange(len(self.routers))
        self.log_event(f"pause router {index}")
        self.routers[index].send_signal(signal.SIGSTOP)

    def crash_server(self, server):
        """Kill `server`. It will restart in its role, except that a primary may lose semi-synchronous replication."""
        keeps_semi_sync = self.random.random() < 0.6
        if server is self.plain:
            flags = []
        elif not is_writable(server):
            flags = ["--read-only"]
        else:
            side = "master" if server.kind == "mariadb" else "source"
            flags = [f"--rpl-semi-sync-{side}-enabled=ON"] if keeps_semi_sync else []
        self.log_event(f"crash {self.get_name(server)}")
        server.kill()
        self._crashed[server] = flags

    def start_crashed_servers(self):
        while self._crashed:
            server, flags = self._crashed.popitem()
            original_flags, server.flags = server.flags, server.flags + flags
            try:
                server.start()
            finally:
                server.flags = original_flags
            self.apply_partitions()
            self.log_event(f"started {self.get_name(server)} with {flags}")

    def pause_server(self, server):
        self.log_event(f"pause {self.get_name(server)}")
        self._paused.add(server)
        server.pause()

    def resume_server(self, server):
        self.log_event(f"resume {self.get_name(server)}")
        self._paused.remove(server)
        server.resume()

    def resume_all(self):
        for server in tuple(self._paused):
            self.resume_server(server)
        for router in self.routers:
            router.send_signal(signal.SIGCONT)

    def partition_replicas(self):
        self.log_event(f"partition the replicas from {self.get_name(self.primary)}")
        self._partitions |= {(replica, self.primary) for replica in self.replicas}
        self.apply_partitions()

    def apply_partitions(self):
        """Block each partitioned replica by its current pid, which a restart changes."""
        for replica, source in self._partitions:
            self.relays[source].block(get_pid(replica))

    def isolate_router(self):
        """Leave router 0 with the primary alone, or with the primary and dn2."""
        servers = [*self.replicas, *self.random.choice([[self.plain], [self.plain], []])]
        self.log_event(f"partition router 0 from {', '.join(map(self.get_name, servers))}")
        for server in servers:
            self.relays[server].block(self.routers[0].pid)

    def partition_primary(self, server):
        """Leave `server` with router 0 as its only client."""
        self.partition_replicas()
        self.log_event(f"partition router 1 and the operator from {self.get_name(server)}")
        self.relays[server].block(self.routers[1].pid)
        self._partitioned_from_operator = server

    def run_command(self, *arguments):
        """Run the command line as the operator. Return its JSON output, or None if it has none."""
        command = [sys.executable, "-m", "shardsql", *arguments, "--json"]
        environment = os.environ | {"SHARDSQL_SCHEMA": str(self.cluster.path)}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                if self._partitioned_from_operator:
                    self.relays[self._partitioned_from_operator].block(process.pid)
                output, errors = (data.decode() for data in process.communicate(timeout=90))
            finally:
                process.kill()
        self.log_event(f"{' '.join(arguments)} exits {process.returncode}: {' '.join((output + errors).split())}")
        assert "Traceback" not in errors
        return json.loads(output) if output.strip() else None

    def fail_over(self):
        """Run `failover`, which may refuse."""
        if outcome := self.run_command("failover", "dn1", "--timeout", "5"):
            port = int(outcome["primary"].rpartition(":")[2])
            self.primary = next(member for member in self.members if self.relays[member].port == port)
            self.failover_count += 1

    def remove_faults(self):
        self.resume_all()
        self.start_crashed_servers()
        self._partitions.clear()
        self._partitioned_from_operator = None
        for relay in self.relays.values():
            relay.unblock_all()

    def heal(self):
        """Remove every fault, require that the routers work again, kill them, and recover what they left."""
        self.log_event("heal")
        self.remove_faults()
        if any("can't be finished safely" in event for event in self.events):
            self.fail_over()  # As that message instructs.
        self.run_command("failover", "dn1", "--rejoin")  # It may report that the old primary must be rebuilt.
        self.wait_for_progress()
        self.stop_routers()
        self.run_command("recover")

    def stop_routers(self):
        for router in self.routers:
            router.kill()
            router.wait()

    def close(self):
        self.stop_routers()
        self.remove_faults()

    def read_entries(self):
        """Return the (account, operation, amount) rows, read from the two primaries directly."""
        return [
            row
            for index, server in enumerate((self.primary, self.plain))
            for row in server.run(f"SELECT * FROM {self.cluster.name}__bank_0{index}_g1.entries")
        ]

    def list_prepared_branches(self):
        rows = [*self.primary.run("XA RECOVER"), *self.plain.run("XA RECOVER")]
        return [data for *_, data in rows if self.cluster.name in str(data)]
