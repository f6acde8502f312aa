"""Loads schema.yaml into a Schema. Every problem is a SchemaError that gives the file, the line and the cause."""

from shardsql.config.loader import load_schema

__all__ = ["load_schema"]
