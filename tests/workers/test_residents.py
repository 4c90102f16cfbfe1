"""Fork servers that stay: when one is reused, replaced or ended, and who can reach it."""

import os
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.gates import wait_for
from tests.workers.test_fork_server import STAND_INS, START_FOUR, ask, running
from ttchop.config.residents import chosen_residence
from ttchop.deps.variables import without_commands_own
from ttchop.errors import InputError, ToolError
from ttchop.records.targets import Residence
from ttchop.workers import memory, registry, resident_link
from ttchop.workers.fork_server import ForkServer
from ttchop.workers.process import Launch, ServerLink
from ttchop.workers.registry import IDLE_SECONDS, MOST_RESIDENTS, Registry

# Each start of a server gives the module `builtins` another number, which its workers inherit.
NUMBERED = "import builtins, os; builtins.number = os.getpid()"


class Machine:
    """A folder of residents, and commands that use it."""

    def __init__(self, home):
        self.home = home
        self.registry = Registry(str(home / "residents"))
        self.env = os.environ | {"PYTHONPATH": f"{STAND_INS}{os.pathsep}{home / 'lib'}"}
        (home / "lib").mkdir()

    def server(self, setup="", owner=None, **variables):
        residence = Residence(self.registry.folder, owner)
        folder, env = self.home / f"logs-{time.monotonic_ns()}", self.env | variables
        return closing(ForkServer("obedient_worker", f"{NUMBERED}\n{setup}", folder, env, None, residence))

    @contextmanager
    def worker(self, *setup, **variables):
        with self.server(*setup, **variables) as server:
            worker = server.spawn()
            try:
                yield worker
            finally:
                worker.stop()

    def resident(self, *setup, **variables):
        """Runs one command, and returns the pid of the process that made its imports."""
        with self.worker(*setup, **variables) as worker:
            return ask(worker, "answer = number")

    def pids(self):
        return [status.pid for status in self.registry.statuses()]


@pytest.fixture
def machine(tmp_path):
    made = Machine(tmp_path)
    yield made
    os.chmod(made.registry.folder, 0o700)
    made.registry.stop()


def test_a_second_command_gets_the_same_imports_and_none_of_the_firsts_doings(machine, tmp_path, monkeypatch):
    with machine.worker(TTCHOP_FIRST="1") as worker:
        first = ask(worker, "import os, builtins; os.environ['LEFT'] = builtins.left = '1'; answer = number")
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    with machine.worker(TTCHOP_SECOND="2", SHLVL="9") as worker:
        names = "[os.getenv(name) for name in ('LEFT', 'TTCHOP_FIRST', 'TTCHOP_SECOND', 'SHLVL')]"
        found = ask(
            worker, f"import os, builtins; answer = number, os.getcwd(), {names}, 'left' in dir(builtins)"
        )
    assert found == [first, str(tmp_path / "other"), [None, None, "2", "9"], False]
    assert machine.pids() == [first]


def test_its_imports_see_nothing_of_the_command_that_started_it(machine):
    setup = "builtins.seen = os.getcwd(), os.getenv('TTCHOP_FIRST'), os.getenv('PWD')"
    with machine.worker(setup, TTCHOP_FIRST="1", PWD="/") as worker:
        folder, *variables = ask(worker, "answer = seen")
    assert (os.path.dirname(folder), variables) == (machine.registry.folder, [None, None])


def test_other_variables_setup_code_or_limits_get_another(machine, monkeypatch):
    found = [machine.resident(), machine.resident(ANYTHING="1"), machine.resident("pass")]
    with monkeypatch.context() as patch:
        patch.setattr(resident_link, "files_digest", lambda: "another ttchop")
        found.append(machine.resident())
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version", "another Python")
        found.append(machine.resident())
    before = os.umask(0o057)
    try:
        found.append(machine.resident())
    finally:
        os.umask(before)
    assert len(set(found)) == 6 and machine.resident() == found[0]


def test_the_order_of_the_variables_does_not_count():
    def name(env):
        return resident_link._name_of(Launch.of("worker", without_commands_own(env), env))

    assert name({"A": "1", "B": "2"}) == name({"B": "2", "A": "1"}) != name({"A": "2", "B": "1"})


CHANGES = {
    "a module": lambda lib: (lib / "loaded.py").write_text("VALUE = 2"),
    "a native library": lambda lib: (lib / "libcopy.so").touch(),
    "a new package": lambda lib: (lib / "new-1.0.dist-info").mkdir(),
    "a module that would shadow one": lambda lib: (lib / "colorsys.py").touch(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_what_it_loaded_replaces_it(machine, name):
    lib = machine.home / "lib"
    (lib / "loaded.py").write_text("VALUE = 1")
    library = next(one.path for one in psutil.Process().memory_maps() if "/libm." in one.path)
    (lib / "libcopy.so").write_bytes(Path(library).read_bytes())
    setup = f"import ctypes, colorsys, loaded; ctypes.CDLL({str(lib / 'libcopy.so')!r})"
    first = machine.resident(setup)
    (lib / "unrelated.py").touch()
    assert machine.resident(setup) == first
    CHANGES[name](lib)
    second = machine.resident(setup)
    assert machine.pids() == [second] and not running([first])


def test_a_file_that_changed_while_it_was_starting_replaces_it(machine):
    (path := machine.home / "lib/loaded.py").write_text("VALUE = 1")
    setup = f"import loaded\nif loaded.VALUE == 1: open({str(path)!r}, 'w').write('VALUE = 22')"
    assert machine.resident(setup) != machine.resident(setup)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_hung_one_costs_one_restart(machine, monkeypatch, number):
    first = machine.resident()
    os.kill(first, number)
    wait_for(lambda: not running([first]) or psutil.Process(first).status() == psutil.STATUS_STOPPED)
    timeouts, real = iter([0.1] if number == signal.SIGSTOP else []), ServerLink._greeting
    monkeypatch.setattr(ServerLink, "_greeting", lambda link, usual: real(link, next(timeouts, usual)))
    second = machine.resident()
    assert machine.pids() == [second] and not running([first])


def test_one_that_cannot_start_leaves_the_error_to_a_server_of_the_commands_own(machine):
    with pytest.raises(ToolError, match=r"(?s)could not start \(exit code 1\).*no torch"):
        machine.resident("raise ImportError('no torch')")
    assert machine.pids() == []


def test_two_commands_at_once_share_one_and_end_apart(machine):
    with machine.server() as first, machine.server() as second:
        workers = [first.spawn(), second.spawn()]
        assert len({ask(worker, "answer = number") for worker in workers}) == 1
        of_first, of_second = (ask(worker, START_FOUR) for worker in workers)
        first.close()
        assert running(of_first + of_second) == of_second
        assert ask(workers[1], "answer = 1") == 1
        for worker in workers:
            worker.stop()


COMMAND = f"""
import os, sys, time
from pathlib import Path
from ttchop.records.targets import Residence
from ttchop.workers.fork_server import ForkServer
folder, owned = sys.argv[1:]
residence = Residence(folder, os.getpid() if owned else None)
worker = ForkServer("obedient_worker", "", Path(folder + "-logs"), os.environ, None, residence).spawn()
worker.send({START_FOUR!r} + "answer.append(os.getpid())")
print(*worker.receive(list), flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("owned", ["", "1"])
def test_a_killed_commands_workers_end_and_so_does_a_resident_that_it_owns(machine, owned):
    command = [sys.executable, "-c", COMMAND, machine.registry.folder, owned]
    with subprocess.Popen(command, env=machine.env, stdout=subprocess.PIPE) as process:
        workers = list(map(int, process.stdout.readline().split()))
        residents = machine.pids()
        process.kill()
    assert (len(workers), len(residents)) == (5, 1)
    wait_for(lambda: not running(workers + residents if owned else workers), 60)
    assert machine.pids() == ([] if owned else residents)


def test_it_ends_by_itself_once_idle_but_never_while_in_use(machine):
    def make_idle():
        for info in Path(machine.registry.folder).glob("*/info"):
            os.utime(info, (time.time() - IDLE_SECONDS - 1,) * 2)

    with machine.worker() as worker:
        pid = ask(worker, "answer = number")
        make_idle()
        assert machine.pids() == [pid]
    assert machine.pids() == [pid]  # its idle time began when the command ended
    make_idle()
    wait_for(lambda: not running([pid]), 60)
    assert os.listdir(machine.registry.folder) == ["lock"]


def test_stop_ends_the_idle_ones_now_and_the_others_with_their_command(machine):
    idle = machine.resident("pass")
    with machine.worker() as worker:
        busy = ask(worker, "answer = number")
        assert machine.registry.stop() == (1, 1)
        assert running([idle, busy]) == [busy] and ask(worker, "answer = 1") == 1
    assert not running([busy]) and machine.pids() == []


def test_they_are_few_and_the_least_recently_used_goes(machine):
    pids = [machine.resident(f"# {number}") for number in range(MOST_RESIDENTS)]
    assert machine.resident("# 0") == pids[0]
    pids.append(machine.resident("# one more"))
    assert running(pids) == pids[:1] + pids[2:]


def test_together_they_keep_within_their_share_of_memory(machine, monkeypatch):
    monkeypatch.setattr(memory, "total_bytes", lambda: 150e6 / registry.MOST_OF_MEMORY)
    holding = "builtins.table = b'x' * {}_000_000"
    first, second = machine.resident(holding.format(80)), machine.resident(holding.format(81))
    assert running([first, second]) == [second]
    assert not running([machine.resident(holding.format(160))])


def test_only_their_owner_can_reach_them(machine, capsys):
    first = machine.resident()
    (address,) = Path(machine.registry.folder).glob("*/socket")
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in address.parents[:2]] == [0o700] * 2
    os.chmod(machine.registry.folder, 0o755)
    assert first not in {machine.resident(), machine.resident()}
    assert capsys.readouterr().err.count("is not a folder of yours alone") == 1


def test_a_connection_of_another_user_is_closed_unanswered(machine):
    with machine.server("os.geteuid = lambda: 54321") as server, ExitStack() as stack:
        (home,) = machine.registry.homes()
        connection = stack.enter_context(home.connect())
        connection.setblocking(True)
        assert connection.recv(1, socket.MSG_WAITALL) == b""
        stack.callback(server.spawn().stop)
        assert server.resident is None


def test_one_command_at_a_time_has_the_claim_and_one_that_is_never_given_back_retires_it(machine):
    first = machine.resident()
    with machine.server() as one, machine.server() as other:
        assert (one.claim(), other.claim()) == (True, False)
        one.give_back()
        assert other.claim()
    assert machine.resident() != first


@pytest.mark.parametrize(
    ("variables", "at_terminal", "stay"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"CI": "true"}, True, False),
        ({"CI": "true", "TTCHOP_SERVER": "1"}, False, True),
        ({"TTCHOP_SERVER": "0"}, True, False),
        ({"TTCHOP_SERVER": ""}, True, True),
    ],
)
def test_they_stay_for_a_person_unless_the_variable_decides(monkeypatch, variables, at_terminal, stay):
    for name in ("CI", "TTCHOP_SERVER"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (chosen_residence(at_terminal) is not None) == stay


def test_a_typo_in_the_variable_is_refused(monkeypatch):
    monkeypatch.setenv("TTCHOP_SERVER", "of")
    with pytest.raises(InputError, match="TTCHOP_SERVER is 'of': set it to 1 or 0"):
        chosen_residence()
