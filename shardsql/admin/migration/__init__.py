"""Bring existing data into the cluster, by loading it or by adopting it in place."""
