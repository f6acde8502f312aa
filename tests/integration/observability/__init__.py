"""Integration tests of shardsql.observability."""
