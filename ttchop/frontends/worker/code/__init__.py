"""Knows the model's code: its modules, the functions that run, and their source."""
