"""Fork servers and workers that are killed, that hang, and that leave processes behind."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

from tests.gates import wait_for
from ttchop.errors import ToolError
from ttchop.workers import memory, process, watchdog
from ttchop.workers.channel import Channel
from ttchop.workers.fork_server import ForkServer
from ttchop.workers.process import WorkerDiedError

STAND_INS = str(Path(__file__).parents[1] / "stand_ins")
# A child, a child in a session of its own, a daemon whose parent is gone, and a fork that execs nothing.
START_FOUR = """
import os, subprocess, time
answer = [subprocess.Popen(["sleep", "600"], start_new_session=own).pid for own in (False, True)]
daemon = subprocess.run("setsid sleep 600 >/dev/null & echo $!", shell=True, stdout=subprocess.PIPE)
answer.append(int(daemon.stdout))
if not (fork := os.fork()):
    time.sleep(600)
answer.append(fork)
"""


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        env = os.environ | {"PYTHONPATH": STAND_INS}
        yield lambda setup="": stack.enter_context(
            closing(ForkServer("obedient_worker", setup, tmp_path, env))
        )


@pytest.fixture
def spawn():
    with ExitStack() as stack:

        def spawn(server):
            worker = server.spawn()
            stack.callback(worker.stop)
            return worker

        yield spawn


def ask(worker, code):
    worker.send(code)
    return worker.receive(object)


def pids(worker):
    """Those of a worker and of its server."""
    return ask(worker, "import os; answer = os.getpid(), os.getppid()")


def running(numbers):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, numbers))


def test_only_the_signals_of_a_crash_are_the_programs_own(start, spawn):
    server, crashes = start(), set()
    # Python ignores the last two.
    harmless = ["CHLD", "CONT", "URG", "WINCH", "STOP", "TSTP", "TTIN", "TTOU", "PIPE", "XFSZ"]
    for number in signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in harmless}:
        worker = spawn(server)
        os.kill(pids(worker)[0], number)
        with pytest.raises(WorkerDiedError, match=r"signal (SIG\w+|\d+)$") as died:
            worker.receive(object)
        assert died.value.code == -number
        if not died.value.killed:
            crashes.add(number.name)
    assert crashes == {"SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGSYS", "SIGTRAP"}


def test_what_a_worker_started_ends_with_it_and_not_with_another(start, spawn):
    server = start()
    first, second = spawn(server), spawn(server)
    of_first, of_second = ask(first, START_FOUR), ask(second, START_FOUR)
    os.kill(pids(first)[0], signal.SIGKILL)
    with pytest.raises(WorkerDiedError):  # though its fork is still there
        first.receive(object)
    assert running(of_first + of_second) == of_second
    server.close()
    assert not running(of_second)


def test_a_worker_may_be_stopped_by_many_at_once_and_the_server_signals_only_its_own(start, spawn):
    server = start()
    other, worker = spawn(server), spawn(server)
    pid = pids(worker)[0]
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(worker.stop, [0] * 4))) == 1
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        for number in (pid, stranger.pid):
            worker.server.wait_for(number, 0, signal.SIGKILL)
    assert stranger.returncode == 0 and ask(other, "answer = 1") == 1


def test_the_system_kills_a_worker_first(start, spawn):
    assert ask(spawn(start()), "answer = open('/proc/self/oom_score_adj').read()") == "1000\n"


@pytest.mark.parametrize("short", ["the given limit", "the machine"])
def test_when_memory_runs_out_the_worker_beyond_its_share_goes(start, spawn, monkeypatch, short):
    if short == "the machine":
        monkeypatch.setattr(watchdog, "_SHARE_BYTES", 100 * 1024**2)
        monkeypatch.setattr(memory, "available_bytes", lambda swap: 0)
    else:
        monkeypatch.setenv("TTCHOP_MEMORY", "200M")
    server = start()
    hungry, modest = spawn(server), spawn(server)
    with pytest.raises(WorkerDiedError, match=r"it had grown to \d+.\d MiB, and ") as died:
        ask(hungry, "import os, time\nif not os.fork(): held = b'x' * 250 * 1024**2\ntime.sleep(600)")
    assert died.value.killed and ask(modest, "answer = 1") == 1


def test_a_killed_server_is_started_again_and_its_session_is_ended(start, spawn):
    server = start()
    worker = spawn(server)
    child = ask(worker, "import subprocess; answer = subprocess.Popen(['sleep', '600']).pid")
    killed = pids(worker)[1]
    os.kill(killed, signal.SIGRTMIN + 1)
    with pytest.raises(WorkerDiedError) as died:
        worker.receive(object)
    assert died.value.killed and not server.alive
    assert pids(spawn(server))[1] != killed
    wait_for(lambda: not running([child]))


def test_a_server_that_cannot_start_says_why_and_is_not_started_again(start, tmp_path):
    server = start(f"open({str(tmp_path / 'starts')!r}, 'a').write('.'); raise ImportError('no torch')")
    for _ in range(2):
        with pytest.raises(ToolError, match=r"(?s)could not start \(exit code 1\).*no torch"):
            server.spawn()
    assert (tmp_path / "starts").read_text() == "."


def test_a_server_that_never_gets_ready_is_ended_and_says_where_it_was(start, tmp_path):
    marker = tmp_path / "hanging"
    server = start(f"import time\ndef importing(): open({str(marker)!r}, 'w'); time.sleep(600)\nimporting()")
    wait_for(marker.exists)
    with pytest.raises(ToolError, match=r"(?s)could not start \(no answer in 0.1 s\).* in importing"):
        server.spawn(0.1)
    assert not server.alive


def test_a_server_that_stops_answering_is_ended_with_its_workers(start, spawn, monkeypatch):
    server = start()
    worker = spawn(server)
    both = pids(worker)
    os.kill(both[1], signal.SIGSTOP)
    wait_for(lambda: psutil.Process(both[1]).status() == psutil.STATUS_STOPPED)
    with monkeypatch.context() as patch:
        patch.setattr(process, "_ANSWER_TIMEOUT", 0.1)
        assert worker.stop() == -signal.SIGKILL
    wait_for(lambda: not running(both))
    assert ask(spawn(server), "answer = 1") == 1


def test_a_worker_that_is_slow_to_stop_holds_up_no_other(start, spawn, tmp_path):
    server = start()
    slow, other = spawn(server), spawn(server)
    slow.send(f"""
import gc, os, socket, time
[own] = [one for one in gc.get_objects() if isinstance(one, socket.socket) and one.fileno() >= 0]
own.recv(1)
open({str(tmp_path / "asked to stop")!r}, "w").close()
while not os.path.exists({str(tmp_path / "go")!r}):
    time.sleep(0.01)
os._exit(7)
""")
    with ThreadPoolExecutor() as threads:
        stopping = threads.submit(slow.stop, 100)
        wait_for((tmp_path / "asked to stop").exists)
        other.stop()
        assert ask(spawn(server), "answer = 1") == 1
        (tmp_path / "go").touch()
        assert stopping.result() == 7


def test_a_channel_that_another_thread_closed_has_come_to_its_end():
    ours, theirs = map(Channel, socket.socketpair())
    with closing(theirs):
        theirs.send(1)
        assert ours.wait(0) and not ours.has_hung_up(0)
        ours.close()
        assert ours.wait(0) and ours.has_hung_up(0)
