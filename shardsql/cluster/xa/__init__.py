"""Cluster-wide XA coordination: recovery and deadlock detection."""
