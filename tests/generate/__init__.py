"""Seeded random schemas, rows and queries, for comparing a cluster with one server."""
