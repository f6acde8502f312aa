"""State that all routers of a cluster share through the datanodes: placement, ids and commit decisions."""
