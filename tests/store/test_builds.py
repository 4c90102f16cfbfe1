"""The store under real builds: side by side, collected, killed and damaged."""

import os

import pytest

from tests.gates import closed_gate, wait_for
from tests.store.builds import answer, ir_files, programs, warnings_in, work
from tests.store.helpers import age, database, hits, put, snapshot, verdicts
from tests.workspace import ONE_AT_A_TIME

pytestmark = pytest.mark.slow


def test_the_cold_build_does_everything_and_the_next_nothing(cold, warm, store):
    [finding] = cold.result["findings"]
    assert (finding["kind"], finding["torch_op"]) == ("unsupported", "aten::cummax")
    assert work(cold.result) == (3, verdicts(store))
    again = warm.build()
    assert (answer(again), work(again), again["work"]["captured"]) == (answer(cold.result), (0, 0), False)


def test_two_builds_at_once(cold, site, store):
    other = site.out.with_name("other")
    first_gate = closed_gate(site, after=0, name="first-gate")
    with site.start() as first:
        second_gate = closed_gate(site, after=0, name="second-gate")
        with site.start("--dir", other) as second:
            first_gate.wait_until_holding()
            second_gate.wait_until_holding()
            first_gate.open()
            second_gate.open()
            results = [site.finish(first), site.finish(second)]
    for result, folder in zip(results, (site.out, other), strict=True):
        assert result["work"]["captured"]  # neither began after the other's end
        assert (answer(result), programs(result)) == (answer(cold.result), programs(cold.result))
        assert ir_files(folder) == ir_files(cold.out)
        assert not warnings_in(result["err"])
    assert {run.id for run in store.runs()} == {result["run"] for result in results}
    assert verdicts(store) == programs(cold.result)
    assert store.verify().damage == ()
    assert store.stats().temporary.items == 0
    assert work(site.build()) == (0, 0)


def test_gc_during_a_build_takes_all_but_what_the_build_needs(cold, site, store, command):
    put(store, 0)
    gate = closed_gate(site, after=3)
    with site.start(*ONE_AT_A_TIME) as build:
        gate.wait_until_holding()
        wait_for(lambda: verdicts(store))
        command("cache", "gc", "--max-size", "0")
        assert build.poll() is None
        assert hits(store, 1) == []
        gate.open()
        while build.poll() is None:
            command("cache", "gc", "--max-size", "0")
        result = site.finish(build)
    assert (answer(result), work(result)) == (answer(cold.result), work(cold.result))
    assert ir_files(site.out) == ir_files(cold.out)
    command("cache", "verify")


def test_a_build_keeps_the_size_limit(cold, warm, store):
    for number in range(50):
        put(store, number)
    age(store)
    del warm.env["TTCHOP_KERNEL_DIR"]  # or the other tests' kernels would go too
    warm.env["TTCHOP_CACHE_MAX_SIZE"] = "100K"
    assert work(warm.build()) == (0, 0)
    assert hits(store, 50) == []
    warm.ttchop("report", "first", "--dir", warm.out.with_name("first"))
    assert ir_files(warm.out.with_name("first")) == ir_files(cold.out)


def test_a_killed_build_resumes_where_it_stopped(cold, site, store):
    gate = closed_gate(site, after=5)
    with site.start(*ONE_AT_A_TIME) as build:
        gate.wait_until_holding()
        wait_for(lambda: verdicts(store) >= 3)
        build.kill()
        build.wait()
    gate.open()
    kept = verdicts(store)
    assert 3 <= kept < programs(cold.result)
    result = site.build()
    assert answer(result) == answer(cold.result)
    assert (result["work"]["ops_reused"], programs(result)) == (kept, programs(cold.result))
    assert result["work"]["modules_reused"]
    assert store.stats().temporary.items == 0


def test_a_build_heals_truncated_and_deleted_blobs(cold, warm, store):
    for number, path in enumerate(sorted(store.root.glob("blobs/*/*"))):
        if number % 2:
            path.unlink()
        else:
            os.truncate(path, path.stat().st_size // 2)
    result = warm.build()
    assert (answer(result), work(result)) == (answer(cold.result), work(cold.result))
    assert ir_files(warm.out) == ir_files(cold.out)
    assert work(warm.build()) == (0, 0)
    assert warm.ttchop("diff", "first", "latest", "--json").json()["causes"] == []


def test_a_build_heals_a_ruined_index_and_saved_runs_survive(cold, warm, store):
    database(store).write_bytes(b"no database" * 1000)
    result = warm.build()
    assert (answer(result), work(result)) == (answer(cold.result), work(cold.result))
    [warning] = warnings_in(result["err"])
    assert "index" in warning
    assert work(warm.build()) == (0, 0)
    warm.ttchop("report", "first", "--dir", warm.out.with_name("first"))
    assert ir_files(warm.out.with_name("first")) == ir_files(cold.out)
    warm.ttchop("cache", "verify")


def test_a_store_of_a_newer_format_is_refused_unchanged(warm):
    (warm.store / "FORMAT").write_text("ttchop store 2\n")
    before = snapshot(warm.store)
    assert "Upgrade ttchop" in warm.build(code=3)["err"]
    for command in (["runs"], ["diff", "first", "latest"], ["report", "first", "--dir", warm.out]):
        assert "Upgrade ttchop" in warm.ttchop(*command, code=3).err
    assert snapshot(warm.store) == before
    assert not warm.out.exists()
