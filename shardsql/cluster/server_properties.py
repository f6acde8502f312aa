"""The datanodes' configuration, and making every connection's session variables conform to it."""

import re
import time
from collections.abc import Collection
from dataclasses import dataclass

from shardsql.error_codes import (
    ER_SPECIFIC_ACCESS_DENIED_ERROR,
    ER_UNKNOWN_COLLATION,
    ER_UNKNOWN_LOCALE,
    ER_UNKNOWN_STORAGE_ENGINE,
    ER_UNKNOWN_TIME_ZONE,
    ER_WRONG_VALUE_FOR_VAR,
)
from shardsql.errors import ClusterError, Error, get_error_code, get_error_message
from shardsql.metadata.server_flavor import ServerFlavor
from shardsql.transport.connection import ServerConnection
from shardsql.transport.session_variables import get_variable_name, get_variables, parse_version

UTC_ZONE_NAMES = ("UTC", "+00:00")
FOREIGN_MODES = frozenset({"ORACLE", "EMPTY_STRING_IS_NULL", "MSSQL"})
GENERATES_KEYS = "sql_generate_invisible_primary_key"
_WRONG_VALUE = (
    ER_WRONG_VALUE_FOR_VAR,
    ER_UNKNOWN_COLLATION,
    ER_UNKNOWN_STORAGE_ENGINE,
    ER_UNKNOWN_TIME_ZONE,
    ER_UNKNOWN_LOCALE,
)
_ZONE_SAMPLES = [f"'{year}-{day} 12:00:00'" for year in (1988, 2005, 2026) for day in ("01-15", "03-20", "07-15")]
_SYSTEM_OFFSETS = "CONCAT_WS(',', {})".format(
    ", ".join(f"TIMESTAMPDIFF(MINUTE, {date}, CONVERT_TZ({date}, '+00:00', 'SYSTEM'))" for date in _ZONE_SAMPLES)
)
"""Identifies the operating system's time zone. @@system_time_zone is an ambiguous abbreviation that varies with DST."""


@dataclass
class ServerProperties:
    """The version and settings of the servers, as reported by the first one reached."""

    flavor: ServerFlavor
    version: int
    sql_mode: str
    isolation: str
    max_packet: int
    """The smallest of any server reached."""
    rollback_on_timeout: bool
    """Whether any server reached has innodb_rollback_on_timeout."""
    folds_table_names: bool
    is_utc: bool
    clock_offset: float
    """The seconds by which the server's clock is ahead of this process's."""
    system_offsets: str
    """The UTC offsets, in minutes, of the SYSTEM time zone on sample dates."""
    connection_defaults: dict[str, str]
    """The variables of every connection that has no `settings`."""
    session_defaults: dict[str, str]
    """The variables in which a new logical connection differs from `connection_defaults`."""
    first_globals: dict[str, str]
    """The global values when `connection_defaults` was read."""

    def get_value_sql(self, name: str, value: str) -> str:
        """Return an expression that means on every server what `value` means on the first."""
        if (name, value) != ("time_zone", "'SYSTEM'"):
            return value
        offset, *others = map(int, set(self.system_offsets.split(",")))
        fixed = f"{'-' if offset < 0 else '+'}{abs(offset) // 60:02}:{abs(offset) % 60:02}"
        # A zone with daylight saving time has no equivalent offset, so the SET fails, with this text in its error.
        fallback = "SYSTEM of the home datanode" if others else fixed
        return f"IF({_SYSTEM_OFFSETS} = '{self.system_offsets}', 'SYSTEM', '{fallback}')"

    def update_session_defaults(self, current_globals: dict[str, str]) -> None:
        """Give new logical connections these global values, where they are inherited or have changed."""
        values = {
            name: value
            for name, value in current_globals.items()
            if value != self.connection_defaults.get(name, value) and value != self.first_globals.get(name)
        }
        if "max_join_size" in values:
            values["sql_big_selects"] = "0"
        if FOREIGN_MODES.intersection(values.get("sql_mode", "").strip("'").split(",")):
            del values["sql_mode"]
        default_isolation = self.connection_defaults["transaction_isolation"]
        self.isolation = values.pop("transaction_isolation", default_isolation).strip("'")
        self.session_defaults = values


def read_server_properties(connection: ServerConnection) -> ServerProperties:
    """Read the properties of the server of `connection`. Raise ClusterError if its version is unsupported."""
    version, packet, rollback, folding, system_zone, offsets, now = connection.execute(
        "SELECT @@version, @@max_allowed_packet, @@innodb_rollback_on_timeout, @@lower_case_table_names,"
        f" @@system_time_zone, {_SYSTEM_OFFSETS}, UNIX_TIMESTAMP(NOW(6))"
    ).rows[0]
    clock_ahead, variables = float(now) - time.time(), get_variables(connection.version)
    if parse_version(version) < connection.flavor.min_version:
        raise ClusterError(
            f"datanode {connection.datanode} runs {version}; shardsql needs MySQL 8.0.30 or MariaDB 10.6"
        )
    global_values = read_globals(connection)
    sql_mode = global_values["sql_mode"].strip("'")
    if foreign := FOREIGN_MODES.intersection(sql_mode.split(",")):
        raise ClusterError(
            f"datanode {connection.datanode} has {min(foreign)} in its global sql_mode, which is unsupported"
        )
    connection_defaults = {name: variable.pinned for name, variable in variables.items() if variable.pinned}
    # Session values include the effects of init_connect.
    uniform = _read_variables(connection, "SESSION", [name for name in variables if name not in connection_defaults])
    connection_defaults |= uniform | {"sql_mode": global_values["sql_mode"]}
    if not connection.flavor.is_mariadb and _try_set(connection, f"{GENERATES_KEYS} = 0"):
        connection_defaults[GENERATES_KEYS] = "0"
    zone = uniform["time_zone"].strip("'")
    properties = ServerProperties(
        flavor=connection.flavor,
        version=parse_version(version),
        sql_mode=sql_mode,
        isolation="",
        max_packet=packet,
        rollback_on_timeout=bool(rollback),
        folds_table_names=bool(folding),
        is_utc=(system_zone if zone == "SYSTEM" else zone) in UTC_ZONE_NAMES,
        clock_offset=clock_ahead,
        system_offsets=offsets,
        connection_defaults=connection_defaults,
        session_defaults={},
        first_globals={name: value for name, value in global_values.items() if name in uniform},
    )
    properties.update_session_defaults(global_values)
    return properties


def read_globals(connection: ServerConnection) -> dict[str, str]:
    """Read the global values that applications' statements depend on."""
    names = [name for name, one in get_variables(connection.version).items() if one.inherited or not one.pinned]
    names.remove("collation_connection")  # SET NAMES overrides the global value.
    return _read_variables(connection, "GLOBAL", names if connection.flavor.is_mariadb else [*names, GENERATES_KEYS])


def _read_variables(connection: ServerConnection, scope: str, names: Collection[str]) -> dict[str, str]:
    return _parse_values(names, connection.execute(f"SELECT {_build_values_sql(connection, scope, names)}").value)


def _build_values_sql(connection: ServerConnection, scope: str, names: Collection[str]) -> str:
    """Build one expression for all the values, which is cheaper to read than a column for each."""
    return f"CONCAT_WS('|', {', '.join(f'@@{scope}.{get_variable_name(name, connection.version)}' for name in names)})"


def _parse_values(names: Collection[str], text: str) -> dict[str, str]:
    values = ({"ON": "1", "OFF": "0"}.get(value, value) for value in text.split("|"))
    numbers = (re.sub(r"\.0+$", "", value) if re.fullmatch(r"[\d.]+", value) else f"'{value}'" for value in values)
    return dict(zip(names, numbers, strict=True))


def _try_set(connection: ServerConnection, assignment: str) -> bool:
    """Set a restricted variable. Return False if the account lacks the privilege."""
    try:
        connection.execute(f"SET {assignment}")
    except Error as error:
        if get_error_code(error) != ER_SPECIFIC_ACCESS_DENIED_ERROR:
            raise
        return False
    return True


def configure_connection(
    connection: ServerConnection, properties: ServerProperties | None, extra_sql: str = ""
) -> tuple[str, ...] | None:
    """Give a new connection the cluster's `connection_defaults`, and return the first row of `extra_sql`.

    Only the variables that differ are set, so this takes one round trip if the servers are configured alike.
    """
    if properties and properties.flavor is not connection.flavor:
        properties = None
    expected = properties.connection_defaults if properties else {}
    names = [name for name, one in get_variables(connection.version).items() if not one.pinned and name in expected]
    query = (
        "SELECT IF(@@log_bin, @@binlog_format, 'ROW'), @@max_allowed_packet, @@innodb_rollback_on_timeout,"
        f" {'0' if connection.flavor.is_mariadb else '@@' + GENERATES_KEYS}, {_SYSTEM_OFFSETS},"
        f" {_build_values_sql(connection, 'SESSION', names) if names else 'NULL'}"
    )
    set_mode = f"SET sql_mode = {expected['sql_mode']}" if properties else ""
    if extra_sql:
        connection.send(";".join(filter(None, (query, set_mode, extra_sql))))
        row, extra_rows = connection.receive().rows[0], connection.receive_all().rows
    else:  # The connection may not accept multiple statements.
        row, extra_rows = connection.execute(query).rows[0], []
        if set_mode:
            connection.execute(set_mode)
    log_format, packet, rollback, generates_keys, offsets, values = row
    connection.logs_statements = log_format != "ROW"
    if log_format == "STATEMENT" and not _try_set(connection, "binlog_format = 'ROW'"):
        raise ClusterError(
            f"datanode {connection.datanode} ({connection.address}) has binlog_format=STATEMENT,"
            f" which rejects writes under"
            " READ COMMITTED; set it to ROW or MIXED"
        )
    if generates_keys:
        _try_set(connection, f"{GENERATES_KEYS} = 0")
    if properties:
        properties.max_packet = min(properties.max_packet, packet)
        properties.rollback_on_timeout |= bool(rollback)
        actual = _parse_values(names, values)
        if offsets != properties.system_offsets and actual["time_zone"] == "'SYSTEM'":
            del actual["time_zone"]
        _set_uniform(connection, properties, [name for name in names if actual.get(name) != expected[name]])
    return extra_rows[0] if extra_rows else None


def _set_uniform(connection: ServerConnection, properties: ServerProperties, names: list[str]) -> None:
    for name in names:
        value = properties.connection_defaults[name]
        try:
            connection.execute(f"SET {name} = {properties.get_value_sql(name, value)}")
        except Error as error:
            if get_error_code(error) not in (ER_SPECIFIC_ACCESS_DENIED_ERROR, *_WRONG_VALUE):
                raise
            raise ClusterError(
                f"datanode {connection.datanode} ({connection.address}) rejects the cluster's {name}, {value}"
                f" ({get_error_message(error)}); give every server the same {name}"
            ) from None
