"""Finds the ops that came and went between two runs, and the numbers that drifted."""

from collections.abc import Hashable, Iterator

from ttchop.diff.record import Drift, OpChange
from ttchop.records.module_paths import ROOT, ModulePath
from ttchop.records.run import PASSING, Analysis, Origin, UniqueModule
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


def op_changes(
    old: Analysis, new: Analysis, pairs: dict[ModulePath, ModulePath]
) -> tuple[list[OpChange], list[OpChange]]:
    """Returns the unique ops that only the new run has, and those that only the old run has."""
    before, after = _ops(old, new, pairs), _ops(new, old, {to: path for path, to in pairs.items()})
    if not (old.complete and new.complete and before and after) or old.options.module != new.options.module:
        return [], []
    if bool(old.sharding) != bool(new.sharding):  # a sharded graph's ops are known by their names alone
        return [], []
    return (
        [op for key, op in after.items() if key not in before],
        [op for key, op in before.items() if key not in after],
    )


def _ops(
    analysis: Analysis, other: Analysis, pairs: dict[ModulePath, ModulePath]
) -> dict[Hashable, OpChange]:
    """Returns an analysis's unique ops and host fallbacks, by what identifies each across runs.

    Each is placed in a module that changed, if one holds it. `pairs` maps paths to those of `other`.
    """
    changed = _changed_modules(analysis, other, pairs)
    shared = {unit.key for unit in top_units(other)}
    ops: dict[Hashable, OpChange] = {}
    for unit in top_units(analysis):
        for op, types, attributes, origins in _unit_ops(analysis, unit):
            origin = next((origin for origin in origins if origin.module in changed), origins[0])
            # If both runs exported this very call, its ops differ only by code that the CPU does not run.
            touched = origin.module in changed or unit.key in shared
            key = (op, types, attributes) if op else origin.torch_op
            if key not in ops or (touched and not ops[key].touched):
                ops[key] = OpChange(op, types, attributes, origin.torch_op, origin.module, touched)
    return ops


def _unit_ops(
    analysis: Analysis, unit: UniqueModule
) -> Iterator[tuple[str | None, str, str, tuple[Origin, ...]]]:
    """Yields the name, types, attributes and origins of each op. A host fallback has only its origin."""
    for origin in unit.fallbacks:
        yield None, "", "", (origin,)
    for use in (use for graph in unit.graphs for use in graph.ops):
        if use.test and use.origins and (test := analysis.tests.get(use.test)):
            yield use.op, labels.types(test.program), test.program.attributes, use.origins
        elif use.origins and analysis.sharding:
            yield use.op, "", "", use.origins


def _changed_modules(
    analysis: Analysis, other: Analysis, pairs: dict[ModulePath, ModulePath]
) -> set[ModulePath]:
    """Returns the modules that `other` lacks, or that it exported with another key.

    Any other module's ops differ only by how it was exported: alone, it keeps results that its caller drops,
    and if its export failed, it shows no ops at all.
    """
    keys, other_keys = _keys(analysis), _keys(other)
    seen = _exported_modules(other)
    return {
        path
        for path, own in keys.items()
        if path not in pairs or (pairs[path] in seen and own != other_keys[pairs[path]])
    }


def _keys(analysis: Analysis) -> dict[ModulePath, set[str]]:
    units = {unit.id: unit.key for unit in analysis.units}
    return {module.path: {units.get(name, "") for name in module.units} for module in analysis.modules}


def _exported_modules(analysis: Analysis) -> set[ModulePath]:
    """Returns the modules whose ops are known: those exported alone or in a caller, and those that passed."""
    exported = {unit.id for unit in analysis.units if unit.graphs or unit.fallbacks}
    known: set[ModulePath] = set()
    for module in analysis.modules:
        if module.parent in known or module.status in PASSING or exported.intersection(module.units):
            known.add(module.path)
    return known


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
