"""Finds what changed between two runs, and why. It reads only records and blobs."""

from ttchop.diff.record import Diff
from ttchop.diff.suite import compare

__all__ = ["Diff", "compare"]
