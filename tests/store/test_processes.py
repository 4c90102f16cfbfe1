"""Many processes and threads on one store, and processes that are killed."""

import itertools
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.store.helpers import FORK, content, database, finish, has, hits, put, save, start, value
from ttchop_cache import Store, digest


def build(store, numbers):
    """What a build does. All that it has read or written must be there at its end."""
    with store.in_use(), store.scratch() as folder:
        (folder / "work").write_bytes(b"mine")
        for number in numbers:
            if not has(store, number):
                put(store, number)
        assert all(store.get_blob(digest(content(number))) == content(number) for number in numbers)
        assert (folder / "work").read_bytes() == b"mine"
        save(store, numbers[0], "last")


def builder(root, seed, together):
    together.wait()  # they also race to make the store
    chance = random.Random(seed)
    for _ in range(15):
        with Store(root, warn=pytest.fail) as store:
            build(store, chance.sample(range(60), 8))


@pytest.mark.slow
def test_eight_processes_lose_nothing(tmp_path, new_store):
    together = FORK.Barrier(8)
    assert finish(*[start(builder, tmp_path / "store", seed, together) for seed in range(8)]) == [0] * 8
    store = new_store()
    assert hits(store, 60) == list(range(60))
    assert store.verify().damage == ()
    assert store.stats().temporary.items == 0


@pytest.mark.slow
def test_gc_and_verify_take_nothing_from_eight_builds(store, warnings):
    together = FORK.Barrier(8)
    builders = [start(builder, store.root, seed, together) for seed in range(8)]
    removed = 0
    while any(process.is_alive() for process in builders):
        removed += store.gc(0).entries
        store.verify()
    assert finish(*builders) == [0] * 8
    assert removed > 0
    assert not warnings


def build_through_ruin(root, stop):
    with Store(root, warn=lambda _: None) as store:
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(range(40))):
            if not has(store, number):
                put(store, number)


@pytest.mark.slow
def test_the_index_can_be_ruined_under_eight_processes(store):
    stop = FORK.Event()
    builders = [start(build_through_ruin, store.root, stop) for _ in range(8)]
    try:
        for size in (0, 100, 5000) * 3:
            while len(hits(store, 40)) < 40:
                assert all(process.is_alive() for process in builders)
            os.truncate(database(store), size)
    finally:
        stop.set()
    assert finish(*builders) == [0] * 8


def test_threads_share_one_store(store, warnings):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda first: build(store, range(first, first + 10)), range(0, 20, 5)))
    assert hits(store, 25) == list(range(25))
    assert not warnings


def test_a_forked_child_shares_the_lease_and_does_not_end_it(store, new_store):
    with store.in_use():
        put(store, 0)
        assert finish(start(put, store, 1)) == [0]
        new_store().gc(0)
        assert hits(store, 2) == [0, 1]


def write(root, first, done):
    """Every kind of write there is. `done` is the last number that the store has taken."""
    with Store(root) as store, store.in_use():
        for number in range(first, first + 2):
            with store.scratch() as folder:
                (folder / "work").write_bytes(b"half")
                put(store, number)
                save(store, number, "last")
            done.value = number


def write_until_line(last, *args):
    lines = itertools.count(1)

    def trace(frame, event, _):
        if event == "line" and next(lines) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if "cache" in frame.f_globals.get("__name__", "") else None  # diskcache's lines too

    sys.settrace(trace)
    write(*args)
    sys.settrace(None)
    args[-1].value = next(lines)


def assert_whole(store, first, done):
    for number in range(first, first + 50):
        found, run = has(store, number), store.load_run(f"run-{number}")
        assert run in (None, value(number))
        assert run is None or store.get_blob(digest(content(number))) == content(number)
        assert (found and run) or number > done.value
    assert all(store.load_run(run_id) for run_id in store.tags().values())


@pytest.mark.slow
@pytest.mark.parametrize("fresh", [False, True], ids=["one store", "new stores"])
def test_kill_at_100_random_lines(new_store, tmp_path, warnings, fresh):
    put(new_store(), 0)
    lines = FORK.RawValue("i")
    assert finish(start(write_until_line, 0, tmp_path / ("new" if fresh else "store"), 1, lines)) == [0]
    killed = 0
    # Writes differ by a few lines, so a late point can lie past the end.
    for turn, line in enumerate(random.Random(1).sample(range(1, lines.value), 130), 1):
        name, first, done = f"new-{turn}" if fresh else "store", 10 * turn, FORK.RawValue("i")
        if finish(start(write_until_line, line, tmp_path / name, first, done)) == [0]:
            continue
        with new_store(name) as store:
            assert_whole(store, first, done)
            write(store.root, first, done)  # it resumes
            assert has(store, first + 1)
            assert store.verify().damage == ()
            store.gc()
            assert store.stats().temporary.items == 0
        if (killed := killed + 1) == 100:
            break
    assert killed == 100
    assert not warnings


def write_forever(root, first, done):
    store = Store(root)
    for number in itertools.count(first):
        # Large rows, so that most of the time is spent inside SQLite.
        store.put("large", str(number % 4), content(number % 4) * 20 + b"%d" % number)
        put(store, number)
        done.value = number


@pytest.mark.slow
def test_kill_at_100_random_moments(store, warnings):
    chance, done = random.Random(2), FORK.RawValue("i")
    for _ in range(100):
        first = done.value + 1
        writer = start(write_forever, store.root, first, done)
        while done.value < first and writer.is_alive():
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.004))
        writer.kill()
        assert finish(writer) == [-signal.SIGKILL]
        assert all(has(store, number) for number in range(first, done.value + 1))
        assert store.get("large", str(done.value % 4)) == content(done.value % 4) * 20 + b"%d" % done.value
    assert store.verify().damage == ()
    assert not warnings
