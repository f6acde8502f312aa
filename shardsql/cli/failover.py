"""The `shardsql failover` and `shardsql sentinel` commands, and the replica section of `shardsql status`."""

import logging
import signal
import threading
from pathlib import Path
from typing import Any

import click

from shardsql.admin.failover import promotion
from shardsql.admin.failover.rejoin import rejoin_members
from shardsql.admin.failover.sentinel import run_sentinel
from shardsql.cli.common import build_table, console, json_option, pass_schema, print_json, show_progress
from shardsql.cluster.pool import ConnectionPool
from shardsql.cluster.replication.member import Member
from shardsql.cluster.replication.replica_set import ReplicaSet
from shardsql.cluster.replication.topology import ReplicaTopology
from shardsql.cluster.state import ClusterState
from shardsql.config import load_schema

Report = dict[str, Any]


@click.command()
@click.argument("datanode")
@click.option("--to", metavar="HOST:PORT", help="The replica to promote. [default: the best]")
@click.option("--accept-data-loss", is_flag=True, help="Promote though the dead primary may have had more.")
@click.option("--rejoin", is_flag=True, help="Promote nothing; make members that missed a failover replicas.")
@click.option("--timeout", type=click.FloatRange(0), default=30, show_default=True, help="Seconds for catching up.")
@json_option
@pass_schema
def failover(
    path: Path, datanode: str, to: str | None, accept_data_loss: bool, rejoin: bool, timeout: float, as_json: bool
) -> None:
    """Make a replica the primary of DATANODE.

    While the primary answers this is a switch that loses nothing.
    """
    schema = load_schema(path)
    if datanode not in schema.datanodes:
        raise click.ClickException(f"there is no datanode '{datanode}'; {path} has {', '.join(schema.datanodes)}")
    replica_set = ReplicaTopology(ClusterState(schema)).get_replica_set(datanode)
    if rejoin:
        if to or accept_data_loss:
            raise click.UsageError("--rejoin promotes nothing, so it takes neither --to nor --accept-data-loss")
        _rejoin_and_report(replica_set, as_json)
        return
    with show_progress(f"Failing over {datanode}"):
        result = promotion.fail_over(replica_set, target=to, accept_data_loss=accept_data_loss, timeout=timeout)
    assert result is not None
    _print_outcome(datanode, result, as_json)
    if result.failures:
        raise click.ClickException(f"{result.primary} is now the primary, but " + "; ".join(result.failures))


def _print_outcome(datanode: str, outcome: promotion.FailoverResult, as_json: bool) -> None:
    if as_json:
        print_json(
            {
                "primary": outcome.primary,
                "previous": outcome.previous,
                "epoch": outcome.epoch,
                "planned": outcome.planned,
                "following": outcome.repointed_replicas,
                "warnings": outcome.warnings + outcome.failures,
            }
        )
        return
    console.print(f"{outcome.primary} is now the primary of {datanode}, in place of {outcome.previous}.")
    for address in outcome.repointed_replicas:
        console.print(f"{address} replicates from it.")
    for warning in outcome.warnings:
        console.print(f"Warning: {warning}.", style="yellow")


def _rejoin_and_report(replica_set: ReplicaSet, as_json: bool) -> None:
    joined, problems = rejoin_members(replica_set)
    if as_json:
        print_json({"rejoined": joined, "problems": problems})
    elif joined or not problems:
        console.print(f"Rejoined as replicas: {', '.join(joined)}." if joined else "No member needs to rejoin.")
    if problems:
        raise click.ClickException("\n".join(problems))


@click.command("sentinel")
@click.option("--id", "number", type=int, required=True, help="This sentinel's own number, from 1 to sentinels.count.")
@pass_schema
def start_sentinel(path: Path, number: int) -> None:
    """Watch the primaries, and with other sentinels replace a dead one."""
    schema = load_schema(path)
    if not 1 <= number <= schema.sentinels.count:
        raise click.ClickException(f"--id must be from 1 to {schema.sentinels.count}, which is sentinels.count")
    if not any(datanode.replicas for datanode in schema.datanodes.values()):
        raise click.ClickException(f"no datanode in {path} has replicas, so there is nothing to watch")
    logging.basicConfig(format=f"%(asctime)s sentinel {number}: %(message)s", force=True)
    stop = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # A promotion that has begun is finished first.
        signal.signal(signal_number, lambda *_: stop.set())
    run_sentinel(schema, number, stop)


def build_member_reports(pool: ConnectionPool) -> list[Report]:
    """Return a status report for each member of each datanode that has replicas."""
    reports = []
    for replica_set in map(pool.topology.get_replica_set, sorted(pool.topology.replicated)):
        replica_set.refresh_topology()
        reports += [_build_member_report(replica_set, member) for member in replica_set.members]
    return reports


def _build_member_report(replica_set: ReplicaSet, member: Member) -> Report:
    state, epoch = member.state, replica_set.epoch
    source = state.source if state else None
    if state is None:
        role, note = "down", replica_set.get_exclusion_reason(member)
    elif member is replica_set.primary:
        role, note = (
            "primary",
            f"no automatic failover: {epoch.durability_risk}" if epoch and epoch.durability_risk else "",
        )
    else:
        role = "replica" if source or state.is_status_denied else "detached"
        note = replica_set.get_exclusion_reason(member)
        note = note and f"serves no reads: {note}"
    return {
        "datanode": member.datanode,
        "address": str(member.address),
        "role": role,
        "writable": not state.read_only if state else None,
        "source": f"{source.host}:{source.port}" if source else None,
        "lag": round(member.lag, 1) if role == "replica" and member.lag is not None else None,
        "epoch": replica_set.get_epoch_number(state) if state else None,
        "serves_reads": member in replica_set.rotation.replicas,
        "note": note,
    }


def print_members(reports: list[Report]) -> None:
    if reports:
        rows = [
            (
                report["datanode"],
                report["address"],
                report["role"],
                "" if report["lag"] is None else f"{report['lag']} s",
                report["note"],
            )
            for report in reports
        ]
        console.print(build_table(("datanode", "member", "role", "lag", ""), rows), "")
