"""Runs a move's recorded steps, and drops what a move leaves behind after its switch or rollback."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from shardsql.cluster import placement_store
from shardsql.error_codes import ER_BAD_DB_ERROR, ER_CANT_DROP_FIELD_OR_KEY
from shardsql.errors import Error, get_error_code
from shardsql.metadata.catalog import quote_ident
from shardsql.metadata.placement import DdlStep, Move
from shardsql.relocation.connections import AdminConnections, flush_redo_logs
from shardsql.transport.waiting import map_in_parallel

log = logging.getLogger("shardsql")

_ALREADY_DROPPED_CODES = (ER_BAD_DB_ERROR, ER_CANT_DROP_FIELD_OR_KEY)
"""The error codes for a database, or a foreign key, that does not exist."""


def run_steps(
    connections: AdminConnections,
    steps: Sequence[DdlStep],
    datanodes: Iterable[str],
    ignored_codes: Collection[int] = (),
) -> None:
    """Run `steps` in order on each of `datanodes`, with the datanodes in parallel.

    Errors in `ignored_codes` are skipped.
    """

    def run_on_datanode(datanode: str) -> None:
        for step in steps:
            for library in (library for library in step.libraries if library.datanode == datanode):
                try:
                    connections.get_control_connection(datanode).execute(f"USE {quote_ident(library.database)}")
                    connections.run_ddl_with_retry(datanode, step.sql)
                except Error as error:
                    if get_error_code(error) not in ignored_codes:
                        raise

    step_datanodes = {library.datanode for step in steps for library in step.libraries}
    map_in_parallel(run_on_datanode, sorted(step_datanodes.intersection(datanodes)))


def clean_up_move(connections: AdminConnections) -> None:
    """Drop what the recorded move left behind, and remove its record.

    Unless the move has switched, its fences must already be lifted.
    """
    cluster = connections.cluster
    placement = cluster.placement
    move = placement.move
    assert move is not None
    if move.switched:
        _persist_placement(connections)
    _drop_obsolete_objects(connections, move, placement.datanodes)
    for datanode in move.nonmember_datanodes:
        try:
            if move.switched:
                placement_store.store_placement(
                    connections.get_control_connection(datanode), replace(placement, move=None)
                )
            _drop_obsolete_objects(connections, move, [datanode])
        except Error as error:
            log.warning("old tables may be left on %s, which is not in the cluster: %s", datanode, error)
    cluster.publish_placement(placement, replace(placement, move=None))


def _drop_obsolete_objects(connections: AdminConnections, move: Move, datanodes: Collection[str]) -> None:
    run_steps(connections, move.cleanup_steps, datanodes, _ALREADY_DROPPED_CODES)
    for datanode, database in (library for library in move.vacated_libraries if library.datanode in datanodes):
        query = f"SELECT 1 FROM information_schema.tables WHERE table_schema = '{database}' LIMIT 1"
        if not connections.get_control_connection(datanode).execute(query).rows:
            connections.run_ddl_with_retry(datanode, f"DROP DATABASE IF EXISTS {quote_ident(database)}")


def _persist_placement(connections: AdminConnections) -> None:
    """Store the placement durably on every datanode.

    Old tables may be dropped only when no datanode, even after a crash, can direct a router to them.
    """
    cluster = connections.cluster
    placement = cluster.placement
    for datanode in placement.datanodes:
        placement_store.store_placement(connections.get_control_connection(datanode), placement)
    flush_redo_logs(connections, placement.datanodes)
