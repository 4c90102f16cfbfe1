"""What changed between two runs, and why. It reads records and blobs only."""

from ttchop.diff.record import Diff
from ttchop.diff.suite import compare

__all__ = ["Diff", "compare"]
