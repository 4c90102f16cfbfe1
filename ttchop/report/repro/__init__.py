"""A finding's reproducer: its IR, its scripts and the text of a bug report."""
