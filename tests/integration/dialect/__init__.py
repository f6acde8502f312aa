"""Integration tests of shardsql.dialect."""
