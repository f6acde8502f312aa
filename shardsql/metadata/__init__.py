"""Immutable descriptions of the schema, catalog and placement, and their stored format."""
