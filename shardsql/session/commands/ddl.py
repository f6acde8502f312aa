"""The session's part of DDL: the implicit commit, session variables, and temporary tables."""

import functools
import time
from contextlib import closing
from dataclasses import replace

from shardsql.cluster.introspection import read_create_statement
from shardsql.ddl import job
from shardsql.ddl.executor import open_ddl_executor
from shardsql.ddl.layouts import publish_new_layouts
from shardsql.ddl.model_database import ModelDatabase
from shardsql.ddl.preparation import DdlPreparation
from shardsql.ddl.stored_programs import find_referenced_tables, has_only_single_tables
from shardsql.error_codes import ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION
from shardsql.errors import Error, OperationalError, build_unsupported_error
from shardsql.metadata.catalog import quote_ident, quote_idents
from shardsql.metadata.placement import Placement
from shardsql.session.protocol import CommandSession
from shardsql.sql.ddl_parser import DdlStatement
from shardsql.sql.token_stream import ParseError, TokenStream
from shardsql.transport import waiting
from shardsql.transport.result import Result


def execute_ddl(session: CommandSession, ddl: DdlStatement) -> Result:
    """Execute `ddl` on a temporary table or, after an implicit commit, on the whole cluster."""
    variables = session.variables
    if session.cluster.server_properties.folds_table_names:
        ddl = _lowercase_names(ddl)
    if ddl.kind == "DATABASE":
        if (ddl.verb, ddl.names) == ("CREATE", [session.placement.name]) and ddl.conditional:
            return Result(rowcount=0 if session.cluster.server_properties.flavor.is_mariadb else 1)
        raise build_unsupported_error(
            f"{ddl.verb} DATABASE", "a cluster is one database; describe another in its own schema.yaml"
        )
    shadowed = ddl.verb != "CREATE" and not variables.temporary_tables.isdisjoint(ddl.names)
    if ddl.kind == "TABLE" and (ddl.temporary or shadowed):
        return _execute_temporary_ddl(session, ddl)
    if variables.read_only or session.transaction.read_only:
        raise OperationalError(
            ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION, "Cannot execute statement in a READ ONLY transaction."
        )
    session.commit()
    if temporary_tables := _get_temporary_definitions(session, ddl):
        session.commit()
    try:
        return waiting.run_blocking(lambda: _alter_cluster(session, ddl, temporary_tables))
    finally:
        # Even refused DDL raises the version, which must not make its error look like a stale router's.
        session.use_latest_placement()


def _lowercase_names(ddl: DdlStatement) -> DdlStatement:
    """Return `ddl` with table names as servers with lower_case_table_names=1 store them.

    Program names are unchanged.
    """
    if ddl.kind in ("TRIGGER", "FUNCTION", "PROCEDURE"):
        return replace(ddl, table=ddl.table and ddl.table.lower())
    renames = [(source.lower(), target.lower()) for source, target in ddl.renames]
    return replace(ddl, names=[name.lower() for name in ddl.names], renames=renames)


def _alter_cluster(session: CommandSession, ddl: DdlStatement, temporary_tables: list[str]) -> Result:
    cluster, variables = session.cluster, session.variables
    lock_timeout = float(variables.auxiliary_settings.get("lock_wait_timeout", 0)) or None
    now = f"{time.time() + cluster.server_properties.clock_offset:.6f}"
    settings = {"timestamp": now, **variables.get_ddl_settings()}
    result = Result()
    with (
        open_ddl_executor(cluster, lock_timeout) as executor,
        session.open_internal_session() as ddl_session,
    ):

        def populate_table(placement: Placement) -> None:
            result.rowcount = _populate_unpublished_table(session, ddl, placement)

        executor.check_datanodes_reachable()
        if unfinished := cluster.placement.alteration:
            rejection = executor.finish_alteration(resuming=True)
            if unfinished.sql == ddl.sql and not unfinished.is_tentative and not rejection:
                return result
        publish_new_layouts(cluster, ddl.names)
        job.execute_ddl_job(
            DdlPreparation(executor, ddl, settings, ddl_session.create_pinned_context),
            variables.lexer,
            temporary_tables,
            populate_table,
        )
    return result


def _populate_unpublished_table(session: CommandSession, ddl: DdlStatement, placement: Placement) -> int:
    with session.pin_placement(placement):
        try:
            row_count = _insert_query_rows(session, ddl).rowcount
            session.commit()
        except BaseException:
            session.rollback()
            raise
    return row_count


def _insert_query_rows(session: CommandSession, ddl: DdlStatement) -> Result:
    """Insert the rows of CREATE TABLE ... SELECT into the newly created table."""
    metadata = session.execute_rewritten(f"SELECT * FROM ({ddl.query}) AS _ LIMIT 0", False).metadata
    columns = quote_idents([field.name for field in metadata.fields] if metadata else [])
    verb = {"IGNORE": "INSERT IGNORE", "REPLACE": "REPLACE"}.get(ddl.on_duplicate, "INSERT")
    return session.execute_rewritten(f"{verb} INTO {quote_ident(ddl.names[0])} ({columns}) {ddl.query}", False)


def _get_temporary_definitions(session: CommandSession, ddl: DdlStatement) -> list[str]:
    """Return the definitions of the session's temporary tables that a CREATE TABLE reads."""
    variables = session.variables
    if (ddl.verb, ddl.kind) != ("CREATE", "TABLE") or not variables.temporary_tables:
        return []
    referenced = TokenStream(ddl.sql, variables.lexer).get_identifiers()
    overrides = {"sql_mode": "''", **variables.get_fragment_settings(grouped=False)}
    execute = functools.partial(session.dispatcher.execute_single, session.placement.home, overrides=overrides)
    names = [name for name in variables.temporary_tables if name.lower() in referenced]
    return [read_create_statement(execute, quote_ident(name)) for name in names]


def _execute_temporary_ddl(session: CommandSession, ddl: DdlStatement) -> Result:
    """Execute `ddl` for a temporary table, which exists on the session's connection to the home datanode."""
    variables, placement = session.variables, session.cluster.refresh_placement()
    if ";" in variables.lexer.mask_quoted(ddl.sql):
        raise ParseError("(send one statement at a time)")
    session.transaction.connections.bind_to_home()
    if ddl.verb == "CREATE" and ddl.conditional and ddl.names[0] in variables.temporary_tables:
        return Result()  # The home datanode would look for the sharded tables that it copies.
    if ddl.verb == "CREATE" and ddl.names[0] not in variables.temporary_tables:
        referenced = find_referenced_tables(ddl.sql, variables.lexer, placement)
        if not has_only_single_tables(
            {name: referenced[name] for name in set(referenced) - variables.temporary_tables}, placement
        ):
            return _create_temporary_from_model(session, ddl)
    if ddl.verb == "DROP" and not ddl.temporary and not set(ddl.names) <= variables.temporary_tables:
        raise build_unsupported_error("dropping temporary and other tables at once", "use two statements")
    if ddl.verb not in ("CREATE", "DROP"):
        session.commit()
    result = session.dispatcher.execute_single(placement.home, ddl.sql, writes=True)
    if ddl.verb == "DROP":
        variables.temporary_tables -= set(ddl.names)
    elif ddl.verb == "CREATE":
        variables.temporary_tables.add(ddl.names[0])
    for source, target in ddl.renames:
        variables.temporary_tables = variables.temporary_tables - {source} | {target}
    return result


def _create_temporary_from_model(session: CommandSession, ddl: DdlStatement) -> Result:
    """Create a temporary table that is based on distributed tables.

    Only the model has every table, so the definition is created there, and the rows are inserted afterwards.
    """
    cluster, variables, name, home = session.cluster, session.variables, ddl.names[0], session.cluster.placement.home
    if ddl.query and name.lower() in TokenStream(ddl.query, variables.lexer).get_identifiers():
        raise build_unsupported_error(
            f"a temporary table named {name} whose query also uses that name", "give it another name"
        )
    with closing(cluster.pool.connect_unverified(home, multi_statements=False)) as connection:
        model = ModelDatabase(cluster, connection)
        with model.use_temporary_tables(_get_temporary_definitions(session, ddl)):
            model.execute(ddl.sql + ddl.empty_result_suffix, variables.get_ddl_settings())
        definition = read_create_statement(model.execute, quote_ident(name))
    session.dispatcher.execute_single(
        home, definition, writes=True, overrides={"sql_mode": "''", **variables.get_fragment_settings(False)}
    )
    variables.temporary_tables.add(name)
    try:
        return _insert_query_rows(session, ddl) if ddl.query else Result()
    except Error:
        variables.temporary_tables.discard(name)
        session.dispatcher.execute_single(home, f"DROP TEMPORARY TABLE IF EXISTS {quote_ident(name)}", writes=True)
        raise
