"""Words a change of the peak of DRAM, or of a collective. Nothing is escaped yet."""

import re

from ttchop.diff.record import CollectiveChange, Growth, PeakChange
from ttchop.records.module_paths import any_layer
from ttchop.report.memory import PARTS, common_name
from ttchop.report.sharding import calls_text
from ttchop_cache import format_size

_MOST_NAMED = 4  # of the modules that grew, and of those that shrank
_WORDS = {part: re.sub("^[A-Z][a-z]", lambda start: start[0].lower(), name) for part, name in PARTS.items()}


def peak_summary(change: PeakChange) -> str:
    """Returns a few words for the diff's last line, as in "2.0 GiB more memory at the peak"."""
    size = change.new.peak_bytes - change.old.peak_bytes
    return f"{format_size(abs(size))} {'more' if size > 0 else 'less'} memory at the peak{_per_chip(change)}"


def peak_title(change: PeakChange) -> str:
    title = f"peak of DRAM{_per_chip(change)}: {_from_to(change.old.peak_bytes, change.new.peak_bytes)}"
    return title if change.whole else f"{title}, for a part of the model"


def peak_details(change: PeakChange) -> tuple[tuple[str, str], ...]:
    """Returns a line for each part that changed, and then the modules that grew and shrank the most."""
    parts = ((word, getattr(change.old, part), getattr(change.new, part)) for part, word in _WORDS.items())
    lines = [
        ("part", f"{word}: {_from_to(old, new)}")
        for word, old, new in parts
        if old != new and None not in (old, new)
    ]
    for label, sign in (("grew", 1), ("shrank", -1)):
        names = _folded([one for one in change.modules if one.bytes * sign > 0])
        lines += [(label, name) for name in names[:_MOST_NAMED]]
        if len(names) > _MOST_NAMED:
            lines.append((label, f"and {len(names) - _MOST_NAMED:,} more, which `ttchop diff --json` lists"))
    return tuple(lines)


def collective_details(change: CollectiveChange) -> tuple[tuple[str, str], ...]:
    """Returns the lines on a collective's source, and on its calls in both runs."""
    old, new = (calls_text(side.count, side.total_bytes) for side in (change.old, change.new))
    return (*([("at", change.source)] if change.source else []), ("old", old), ("new", new))


def _per_chip(change: PeakChange) -> str:
    return " on each chip" if max(change.old.chips, change.new.chips) > 1 else ""


def _folded(growths: list[Growth]) -> list[str]:
    """Returns a text for each part of a module, the largest first. Numbered modules share one."""
    groups: dict[tuple[str, str], list[Growth]] = {}
    for one in growths:
        groups.setdefault((any_layer(one.module), one.part), []).append(one)
    found = []
    for (_, part), group in groups.items():
        sizes = [one.bytes for one in group]
        size = max(sizes, key=abs) if part == "activations_bytes" else sum(sizes)
        name = common_name([one.module for one in group]) + (f" ×{len(group):,}" if len(group) > 1 else "")
        found.append((size, f"{name}: {_WORDS[part]} {_signed(size)}"))
    return [text for _, text in sorted(found, key=lambda pair: -abs(pair[0]))]


def _from_to(old: int, new: int) -> str:
    return f"{format_size(old)} → {format_size(new)} ({_signed(new - old)})"


def _signed(size: int) -> str:
    return f"{'+' if size > 0 else '-'}{format_size(abs(size))}"
