"""Renders analysis_report.html. The findings are plain HTML; its script draws the tree and the viewer."""

import shlex
from collections import Counter

from markupsafe import Markup

from ttchop.outdir import layout
from ttchop.records.depths import STAGE_ORDER
from ttchop.records.run import Finding
from ttchop.records.verdict import WHOLE_GRAPH, Test
from ttchop.report import labels, memory, sharding, undecided, workarounds
from ttchop.report.advice import advice_on
from ttchop.report.html.bundle import render_page
from ttchop.report.html.memory_chart import memory_chart
from ttchop.report.html.numbers_chart import numbers_charts
from ttchop.report.html.page_data import PageDataBuilder
from ttchop.report.html.spots import ir_place
from ttchop.report.lowerings import Lowerings
from ttchop.report.view import View
from ttchop_cache import format_size

_SCRIPTS = ["dom", "data", "route", "highlight", "tree", "ops", "detail", "viewer", "find", "main"]
_SLOWEST = 6
# The step that leads to each of STAGE_ORDER, then the check that follows the last.
_STEPS = ["StableHLO", "TTIR", "TTNN", "Binary", "Run", "Numbers"]


def page(view: View, written: dict[str, bytes], version: str, in_suite: bool) -> bytes:
    """Returns a model's page. `written` holds the other files of the model's folder, by path."""
    analysis = view.analysis
    lowerings = Lowerings(view)
    data, chunks = PageDataBuilder(view, lowerings, written).build()
    statuses = Counter(module.status for module in analysis.modules)
    owners = {graph.test: "".join(unit.occurrences[:1]) for unit in analysis.units for graph in unit.graphs}
    timed = [
        (test, took, owners.get(key) if test.program.op == WHOLE_GRAPH else None)
        for key, test in analysis.tests.items()
        if (took := sum(test.verdict.seconds.values()))
    ]
    slowest = sorted(timed, key=lambda row: -row[1])[:_SLOWEST]
    return render_page(
        "report.html",
        ["report.css", *(f"{name}.js" for name in _SCRIPTS)],
        view=view,
        analysis=analysis,
        version=version,
        command=shlex.join(analysis.command),
        result=labels.result(view.model),
        undecided=undecided.lines(view.model),
        statuses={status: statuses[status] for status in labels.STATUSES if statuses[status]},
        stages={stage: seconds for stage, seconds in analysis.seconds.items() if seconds > 0},
        slowest=slowest,
        steps=list(dict.fromkeys(step for test, *_ in slowest for step in test.verdict.seconds)),
        share=lambda part, whole: f"{part / whole:.1%}",
        chart=memory_chart(view),
        memory_parts=memory.PARTS,
        memory_sizes=memory.sizes,
        sharding=sharding,
        numbers=numbers_charts(view),
        format_size=format_size,
        track=_track,
        advice_on=lambda finding: advice_on(finding, analysis, view.tickets),
        workarounds=workarounds,
        ir_place=lambda finding: ir_place(view, lowerings, finding),
        suite_page=f"../{layout.INDEX_FILE}" if in_suite else None,
        repro_folder=layout.repro_folder,
        data=Markup(data),  # base64 needs no escaping
        chunks=[Markup(chunk) for chunk in chunks],
    )


def _track(finding: Finding, test: Test | None) -> list[tuple[str, str]]:
    """Returns the steps from StableHLO to a result, each with the CSS class that shows if it was done."""
    if finding.info.wrong_numbers:  # they may come from the CPU, without any of the earlier steps
        return [(_STEPS[-1], "stopped")]
    done = STAGE_ORDER.index(finding.stage) + 1 if finding.stage else 0
    steps = _STEPS[:-1]
    if test and test.verdict.too_large:
        steps.insert(done, "Memory")
    return [(name, "done" if n < done else "stopped" if n == done else "") for n, name in enumerate(steps)]
