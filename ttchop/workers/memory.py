"""How much memory this machine has and has left, within the limits of this process's control groups."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PAGE = os.sysconf("SC_PAGE_SIZE")
_GROUPS = Path("/sys/fs/cgroup")


def total_bytes() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * _PAGE, *(limit for _, limit in _limited_groups())])


def available_bytes() -> int:
    """Returns what more processes could take without swapping or being killed."""
    left = [_number("MemAvailable:", Path("/proc/meminfo")) * 1024]
    for group, limit in _limited_groups():
        reclaimable = _number("inactive_file", group / "memory.stat")
        left.append(limit - int((group / "memory.current").read_text()) + reclaimable)
    return min(left)


def own_bytes() -> int:
    """Returns this process's memory, less the mapped files, which the kernel can take back."""
    return _number("RssAnon:", Path("/proc/self/status")) * 1024


def _limited_groups() -> Iterator[tuple[Path, int]]:
    """Yields each control group around this process that limits its memory, with the limit."""
    for own in re.findall(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.M):
        for group in (Path(own), *Path(own).parents):
            with suppress(OSError, ValueError):  # it has no such file, or says "max"
                yield _GROUPS / group, int((_GROUPS / group / "memory.max").read_text())


def _number(label: str, path: Path) -> int:
    found = re.search(rf"^{label}\s+(\d+)".encode(), path.read_bytes(), re.M)
    return int(found[1]) if found else 0
