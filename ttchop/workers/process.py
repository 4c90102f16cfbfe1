"""The command's side of a fork server and its workers."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ttchop.errors import ToolError
from ttchop.workers import descendants
from ttchop.workers.channel import Channel
from ttchop.workers.server import End, Extend, Spawn

START_TIMEOUT = 600.0  # for a server's imports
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
        self._name = worker_module.rpartition("ttchop.")[2].partition(".")[0]
        self._numbers = itertools.count(1)
        self._replacing = threading.Lock()
        self._closed = False
        folder.mkdir(parents=True, exist_ok=True)
        self._start = partial(_ServerProcess, worker_module, setup, folder / "server.log", env, cwd)
        self._process = self._start()

    def spawn(self, timeout: float = START_TIMEOUT) -> "Worker":
        """Returns a new worker, after waiting up to `timeout` seconds for the server to be ready.

        A server that had worked until it died, or was killed from outside, is started once more, without
        what `extend` gave it. Raises ToolError if there is no worker to be had.
        """
        log = self._folder / f"worker-{next(self._numbers)}.log"
        log.touch()
        process = self._process
        try:
            try:
                return process.spawn(log, timeout)
            except WorkerDiedError as died:
                if not (died.killed or process.has_forked) or not self._replace(process):
                    raise
                return self._process.spawn(log, timeout)
        except (WorkerDiedError, TimeoutError) as error:
            output = tail((self._folder / "server.log").read_text(errors="replace"))
            raise ToolError(
                f"the {self._name} worker could not start ({error}). Try `ttchop doctor`.\n{output}"
            ) from None

    def extend(self, message: bytes) -> None:
        """Passes a message to the worker module's `extend`, without waiting.

        The next `spawn` waits for it to finish, and reports a server that died of it.
        """
        self._process.extend(message)

    @property
    def alive(self) -> bool:
        return self._process.alive

    def close(self) -> None:
        """Ends the server and all its workers, and wakes any thread that waits on one."""
        with self._replacing:
            self._closed = True
        self._process.close()

    def _replace(self, dead: "_ServerProcess") -> bool:
        """Starts another process, unless another thread has. Returns False if the server is closed."""
        with self._replacing:
            if self._process is dead and not self._closed:
                dead.close()
                self._process = self._start()
            return not self._closed


class _ServerProcess:
    """One process of a fork server. If it fails to answer a request, it is killed with all below it."""

    def __init__(
        self, worker_module: str, setup: object, log: Path, env: Mapping[str, str], cwd: Path | None
    ) -> None:
        self.has_forked = False  # since it last imported anything
        self._asking = threading.Lock()
        self._reaping = threading.Lock()
        self._ready = False
        ours, theirs = socket.socketpair()
        start = "from ttchop.workers.server import main; main()"
        # The worker may run elsewhere than here, where a relative entry would mean another folder.
        paths = [os.path.abspath(path) for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
        with theirs, log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", start, worker_module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**env, "PYTHONPATH": os.pathsep.join(paths)},
                cwd=cwd,
                start_new_session=True,  # Ctrl-C reaches the command alone, which then stops the server
            )
        self._channel = Channel(ours)
        with contextlib.suppress(OSError):  # `spawn` reports a server that died
            self._channel.send(setup)

    def spawn(self, log: Path, timeout: float) -> "Worker":
        """Returns a new worker. Raises WorkerDiedError or TimeoutError, which are about the server."""
        ours, theirs = socket.socketpair()
        with self._asking, theirs:
            try:
                self._ready = self._ready or self._channel.receive(bool, timeout)
                self._channel.send(Spawn(str(log)))
                socket.send_fds(self._channel.connection, [b"s"], [theirs.fileno()])
                pid = self._channel.receive(int, timeout)
            except (EOFError, OSError) as error:
                ours.close()
                if isinstance(error, TimeoutError):
                    self._end(_EXIT_GRACE, _SHOW_STACK)
                    raise TimeoutError(f"no answer in {timeout:g} s") from None
                raise WorkerDiedError(self._end(_EXIT_GRACE)) from None
            self.has_forked = True
            return Worker(self, pid, Channel(ours), log)

    def extend(self, message: bytes) -> None:
        with self._asking, contextlib.suppress(OSError):
            self.has_forked = False
            self._channel.send(Extend(message))

    @property
    def alive(self) -> bool:
        with self._reaping:
            return self._process.returncode is None and not descendants.has_exited(self._process.pid)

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
            if code is not None or time.monotonic() >= deadline:
                return code
            number = 0
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)
        self._end(_EXIT_GRACE if self._ready else 0)
        self._channel.close()

    def _end(self, grace: float, number: int = 0) -> int:
        """Sends the server a signal, kills what is left after `grace` seconds, and returns its exit code."""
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

    def __init__(self, server: _ServerProcess, pid: int, channel: Channel, log: Path) -> None:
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
        return self._end(grace, 0)

    def stop_with_stack(self) -> str:
        """Ends a worker that is stuck, and returns its Python stack, innermost frame first, or else ""."""
        self.new_output()
        self._end(_EXIT_GRACE, _SHOW_STACK)
        return "\n".join(line for line in self.new_output().splitlines() if line.startswith('  File "'))

    def _end(self, grace: float, number: int) -> int:
        if self._exit_code is None:
            self._channel.close()
            code = self._server.wait_for(self._pid, grace, number)
            if code is None:
                code = self._server.wait_for(self._pid, _ANSWER_TIMEOUT, signal.SIGKILL)
            self._exit_code = -signal.SIGKILL if code is None else code  # None is stuck in a driver
        return self._exit_code
