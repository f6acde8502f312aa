"""SHOW, DESCRIBE, EXPLAIN and table maintenance statements, with results as for a single database."""

import re
import time
from collections import defaultdict

from shardsql.cluster.cluster_lock import is_cluster_locked
from shardsql.ddl.executor import recover_ddl
from shardsql.errors import Error, build_unsupported_error
from shardsql.execute.executor import build_planning_context
from shardsql.metadata.catalog import Table, quote_ident
from shardsql.metadata.placement import Alteration, Shard
from shardsql.session.commands import diagnostics
from shardsql.session.commands.explain import build_sample_statement
from shardsql.session.protocol import CommandSession
from shardsql.sql.classify import DML_VERBS
from shardsql.sql.command_parser import DATABASE_ROW_SUBJECTS, TABLE_SUBJECTS, parse_show, replace_shown_database
from shardsql.sql.ddl_parser import strip_database_qualifier
from shardsql.sql.token_stream import TokenStream
from shardsql.transport import waiting
from shardsql.transport.result import Result, ResultMetadata, Row

_TABLE_LIST_SUBJECTS = {"TABLES", "TABLE STATUS"}
_DEFINITION_SUBJECTS = {
    *_TABLE_LIST_SUBJECTS,
    *TABLE_SUBJECTS,
    "TRIGGERS",
    "CREATE TABLE",
    "CREATE TRIGGER",
    "CREATE VIEW",
}
_ANY_DATANODE_SUBJECTS = {"VARIABLES", "COLLATION", "CHARACTER SET", "CHARSET", "ENGINES"}
_STATISTICS_COLUMNS = (
    "Rows",
    "Avg_row_length",
    "Data_length",
    "Index_length",
    "Data_free",
    "Auto_increment",
    "Cardinality",
)
_MAX_WAIT_IN_TRANSACTION = 2.0


def execute_show(session: CommandSession, tokens: TokenStream) -> Result:
    """Execute the SHOW statement in `tokens`, on the model database if it is about definitions."""
    subject, sql, placement = parse_show(tokens).subject, tokens.sql[: tokens.end_offset], session.placement
    if subject in diagnostics.DIAGNOSTIC_KEYWORDS:
        tokens.skip_to(subject)
        return diagnostics.show_diagnostics(session, tokens)
    if subject in _DEFINITION_SUBJECTS and subject != "TABLES" and _references_temporary_table(session, tokens):
        return session.dispatcher.execute_single(placement.home, sql)
    if subject in _DEFINITION_SUBJECTS:
        return _execute_on_model(session, tokens, lists_tables=subject in _TABLE_LIST_SUBJECTS)
    datanode = session.transaction.choose_datanode() if subject in _ANY_DATANODE_SUBJECTS else placement.home
    result = session.dispatcher.execute_single(datanode, sql)
    if subject in DATABASE_ROW_SUBJECTS:
        result.rows = [row for row in result.rows if not str(row[0]).startswith(f"{placement.name}__")]
        result.rowcount = len(result.rows)
    return result


def execute_explain(session: CommandSession, tokens: TokenStream) -> Result:
    """Execute the EXPLAIN or DESCRIBE statement in `tokens`."""
    options = tokens.skip_to(*DML_VERBS)
    if "ANALYZE" in options:
        raise build_unsupported_error(
            "EXPLAIN ANALYZE", "use EXPLAIN, or `shardsql explain` for how the statement is routed"
        )
    if not tokens.at_end:
        datanode, sql = build_sample_statement(session, tokens.sql[tokens.next_start : tokens.end_offset])
        return session.dispatcher.execute_single(datanode, tokens.sql[: tokens.next_start] + sql)
    if _references_temporary_table(session, tokens):
        return session.dispatcher.execute_single(session.placement.home, tokens.sql[: tokens.end_offset])
    return _execute_on_model(session, tokens, lists_tables=False)


def _references_temporary_table(session: CommandSession, tokens: TokenStream) -> bool:
    return not tokens.get_identifiers().isdisjoint(table.lower() for table in session.variables.temporary_tables)


def _execute_on_model(session: CommandSession, tokens: TokenStream, lists_tables: bool) -> Result:
    """Execute the statement in `tokens` on the model database, retrying until no DDL interferes.

    DDL changes the model first and may still be rejected, so a result is valid only if no DDL was in progress.
    """
    cluster, start_time = session.cluster, time.monotonic()
    while True:
        placement = cluster.refresh_placement()
        if placement.alteration and _is_affected(tokens, lists_tables, placement.alteration):
            _wait_for_ddl(session, start_time)
            continue
        result = _query_model(session, tokens)
        if cluster.refresh_placement() is placement:
            break
    if isinstance(result, Error):
        raise result
    return _translate_model_result(result, placement.model_database, placement.name)


def _is_affected(tokens: TokenStream, lists_tables: bool, alteration: Alteration) -> bool:
    """Return whether `alteration` may affect the statement's result.

    False positives are possible, but a long ALTER does not block statements about other tables.
    """
    ddl_words = re.findall(r"\w+", alteration.sql.lower())
    if lists_tables:
        return "rename" in ddl_words or not ({"alter", "index", "truncate"} & set(ddl_words[:3]))
    name_parts = (
        re.findall(r"\w+", name) for name in tokens.get_identifiers() - {"create", "table", "index", "from", "like"}
    )
    return any(set(parts) <= set(ddl_words) for parts in name_parts)


def _wait_for_ddl(session: CommandSession, start_time: float) -> None:
    cluster, transaction, elapsed = session.cluster, session.transaction, time.monotonic() - start_time
    if transaction.used_tables and elapsed > _MAX_WAIT_IN_TRANSACTION:  # The DDL may be waiting for this transaction.
        raise transaction.abort_with_retryable_error("a table is being changed")
    session.dispatcher.check_deadline()
    if transaction.used_tables or is_cluster_locked(cluster):
        waiting.sleep(min(0.25, 0.005 + elapsed / 10))
    else:
        waiting.run_blocking(lambda: recover_ddl(cluster))


def _query_model(session: CommandSession, tokens: TokenStream) -> Result | Error:
    placement = session.cluster.placement
    sql = replace_shown_database(
        TokenStream(strip_database_qualifier(tokens, placement.name), tokens.lexer),
        placement.name,
        placement.model_database,
    )
    with session.cluster.pool.use_auxiliary(placement.home, session.variables.auxiliary_settings) as connection:
        connection.execute(f"USE {quote_ident(placement.model_database)}")
        try:
            return connection.execute(sql)
        except Error as error:
            return error
        finally:
            if not connection.closed:
                connection.execute(f"USE {quote_ident(placement.name)}")


def _translate_model_result(result: Result, model: str, name: str) -> Result:
    assert result.metadata is not None
    fields = tuple(field._replace(name=field.name.replace(model, name)) for field in result.metadata.fields)
    described = zip(fields, result.metadata.description, strict=True)
    result.metadata = ResultMetadata(fields, tuple((field.name, *rest[1:]) for field, rest in described))
    # The model is empty, so its statistics would be wrong.
    result.rows = [
        tuple(None if field.name in _STATISTICS_COLUMNS else value for field, value in zip(fields, row, strict=True))
        for row in result.rows
    ]
    return result


def execute_maintenance(session: CommandSession, tokens: TokenStream, verb: str) -> Result:
    """Execute ANALYZE, OPTIMIZE or CHECK TABLE in every library. Duplicate messages are reported once."""
    tokens.accept_any("LOCAL", "NO_WRITE_TO_BINLOG")
    if not tokens.accept_any("TABLE", "TABLES"):
        raise build_unsupported_error(f"{verb} of a statement", "use EXPLAIN")
    names = tokens.read_list(tokens.read_table_name)
    options = "" if tokens.at_end else tokens.sql[tokens.next_start : tokens.end_offset]
    session.commit()
    cluster, placement = session.cluster, session.cluster.refresh_placement()
    context = build_planning_context(session.create_context(placement))

    def execute_on_datanode(task: tuple[str, list[str]]) -> Result:
        return cluster.pool.execute(
            task[0], f"{verb} TABLE {', '.join(task[1])} {options}", session.variables.auxiliary_settings
        )

    rows: dict[Row, None] = {}
    for name in names:
        table, logical = context.find_relation(name), name.database or placement.name
        shards = (
            placement.get_shards(table) if isinstance(table, Table) else [Shard(placement.home, logical, name.name)]
        )
        tables_by_datanode: defaultdict[str, list[str]] = defaultdict(list)
        for shard in shards:
            tables_by_datanode[shard.datanode].append(shard.qualified_name)
        results = waiting.map_in_parallel(execute_on_datanode, list(tables_by_datanode.items()))
        rows |= dict.fromkeys((f"{logical}.{name.name}", *row[1:]) for result in results for row in result.rows)
    return Result(len(rows), None, 0, results[0].metadata, list(rows))
