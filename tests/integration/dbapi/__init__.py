"""Integration tests of shardsql.dbapi."""
