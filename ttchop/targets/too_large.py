"""The verdict on a program whose memory account shows that it cannot fit."""

from msgspec.structs import replace

from ttchop.ir.locations import lowered_lines
from ttchop.ir.memory import Account
from ttchop.records.machines import ONE_CHIP, Mesh, chips_in
from ttchop.records.memory import Memory
from ttchop.records.verdict import WHOLE_GRAPH, Program, Verdict


def verdict_of_account(program: Program, account: Account, ttnn: str) -> Verdict:
    """Returns `out_of_memory`, with what is too large and what it would need in bfloat16."""
    memory, largest, mesh = account.memory, account.buffers[0], program.mesh
    if program.op == WHOLE_GRAPH and not memory.one_op_too_large:
        return _verdict(
            memory, mesh, "the whole model", f"{_gibibytes(memory.weights_bytes)} of weights", "it"
        )
    verdict = _verdict(memory, mesh, "one op", f"a tensor of {largest.size} B", "the program")
    line = _line_of_largest_op(account, ttnn) if memory.one_op_too_large else None
    return replace(verdict, first_bad_line=line)


def verdict_of_graphs(memory: Memory, mesh: Mesh) -> Verdict:
    """Returns `out_of_memory` for the account of several graphs, each of which fits alone."""
    weights = f"{_gibibytes(memory.weights_bytes)} of weights in {memory.graphs} graphs that fit one by one"
    return replace(_verdict(memory, mesh, "the whole model", weights, "it"), memory=memory)


def _verdict(memory: Memory, mesh: Mesh, what: str, held: str, subject: str) -> Verdict:
    peak, usable = _gibibytes(memory.peak_bytes), _gibibytes(memory.usable_bytes)
    if mesh == ONE_CHIP:
        needs = f"{what} is too large, with {held}: {subject} needs {peak} of DRAM, and the chip has {usable}"
    else:
        needs = f"{what} is too large for {chips_in(mesh)} chips, with {held} on each"
        needs += f": {subject} needs {peak} of DRAM on each chip, and a chip has {usable}"
    if memory.bfloat16_bytes == memory.peak_bytes:
        halved = "It holds no float32, so in bfloat16 it would need the same"
    else:
        halved = f"In bfloat16 it would need {_gibibytes(memory.bfloat16_bytes)}"
    return Verdict(
        stage="compiled",
        kind="out_of_memory",
        message=f"{needs}. {halved}.",
        bytes_wanted=memory.peak_bytes,
        bytes_available=memory.usable_bytes,
    )


def _line_of_largest_op(account: Account, ttnn: str) -> int | None:
    """Returns the line of StableHLO that became the op which needs the most."""
    made = max(account.steps, key=lambda step: step.own).line
    return max((source for source, lines in lowered_lines(ttnn).items() if made in lines), default=None)


def _gibibytes(number: int) -> str:
    """Returns a size in one unit whatever it is, so that a finding keeps its id when a size changes."""
    return f"{number / 2**30:.2f} GiB"
