"""`make bench`: each speed target as a ratio, with both sides measured in the same run."""
