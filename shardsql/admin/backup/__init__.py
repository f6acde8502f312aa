"""Dump the logical database as SQL, and restore dumps."""
