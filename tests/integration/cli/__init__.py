"""Integration tests of shardsql.cli."""
