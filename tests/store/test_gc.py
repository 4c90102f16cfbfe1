import os
import signal

import pytest

from tests.store.helpers import BLOB_SIZE, age, blob_path, content, finish, has, hits, put, save, start, value
from ttchop_cache import Store, digest, gc


def test_under_the_limit_only_blobs_that_nothing_names_go(store):
    put(store, 0)
    save(store, 1)
    store.put_blob(content(2))
    done = store.gc()
    assert (done.entries, done.blobs) == (0, 1)
    assert [blob_path(store, number).exists() for number in range(3)] == [True, True, False]
    assert done.size_after == store.stats().size < done.size_before


def test_the_least_recently_read_goes_first(store):
    for number in range(6):
        put(store, number)
    age(store)
    assert has(store, 0)
    limit = store.stats().size - 5 * BLOB_SIZE // 2
    done = store.gc(limit)
    assert (done.entries, done.blobs) == (3, 3)
    assert done.size_after <= limit
    assert hits(store, 6) == [0, 4, 5]


def test_a_blob_stays_while_any_entry_names_it(store):
    store.put("test", "old", b"", [store.put_blob(content(0))])
    put(store, 1)
    put(store, 0)
    assert store.gc(store.stats().size - BLOB_SIZE).entries == 2
    assert hits(store, 2) == [0]


def test_tagged_and_recent_runs_stay_whole_and_older_ones_still_open(store):
    save(store, 0, "baseline")
    for number in range(1, 23):
        save(store, number)
    assert store.gc(0).runs_trimmed == ("run-1", "run-2")
    assert [number for number in range(23) if not blob_path(store, number).exists()] == [1, 2]
    assert store.load_run("run-1") == value(1)
    assert store.verify().damage == ()

    assert store.gc(forget_runs_after=3600).runs_forgotten == ()
    assert store.gc(forget_runs_after=0).runs_forgotten == ("run-1", "run-2")
    assert len(store.runs()) == 21


def test_the_limit_is_kept_without_being_asked(new_store):
    store = new_store(max_size=20 * BLOB_SIZE)
    for number in range(60):
        put(store, number)
        store.maybe_gc()
        assert store.stats().size <= store.max_size
    assert hits(store, 60)[-10:] == list(range(50, 60))


def test_a_store_that_cannot_shrink_is_not_walked_after_every_build(new_store, monkeypatch):
    store = new_store(max_size=10 * BLOB_SIZE)
    for number in range(15):
        save(store, number)
    store.maybe_gc()
    walks = []
    monkeypatch.setattr(gc, "collect", lambda *_, **__: walks.append(1))
    store.save_run("small", b"", [], "")
    store.maybe_gc()
    assert not walks
    save(store, 15)
    store.maybe_gc()
    assert walks == [1]


def test_what_a_build_has_read_or_written_is_spared_until_it_ends(store, new_store):
    for number in range(3):
        put(store, number)
    store.put_blob(content(5))
    age(store)
    with store.in_use():
        assert has(store, 0)
        put(store, 3)
        worker = new_store()  # it holds no lease
        unnamed = [worker.put_blob(content(4)), worker.put_blob(content(5))]
        new_store().gc(0)
        assert hits(store, 4) == [0, 3]
        assert [store.get_blob(name) for name in unnamed] == [content(4), content(5)]
    assert new_store().gc(0).blobs == 4
    assert os.listdir(store.root / "leases") == []


def test_a_build_that_starts_and_ends_during_gc_loses_nothing(store, new_store, monkeypatch):
    put(store, 0)
    put(store, 1)
    age(store)
    remove_blobs = gc._Sweep.remove_blobs

    def build_first(sweep):
        with (other := new_store()).in_use():
            assert has(other, 0)
            other.save_run("late", b"", [digest(content(0))], "")
        remove_blobs(sweep)

    monkeypatch.setattr(gc._Sweep, "remove_blobs", build_first)
    store.gc(0)
    assert hits(store, 2) == [0]
    assert store.verify().damage == ()


@pytest.mark.parametrize("outside", [False, True])
def test_kernels_go_whole_and_only_when_idle(new_store, tmp_path, outside):
    store = new_store(kernel_dir=tmp_path / "kernels" if outside else None)
    with store.kernels("idle") as idle:
        (idle / "kernel").write_bytes(content(0))
    (idle.parent / "not-ours").mkdir()
    with store.kernels("busy") as busy:
        (busy / "kernel").write_bytes(content(1))
        assert store.stats().kernels.items == 2
        assert store.gc(0).kernels == 1
        assert (busy / "kernel").read_bytes() == content(1)
    assert store.gc(0).kernels == 1
    assert os.listdir(idle.parent) == ["not-ours"]


def test_kernels_count_towards_the_limit(new_store):
    store = new_store(max_size=BLOB_SIZE)
    with store.kernels("large") as folder:
        (folder / "kernel").write_bytes(content(0) * 2)
    store.maybe_gc()
    assert not folder.exists()


def die_midway(root):
    store = Store(root)
    with store.in_use(), store.scratch() as folder:
        put(store, 0)
        (folder / "half").write_bytes(b"done")
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        store.put_blob(content(1))


def test_what_a_killed_build_left_goes_and_a_live_one_s_folder_stays(store):
    with store.scratch() as live:
        assert finish(start(die_midway, store.root)) == [-signal.SIGKILL]
        assert store.stats().blobs.items == 1  # the half-written one is not among them
        done = store.gc(0)
        assert (done.temporary, done.entries, done.blobs) == (2, 1, 1)
        assert live.is_dir()
    assert [os.listdir(store.root / name) for name in ("tmp", "scratch", "leases")] == [[], [], []]


def test_other_people_s_files_in_the_folder_stay(store):
    paths = [store.root / name / "notes" for name in ("", "tmp", "scratch", "blobs/ab", "index", "leases")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    put(store, 0)
    store.gc(0)
    store.verify()
    assert [path.read_text() for path in paths] == ["mine"] * 6
