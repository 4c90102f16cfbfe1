"""Says why a model lacks the evidence for a pass, and what to do next."""

import math
from collections.abc import Iterator

from ttchop.records.cause import normalize_message
from ttchop.records.depths import Evidence, weakest
from ttchop.records.run import Analysis, ModelRun
from ttchop.records.verdict import WHOLE_GRAPH, Test
from ttchop.report import labels
from ttchop.report.runtimes import INSTALL_STEP, needs_wheel
from ttchop.text import one_line, some

_MOST_REASONS, _MOST_NAMED = 5, 3
_LONGEST_REASON = 300


def lines(model: ModelRun) -> list[str]:
    """Returns the reasons and the next steps as reports list them, if it is undecided or was cut short."""
    if not model.undecided:
        return budget_lines(model)
    return [*(f"Undecided: {one}" for one in reasons(model)), *(f"Next: {one}" for one in next_steps(model))]


def budget_lines(model: ModelRun) -> list[str]:
    """Returns the next step for a model that its own budget cut short, whatever its result is."""
    return [] if model.spent_budget is None else [f"Next: {_more_time(model.spent_budget)}"]


def reasons(model: ModelRun) -> list[str]:
    """Returns a sentence for each thing that holds a model's evidence below what is required."""
    analysis = model.analysis
    if analysis is None:
        return [_sentence(one_line(model.error or "it was not tested", _LONGEST_REASON))]
    found = [] if analysis.finished else [_sentence(analysis.why_incomplete)]
    groups: dict[tuple[str, str], tuple[str, dict[str, None]]] = {}
    for test, module in _weak_tests(analysis):
        if why := _why_weak(test, analysis):
            group = groups.setdefault((test.program.op, normalize_message(why)), (why, {}))
            group[1][module] = None
    for (op, _), (why, modules) in list(groups.items())[:_MOST_REASONS]:
        what = "The whole graph of" if op == WHOLE_GRAPH else f"{op} in"
        found.append(
            f"{what} {some(list(modules), _MOST_NAMED)}: {one_line(why, _LONGEST_REASON).rstrip('.')}."
        )
    if len(groups) > _MOST_REASONS:
        found.append(f"{len(groups) - _MOST_REASONS:,} more are among the findings.")
    return found or ["Parts of the model were not tested."]


def next_steps(model: ModelRun) -> list[str]:
    """Returns the ways to more evidence, and then the --require that accepts what there is."""
    analysis = model.analysis
    steps = [] if model.spent_budget is None else [_more_time(model.spent_budget)]
    if analysis is None:
        return steps or ["Build again. The same command goes on from there."]
    steps += [] if analysis.finished else ["Build again, to test what is left."]
    weak = [test for test, _ in _weak_tests(analysis)]
    for_wheel = [test for test in weak if needs_wheel(test.verdict.message, analysis)]
    steps += [INSTALL_STEP] if for_wheel else []
    if size := max((_beyond_host_budget(test, analysis) for test in weak), default=0):
        budget = f"{math.ceil(size / 2**30)}GiB" if size > 2**30 else f"{math.ceil(size / 2**20)}MiB"
        steps.append(f"If this machine has the memory to spare, build with --host-budget {budget}.")
    if any(test.verdict.kind and not test.verdict.bytes_wanted and test not in for_wheel for test in weak):
        with_card = analysis.target_info.uses_cards
        steps.append(f"Test it {'' if with_card else 'on a card, '}with Tenstorrent's own plugin.")
    if any(test.program.random and test.verdict.stage == "ran" for test in weak):
        steps.append("To have its numbers compared, make the model draw no random ones: set dropout to 0.")
    if analysis.weightless and analysis.required == "matched":
        steps.append("To have its numbers compared, build the PyTorch model with its weights.")
    if accepted := _evidence_to_accept(analysis, weak):
        steps.append(f"To accept the evidence that there is, add --require {accepted}.")
    return steps


def _more_time(seconds: float) -> str:
    return f"Give it more than {seconds:g} s, with --model-budget or with model_budget in ttchop.toml."


def _weak_tests(analysis: Analysis) -> Iterator[tuple[Test, str]]:
    """Yields each test that neither fails nor has the required evidence, with each module that it is in."""
    for unit in analysis.units:
        for graph in unit.graphs:
            places = [(use.test, origin.module) for use in graph.ops for origin in use.origins]
            if all(key != graph.test for key, _ in places):  # else it is its only op
                places.insert(0, (graph.test, unit.occurrences[0]))
            for key, module in places:
                test = analysis.tests.get(key) if key else None
                if test and test.verdict.falls_short_of(analysis.required):
                    yield test, module


def _why_weak(test: Test, analysis: Analysis) -> str:
    """Returns why a test shows too little, or "" if a spent budget or one of its ops accounts for that."""
    verdict = test.verdict
    if verdict.kind:
        return verdict.message
    if verdict.depth not in (None, analysis.options.depth):
        return ""
    if test.program.random:
        return "it draws random numbers, so its values cannot be compared"
    if test.program.op == WHOLE_GRAPH and analysis.weightless:
        return "it ran, and there are no real weights and inputs to compare its numbers on"
    return verdict.message or labels.EVIDENCE[verdict.evidence or "compiled"]


def _beyond_host_budget(test: Test, analysis: Analysis) -> int:
    """Returns the size of a program's tensors if the host budget kept it from running, and else 0."""
    size = test.verdict.bytes_wanted or 0
    return size if size > analysis.options.host_budget else 0


def _evidence_to_accept(analysis: Analysis, weak: list[Test]) -> Evidence | None:
    """Returns the strongest --require with which the model would pass, if there is one."""
    shown: list[Evidence | None] = [analysis.evidence, *(test.verdict.least_evidence for test in weak)]
    shown += ["fits"] if analysis.unfinished else []
    usable = analysis.tested and analysis.target_info.tenstorrent_code
    usable = usable and all(test.verdict.least_evidence for test in weak)
    return weakest(list(filter(None, shown))) if usable else None


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."
