"""Integration tests of shardsql.session."""
