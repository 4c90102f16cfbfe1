"""A fork server as the command uses it: resident or its own, and started again if it fails."""

import itertools
import os
import threading
from collections.abc import Mapping
from pathlib import Path

from ttchop.deps.variables import belongs_to_command
from ttchop.errors import ToolError
from ttchop.records.targets import Residence
from ttchop.workers.messages import Spawn
from ttchop.workers.process import Launch, OwnServer, ServerLink, Worker, WorkerDiedError
from ttchop.workers.resident_link import ResidentLink
from ttchop_cache.notices import warn

START_TIMEOUT = 600.0  # for a server's imports
_MOST_RESTARTS = 2  # a new resident, and then a server of the command's own

_warned: set[str] = set()


class ForkServer:
    """A process that imports a worker module once, and forks workers that run it (see server.py).

    The constructor returns at once, and the server gets ready in the background. It sends `setup` to the
    module's `prepare`. The logs go into `folder`, and workers run in `cwd`, by default the command's. With a
    `residence`, a resident is used, which `holds` describes. An instance is safe to use from several threads.
    """

    def __init__(
        self,
        worker_module: str,
        setup: object,
        folder: Path,
        env: Mapping[str, str],
        cwd: Path | None = None,
        residence: Residence | None = None,
        holds: str = "",
    ) -> None:
        self.variables = {name: value for name, value in env.items() if belongs_to_command(name)}
        self._launch = Launch.of(worker_module, setup, env)
        self._folder = folder
        self._cwd = cwd
        self._residence = residence
        self._holds = holds
        self._name = worker_module.rpartition("ttchop.")[2].partition(".")[0]
        self._numbers = itertools.count(1)
        self._replacing = threading.Lock()
        self._closed = self._claimed = False
        folder.mkdir(parents=True, exist_ok=True)
        self._link = self._start(resident=True)

    def spawn(self, timeout: float = START_TIMEOUT) -> Worker:
        """Returns a new worker, after waiting up to `timeout` seconds for the server to be ready.

        Raises ToolError if there is no worker to be had.
        """
        for restarts in itertools.count():
            link = self._link
            try:
                return link.spawn(self.request(), timeout)
            except (WorkerDiedError, TimeoutError) as error:
                if restarts == _MOST_RESTARTS or not self._replace(link, error, restarts):
                    advice = f"Try `ttchop doctor`.\n{link.output()}"
                    raise ToolError(f"the {self._name} worker could not start ({error}). {advice}") from None
        raise AssertionError

    def request(self) -> Spawn:
        """Returns the request for one more worker, with a new log."""
        log = self._folder / f"worker-{next(self._numbers)}.log"
        log.touch()
        return Spawn(str(log), str(self._cwd or os.getcwd()), self.variables)

    @property
    def resident(self) -> ResidentLink | None:
        """The link to its resident, if it has one."""
        link = self._link
        return link if isinstance(link, ResidentLink) else None

    @property
    def alive(self) -> bool:
        return self._link.alive

    def claim(self) -> bool:
        """Takes the claim on what this server loaded, of which all commands together have one.

        Returns False if another command has it, or ended without giving it back.
        """
        with self._replacing:
            self._claimed = self._link.claim()
            return self._claimed

    def give_back(self) -> None:
        """Gives back the claim, for a user that has left nothing behind."""
        with self._replacing:
            self._claimed = False
            self._link.give_back()

    def close(self) -> None:
        """Ends the server and all its workers, and wakes any thread that waits on one. A resident stays."""
        with self._replacing:
            self._closed = True
        self._link.close()

    def _start(self, resident: bool) -> ServerLink:
        if resident and self._residence:
            try:
                return ResidentLink.open(self._residence, self._launch, self._holds)
            except (OSError, ToolError) as error:
                if self._residence.folder not in _warned:
                    _warned.add(self._residence.folder)
                    warn(f"going on without resident workers: {error}. TTCHOP_SERVER_DIR moves them.")
        return OwnServer(self._launch, self._folder)

    def _replace(self, failed: ServerLink, error: Exception, restarts: int) -> bool:
        """Starts another server in place of one that failed, if that can help. Returns whether there is one.

        It cannot if this command started the server and its imports hung, or if the server is the command's
        own and ended by itself before it ever forked.
        """
        is_resident = isinstance(failed, ResidentLink)
        never_worked = failed.started_here and not failed.has_forked
        if isinstance(error, WorkerDiedError):
            can_help = is_resident or (not restarts and (error.killed or not never_worked))
        else:
            can_help = is_resident and not never_worked
        with self._replacing:
            if can_help and self._link is failed and not self._closed:
                failed.close()
                self._link = self._start(resident=is_resident and not never_worked and not self._claimed)
            return can_help and not self._closed
