"""MySQL sharding middleware: many servers behind one SQLAlchemy engine, or one PEP 249 connection."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

# So that a sentinel or `--help` does not wait for the planner.
lazy import sqlalchemy

lazy from shardsql.budget import Budget, BudgetExhaustedError
lazy from shardsql.cluster.cluster import open_cluster
lazy from shardsql.cluster.id_factory import create_id_factory
lazy from shardsql.config import load_schema
lazy from shardsql.dbapi import (
    Connection,
    Cursor,
    DictCursor,
    SSCursor,
    SSDictCursor,
    apilevel,
    connect,
    paramstyle,
    threadsafety,
)
lazy from shardsql.errors import (
    ClusterError,
    DatabaseError,
    DataError,
    Error,
    IntegrityError,
    InterfaceError,
    InternalError,
    NotSupportedError,
    OperationalError,
    ProgrammingError,
    SchemaError,
    Warning,  # noqa: A004 (PEP 249 fixes the name)
)
lazy from shardsql.transport.values import (
    BINARY,
    DATETIME,
    NUMBER,
    ROWID,
    STRING,
    Binary,
    Date,
    DateFromTicks,
    Time,
    TimeFromTicks,
    Timestamp,
    TimestampFromTicks,
)

__all__ = [
    "BINARY",
    "DATETIME",
    "NUMBER",
    "ROWID",
    "STRING",
    "Binary",
    "Budget",
    "BudgetExhaustedError",
    "ClusterError",
    "Connection",
    "Cursor",
    "DataError",
    "DatabaseError",
    "Date",
    "DateFromTicks",
    "DictCursor",
    "Error",
    "IntegrityError",
    "InterfaceError",
    "InternalError",
    "NotSupportedError",
    "OperationalError",
    "ProgrammingError",
    "SSCursor",
    "SSDictCursor",
    "SchemaError",
    "Time",
    "TimeFromTicks",
    "Timestamp",
    "TimestampFromTicks",
    "Warning",
    "apilevel",
    "connect",
    "create_engine",
    "id_generator",
    "load_schema",
    "paramstyle",
    "threadsafety",
]


def create_engine(schema: str | os.PathLike[str] = "schema.yaml", **options: Any) -> sqlalchemy.Engine:
    """Create a SQLAlchemy engine for the cluster that the `schema` file describes."""
    return sqlalchemy.create_engine(sqlalchemy.URL.create("mysql+shardsql", database=str(Path(schema))), **options)


def id_generator(schema: str | os.PathLike[str], table: str) -> Callable[[], int | str | bytes]:
    """Return a function that generates the next id of `table`, for applications that need an id before inserting."""
    return create_id_factory(open_cluster(schema), table)
