"""Conditions that the cluster must meet before an administrative operation starts."""

from shardsql.errors import ClusterError
from shardsql.metadata.placement import Placement


def check_no_interrupted_move(placement: Placement) -> None:
    """Raise ClusterError if `placement` records a move. The caller holds the cluster lock, so none is running."""
    if placement.move:
        raise ClusterError(f"a move was interrupted ({placement.move.summary}); run `shardsql apply` first")
