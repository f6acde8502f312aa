"""How the cases in data/plans/cases.yaml execute on a cluster. tests/unit/plan checks their plans.

SHARDSQL_RECORD=1 records each case's `execution` again, and on MySQL the placement that the unit tests plan with.
"""

import json
import re

import pytest
import sqlalchemy
from sqlalchemy import orm

from shardsql.execute.read.row_buffer import RowBuffer
from shardsql.session.commands.explain import explain_statement
from tests.support import LAYOUTS, capture_outcome, query
from tests.support.plan_cases import IS_RECORDING, PLACEMENT_PATH, assert_recorded, load_cases


class Base(orm.DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True, autoincrement=False)
    name = sqlalchemy.Column(sqlalchemy.String(20))
    orders = orm.relationship("Order")


class Order(Base):
    __tablename__ = "orders"
    id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True, autoincrement=False)
    user_id = sqlalchemy.Column(sqlalchemy.ForeignKey("users.id"))
    total = sqlalchemy.Column(sqlalchemy.Integer)


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    tables = {
        "users": {"rule": "user", "key": "id"},
        "orders": {"rule": "user", "key": "user_id"},
        "items": {"parent": "orders", "key": "order_id"},
        "parts": {"rule": "part", "key": "id"},
        "kinds": "broadcast",
        "events": {"rule": "day", "key": "day", "split": {"key": "id", "function": "routing_table", "tables": 2}},
    }
    rules = {"user": LAYOUTS["modulo"], "part": LAYOUTS["hash"], "day": LAYOUTS["range"]}
    cluster = make_module_cluster(rules, tables)
    engine = sqlalchemy.create_engine(cluster.engine_url, poolclass=sqlalchemy.NullPool)
    Base.metadata.create_all(engine)
    with cluster.connect(autocommit=True) as connection:
        query(
            connection, "CREATE TABLE items (order_id INT, part_id INT, FOREIGN KEY (order_id) REFERENCES orders (id))"
        )
        query(connection, "CREATE TABLE parts (id INT PRIMARY KEY, kind INT, name VARCHAR(20), UNIQUE (kind, name))")
        query(connection, "INSERT INTO parts VALUES (1, 2, 'bolt')")
        query(connection, "CREATE TABLE kinds (id INT PRIMARY KEY)")
        query(connection, "CREATE TABLE events (day INT, id INT, PRIMARY KEY (day, id))")
        query(connection, "CREATE TABLE settings (id INT AUTO_INCREMENT PRIMARY KEY, value VARCHAR(20))")
        query(connection, "CREATE VIEW spending AS SELECT user_id, SUM(total) AS total FROM orders GROUP BY user_id")
        connection.cursor().executemany("INSERT INTO users VALUES (%s, %s)", [(n, f"u{n}") for n in range(1, 401)])
        connection.cursor().executemany(
            "INSERT INTO orders VALUES (%s, %s, 1)", [(n, n % 400 + 1) for n in range(1200)]
        )
    for server in cluster.servers:
        for database in cluster.databases(server):
            server.run(f"ANALYZE TABLE `{database}`.users, `{database}`.orders")
    if IS_RECORDING and cluster.servers[0].kind == "mysql":
        record_placement(cluster)
    return cluster


def record_placement(cluster):
    """Save the stored placement, with fixed values for the cluster's name, id and ports."""
    [(text, cluster_id)] = cluster.servers[0].run(f"SELECT document, cluster FROM {cluster.name}__meta.placement")
    text = re.sub(r'"port":\d+', '"port":3306', text.replace(cluster.name, "shop").replace(cluster_id, "0" * 16))
    PLACEMENT_PATH.write_text(json.dumps(json.loads(text), separators=(",", ":")) + "\n")


def list_libraries(explanation):
    """Return the (datanode, library number) pairs that `explanation` or any of its inputs may access."""
    libraries = {(datanode, number) for datanode, numbers in explanation.libraries.items() for number in numbers}
    return libraries.union(*map(list_libraries, explanation.inputs))


def describe_execution(connection, sql):
    """Execute `sql`, and return its error code, or else its strategy and the libraries that EXPLAIN lists."""
    outcome, strategy = capture_outcome(connection, sql), connection.session.strategy
    connection.rollback()
    if outcome.error:
        return f"error {outcome.error[1]}"
    libraries = sorted(list_libraries(explain_statement(connection.session, sql)))
    return " ".join([strategy, *(f"{datanode}/{number}" for datanode, number in libraries)])


@pytest.mark.parametrize("case", load_cases(), ids=lambda case: case["title"])
def test_execution_is_as_recorded(cluster, case):
    with cluster.connect() as connection:
        assert_recorded(case, "execution", describe_execution(connection, case["sql"]))


def load_first_users(session, loader):
    users = session.query(User).options(loader(User.orders)).order_by(User.name).limit(3).all()
    return [(user.name, len(user.orders)) for user in users]


FIRST_USERS = [("u1", 3), ("u10", 3), ("u100", 3)]
ORM_QUERIES = {
    "count": (lambda session: session.query(Order).filter(Order.total > 0).count(), 1200),
    "count of a join": (lambda session: session.query(User.id, Order.total).join(User.orders).count(), 1200),
    "exists": (lambda session: session.query(session.query(Order).filter(Order.total > 0).exists()).scalar(), True),
    "any": (lambda session: session.query(User).filter(User.orders.any(Order.total > 0)).count(), 400),
    "joinedload": (lambda session: load_first_users(session, orm.joinedload), FIRST_USERS),
    "subqueryload": (lambda session: load_first_users(session, orm.subqueryload), FIRST_USERS),
    "selectinload": (lambda session: load_first_users(session, orm.selectinload), FIRST_USERS),
}


@pytest.mark.parametrize("query_name", ORM_QUERIES)
def test_orm_queries_gather_few_rows(cluster, monkeypatch, query_name):
    operation, expected = ORM_QUERIES[query_name]
    counts, add = [], RowBuffer.add_rows
    monkeypatch.setattr(RowBuffer, "add_rows", lambda self, rows: counts.append(len(rows)) or add(self, rows))
    with orm.Session(sqlalchemy.create_engine(cluster.engine_url, poolclass=sqlalchemy.NullPool)) as session:
        assert operation(session) == expected
    assert sum(counts) < 40
