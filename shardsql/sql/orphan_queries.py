"""Builds the SQL that finds rows whose foreign key has no parent row."""

from shardsql.metadata.catalog import ForeignKey, quote_ident


def build_orphan_condition(key: ForeignKey, parent_source: str, include_nulls: bool = False, locking: str = "") -> str:
    """Return a condition that is true if the child row, aliased `c`, has no parent in the SQL table `parent_source`.

    A row with a NULL in `key` matches only with `include_nulls`. `locking` is appended to the parent's SELECT.
    """
    pairs = zip(key.columns, key.parent_columns, strict=True)
    join_condition = " AND ".join(f"p.{quote_ident(parent)} = c.{quote_ident(child)}" for child, parent in pairs)
    not_null = [] if include_nulls else [f"c.{quote_ident(name)} IS NOT NULL" for name in key.columns]
    return " AND ".join([*not_null, f"NOT EXISTS (SELECT 1 FROM {parent_source} p WHERE {join_condition}{locking})"])


def build_orphan_query(table: str, key: ForeignKey, lock_rows: bool = False) -> str:
    """Return a SELECT of the first column of `key` from at most one row of the logical `table` that has no parent.

    With `lock_rows`, both tables are read with shared locks.
    """
    locking = " LOCK IN SHARE MODE" if lock_rows else ""
    condition = build_orphan_condition(key, quote_ident(key.parent), locking=locking)
    return f"SELECT c.{quote_ident(key.columns[0])} FROM {quote_ident(table)} c WHERE {condition} LIMIT 1{locking}"
