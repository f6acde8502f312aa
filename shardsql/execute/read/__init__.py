"""Execute reads that span libraries: scatter, gather and combine."""
