"""The fork server, which pays for a worker module's imports once and forks a fresh worker on request.

A worker module defines `prepare(channel)`, which runs once in the server, and `serve(channel)`, which runs in
each worker. When the command goes away, for whatever reason, so does every worker, with all that it started.

A server starts in a folder of its own, without the variables that belong to one command. Only a worker has
the command's working folder and those variables. So it cannot matter which command started a server, and one
may stay for later commands (resident.py).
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
from functools import partial
from types import ModuleType

from ttchop.deps import files
from ttchop.workers import descendants, resident
from ttchop.workers.channel import Channel
from ttchop.workers.forking import adopt_orphans, end, fork
from ttchop.workers.messages import End, Spawn, Stay

_UNBUFFERED = 2


def _serve(worker_module: ModuleType, channel: Channel) -> None:
    """Says that the server is ready, and answers the command's requests until it hangs up."""

    def run_worker(request: Spawn) -> None:
        channel.close()
        os.register_at_fork(after_in_child=theirs.close)  # or a fork of the worker would hide its death
        resident.move_to_command(request.cwd, request.variables)
        worker_module.serve(Channel(theirs))

    of_imports, workers = descendants.children(), set[int]()
    channel.send(os.getpid())
    while True:
        request = channel.receive(Spawn | End)
        if isinstance(request, End) and request.pid not in workers:  # by now the id may be another's
            channel.send(-signal.SIGKILL)
        elif isinstance(request, End):
            os.kill(request.pid, request.signal)
            code = end(request.pid, 0) if descendants.has_exited(request.pid) else None
            if code is not None:
                workers.remove(request.pid)
                descendants.end_children(but=workers | of_imports)
            channel.send(code)
        else:
            with channel.receive_socket() as theirs:
                pid = fork(partial(run_worker, request), request.log)
            workers.add(pid)
            channel.send(pid)


def main() -> None:
    """Runs the server. Its arguments are the worker module's name and the descriptor of its socket."""
    started = files.clock()
    channel = Channel(socket.socket(fileno=int(sys.argv[2])))
    channel.connection.set_inheritable(False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and a core is gigabytes
    # If the system must kill for memory, it takes these processes before the command and the user's others.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # as an exception, it would pass for the worker's own fault
    faulthandler.enable(all_threads=False)
    # A crash must not take the last lines of native output with it.
    libc = ctypes.CDLL(None)
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _UNBUFFERED, 0)
    adopt_orphans()
    gc.disable()  # imports make many objects and little garbage
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            stay = channel.receive(Stay | None)
            staying = stay and resident.Resident(os.getcwd(), socket.socket(fileno=stay.listener), stay.owner)
            worker_module = importlib.import_module(sys.argv[1])
            worker_module.prepare(channel)
            gc.freeze()
            gc.enable()
            if staying:
                channel.close()
                staying.run(worker_module, partial(_serve, worker_module), started)
            else:
                _serve(worker_module, channel)
    finally:
        descendants.end_children()
    os._exit(0)
