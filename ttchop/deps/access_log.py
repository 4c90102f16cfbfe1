"""The log of the paths that a model's processes use. It is in the command's memory, so it outlives them."""

import os
from typing import Literal, NamedTuple, Self, cast

# "update" opens a file to read and to write. The last two are the recorder's own: a read that it has seen,
# and a system call that Python is about to make, with the process's id in place of a state.
Action = Literal["read", "update", "write", "list", "link", "noted", "announced"]


class Access(NamedTuple):
    """One use of a path."""

    action: Action
    path: str  # absolute
    state: str  # just before the use (deps/files.py)
    given: str = ""  # the path as the system call had it, or "" if that was relative to an open folder


def action_of(flags: int, exists: bool) -> Action:
    """Returns what opening a path with these flags does to it."""
    if flags & os.O_DIRECTORY:
        return "list"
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
        return cls(os.memfd_create("accesses"))

    @classmethod
    def open(cls, address: str) -> Self:
        return cls(os.open(address, os.O_RDWR | os.O_APPEND))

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

    def close(self) -> None:
        os.close(self.descriptor)

    def _size(self) -> int:
        return os.fstat(self.descriptor).st_size
