"""Chooses the candidates for a finding, from its op, its operands and its kind. The likeliest come first."""

import math
import re
from collections.abc import Iterator

from ttchop.records.run import Analysis, Finding
from ttchop.records.verdict import WHOLE_GRAPH, Argument
from ttchop.records.workaround import Candidate
from ttchop.workarounds.methods import METHODS, torch_op_of

# The dtypes in which to try an op, by that of an operand.
_NARROWER = {"float32": ("bfloat16",)}
_WIDER = {
    **dict.fromkeys(("bfloat16", "float16"), ("float32",)),
    **dict.fromkeys(("bool", "uint8", "int8", "int16"), ("int32", "float32")),
    **dict.fromkeys(("int32", "int64"), ("float32",)),
}
_EXPERTS = re.compile(r"Experts|/moe\.py")
# By the part of a transformers model: its classes and files, and the implementations with static shapes.
_SWITCHES = {
    "experts": (_EXPERTS, ("batched_mm",)),
    "attn": (re.compile(r"Attention|_attention\.py|/masking_utils\.py"), ("eager", "sdpa")),
}
_FOR_MEMORY = ({"experimental-enable-dram-space-saving-optimization": "true"}, {"enable_const_eval": "false"})
_FOR_NUMBERS = ({"math_fidelity": "hifi4", "fp32_dest_acc_en": "true"},)
_CHUNKS = (4, 16)


def candidates(finding: Finding, analysis: Analysis) -> list[Candidate]:
    """Returns every candidate that could mend a finding of this analysis."""
    found = list(particular_candidates(finding, analysis))
    if analysis.front_end_info.from_pytorch:
        found += _for_any_op(finding)
        if finding.info.lacks_memory and _has_float32(analysis):
            found.append(Candidate("in_bfloat16"))
    return found + list(_compile_options(finding, analysis))


def particular_candidates(finding: Finding, analysis: Analysis) -> Iterator[Candidate]:
    """Yields the candidates that are written for this op, or for this part of a transformers model."""
    if not analysis.front_end_info.from_pytorch:
        return
    yield from _switches(finding, analysis)
    names = {finding.torch_op, finding.aten and finding.aten.name}
    operands = finding.aten.operands if finding.aten else []
    for name, method in METHODS.items():
        ops = [op for op in method.ops if torch_op_of(op) in names]
        if finding.info.lacks_memory or not method.for_memory:
            yield from (Candidate(name, op, one) for op in ops for one in _settings(name, operands))


def _settings(method: str, operands: list[Argument]) -> list[dict[str, int | str]]:
    """Returns the settings to try. A method that saves memory leaves smaller tensors alone."""
    shape = operands[0].shape if operands else ()
    least = {"LEAST_ELEMENTS": math.prod(shape) // max(_CHUNKS)}
    if method == "in_chunks":
        rows = dict.fromkeys(math.ceil(shape[0] / parts) for parts in _CHUNKS if shape and shape[0] > 1)
        return [{**least, "ROWS": one} for one in rows]
    return [{**least}] if method == "reshape_in_steps" else [{}]


def _switches(finding: Finding, analysis: Analysis) -> Iterator[Candidate]:
    if "transformers" not in analysis.provenance.packages:
        return
    classes = [module.class_name for module in analysis.modules if module.path in finding.modules]
    place = " ".join([*classes, finding.source or ""])
    if _EXPERTS.search(place):  # batched_mm copies an expert's weights for each token, so it comes second
        yield Candidate("dense_experts")
    for part, (pattern, implementations) in _SWITCHES.items():
        for implementation in implementations if pattern.search(place) else ():
            yield Candidate("transformers_switch", settings={"PART": part, "IMPLEMENTATION": implementation})


def _for_any_op(finding: Finding) -> Iterator[Candidate]:
    call = finding.aten
    # An op whose name ends in an underscore writes to its operand.
    if not call or not call.name.startswith("aten::") or call.name.endswith("_"):
        return
    op = f"{call.name.removeprefix('aten::')}.{call.overload or 'default'}"
    yield Candidate("decomposition", op)
    others = _NARROWER if finding.info.lacks_memory else _WIDER if finding.op is None else _WIDER | _NARROWER
    for given in dict.fromkeys(one.dtype for one in call.operands):
        for used in others.get(given, ()):
            yield Candidate("other_dtype", op, {"GIVEN": given, "USED": used})


def _compile_options(finding: Finding, analysis: Analysis) -> Iterator[Candidate]:
    """Yields the build's compile options with one change each, unless the fault comes before the compiler."""
    if finding.op is None or finding.export_differs or not analysis.target_info.tenstorrent_code:
        return
    given = analysis.options.compile_options
    level = {"optimization_level": "1" if given.get("optimization_level", "0") == "0" else "0"}
    changes = [*(_FOR_NUMBERS if finding.info.wrong_numbers else ()), level]
    changes += _FOR_MEMORY if finding.info.lacks_memory or finding.op == WHOLE_GRAPH else ()
    for change in changes:
        if given | change != given:
            yield Candidate("compile_options", settings={**given, **change})


def _has_float32(analysis: Analysis) -> bool:
    """Returns whether a module's graph takes float32."""
    keys = (graph.test for unit in analysis.units for graph in unit.graphs)
    programs = (analysis.tests[key].program for key in keys if key in analysis.tests)
    return any(tensor.dtype == "f32" for program in programs for tensor in program.inputs)
