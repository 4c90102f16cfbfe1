"""The shared cache under real builds: a nightly job that writes it, and a laptop that reads it."""

import os
import socket

import msgspec
import pytest

from tests.report.records import stablehlo
from tests.store.builds import Site, answer, ir_files, programs, warnings_in, work
from tests.workspace import GOOD, QUICK, Workspace
from ttchop.records.verdict import Verdict
from ttchop_cache import Store

pytestmark = pytest.mark.slow


def test_a_laptop_tests_no_op_again_writes_nothing_and_diffs_against_the_nightly(cold, shared, tmp_path):
    for name in ("nightly", "laptop"):
        (tmp_path / name).mkdir()
    nightly, laptop = Site(tmp_path / "nightly"), Site(tmp_path / "laptop")
    made = nightly.build("--remote-cache", shared.address, "--tag", "nightly")
    assert (answer(made), work(made)) == (answer(cold.result), work(cold.result))
    assert len(shared.names("entries/verdict")) == programs(made)
    written = {name: shared.read(name) for name in shared.names()}

    reader = ("--remote-cache", shared.address, "--remote-read-only")
    reused = laptop.build(*reader)
    assert (answer(reused), work(reused)) == (answer(made), (0, 0))
    assert ir_files(laptop.out) == ir_files(nightly.out)

    laptop.model(GOOD)
    fixed = laptop.build(*reader, "--tag", "fixed", code=0)
    assert fixed["work"]["ops_tested"]
    assert "no run, tag or folder" in laptop.ttchop("diff", "nightly", "latest", code=2).err
    diff = laptop.ttchop("diff", "nightly", "latest", "--json", "--remote-cache", shared.address).json()
    assert (diff["causes"], diff["regressed"]) == (["model"], [])
    assert [finding["torch_op"] for finding in diff["fixed"]] == ["aten::cummax"]
    assert laptop.ttchop("diff", "nightly", "latest", "--json").json() == diff  # now without the remote

    assert {name: shared.read(name) for name in shared.names()} == written
    assert not warnings_in(made["err"] + reused["err"] + fixed["err"])


@pytest.mark.parametrize("where", ["ttchop.toml", "environment"])
def test_the_remote_and_read_only_can_be_set_elsewhere(cold, warm, tmp_path, where):
    team = tmp_path / "team"
    team.mkdir()

    def set_up(read_only):
        if where == "environment":
            warm.env |= {"TTCHOP_REMOTE_CACHE": str(team), "TTCHOP_REMOTE_READ_ONLY": read_only}
        else:
            text = f'remote_cache = "team"\nremote_read_only = {read_only}\n[models.net]\nmodel = "{model}"\n'
            (tmp_path / "ttchop.toml").write_text(text)

    model, warm.path = cold.path / "model.py", tmp_path
    for read_only, runs in (("true", 0), ("false", 1)):
        set_up(read_only)
        warm.ttchop("build", model, *QUICK, code=1)
        assert len(list(team.glob("v1/runs/*"))) == runs


def test_a_dead_remote_costs_one_warning(cold, site, use_endpoint):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_endpoint(deaf.getsockname()[1])
        site.env = os.environ | {"TTCHOP_CACHE_DIR": str(site.store)}
        result = site.build("--remote-cache", "s3://team/ttchop", "--tag", "nightly")
    assert (answer(result), work(result)) == (answer(cold.result), work(cold.result))
    [warning] = warnings_in(result["err"])
    assert "s3://team/ttchop" in warning


def test_a_false_failure_is_mended_in_every_copy(tmp_path, never_too_slow):
    work, team = Workspace(tmp_path), tmp_path / "team"
    (work.path / "net.mlir").write_text(stablehlo("abs"))

    def build(store, *flags, code=0, remote=team):
        places = ("--cache-dir", tmp_path / store, "--remote-cache", remote, "--dir", store)
        return work.ttchop("build", "--ir", "net.mlir", *QUICK, *places, *flags, "--json", code=code)

    build("probe", remote="")
    (model,) = msgspec.json.decode((work.path / "probe/run.json").read_bytes())["models"]
    (key,) = model["analysis"]["tests"]
    crash = Verdict(stage="stablehlo", kind="crash", message="no")
    with Store(tmp_path / "faulty", str(team)) as store:
        store.put("verdict", key, msgspec.msgpack.encode(crash))
    build("colleague", code=1)

    (warning,) = warnings_in(build("reader", "--remote-read-only", "--retry-failed").err)
    assert "is read-only here" in warning
    assert len(build("nightly", "--recheck", code=3).json()["recheck"]["differences"]) == 1
    assert build("colleague").json()["work"]["ops_tested"] == 0
