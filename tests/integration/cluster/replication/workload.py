"""A router process for the fault-injection test: `python workload.py SCHEMA_PATH JOURNAL_PATH`.

It appends one JSON line to the journal for each operation that ends. An operation's id is the time at which it began,
by the monotonic clock, which all processes share. Even accounts are on dn1, odd ones on dn2.
"""

import json
import os
import sys
import threading
import time

import shardsql

CREATE_TABLE = "CREATE TABLE entries (account INT, operation BIGINT, amount INT, PRIMARY KEY (account, operation))"
TRANSFERS = {"transfer from dn1": (0, 1), "transfer from dn2": (3, 2)}
KINDS = (*TRANSFERS, "deposit", "read")
DEPOSIT_ACCOUNT = 4
INTERVAL_SECONDS = 0.1
MAX_OPERATION_COUNT = 5000
_INSERT = "INSERT INTO entries VALUES (%s, %s, %s)"


def run_operation(connection, kind, operation_id):
    """Run one operation. A read returns the id of the newest deposit."""
    with connection.cursor() as cursor:
        if kind == "read":
            cursor.execute("SELECT COALESCE(MAX(operation), 0) FROM entries WHERE account = %s", [DEPOSIT_ACCOUNT])
            return cursor.fetchone()[0]
        if kind == "deposit":
            cursor.execute(_INSERT, [DEPOSIT_ACCOUNT, operation_id, 1])
        else:
            for account, amount in zip(TRANSFERS[kind], (-1, 1), strict=True):
                cursor.execute(_INSERT, [account, operation_id, amount])
            connection.commit()
        return None


def repeat_operation(schema_path, journal, kind):
    connection, parent_pid = None, os.getppid()
    for _ in range(MAX_OPERATION_COUNT):
        time.sleep(INTERVAL_SECONDS)
        if os.getppid() != parent_pid:
            return
        record = {"kind": kind, "id": time.monotonic_ns(), "pid": os.getpid()}
        try:
            connection = connection or shardsql.connect(schema_path, autocommit=kind not in TRANSFERS)
            record["result"] = run_operation(connection, kind, record["id"])
        except shardsql.Error as error:
            record["error"] = [str(argument) for argument in error.args]
        os.write(journal, json.dumps(record | {"ended": time.monotonic_ns()}).encode() + b"\n")
        if connection and "error" in record:
            connection.rollback()


if __name__ == "__main__":
    descriptor = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    threads = [threading.Thread(target=repeat_operation, args=(sys.argv[1], descriptor, kind)) for kind in KINDS]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
