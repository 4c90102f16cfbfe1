"""The ops that came and went, and the numbers that drifted."""

from collections.abc import Hashable, Iterator

from ttchop.diff.record import Drift, Op
from ttchop.records.module_paths import ROOT
from ttchop.records.run import Analysis, UniqueModule
from ttchop.records.verdict import WHOLE_GRAPH, Comparison
from ttchop.report import labels

# Below these, a change is what another order of summation gives.
PCC_STEP = 1e-4
ERROR_STEP = 1e-4
ERROR_FACTOR = 2.0


def top_units(analysis: Analysis) -> list[UniqueModule]:
    """The exported units that lie in no other. Between them they hold each op of the model once."""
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


def op_changes(old: Analysis, new: Analysis) -> tuple[list[Op], list[Op]]:
    """The unique ops that only the new run has, and those that only the old has."""
    before, after = _ops(old), _ops(new)
    if not (old.complete and new.complete and before and after):
        return [], []
    return (
        [op for key, op in after.items() if key not in before],
        [op for key, op in before.items() if key not in after],
    )


def _ops(analysis: Analysis) -> dict[Hashable, Op]:
    ops: dict[Hashable, Op] = {}
    for unit in top_units(analysis):
        for origin in unit.fallbacks:
            ops.setdefault(origin.torch_op, Op(None, "", "", origin.torch_op, origin.module))
        for use in (use for graph in unit.graphs for use in graph.ops):
            if (test := analysis.tests.get(use.test or "")) and use.origins:
                types, origin = labels.types(test.program), use.origins[0]
                op = Op(use.op, types, test.program.attributes, origin.torch_op, origin.module)
                ops.setdefault((op.op, op.types, op.attributes), op)
    return ops


def drifts(old: Analysis, new: Analysis, pairs: dict[str, str]) -> list[Drift]:
    """Comparisons with one verdict in both runs and other figures. A changed verdict is a finding."""
    before = {(pairs.get(path), *rest): numbers for (path, *rest), _, numbers in _comparisons(old)}
    found = []
    for place, op, numbers in _comparisons(new) if before else ():
        earlier = before.get(place)
        if earlier and earlier.passed == numbers.passed and _drifted(earlier, numbers):
            found.append(Drift(place[0], op, earlier, numbers))
    return found


def _comparisons(analysis: Analysis) -> Iterator[tuple[tuple[str, str, str], str, Comparison]]:
    """Each with its place (module, what was compared, level) and its op."""
    seen = set()
    for unit in analysis.units:
        for number, graph in enumerate(unit.graphs):
            what = f"{unit.signature.input_shapes} {number}"
            for numbers in graph.numbers if unit.occurrences else ():
                yield (unit.occurrences[0], what, numbers.level), WHOLE_GRAPH, numbers
            for use in graph.ops:
                test = analysis.tests.get(use.test or "")
                if test and test.verdict.numbers and use.origins and use.test not in seen:
                    seen.add(use.test)
                    numbers = test.verdict.numbers
                    yield (use.origins[0].module, test.program.text, numbers.level), use.op, numbers


def _drifted(old: Comparison, new: Comparison) -> bool:
    if old.weak or new.weak:
        return False
    if old.pcc is not None and new.pcc is not None and abs(new.pcc - old.pcc) >= PCC_STEP:
        return True
    if old.max_error is None or new.max_error is None:
        return False
    low, high = sorted((old.max_error, new.max_error))
    return high - low >= ERROR_STEP and high >= ERROR_FACTOR * low
