"""Statements that need no plan: transaction control, SET, SHOW, EXPLAIN, XA and DDL."""
