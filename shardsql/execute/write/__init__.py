"""Execute writes, and maintain global indexes and foreign keys."""
