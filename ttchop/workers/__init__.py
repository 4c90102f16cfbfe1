"""Processes in which user code and vendor code may crash or hang without harm."""
