"""Integration tests of shardsql.execute."""
