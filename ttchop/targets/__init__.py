"""Targets, which compile a program, run it, and turn what happens into a verdict. Each has a backend here."""
