"""Prints measured figures beside their targets, as a Markdown table."""

import os
import platform
import statistics

Samples = dict[str, list[float]]  # by row, with one figure for each round
Targets = dict[str, float]  # by row: at most this, or, if negative, at least its opposite


def print_table(columns: dict[str, Samples], targets: Targets, turned: bool = False) -> bool:
    """Prints the rows that have a target, then the others. Returns whether every target was met.

    With `turned`, each of `columns` is printed as a row.
    """
    names = dict.fromkeys(name for found in columns.values() for name in found)
    rows = [["Median (range)", "Target", *columns]]
    for name in (*(name for name in targets if name in names), *(one for one in names if one not in targets)):
        bound = targets.get(name)
        target = "" if bound is None else f"≤ {bound}" if bound > 0 else f"≥ {-bound}"
        rows.append([name, target, *(_cell(found.get(name, []), bound) for found in columns.values())])
    rows = [list(row) for row in zip(*rows, strict=True)] if turned else rows
    rows.insert(1, ["---"] * len(rows[0]))
    print(text := "\n".join(f"| {' | '.join(row)} |" for row in rows))
    print(f"\n{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}.")
    return "**missed**" not in text


def _cell(samples: list[float], bound: float | None) -> str:
    if not samples:
        return ""
    middle = statistics.median(samples)
    spread = f" ({min(samples):.3g}–{max(samples):.3g})" if len(set(samples)) > 1 else ""
    missed = bound is not None and (middle > bound if bound > 0 else middle < -bound)
    return f"{middle:.3g}{spread}" + " **missed**" * missed
