"""How much memory this machine has and has left, within the limits of this process's control groups."""

import os
import re
import resource
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ttchop.errors import InputError
from ttchop_cache import parse_size

LIMIT_VARIABLE = "TTCHOP_MEMORY"
_MEMINFO, _STATUS = Path("/proc/meminfo"), Path("/proc/self/status")
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Version(NamedTuple):
    """Where one version of control groups keeps its figures."""

    line: str  # of /proc/self/cgroup, up to the group's path
    mount: str
    limit: str
    usage: str
    prefix: str  # in memory.stat, of the figures that include the groups below


_VERSIONS = (
    _Version("0::", "", "memory.max", "memory.current", ""),
    _Version(r"\d+:memory:", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def given_limit() -> int | None:
    """Returns the bytes that TTCHOP_MEMORY allows a command's workers together, or None if it is unset."""
    try:
        return parse_size(text) if (text := os.environ.get(LIMIT_VARIABLE)) else None
    except ValueError as error:
        raise InputError(f"{LIMIT_VARIABLE}: {error}") from None


def total_bytes(swap: bool = False) -> int:
    machine = _kibibytes(_MEMINFO, "MemTotal", *["SwapTotal"] * swap)
    return min([machine, *(limit for *_, limit in _limited_groups(machine))])


def available_bytes(swap: bool = False) -> int:
    """Returns what more processes could take without being killed and, unless `swap`, without swapping."""
    left = [_kibibytes(_MEMINFO, "MemAvailable", *["SwapFree"] * swap)]
    for version, group, limit in _limited_groups(_kibibytes(_MEMINFO, "MemTotal", "SwapTotal")):
        cached = _sum(group / "memory.stat", f"{version.prefix}active_file", f"{version.prefix}inactive_file")
        left.append(limit - int((group / version.usage).read_text()) + cached)
    return min(left)


def own_bytes() -> int:
    """Returns this process's memory, less the mapped files, which the kernel can take back."""
    return _kibibytes(_STATUS, "RssAnon")


def most_own_bytes() -> int:
    """Returns how far `own_bytes` could grow if nothing else ran, under every limit that this process has."""
    most = [given_limit() or total_bytes(swap=True)]
    for limit, counted in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (soft := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            most.append(soft - _kibibytes(_STATUS, counted) + own_bytes())
    return min(most)


def bytes_of(processes: Iterable[int]) -> int:
    """Returns the memory of these processes, less mapped files. A page that forks share counts once."""
    total = 0
    for pid in processes:
        with suppress(OSError):  # it has ended
            total += _kibibytes(Path(f"/proc/{pid}/smaps_rollup"), "Pss_Anon", "Pss_Shmem", "SwapPss")
    return total


def _limited_groups(below: int) -> Iterator[tuple[_Version, Path, int]]:
    """Yields each control group around this process whose limit is `below` so many bytes, with the limit."""
    for version in _VERSIONS:
        for own in re.findall(rf"^{version.line}/(.*)", _OWN_GROUPS.read_text(), re.M):
            for group in (_GROUPS / version.mount / path for path in (Path(own), *Path(own).parents)):
                with suppress(OSError, ValueError):  # it has no such file, or says "max"
                    if (limit := int((group / version.limit).read_text())) < below:
                        yield version, group, limit


def _kibibytes(path: Path, *labels: str) -> int:
    return _sum(path, *labels) * 1024


def _sum(path: Path, *labels: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{'|'.join(labels)}):?\s+(\d+)".encode(), path.read_bytes(), re.M)))
