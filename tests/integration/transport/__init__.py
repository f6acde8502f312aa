"""Integration tests of shardsql.transport."""
