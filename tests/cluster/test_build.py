"""`ttchop build --ray`, set against a local build."""

import contextlib

import pytest

from tests.engine.test_machines import MLP
from tests.store.builds import Site, answer, ir_files, warnings_in, work
from tests.store.helpers import verdicts
from ttchop.targets.resolve import has_card

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("local"))
    site.result = site.build()
    assert [finding["torch_op"] for finding in site.result["findings"]] == ["aten::cummax"]
    return site


@pytest.fixture
def site(lab, tmp_path):
    return Site(tmp_path)


@contextlib.contextmanager
def started_on_both_nodes(site, lab):
    """Yields a build of which each node holds a job, so that the quicker node cannot do it all."""
    with contextlib.ExitStack() as stack:
        with lab.both_hold_a_job():
            build = stack.enter_context(site.start("--ray", lab.address))
        yield build


def test_the_findings_are_those_of_a_local_build_and_serve_the_next_one(local, lab, site):
    with started_on_both_nodes(site, lab) as build:
        lab.gates["one"].open()
        lab.gates["two"].open()
        result = site.finish(build)
    assert (answer(result), work(result)) == (answer(local.result), work(local.result))
    assert ir_files(site.out) == ir_files(local.out)
    assert not warnings_in(result["err"])
    assert work(site.build()) == (0, 0)


def test_a_node_that_is_killed_midway_changes_nothing(local, lab, site):
    with started_on_both_nodes(site, lab) as build:
        lab.gates["one"].open()
        lab.kill("two")
        result = site.finish(build)
    assert (answer(result), work(result)) == (answer(local.result), work(local.result))
    [warning] = warnings_in(result["err"])
    assert warning.startswith("warning: a card of node two was lost: ")


def test_a_toolchain_that_no_node_has_is_exit_3_and_no_run(lab, site, store):
    site.env["TT_METAL_WATCHER"] = "1"
    error = site.build("--ray", lab.address, code=3)["err"].partition("error: ")[2]
    for name in lab.nodes:
        assert f"node {name} is refused: its toolchain differs: $TT_METAL_WATCHER is absent there" in error
    assert (verdicts(store), store.runs()) == (0, [])


@pytest.mark.skipif(has_card(), reason="needs a machine without a card")
def test_it_is_the_nodes_that_are_asked_for_a_card(lab, site):
    error = site.build("--ray", lab.address, "--target", "device", code=3)["err"]
    assert "the Ray cluster has no card to use:\n  node one: there is no card" in error


def test_the_nodes_skip_their_kernels_at_depth_fit(local, lab, site):
    result = site.build("--ray", lab.address, "--depth", "fit")
    assert (result["evidence"], result["modules"]) == ("fits", local.result["modules"])
    assert "cannot skip" not in result["err"]


def test_a_node_tests_a_sharded_model_on_the_machine_that_was_asked_for(lab, site):
    (site.path / "model.py").write_text(MLP)
    for gate in lab.gates.values():
        gate.open()
    result = site.build("--ray", lab.address, "--machine", "qb2-blackhole", code=0)
    assert (work(result), result["memory"]["weights_bytes"]) == ((1, 1), 2 * 64 * 64 + 2 * 64 * 256)
    assert work(site.build("--machine", "qb2-blackhole", code=0)) == (0, 0)
