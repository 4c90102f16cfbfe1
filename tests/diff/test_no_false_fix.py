"""A fault that is still there is never called fixed, whatever the new run was asked or met on its way.

The real engine builds a recorded model, on a scripted toolchain.
"""

import pytest
from msgspec.structs import replace

from tests.diff.test_sorting import diff
from tests.engine.scripted import NO_MEMORY, REFUSED, UNDECIDED, WRONG, graphs_holding, holding
from tests.runs.samples import TICKET, retooled
from ttchop.records.export import ExportError
from ttchop.records.module_paths import ROOT
from ttchop.records.options import KnownFailure
from ttchop.records.run import Origin, Untested
from ttchop.records.verdict import WHOLE_GRAPH, Verdict
from ttchop.runs.known import match_known

CRASH = Verdict(stage="compiled", kind="crash", message="SIGSEGV")
HANG = Verdict(stage="compiled", kind="timeout", message="no answer")
WAVE = "layers.0.wave"


def where(holds, rule):
    return lambda job: rule(job) if holds(job) else None


def runs(job):
    return job.depth != "compile"


def builds_kernels(job):
    return job.depth == "run"


def compares(job):
    return job.tolerance is not None and job.tolerance.pcc > 0.9


def laid_to_sine(verdict):
    """A rule: the model's whole graph fails, and its first sine is blamed."""

    def rule(job):
        if job.program.op == WHOLE_GRAPH and "stablehlo.exponential" in job.text:
            lines = job.text.splitlines()
            line = next(number for number, text in enumerate(lines, 1) if "stablehlo.sine" in text)
            return replace(verdict, first_bad_line=line)
        return None

    return rule


FAULTS = {
    "refused": holding("sine", REFUSED),
    "no memory": where(runs, holding("sine", NO_MEMORY)),
    "no memory with kernels": where(builds_kernels, holding("sine", NO_MEMORY)),
    "a kernel crashes": where(builds_kernels, holding("sine", CRASH)),
    "wrong": where(compares, holding("sine", WRONG)),
    "a graph is refused": graphs_holding("sine", REFUSED),
    "the model is too large": where(runs, laid_to_sine(NO_MEMORY)),
    "the model is wrong": where(compares, laid_to_sine(WRONG)),
}
OPTIONS = [
    {"depth": "compile"},
    {"depth": "fit"},
    {"target": "mock"},
    {"target": "cpu"},
    {"pcc": 0.5},
    {"host_budget": 1},
    {"root_only": True},
    {"root_only": True, "depth": "compile"},
    {"module": "stem"},
    {"module": WAVE},
]
EARLIER_FAULTS = [
    holding("sine", replace(REFUSED, message="another error")),
    holding("exponential", replace(REFUSED, message="another error")),
    where(runs, holding("sine", UNDECIDED)),
    where(runs, holding("tanh", UNDECIDED)),
]


def build(script, *rules, **options):
    script.rules, script.plugin = list(rules), repr([id(rule) for rule in rules])
    return script.build(**{"target": "device", "shrink_budget": 0} | options)


def fail_export(script, failing, kind="trace_error"):
    """Makes the export of these modules fail in the first Wave."""

    def export(path):
        if path not in failing:
            return None
        call = next(call for call in script.recorded.capture.calls if call.path == path)
        exported = script.recorded.exports[call.key]
        steps = enumerate(exported.export.steps)
        step = next((number for number, one in steps if one.module == WAVE), 0)
        error = ExportError(failing[path], "", step, kind)
        return replace(
            exported, export=replace(exported.export, graphs=(), log=None, error=error, reads=None)
        )

    script.on_export = export
    script.edit(*(call.key for call in script.recorded.capture.calls))


def weaker_runs(script, fault):
    """Yields runs of a toolchain that has the fault, each with a name."""
    for options in OPTIONS:
        yield options, build(script, fault, **options)
    for number, earlier in enumerate(EARLIER_FAULTS):
        yield number, build(script, earlier, fault)
    for limit in (3, 10):
        script.time_is_up = lambda limit=limit: len(script.jobs) >= limit
        yield limit, build(script, fault, compile_options={"limit": str(limit)})
    script.time_is_up = lambda: False
    fail_export(script, {ROOT: "no trace"})
    yield "no export", build(script, fault)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_is_still_there_is_never_fixed_and_its_entry_never_passes(tree, fault):
    olds = [build(tree, FAULTS[fault], root_only=root_only) for root_only in (False, True)]
    mended = [build(tree, root_only=root_only) for root_only in (False, True)]
    (finding,) = olds[0].findings
    entries = [
        KnownFailure(ticket=TICKET, kind=kind, op=op, module=module)
        for kind in (finding.kind, None)
        for op in (finding.op.rpartition(".")[2], None)
        for module in (finding.modules[0], None)
    ]
    for old, new in zip(olds, mended, strict=True):
        assert len(diff(old, new)["fixed"]) == 1
    assert {known.state for known in match_known(olds[0], entries)} == {"fails"}
    assert {known.state for known in match_known(mended[0], entries)} == {"passes"}
    for name, new in weaker_runs(tree, FAULTS[fault]):
        assert [diff(old, new)["fixed"] for old in olds] == [[], []], name
        if name != {"pcc": 0.5} and fault != "no memory with kernels":  # an entry tells neither of these
            assert "passes" not in {known.state for known in match_known(new, entries)}, name


def reasons(old, new):
    found = diff(old, new)
    return [one["reason"] for one in found["untested"] if one["finding"]] + ["fixed"] * len(found["fixed"])


def test_a_fix_counts_in_a_module_that_fails_for_another_op(tree):
    other = holding("cosine", replace(REFUSED, message="another error"))
    assert reasons(build(tree, FAULTS["refused"], other), build(tree, other)) == ["fixed"]


def test_an_export_that_stops_earlier_fixes_no_error_that_only_it_showed(tree):
    fail_export(tree, {ROOT: "no trace"})
    old = build(tree)
    (finding,) = old.findings
    assert finding.modules == (WAVE,)
    earlier = replace(finding, id="earlier", torch_op=None, modules=("stem",), origins=(Origin("stem"),))
    assert reasons(old, replace(old, findings=(earlier,))) == [f"the export of {ROOT} fails"]


def test_a_longer_time_limit_fixes_no_timeout(tree):
    old = build(tree, holding("sine", HANG), timeout=5.0)
    assert reasons(old, build(tree)) == ["the time limit is longer"]
    assert reasons(old, build(tree, timeout=5.0)) == ["fixed"]
    mended = [build(tree, depth="compile", export_timeout=limit) for limit in (300.0, 900.0)]
    fail_export(tree, {ROOT: "too slow"}, "timeout")
    old = build(tree)
    assert [reasons(old, new) for new in mended] == [["fixed"], ["the time limit is longer"]]


@pytest.mark.parametrize(
    ("fault", "target", "outcome"),
    [
        ("refused", "mock", "fixed"),
        ("a kernel crashes", "mock", "the mock card executes no kernels"),
        ("a kernel crashes", "sim", "it failed on a card, and no card was used"),
        ("wrong", "sim", "it failed on a card, and no card was used"),
    ],
)
def test_only_a_card_speaks_for_what_a_card_executed(tree, fault, target, outcome):
    assert reasons(build(tree, FAULTS[fault]), build(tree, target=target)) == [outcome]


def test_another_chip_or_a_dtype_with_another_tolerance_fixes_nothing(tree):
    other_chip = retooled(build(tree), arch="wormhole")
    assert reasons(build(tree, FAULTS["refused"]), other_chip) == ["the chip was wormhole, not blackhole"]
    assert reasons(build(tree, FAULTS["wrong"]), build(tree, dtype="bfloat16")) == ["the tolerance is looser"]


def without_sine(analysis):
    """The same run, had its graphs held no sine."""
    tests = {key: test for key, test in analysis.tests.items() if test.program.op != "stablehlo.sine"}

    def graphs(unit):
        return [replace(one, ops=[use for use in one.ops if use.test in tests]) for one in unit.graphs]

    return replace(
        analysis, tests=tests, units=[replace(unit, graphs=graphs(unit)) for unit in analysis.units]
    )


def test_an_op_that_another_way_of_exporting_leaves_out_is_not_fixed(tree):
    old, mended = build(tree, FAULTS["refused"]), build(tree)
    trained = replace(old, options=replace(old.options, backward=True))
    cases = [
        (old, retooled(mended, front_end="tt"), "the front end was tt, not dynamo"),
        (
            old,
            replace(mended, weightless=True),
            "it was built without weights, so it may have taken other branches",
        ),
        (trained, mended, "without --backward the forward graph differs too"),
    ]
    for before, after, reason in cases:
        assert reasons(before, without_sine(after)) == [reason]
        assert reasons(before, after) == ["fixed"]  # the very same program passes
    assert reasons(old, without_sine(mended)) == ["fixed"]


def test_an_op_that_is_listed_as_untested_is_not_fixed(tree):
    def leaving_out(analysis, torch_op, module=WAVE):
        return replace(analysis, untested=(Untested(module, torch_op, None, "it reaches no graph"),))

    old, new = build(tree, FAULTS["refused"]), without_sine(build(tree))
    for module in (WAVE, ROOT):  # it may have moved
        assert (
            reasons(old, leaving_out(new, "aten::sin", module))[0]
            == "aten::sin is untested: it reaches no graph"
        )
    assert reasons(old, leaving_out(new, "aten::tan")) == ["fixed"]
    for op in ("aten::sin", "sin", "stablehlo.sine", None):
        entries = [KnownFailure(ticket=TICKET, kind="unsupported", op=op)]
        states = [match_known(one, entries)[0].state for one in (new, leaving_out(new, "aten::sin"))]
        assert states == ["passes", "not_tested"]


def test_an_entry_without_a_kind_passes_at_any_depth_once_its_op_is_gone(tree):
    entries = [KnownFailure(ticket=TICKET, op="sine")]
    compiled = build(tree, target="mock", depth="compile")
    (known,) = match_known(compiled, entries)
    assert (known.state, known.note) == (
        "not_tested",
        "it was only compiled, and without a kind it may be for wrong numbers",
    )
    assert match_known(without_sine(compiled), entries)[0].state == "passes"
