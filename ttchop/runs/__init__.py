"""Saved runs: how they are encoded, named, found again and summed up. Nothing here imports torch or jax."""
