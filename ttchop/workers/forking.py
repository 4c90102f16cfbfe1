"""Forks a child that cannot outlive its parent, and ends it."""

import contextlib
import ctypes
import os
import signal
import time
import traceback
import warnings
from collections.abc import Callable

from ttchop.workers import descendants

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Makes this process the parent of each descendant whose own parent ends."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def write_output_to(log: str) -> None:
    """Appends this process's stdout and stderr to a file from now on."""
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)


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
        adopt_orphans()
        write_output_to(log)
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
