"""Keeps released names importable from here. They are defined in `ttchop.outdir.manifest`."""

from ttchop.outdir.manifest import read_blob

__all__ = ["read_blob"]
