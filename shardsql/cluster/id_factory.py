"""Id generation for applications that need an id before they insert the row."""

from collections.abc import Callable

from shardsql.cluster.cluster import Cluster
from shardsql.error_codes import ER_NO_SUCH_TABLE
from shardsql.errors import ProgrammingError, build_unsupported_error
from shardsql.metadata.catalog import Table


def create_id_factory(cluster: Cluster, table_name: str) -> Callable[[], int | str | bytes]:
    """Return a function that generates a new id for `table_name`, from the generator that its INSERTs use.

    The table need not exist until the first call, so the function can be a column's default in a model.
    """

    def generate_id() -> int | str | bytes:
        return cluster.ids.generate_ids(_get_table(cluster, table_name), 1)[0]

    # As for a connection, the maintenance thread then keeps the placement fresh, and a TRUNCATE elsewhere is noticed.
    cluster.clients.add(generate_id)
    cluster.start_maintenance_thread()
    return generate_id


def _get_table(cluster: Cluster, name: str) -> Table:
    if cluster.server_properties.folds_table_names:
        name = name.lower()
    table = cluster.placement.tables.get(name) or cluster.refresh_placement().tables.get(name)
    if table is None:
        raise ProgrammingError(ER_NO_SUCH_TABLE, f"Table '{cluster.placement.name}.{name}' doesn't exist")
    if table.id_column is None:
        raise build_unsupported_error(
            f"generating ids for table {name}",
            "use a sharded or broadcast table with an AUTO_INCREMENT column, or one with `ids: uuid`",
        )
    return table
