"""Work starts as the cores and the memory allow, and never waits for ever."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from tests.gates import wait_for
from ttchop.errors import InputError
from ttchop.records.verdict import Tensor
from ttchop.targets.runner import CANARY
from ttchop.workers import admission, memory
from ttchop.workers.admission import LOAD_OR_EXPORT, Need, Queue

GIB = 1024**3


@pytest.fixture
def machine(monkeypatch):
    def machine(cores, gibibytes):
        monkeypatch.setattr(admission, "cores", lambda: cores)
        monkeypatch.setattr(memory, "available_bytes", lambda: gibibytes * GIB)

    return machine


def most_together(need):
    """Returns how many tests of one pool are let in before one has to wait."""
    queue, count = Queue(), 0
    with ExitStack() as running:
        while not count or admission.has_room(need):
            running.enter_context(queue.admitted(need))
            count += 1
    return count


@pytest.mark.parametrize(
    ("cores", "gibibytes", "depth", "count"),
    [(8, 100, "fit", 8), (64, 16, "compile", 16), (64, 16, "run", 7), (64, 0, "fit", 1), (1, 100, "run", 1)],
)
def test_tests_are_let_in_by_cores_and_by_memory_with_their_kernel_compilers(
    machine, cores, gibibytes, depth, count
):
    machine(cores, gibibytes)
    assert most_together(admission.need_of(replace(CANARY, depth=depth), takes_core=True)) == count


def test_large_tensors_and_the_given_limit_leave_room_for_fewer(machine, monkeypatch):
    machine(64, 30)
    program = replace(CANARY.program, inputs=(Tensor((GIB,), "i8"),))
    need = admission.need_of(replace(CANARY, program=program, depth="fit"), takes_core=True)
    assert most_together(need) == 10
    monkeypatch.setenv("TTCHOP_MEMORY", "7G")
    assert most_together(need) == 2
    monkeypatch.setenv("TTCHOP_MEMORY", "lots")
    with pytest.raises(InputError, match="TTCHOP_MEMORY: 'lots' is not a size"):
        most_together(need)


def test_tests_make_way_for_exports_but_one_of_each_pool_always_runs(machine):
    machine(2, 100)
    need, queue, entered = Need(1, GIB), Queue(), threading.Event()

    def second():
        with queue.admitted(need):
            entered.set()

    with ThreadPoolExecutor(1) as thread, ExitStack() as exports, queue.admitted(need):
        exports.enter_context(admission.holding(LOAD_OR_EXPORT))
        with Queue().admitted(need):
            thread.submit(second)
            wait_for(queue._first.locked)
        assert not entered.is_set()
        exports.close()
        wait_for(entered.is_set)


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "")),
        ("4:memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
)
def test_a_control_group_limits_the_memory_and_its_cached_files_are_free(
    tmp_path, monkeypatch, line, folder, files
):
    (group := tmp_path / folder).mkdir(parents=True)
    limit, usage, prefix = files
    (tmp_path / "own").write_text(f"{line}\n")
    (group / limit).write_text("1000\n")
    (group / usage).write_text("900\n")
    (group / "memory.stat").write_text(f"anon 600\n{prefix}inactive_file 100\n{prefix}active_file 200\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert (memory.total_bytes(swap=True), memory.available_bytes()) == (1000, 400)
