"""The folder in which a user's residents are found, and the limits that keep them few and small.

Each resident has a home there, with these files:

    info    its process and what it holds. Its users hold a shared lock, and its time is the last use
    socket  where commands connect. Without it the resident is retired, and ends once no command uses it
    ready   its size in memory, once its imports are done
    loaded  the manifest of those imports
    log     its output
    claim   locked by the command whose worker builds kernels. It is empty once that has been given back
    note-*  what commands have noted for as long as it lasts
"""

import fcntl
import os
import re
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from msgspec import Struct

from ttchop.errors import ToolError
from ttchop.records.manifest import Manifest
from ttchop.records.packing import pack, unpack_entry
from ttchop.workers import descendants, memory
from ttchop_cache import files

IDLE_SECONDS = 15 * 60
MOST_RESIDENTS = 6
MOST_OF_MEMORY = 0.25  # the share of the machine's that idle residents may hold together
_HOME_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{8}")
_EXIT_WAIT = 5.0


class Info(Struct):
    """Which process a resident is. The start time tells it from a later one with the same id."""

    pid: int
    start_time: int | None
    holds: str  # for people


class Status(Struct):
    """One resident, as `ttchop server status --json` prints it: add fields, and never change one."""

    pid: int
    state: Literal["starting", "in use", "idle"]
    idle_seconds: int
    bytes: int | None
    holds: str


class Home:
    """One resident's folder."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.log = f"{path}/log"

    @property
    def info(self) -> Info | None:
        return unpack_entry(files.read(f"{self.path}/info"), Info)

    def set_process(self, pid: int, holds: str) -> None:
        self._write("info", pack(Info(pid, descendants.start_time(pid), holds)))

    @property
    def is_alive(self) -> bool:
        info = self.info
        return bool(info and info.start_time and info.start_time == descendants.start_time(info.pid))

    @property
    def loaded(self) -> Manifest | None:
        return unpack_entry(files.read(f"{self.path}/loaded"), Manifest)

    @property
    def size(self) -> int | None:
        """The bytes of memory that its imports took, or None while it makes them."""
        return unpack_entry(files.read(f"{self.path}/ready"), int)

    def mark_ready(self, loaded: Manifest) -> None:
        self._write("loaded", pack(loaded))
        self._write("ready", pack(memory.own_bytes()))

    @property
    def idle_seconds(self) -> float:
        try:
            return time.time() - os.stat(f"{self.path}/info").st_mtime
        except FileNotFoundError:
            return 0.0

    @property
    def is_overdue(self) -> bool:
        return self.idle_seconds > IDLE_SECONDS and not self.is_in_use

    @property
    def is_retired(self) -> bool:
        return not os.path.lexists(f"{self.path}/socket")

    def retire(self) -> None:
        files.remove(f"{self.path}/socket")

    @contextmanager
    def used(self) -> Iterator[None]:
        """Keeps the resident from being ended during the block, after which its idle time begins."""
        with open(f"{self.path}/info", "rb") as info:
            fcntl.flock(info, fcntl.LOCK_SH)
            try:
                yield
            finally:
                os.utime(info.fileno())

    @property
    def is_in_use(self) -> bool:
        try:
            with open(f"{self.path}/info", "rb") as info:
                fcntl.flock(info, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def status(self) -> Status | None:
        if not ((info := self.info) and self.is_alive):
            return None
        if (size := self.size) is None or self.is_in_use:
            return Status(info.pid, "in use" if size else "starting", 0, size, info.holds)
        return Status(info.pid, "idle", round(self.idle_seconds), size, info.holds)

    def listen(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        with self._socket_address() as address:
            listener.bind(address)
        listener.listen()
        return listener

    def connect(self) -> socket.socket:
        """Returns a connection to the resident, even one that is not ready yet. Raises OSError."""
        with socket.socket(socket.AF_UNIX) as connection, self._socket_address() as address:
            connection.setblocking(False)  # one that hangs may have a full queue
            connection.connect(address)
            return connection.dup()

    def end(self) -> None:
        """Kills the resident with all below it, and removes its home."""
        if (info := self.info) and self.is_alive:
            descendants.kill_session(info.pid)
            deadline = time.monotonic() + _EXIT_WAIT
            while self.is_alive and time.monotonic() < deadline:
                time.sleep(0.002)
        self.remove()

    def remove(self) -> None:
        files.remove(self.path)

    @contextmanager
    def _socket_address(self) -> Iterator[str]:
        """Yields the socket's path in a short form, as an address may have only 107 bytes."""
        folder = os.open(self.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/socket"
        finally:
            os.close(folder)

    def _write(self, name: str, data: bytes) -> None:
        with open(f"{self.path}/{name}.new", "wb") as file:
            file.write(data)
        os.replace(file.name, f"{self.path}/{name}")


class Registry:
    """The residents in one folder. But for `statuses` and `stop`, call its methods within `locked`."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder if need be, and keeps other commands out of it.

        Raises ToolError unless only this user can enter it, as a resident runs whatever it is asked to.
        """
        os.makedirs(self.folder, 0o700, exist_ok=True)
        found = os.lstat(self.folder)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise ToolError(f"{self.folder} is not a folder of yours alone")
        with files.lock(f"{self.folder}/lock"):
            yield

    def statuses(self) -> list[Status]:
        if not os.path.lexists(self.folder):
            return []
        with self.locked():
            self.sweep()
            return [status for home in self.homes() if (status := home.status())]

    def stop(self) -> tuple[int, int]:
        """Retires every resident. Returns how many have ended, and how many a command still uses."""
        if not os.path.lexists(self.folder):
            return 0, 0
        with self.locked():
            running = [home for home in self.homes() if home.is_alive]
            for home in running:
                home.retire()
            self.sweep()
            left = sum(home.is_alive for home in running)
        return len(running) - left, left

    def homes(self) -> list[Home]:
        """Returns each resident's home, the one that was used last first."""
        names = filter(_HOME_NAME.fullmatch, files.names(self.folder))
        return sorted((Home(f"{self.folder}/{name}") for name in names), key=lambda home: home.idle_seconds)

    def find(self, name: str) -> Home | None:
        """Returns the home of a resident of this name that takes new commands."""
        named = (home for home in self.homes() if os.path.basename(home.path).startswith(name))
        return next((home for home in named if home.is_alive and not home.is_retired), None)

    def new_home(self, name: str) -> Home:
        path = f"{self.folder}/{name}-{os.urandom(4).hex()}"
        os.mkdir(path, 0o700)
        return Home(path)

    def sweep(self) -> None:
        """Ends each idle resident that is retired, overdue or beyond the limits. The recent ones stay."""
        count, room = MOST_RESIDENTS, memory.total_bytes() * MOST_OF_MEMORY
        for home in sorted(self.homes(), key=lambda home: not home.is_in_use):
            size = home.size or 0
            wanted = not home.is_retired and not home.is_overdue and count > 0 and size <= room
            if home.is_alive and (home.is_in_use or wanted):
                count, room = count - 1, room - size
            elif not home.is_in_use:
                with suppress(OSError):
                    home.end()
