"""The main table: shardsql beside one server, MariaDB's Spider and SQLAlchemy's ShardedSession."""

import datetime
import importlib.util
import itertools
import random
from decimal import Decimal

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.horizontal_shard import ShardedSession

from benchmarks.timing import BASELINE, measure_workload
from tests.support import query

ROWS = 100_000
DEFINITION = (
    "(id BIGINT PRIMARY KEY, customer_id INT NOT NULL, status VARCHAR(12) NOT NULL, total DECIMAL(10,2) NOT NULL,"
    " created DATETIME NOT NULL, KEY (created), KEY (customer_id))"
)
INSERT = "INSERT INTO orders (id, customer_id, status, total, created) VALUES (%s, %s, %s, %s, %s)"
READS = {
    "Top 10": "SELECT * FROM orders ORDER BY created DESC LIMIT 10",
    "Lookup without the key": "SELECT * FROM orders WHERE customer_id = 4242",
    "GROUP BY with AVG": "SELECT status, COUNT(*), AVG(total) FROM orders GROUP BY status",
    "COUNT(DISTINCT)": "SELECT COUNT(DISTINCT customer_id) FROM orders",
    "20,000 ordered rows": "SELECT * FROM orders WHERE id <= 20000 ORDER BY id",
}
FOUR_LIBRARIES, HUNDRED_LIBRARIES, MYSQLCLIENT, PROXY = "4 libraries", "100 libraries", "4, mysqlclient", "4, proxy"
SPIDER, SHARDED_SESSION = "Spider", "ShardedSession"
COLUMNS = (FOUR_LIBRARIES, HUNDRED_LIBRARIES, MYSQLCLIENT, PROXY, SPIDER, SHARDED_SESSION)


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id = sa.Column(sa.BigInteger, primary_key=True)
    customer_id = sa.Column(sa.Integer)
    status = sa.Column(sa.String(12))
    total = sa.Column(sa.Numeric(10, 2))
    created = sa.Column(sa.DateTime)


def generate_orders(first_id, count):
    rng = random.Random(first_id)
    offsets = rng.sample(range(40_000_000), count)
    return [
        (
            order_id,
            rng.randrange(10_000),
            rng.choice(("new", "paid", "packed", "sent", "returned")),
            Decimal(rng.randrange(100_000)) / 100,
            datetime.datetime(2025, 1, 1) + datetime.timedelta(seconds=offset),
        )
        for order_id, offset in enumerate(offsets, first_id)
    ]


def insert_orders(connection, rows):
    with connection.cursor() as cursor:
        return cursor.executemany(INSERT, rows)


class Client:
    """Runs the workloads for one contender. Each returns a result that must equal the other contenders'."""

    def __init__(self, connection, sessions):
        self.connection, self.sessions = connection, sessions
        self.ids, self.amounts = itertools.cycle(random.Random(0).sample(range(1, ROWS), 5000)), itertools.count()
        self.batch = generate_orders(ROWS + 1, 5000)

    def point(self):
        return query(self.connection, "SELECT * FROM orders WHERE id = %s", (next(self.ids),))

    def literal(self):
        return query(self.connection, f"SELECT * FROM orders WHERE id = {next(self.ids)}")

    def get(self):
        with self.sessions() as session:
            return session.get(Order, next(self.ids)).created

    def write(self, *ids):
        for number in ids:
            query(self.connection, "UPDATE orders SET total = %s WHERE id = %s", (next(self.amounts), number))
        self.connection.commit()

    def insert(self):
        count = insert_orders(self.connection, self.batch)
        self.connection.rollback()
        return count

    def read(self, sql):
        return query(self.connection, sql)

    def rewind(self):
        self.ids = itertools.cycle(random.Random(0).sample(range(1, ROWS), 5000))


class ShardedSessionClient(Client):
    """A client for ShardedSession, which routes by its chooser functions or else concatenates all shards' rows."""

    def __init__(self, engines):
        names = [str(number) for number in range(len(engines))]
        self.sessions = orm.sessionmaker(
            class_=ShardedSession,
            shards=dict(zip(names, engines, strict=True)),
            shard_chooser=lambda _, order, **__: names[order.id % len(names)],
            identity_chooser=lambda _, key, **__: [names[key[0] % len(names)]],
            execute_chooser=lambda _: names,
        )
        self.rewind()

    def get(self):
        with self.sessions() as session:
            number = next(self.ids)
            return session.get(Order, number, bind_arguments={"shard_id": str(number % 4)}).created

    def read(self, sql):
        with self.sessions() as session:
            return [tuple(row) for row in session.execute(sa.text(sql))]


def _create_plain_shards(bench, rows):
    """Create four ordinary databases on the datanodes, for Spider and ShardedSession."""
    shards = [(bench.datanodes[index % 2], f"peer_{index}") for index in range(4)]
    for index, (server, database) in enumerate(shards):
        server.run(f"CREATE DATABASE {database}")
        with server.connect(database) as connection:
            query(connection, f"CREATE TABLE orders {DEFINITION}")
            insert_orders(connection, [row for row in rows if row[0] % 4 == index])
            query(connection, "ANALYZE TABLE orders")
    return shards


def _create_spider_client(bench, shards):
    spider_server = bench.start_server("--plugin-load-add=ha_spider")
    if not spider_server.run("SELECT 1 FROM information_schema.engines WHERE engine = 'SPIDER'"):
        return {}
    spider_server.run("CREATE DATABASE spider")
    partitions = ", ".join(
        f"""PARTITION p{index} COMMENT 'host "127.0.0.1", port "{server.port}", user "root", database "{database}"'"""
        for index, (server, database) in enumerate(shards)
    )
    connection = spider_server.connect("spider", autocommit=False)
    options = """ENGINE=SPIDER COMMENT 'wrapper "mysql", table "orders"'"""
    query(connection, f"CREATE TABLE orders {DEFINITION} {options} PARTITION BY HASH (id) ({partitions})")
    return {SPIDER: Client(connection, orm.sessionmaker(sa.create_engine(spider_server.engine_url("spider"))))}


def _create_clients(bench):
    import pymysql

    from benchmarks import proxy

    rows, tables = generate_orders(1, ROWS), {"orders": {"rule": "r", "key": "id"}}
    four, hundred = (
        bench.create_cluster(4, tables, proxy={"users": {"app": "bench"}}),
        bench.create_cluster(100, tables),
    )
    endpoints = {
        BASELINE: (four.reference(), four.reference_url),
        FOUR_LIBRARIES: (four.connect(), four.engine_url),
        HUNDRED_LIBRARIES: (hundred.connect(), hundred.engine_url),
    }
    for connection, _ in endpoints.values():
        query(connection, f"CREATE TABLE orders {DEFINITION}")
        insert_orders(connection, rows)
        connection.commit()
        query(connection, "ANALYZE TABLE orders")
    if importlib.util.find_spec("MySQLdb"):
        mysqlclient_cluster = bench.create_cluster(4, tables, name=four.name, driver="mysqlclient")
        endpoints[MYSQLCLIENT] = (mysqlclient_cluster.connect(), mysqlclient_cluster.engine_url)
    port = bench.enter_context(proxy.run_proxy(four.path))
    proxied = pymysql.connect(
        host="127.0.0.1", port=port, user="app", password="bench", database=four.name, ssl_disabled=True
    )
    endpoints[PROXY] = (proxied, f"mysql+pymysql://app:bench@127.0.0.1:{port}/{four.name}")
    clients = {
        name: Client(connection, orm.sessionmaker(sa.create_engine(url)))
        for name, (connection, url) in endpoints.items()
    }
    shards = _create_plain_shards(bench, rows)
    engines = [sa.create_engine(server.engine_url(database)) for server, database in shards]
    return (
        clients
        | (_create_spider_client(bench, shards) if bench.kind == "mariadb" else {})
        | {SHARDED_SESSION: ShardedSessionClient(engines)}
    )


def run_suite(bench):
    clients = _create_clients(bench)

    def measure_clients(workload, operation, check=None, include_orm=False):
        participants = {name: client for name, client in clients.items() if include_orm or name != SHARDED_SESSION}
        for client in participants.values():
            client.rewind()
        contenders = {name: lambda client=client: operation(client) for name, client in participants.items()}
        checks = check and {name: lambda client=client: check(client) for name, client in participants.items()}
        return measure_workload(workload, contenders, peers=(SPIDER, SHARDED_SESSION), check=checks)

    yield measure_clients("Point read", lambda client: client.point())
    yield measure_clients("Point read, literal SQL", lambda client: client.literal())
    yield measure_clients("ORM get", lambda client: client.get(), include_orm=True)
    for name, sql in READS.items():
        normalize = list if "ORDER BY" in sql else sorted
        read = lambda client, sql=sql: client.read(sql)  # noqa: E731
        yield measure_clients(
            name, read, lambda client, read=read, normalize=normalize: normalize(read(client)), include_orm=True
        )
    yield measure_clients("Write on one datanode", lambda client: client.write(200))
    yield measure_clients("Write on two datanodes", lambda client: client.write(200, 301))
    yield measure_clients("Insert 5,000 rows", lambda client: client.insert())
