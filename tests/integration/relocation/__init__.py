"""Integration tests of shardsql.relocation."""
