"""Measures how often ttchop agrees with what tt-xla records of real cards. See docs/agreement.md."""
