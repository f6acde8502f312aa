"""Restrict the statements of proxy users to the logical database."""
