"""XA statements, with which an application coordinates the cluster as one of its own resources.

Every datanode is then an XA branch, under a format id that recovery ignores. Home prepares last, commits last and rolls
back first, so the transaction can be committed exactly while home has it prepared.
"""

from shardsql.cluster.cluster import Cluster
from shardsql.cluster.locks import generate_token
from shardsql.cluster.xa import recovery
from shardsql.cluster.xa.recovery import APPLICATION_FORMAT_ID, RawXid
from shardsql.error_codes import ER_XA_RBROLLBACK, ER_XAER_INVAL, ER_XAER_NOTA, ER_XAER_OUTSIDE
from shardsql.errors import Error, OperationalError, build_unsupported_error, get_error_code
from shardsql.session.protocol import CommandSession
from shardsql.sql.token_stream import TokenStream
from shardsql.transaction.transaction import Transaction, build_xa_state_error
from shardsql.transport.connection import ServerConnection
from shardsql.transport.result import Result

_MAX_XID_PART_BYTES = 64


def execute_xa(session: CommandSession, tokens: TokenStream) -> Result:
    """Execute the XA statement in `tokens`."""
    verb = (
        tokens.accept_any("START", "BEGIN", "END", "PREPARE", "COMMIT", "ROLLBACK", "RECOVER")
        or tokens.raise_parse_error()
    )
    if verb == "RECOVER":
        return _execute_xa_recover(session.cluster, bool(tokens.accept("CONVERT", "XID")))
    transaction, xid = session.transaction, _format_xid(session.cluster, _parse_xid(tokens))
    one_phase = verb == "COMMIT" and tokens.accept("ONE", "PHASE")
    if not tokens.at_end:
        tokens.raise_parse_error()
    if verb in ("START", "BEGIN"):
        _start_transaction(transaction, xid)
    elif xid != transaction.application_xid:
        if verb in ("END", "PREPARE") or one_phase:
            raise _build_unknown_xid_error()
        _finish_detached(session.cluster, verb, xid)
    elif verb == "ROLLBACK" and not transaction.is_prepared:
        transaction.rollback()
    elif verb == "PREPARE":
        _prepare_transaction(session)
    elif verb != "END":
        if one_phase:
            _prepare_transaction(session)
        _finish_attached(transaction, verb, xid)
    return Result()


def _build_unknown_xid_error(detail: str = "") -> Error:
    return OperationalError(ER_XAER_NOTA, f"XAER_NOTA: Unknown XID{detail}")


def _parse_xid(tokens: TokenStream) -> RawXid:
    def parse_part() -> bytes:
        token = tokens.read_token()
        value = tokens.lexer.decode_literal(tokens.sql[token.start : tokens.previous_end])
        return value if isinstance(value, bytes) else str(value).encode()

    name = parse_part()
    qualifier = parse_part() if tokens.accept(",") else b""
    if tokens.accept(",") and parse_part() != b"1":
        raise build_unsupported_error("an xid with its own format id", "leave the third part out")
    return RawXid(APPLICATION_FORMAT_ID, name, qualifier)


def _format_xid(cluster: Cluster, xid: RawXid) -> str:
    """Format `xid` as SQL for the datanodes, with the cluster's name prefixed to its qualifier."""
    prefix = f"{cluster.placement.name}:".encode()
    max_bytes = _MAX_XID_PART_BYTES - len(prefix)
    if not 0 < len(xid.name) <= _MAX_XID_PART_BYTES or len(xid.qualifier) > max_bytes:
        raise OperationalError(
            ER_XAER_INVAL, f"XAER_INVAL: an xid has 1 to {_MAX_XID_PART_BYTES} bytes, and then up to {max_bytes}"
        )
    return f"X'{xid.name.hex()}',X'{(prefix + xid.qualifier).hex()}',{APPLICATION_FORMAT_ID}"


def _start_transaction(transaction: Transaction, xid: str) -> None:
    if transaction.application_xid:
        raise build_xa_state_error("ACTIVE")
    transaction.raise_if_aborted()
    if transaction.is_in_progress:
        raise OperationalError(ER_XAER_OUTSIDE, "XAER_OUTSIDE: Some work is done outside global transaction")
    transaction.begin_application_xa(xid)


def _prepare_transaction(session: CommandSession) -> None:
    transaction, placement = session.transaction, session.placement
    # The row waits while a cluster snapshot is being taken. It also makes home's branch outlive its connection.
    decision_sql = recovery.build_decision_insert(session.cluster.pool, f"{placement.name}:{generate_token()}")
    sql = "DO 0" if transaction.is_read_only else decision_sql
    transaction.prepare_application_xa(
        placement.home, lambda: session.dispatcher.execute_single(placement.home, sql, writes=True)
    )


def _finish_attached(transaction: Transaction, verb: str, xid: str) -> None:
    """Commit or roll back, according to `verb`, the transaction that this connection prepared."""
    if not transaction.is_prepared:
        transaction.raise_if_aborted()
        raise build_xa_state_error("IDLE")
    connections = {name: branch.connection for name, branch in transaction.branches.items()}
    transaction.discard_branches()
    try:
        for name in _order_datanodes(transaction.cluster, verb, list(connections)):
            _finish_branch(connections[name], verb, xid)
    except BaseException:
        transaction.disconnect()
        raise


def _finish_detached(cluster: Cluster, verb: str, xid: str) -> None:
    """Commit or roll back, according to `verb`, a transaction that another connection prepared."""
    datanodes = [
        name
        for name, xids in _list_prepared_xids(cluster).items()
        if xid in (_format_xid(cluster, raw_xid) for raw_xid in xids)
    ]
    if not datanodes:
        raise _build_unknown_xid_error()
    if verb == "COMMIT" and cluster.placement.home not in datanodes:
        raise _build_unknown_xid_error(" (it is not prepared in full; roll it back)")
    recovery.wait_for_detach()
    for name in _order_datanodes(cluster, verb, datanodes):
        with cluster.pool.use_auxiliary(name) as connection:
            _finish_branch(connection, verb, xid)


def _order_datanodes(cluster: Cluster, verb: str, datanodes: list[str]) -> list[str]:
    return sorted(datanodes, key=lambda name: name == cluster.placement.home, reverse=verb == "ROLLBACK")


def _finish_branch(connection: ServerConnection, verb: str, xid: str) -> None:
    try:
        connection.execute(f"XA {verb} {xid}")
    except Error as error:
        if get_error_code(error) != ER_XA_RBROLLBACK:  # As a branch that wrote nothing is.
            raise


def _list_prepared_xids(cluster: Cluster) -> dict[str, list[RawXid]]:
    datanodes = cluster.refresh_placement().datanodes
    return {
        name: recovery.filter_application_xids(cluster.pool, recovery.list_all_xids(cluster.pool, name))
        for name in datanodes
    }


def _execute_xa_recover(cluster: Cluster, as_hex: bool) -> Result:
    def format_data(data: bytes) -> bytes | str:
        if as_hex:
            return f"0x{data.hex().upper()}"
        return data if cluster.server_properties.flavor.is_mariadb else data.decode(errors="replace")

    result = cluster.pool.execute(cluster.placement.home, recovery.build_xa_recover(cluster.pool))
    xids = dict.fromkeys(xid for datanode_xids in _list_prepared_xids(cluster).values() for xid in datanode_xids)
    result.rows = [(1, len(xid.name), len(xid.qualifier), format_data(xid.name + xid.qualifier)) for xid in xids]
    result.rowcount = len(result.rows)
    return result
