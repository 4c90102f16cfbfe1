"""Keeps released names importable from here. They are defined in `ttchop.targets.log_parser`."""

from ttchop.targets.log_parser import Block, parse_lines, parse_log

__all__ = ["Block", "parse_lines", "parse_log"]
