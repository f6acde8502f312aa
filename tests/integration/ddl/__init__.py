"""Integration tests of shardsql.ddl."""
