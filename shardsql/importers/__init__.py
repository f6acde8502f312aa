"""Converts other systems' configuration to a schema.yaml that routes every key to the same place as they do."""
