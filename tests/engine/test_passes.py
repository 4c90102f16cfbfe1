"""Depth fit, the first pass of depth run, and what the memory account does to the findings."""

import json

import pytest
from msgspec.structs import replace

from tests.engine.scripted import NO_MEMORY, REFUSED, alone, at, found, graphs_holding, holding
from ttchop.engine.context.settings import Settings
from ttchop.errors import TargetError
from ttchop.records.memory import Memory
from ttchop.records.run import Unfinished
from ttchop.records.verdict import WHOLE_GRAPH, Verdict

WAVES = ("layers.0.wave", "layers.1.wave")
NO_KERNEL = Verdict(stage="compiled", kind="runtime_error", message="trisc1 build failed")
SMALL = Memory(
    dram_bytes=110, usable_bytes=100, weights_bytes=60, peak_bytes=70, bfloat16_bytes=35, op_bytes=9
)
TOO_LARGE = replace(NO_MEMORY, message="too large", memory=replace(SMALL, peak_bytes=101))
COMPILED = Verdict(stage="compiled", evidence="compiled", memory=SMALL)


def passes(script):
    return [(target, depth) for target, depth, _ in script.sent]


def interrupt(job):
    raise KeyboardInterrupt


def test_fit_has_its_own_evidence_and_spares_run_its_first_pass(tree):
    assert (tree.build(depth="fit").evidence, passes(tree)) == ("fits", [("mock", "fit")] * 7)
    assert (tree.build().evidence, passes(tree)) == ("ran", [("mock", "run")] * 7)


def test_run_does_all_of_fit_first_and_counts_each_program_once(tree):
    analysis = tree.build()
    assert passes(tree) == [("mock", "fit")] * 7 + [("mock", "run")] * 7
    assert (tree.work, tree.state.work.ops_reused, len(analysis.tests)) == ((True, 1, 7), 0, 7)


def test_a_failure_is_told_when_it_is_found_once_and_is_not_tested_again(tree):
    tree.rules = [holding("sine", NO_MEMORY)]
    assert found(tree.build()) == [("out_of_memory", "sine", *WAVES)]
    ((sent, text),) = tree.told
    assert text.startswith("out_of_memory: stablehlo.sine (aten::sin) alone, in layers.0.wave at ")
    assert sent == 6  # before the whole graph is started
    assert not [job for job in tree.jobs if job.depth == "run" and "stablehlo.sine" in job.text]


def test_the_op_log_has_one_line_for_each_program(tree):
    tree.rules = [alone("sine", REFUSED)]
    tree.build(Settings(log_ops=True))
    lines = [json.loads(line.partition(" ")[2]) for line in tree.log]
    logged = [(line["verdict"], line["options"].get("depth", "run")) for line in lines]
    assert logged == [("unsupported", "fit")] + [("ran", "run")] * 6


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_build_that_stops_among_the_kernels_is_whole_at_fits_and_goes_on(tree, interrupted):
    if interrupted:
        tree.rules = [at("run", lambda job: job.program.op == "stablehlo.sine" and interrupt(job))]
    else:
        tree.time_is_up = lambda: len(tree.jobs) == 9
    analysis = tree.build()
    assert (analysis.passed, analysis.evidence, analysis.finished) == (False, "fits", False)
    assert analysis.unfinished == Unfinished(interrupted, tested=2, left=5)
    tree.rules, tree.time_is_up = [], lambda: False
    assert (tree.build().evidence, passes(tree)) == ("ran", [("mock", "run")] * 5)


def test_an_interruption_in_the_first_pass_leaves_no_result(tree):
    tree.rules = [interrupt]
    with pytest.raises(KeyboardInterrupt):
        tree.build()


def test_a_kernel_that_failed_in_time_is_not_cleared_by_a_graph_that_only_fits(tree):
    tree.rules = [at("run", alone("tanh", NO_KERNEL))]
    tree.time_is_up = lambda: len(tree.jobs) == 9
    analysis = tree.build()
    assert (analysis.passed, found(analysis)) == (False, [("runtime_error", "tanh", "stem")])


def test_a_card_has_a_first_pass_on_its_mock_and_still_judges_everything_itself(tree):
    tree.rules = [at("fit", holding("exponential", NO_MEMORY))]
    analysis = tree.build(target="device", root_only=True)
    assert passes(tree) == [("mock", "fit")] * 7 + [("device", "run")] * 7
    assert (analysis.evidence, analysis.findings) == ("matched", ())
    assert "alone on the mock card" in tree.told[0][1]


def test_a_card_does_without_a_mock_that_does_not_open(tree, capsys):
    tree.rules = [at("fit", lambda job: TargetError("no descriptor"))]
    assert tree.build(target="device").evidence == "matched"
    assert capsys.readouterr().err == "Going on without a first pass on the mock card: no descriptor\n"


def test_fit_on_a_card_says_that_its_mock_judged(tree):
    toolchain = tree.build(target="device", depth="fit").toolchain
    assert (toolchain.target, toolchain.stands_for) == ("mock", "device")
    assert tree.build(depth="fit").toolchain.stands_for is None


def test_a_model_that_is_too_large_is_not_hidden_by_another_failure(tree):
    tree.rules = [graphs_holding("exponential", TOO_LARGE), holding("sine", NO_KERNEL)]
    assert found(tree.build()) == [
        ("runtime_error", "sine", *WAVES),
        ("out_of_memory", WHOLE_GRAPH, "full_model"),
    ]


@pytest.mark.parametrize(
    ("depth", "graph", "kind"),
    [
        ("compile", COMPILED, "isolated_only"),
        ("compile", TOO_LARGE, "out_of_memory"),
        ("fit", None, "isolated_only"),
        ("fit", replace(COMPILED, kind="inconclusive"), "out_of_memory"),
    ],
)
def test_an_op_that_is_too_large_alone_is_cleared_only_by_a_graph_that_got_as_far(tree, depth, graph, kind):
    tree.rules = [alone("sine", TOO_LARGE), graphs_holding("sine", graph)]
    assert found(tree.build(depth=depth))[0] == (kind, "sine", *WAVES)


def test_a_pass_on_an_op_of_the_community_build_says_so(tree):
    tree.rules = [alone("sine", replace(COMPILED, own_ops=("ttnn.mulhi",)))]
    assert (
        tree.build(depth="compile").notes[0].startswith("A pass rests on ttnn.mulhi, which only libtt has.")
    )
