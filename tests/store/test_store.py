import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ttchop_cache
from tests.store.helpers import age, content, has, hits, put, save, snapshot, sql, value
from ttchop.config.store import open_store
from ttchop.errors import InputError
from ttchop_cache import Store, StoreError, digest, digest_file, format_size, key_of, layout, parse_size


def test_public_names():
    assert ttchop_cache.__all__ == [
        "DEFAULT_MAX_SIZE",
        "RunInfo",
        "Store",
        "StoreError",
        "digest",
        "digest_file",
        "format_size",
        "key_of",
        "parse_size",
    ]


def test_a_file_has_the_digest_of_its_bytes(tmp_path):
    data = content(0) * 30
    (tmp_path / "file").write_bytes(data)
    assert digest_file(tmp_path / "file") == digest(data)
    assert digest(b"") == "99aa06d3014798d86001c324468d497f"  # xxh3-128's published value


PARTS = st.dictionaries(st.text("ab\0\ud800", max_size=2), st.text("ab\0\ud800", max_size=2), max_size=2)


@settings(derandomize=True, database=None, deadline=None, max_examples=20)
@given(st.lists(PARTS, min_size=5, max_size=10))
def test_keys_are_equal_only_for_equal_parts(many):
    many += [dict(reversed(parts.items())) for parts in many]
    many += [{"a": "b"}, {"ab": ""}, {"": "ab"}, {"a": "", "b": ""}]
    assert len({key_of(parts) for parts in many}) == len({frozenset(parts.items()) for parts in many})


def test_an_entry_is_found_by_kind_and_key_and_can_be_replaced(store, new_store):
    assert store.get("a", "key") is None
    store.put("a", "key", b"old")
    store.put("b", "key", b"")
    store.put("a", "key", b"new")
    other = new_store()
    assert [other.get(kind, "key") for kind in "abc"] == [b"new", b"", None]


@pytest.mark.parametrize("key", ["", "../../outside", "a\nb c", "\ud800", "x" * 5000], ids=range(5))
def test_any_text_is_a_key(store, key):
    store.put("test", key, b"\n\0\xff")
    assert store.get("test", key) == b"\n\0\xff"


def test_names_that_would_be_paths_are_refused(store):
    with pytest.raises(ValueError, match="not a kind"):
        store.put("../a", "key", b"")
    with pytest.raises(ValueError, match="not a digest"):
        store.put("a", "key", b"", ["../FORMAT"])
    with pytest.raises(StoreError, match="not a run id"):
        store.save_run("../run", b"", [], "")
    with pytest.raises(StoreError, match="cannot name"), store.kernels("../kernels"):
        pass
    assert store.get_blob("../FORMAT") is None
    assert store.load_run("../FORMAT") is None


def test_equal_content_is_stored_once(store):
    assert store.put_blob(b"same") == store.put_blob(b"same") == digest(b"same")
    assert store.stats().blobs.items == 1


def test_an_entry_without_its_blob_is_a_miss(store):
    store.put("test", "0", value(0), [digest(content(0))])
    assert not has(store, 0)


def test_runs_are_listed_oldest_first_and_never_change(store):
    for number in (2, 0, 1, 2):
        save(store, number)
    assert [(run.id, run.label) for run in store.runs()] == [(f"run-{n}", f"label {n}") for n in (2, 0, 1)]
    with pytest.raises(StoreError, match="never changes"):
        store.save_run("run-0", b"other", [], "")
    assert store.load_run("run-0") == value(0)
    assert store.load_run("run-9") is None


@pytest.mark.parametrize("tag", ["nightly", "..", "../up", "a b/ü", "=41%41~"])
def test_a_tag_moves_and_stays_in_its_folder(store, tag):
    save(store, 0, tag)
    save(store, 1, tag)
    assert store.tags() == {tag: "run-1"}
    assert len(os.listdir(store.root / "tags")) == 1


def test_a_tag_needs_a_run_and_a_name(store):
    with pytest.raises(StoreError, match="no sound run"):
        store.set_tag("nightly", "run-0")
    with pytest.raises(StoreError, match="empty or too long"):
        save(store, 0, "x" * 300)
    assert store.tags() == {}


def test_only_its_owner_can_open_a_store(store):
    assert store.root.stat().st_mode & 0o777 == 0o700


def test_a_copy_of_a_store_works_also_over_another(store, new_store, tmp_path, warnings):
    put(store, 0)
    shutil.copytree(store.root, tmp_path / "copy #1?")
    assert has(new_store("copy #1?"), 0)
    put(new_store("other"), 0)
    shutil.copytree(store.root, tmp_path / "other", dirs_exist_ok=True)
    put(merged := new_store("other"), 1)
    assert hits(merged, 2) == [0, 1]
    assert len(os.listdir(merged.root / "index")) == 1
    assert not warnings


def test_a_newer_format_is_refused_and_nothing_changes(store):
    put(store, 0)
    (store.root / "FORMAT").write_text("ttchop store 2\nanything\n")
    before = snapshot(store.root)
    with pytest.raises(StoreError, match=r"has format 2, and this ttchop reads format 1\. Upgrade"):
        Store(store.root)
    assert snapshot(store.root) == before


def test_a_hit_writes_its_time_only_now_and_then(store):
    put(store, 0)
    before = snapshot(store.root)
    assert has(store, 0)
    assert snapshot(store.root) == before
    [(written,)] = sql(store, "SELECT access_time FROM Cache")
    age(store)
    assert has(store, 0)
    assert sql(store, "SELECT access_time > ? FROM Cache", written) == [(1,)]


NO_CHANGE_BUILD = """
import os, sys
from ttchop_cache import Store
listed = set()
sys.addaudithook(lambda event, args: event in ("os.listdir", "os.scandir") and listed.add(str(args[0])))
with Store(sys.argv[1]) as store, store.in_use():
    assert store.get("test", "0")
    store.save_run("again", b"", [], "")
    store.maybe_gc()
print(*sorted(os.path.relpath(path, sys.argv[1]) for path in listed if path.startswith(sys.argv[1])))
print(*sorted({"diskcache", "obstore", "ttchop_cache.collect", "ttchop_cache.remote"} & set(sys.modules)))
"""


def test_a_build_that_changes_nothing_walks_nothing_and_loads_little(store):
    put(store, 0)
    save(store, 0)
    age(store)
    assert subprocess.check_output([sys.executable, "-c", NO_CHANGE_BUILD, store.root]) == b"index\n\n"


def test_a_network_folder_is_found_by_its_mount():
    mounts = "/dev/a / ext4 rw 0 0\nhost:/h /home\\040dirs nfs4 rw 0 0\n/dev/b /home\\040dirs/me xfs rw 0 0\n"
    paths = ("/home dirs/you/cache", "/home dirs/me/cache", "/home dirs2")
    assert [layout.file_system(path, mounts) for path in paths] == ["nfs4", "xfs", "ext4"]


def test_a_store_on_a_network_folder_warns(new_store, warnings, monkeypatch):
    monkeypatch.setattr(layout, "file_system", lambda *_: "nfs4")
    new_store()
    assert ["network file system (nfs4)" in warning for warning in warnings] == [True]


def test_sizes():
    sizes = [parse_size(text) for text in ("0", "12B", "1k", "500M", "1.5GiB", " 2 TB")]
    assert sizes == [0, 12, 1024, 500 << 20, 3 << 29, 2 << 40]
    assert [format_size(size) for size in sizes[:5]] == ["0 B", "12 B", "1.0 KiB", "500.0 MiB", "1.5 GiB"]
    for text in ("", "-1", "M", "1e9", "1 parsec", "nan"):
        with pytest.raises(ValueError, match="not a size"):
            parse_size(text)


@pytest.fixture
def settings_of(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("TTCHOP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)

    def opened(*args, **variables):
        for name, text in variables.items():
            monkeypatch.setenv(name, str(text))
        with open_store(*args) as store:
            return store

    return opened


def test_the_flag_wins_over_the_environment_and_that_over_the_default(settings_of, tmp_path):
    assert settings_of().root == tmp_path / ".cache/ttchop"
    assert settings_of(XDG_CACHE_HOME=tmp_path / "xdg").root == tmp_path / "xdg/ttchop"
    assert settings_of(TTCHOP_CACHE_DIR="~/set").root == tmp_path / "set"
    assert settings_of(tmp_path / "flag").root == tmp_path / "flag"
    assert settings_of(TTCHOP_REMOTE_CACHE="~/team").remote == str(tmp_path / "team")
    assert settings_of(None, f"file://{tmp_path}/my%20team").remote == str(tmp_path / "my team")
    assert settings_of(None, "").remote is None
    assert settings_of(TTCHOP_REMOTE_READ_ONLY="1").read_only
    assert settings_of(TTCHOP_CACHE_MAX_SIZE="1M").max_size == 1 << 20


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("TTCHOP_REMOTE_READ_ONLY", "ture", "set it to 1 or 0"),
        ("TTCHOP_CACHE_MAX_SIZE", "big", "not a size"),
        ("TTCHOP_CACHE_DIR", __file__, "not a folder"),
        ("TTCHOP_REMOTE_CACHE", "nfs://me:secret@/x?key=secret", "^nfs:///x is not a shared cache"),
    ],
    ids=range(4),
)
def test_a_bad_setting_is_an_input_error(settings_of, name, text, message):
    with pytest.raises(InputError, match=message):
        settings_of(**{name: text})
