"""Integration tests of shardsql.admin.migration."""
