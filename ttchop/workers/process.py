"""The command's side of a fork server and its workers."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ttchop.errors import ToolError
from ttchop.workers.channel import Channel
from ttchop.workers.server import End, Extend, Spawn

# The signals that a program brings on itself. Any other comes from outside, or from a limit of the machine.
_CRASHES = (
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGSYS,
    signal.SIGTRAP,
)


class WorkerDiedError(Exception):
    """A worker exited before it answered. A negative `code` is the signal that ended it."""

    def __init__(self, code: int) -> None:
        super().__init__(describe_exit(code))
        self.code = code

    @property
    def killed(self) -> bool:
        """Whether it was killed from outside, most often by the kernel for lack of memory.

        Such a death is no verdict on what the worker was doing.
        """
        return self.code < 0 and -self.code not in _CRASHES


def describe_exit(code: int) -> str:
    names = {number.value: number.name for number in signal.Signals}  # most real-time signals have none
    return f"signal {names.get(-code, -code)}" if code < 0 else f"exit code {code}"


def tail(text: str, lines: int = 15) -> str:
    """Returns the last lines of a text."""
    return "\n".join(text.strip().splitlines()[-lines:])


class ForkServer:
    """A process that imports a worker module once, and forks workers that run it (see server.py).

    The constructor returns at once, and the server gets ready in the background. It sends `setup` to the
    module's `prepare`, and the logs go into `folder`. An instance is safe to use from several threads.
    """

    def __init__(
        self, worker_module: str, setup: object, folder: Path, env: Mapping[str, str], cwd: Path | None = None
    ) -> None:
        self._folder = folder
        self._name = worker_module.split(".")[1]
        self._lock = threading.Lock()
        self._ready = False
        self._spawned = 0
        folder.mkdir(parents=True, exist_ok=True)
        ours, theirs = socket.socketpair()
        start = "from ttchop.workers.server import main; main()"
        # The worker may run elsewhere than here, where a relative entry would mean another folder.
        paths = [os.path.abspath(path) for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
        with theirs, (folder / "server.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", start, worker_module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**env, "PYTHONPATH": os.pathsep.join(paths)},
                cwd=cwd,
                start_new_session=True,  # Ctrl-C reaches the command alone, which then stops the server
            )
        self._channel = Channel(ours)
        with contextlib.suppress(OSError):  # `spawn` reports a server that died
            self._channel.send(setup)

    def spawn(self) -> "Worker":
        """Returns a new worker, after waiting for the server to be ready. Raises ToolError if it died."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            self._spawned += 1
            log = self._folder / f"worker-{self._spawned}.log"
            log.touch()
            try:
                self._ready = self._ready or self._channel.receive(bool)
                self._channel.send(Spawn(str(log)))
                socket.send_fds(self._channel.connection, [b"s"], [theirs.fileno()])
                return Worker(self, self._channel.receive(int), Channel(ours), log)
            except (EOFError, OSError):
                ours.close()
                output = tail((self._folder / "server.log").read_text(errors="replace"))
                ending = describe_exit(self._process.wait())
                raise ToolError(
                    f"the {self._name} worker could not start ({ending}). Try `ttchop doctor`.\n{output}"
                ) from None

    def extend(self, message: bytes) -> None:
        """Passes a message to the worker module's `extend`, without waiting.

        The next `spawn` waits for it to finish, and reports a server that died of it.
        """
        with self._lock, contextlib.suppress(OSError):
            self._channel.send(Extend(message))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def end(self, pid: int, grace: float) -> int:
        """Gives a worker `grace` seconds to exit, then kills it. Returns its exit code."""
        with self._lock:
            try:
                self._channel.send(End(pid, grace))
                return int(self._channel.receive(int))
            except (EOFError, OSError):
                return -signal.SIGKILL  # a worker dies with its server

    def close(self) -> None:
        """Ends the server and all its workers, and wakes any thread that waits on one."""
        with contextlib.suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(5 if self._ready else 0)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._channel.close()


class Worker:
    """The command's handle on one forked worker: its channel and its log."""

    def __init__(self, server: ForkServer, pid: int, channel: Channel, log: Path) -> None:
        self._server = server
        self._pid = pid
        self._channel = channel
        self._log = log
        self._log_read = 0
        self._exit_code: int | None = None

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a worker that died
            self._channel.send(message)

    def receive(self, expected: object, timeout: float | None = None) -> Any:
        """Returns the next message. Raises WorkerDiedError, or TimeoutError with the worker still running."""
        try:
            return self._channel.receive(expected, timeout)
        except EOFError:
            raise WorkerDiedError(self.stop(grace=10)) from None

    def wait(self, timeout: float) -> bool:
        """Returns whether `receive` has something to report within `timeout` seconds."""
        return self._channel.wait(timeout)

    def new_output(self) -> str:
        """Returns what the worker printed since the last call."""
        with self._log.open("rb") as log:
            log.seek(self._log_read)
            data = log.read()
        self._log_read += len(data)
        return data.decode(errors="replace")

    @property
    def resident_bytes(self) -> int:
        """The memory that it takes now, or 0 if it has ended."""
        try:
            pages = Path(f"/proc/{self._pid}/statm").read_text().split()[1]
        except OSError:
            return 0
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    @property
    def was_killed(self) -> bool:
        """Whether it is known to have ended by a kill, at whatever it was doing."""
        return self._exit_code is not None and WorkerDiedError(self._exit_code).killed

    def stop(self, grace: float = 0) -> int:
        """Closes the channel, which asks the worker to exit, and kills it after `grace` seconds.

        Returns its exit code.
        """
        if self._exit_code is None:
            self._channel.close()
            self._exit_code = self._server.end(self._pid, grace)
        return self._exit_code
