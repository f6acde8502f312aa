"""Immutable values that represent the contents of schema.yaml."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from shardsql.rules import Rule

Driver = Literal["pymysql", "mysqlclient", "relay"]
"""`relay` is PyMySQL with streamed rows left undecoded, for the proxy to forward. No schema file can name it."""
ReadFrom = Literal["primary", "replica"]
Balancer = Literal["round_robin", "weighted", "least_connections", "fastest", "hash"]
IdGeneratorName = Literal["segment", "ticket", "snowflake", "uuid"]


@dataclass(frozen=True, slots=True)
class Address:
    """The network address, credentials and TLS settings of one server."""

    host: str = "localhost"
    port: int = 3306
    user: str = "root"
    password: str = field(default="", repr=False)
    unix_socket: str | None = None
    ssl_mode: Literal["disabled", "preferred", "required", "verify_ca", "verify_identity"] = "preferred"
    ssl_ca: str | None = None
    ssl_cert: str | None = None
    ssl_key: str | None = None

    def __str__(self) -> str:
        return self.unix_socket or f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Embedded:
    """A private local server that shardsql starts, with its data in `directory`."""

    directory: Path

    def __str__(self) -> str:
        return "embedded"


@dataclass(frozen=True, slots=True)
class MemberPreference:
    """The read weight and failover priority of one member of a datanode."""

    weight: int = 1
    """The member's share of reads while it is a replica. A member with weight 0 serves no reads."""
    priority: int = 100
    """The promotion order: the lowest value is promoted first. A member with priority 0 is never promoted."""


@dataclass(frozen=True, slots=True)
class Datanode:
    """A primary server and its replicas."""

    name: str
    primary: Address | Embedded
    replicas: tuple[Address, ...] = ()
    preferences: Mapping[Address | Embedded, MemberPreference] = field(default_factory=dict)
    """The preferences of the members that don't use the default."""


@dataclass(frozen=True, slots=True)
class ReadSettings:
    """The settings that choose a server for non-locking reads."""

    source: ReadFrom = "primary"
    balancer: Balancer = "round_robin"
    max_lag: float = 5
    """The maximum replication lag, in seconds. A replica that is further behind serves no reads."""
    wait: float = 0.05
    """Seconds that a read waits for a replica to apply this process's own writes."""


@dataclass(frozen=True, slots=True)
class SentinelSettings:
    """The settings of `shardsql sentinel`."""

    count: int = 3
    down_after: float = 5


@dataclass(frozen=True, slots=True)
class Split:
    """A split of a table into several physical tables per library. `rule` chooses the table from the column `key`."""

    key: str
    rule: Rule
    """The rule that chooses the physical table. Its `libraries` are the names of the physical tables."""
    interleaved: bool = False
    """Whether physical table i exists only in library i mod L, because the table's rule has one bucket for each."""

    def get_part_numbers(self, library: int, library_count: int) -> range:
        """Return the numbers of the physical tables in `library`, out of `library_count` libraries."""
        count = len(self.rule.libraries)
        return range(library, count, library_count) if self.interleaved else range(count)


@dataclass(frozen=True, slots=True)
class Sharded:
    """The layout of a table whose rows are distributed over the libraries of `rule` by the column `key`."""

    rule: str
    key: str
    ids: IdGeneratorName = "segment"
    id_column: str | None = None
    """The column to generate ids for, where the table's definition does not say."""
    split: Split | None = None


@dataclass(frozen=True, slots=True)
class Child:
    """The layout of a table whose rows are stored with the row of `parent` that their column `key` refers to."""

    parent: str
    key: str
    ids: IdGeneratorName = "segment"
    id_column: str | None = None


@dataclass(frozen=True, slots=True)
class Broadcast:
    """The layout of a table that has a full copy on every datanode."""


@dataclass(frozen=True, slots=True)
class Single:
    """The layout of a table that is stored only on the home datanode."""


Layout = Sharded | Child | Broadcast | Single


@dataclass(frozen=True, slots=True)
class Timeouts:
    """Timeout settings, in seconds."""

    connect: float = 5
    """The timeout for connecting and logging in to a datanode."""
    hung: float = 10
    """How long a datanode may be unresponsive, even to a ping, before its statements fail."""
    statement: float | None = None
    """The time after which a statement is cancelled on every datanode."""
    deadlock: float = 5
    """The maximum lock wait of a transaction that spans datanodes, if the account may not read lock waits."""


@dataclass(frozen=True, slots=True)
class ProxySettings:
    """The settings of `shardsql serve`."""

    users: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Passwords, by user name."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    require_tls: bool = False
    max_connections: int = 500
    max_packet: int = 64 * 2**20
    login_timeout: float = 10
    idle_timeout: float = 8 * 3600
    drain_timeout: float = 20


@dataclass(frozen=True, slots=True)
class Schema:
    """The validated contents of a schema file."""

    path: Path
    name: str
    datanodes: Mapping[str, Datanode]
    rules: Mapping[str, Rule]
    tables: Mapping[str, Layout]
    timeouts: Timeouts = Timeouts()
    databases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The database name of each library, for the rules that specify them.

    These databases may already contain tables.
    """
    adopt_from: str | None = None
    """A database on the home datanode whose single and broadcast tables the cluster is to adopt."""
    driver: Driver = "pymysql"
    consistent_snapshot: bool = False
    """Whether every transaction reads from one snapshot of the whole cluster."""
    gather_limit: int = 256 * 2**20
    """The maximum number of bytes that one statement may gather for a combine."""
    proxy: ProxySettings = ProxySettings()
    reads: ReadSettings = ReadSettings()
    sentinels: SentinelSettings = SentinelSettings()
