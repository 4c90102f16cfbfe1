"""Runs the command, for `python -m ttchop`."""

from ttchop.cli import main

main()
