"""Dispatch client statements, and answer those that concern the proxy."""
