"""A fork server that stays between commands. This is its own side; resident_link.py is the command's.

A resident does nothing but fork. Each command that connects gets a fork server of its own, which ends with
that command, so nothing that a command does can reach the next one.

Its worker module may define `dependencies()`, which returns a manifest of what `prepare` relied on beyond the
files that it loaded, and `extend(message)`, which imports more in a fork that then becomes a resident too.
"""

import gc
import importlib
import os
import select
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType

from ttchop.deps import files
from ttchop.deps.loaded import loaded_files
from ttchop.deps.variables import belongs_to_command
from ttchop.records.manifest import Manifest
from ttchop.workers import descendants
from ttchop.workers.channel import Channel
from ttchop.workers.forking import fork, write_output_to
from ttchop.workers.messages import Extend, Serve
from ttchop.workers.registry import Home

_POLL_SECONDS = 1.0


def move_to_command(cwd: str, variables: Mapping[str, str]) -> None:
    """Gives this process a command's working folder and own variables."""
    os.chdir(cwd)
    for name in list(filter(belongs_to_command, os.environ)):
        del os.environ[name]
    os.environ.update(variables)
    importlib.invalidate_caches()  # a folder on the path may have been made since it was looked for


class Resident:
    """The process that answers at one home's socket."""

    def __init__(self, home: str, listener: socket.socket, owner: int | None) -> None:
        self._home = Home(home)
        self._listener = listener
        self._owner = owner
        listener.set_inheritable(False)

    def run(self, worker_module: ModuleType, serve: Callable[[Channel], None], started: float) -> None:
        """Forks for each connection, until it is no longer wanted. Its imports began at `started`."""
        loaded: Manifest = getattr(worker_module, "dependencies", Manifest)()
        loaded.merge(loaded_files(started, os.path.dirname(self._home.path)))
        self._home.mark_ready(loaded)
        forks: set[int] = set()
        of_imports = descendants.children()
        while forks or self._is_wanted():
            if select.select([self._listener], [], [], _POLL_SECONDS)[0]:
                with self._listener.accept()[0] as connection:
                    if (channel := Channel(connection)).is_own_user:
                        answer = partial(self._answer, channel, worker_module, serve)
                        forks.add(fork(answer, os.devnull))
            if ended := set(filter(descendants.has_exited, forks)):
                forks -= ended
                descendants.end_children(but=forks | of_imports)
        self._home.remove()

    def _is_wanted(self) -> bool:
        owner_lives = self._owner is None or descendants.start_time(self._owner) is not None
        return owner_lives and not self._home.is_retired and not self._home.is_overdue

    def _answer(self, channel: Channel, worker_module: ModuleType, serve: Callable[[Channel], None]) -> None:
        """Serves one connection. This runs in a fork."""
        self._listener.close()
        try:
            with suppress(ConnectionError):
                request = channel.receive(Serve | Extend)
                if isinstance(request, Serve):
                    serve(channel)
                else:
                    started = files.clock()
                    self._extend(request, channel, worker_module).run(worker_module, serve, started)
        finally:
            descendants.end_children()
            channel.close()  # the command need not wait while this process's memory is freed

    def _extend(self, request: Extend, channel: Channel, worker_module: ModuleType) -> "Resident":
        """Makes the imports that a request asks for, and returns the resident that this fork is to be."""
        extended = Resident(request.home, channel.receive_socket(), self._owner)
        channel.send(os.getpid())
        channel.close()
        write_output_to(extended._home.log)
        move_to_command(request.cwd, request.variables)
        gc.disable()
        worker_module.extend(request.message)
        gc.freeze()
        gc.enable()
        os.chdir(request.home)  # or the user's disk could not be unmounted
        return extended
