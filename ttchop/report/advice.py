"""Says what a finding means and what to try. It is worked out as a report is written, and never stored."""

import re
from collections.abc import Container
from typing import NamedTuple

from ttchop.records.kinds import Kind
from ttchop.records.memory import of_several
from ttchop.records.run import Analysis, Finding
from ttchop.records.verdict import WHOLE_GRAPH, Test
from ttchop.report.fitting import ways_to_fit
from ttchop.report.owners import Owner, is_padding, owner_of, tracker
from ttchop.report.resharding import one_chip_step, sharding_hint
from ttchop.report.runtimes import INSTALL_STEP, needs_wheel
from ttchop.report.workarounds import ShownWorkaround, shown_workaround, why_none
from ttchop.workarounds.candidates import candidates, particular_candidates
from ttchop.workarounds.methods import summary_of


class Hint(NamedTuple):
    """What one sort of finding means, and what to try."""

    meaning: str
    step: str
    of_sharding: bool = False  # no workaround changes a sharding


class Advice(NamedTuple):
    """All the advice on one finding."""

    meaning: str
    steps: tuple[str, ...]
    owner: Owner
    address: str | None  # where to report it, unless it has a ticket or is no failure of the toolchain
    workaround: ShownWorkaround | None

    @property
    def filing(self) -> str:
        owner = "the model" if self.owner == "model" else self.owner
        return f"Owner: {owner}." + (f" Report it at {self.address}" if self.address else "")

    @property
    def text(self) -> str:
        return " ".join([self.meaning, *self.steps, self.filing])


_BY_KIND: dict[Kind, Hint] = {
    "unsupported": Hint(
        "The compiler cannot lower this op in this form.",
        "Write the line with other ops, or in another dtype.",
    ),
    "runtime_error": Hint(
        "It compiles, but the TTNN op that it becomes refuses these shapes, dtypes or layouts.",
        "Change the operand that the message names, or write the line with other ops.",
    ),
    "out_of_memory": Hint(
        "The runtime found no room in DRAM for a buffer that this needs.",
        "Give the op smaller operands, by a smaller batch or in chunks.",
    ),
    "crash": Hint(
        "The toolchain died on this, which is its fault whatever the input.",
        "Write the line with other ops, or try another --option optimization_level.",
    ),
    "timeout": Hint(
        "There was no answer within the time limit, so it is either slow or hung.",
        "Build again with a larger --timeout to tell which.",
    ),
    "mismatch": Hint(
        "It runs, and its numbers differ from the reference by more than the tolerance.",
        "Compute it in a wider dtype, or try --option math_fidelity=hifi4 --option fp32_dest_acc_en=true.",
    ),
    "cpu_fallback": Hint(
        "torch-xla has no lowering for this op, so its operands go to the host and back on every call.",
        "Write the line with other ops, or accept the cost with --allow-fallback.",
    ),
    "trace_error": Hint(
        "It runs on the CPU, but cannot be traced for the device, so what follows it is not tested.",
        "Write the line with plain tensor ops, or move it out of the forward pass.",
    ),
    "inconclusive": Hint(
        "This target gave no verdict on it, so there is nothing to report.", "Test it on a card."
    ),
    "isolated_only": Hint(
        "The op fails alone. The graph around it gets past that point, and does not show what became of it.",
        "Expect the failure if its neighbours, its shapes or its values change.",
    ),
}
_LOWERED_AWAY = Hint(
    "The op fails alone, and the lowered graph around it has no op of its own for it: it is fused or folded.",
    "It needs no change, unless an edit takes its neighbours away.",
)
_STILL_THERE = Hint(
    "The op fails alone, and is still in the lowered graph around it, which gets past that point.",
    _BY_KIND["isolated_only"].step,
)
_STILL_WRONG = Hint(
    "The op gives wrong numbers on seeded values, and is still in the lowered graph around it. That graph"
    " matches on the inputs that were tested, and may not on others.",
    "Test the model on inputs like those that it will get, or write the line with other ops.",
)
_STILL_SLOW = Hint(
    "The op took too long alone, and is still in the lowered graph around it, which has a longer time limit.",
    "Expect the model to be slow here, or write the line with other ops.",
)
# By words of the toolchain's own message. The first that matches counts.
_BY_MESSAGE = {
    r"not linked in this libtt build": Hint(
        "The community plugin was built without this op, which says nothing about Tenstorrent's.",
        "Build with Tenstorrent's own plugin.",
    ),
    r"could not find dylib": Hint(
        "The community plugin cannot compute constants on the host, which says nothing about Tenstorrent's.",
        "Leave out --option enable_const_eval_on_cpu=true, or build with Tenstorrent's own plugin.",
    ),
    r"libtt has no rule for splitting": Hint(
        "The community plugin cannot shard this op, which says nothing about Tenstorrent's.",
        "Write the line with PyTorch's own ops, or build with Tenstorrent's own plugin.",
    ),
    r"mock card crashes on a traced": Hint(
        "It compiles and its memory is counted, but the mock card cannot capture a trace.",
        "Test it on a card, or build without the compile option enable_trace.",
    ),
    r"host budget": Hint(
        "It compiles, but running it would take more of this machine's memory than is allowed.",
        "Raise --host-budget, or use smaller inputs.",
    ),
    r"^the export gave no answer": Hint(
        "Tracing it took longer than the time limit, as a long loop in Python can.",
        "Build again with a larger --export-timeout, or shorten the loop.",
    ),
    r"static shape|dynamic (dimension|size|shape)": Hint(
        "A size here depends on a tensor's values, and the device needs every size in advance.",
        "Keep the full size and use torch.where with a mask, in place of selecting elements.",
    ),
    r"\bL1\b|circular buffers": Hint(
        "The op's buffers do not fit the L1 memory of one core, however much DRAM is free.",
        "Give it fewer channels or a smaller window at a time, or use bfloat16.",
    ),
    r"invalid type: 'torch\.xla": Hint(
        "On the device, the name of a tensor's type is not one that Tensor.type takes.",
        "Write x.to(other.dtype) in place of x.type(other.type()).",
    ),
    r"\bndarray\b|\bnumpy\b": Hint(
        "torch.compile traces NumPy calls too, and fails on this one.",
        "Use math or torch here, or work the value out in __init__.",
    ),
}
_UNREADABLE_IR = Hint(
    "This file is not IR that ttchop can read.", "Check that it is whole, and is StableHLO."
)
_EXPORT_DIFFERS = Hint(
    "The exported graph differs from PyTorch on the CPU, before any of Tenstorrent's code runs.",
    "Write the line with other ops, or compute it in float32.",
)
_PADDED = Hint(
    "The device pads the last two axes of a tensor to 32 each, which makes this one too large for the chip.",
    "Order the axes so that the last two are wide.",
)
_LARGE_TENSOR = Hint(
    "One op's tensors alone are more than the chip's DRAM.",
    "Compute the result in parts, so that the whole tensor never exists, or use smaller inputs.",
)
_LARGE_GRAPH = "The weights and activations together are more than the chip's DRAM."
_CROWDED = "Its tensors nearly fill the chip's DRAM, and no gap between them is large enough for the next."
_LARGE_GRAPHS = "Each graph fits alone, but the weights of all stay on the chip, and are more than its DRAM."
_OF_EACH_CHIP = "These are the figures of each chip, once the model is sharded."
_ON_WEIGHTS_ALONE = (
    "Its operands are all weights or constants. libtt computes such an op on the chip, and Tenstorrent's"
    " plugin does so once on the host, so it may not fail there."
)
_LIBTT = re.compile(r"community build|libtt\.so")  # in a plugin's label
_IN_FLOAT32 = "The model is in float32, and tt-xla's own tests use bfloat16: try --dtype bfloat16."
_BY_THE_WHEEL = "Tenstorrent's ttnn wheel judged it, in place of the plugin's own runtime."
_ONLY_TOGETHER = "Its ops pass one by one, so the fault is in how they are combined."


def advice_on(finding: Finding, analysis: Analysis, tickets: Container[str] = ()) -> Advice:
    """Returns the advice on a finding. `tickets` has the ids of the known failures.

    `analysis` must hold the finding's tests, as `Analysis.with_hidden` does.
    """
    owner = owner_of(finding, analysis)
    hint = _hint(finding, analysis, owner)
    workaround = shown_workaround(finding, analysis)
    meaning = hint.meaning
    if finding.fails and owner != "model" and _ops_pass_alone(finding, analysis):
        meaning += f" {_ONLY_TOGETHER}"
    if _libtt_may_be_the_cause(finding, analysis):
        meaning += f" {_ON_WEIGHTS_ALONE}"
    if (test := analysis.first_test(finding)) and test.verdict.wheel:
        meaning += f" {_BY_THE_WHEEL}"
    if finding.behind:
        meaning += f" It was hidden behind {', '.join(finding.behind)}, and shows only with workarounds."
    steps = [] if workaround and workaround.verified else _steps(finding, analysis, hint)
    address = tracker(owner) if finding.fails and finding.id not in tickets else None
    return Advice(meaning, tuple(filter(None, steps)), owner, address, workaround)


def _hint(finding: Finding, analysis: Analysis, owner: Owner) -> Hint:
    test = analysis.first_test(finding)
    if finding.info.only_alone:
        return _isolated_hint(finding, test)
    if test and test.verdict.too_large and (memory := test.verdict.memory):
        if memory.one_op_too_large:
            return _PADDED if is_padding(test) else _LARGE_TENSOR
        meaning = _LARGE_GRAPHS if of_several(memory) else _LARGE_GRAPH
        meaning += f" {_OF_EACH_CHIP}" if analysis.sharding else ""
        return Hint(meaning, ways_to_fit(memory, test.program, analysis))
    if test and test.verdict.crowded and (memory := test.verdict.memory):
        return Hint(_CROWDED, ways_to_fit(memory, test.program, analysis))
    if finding.export_differs:
        return _EXPORT_DIFFERS
    if owner == "model":
        return _UNREADABLE_IR
    if test and (of_sharding := sharding_hint(finding, test.program, analysis)):
        return Hint(*of_sharding, of_sharding=True)
    matching = (hint for words, hint in _BY_MESSAGE.items() if re.search(words, finding.message, re.I))
    hint = next(matching, _BY_KIND[finding.kind])
    if test and analysis.sharding and finding.fails and not finding.info.lacks_memory:
        return Hint(hint.meaning, f"{hint.step} {one_chip_step(analysis)}")
    return hint


def _isolated_hint(finding: Finding, test: Test | None) -> Hint:
    """Returns the hint on an op that fails only alone, by what the lowered graph shows of it."""
    if finding.lowered_away is None:
        return _BY_KIND[finding.kind]
    if finding.lowered_away:
        return _LOWERED_AWAY
    alone = test and test.verdict.info
    return (
        _STILL_WRONG
        if alone and alone.wrong_numbers
        else _STILL_SLOW
        if alone and alone.hangs
        else _STILL_THERE
    )


def _libtt_may_be_the_cause(finding: Finding, analysis: Analysis) -> bool:
    """Returns whether libtt failed an op that Tenstorrent's plugin would compute on the host.

    That plugin moves it there from the TTIR, so an op that gets no further than StableHLO fails in both.
    """
    if not (finding.fails and _LIBTT.search(analysis.toolchain.plugin)) or finding.stage in (
        None,
        "stablehlo",
    ):
        return False
    programs = [analysis.tests[key].program for key in finding.tests if key in analysis.tests]
    return bool(programs) and all(
        program.op != WHOLE_GRAPH
        and all(tensor.role != "input" for tensor in program.inputs)
        and not program.random
        for program in programs
    )


def _ops_pass_alone(finding: Finding, analysis: Analysis) -> bool:
    """Returns whether a whole graph failed, and each of its ops was tested alone and passed."""
    graphs = [graph for unit in analysis.units for graph in unit.graphs if graph.test in finding.tests]
    verdicts = [analysis.verdict(use.test) for graph in graphs for use in graph.ops]
    return finding.op == WHOLE_GRAPH and bool(verdicts) and all(one and not one.kind for one in verdicts)


def _steps(finding: Finding, analysis: Analysis, hint: Hint) -> list[str]:
    """Returns what to try: the hint's own step, and what the search for workarounds offers or has done."""
    if not finding.fails:
        return [INSTALL_STEP if needs_wheel(finding.message, analysis) else hint.step]
    steps = [hint.step, _IN_FLOAT32 if _may_fit_in_bfloat16(finding, analysis) else ""]
    if analysis.workarounds:
        return [*steps, why_none(finding, analysis.workarounds)]
    if hint.of_sharding:
        return steps
    if first := next(particular_candidates(finding, analysis), None):
        return [*steps, f"--try-workarounds tests {summary_of(first)}, among others."]
    return [*steps, "--try-workarounds looks for a way round it." if candidates(finding, analysis) else ""]


def _may_fit_in_bfloat16(finding: Finding, analysis: Analysis) -> bool:
    """Returns whether memory ran out in a model that is all float32, unless half is still too much."""
    test = analysis.first_test(finding)
    memory = test and test.verdict.memory
    if not finding.info.lacks_memory or (memory and memory.bfloat16_bytes > memory.usable_bytes):
        return False
    graphs = next((unit.graphs for unit in analysis.units if unit.graphs), ())
    tests = (analysis.tests[graph.test] for graph in graphs if graph.test in analysis.tests)
    dtypes = {tensor.dtype for test in tests for tensor in test.program.inputs}
    return analysis.front_end_info.from_pytorch and dtypes & {"f32", "bf16", "f16"} == {"f32"}
