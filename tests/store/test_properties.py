"""Random histories of writes, harm and clean-up, against a dictionary that says what must be read."""

import random
import shutil

import pytest

from tests.store.helpers import blob_path, content
from ttchop_cache import digest

KEYS = [f"key {number}" for number in range(6)]


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 25))]
)
def test_a_read_gives_the_last_write_unless_it_was_harmed_or_collected(new_store, warnings, seed):
    chance, store = random.Random(seed), new_store()
    entries, runs, sound = {}, {}, set()

    def some_blobs():
        numbers = set(chance.sample(range(8), chance.randrange(3)))
        sound.update(numbers)
        return numbers, [store.put_blob(content(number)) for number in numbers]

    for step in range(50):
        action = chance.choice(["put"] * 8 + ["run", "harm", "harm", "lose index", "gc", "verify", "reopen"])
        if action == "put":
            key, data, (numbers, blobs) = chance.choice(KEYS), chance.randbytes(step), some_blobs()
            store.put("test", key, data, blobs)
            entries[key] = data, numbers
        elif action == "run":
            runs[f"run-{step}"], blobs = some_blobs()
            store.save_run(f"run-{step}", b"%d" % step, blobs, "")
        elif action == "harm" and sound:
            number = chance.choice(sorted(sound))
            blob_path(store, number).write_bytes(content(number)[: chance.randrange(100)])
            sound.remove(number)
        elif action == "lose index":
            shutil.rmtree(store.root / "index", ignore_errors=True)
            entries.clear()
        elif action == "gc":
            if chance.random() < 0.3:
                entries.clear()
            store.gc(None if entries else 0)
            sound &= set().union(*runs.values(), *(numbers for _, numbers in entries.values()))
        elif action == "verify":
            store.verify()
            entries = {key: entry for key, entry in entries.items() if entry[1] <= sound}
        elif action == "reopen":
            store = new_store()

        whole = {key: data for key, (data, numbers) in entries.items() if numbers <= sound}
        assert [store.get("test", key) for key in KEYS] == [whole.get(key) for key in KEYS]
        assert {number for number in range(8) if store.get_blob(digest(content(number)))} == sound
        assert [run.id for run in store.runs()] == list(runs)
    assert not warnings
