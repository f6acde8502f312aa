"""Allowlists of the variables, tables and statements that a proxy user may use. Anything not listed is denied."""

import re


def _compile_alternatives(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns.split()))


SETTABLE_VARIABLES = _compile_alternatives(r"""
    autocommit big_tables character_set_(client|connection|results|server) check_constraint_checks
    collation_(connection|server) completion_type cte_max_recursion_depth default_(week_format|regex_flags)
    div_precision_increment eq_range_index_dive_limit explicit_defaults_for_timestamp foreign_key_checks
    group_concat_max_len identity information_schema_stats_expiry (innodb_)?lock_wait_timeout insert_id
    (interactive|net_read|net_write|wait)_timeout (join|read|read_rnd|sort|bulk_insert)_buffer_size last_insert_id
    lc_(messages|time_names) max_(error_count|execution_time|heap_table_size|join_size|recursive_iterations)
    max_(sort_length|sp_recursion_depth|statement_time) note_verbosity optimizer_\w+ query_cache_type
    block_encryption_mode session_track_\w+ time_zone timestamp tmp_table_size (transaction|tx)_(isolation|read_only)
    sql_(auto_is_null|big_selects|buffer_result|mode|notes|quote_show_create|safe_updates|select_limit|warnings)
    unique_checks windowing_use_high_precision
""")
"""Session variables that need no privilege on a server."""

READABLE_VARIABLES = _compile_alternatives(rf"""
    {SETTABLE_VARIABLES.pattern} auto_increment_(increment|offset) character_set_(database|system) collation_database
    (default_|default_tmp_)?storage_engine error_count warning_count gtid_mode in_transaction init_connect license
    innodb_(page_size|read_only|strict_mode) lower_case_(file_system|table_names) max_(allowed_packet|connections)
    net_buffer_length performance_schema protocol_version query_cache_size (super_)?read_only sql_log_bin
    socket sql_require_primary_key system_time_zone version(_comment|_compile_machine|_compile_os)?
""")
"""The settable variables, and those that drivers read when they connect."""

FORBIDDEN_FUNCTIONS = _compile_alternatives(r"""
    LOAD_FILE DES_(EN|DE)CRYPT (NEXT|LAST|SET)VAL BINLOG_GTID_POS (MASTER|SOURCE)_(POS|GTID)_WAIT ROLES_GRAPHML
    WAIT_FOR_EXECUTED_GTID_SET WSREP_\w+ GROUP_REPLICATION_\w+ ASYNCHRONOUS_CONNECTION_\w+ INNODB_\w+ KEYRING_\w+
    MYSQLX_\w+ SPIDER_\w+ SYS_(EXEC|EVAL|GET|SET)
""")

SERVER_DATABASES = frozenset({"mysql", "performance_schema", "sys"})

MAPPED_TABLES = _compile_alternatives("""
    CHECK_CONSTRAINTS COLUMNS COLUMN_STATISTICS FILES KEY_COLUMN_USAGE PARTITIONS REFERENTIAL_CONSTRAINTS SCHEMATA
    STATISTICS TABLES TABLE_CONSTRAINTS TRIGGERS VIEWS
""")
"""The information_schema tables that the planner restricts to the logical database."""
FILTERED_TABLES = {"ROUTINES": "ROUTINE_SCHEMA", "PARAMETERS": "SPECIFIC_SCHEMA", "EVENTS": "EVENT_SCHEMA"}
"""The information_schema tables that the proxy filters, with the column to filter by."""
PUBLIC_TABLES = _compile_alternatives(
    "CHARACTER_SETS COLLATIONS COLLATION_CHARACTER_SET_APPLICABILITY ENGINES KEYWORDS"
)

ENGINES = _compile_alternatives("INNODB MYISAM ARIA MEMORY HEAP")
"""The allowed storage engines. Others can read files, other tables or other servers."""
TABLESPACES = _compile_alternatives("INNODB_(SYSTEM|FILE_PER_TABLE|TEMPORARY)")

ALLOWED_DDL = re.compile(
    r"(?:CREATE|ALTER|DROP|RENAME) (?:(?:OR REPLACE|TEMPORARY|UNIQUE|FULLTEXT|SPATIAL|VECTOR|ONLINE|IGNORE"
    r"|ALGORITHM = \w+|SQL SECURITY \w+|DEFINER = (?:CURRENT_USER(?: \( \))?|\S+(?: @\S*(?: \?)?)?)) )*"
    r"(TABLES?|INDEX|VIEW|TRIGGER|FUNCTION|PROCEDURE|DATABASE|SCHEMA) "
)
"""Matches the start of allowed DDL, written as keywords each followed by a space, with `?` for a quoted token."""

ADMIN_STATEMENTS = re.compile(
    r"(?:BACKUP|BINLOG|CACHE INDEX|CHANGE (?:MASTER|REPLICATION)|CLONE|FLUSH|GRANT|IMPORT TABLE|INSTALL|KILL|PURGE"
    r"|RESET|RESTART|REVOKE|SHUTDOWN|ST(?:ART|OP) (?:ALL|GROUP_REPLICATION|REPLICA|SLAVE)|UNINSTALL) "
)
DENIED_IN_PROGRAMS = re.compile(
    rf"{ADMIN_STATEMENTS.pattern}|(?:EXECUTE|EXPLAIN|DESCRIBE|LOAD|LOCK|PREPARE|SHOW|SONAME|XA) |DESC FOR "
    r"|(?:CREATE|ALTER|DROP|RENAME) (?!TABLE |TEMPORARY |INDEX )"
)
"""Statements denied in stored programs, which run on the server where the proxy can't filter or track them."""
SPECIAL_SET_KEYWORDS = _compile_alternatives("""
    @@ CHAR CHARACTER CHARSET DEFAULT GLOBAL LOCAL NAMES OPTION PASSWORD PERSIST PERSIST_ONLY RESOURCE ROLE SESSION
    STATEMENT TRANSACTION
""")
"""Keywords after SET that start something other than an assignment to a program's local variable."""

SHOW_SUBJECTS = re.compile(
    r"TABLES|TABLE STATUS|TRIGGERS|EVENTS|COLUMNS|FIELDS|INDEX|INDEXES|KEYS|DATABASES|SCHEMAS|VARIABLES|STATUS"
    r"|CREATE (?:TABLE|VIEW|TRIGGER|FUNCTION|PROCEDURE|DATABASE|SCHEMA)|(?:FUNCTION|PROCEDURE|PACKAGE(?: BODY)?) STATUS"
    r"|WARNINGS|ERRORS|COUNT|COLLATION|CHARACTER SET|CHARSET|ENGINES|PROCESSLIST|GRANTS"
)
