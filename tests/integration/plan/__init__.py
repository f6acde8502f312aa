"""Integration tests of shardsql.plan."""
