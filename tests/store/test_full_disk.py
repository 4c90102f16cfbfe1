import contextlib
import itertools
import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gates import closed_gate, wait_for
from tests.store.builds import Site, answer
from tests.store.helpers import content, finish, has, hits, put, save, start, value, verdicts
from tests.workspace import ONE_AT_A_TIME, WITHOUT_RESIDENTS
from ttchop_cache import Store, StoreError

FULL = "the disk is full.*ttchop cache gc"


def write_past_a_file_size_limit(root):
    store = Store(root, warn=pytest.fail)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    large = content(9) * 10
    with pytest.raises(StoreError, match=FULL):
        store.put_blob(large)
    with pytest.raises(StoreError, match=FULL):
        store.put("test", "0", large)
    with pytest.raises(StoreError, match=FULL):
        store.save_run("large", os.urandom(200_000), [], "")


def test_a_write_that_does_not_fit_changes_nothing(store, warnings):
    put(store, 0)
    assert finish(start(write_past_a_file_size_limit, store.root)) == [0]
    assert has(store, 0)
    assert store.verify() == (1, 1, 0, 0, ())
    assert store.stats().temporary.items == 0
    assert not warnings


def fill_the_disk(disk):
    store = Store(f"{disk}/store", warn=pytest.fail)
    save(store, 0, "nightly")
    with pytest.raises(StoreError, match=FULL):
        for count in itertools.count():
            put(store, count)
    with contextlib.suppress(OSError):
        Path(disk, "rest").write_bytes(bytes(1 << 20))

    store = Store(store.root, warn=pytest.fail)
    with store.in_use():
        assert hits(store, count) == list(range(count))
        assert store.load_run("run-0") == value(0)
    for write in (
        lambda: store.put("test", "new", content(0)),
        lambda: save(store, 1),
        lambda: put(store, 999),
    ):
        with pytest.raises(StoreError, match=FULL):
            write()
    assert store.verify().damage == ()

    assert store.gc(300_000).entries > 0  # what the message says to do
    put(store, 999)
    assert has(store, 999)
    assert store.verify().damage == ()


def build_while_the_disk_fills(disk, moment):
    """Prints the answer of a build that comes after room was made."""
    home = Path(disk).parent
    site, store = Site(home), Store(f"{disk}/store")
    site.env["TTCHOP_CACHE_DIR"] = str(store.root)
    gate = closed_gate(site, after=3 if moment == "testing" else 0)
    with open(f"{disk}/rest", "wb", buffering=0) as rest, site.start(*ONE_AT_A_TIME) as build:

        def fill():
            for size in (1 << 20, 1 << 12):
                with contextlib.suppress(OSError):
                    while rest.write(bytes(size)):
                        pass

        if moment == "testing":
            gate.wait_until_holding()
            wait_for(lambda: verdicts(store))
        build.send_signal(signal.SIGSTOP)
        fill()
        before = verdicts(store)
        gate.open()
        build.send_signal(signal.SIGCONT)
        wait_for(lambda: fill() or build.poll() is not None)  # it takes what the build frees, too
        assert re.search("the disk is full|No space left", site.finish(build, code=3)["err"])
    assert verdicts(store) - before <= (moment == "testing")  # one may have been on its way in
    assert store.runs() == []
    assert not site.out.exists()
    os.unlink(f"{disk}/rest")
    assert store.verify().damage == ()
    print(json.dumps(answer(site.build())))


def build_with_no_room_to_start(disk):
    site = Site(Path(disk).parent)
    site.env["TTCHOP_CACHE_DIR"] = f"{disk}/store"
    site.env |= WITHOUT_RESIDENTS
    site.env.pop("TTCHOP_KERNEL_DIR", None)
    with site.start() as build:
        print(site.finish(build, code=3)["err"])


@pytest.fixture
def on_a_small_disk(tmp_path, pytestconfig):
    """Calls a function of this file with the folder of a disk that only its process sees."""
    disk = tmp_path / "disk"
    disk.mkdir()

    def call(size, function, *arguments):
        mount = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
        mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, disk]
        if subprocess.run(["env", *mounted, "true"], capture_output=True).returncode:
            pytest.skip("this machine lets no process mount a disk of its own")
        script = f"import sys, tests.store.test_full_disk as here; here.{function.__name__}(*sys.argv[1:])"
        command = [*mounted, sys.executable, "-c", script, disk, *arguments]
        return subprocess.run(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, check=True).stdout

    return call


@pytest.mark.slow
def test_on_a_full_disk_reads_work_and_gc_makes_room(on_a_small_disk):
    on_a_small_disk("1m", fill_the_disk)


@pytest.mark.slow
def test_a_disk_too_small_for_the_toolchain_is_named(on_a_small_disk):
    said = on_a_small_disk("20m", build_with_no_room_to_start).decode()
    assert re.search(r"has only .* of space left|the disk is full", said)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["start", "testing"])
def test_a_full_disk_ends_a_build_with_exit_3_and_is_no_verdict(on_a_small_disk, cold, moment):
    assert json.loads(on_a_small_disk("600m", build_while_the_disk_fills, moment)) == answer(cold.result)
