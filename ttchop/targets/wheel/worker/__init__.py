"""The worker that translates a program, and its child in the wheel's own Python."""
