"""The shared cache: each test runs on a folder, and on S3 as moto serves it on loopback."""

import os

import pytest

from tests.store.helpers import blob_path, content, has, hits, put, save, snapshot, value
from ttchop_cache import StoreError, digest, runs
from ttchop_cache.envelope import wrap


def test_an_empty_store_gets_what_another_made_and_keeps_it(new_store, shared, warnings):
    with new_store("nightly", shared) as nightly:
        for number in range(12):
            put(nightly, number)
    assert hits(new_store("laptop", shared), 14) == list(range(12))
    assert hits(new_store("laptop"), 14) == list(range(12))
    assert not warnings


def test_an_entry_comes_with_all_its_blobs(new_store, shared):
    with new_store("nightly", shared) as nightly:
        blobs = [nightly.put_blob(b"%d" % number) for number in range(100)]
        nightly.put("test", "many", b"value", blobs)
    laptop = new_store("laptop", shared)
    assert laptop.get("test", "many") == b"value"
    assert [laptop.get_blob(name) for name in blobs] == [b"%d" % number for number in range(100)]


def test_private_entries_and_those_without_their_blobs_stay_here(new_store, shared):
    with new_store("nightly", shared) as nightly:
        put(nightly, 0, share=False)
        assert has(nightly, 0)
        nightly.put("test", "1", value(1), [digest(content(1))])
        nightly.push()
    assert shared.names() == []


def test_a_private_read_does_not_ask(new_store, shared):
    with new_store("nightly", shared) as nightly:
        put(nightly, 0)
    assert new_store("laptop", shared).get("test", "0", share=False) is None


def test_a_reader_writes_nothing(new_store, shared):
    with new_store("nightly", shared) as nightly:
        put(nightly, 0)
    before = shared.names()
    with new_store("laptop", shared, read_only=True) as laptop:
        put(laptop, 1)
        assert hits(laptop, 2) == [0, 1]
        save(laptop, 1, "mine")
        laptop.push_run("run-1")
        with pytest.raises(StoreError, match="read-only"):
            laptop.push()
    assert shared.names() == before


def test_the_first_entry_stays_and_the_local_one_comes_first(new_store, shared):
    for name in ("first", "second"):
        with new_store(name, shared) as store:
            store.put("test", "key", name.encode())
    assert new_store("second", shared).get("test", "key") == b"second"
    assert new_store("third", shared).get("test", "key") == b"first"


def test_a_hit_is_shared_if_it_is_older_than_the_shared_cache(new_store, shared):
    put(new_store("nightly"), 0)
    with new_store("nightly", shared) as nightly:
        assert has(nightly, 0)
    assert has(new_store("laptop", shared), 0)


def test_a_local_blob_that_is_lost_comes_back(new_store, shared):
    with new_store("nightly", shared) as nightly:
        put(nightly, 0)
    blob_path(nightly, 0).unlink()
    assert has(new_store("nightly", shared), 0)


@pytest.mark.parametrize("harm", ["deleted", "truncated", "flipped"])
@pytest.mark.parametrize("folder", ["blobs", "entries"])
def test_damage_out_there_is_a_miss_that_the_next_writer_mends(new_store, shared, warnings, folder, harm):
    with new_store("nightly", shared) as nightly:
        put(nightly, 0)
    (name,) = shared.names(folder)
    data = shared.read(name)
    if harm == "deleted":
        shared.objects.delete(name)
    else:
        shared.objects.put(name, data[:-1] + (bytes([data[-1] ^ 1]) if harm == "flipped" else b""))
    with new_store("second", shared) as second:
        assert not has(second, 0)
        assert second.verify().damage == ()
        put(second, 0)
    assert has(new_store("third", shared), 0)
    assert not warnings


def test_nothing_fetched_can_name_a_path(new_store, shared, tmp_path):
    laptop, key = new_store("laptop", shared), digest(b"key")
    outside = "../../outside"
    shared.objects.put(f"v1/entries/test/{key}", wrap(f"test/{key} shared", (outside,), b"value"))
    shared.objects.put("v1/tags/up", f"{outside} 1\n".encode())
    shared.objects.put("v1/runs/moved", runs.encode_run(runs.SavedRun(runs.RunInfo(outside, "", 0), (), b"")))
    shared.objects.put(
        "v1/runs/blobs", runs.encode_run(runs.SavedRun(runs.RunInfo("blobs", "", 0), (outside,), b""))
    )
    before = snapshot(laptop.root)
    assert laptop.get("test", key) is None
    assert laptop.fetch(["up", "moved", "blobs", outside]).runs == ()
    assert {path for path in snapshot(laptop.root) if path.is_file()} <= before.keys() | {
        laptop.root / "locks/gc",
        laptop.root / "locks/sweep",
    }
    assert set(os.listdir(tmp_path)) <= {"laptop", "team"}


def test_runs_and_tags_are_pushed_and_fetched(new_store, shared):
    nightly = new_store("nightly", shared)
    save(nightly, 0, "release/1 ü")
    save(nightly, 1, "nightly")
    save(nightly, 2)
    assert nightly.push(["run-1"]) == (("run-1",), {"nightly": "run-1"}, 3, 0)
    assert nightly.push().objects == 5
    assert nightly.push().objects == 0

    laptop = new_store("laptop", shared, read_only=True)
    assert laptop.remote_tags() == nightly.tags()
    assert laptop.fetch(["nightly", "nobody"]) == (("run-1",), {"nightly": "run-1"}, 2, 0)
    assert laptop.fetch().tags == nightly.tags()
    assert laptop.fetch_run("run-2") == "run-2"
    assert laptop.runs() == nightly.runs()
    assert [laptop.load_run(f"run-{number}") for number in range(3)] == [value(n) for n in range(3)]
    assert laptop.verify() == (3, 0, 3, 2, ())


def test_a_fetched_run_is_told_from_one_saved_here(new_store, shared):
    nightly, laptop = new_store("nightly", shared), new_store("laptop", shared)
    save(nightly, 0)
    save(laptop, 1)
    nightly.push()
    laptop.push()
    os.truncate(laptop.root / "runs" / "run-1", 5)
    assert laptop.fetch(["run-0", "run-1"]).runs == ("run-0", "run-1")
    assert (laptop.fetched_runs(), nightly.fetched_runs()) == ({"run-0"}, set())
    for number in range(2, 22):
        save(laptop, number)
    assert laptop.gc(forget_runs_after=0).runs_forgotten == ("run-0", "run-1")
    assert os.listdir(laptop.root / "fetched") == []


def test_the_tag_that_was_set_last_wins(new_store, shared):
    old, laptop = new_store("old", shared), new_store("laptop", shared, read_only=True)
    save(old, 0, "nightly")
    old.push()
    assert laptop.fetch_run("nightly") == "run-0"
    with new_store("new", shared) as new:
        save(new, 1, "nightly")
        new.push_run("run-1")
    old.push()
    assert laptop.fetch_run("nightly") == "run-1"
    save(laptop, 2, "nightly")
    assert laptop.fetch_run("nightly") == "run-2"


def test_a_run_without_its_blobs_still_travels(new_store, shared):
    nightly = new_store("nightly", shared)
    save(nightly, 0, "nightly")
    blob_path(nightly, 0).unlink()
    assert nightly.push().missing == 1
    laptop = new_store("laptop", shared)
    assert laptop.fetch().missing == 1
    assert laptop.load_run("run-0") == value(0)


def test_a_damaged_run_is_not_taken_and_a_push_mends_it(new_store, shared, warnings):
    nightly, laptop = new_store("nightly", shared), new_store("laptop", shared)
    save(nightly, 0, "nightly")
    nightly.push()
    shared.objects.put("v1/runs/run-0", shared.read("v1/runs/run-0")[:-1])
    assert laptop.fetch_run("nightly") is None
    assert (laptop.runs(), laptop.tags()) == ([], {})
    assert ["is damaged" in warning for warning in warnings] == [True]
    assert nightly.push().objects == 1
    assert laptop.fetch_run("nightly") == "run-0"


def test_push_fills_a_shared_cache_that_was_emptied(new_store, shared):
    with new_store("nightly", shared) as nightly:
        put(nightly, 0)
    shared.objects.delete(shared.names())
    assert new_store("nightly", shared).push().objects == 2
    assert has(new_store("laptop", shared), 0)


def test_a_shared_cache_that_is_not_there_costs_one_warning(new_store, shared, warnings, tmp_path):
    absent = "s3://absent" if shared.address.startswith("s3:") else tmp_path / "absent"
    with new_store("laptop", absent, read_only=True) as laptop:
        assert hits(laptop, 3) == []
    assert ["there is no such" in warning for warning in warnings] == [True]
    assert not (tmp_path / "absent").exists()
