"""The interface of the original ttchop, and of tt-xla's op-by-op harness."""
