"""Planner tests that need no server."""
