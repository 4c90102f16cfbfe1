"""Compares a target's numbers with a reference. Any target's worker can use it."""
