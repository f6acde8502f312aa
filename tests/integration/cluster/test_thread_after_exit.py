"""A thread that outlives the main thread can open the process's first connection."""

import subprocess
import sys

from tests.support import LAYOUTS

SCRIPT = """
import sys, threading

def run_query():
    threading.main_thread().join()
    import shardsql
    with shardsql.connect(sys.argv[1]) as connection, connection.cursor() as cursor:
        cursor.execute("SELECT 41 + 1")
        print(cursor.fetchone()[0])

threading.Thread(target=run_query).start()
"""


def test_first_connection_after_the_main_thread_has_exited(make_cluster):
    cluster = make_cluster({"r": LAYOUTS["one_each"]}, {})
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, str(cluster.path)], capture_output=True, text=True, timeout=60, check=False
    )
    assert (result.stdout, result.stderr) == ("42\n", "")
