"""The query planner. Nothing here reads a socket, a clock or a random source."""
