"""`ttchop build --ray`, set against a local build."""

import signal

import pytest

from tests.store.builds import Site, answer, ir_files, wait_for, warnings_in, work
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


def start_on_both_nodes(site, lab):
    """The build is held until both cards are open, so that the quicker one cannot do it all."""
    wait_for(lambda: not any(map(lab.actors, lab.nodes)))
    build = site.start("--ray", lab.address)
    wait_for(lambda: any(map(lab.actors, lab.nodes)))
    build.send_signal(signal.SIGSTOP)
    try:
        lab.wait_for_cards()
    finally:
        build.send_signal(signal.SIGCONT)
    return build


def test_the_findings_are_those_of_a_local_build_and_serve_the_next_one(local, lab, site):
    result = site.finish(start_on_both_nodes(site, lab))
    assert (answer(result), work(result)) == (answer(local.result), work(local.result))
    assert ir_files(site.out) == ir_files(local.out)
    assert not warnings_in(result["err"])
    assert work(site.build()) == (0, 0)


def test_a_node_that_is_killed_midway_changes_nothing(local, lab, site):
    build = start_on_both_nodes(site, lab)
    lab.freeze_in_a_job("two")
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
