"""Runs the model once on the CPU, to find its module calls and give each a key."""
