"""Traces each unique child once, and links the graphs. docs/linking.md says why that gives the same graph."""
