"""Clusters that an earlier version left in the middle of a change."""
