"""Integration tests of shardsql.transaction."""
