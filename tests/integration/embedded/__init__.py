"""Integration tests of shardsql.embedded."""
