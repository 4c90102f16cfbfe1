"""The command's side of a resident: finds or starts one, and has it fork a server for this command.

A resident is used only if it is what a new server would be. Its name holds all that a new process would
inherit, and its manifest, which is checked before each use, all that it loaded.
"""

import fcntl
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Self

from ttchop.deps.check import changes
from ttchop.deps.installed import search_path
from ttchop.errors import ToolError
from ttchop.own_code import files_digest
from ttchop.records.packing import pack
from ttchop.records.targets import Residence
from ttchop.workers import descendants
from ttchop.workers.channel import Channel
from ttchop.workers.messages import Extend, Serve, Stay
from ttchop.workers.process import Launch, ServerLink
from ttchop.workers.registry import Home, Registry
from ttchop_cache import digest

_FORK_TIMEOUT = 5.0  # for a resident that is ready, which has only to fork
_POLL_SECONDS = 0.1
_INHERITED = re.compile(rb"^(?:Umask|[UG]id|Groups|Cap\w+|NoNewPrivs|Seccomp\w*|\w+_allowed):.*", re.M)

# Starts a resident in a home, given its listening socket. Returns its pid.
_Start = Callable[[Home, socket.socket], int]


class ResidentLink(ServerLink):
    """A connection to a fork of a resident. A resident that fails to answer is retired."""

    def __init__(self, registry: Registry, home: Home, started_here: bool) -> None:
        """Connects to the resident at `home`. The registry must be locked."""
        self.started_here = started_here
        self._registry = registry
        self._home = home
        self._checked = started_here
        self._claim: BinaryIO | None = None
        with ExitStack() as stack:
            stack.enter_context(home.used())
            super().__init__(Channel(home.connect()), Path(home.log))
            self._in_use = stack.pop_all()
        with suppress(OSError):  # `spawn` reports a resident that died
            self._channel.send(Serve())

    @classmethod
    def open(cls, residence: Residence, launch: Launch, holds: str) -> Self:
        """Returns a link to the resident for `launch`, which is started if there is none or it is outdated.

        Raises OSError or ToolError if the residents' folder cannot be used.
        """

        def start(home: Home, listener: socket.socket) -> int:
            stay = Stay(listener.fileno(), residence.owner)
            process, channel = launch.start(Path(home.path), Path(home.log), stay)
            channel.close()
            threading.Thread(target=process.wait, daemon=True).start()  # a long command leaves no zombie
            return process.pid

        registry, name = Registry(residence.folder), _name_of(launch)
        with registry.locked():
            return cls._find(registry, name) or cls._start(registry, name, holds, start)

    def extension(self, subject: str) -> "ResidentLink | None":
        """Returns a link to the extension that this resident has for `subject` in this working folder."""
        with self._registry.locked():
            return self._find(self._registry, self._extension_name(subject))

    def extend(self, subject: str, holds: str, message: bytes, variables: dict[str, str]) -> "ResidentLink":
        """Starts an extension for `subject`, which gives `message` to the worker module's `extend`.

        Raises OSError or EOFError if this resident does not answer.
        """

        def start(home: Home, listener: socket.socket) -> int:
            with self._home.connect() as connection:
                channel = Channel(connection)
                channel.send(Extend(home.path, message, os.getcwd(), variables))
                channel.send_socket(listener)
                return int(channel.receive(int, _FORK_TIMEOUT))

        with self._registry.locked():
            return self._start(self._registry, self._extension_name(subject), holds, start)

    def note_file(self, about: bytes) -> Path:
        """Returns a path at which commands can note something for as long as this resident lasts."""
        return Path(self._home.path, f"note-{digest(about)}")

    def retire(self) -> None:
        """Has the resident end once the commands that use it have."""
        self._home.retire()

    def claim(self) -> bool:
        # The file is empty unless a claim is held, or was never given back.
        with suppress(OSError), ExitStack() as stack:
            claim = stack.enter_context(open(f"{self._home.path}/claim", "a+b", buffering=0))
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(claim.fileno()).st_size:
                self.retire()
            else:
                claim.write(b"x")
                self._claim = claim
                self._in_use.push(stack.pop_all())
                return True
        return False

    def give_back(self) -> None:
        if claim := self._claim:
            self._claim = None
            with claim, suppress(ValueError):  # the link is closed, which may have killed the claim's worker
                claim.truncate(0)

    @property
    def alive(self) -> bool:
        return not self._channel.has_hung_up(0)

    def close(self) -> None:
        if self._claim:
            self.retire()
        super().close()
        self._in_use.close()
        with suppress(OSError, ToolError), self._registry.locked():
            self._registry.sweep()

    def _greeting(self, timeout: float) -> int:
        try:
            waited = 0.0
            while self._home.size is None and not self._channel.wait(_POLL_SECONDS):
                if (waited := waited + _POLL_SECONDS) > timeout:
                    raise TimeoutError
            pid = super()._greeting(_FORK_TIMEOUT)
            if not self._checked and _is_outdated(self._home):  # another command was starting it
                raise EOFError
        except (EOFError, OSError):
            if not self._closed:
                self.retire()
            raise
        return pid

    def _end(self, grace: float, number: int = 0) -> int:
        if self._pid and self.alive:  # while it holds its end of the socket, that id is its own
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)
            if not self._channel.has_hung_up(grace):
                descendants.kill_session(self._pid)
        return -signal.SIGKILL  # only its parent learns how it ended

    def _extension_name(self, subject: str) -> str:
        return digest(pack((self._home.path, os.getcwd(), subject)))

    @classmethod
    def _find(cls, registry: Registry, name: str) -> Self | None:
        """Returns a link to the resident of this name, unless there is none or it is outdated."""
        if (home := registry.find(name)) is None:
            return None
        is_ready = home.size is not None
        if not (is_ready and _is_outdated(home)):
            with suppress(OSError):
                link = cls(registry, home, started_here=False)
                link._checked = is_ready
                return link
        home.retire()
        return None

    @classmethod
    def _start(cls, registry: Registry, name: str, holds: str, start: _Start) -> Self:
        if other := registry.find(name):
            other.retire()
        home = registry.new_home(name)
        with home.listen() as listener:
            home.set_process(start(home, listener), holds)
            link = cls(registry, home, started_here=True)
        registry.sweep()
        return link


def _is_outdated(home: Home) -> bool:
    loaded = home.loaded
    return loaded is None or any(changes(loaded, None, "/"))


def _name_of(launch: Launch) -> str:
    """Returns a digest of a server's code, setup and variables, and of all else that it would inherit."""
    own = Path("/proc/self")
    inherited = [
        *_INHERITED.findall((own / "status").read_bytes()),
        *((own / name).read_bytes() for name in ("limits", "cgroup")),
        sorted(map(os.readlink, own.glob("ns/*"))),
        os.getpriority(os.PRIO_PROCESS, 0),
    ]
    code = [sys.executable, sys.version, search_path(), files_digest(), launch.worker_module]
    return digest(pack([code, launch.setup, sorted(launch.env.items()), inherited]))
