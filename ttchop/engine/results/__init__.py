"""Turns the visits of a walk into findings, statuses and the other records of a run."""
