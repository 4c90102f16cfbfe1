"""Dependency tracking: records what a build read from outside, and checks whether any of it has changed."""
