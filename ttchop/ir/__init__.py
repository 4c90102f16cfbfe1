"""Reads, splits and prints IR. The modules here work on text, and those in `worker` need jaxlib."""
