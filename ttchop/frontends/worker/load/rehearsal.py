"""Lets a fork go on from the middle of the model's code, to see what would happen, and leave no trace."""

import fcntl
import os
import signal
import socket
import sys
import time
import warnings
from contextlib import suppress
from typing import Any, NoReturn

import torch

from ttchop.frontends.worker.file_positions import FilePositions
from ttchop.frontends.worker.patches import Torch
from ttchop.workers.channel import Channel
from ttchop.workers.forking import end

_LONGEST_SECONDS = 60.0
_LONGEST_PAUSE = 5.0  # the fork may wait for a thread that it does not have
# Python's audit events for what reaches beyond the process. Any such act could store made-up values.
_OUTWARD = ("os.", "shutil.", "socket.", "sqlite3.", "subprocess.", "tempfile.")
_HARMLESS = ("os.listdir", "os.scandir", "os.walk", "os.putenv", "os.unsetenv", "os.chdir")


class Rehearsal:
    """Forks. The parent waits for the fork's end, and then has its last report as `finding`, or "".

    The fork has `is_fork`. It ends before it writes a file, starts a program or uses the network.
    """

    def __init__(self) -> None:
        self.finding = ""
        ours, theirs = socket.socketpair()
        positions = FilePositions()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the other threads are libraries' idle pools
            pid = os.fork()
        self.is_fork = not pid
        if self.is_fork:
            self._channel = Channel(theirs)
            self._cut_off()
            return
        theirs.close()
        deadline = time.monotonic() + _LONGEST_SECONDS
        with ours, suppress(EOFError, TimeoutError):
            while True:
                self.finding = Channel(ours).receive(str, deadline - time.monotonic())
                deadline = min(deadline, time.monotonic() + _LONGEST_PAUSE)  # a better one is a luxury
        end(pid, 0)
        positions.restore()

    def report(self, finding: str) -> None:
        self.finding = finding
        self._channel.send(finding)

    def note_progress(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, _LONGEST_PAUSE)

    def finish(self, *_: object) -> NoReturn:
        os._exit(0)

    def _cut_off(self) -> None:
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        self.note_progress()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {self._channel.connection.fileno()}:
            with suppress(OSError):  # that of the listing itself
                if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                    os.dup2(nowhere, descriptor)
        sys.dont_write_bytecode = True
        sys.addaudithook(self._on_audit)
        Torch.START_SAVING.set(self.finish)  # it opens its file in native code

    def _on_audit(self, event: str, args: tuple[Any, ...]) -> None:
        if reaches_outward(event, args):
            self.finish()


def reaches_outward(event: str, args: tuple[Any, ...]) -> bool:
    """Returns whether an audit event is for writing a file, starting a program or using the network."""
    writes = event == "open" and args[2] & os.O_ACCMODE != os.O_RDONLY
    return writes or (event.startswith(_OUTWARD) and event not in _HARMLESS)
