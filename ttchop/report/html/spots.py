"""Finds the lines that the viewer marks: those of an op at each level, and those at which a finding fails."""

import re

from msgspec import Struct

from ttchop.ir.lowering import Lowering
from ttchop.ir.op_graph import parse_graph
from ttchop.records.case import PROGRAM_FILE
from ttchop.records.run import Finding
from ttchop.records.verdict import Test
from ttchop.report.lowerings import DIALECTS, Dialect, Lowerings, describe_landing
from ttchop.report.view import View

Place = dict[str, str | int]  # the fields of an address in the page

_ERROR_AT = re.compile(r'loc\("-":(\d{1,9}):\d+\): error')
_NO_ONE_OP = "No single op is known to be at fault."


class Spot(Struct, frozen=True):
    """The lines to mark in a file, the one to scroll to first, and what the reader must know of them."""

    lines: tuple[int, ...] = ()
    note: str = ""


def op_spots(line: int, lowerings: dict[Dialect, Lowering | None]) -> dict[str, Spot]:
    """Returns the spots of the op on a StableHLO line, by level. A level that was not reached has none."""
    spots = {"stablehlo": Spot((line,))}
    for dialect, lowering in lowerings.items():
        if lowering:
            landing = lowering.landing(line)
            spots[dialect] = Spot(landing.lines if landing else (), describe_landing(landing, dialect))
    return spots


def failing_spots(view: View, lowerings: Lowerings, finding: Finding) -> dict[str, Spot]:
    """Returns where a finding fails in each IR file of its reproducer, by name, from the StableHLO down."""
    test = view.reproduced_test(finding)
    if test is None or not view.blobs.data(test.program.text):
        return {}
    lowered = {dialect: lowerings.of_test(test, dialect) for dialect in DIALECTS}
    if line := lowerings.op_line(test) or _blamed_line(view, test):
        spots = op_spots(line, lowered)
    else:
        spots = dict.fromkeys(["stablehlo", *filter(lowered.get, DIALECTS)], Spot(note=_NO_ONE_OP))
    divergence = test.verdict.divergence
    if divergence and divergence.line and "ttnn" in spots:
        spots["ttnn"] = Spot((divergence.line,), f"{divergence.description}.")
    return {f"{level}.mlir": spot for level, spot in spots.items()}


def ir_place(view: View, lowerings: Lowerings, finding: Finding) -> Place | None:
    """Returns where a finding's card leads: to the last level that it reached, or else to its ATen call."""
    spots = failing_spots(view, lowerings, finding)
    if not spots:
        return _aten_place(view, finding)
    marked = [name for name, spot in spots.items() if spot.lines]
    file = marked[-1] if marked and not finding.export_differs else PROGRAM_FILE
    return {"finding": finding.id, "file": file}


def _blamed_line(view: View, test: Test) -> int | None:
    """Returns the first line of the op that a whole graph's verdict blames. It may blame an argument."""
    said = _ERROR_AT.search(test.verdict.trace)
    line = test.verdict.first_bad_line or (int(said[1]) if said else None)
    if line is None:
        return None
    ops = (node for node in parse_graph(view.blobs.text(test.program.text) or "").nodes if node.op != "input")
    return next((node.line for node in ops if node.line <= line <= node.last_line), None)


def _aten_place(view: View, finding: Finding) -> Place | None:
    """Returns the place of the ATen calls of a finding's module, at its call if only one can be meant."""
    module = view.modules.get(finding.modules[0]) if finding.modules else None
    if module is None:
        return None
    made = f" {(finding.torch_op or '').replace('::', '.')}."
    for call, unit in enumerate(view.units[name] for name in module.units if name in view.units):
        # The viewer has the files of a module that was exported itself, and else those of one above it.
        text = view.blobs.text(unit.aten) if unit.graphs or unit.error else None
        if text and finding in view.findings(unit):
            place: Place = {"module": module.path, "call": call, "file": "aten"}
            lines = [number for number, line in enumerate(text.split("\n"), 1) if made in f" {line}"]
            return place | {"line": lines[0]} if finding.torch_op and len(lines) == 1 else place
    return None
