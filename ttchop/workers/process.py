"""The command's side of one fork server's process, and of its workers."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from ttchop.deps.installed import python_path
from ttchop.deps.variables import without_commands_own
from ttchop.workers import descendants, watchdog
from ttchop.workers.channel import Channel
from ttchop.workers.messages import End, Spawn, Stay

_ANSWER_TIMEOUT = 60.0  # for a server that is idle
_EXIT_GRACE = 5.0
_POLL_SECONDS = 0.002
_SHOW_STACK = signal.SIGABRT  # faulthandler prints the stack, even from within native code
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
    """A worker exited before it answered. A negative `code` is the signal that ended it.

    `outgrown` is the watchdog's reason, if that has ended it.
    """

    def __init__(self, code: int, outgrown: str = "") -> None:
        super().__init__(outgrown or describe_exit(code))
        self.code = code
        self.outgrown = outgrown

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


class Launch(NamedTuple):
    """How to start a fork server."""

    worker_module: str
    setup: object  # for that module's `prepare`
    env: dict[str, str]

    @classmethod
    def of(cls, worker_module: str, setup: object, env: Mapping[str, str]) -> Self:
        """Returns the launch for a command's variables. It runs elsewhere, so paths are made absolute."""
        own = without_commands_own(env)
        own["PYTHONPATH"] = os.pathsep.join(python_path(env))
        if libraries := env.get("LD_LIBRARY_PATH"):
            own["LD_LIBRARY_PATH"] = os.pathsep.join(map(os.path.abspath, libraries.split(os.pathsep)))
        return cls(worker_module, setup, own)

    def start(self, cwd: Path, log: Path, stay: Stay | None) -> "tuple[subprocess.Popen[bytes], Channel]":
        """Starts the server, and returns it with its channel."""
        ours, theirs = socket.socketpair()
        start = "from ttchop.workers.server import main; main()"
        with theirs, log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", start, self.worker_module, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *([stay.listener] if stay else [])],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.env,
                cwd=cwd,
                start_new_session=True,  # Ctrl-C reaches the command alone, which then stops the workers
            )
        channel = Channel(ours)
        with contextlib.suppress(OSError):  # `spawn` reports a server that died
            channel.send(stay)
            channel.send(self.setup)
        return process, channel


class ServerLink(ABC):
    """A connection to one fork server. If that fails to answer a request, it is killed with all below it."""

    started_here = True  # by this command

    def __init__(self, channel: Channel, log: Path) -> None:
        self.has_forked = False
        self._channel = channel
        self._log = log
        self._asking = threading.Lock()
        self._pid: int | None = None  # once it is ready
        self._closed = False
        self._workers: set[int] = set()  # those that have not been seen to end

    def spawn(self, request: Spawn, timeout: float) -> "Worker":
        """Returns a new worker. Raises WorkerDiedError or TimeoutError, which are about the server."""
        ours, theirs = socket.socketpair()
        with self._asking, theirs:
            try:
                self._pid = self._pid or self._greeting(timeout)
                self._channel.send(request)
                self._channel.send_socket(theirs)
                pid = self._channel.receive(int, _ANSWER_TIMEOUT)
            except (EOFError, OSError) as error:
                ours.close()
                if isinstance(error, TimeoutError):
                    self._end(_EXIT_GRACE, _SHOW_STACK)
                    raise TimeoutError(f"no answer in {timeout:g} s") from None
                raise WorkerDiedError(self._end(_EXIT_GRACE)) from None
            self.has_forked = True
            self._workers.add(pid)
            return Worker(self, pid, Channel(ours), Path(request.log))

    def wait_for(self, pid: int, seconds: float, number: int = 0) -> int | None:
        """Sends a worker the signal `number`, and returns its exit code if it ends within `seconds`."""
        deadline = time.monotonic() + seconds
        while True:
            with self._asking:
                try:
                    self._channel.send(End(pid, number))
                    code: int | None = self._channel.receive(int | None, _ANSWER_TIMEOUT)
                except (EOFError, OSError):
                    self._end(0)
                    return -signal.SIGKILL  # a worker dies with its server
            if code is not None:
                self._workers.discard(pid)
            if code is not None or time.monotonic() >= deadline:
                return code
            number = 0
            time.sleep(_POLL_SECONDS)

    def output(self) -> str:
        """Returns the end of what the server printed."""
        return tail(self._log.read_text(errors="replace")) if self._log.exists() else ""

    def claim(self) -> bool:
        """See `ForkServer.claim`."""
        return True

    def give_back(self) -> None:  # noqa: B027
        """See `ForkServer.give_back`."""

    def close(self) -> None:
        self._closed = True
        for pid in list(self._workers):
            watchdog.forget(pid)
        with contextlib.suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_WR)
        self._end(_EXIT_GRACE if self._pid else 0)
        with contextlib.suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RD)  # it wakes a thread that waits for the start
        self._channel.close()

    @property
    @abstractmethod
    def alive(self) -> bool: ...

    def _greeting(self, timeout: float) -> int:
        """Waits until the server is ready, and returns its pid."""
        return int(self._channel.receive(int, timeout))

    @abstractmethod
    def _end(self, grace: float, number: int = 0) -> int:
        """Sends the server a signal, kills what is left after `grace` seconds, and returns its exit code."""


class OwnServer(ServerLink):
    """A fork server that is a child of the command, and runs in `folder`."""

    def __init__(self, launch: Launch, folder: Path) -> None:
        self._process, channel = launch.start(folder, folder / "server.log", None)
        self._reaping = threading.Lock()
        super().__init__(channel, folder / "server.log")

    @property
    def alive(self) -> bool:
        with self._reaping:
            return self._process.returncode is None and not descendants.has_exited(self._process.pid)

    def _end(self, grace: float, number: int = 0) -> int:
        with self._reaping:
            if self._process.returncode is None:
                pid, deadline = self._process.pid, time.monotonic() + grace
                os.kill(pid, number)
                while time.monotonic() < deadline and not descendants.has_exited(pid):
                    time.sleep(_POLL_SECONDS)
                descendants.kill_session(pid)
            return self._process.wait()


class Worker:
    """The command's handle on one forked worker: its channel and its log."""

    def __init__(self, server: ServerLink, pid: int, channel: Channel, log: Path) -> None:
        self.server = server
        self._pid = pid
        self._channel = channel
        self._log = log
        self._log_read = 0
        self._exit_code: int | None = None
        self._outgrown = ""
        self._ending = threading.RLock()
        watchdog.watch(pid, self._end_for_memory)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a worker that died
            self._channel.send(message)

    def receive(self, expected: object, timeout: float | None = None) -> Any:
        """Returns the next message. Raises WorkerDiedError, or TimeoutError with the worker still running."""
        try:
            return self._channel.receive(expected, timeout)
        except EOFError:
            raise WorkerDiedError(self.stop(grace=10), self._outgrown) from None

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
        return self._end(grace, 0)

    def stop_with_stack(self) -> str:
        """Ends a worker that is stuck, and returns its Python stack, innermost frame first, or else ""."""
        self.new_output()
        self._end(_EXIT_GRACE, _SHOW_STACK)
        return "\n".join(line for line in self.new_output().splitlines() if line.startswith('  File "'))

    def _end(self, grace: float, number: int) -> int:
        self._channel.close()
        return self._reap(grace, number)

    def _end_for_memory(self, why: str) -> None:
        """Kills it, unless it is being stopped. The channel stays open, as another thread may be reading."""
        if self._ending.acquire(blocking=False):
            try:
                self._outgrown = why
                self._reap(0, signal.SIGKILL)
            finally:
                self._ending.release()

    def _reap(self, grace: float, number: int) -> int:
        with self._ending:
            if self._exit_code is None:
                watchdog.forget(self._pid)
                code = self.server.wait_for(self._pid, grace, number)
                if code is None:
                    code = self.server.wait_for(self._pid, _ANSWER_TIMEOUT, signal.SIGKILL)
                self._exit_code = -signal.SIGKILL if code is None else code  # None is stuck in a driver
            return self._exit_code
