"""`ttchop cache`, through the real command."""

import json

import pytest

from tests.report.records import BLOBS, failing, run_of
from tests.store.helpers import blob_path, hits, put, save, snapshot
from ttchop.privacy import gate
from ttchop.runs.history import save_run

pytestmark = pytest.mark.slow


def test_stats(command, store):
    put(store, 0)
    save(store, 1, "nightly")
    found = json.loads(command("cache", "stats", "--json").stdout)
    counts = [found[part]["count"] for part in ("blobs", "entries", "runs", "kernels", "temporary")]
    assert counts == [2, 1, 1, 0, 0]
    assert (found["format"], found["bytes"], found["tags"]) == (1, store.stats().size, {"nightly": "run-1"})
    assert "of 1.0 GiB" in command("cache", "stats", TTCHOP_CACHE_MAX_SIZE="1G").stdout


def test_verify_exits_1_for_damage_and_then_finds_none(command, store):
    put(store, 0)
    put(store, 1)
    blob_path(store, 0).write_text("cut")
    assert "2 blobs, 2 entries, 0 runs and 0 tags: 2 damaged" in command("cache", "verify", code=1).stdout
    found = json.loads(command("cache", "verify", "--json").stdout)
    assert found == {"format": 1, "sound": True, "blobs": 1, "entries": 1, "runs": 0, "tags": 0, "damage": []}


def test_gc(command, store):
    put(store, 0)
    for number in range(1, 22):
        save(store, number)
    assert "not a size" in command("cache", "gc", "--max-size", "big", code=2).stderr
    assert "Removed 0 entries, 0 blobs" in command("cache", "gc").stdout
    done = json.loads(command("cache", "gc", "--max-size", "0", "--json").stdout)
    assert done["removed"] == {"entries": 1, "blobs": 2, "kernels": 0, "temporary": 0}
    assert done["runs_trimmed"] == ["run-1"]
    assert "Deleted 1 old run." in command("cache", "gc", "--forget-runs", "0").stdout
    assert hits(store, 1) == []


@pytest.mark.parametrize("verb", ["stats", "verify", "gc"])
def test_a_newer_format_is_refused(command, store, verb):
    put(store, 0)
    (store.root / "FORMAT").write_text("ttchop store 2\n")
    before = snapshot(store.root)
    assert "Upgrade ttchop" in command("cache", verb, code=3).stderr
    assert snapshot(store.root) == before


def test_push_and_fetch(command, store, new_store, tmp_path):
    run = run_of(failing())
    for name in run.blobs():
        store.put_blob(BLOBS[name])
    save_run(store, run, ["nightly"])
    assert "no shared cache" in command("cache", "push", code=2).stderr
    (tmp_path / "model.py").touch()
    (tmp_path / "ttchop.toml").write_text('remote_cache = "team"\n[models.net]\nmodel = "model.py"\n')
    assert "read-only" in command("cache", "push", code=2, TTCHOP_REMOTE_READ_ONLY="1").stderr
    assert "no such folder" in command("cache", "fetch", code=3).stderr
    assert "Did you mean nightly" in command("cache", "push", "nighty", code=2).stderr
    assert not (tmp_path / "team").exists()
    assert f"nightly -> {run.id}" in command("cache", "push", "latest").stdout

    on_laptop = ("--cache-dir", "laptop")
    assert "Its tags: nightly" in command("cache", "fetch", "weekly", *on_laptop, code=2).stderr
    done = json.loads(command("cache", "fetch", "--json", *on_laptop).stdout)
    shared = gate.run(store.load_run(run.id), BLOBS.get)
    assert (done["tags"], done["objects"]) == ({"nightly": run.id}, len(shared.blobs) + 1)
    assert new_store("laptop").load_run(run.id) == shared.data
