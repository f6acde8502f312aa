"""Executing a statement's plan, falling back from the cheapest strategy to more general ones."""

import functools
import time
from collections.abc import Sequence

from shardsql.cluster.introspection import describe_table
from shardsql.error_codes import UNREACHABLE_CODES
from shardsql.errors import Error, build_unsupported_error, get_error_code
from shardsql.execute.context import ExecutionContext, PlanNotApplicableError
from shardsql.execute.plan_cache import CachedPlan
from shardsql.execute.read.combine import execute_combine
from shardsql.execute.read.scatter import execute_scatter
from shardsql.execute.routed_statement import execute_route
from shardsql.execute.write.insert_values import execute_insert_values
from shardsql.execute.write.staged_insert import execute_staged_insert
from shardsql.execute.write.staged_update import execute_staged
from shardsql.metadata.catalog import Table, build_hex_literal, quote_ident
from shardsql.plan import dates, planner
from shardsql.plan.plans import Combine, Distribute, DistributedPlan, Rewrite, Route, Scatter, StagedInsert, StagedWrite
from shardsql.plan.scopes import PlanningContext
from shardsql.sql.ast import TableName
from shardsql.sql.expression_parser import NestingDepthError
from shardsql.sql.templates import ParameterizedSql
from shardsql.transaction import cluster_snapshot
from shardsql.transport.result import Result, ResultMetadata

_DISTRIBUTED_PLAN_TTL = 60
_MYSQL_9 = 90000
_SIZE_ESTIMATE_TTL = 10
_SAMPLE_LIBRARY_COUNT = 4
_DEFAULT_ROW_ESTIMATE = 1000


def _create_size_cache() -> dict[str, tuple[float, float]]:
    """Create the cache that maps each table to its estimated row count and the estimate's expiry time."""
    return {}


def build_planning_context(context: ExecutionContext) -> PlanningContext:
    """Build the planner's context for the statement that `context` is executing."""
    properties, temporary_tables = context.cluster.server_properties, frozenset(context.variables.temporary_tables)
    sizes, now = context.cluster.get_singleton(_create_size_cache), time.monotonic()

    def get_row_estimate(table: Table) -> float:
        if sizes.get(table.name, (0, 0))[1] <= now:
            sizes[table.name] = _estimate_row_count(context, table), now + _SIZE_ESTIMATE_TTL
        return sizes[table.name][0]

    return PlanningContext(
        context.placement,
        context.variables.lexer,
        properties.flavor,
        properties.folds_table_names,
        temporary_tables,
        lambda name: _describe_external_table(context, name),
        get_row_estimate,
        rounds_quotients=not properties.flavor.is_mariadb and properties.version >= _MYSQL_9,
    )


def _describe_external_table(context: ExecutionContext, name: TableName) -> Table:
    """Describe a table that is not in the catalog, using the home connection, which alone sees temporary tables."""
    qualified = f"{quote_ident(name.database or context.placement.name)}.{quote_ident(name.name)}"
    home, overrides = context.placement.home, {"sql_mode": "''", **context.variables.get_fragment_settings(False)}
    return describe_table(
        lambda sql: context.dispatcher.execute_single(home, sql, overrides=overrides), qualified, name.name
    )


def _estimate_row_count(context: ExecutionContext, table: Table) -> float:
    """Estimate the row count of `table` from the statistics of a few libraries on one datanode."""
    libraries = context.placement.get_libraries(table) if table.rule else context.placement.broadcast_libraries[:1]
    part_count = len(context.placement.get_library_shards(table, 0))
    databases = [library.database for library in libraries if library.datanode == libraries[0].datanode]
    sample = databases[:: -(-len(databases) // _SAMPLE_LIBRARY_COUNT)]
    settings = context.cluster.server_properties.flavor.fresh_statistics_settings
    name_condition = f"table_name = CONVERT({build_hex_literal(table.part_names[0])} USING utf8mb3)"
    sql = " UNION ALL ".join(
        f"SELECT table_rows FROM information_schema.tables WHERE table_schema = '{database}' AND {name_condition}"
        for database in sample
    )
    try:
        counts = context.cluster.pool.execute(libraries[0].datanode, sql, settings).rows
    except Error:  # Any plan is correct, and the statement itself will report the failure.
        return _DEFAULT_ROW_ESTIMATE
    return float(sum(count or 0 for (count,) in counts)) * part_count * len(libraries) / len(sample)


def execute_plan(context: ExecutionContext, cached_plan: CachedPlan, texts: Sequence[str], stream: bool) -> Result:
    """Execute `cached_plan`. If it does not apply, fall back to a distributed plan with pushdown, then without."""
    initial_plan = cached_plan.plan.strategy
    if cached_plan.plan.is_write and (settings := context.variables.get_write_settings()):
        context.statement.add_overrides(settings)
    try:
        match initial_plan:
            case Route():
                return execute_route(context, initial_plan, stream)
            case Distribute():
                return execute_insert_values(context, initial_plan)
            case Rewrite():
                return context.execute_rewritten(
                    context.render_sql(initial_plan.sql, rows=context.format_values()), stream
                )
    except PlanNotApplicableError:
        pass
    if context.uses_guards:
        context.statement.add_guards(*cached_plan.plan.definition_versions)
    context.begin_distributed()
    context.typed_json = bool(context.effects)  # Starting again would assign its variables twice.
    try:
        return _execute_distributed(
            context, cached_plan, get_distributed_plan(context, cached_plan, texts, allow_pushdown=True), stream
        )
    except PlanNotApplicableError:
        context.gathered_bytes, context.typed_json = 0, True
        return _execute_distributed(
            context, cached_plan, get_distributed_plan(context, cached_plan, texts, allow_pushdown=False), stream
        )


def get_distributed_plan(
    context: ExecutionContext, cached_plan: CachedPlan, texts: Sequence[str], allow_pushdown: bool
) -> DistributedPlan:
    """Return the distributed plan for `cached_plan`, planning it if it is missing or has expired."""
    distributed, expires = cached_plan.distributed_plans.get(allow_pushdown, (None, 0))
    if distributed is None or expires < time.monotonic():
        try:
            distributed = planner.plan_distributed(
                ParameterizedSql(texts, context.literals),
                build_planning_context(context),
                cached_plan.plan.effects,
                allow_pushdown,
            )
        except NestingDepthError, RecursionError:
            raise build_unsupported_error(
                "queries that are nested or chained this deep across libraries", "flatten them"
            ) from None
        cached_plan.distributed_plans[allow_pushdown] = distributed, time.monotonic() + _DISTRIBUTED_PLAN_TTL
    return distributed


def _execute_distributed(
    context: ExecutionContext, cached_plan: CachedPlan, distributed: DistributedPlan, stream: bool
) -> Result:
    metadata = _validate_on_model(context, cached_plan, distributed)
    strategy = distributed.strategy
    context.allow_invalid_dates = distributed.allow_invalid_dates and not dates.has_invalid_date(
        ",".join(context.literals)
    )
    context.strategy = (
        "scatter" if isinstance(strategy, Scatter) else "combine" if isinstance(strategy, Combine) else "staged"
    )
    if isinstance(strategy, StagedWrite | StagedInsert):
        context.statement.add_overrides(context.variables.get_fragment_settings(grouped=False))
        return (
            execute_staged(context, strategy)
            if isinstance(strategy, StagedWrite)
            else execute_staged_insert(context, strategy)
        )
    read = functools.partial(_execute_read, context, strategy)
    result = cluster_snapshot.execute_distributed_read(context.transaction, read, stream)
    if result.metadata and metadata:
        result.metadata = metadata
    elif result.metadata and isinstance(strategy, Scatter):
        result.metadata = _rename_columns(result.metadata, strategy.labels)
    return result


def _execute_read(context: ExecutionContext, strategy: Scatter | Combine, stream: bool) -> Result:
    return (
        execute_scatter(context, strategy, stream)
        if isinstance(strategy, Scatter)
        else execute_combine(context, strategy, stream)
    )


def _rename_columns(metadata: ResultMetadata, labels: Sequence[str]) -> ResultMetadata:
    fields = tuple(field._replace(name=label) for field, label in zip(metadata.fields, labels, strict=True))
    return ResultMetadata(
        fields, tuple((label, *old[1:]) for old, label in zip(metadata.description, labels, strict=True))
    )


def _validate_on_model(
    context: ExecutionContext, cached_plan: CachedPlan, distributed: DistributedPlan
) -> ResultMetadata | None:
    """Execute the statement once on the empty model tables, and return its result metadata.

    This raises the errors of the whole statement, which its parts might not raise.
    """
    # EXPLAIN does not enforce sql_safe_updates, so under that the write itself runs.
    safe_updates = context.statement.overrides.get("sql_safe_updates") or context.variables.auxiliary_settings.get(
        "sql_safe_updates"
    )
    executes = safe_updates == "1" and isinstance(distributed.strategy, StagedWrite)
    key = (context.variables.fingerprint, executes)
    if distributed.validation_sql is None or key in cached_plan.metadata_by_settings:
        return cached_plan.metadata_by_settings.get(key)
    placement, failure = context.placement, None
    try:
        with context.cluster.pool.use_auxiliary(
            placement.home, {**context.variables.auxiliary_settings, "sql_select_limit": "0"}
        ) as connection:
            try:
                check = distributed.validation_sql.removeprefix("EXPLAIN ") if executes else distributed.validation_sql
                metadata = connection.execute(
                    context.render_sql(check, db=quote_ident(placement.model_database))
                ).metadata
            except Error as error:
                failure = error
            if context.effects:
                connection.close()
    except Error as error:
        if get_error_code(error) not in UNREACHABLE_CODES:
            raise
        return None
    if failure:
        raise failure
    return cached_plan.metadata_by_settings.put(key, metadata)
