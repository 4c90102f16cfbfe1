"""Parses StableHLO with jaxlib, and cuts it into canonical one-op programs."""
