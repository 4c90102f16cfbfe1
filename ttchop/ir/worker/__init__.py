"""Parses StableHLO with jaxlib, and splits it into canonical one-op programs."""
