"""The session variables that shardsql depends on. docs/server-settings.md gives the reason for each."""

import functools
import re
from typing import NamedTuple

UNLIMITED = "18446744073709551615"


class Variable(NamedTuple):
    mysql: int | None = 0
    """The first MySQL version that has it in session scope, or None if no version does."""
    mariadb: int | None = 0
    pinned: str | None = None
    """The value, as SQL, that every connection gets at login. None means the home datanode's value."""
    inherited: bool = False
    """An application's own statements get the home datanode's global value instead of `pinned`."""


VARIABLES = {
    "autocommit": Variable(pinned="1"),
    "completion_type": Variable(pinned="0"),
    "lc_messages": Variable(pinned="'en_US'"),
    "net_write_timeout": Variable(pinned="3600"),  # A datanode's results wait unread while a slower one is being read.
    "query_cache_type": Variable(mysql=None, pinned="0"),
    "sql_auto_is_null": Variable(pinned="0"),
    # Pinned for internal statements only.
    "explicit_defaults_for_timestamp": Variable(80000, 101000, "1", inherited=True),
    "foreign_key_checks": Variable(pinned="1", inherited=True),
    "max_execution_time": Variable(mariadb=None, pinned="0", inherited=True),
    "max_statement_time": Variable(mysql=None, pinned="0", inherited=True),
    "max_join_size": Variable(pinned=UNLIMITED, inherited=True),
    "sql_big_selects": Variable(pinned="1", inherited=True),  # Setting max_join_size overwrites it, so it comes after.
    "show_create_table_verbosity": Variable(80011, None, "0", inherited=True),
    "show_gipk_in_create_table_and_information_schema": Variable(80030, None, "1", inherited=True),
    "sql_if_exists": Variable(None, 100502, "0", inherited=True),
    "sql_mode": Variable(pinned="'STRICT_TRANS_TABLES'", inherited=True),
    "sql_quote_show_create": Variable(pinned="1", inherited=True),
    "sql_safe_updates": Variable(pinned="0", inherited=True),
    "sql_select_limit": Variable(pinned=UNLIMITED, inherited=True),
    "transaction_isolation": Variable(pinned="'READ-COMMITTED'", inherited=True),
    "transaction_read_only": Variable(pinned="0", inherited=True),
    "unique_checks": Variable(pinned="1", inherited=True),
    # Uniform across the cluster.
    "block_encryption_mode": Variable(mariadb=110200),
    "character_set_collations": Variable(None, 110200),
    "check_constraint_checks": Variable(mysql=None),
    "collation_connection": Variable(),
    "cte_max_recursion_depth": Variable(mariadb=None),
    "default_collation_for_utf8mb4": Variable(mariadb=None),
    "default_regex_flags": Variable(mysql=None),
    "default_storage_engine": Variable(),
    "default_week_format": Variable(),
    "div_precision_increment": Variable(),
    "group_concat_max_len": Variable(),
    "innodb_ft_enable_stopword": Variable(),
    "innodb_lock_wait_timeout": Variable(),
    "lc_time_names": Variable(),
    "lock_wait_timeout": Variable(),
    "max_points_in_geometry": Variable(mariadb=None),
    "max_recursive_iterations": Variable(mysql=None),
    "max_sort_length": Variable(),
    "max_sp_recursion_depth": Variable(),
    "old_mode": Variable(mysql=None),
    "restrict_fk_on_non_standard_key": Variable(80400, None),
    "sql_notes": Variable(),
    "standard_compliant_cte": Variable(mysql=None),
    "time_zone": Variable(),
    "updatable_views_with_limit": Variable(),
    "windowing_use_high_precision": Variable(mariadb=None),
}


@functools.cache
def parse_version(server_version: str) -> int:
    """Convert "8.4.2" to 80402. MariaDB's handshake may put "5.5.5-" before its version."""
    major, minor, patch = map(int, re.findall(r"\d+", server_version.removeprefix("5.5.5-"))[:3])
    return major * 10000 + minor * 100 + patch


@functools.cache
def get_variables(server_version: str) -> dict[str, Variable]:
    """Return the entries of VARIABLES that a server of this version has."""
    version, mariadb = parse_version(server_version), "MariaDB" in server_version
    return {
        name: variable
        for name, variable in VARIABLES.items()
        if (first := variable.mariadb if mariadb else variable.mysql) is not None and first <= version
    }


def get_variable_name(name: str, server_version: str) -> str:
    """Return the name that a server of this version has for the variable."""
    if name not in ("transaction_isolation", "transaction_read_only"):
        return name
    renamed_in = 110100 if "MariaDB" in server_version else 50720
    return name if parse_version(server_version) >= renamed_in else name.replace("transaction", "tx")


@functools.cache
def build_pin_statement(server_version: str) -> str:
    """Build the statement that every connection runs after login. It needs no privilege."""
    pins = (
        f"{get_variable_name(name, server_version)} = {variable.pinned}"
        for name, variable in get_variables(server_version).items()
        if variable.pinned
    )
    return f"SET NAMES utf8mb4, {', '.join(pins)}"
