"""Replica set topology: primary discovery, epochs and replica selection."""
