"""Detect failed primaries and promote replicas."""
