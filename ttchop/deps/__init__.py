"""What a build read from outside, and whether it still reads the same."""
