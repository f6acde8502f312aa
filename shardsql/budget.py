"""A distributed counter that many transactions decrement concurrently, such as a prize fund or a stock count.

A single row would serialise those transactions, so the amount is split across rows ("parts") in several libraries.
"""

import random
import time
import weakref
from collections.abc import Collection
from typing import Any

from shardsql.dbapi import Connection
from shardsql.error_codes import ER_NO_SUCH_TABLE
from shardsql.errors import DataError, ProgrammingError, build_unsupported_error
from shardsql.metadata.catalog import quote_ident
from shardsql.metadata.schema import Sharded
from shardsql.rules import Rule
from shardsql.session.session import Session

_MAX_PARTS = 64
_BALANCE_CACHE_SECONDS = 1.0
_MAX_SKIP_LOCKED_ATTEMPTS = 8
_last_top_up_transaction: weakref.WeakKeyDictionary[Session, object] = weakref.WeakKeyDictionary()
"""For each session, the last transaction in which it called `top_up` on any Budget object."""
_last_part: weakref.WeakKeyDictionary[Session, int] = weakref.WeakKeyDictionary()
"""For each session, the part that it last decremented. Reusing that part reduces lock contention between sessions."""


class BudgetExhaustedError(DataError):
    """Raised when the total remaining is less than the requested amount. The budget is unchanged."""


class Budget:
    """A named integer amount, stored in `table`, which schema.yaml must shard by the key `part`.

    Each method takes a shardsql connection, or a SQLAlchemy connection or session, and runs in its transaction.
    """

    def __init__(self, name: str, table: str = "budgets") -> None:
        self.name, self.table = name, table
        self._cached_balances: dict[int, int] = {}
        """The last known balance of each part. Used only to choose which parts to try first."""
        self._cached_at = 0.0

    def create_table(self, connection: Any) -> None:
        """Create the budget table if it does not exist. Like all DDL, this commits the transaction."""
        _get_session(connection).execute(
            f"CREATE TABLE IF NOT EXISTS {quote_ident(self.table)} (name VARCHAR(190) COLLATE utf8mb4_bin, part INT,"
            " remaining BIGINT UNSIGNED NOT NULL, PRIMARY KEY (name, part))"
        )

    def top_up(self, connection: Any, amount: int) -> None:
        """Add `amount` to the budget, creating the budget if it does not exist."""
        session = _get_session(connection)
        parts = self._choose_part_keys(session)
        share, remainder = divmod(_validate_amount(amount), len(parts))
        name = session.variables.escaper.quote_string(self.name)
        rows = ", ".join(f"({name}, {part}, {share + (index < remainder)})" for index, part in enumerate(parts))
        session.execute(
            f"INSERT INTO {quote_ident(self.table)} (name, part, remaining) VALUES {rows}"
            " ON DUPLICATE KEY UPDATE remaining = remaining + VALUES(remaining)"
        )
        _last_top_up_transaction[session], self._cached_at = session.transaction.branches, 0.0

    def remaining(self, connection: Any) -> int:
        """Return the total amount that remains in the budget."""
        return sum(self._read_balances(_get_session(connection)).values())

    def take(self, connection: Any, amount: int = 1) -> None:
        """Subtract exactly `amount` from the budget, or raise BudgetExhaustedError. A rollback restores it."""
        session = _get_session(connection)
        session.run_guarded(self._take, session, _validate_amount(amount))

    def _take(self, session: Session, amount: int) -> None:
        if time.monotonic() > self._cached_at + _BALANCE_CACHE_SECONDS:
            self._refresh_balances(session)
        rule = self._get_rule(session)
        with session.transaction.atomic():
            locked: dict[int, int] = {}
            likely = {part for part, balance in self._cached_balances.items() if balance >= amount}
            for _ in range(min(len(likely), _MAX_SKIP_LOCKED_ATTEMPTS)):
                likely.remove(part := _choose_preferred_part(session, rule, likely))
                locked |= self._lock_part(session, part, "SKIP LOCKED")
                if sum(locked.values()) >= amount:
                    break
            while sum(locked.values()) < amount:
                locked |= self._lock_part(session, self._choose_part_to_lock(session, rule, locked, amount), "")
            for part, balance in locked.items():
                if taken := min(balance, amount):
                    session.execute(
                        f"UPDATE {quote_ident(self.table)} SET remaining = {balance - taken}"
                        f" {self._build_where_clause(session, part)}"
                    )
                    self._cached_balances = self._cached_balances | {part: balance - taken}
                    _last_part[session] = part
                    amount -= taken

    def _choose_part_to_lock(self, session: Session, rule: Rule, locked: dict[int, int], amount: int) -> int:
        """Choose the next part to lock, or raise BudgetExhaustedError if the total is below `amount`.

        Other transactions' deductions count only once committed, since they may still roll back.
        """
        balances = self._refresh_balances(session)
        if _last_top_up_transaction.get(session) is session.transaction.branches:
            balances = {
                part: max(balance, balances.get(part, 0))
                for part, balance in (balances | self._read_balances(session)).items()
            }
        if (total := sum((balances | locked).values())) < amount:
            raise BudgetExhaustedError(f"the budget '{self.name}' has {total} left, not {amount}")
        unlocked = {part: balance for part, balance in balances.items() if balance and part not in locked}
        sufficient = [part for part, balance in unlocked.items() if balance >= amount - sum(locked.values())]
        # Transactions that need several parts lock them in ascending order, to avoid deadlocks.
        return _choose_preferred_part(session, rule, sufficient) if sufficient else min(unlocked)

    def _lock_part(self, session: Session, part: int, lock_option: str) -> dict[int, int]:
        sql = (
            f"SELECT part, remaining FROM {quote_ident(self.table)} {self._build_where_clause(session, part)}"
            f" FOR UPDATE {lock_option}"
        )
        balances: dict[int, int] = dict(session.execute(sql).rows) or ({} if lock_option else {part: 0})
        self._cached_balances = self._cached_balances | balances
        return balances

    def _refresh_balances(self, session: Session) -> dict[int, int]:
        with session.open_auxiliary_session() as auxiliary_session:
            balances = self._read_balances(auxiliary_session)
        self._cached_balances, self._cached_at = balances, time.monotonic()
        return balances

    def _read_balances(self, session: Session) -> dict[int, int]:
        name = session.variables.escaper.quote_string(self.name)
        return dict(session.execute(f"SELECT part, remaining FROM {quote_ident(self.table)} WHERE name = {name}").rows)

    def _build_where_clause(self, session: Session, part: int) -> str:
        return f"WHERE name = {session.variables.escaper.quote_string(self.name)} AND part = {part}"

    def _choose_part_keys(self, session: Session) -> list[int]:
        """Return part keys that cover as many libraries as possible, with enough rows to limit lock contention."""
        rule = self._get_rule(session)
        by_library: dict[int, list[int]] = {}
        for key in range(20_000):
            by_library.setdefault(rule.library_of(key), []).append(key)
        libraries = sorted(by_library)
        chosen = libraries[:: -(-len(libraries) // _MAX_PARTS)]
        return sorted(key for library in chosen for key in by_library[library][: -(-32 // len(chosen))])

    def _get_rule(self, session: Session) -> Rule:
        table = session.cluster.placement.tables.get(self.table) or session.cluster.refresh_placement().tables.get(
            self.table
        )
        if table is None:
            raise ProgrammingError(
                ER_NO_SUCH_TABLE, f"Table '{self.table}' doesn't exist; call Budget.create_table first"
            )
        if not isinstance(table.layout, Sharded) or table.layout.key != "part":
            raise build_unsupported_error(
                f"a budget in {self.table}", f"list it in schema.yaml as `{self.table}: {{rule: ..., key: part}}`"
            )
        return session.cluster.placement.rules[table.layout.rule]


def _choose_preferred_part(session: Session, rule: Rule, parts: Collection[int]) -> int:
    """Choose one of `parts`, preferring a datanode that the transaction already uses, which keeps the commit cheap."""
    branches, last_part = session.transaction.branches, _last_part.get(session, -1)
    local_parts = [part for part in parts if rule.libraries[rule.library_of(part)] in branches] if branches else []
    choices = local_parts or list(parts)
    return last_part if last_part in choices else random.choice(choices)


def _validate_amount(amount: int) -> int:
    if type(amount) is not int or amount < 0:
        raise DataError(f"a budget counts whole units, such as cents; {amount!r} is not a number of them")
    return amount


def _get_session(connection: Any) -> Session:
    if isinstance(connection, Connection):
        return connection.session
    if not hasattr(connection, "connection") or hasattr(connection, "run_sync"):
        raise TypeError(
            "a budget needs a shardsql connection, or a SQLAlchemy connection or session over one"
            f" (under asyncio, call it through run_sync), not {type(connection)}"
        )
    if callable(connection.connection):  # An ORM session.
        connection = connection.connection()
    if not connection.in_transaction():  # Else SQLAlchemy would think that it had nothing to commit.
        connection.begin()
    return _get_session(connection.connection.dbapi_connection)
