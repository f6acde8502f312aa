"""What MySQL and MariaDB can do, where that is not the suite's default. Only `schemas` depends on the driver."""

from sqlalchemy.testing import exclusions
from sqlalchemy.testing.requirements import SuiteRequirements

SUPPORTED = """
    autocommit boolean_col_expressions check_constraint_reflection comment_reflection computed_columns
    computed_columns_reflect_persisted computed_columns_stored computed_columns_virtual create_or_replace_view
    create_table_as create_temp_table_as ctes date_historic datetime_historic dbapi_lastrowid delete_from
    emulated_lastrowid except_ expression_server_defaults foreign_key_constraint_name_reflection
    foreign_key_constraint_option_reflection_ondelete foreign_key_constraint_option_reflection_onupdate
    foreign_keys_reflect_as_index has_temp_table intersect isolation_level json_type legacy_unconditional_json_extract
    mod_operator_as_percent_sign nvarchar_types order_by_label_with_expression percent_schema_names
    precision_numerics_enotation_small precision_numerics_many_significant_digits
    precision_numerics_retains_significant_digits reflect_table_options regexp_match regexp_replace savepoints
    server_defaults skip_autocommit_rollback supports_bitwise_and supports_bitwise_or supports_bitwise_shift
    supports_bitwise_xor table_ddl_if_exists temp_table_comment_reflection tuple_in two_phase_transactions unicode_ddl
    unique_constraints_reflect_as_index unique_index_reflect_as_unique_constraints update_from view_column_reflection
    view_reflection views window_functions window_range window_range_numeric
"""
UNSUPPORTED = """
    date_implicit_bound datetime_implicit_bound datetime_microseconds precision_generic_float_type
    sql_expression_limit_offset time_implicit_bound time_microseconds unbounded_varchar update_where_target_in_subquery
"""
MYSQL_ONLY = "fk_constraint_option_reflection_ondelete_restrict inline_check_constraint_reflection"
MARIADB_ONLY = "cast_precision_numerics_many_significant_digits"


class Requirements(SuiteRequirements):
    @property
    def schemas(self):
        """A cluster is one database."""
        return exclusions.skip_if(lambda config: config.db.driver == "shardsql", "needs a second database")

    def get_isolation_levels(self, config):
        levels = ["SERIALIZABLE", "READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "AUTOCOMMIT"]
        extra_levels = ["CONSISTENT SNAPSHOT"] if config.db.driver == "shardsql" else []
        return {"default": "REPEATABLE READ", "supported": levels + extra_levels}

    def get_order_by_collation(self, config):
        return "utf8mb4_bin"


def _declare_requirements(names, requirement):
    for name in names.split():
        setattr(Requirements, name, property(lambda _: requirement()))


_declare_requirements(SUPPORTED, exclusions.open)
_declare_requirements(UNSUPPORTED, exclusions.closed)
_declare_requirements(MYSQL_ONLY, lambda: exclusions.skip_if(lambda config: config.db.dialect.is_mariadb, "MySQL only"))
_declare_requirements(
    MARIADB_ONLY, lambda: exclusions.only_if(lambda config: config.db.dialect.is_mariadb, "MariaDB only")
)
