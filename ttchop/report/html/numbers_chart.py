"""Prepares the page's section on numbers: PCC and the largest error along the model."""

import math
from typing import NamedTuple

from ttchop.records.module_paths import ModulePath
from ttchop.records.packing import unpack_entry
from ttchop.records.run import ModuleGraph, Origin
from ttchop.records.verdict import CallError
from ttchop.report.view import View
from ttchop.runs.ttnn_origins import ttnn_origins

_MOST_BARS, _MOST_CHARTS = 240, 4
_DECADES = 6  # a bar's height goes from a millionth to one


class Bar(NamedTuple):
    """The call with the largest error among some consecutive ones."""

    error: CallError
    call: str
    origin: Origin | None

    @property
    def heights(self) -> tuple[float, float]:
        """Those of 1 - PCC and of the largest error, from 0 to 1. A wrong NaN or integer fills both."""
        pcc, largest = self.error.pcc, self.error.max_error
        if largest is None:
            return 1, 1
        return _height(0 if pcc is None else 1 - pcc), _height(largest)


class NumbersChart(NamedTuple):
    """One graph that was simulated on the model's own values."""

    module: ModulePath
    graph: ModuleGraph
    calls: int
    bars: list[Bar]


def numbers_charts(view: View) -> list[NumbersChart]:
    """Returns the charts of the first graphs that were simulated, which are the outermost."""
    charts = []
    for unit in view.analysis.units:
        for graph in unit.graphs:
            test = view.test(graph.test)
            errors = test and unpack_entry(view.blobs.data(test.verdict.errors), list[CallError])
            if test and errors:
                ttnn = view.blobs.text(test.verdict.ttnn) or ""
                charts.append(
                    NumbersChart(unit.occurrences[0], graph, len(errors), _bars(graph, errors, ttnn))
                )
            if len(charts) == _MOST_CHARTS:
                return charts
    return charts


def _bars(graph: ModuleGraph, errors: list[CallError], ttnn: str) -> list[Bar]:
    origins, lines = ttnn_origins(graph, ttnn), dict(enumerate(ttnn.split("\n"), 1))
    each = math.ceil(len(errors) / _MOST_BARS)
    groups = (errors[at : at + each] for at in range(0, len(errors), each))
    worst = (max(group, key=lambda one: (not one.passed, one.max_error or 0)) for group in groups)
    return [
        Bar(one, "".join(lines.get(one.line, "").split('"')[1:2]), origins.get(one.line)) for one in worst
    ]


def _height(error: float) -> float:
    return min(1, max(0, 1 + math.log10(error) / _DECADES)) if error > 0 else 0
