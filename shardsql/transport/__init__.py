"""Connections to individual MySQL servers. This package is independent of sharding."""
