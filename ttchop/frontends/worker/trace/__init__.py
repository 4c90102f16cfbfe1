"""Traces one recorded module call into StableHLO graphs, with the origin of each op."""
