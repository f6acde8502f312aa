"""Ids that are unique across the cluster. docs/ids.md gives each generator's guarantees."""

from shardsql.cluster.ids.columns import get_id_column_error
from shardsql.cluster.ids.handover import transfer_counters
from shardsql.cluster.ids.registry import IdRegistry

__all__ = ["IdRegistry", "get_id_column_error", "transfer_counters"]
