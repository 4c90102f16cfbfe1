"""Tells who can mend a finding: the model's author, or the repository of the stage that failed."""

from typing import Literal

from ttchop.records.depths import got_through_compiler
from ttchop.records.run import Analysis, Finding
from ttchop.records.verdict import WHOLE_GRAPH, Cause, Test, byte_size

Owner = Literal["model", "tt-xla", "tt-mlir", "tt-metal"]

# Only a call that is wrong on its own operands is the kernel's fault. The compiler chose the rest.
_BY_CAUSE: dict[Cause, Owner] = {
    "one call": "tt-metal",
    "rounded integers": "tt-mlir",
    "adds up": "tt-mlir",
    "lowering": "tt-mlir",
}


def owner_of(finding: Finding, analysis: Analysis) -> Owner:
    test = analysis.first_test(finding)
    if test and (test.verdict.too_large or test.verdict.crowded):
        return "tt-mlir" if is_padding(test) else "model"
    if test and test.verdict.divergence and finding.info.wrong_numbers:
        return _BY_CAUSE[test.verdict.divergence.cause]
    if finding.op is None or finding.export_differs:
        front_end = analysis.front_end_info
        return "tt-xla" if front_end.from_pytorch or front_end.original else "model"
    if finding.numbers and finding.numbers.level == "partition":
        return "tt-mlir"
    return "tt-metal" if finding.stage and got_through_compiler(finding.stage) else "tt-mlir"


def tracker(owner: Owner) -> str | None:
    """Returns the address at which to file an issue, or None for the model."""
    return None if owner == "model" else f"https://github.com/tenstorrent/{owner}/issues"


def is_padding(test: Test) -> bool:
    """Returns whether one op is too large for the chip, though its tensors would fill under half of it."""
    memory, program = test.verdict.memory, test.program
    plain = sum(map(byte_size, (*program.inputs, *program.outputs)))
    return bool(
        memory and memory.one_op_too_large and program.op != WHOLE_GRAPH and 2 * plain < memory.usable_bytes
    )
