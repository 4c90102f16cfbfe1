"""The output files whose formats come from the original ttchop."""
