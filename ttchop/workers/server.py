"""The fork server, which pays for a worker module's imports once and forks a fresh worker on request.

A worker module defines `prepare(channel)`, which runs once in the server, and `serve(channel)`, which runs in
each worker. It may also define `extend(message)`, to prepare more for later workers. When the command that
started the server goes away, for whatever reason, so does every worker, with all that it started.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import resource
import signal
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from types import ModuleType

from msgspec import Struct

from ttchop.workers import descendants
from ttchop.workers.channel import Channel

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_UNBUFFERED = 2
_libc = ctypes.CDLL(None)


class Spawn(Struct, tag=True):
    """Asks for a new worker, whose socket follows this message. The answer is its pid."""

    log: str


class End(Struct, tag=True):
    """Sends a worker a signal, or none for 0. The answer is its exit code, or None while it runs.

    The server never waits for a worker, as all its other workers' requests would wait too.
    """

    pid: int
    signal: int


class Extend(Struct, tag=True):
    """Carries a message to the worker module's `extend`. There is no answer."""

    message: bytes


def fork(work: Callable[[], object], log: str) -> int:
    """Runs `work` in a child process, and returns its pid.

    The child writes to `log`, leads a process group, and dies with this process. It adopts the orphans among
    its descendants, so that they pass to the server only when it has ended.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the other threads are libraries' idle pools
        pid = os.fork()
    if pid:
        return pid
    code = 1
    try:
        os.setpgid(0, 0)
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(output, 1)
        os.dup2(output, 2)
        work()
        code = 0
    except (EOFError, BrokenPipeError):
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def end(pid: int, grace: float) -> int:
    """Gives a child `grace` seconds to exit, kills what is left of its group, and returns its exit code."""
    deadline = time.monotonic() + grace
    while time.monotonic() < deadline and not descendants.has_exited(pid):
        time.sleep(0.002)
    for kill in (os.kill, os.killpg):  # the child is not reaped yet, so its id is still ours
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(channel: Channel, worker_module: ModuleType) -> None:
    """Answers the command's requests until it hangs up."""

    def run_worker() -> None:
        channel.close()
        os.register_at_fork(after_in_child=theirs.close)  # or a fork of the worker would hide its death
        worker_module.serve(Channel(theirs))

    kept = descendants.children()  # the workers, and what the imports started
    while True:
        request = channel.receive(Spawn | End | Extend)
        if isinstance(request, Extend):
            worker_module.extend(request.message)
            gc.freeze()
            kept = descendants.children()
        elif isinstance(request, End):
            os.kill(request.pid, request.signal)
            code = end(request.pid, 0) if descendants.has_exited(request.pid) else None
            if code is not None:
                kept.remove(request.pid)
                descendants.end_children(but=kept)
            channel.send(code)
        else:
            with socket.socket(fileno=socket.recv_fds(channel.connection, 1, 1)[1][0]) as theirs:
                theirs.set_inheritable(False)
                pid = fork(run_worker, request.log)
            kept.add(pid)
            channel.send(pid)


def main() -> None:
    """Runs the server. Its arguments are the worker module's name and the descriptor of its socket."""
    channel = Channel(socket.socket(fileno=int(sys.argv[2])))
    channel.connection.set_inheritable(False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and a core is gigabytes
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # as an exception, it would pass for the worker's own fault
    faulthandler.enable(all_threads=False)
    # A crash must not take the last lines of native output with it.
    _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, "stdout"), None, _UNBUFFERED, 0)
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    gc.disable()  # imports make many objects and little garbage
    try:
        worker_module = importlib.import_module(sys.argv[1])
        with contextlib.suppress(EOFError, ConnectionError):
            worker_module.prepare(channel)
            gc.freeze()
            gc.enable()
            channel.send(True)
            _serve(channel, worker_module)
    finally:
        descendants.end_children()
    os._exit(0)
