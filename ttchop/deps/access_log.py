"""The log of the paths that a model's processes use. It is in the command's memory, so it outlives them."""

import fcntl
import os
from typing import Literal, NamedTuple, Self, cast

from ttchop.deps.files import ABSENT, FOLDER

LOG_NAME = "ttchop-accesses"

Action = Literal[
    "read",
    "update",  # opens a file to read and to write
    "write",
    "make",  # gives a name to a folder, a link or a file that is moved there
    "list",
    "link",  # asks where it points
    "noted",  # a read that the recorder has seen by itself
    "announced",  # Python is about to make a system call. The process's id stands in place of a state
]


class Access(NamedTuple):
    """One use of a path."""

    action: Action
    path: str  # absolute
    state: str  # just before the use (deps/files.py)
    given: str = ""  # the path as the system call had it, or "" if that was relative to an open folder


def action_of(flags: int, state: str) -> Action:
    """Returns what opening a path that is in this state does to it."""
    exists = state != ABSENT
    if state == FOLDER:  # to write is to make a temporary file in it, or to fail
        return "list" if flags & os.O_DIRECTORY and not flags & (os.O_ACCMODE | os.O_PATH) else "read"
    if flags & os.O_EXCL and exists:  # it fails, which shows that the file is there
        return "read"
    if flags & (os.O_WRONLY | os.O_TRUNC):
        return "write"
    return "update" if flags & os.O_RDWR or (flags & os.O_CREAT and not exists) else "read"


class AccessLog:
    """A file that any process appends to, and that each reads from its own position."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._position = 0

    @classmethod
    def create(cls) -> Self:
        descriptor = os.memfd_create(LOG_NAME)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        return cls(descriptor)

    @classmethod
    def open(cls, address: str) -> Self:
        return cls(os.open(address, os.O_RDWR | os.O_APPEND))

    def become(self, other: "AccessLog") -> None:
        """Takes over another log, which this process and its forks then have under this descriptor."""
        os.dup2(other.descriptor, self.descriptor, inheritable=False)
        other.close()
        self._position = 0

    @property
    def address(self) -> str:
        """What another process gives to `open`."""
        return f"/proc/{os.getpid()}/fd/{self.descriptor}"

    def append(self, access: Access) -> None:
        os.write(self.descriptor, os.fsencode("\0".join(access) + "\0"))

    def take(self) -> list[Access]:
        """Returns the entries that were added since the last call."""
        data = os.pread(self.descriptor, self._size() - self._position, self._position)
        fields = data.split(b"\0")[:-1]
        width = len(Access._fields)
        del fields[len(fields) - len(fields) % width :]  # an entry that is still being written
        self._position += sum(map(len, fields)) + len(fields)
        rows = zip(*[map(os.fsdecode, fields)] * width, strict=True)
        return [Access(cast(Action, action), *rest) for action, *rest in rows]

    def skip(self) -> None:
        """Passes over the entries so far."""
        self._position = self._size()

    def clear(self) -> None:
        os.ftruncate(self.descriptor, 0)
        self._position = 0

    def close(self) -> None:
        os.close(self.descriptor)

    def _size(self) -> int:
        return os.fstat(self.descriptor).st_size
