"""Integration tests of shardsql.admin."""
