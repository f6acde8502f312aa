"""Tests that run against real servers, grouped by the package that they cover."""
