"""DDL execution. A statement runs on the model tables first, and its effect is then applied to every library."""
