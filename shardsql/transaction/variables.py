"""A logical connection's variables. The router stores them, and updates each server connection before using it."""

import copy
from decimal import Decimal
from typing import Any

from shardsql.cluster.pool import Settings
from shardsql.cluster.server_properties import GENERATES_KEYS, UTC_ZONE_NAMES, ServerProperties
from shardsql.metadata.catalog import build_hex_literal, quote_ident
from shardsql.sql.command_parser import CLUSTER_SNAPSHOT
from shardsql.sql.lexer import get_lexer
from shardsql.transport.session_variables import UNLIMITED
from shardsql.transport.values import Escaper

_LOADING_MODE = "'NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES'"
_OUTERMOST_ONLY = (
    "show_create_table_verbosity", "show_gipk_in_create_table_and_information_schema", "sql_big_selects",
    GENERATES_KEYS, "sql_quote_show_create", "sql_safe_updates", "sql_select_limit",
)  # fmt: skip
"""They apply to the application's statement, and not to the statements that the router derives from it."""
_STATEMENT_LIMITS = (
    "max_execution_time", "max_join_size", "max_statement_time", "sql_big_selects", "sql_safe_updates",
    "sql_select_limit",
)  # fmt: skip


class Variables:
    """The user and system variables of one session, and the settings derived from them."""

    def __init__(self, properties: ServerProperties, autocommit: bool, cluster_snapshot: bool) -> None:
        self._server_properties = properties
        self._values: dict[str, str] = {}
        self.autocommit = autocommit
        self.default_isolation = self.isolation = CLUSTER_SNAPSHOT if cluster_snapshot else properties.isolation
        self._defaults = dict(properties.session_defaults)
        self.read_only = self._defaults.pop("transaction_read_only", "0") == "1"
        self.temporary_tables: set[str] = set()
        self.counters: dict[str, Any] = {"last_insert_id": 0, "row_count": -1, "found_rows": 0, "warning_count": 0}
        """LAST_INSERT_ID(), ROW_COUNT(), FOUND_ROWS() and @@warning_count; under `session`, more system variables."""
        self.update_derived_state()

    def set_value(self, name: str, literal: str | None) -> None:
        """Set the variable `name` to `literal`, or to its default if `literal` is None."""
        values = {**self._values, name: literal}
        if name == "max_join_size":  # As on a server.
            values["sql_big_selects"] = literal and str(int(literal == UNLIMITED))
        self._values = {key: value for key, value in values.items() if value is not None}
        self.update_derived_state()

    def drop_inherited(self) -> None:
        """Ignore the servers' global defaults, in a session that runs only internal statements."""
        self._defaults, self.read_only = {}, False
        self.update_derived_state()

    def create_auxiliary(self) -> Variables:
        """Create a copy of these variables for autocommit reads on auxiliary connections."""
        variables = copy.copy(self)
        variables.autocommit, variables.session_settings = True, self.auxiliary_settings
        return variables

    def update_derived_state(self) -> None:
        """Recompute the attributes that are derived from the variables. Call it after any change."""
        values, properties = self._defaults | self._values, self._server_properties
        self.sql_mode = values.get("sql_mode", properties.sql_mode).strip("'")
        self.lexer = get_lexer(self.sql_mode)
        self.escaper = Escaper(self.lexer.backslash_escapes)
        self.checks_foreign_keys = values.get("foreign_key_checks") != "0"
        select_limit = values.get("sql_select_limit", UNLIMITED)
        self.select_limit = None if select_limit == UNLIMITED else int(select_limit)
        self._fragment_settings = {
            name: properties.connection_defaults[name]
            for name in _OUTERMOST_ONLY
            if name in values and name in properties.connection_defaults
        }
        self.in_utc = values["time_zone"].strip("'") in UTC_ZONE_NAMES if "time_zone" in values else properties.is_utc
        self.fingerprint = frozenset(values.items())
        """A cache key. Expressions have the same types whenever it is equal."""
        self.auxiliary_settings: Settings = {name: value for name, value in values.items() if name != "wait_timeout"}
        """The settings for an auxiliary connection that works on behalf of this session."""
        settings = dict(values)
        if not self.autocommit:
            settings["autocommit"] = "0"
        if (level := f"'{self.get_server_isolation(self.isolation)}'") != properties.connection_defaults[
            "transaction_isolation"
        ]:
            settings["transaction_isolation"] = level
        if self.read_only:
            settings["transaction_read_only"] = "1"
        self.session_settings: Settings = settings
        self.counters["session"] = {
            "autocommit": int(self.autocommit),
            "foreign_key_checks": values.get("foreign_key_checks", "1"),
            "isolation": self.get_server_isolation(self.isolation),
            "read_only": int(self.read_only),
            "sql_mode": self.sql_mode,
            "sql_select_limit": select_limit,
        }

    @staticmethod
    def get_server_isolation(level: str) -> str:
        return "REPEATABLE-READ" if level == CLUSTER_SNAPSHOT else level

    def get_fragment_settings(self, grouped: bool) -> Settings:
        """Return the overrides for the statements that a query is split into.

        If `grouped`, ONLY_FULL_GROUP_BY is disabled, since they lack the keys that make the original GROUP BY valid.
        """
        return self._fragment_settings | self.get_relaxed_group_settings() if grouped else self._fragment_settings

    def get_write_settings(self) -> Settings:
        """Return the overrides for the SELECTs that a write needs, to which max_execution_time must not apply."""
        return {"max_execution_time": "0"} if "max_execution_time" in self.auxiliary_settings else {}

    def get_ddl_settings(self) -> Settings:
        """Return the variables for DDL, without the limits that could interrupt it between libraries."""
        settings = {name: value for name, value in self.auxiliary_settings.items() if name not in _STATEMENT_LIMITS}
        return {"sql_mode": f"'{self.sql_mode}'", **settings}

    def get_relaxed_group_settings(self) -> Settings:
        """Return the overrides that disable ONLY_FULL_GROUP_BY."""
        modes = self.sql_mode.split(",")
        relaxed = [mode for mode in modes if mode not in ("ONLY_FULL_GROUP_BY", "ANSI")]
        return {"sql_mode": f"'{','.join(relaxed)}'"} if "ONLY_FULL_GROUP_BY" in modes else {}

    def get_copy_settings(self) -> Settings:
        """Return the overrides for writing values that were read from a table, which must be stored unchanged."""
        return {"sql_mode": _LOADING_MODE, **self.get_fragment_settings(False)} | (
            {} if self.in_utc else {"time_zone": "'+00:00'"}
        )


def quote_variable(variable: str) -> str:
    """Quote the user `variable` for use in SET and SELECT."""
    return "@" + quote_ident(variable[1:])


def build_variable_select(variable: str) -> str:
    """Build the select items that read the value, bytes and collation of the user `variable`."""
    name = quote_variable(variable)
    return f"{name}, HEX({name}), COLLATION({name})"


def format_user_variable(value: object, hexadecimal: str, collation: str, unsigned: bool) -> str | None:
    """Format a literal with the value and type of a user variable that was read with `build_variable_select`."""
    if isinstance(value, str):
        return f"_{collation.partition('_')[0]} X'{hexadecimal}' COLLATE {collation}"
    if isinstance(value, Decimal) and "." not in f"{value:f}":
        return f"CAST({value:f} AS DECIMAL(65))"
    if isinstance(value, int) and unsigned:
        return f"CAST({value} AS UNSIGNED)"
    if isinstance(value, bytes):
        return f"_binary X'{hexadecimal}'"
    return None if value is None else Escaper(True).format_literal(value)


def format_system_variable(value: object) -> str:
    if isinstance(value, str):
        return f"'{value}'" if value.isascii() and not set(value) & {"'", "\\"} else build_hex_literal(value)
    return "NULL" if value is None else str(value)
