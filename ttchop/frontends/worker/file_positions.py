"""Saves and restores the positions of open files, which a fork shares with its parent."""

import fcntl
import os
from contextlib import suppress


class FilePositions:
    """The present position in each file that this process has open only to read."""

    def __init__(self) -> None:
        self._positions: dict[int, int] = {}
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):  # a pipe, or the descriptor of the listing itself
                if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                    self._positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)

    @property
    def descriptors(self) -> set[int]:
        return set(self._positions)

    def restore(self) -> None:
        for descriptor, position in self._positions.items():
            with suppress(OSError):  # it was closed since
                os.lseek(descriptor, position, os.SEEK_SET)
