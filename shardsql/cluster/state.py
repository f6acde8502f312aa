"""What this process currently knows about a cluster. The pool, the topology and the placement store share it."""

from contextlib import suppress
from dataclasses import replace

from shardsql.cluster.server_properties import ServerProperties
from shardsql.config import load_schema
from shardsql.errors import SchemaError
from shardsql.metadata.placement import Placement
from shardsql.metadata.schema import Driver, Schema


class ClusterState:
    """The current schema, placement and server properties. Only its own methods replace them.

    `driver` overrides the driver that the schema file names.
    """

    placement: Placement
    """The newest known placement. Unset while the cluster is being opened."""
    server_properties: ServerProperties
    """Unset until the first server has been read."""

    def __init__(self, schema: Schema, driver: Driver | None = None) -> None:
        self._driver = driver
        self.schema = replace(schema, driver=driver) if driver else schema

    def find_placement(self) -> Placement | None:
        """Return the placement, or None while the cluster is being opened."""
        return getattr(self, "placement", None)

    def update_placement(self, placement: Placement) -> Placement:
        """Use `placement` if it is newer than the current one, and return the newer of the two."""
        current = self.find_placement()
        if current is None or placement.version > current.version:
            self.placement = placement
        return self.placement

    def find_server_properties(self) -> ServerProperties | None:
        """Return the server properties, or None until the first server has been read."""
        return getattr(self, "server_properties", None)

    def set_server_properties(self, properties: ServerProperties) -> None:
        self.server_properties = properties

    def reload_schema(self) -> None:
        """Load tables and datanodes added to the schema file.

        An invalid file is ignored, so that editing doesn't stop a router.
        """
        with suppress(SchemaError):
            schema = load_schema(self.schema.path)
            if schema.name == self.schema.name:
                self.use_schema(schema)

    def use_schema(self, schema: Schema) -> None:
        """Switch to `schema`. A datanode that it no longer lists is still reached with its earlier credentials."""
        datanodes = {**self.schema.datanodes, **schema.datanodes}
        self.schema = replace(schema, datanodes=datanodes, driver=self._driver or schema.driver)
