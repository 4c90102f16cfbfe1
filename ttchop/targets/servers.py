"""The fork servers of one pool."""

import threading
from collections.abc import Callable

from ttchop.errors import TargetError
from ttchop.workers.fork_server import ForkServer


class Servers:
    """Gives each worker that builds kernels a server that no other such worker has at that time.

    The runtime writes a kernel under a temporary name, which has a number that it drew when it was loaded.
    Two workers of one server would use the same names in the kernel cache, and spoil each other's kernels.
    That holds across commands too, so a resident must be claimed. Workers that leave the cache alone all use
    `first`.
    """

    def __init__(self, start: Callable[[int], ForkServer]) -> None:
        self.first = start(0)
        self.has_firmware = False  # the target has been opened, which builds that
        self._start = start
        self._all = [self.first]
        self._free = [self.first]
        self._lock = threading.Lock()
        self._closed = False

    def take(self) -> ForkServer:
        """Returns a server for one worker that builds kernels, after starting another if none is free."""
        with self._lock:
            if self._closed:
                raise TargetError("the workers were stopped")
            while self._free:
                if (server := self._free.pop()).claim():
                    return server
            self._all.append(self._start(len(self._all)))
            return self._all[-1]

    def give_back(self, server: ForkServer, killed: bool) -> None:
        """Frees a server whose worker has ended. One that was `killed` may have left its files behind."""
        with self._lock:
            if not killed:
                server.give_back()
                self._free.append(server)
            elif server is not self.first and not self._closed:
                server.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for server in self._all:
            server.close()
