"""Integration tests of shardsql.budget."""
