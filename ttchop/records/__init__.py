"""Typed plain data: all that is stored, or sent between processes. Nothing here imports torch or jax."""
