"""Read-only checks and statistics of the stored data."""
