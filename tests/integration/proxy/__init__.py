"""Integration tests of shardsql.proxy."""
