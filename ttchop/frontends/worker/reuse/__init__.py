"""Decides whether what was traced before still holds."""
