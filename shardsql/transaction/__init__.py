"""Distributed transactions: branches, statement dispatch and two-phase commit."""
