"""Integration tests of shardsql.cluster."""
