"""tests/formats/store-1 is a store and a shared cache as format 1 wrote them. Never make it again."""

import shutil
from pathlib import Path

import pytest

from tests.store.helpers import has, put
from ttchop_cache import digest, key_of

SAMPLE = Path(__file__).parents[1] / "formats/store-1"
FIRST, SECOND = "20260210-130307-1a2b3c", "20260211-130307-4d5e6f"


@pytest.mark.parametrize("name", ["local", "empty"], ids=["store", "shared cache"])
def test_format_1_opens_whole(new_store, tmp_path, warnings, name):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    store = new_store(name, None if name == "local" else tmp_path / "shared")
    if store.remote:
        store.fetch()
    assert store.get("verdict", key_of({"op": "abs", "target": "mock"})) == b'{"passed":true}'
    assert store.get("file", "any text") == (None if store.remote else b"\0private\n")
    assert store.tags() == {"v1.0+rc": FIRST, "nightly": SECOND}
    assert [(run.id, run.label) for run in store.runs()] == [(FIRST, "first label"), (SECOND, "second label")]
    assert [store.load_run(FIRST), store.load_run(SECOND)] == [b"first run", b"second run"]
    assert store.verify() == (2, 1 if store.remote else 2, 2, 2, ())

    store.gc(0)
    assert all(store.get_blob(digest(data)) == data for data in (b"module {}\n", b"a log\n"))
    put(store, 0)
    assert has(store, 0)
    assert not warnings
