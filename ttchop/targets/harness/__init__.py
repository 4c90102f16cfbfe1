"""Tests through tt-xla's own op-by-op harness, in a built checkout of tt-xla."""
