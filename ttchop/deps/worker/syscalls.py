"""Logs each path that this process and its descendants open, whatever code opens it.

A seccomp filter has the kernel hold each such system call until a supervisor process has logged it, and then
lets it go on unchanged. That needs no privileges, but Linux 5.7 on x86-64. The supervisor is a process, as
native code may open a file while it holds the GIL, and it is the parent, as Yama lets only an ancestor read
a process's memory.

One supervisor serves all the workers of a fork server. Each of them has a log of its own, under the same
descriptor, and a call goes into that of the nearest process above it that has one.
"""

import contextlib
import ctypes
import faulthandler
import fcntl
import os
import signal
import socket
import struct
import threading
import traceback
from collections.abc import Iterator
from importlib.util import source_from_cache
from typing import NamedTuple, NoReturn

from ttchop.deps import files
from ttchop.deps.access_log import LOG_NAME, Access, AccessLog, Action, action_of
from ttchop.deps.ownership import owner


class _Operand(NamedTuple):
    """A path that a system call takes. The numbers are the positions of arguments."""

    action: Action | None  # None if the flags decide, which follow the path
    path: int
    folder: int | None = None  # the descriptor that the path is relative to


_OPENAT2, _RENAMES = 437, (82, 264, 316)
_MOVE = (_Operand("read", 0), _Operand("make", 1))
_MOVE_AT = (_Operand("read", 1, 0), _Operand("make", 3, 2))
_CALLS = {
    2: (_Operand(None, 0),),  # open
    257: (_Operand(None, 1, 0),),  # openat
    _OPENAT2: (_Operand(None, 1, 0),),
    85: (_Operand("write", 0),),  # creat
    59: (_Operand("read", 0),),  # execve
    89: (_Operand("link", 0),),  # readlink
    267: (_Operand("link", 1, 0),),  # readlinkat
    83: (_Operand("make", 0),),  # mkdir
    258: (_Operand("make", 1, 0),),  # mkdirat
    88: (_Operand("make", 1),),  # symlink
    266: (_Operand("make", 2, 1),),  # symlinkat
    82: _MOVE,  # rename
    264: _MOVE_AT,  # renameat
    316: _MOVE_AT,  # renameat2
    86: _MOVE,  # link
    265: _MOVE_AT,  # linkat
}

# From the kernel's headers: prctl.h, seccomp.h, filter.h, audit.h and fcntl.h.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 36, 38
_SYS_SECCOMP, _SET_MODE_FILTER = 317, 1
_TSYNC, _SPEC_ALLOW, _NEW_LISTENER, _TSYNC_ESRCH = 1, 4, 8, 16
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_X86_64 = 0xC000003E
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_AT_FDCWD, _PATH_MAX = -100, 4096
_NOTIFICATION = struct.Struct("=QI4xi12x6Q")  # id, thread, call and arguments
_RESPONSE = struct.Struct("=Q12xI")  # id and flags

_libc = ctypes.CDLL(None)


class Supervisor:
    """Forks: the parent becomes the supervisor, and the caller goes on in the child.

    The parent ends as the child does, so whoever started this process sees no difference. Make it before any
    thread is started.
    """

    def __init__(self, log: AccessLog) -> None:
        self._log = log
        self._connection, theirs = socket.socketpair()
        if child := os.fork():
            _supervise(child, theirs, log.descriptor)
        theirs.close()
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)  # an orphan stays a descendant of the supervisor

    def start(self) -> bool:
        """Starts logging, for good. Returns False if this kernel or sandbox does not allow it."""
        with self._connection:
            if (listener := _install_filter()) < 0:
                return False
            socket.send_fds(self._connection, [b"l"], [listener])
            os.close(listener)
        self._log.skip()
        _libc.readlink(b"/", None, 0)  # it is logged only if the supervisor may read our memory
        return bool(self._log.take())


def _install_filter() -> int:
    """Returns the descriptor from which the held calls are received, or -1."""
    if os.uname().machine != "x86_64":
        return -1
    count = len(_CALLS)
    program = [
        (_LOAD, 0, 0, 4),  # the architecture
        (_JUMP_IF_EQUAL, 0, count + 1, _X86_64),
        (_LOAD, 0, 0, 0),  # the call
        *((_JUMP_IF_EQUAL, count - index, 0, call) for index, call in enumerate(_CALLS)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOTIFY),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in program))
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    # A kernel that knows TSYNC_ESRCH can also let a held call continue. An older one refuses the filter.
    flags = _NEW_LISTENER | _TSYNC | _TSYNC_ESRCH | _SPEC_ALLOW
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return int(_libc.syscall(_SYS_SECCOMP, _SET_MODE_FILTER, flags, header))


def _supervise(child: int, connection: socket.socket, log: int) -> NoReturn:
    """Answers the child's held calls until it ends, and then ends in the same way."""
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2}:
        if descriptor != connection.fileno():
            with contextlib.suppress(OSError):  # that of the listing itself
                os.close(descriptor)

    def answer() -> None:
        try:
            for listener in socket.recv_fds(connection, 1, 1)[1]:
                _answer_calls(listener, log)
        except BaseException:  # the child must neither wait for ever nor go on unseen
            traceback.print_exc()
            os._exit(1)

    signal.signal(signal.SIGABRT, lambda number, _: os.kill(child, number))  # it asks for the child's stack
    threading.Thread(target=answer, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0:
        faulthandler.disable()
        _libc.signal(-code, None)
        signal.raise_signal(-code)
    os._exit(code)


def _answer_calls(listener: int, log: int) -> NoReturn:
    with contextlib.suppress(OSError):  # since Linux 6.6, this saves waiting for another core
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    while True:
        # Either ioctl fails like this if a signal has taken the caller out of its call.
        with contextlib.suppress(FileNotFoundError, InterruptedError):
            fcntl.ioctl(listener, _RECEIVE, held := bytearray(_NOTIFICATION.size))
            identity, thread, call, *arguments = _NOTIFICATION.unpack(held)
            try:
                accesses = list(_accesses(thread, call, arguments))
            except (OSError, OverflowError):  # a bad address or descriptor, which the call will report
                accesses = []
            if accesses and (found := _log_of(thread, log)):
                with contextlib.closing(found):
                    for access in accesses:
                        found.append(access)
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(identity, _CONTINUE))


def _log_of(thread: int, descriptor: int) -> AccessLog | None:
    """Opens the log of a thread's process, or else of its nearest ancestor. Returns None if it has ended."""
    process = thread
    while process > 1:
        with contextlib.suppress(OSError):
            if LOG_NAME in os.readlink(address := f"/proc/{process}/fd/{descriptor}"):
                return AccessLog.open(address)
        try:
            with open(f"/proc/{process}/stat", "rb") as file:
                process = int(file.read().rpartition(b")")[2].split()[1])
        except (FileNotFoundError, ProcessLookupError):
            if process == thread:
                break
            process = thread  # an ancestor has just ended, and left its children to another
    return None


def _accesses(thread: int, call: int, arguments: list[int]) -> Iterator[Access]:
    """Yields what a held call is about to do to files that could be dependencies."""
    for operand in _CALLS[call]:
        name = os.fsdecode(_memory(thread, arguments[operand.path], _PATH_MAX).partition(b"\0")[0])
        path, given = name, name
        if not os.path.isabs(name):
            folder = _AT_FDCWD if operand.folder is None else ctypes.c_int(arguments[operand.folder]).value
            base, given = ("cwd", name) if folder == _AT_FDCWD else (f"fd/{folder}", "")
            path = os.path.join(os.readlink(f"/proc/{thread}/{base}"), name)
        path = files.normal(path)
        if not name or files.is_pseudo(path):
            continue
        if "__pycache__" in path:  # another Python process only asks about the source that this stands for
            if owner(path) == "user" and operand.action is None:
                with contextlib.suppress(ValueError):
                    yield Access("read", source := source_from_cache(path), files.stamp(source), given)
            continue
        state = files.stamp(path)
        replaces = call in _RENAMES and (state != files.FOLDER or os.path.islink(path))
        if operand.action == "make" and state != files.ABSENT and not replaces:
            continue  # the call is about to fail
        action = operand.action or action_of(_flags(thread, call, arguments, operand), state)
        # The caller may change the file at once, and only the content tells whether that made a difference.
        yield Access(action, path, files.state(path) if action == "update" else state, given)


def _flags(thread: int, call: int, arguments: list[int], operand: _Operand) -> int:
    flags = arguments[operand.path + 1]
    return int.from_bytes(_memory(thread, flags, 8), "little") if call == _OPENAT2 else flags


def _memory(thread: int, address: int, size: int) -> bytes:
    """Returns up to `size` bytes of another process's memory."""
    descriptor = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(descriptor, size, address)
    finally:
        os.close(descriptor)
