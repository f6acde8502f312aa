"""Operator tasks: resharding, migration, backup, failover and inspection."""
