"""Every other feature, through each interface, at a usual size and at ten times that."""

import asyncio
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import create_async_engine

import shardsql
from benchmarks.timing import BASELINE, measure_workload
from tests.support import query

COLUMNS = ("4 libraries", "100 libraries")
USER_COUNT = 50_000
TABLES = {
    "users": {"rule": "r", "key": "id"},
    "logins": {"rule": "r", "key": "name"},
    "orders": {"rule": "r", "key": "user_id"},
    "items": {"parent": "orders", "key": "order_id"},
    "extra": {"rule": "r", "key": "id"},
    "products": "broadcast",
}


class Base(orm.DeclarativeBase):
    pass


def _build_id_column():
    return sa.Column(sa.BigInteger, primary_key=True)


class User(Base):
    __tablename__ = "users"
    id = _build_id_column()
    email = sa.Column(sa.String(60), unique=True, nullable=False)
    name = sa.Column(sa.String(30), nullable=False)
    visits = sa.Column(sa.Integer, server_default="0")


class Order(Base):
    __tablename__ = "orders"
    id = _build_id_column()
    user_id = sa.Column(sa.ForeignKey("users.id"), nullable=False)
    total = sa.Column(sa.Integer)
    items = orm.relationship("Item")


class Item(Base):
    __tablename__ = "items"
    id = _build_id_column()
    order_id = sa.Column(sa.ForeignKey("orders.id", ondelete="CASCADE"), nullable=False)
    quantity = sa.Column(sa.Integer)


sa.Table("logins", Base.metadata, sa.Column("name", sa.String(30), primary_key=True), sa.Column("visits", sa.Integer))
sa.Table("products", Base.metadata, sa.Column("id", sa.Integer, primary_key=True), sa.Column("stock", sa.Integer))


class Target:
    def __init__(self, connect, url, async_url):
        self.connect, self.connection, self.engine = connect, connect(), sa.create_engine(url, pool_size=16)
        self.url, self.async_engine = url, async_url and create_async_engine(async_url)
        self.autocommit = connect(autocommit=True)
        self.call_counter, self.serial = itertools.count(), itertools.count()
        Base.metadata.create_all(self.engine)
        numbers = range(1, USER_COUNT + 1)
        for sql, rows in {
            "users (id, email, name) VALUES (%s, %s, %s)": [
                (n, f"u{n}@example.com", f"n{n * 7919 % USER_COUNT}") for n in numbers
            ],
            "logins VALUES (%s, %s)": [(f"Name{n}", n) for n in numbers],
            "products VALUES (%s, %s)": [(n, 0) for n in numbers[:100]],
            "orders (user_id, total) VALUES (%s, %s)": [(n, n) for n in numbers],
        }.items():
            self.connection.cursor().executemany(f"INSERT INTO {sql}", rows)
        self.connection.commit()
        query(self.connection, "ANALYZE TABLE users, logins, orders")
        ids = [number for (number,) in self.run("SELECT id FROM orders ORDER BY total")]
        self.orders, self.spare_ids = ids[:1000], ids[-1000:]

    def run(self, sql, parameters=None):
        return query(self.connection, sql, parameters)

    def commit(self, sql, parameters=None):
        self.run(sql, parameters)
        self.connection.commit()

    def run_and_roll_back(self, sql, parameters=None, many=False):
        with self.connection.cursor() as cursor:
            count = (cursor.executemany if many else cursor.execute)(sql, parameters)
        self.connection.rollback()
        return count

    def get_next_number(self):
        return next(self.call_counter) % 1000 + 1


def read_with_core(target):
    with target.engine.connect() as connection:
        return connection.execute(sa.select(User.name).where(User.id == target.get_next_number())).all()


def log_in(target, number):
    return target.run("SELECT * FROM users WHERE email = %s", [f"u{number}@example.com"])


def get_order(target):
    with orm.Session(target.engine) as session:
        return session.get(Order, target.orders[target.get_next_number() - 1]).total


def place_order(target):
    with orm.Session(target.engine) as session:
        session.add(
            Order(user_id=target.get_next_number(), total=USER_COUNT + 1, items=[Item(quantity=n) for n in range(5)])
        )
        session.commit()


def read_in_threads(target):
    with ThreadPoolExecutor(16) as threads:
        return sum(threads.map(lambda _: sum(len(read_with_core(target)) for _ in range(20)), range(16)))


def run_table_ddl(target):
    for sql in ("CREATE TABLE extra (id INT PRIMARY KEY)", "ALTER TABLE extra ADD note INT", "DROP TABLE extra"):
        target.run(sql)


def connect_and_read(target):
    with target.connect() as connection:
        return query(connection, "SELECT name FROM users WHERE id = 7")


def _build_sized_workloads(size):
    numbers = list(range(1, size + 1))
    return {
        f"IN list of {size:,} keys": lambda t: sorted(t.run("SELECT id, name FROM users WHERE id IN %s", [numbers])),
        f"IN list of {size:,} text keys": lambda t: sorted(
            t.run("SELECT * FROM logins WHERE name IN %s", [[f"name{n}" for n in numbers]])
        ),
        f"Page of {size:,} rows by a text column": lambda t: t.run(
            f"SELECT id, name FROM users ORDER BY name LIMIT {size}"
        ),
        f"Join of {size:,} rows across libraries": lambda t: t.run(
            f"SELECT COUNT(*), SUM(l.visits) FROM users u JOIN logins l ON l.visits = u.id WHERE u.id <= {size}"
        ),
        f"Insert {size:,} rows with a global key": lambda t: t.run_and_roll_back(
            "INSERT INTO users (email, name) VALUES (%s, %s)",
            [(f"new{n}@example.com", "new") for n in numbers],
            many=True,
        ),
        f"Update {size:,} rows": lambda t: t.run_and_roll_back(
            f"UPDATE users SET visits = visits + 1 WHERE id <= {size}"
        ),
        f"Delete {size:,} rows with a global key": lambda t: t.run_and_roll_back(
            f"DELETE FROM orders WHERE total <= {size}"
        ),
    }


WORKLOADS = {
    "Point read, Core": read_with_core,
    "Point read, autocommit": lambda t: query(t.autocommit, "SELECT * FROM users WHERE id = %s", [t.get_next_number()]),
    "Point read, text key": lambda t: t.run("SELECT * FROM logins WHERE name = %s", [f"NAME{t.get_next_number()}"]),
    "Point read, never planned before": lambda t: t.run(
        f"SELECT name AS n{next(t.call_counter)} FROM users WHERE id = 7"
    ),
    "Point reads from 16 threads": read_in_threads,
    "Login by email (global index), the first time": lambda t: log_in(t, next(t.call_counter) % USER_COUNT + 1),
    "Login by email, again": lambda t: log_in(t, t.get_next_number() % 20 + 1),
    "ORM get by an id that is not the shard key": get_order,
    "Connect and read": connect_and_read,
    **_build_sized_workloads(1000),
    **_build_sized_workloads(10_000),
    "Insert a row": lambda t: t.commit("INSERT INTO logins VALUES (%s, 0)", [f"new{next(t.serial)}"]),
    "Insert a row, autocommit": lambda t: query(
        t.autocommit, "INSERT INTO logins VALUES (%s, 0)", [f"new{next(t.serial)}"]
    ),
    "Insert a row with a generated id": lambda t: t.commit(
        "INSERT INTO orders (user_id, total) VALUES (%s, %s)", [t.get_next_number(), USER_COUNT + 1]
    ),
    "Insert a row under its parent": lambda t: t.commit(
        "INSERT INTO items (order_id, quantity) VALUES (%s, 1)", [t.orders[t.get_next_number() - 1]]
    ),
    "Update a row, autocommit": lambda t: query(
        t.autocommit, "UPDATE users SET visits = visits + 1 WHERE id = %s", [t.get_next_number()]
    ),
    "Update a row by a text key": lambda t: t.commit(
        "UPDATE logins SET visits = visits + 1 WHERE name = %s", [f"NAME{t.get_next_number()}"]
    ),
    "Update a row by an id that is not the shard key": lambda t: t.commit(
        "UPDATE orders SET total = total + 100000 WHERE id = %s", [t.spare_ids[t.get_next_number() - 1]]
    ),
    "Delete a row by an id that is not the shard key": lambda t: t.run_and_roll_back(
        "DELETE FROM orders WHERE id = %s", [t.spare_ids[t.get_next_number() - 1]]
    ),
    "Read a childless parent's children": lambda t: t.run(
        "SELECT * FROM items WHERE order_id = %s", [t.spare_ids[t.get_next_number() - 1]]
    ),
    "ORM: an order and five items": place_order,
    "Upsert by email": lambda t: t.commit(
        "INSERT INTO users (email, name) VALUES (%s, 'x') ON DUPLICATE KEY UPDATE visits = visits + 1",
        [f"u{t.get_next_number()}@example.com"],
    ),
    "Update a shard key": lambda t: t.commit(
        "UPDATE orders SET user_id = %s WHERE id = %s", [t.get_next_number(), t.orders[0]]
    ),
    "Update a broadcast row": lambda t: t.commit("UPDATE products SET stock = stock + 1 WHERE id = 5"),
    "CREATE, ALTER and DROP TABLE": run_table_ddl,
}


def run_suite(bench):
    clusters = {name: bench.create_cluster(int(name.split()[0]), TABLES) for name in COLUMNS}
    first = clusters[COLUMNS[0]]
    plain_async = first.reference_url.replace("pymysql", "asyncmy")
    targets = {BASELINE: Target(first.reference, first.reference_url, plain_async)}
    targets |= {
        name: Target(cluster.connect, cluster.engine_url, cluster.engine_url) for name, cluster in clusters.items()
    }
    for workload, operation in WORKLOADS.items():
        for target in targets.values():
            target.call_counter = itertools.count()
            target.connection.rollback()
        yield measure_workload(
            workload, {name: lambda t=target, operation=operation: operation(t) for name, target in targets.items()}
        )
    yield _measure_asyncio(targets)
    yield from _measure_startup(first, clusters)


def _measure_asyncio(targets):
    async def read(target):
        async with target.async_engine.connect() as connection:
            return (await connection.execute(sa.select(User.name).where(User.id == 7))).all()

    with asyncio.Runner() as runner:
        contenders = {name: lambda target=target: runner.run(read(target)) for name, target in targets.items()}
        measurement = measure_workload("Point read, asyncio (beside asyncmy)", contenders)
        for target in targets.values():
            runner.run(target.async_engine.dispose())
    return measurement


def _measure_startup(first_cluster, clusters):
    def run_python(*arguments, **environment):
        environment["PYTHONDONTWRITEBYTECODE"] = ""  # An installed package is not compiled at every start.
        process = subprocess.run(
            [sys.executable, *arguments], env=os.environ | environment, capture_output=True, check=True
        )
        return b"n5433" in process.stdout

    sql = "SELECT name FROM users WHERE id = 7"
    login = (
        f"host='127.0.0.1', port={sa.make_url(first_cluster.reference_url).port}, user='root',"
        f" database='{first_cluster.name}'"
    )
    script = f"import pymysql; c = pymysql.connect({login}).cursor(); c.execute('{sql}'); print(c.fetchall())"
    contenders = {BASELINE: lambda: run_python("-c", script)}
    contenders |= {
        name: lambda cluster=cluster: run_python("-m", shardsql.__name__, "sql", sql, SHARDSQL_SCHEMA=str(cluster.path))
        for name, cluster in clusters.items()
    }
    yield measure_workload("`shardsql sql`, beside a PyMySQL script", contenders)
    for name, cluster in clusters.items():
        sharded_script = script.replace(login, repr(str(cluster.path))).replace("pymysql", "shardsql")
        contenders[name] = lambda sharded_script=sharded_script: run_python("-c", sharded_script)
    yield measure_workload("That script with `import shardsql`", contenders)
