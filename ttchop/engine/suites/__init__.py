"""Builds the models of a suite: side by side, or on the nodes of a cluster."""
