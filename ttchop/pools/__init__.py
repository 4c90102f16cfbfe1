"""Pools, which spread test jobs over the workers of this machine or the cards of a Ray cluster."""
