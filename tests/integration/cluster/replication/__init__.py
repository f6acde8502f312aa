"""Integration tests of shardsql.cluster.replication."""
