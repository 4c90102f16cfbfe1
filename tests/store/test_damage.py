"""Damage is a miss that heals. It is never a wrong answer."""

import os
import pickle
import random
import shutil
from contextlib import suppress

import pytest

from tests.store.helpers import age, blob_path, content, database, has, hits, put, save, sql, value
from ttchop_cache import StoreError, digest


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def make_folder(path):
    path.unlink()
    path.mkdir()


HARM = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "overwritten": lambda path: path.write_bytes(random.Random(-7).randbytes(path.stat().st_size + 1)),
    "folder": make_folder,
}


def damage(store):
    return [(item.kind, item.removed) for item in store.verify().damage]


@pytest.mark.parametrize("harm", [*HARM.values(), flip], ids=[*HARM, "flipped"])
def test_a_damaged_blob_is_a_miss_until_it_is_put_again(store, harm):
    put(store, 0)
    put(store, 1)
    harm(blob_path(store, 0))
    assert store.get_blob(digest(content(0))) is None
    assert hits(store, 2) == [1]
    put(store, 0)
    assert hits(store, 2) == [0, 1]
    assert damage(store) == []


@pytest.mark.parametrize("reopen", [False, True], ids=["open", "closed"])
@pytest.mark.parametrize("harm", HARM.values(), ids=HARM)
def test_a_ruined_index_starts_again_and_runs_survive(store, new_store, warnings, harm, reopen):
    put(store, 0)
    save(store, 1, "nightly")
    harm(database(store))
    store = new_store() if reopen else store
    put(store, 2)
    assert hits(store, 3) == [2]
    assert ["index is damaged" in warning for warning in warnings] == [True]
    assert store.load_run(store.tags()["nightly"]) == value(1)
    store.gc()
    assert store.get_blob(digest(content(1))) == content(1)
    assert damage(store) == []


def test_others_follow_to_the_new_index(store, new_store, warnings):
    put(store, 0)
    other = new_store()
    HARM["overwritten"](database(store))
    assert not has(other, 0)
    put(other, 1)
    put(store, 2)
    assert hits(store, 3) == hits(other, 3) == [1, 2]
    assert len(warnings) == 1


def test_a_row_with_other_bytes_or_under_another_key_is_a_miss(store):
    for number in range(4):
        put(store, number)
    sql(store, "UPDATE Cache SET value = substr(value, 1, length(value) - 1) WHERE rowid = 1")
    sql(store, "UPDATE Cache SET value = (SELECT value FROM Cache WHERE rowid = 4) WHERE rowid = 2")
    sql(store, "UPDATE Cache SET value = 7, access_time = 'never' WHERE rowid = 3")
    assert hits(store, 4) == [3]
    assert damage(store) == [("entry", True)] * 3
    assert damage(store) == []


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_row_is_never_unpickled_and_cannot_name_a_file(store, tmp_path):
    put(store, 0)
    put(store, 1)
    (tmp_path / "precious").touch()
    sql(store, "UPDATE Cache SET mode = 4, value = ?", pickle.dumps(Trap(tmp_path / "unpickled")))
    sql(store, "UPDATE Cache SET filename = ?", str(tmp_path / "precious"))
    assert hits(store, 2) == []
    put(store, 0)
    assert damage(store) == [("entry", True)]
    assert sorted(os.listdir(tmp_path)) == ["precious", "store"]


def test_the_index_evicts_nothing_whatever_its_settings_say(store, new_store):
    put(store, 0)
    for name, setting in {
        "size_limit": 1,
        "eviction_policy": "least-recently-stored",
        "cull_limit": 9,
    }.items():
        sql(store, "UPDATE Settings SET value = ? WHERE key = ?", setting, name)
    put(new_store(), 1)
    assert hits(store, 2) == [0, 1]


@pytest.mark.parametrize("harm", [HARM["truncated"], HARM["emptied"], flip])
def test_a_damaged_run_is_an_error_and_is_left_for_its_owner(store, harm):
    save(store, 0)
    save(store, 1)
    harm(store.root / "runs/run-0")
    with pytest.raises(StoreError, match="run run-0 is damaged"):
        store.load_run("run-0")
    assert store.runs()[-1].id == "run-1"
    assert damage(store) == damage(store) == [("run", False)]


def test_verify_names_each_fault_and_removes_what_a_build_can_make(store):
    put(store, 0)
    put(store, 1)
    save(store, 0, "cut")
    save(store, 2, "orphan")
    flip(blob_path(store, 0))
    os.truncate(store.root / "tags/cut", 3)
    (store.root / "runs/run-2").unlink()
    lasting = [("run", False), ("tag", False), ("tag", False)]
    assert damage(store) == [("blob", True), ("entry", True), *lasting]
    assert damage(store) == lasting
    assert hits(store, 2) == [1]


@pytest.mark.parametrize("harm", HARM.values(), ids=HARM)
def test_verify_finds_a_ruined_index(store, new_store, harm):
    put(store, 0)
    harm(database(store))
    assert damage(new_store()) == [("index", True)]
    assert damage(store) == []


def test_the_whole_store_can_be_deleted_under_a_build(store, new_store):
    with store.in_use(), store.scratch(), store.kernels("k"):
        put(store, 0)
        shutil.rmtree(store.root)
        assert not has(store, 0)
        put(store, 1)
        save(store, 1, "nightly")
    store.maybe_gc()
    assert hits(new_store(), 2) == [1]


def survives(new_store, count):
    """Nothing wrong is read, and after verify and a rebuild all is there."""
    with new_store("hurt") as store:
        hits(store, count)
        with suppress(StoreError):
            assert store.load_run("run-0") in (None, value(0))
        assert store.tags() in ({}, {"nightly": "run-0"})
        store.stats()
        store.maybe_gc()
        put(store, 0)
        store.gc()
        store.verify()
        for number in [*range(count)] * 2:  # damage to a trigger shows only midway through the first round
            put(store, number)
        assert len(hits(store, count)) == count
        assert {kind for kind, _ in damage(store)} <= {"run", "tag"}
    shutil.rmtree(store.root)


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["deleted", "emptied", "truncated", "overwritten"])
def test_any_one_file_can_be_harmed(store, new_store, tmp_path, harm):
    put(store, 0)
    put(store, 1)
    save(store, 0, "nightly")
    with store.kernels("k") as folder:
        (folder / "kernel").write_bytes(b"code")
    paths = [path.relative_to(store.root) for path in store.root.rglob("*") if path.is_file()]
    assert len(paths) > 12
    for path in paths:
        shutil.copytree(store.root, tmp_path / "hurt")
        HARM[harm](tmp_path / "hurt" / path)
        survives(new_store, 2)


@pytest.mark.slow
def test_random_bytes_in_the_index_never_give_a_wrong_answer(store, new_store, tmp_path, warnings):
    for number in range(12):
        put(store, number)
    save(store, 0, "nightly")
    age(store)
    sound = database(store).read_bytes()
    used = [place for place, byte in enumerate(sound) if byte or place % 4096 < 110]
    for seed in range(200):
        chance, data = random.Random(seed), bytearray(sound)
        for place in chance.sample(used, chance.choice([1, 4, 30])):
            data[place] = chance.randrange(256)
        shutil.copytree(store.root, tmp_path / "hurt")
        (tmp_path / "hurt" / database(store).relative_to(store.root)).write_bytes(data)
        survives(new_store, 12)
    assert 50 < len(warnings) < 200
