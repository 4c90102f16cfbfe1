"""Prepares the page's section on memory: DRAM by module and over the graph, and the largest tensors."""

from typing import NamedTuple

from ttchop.ir.memory import Buffer, Step, account_of
from ttchop.ir.ttnn import UnreadableTtnnError
from ttchop.records.run import Origin
from ttchop.report.memory import ModuleRow, describe, module_rows
from ttchop.report.view import View
from ttchop.runs.memory import ModelMemory, model_memory
from ttchop.runs.ttnn_origins import ttnn_origins

_MOST_BARS, _MOST_MODULES, _MOST_TENSORS = 240, 40, 10
# The chip's limit is drawn if the peak takes this share of it. Less would flatten the chart.
_NEAR_THE_LIMIT = 0.25


class Bar(NamedTuple):
    """The step with the most DRAM in use among some consecutive ones."""

    step: Step
    origin: Origin | None


class LargeTensor(NamedTuple):
    """One row of the table of tensors, which stands for `times` equal ones from one source line."""

    buffer: Buffer
    origin: Origin | None
    times: int


class MemoryChart(NamedTuple):
    """All that the section shows."""

    found: ModelMemory
    summary: str
    top: int  # the bytes at the chart's upper edge
    ops: int
    bars: list[Bar]
    modules: list[ModuleRow]
    tensors: list[LargeTensor]


def memory_chart(view: View) -> MemoryChart | None:
    """Returns the chart of the model's account. If its TTNN is lost or unreadable, that has only totals."""
    found = model_memory(view.analysis)
    if found is None:
        return None
    ttnn = view.blobs.text(found.verdict.ttnn) or ""
    try:
        _, steps, buffers, *_ = account_of(ttnn)
    except UnreadableTtnnError:  # a saved run opens, whichever release made it
        steps, buffers = [], []
    steps = [step._replace(used=step.used + found.memory.earlier_bytes) for step in steps]
    origins = ttnn_origins(found.graph, ttnn)

    each = len(steps) // _MOST_BARS + 1
    highest = (max(steps[at : at + each], key=lambda step: step.used) for at in range(0, len(steps), each))
    alike: dict[object, list[Buffer]] = {}
    for buffer in buffers:
        origin = origins.get(buffer.line)
        alike.setdefault((buffer.tensor, buffer.made_by, origin and origin.source), []).append(buffer)
    # An earlier release may have counted less than the steps show.
    peak, usable = max([found.memory.peak_bytes, *(step.used for step in steps)]), found.memory.usable_bytes
    return MemoryChart(
        found=found,
        summary=describe(found),
        top=max(1, peak, usable if peak >= usable * _NEAR_THE_LIMIT else 0),
        ops=len(steps),
        bars=[Bar(step, origins.get(step.line)) for step in highest],
        modules=module_rows(view.analysis, found.module, _MOST_MODULES),
        tensors=[
            LargeTensor(group[0], origins.get(group[0].line), len(group))
            for group in list(alike.values())[:_MOST_TENSORS]
        ],
    )
