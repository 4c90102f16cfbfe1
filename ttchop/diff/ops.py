"""Finds the ops that came and went between two runs, and the numbers that drifted."""

from collections.abc import Hashable, Iterator

from ttchop.diff.record import Drift, OpChange
from ttchop.records.module_paths import ROOT, ModulePath
from ttchop.records.run import Analysis, UniqueModule
from ttchop.records.verdict import WHOLE_GRAPH, Comparison
from ttchop.report import labels

# A change below these can come from another order of summation alone.
PCC_STEP = 1e-4
ERROR_STEP = 1e-4
ERROR_FACTOR = 2.0


def top_units(analysis: Analysis) -> list[UniqueModule]:
    """Returns the exported unique modules that lie in no other. Together they hold each op once."""
    exported = {unit.id: unit for unit in analysis.units if unit.graphs or unit.fallbacks}
    covered: set[str | None] = set()
    tops: dict[str, UniqueModule] = {}
    for module in analysis.modules:
        own = {name: exported[name] for name in module.units if name in exported}
        if module.parent not in covered:
            tops |= own
        if own and module.path == ROOT:
            break
        if own or module.parent in covered:
            covered.add(module.path)
    return list(tops.values())


def op_changes(old: Analysis, new: Analysis) -> tuple[list[OpChange], list[OpChange]]:
    """Returns the unique ops that only the new run has, and those that only the old run has."""
    before, after = _ops(old), _ops(new)
    if not (old.complete and new.complete and before and after) or old.options.module != new.options.module:
        return [], []
    return (
        [op for key, op in after.items() if key not in before],
        [op for key, op in before.items() if key not in after],
    )


def _ops(analysis: Analysis) -> dict[Hashable, OpChange]:
    """Returns an analysis's unique ops and host fallbacks, by what identifies each across runs."""
    ops: dict[Hashable, OpChange] = {}
    for unit in top_units(analysis):
        for origin in unit.fallbacks:
            fallback = OpChange(
                op=None, types="", attributes="", torch_op=origin.torch_op, module=origin.module
            )
            ops.setdefault(origin.torch_op, fallback)
        for use in (use for graph in unit.graphs for use in graph.ops):
            if use.test and use.origins and (test := analysis.tests.get(use.test)):
                origin = use.origins[0]
                op = OpChange(
                    op=use.op,
                    types=labels.types(test.program),
                    attributes=test.program.attributes,
                    torch_op=origin.torch_op,
                    module=origin.module,
                )
                ops.setdefault((op.op, op.types, op.attributes), op)
    return ops


def drifts(old: Analysis, new: Analysis, pairs: dict[ModulePath, ModulePath]) -> list[Drift]:
    """Returns the comparisons whose figures moved while the verdict stayed. A new verdict is a finding."""
    before = {(pairs.get(path), *rest): numbers for (path, *rest), _, numbers in _comparisons(old)}
    if not before:
        return []
    found = []
    for place, op, numbers in _comparisons(new):
        earlier = before.get(place)
        if earlier and earlier.passed == numbers.passed and _drifted(earlier, numbers):
            found.append(Drift(place[0], op, earlier, numbers))
    return found


def _comparisons(analysis: Analysis) -> Iterator[tuple[tuple[ModulePath, str, str], str, Comparison]]:
    """Yields each comparison of numbers after its place (module, what was compared, level) and its op."""
    seen = set()
    for unit in analysis.units:
        for number, graph in enumerate(unit.graphs):
            what = f"{unit.signature.input_shapes} {number}"
            if unit.occurrences:
                for numbers in graph.numbers:
                    yield (unit.occurrences[0], what, numbers.level), WHOLE_GRAPH, numbers
            for use in graph.ops:
                test = analysis.tests.get(use.test) if use.test else None
                if test and test.verdict.numbers and use.origins and use.test not in seen:
                    seen.add(use.test)
                    numbers = test.verdict.numbers
                    yield (use.origins[0].module, test.program.text, numbers.level), use.op, numbers


def _drifted(old: Comparison, new: Comparison) -> bool:
    """Returns whether the figures moved by more than rounding explains."""
    if old.weak or new.weak:
        return False
    if old.pcc is not None and new.pcc is not None and abs(new.pcc - old.pcc) >= PCC_STEP:
        return True
    if old.max_error is None or new.max_error is None:
        return False
    low, high = sorted((old.max_error, new.max_error))
    return high - low >= ERROR_STEP and high >= ERROR_FACTOR * low
