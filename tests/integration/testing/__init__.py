"""Integration tests of shardsql.testing."""
