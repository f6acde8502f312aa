"""Random schemas, layouts, rows and queries against one server. SHARDSQL_SEEDS=50 runs that many schemas."""

import os

import pytest

from tests.generate.answers import find_difference
from tests.generate.queries import QueryGenerator
from tests.generate.schemas import generate_schema
from tests.support import query

SEED_COUNT = int(os.environ.get("SHARDSQL_SEEDS", "0"))
QUERY_COUNT = 400 if SEED_COUNT else 100


@pytest.mark.parametrize("seed", range(SEED_COUNT or 3))
def test_random_queries_answer_as_one_server(make_cluster, reference, seed):
    schema = generate_schema(seed, is_mariadb=reference.kind == "mariadb", split=seed % 3 == 2)
    cluster = make_cluster(schema.rules, schema.tables)
    connections = cluster.reference(), cluster.connect()
    for connection in connections:
        for sql in ["SET sql_mode = 'ONLY_FULL_GROUP_BY'", *schema.script]:
            query(connection, sql)
        connection.commit()
    failures, nonempty_count = [], 0
    for query_index in range(QUERY_COUNT):
        for variant in range(2):  # The second often finds the first one's plan.
            generator = QueryGenerator(schema.columns, f"{seed}/{query_index}", f"{seed}/{query_index}/{variant}")
            sql = generator.generate_statement()
            if mismatch := find_difference(*connections, sql, generator.has_ambiguous_text):
                failures.append(f"{sql}\n    {mismatch}")
            nonempty_count += connections[1].session.variables.counters["found_rows"] > 0
    assert not failures, "\n".join(sorted(failures, key=len)[:5])
    assert nonempty_count > QUERY_COUNT // 2, "too few of the queries return rows to prove anything"
