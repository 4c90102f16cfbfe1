"""Judges a candidate by two analyses: the one that has the finding, and one with the candidate applied.

A rewrite of an op answers for the finding's source lines, and any other candidate for its modules. What is
new elsewhere was hidden behind the finding, unless it is in a module that had passed.
"""

from collections import Counter

from msgspec.structs import replace

from ttchop.records.depths import DEPTHS, Evidence, reaches, weakest
from ttchop.records.module_paths import is_within
from ttchop.records.run import PASSING, Analysis, Finding, ModuleGraph, Origin
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.records.workaround import Candidate, Cost, Equality
from ttchop.runs.cross_run import CrossRunCoverage
from ttchop.runs.evidence import ModuleCoverage, why_weak
from ttchop.workarounds.methods import METHODS, torch_op_of
from ttchop_cache.digests import Key


class Judge:
    """Judges one candidate for a finding of the analysis `before`."""

    def __init__(self, finding: Finding, before: Analysis, candidate: Candidate) -> None:
        self._finding = finding
        self._before = before
        self._op = candidate.op
        self._by_line = METHODS[candidate.method].changes == "an op"
        self._lines = {(origin.module, origin.source) for origin in finding.origins}

    def harm(self, trial: Analysis) -> str | None:
        """Returns why the candidate is of no use, or None if it does no harm."""
        known = {one.id for one in self._before.findings if one.fails}
        passed = {module.path for module in self._before.modules if module.status in PASSING}
        for other in (one for one in trial.findings if one.fails):
            if other.id == self._finding.id:
                return "it fails as before"
            if other.id not in known and self._holds(other):
                return f"it fails too, as {_describe(other)}"
            if broken := next((path for path in other.modules if path in passed), None):
                return f"it breaks {broken}, with {_describe(other)}"
        return None

    def not_compared(self, equality: Equality) -> str:
        """Returns why the comparison in PyTorch does not cover the call that failed, or "" if it does."""
        if not equality.comparison:
            return equality.why_not
        finding, name = self._finding, torch_op_of(self._op)
        if finding.backward:
            return "gradients are not compared"
        operands = finding.aten.operands if finding.aten and finding.aten.name == name else []
        # For one of its own layers, torch's line may be that of the class.
        lines = {one.source for one in finding.origins if one.torch_op == name and one.source}
        missed = {line for line in lines if not line.startswith("torch/")} - set(equality.sources)
        if missed or (operands and operands[0].shape not in equality.shapes):
            return "the forward pass on the CPU does not make this call, so it was not compared"
        return ""

    def own_doubt(self, trial: Analysis) -> str | None:
        """Returns what is still wrong or undecided in the place that the candidate answers for."""
        for other in trial.findings:
            in_module = other.op == WHOLE_GRAPH and not set(other.modules).isdisjoint(self._finding.modules)
            if (self._holds(other) and not other.info.only_alone) or (other.fails and in_module):
                return f"there is still {_describe(other)}"
        return None

    def doubt(self, trial: Analysis) -> str | None:
        """Returns why a trial does not show a pass at the build's depth, or None if it does."""
        if own := self.own_doubt(trial):
            return own
        # An op that fails only alone is as good as mended, and `evidence` then needs its module to pass.
        serious = replace(trial, findings=tuple(one for one in trial.findings if not one.info.only_alone))
        coverage = CrossRunCoverage(serious, self._before, {one.path: one.path for one in trial.modules})
        for module in self._finding.modules:
            if why := coverage.why_not_covered(self._finding, module):
                return why
        needed = (
            DEPTHS[trial.options.depth].evidence if trial.target_info.tenstorrent_code else "export_matched"
        )
        evidence = self.evidence(trial)
        if evidence is None:
            return "another failure keeps its ops from being tested"
        return None if reaches(evidence, needed) else why_weak(evidence, needed)

    def evidence(self, trial: Analysis) -> Evidence | None:
        """Returns the weakest evidence for the finding's modules, or in one that still fails, for its ops."""
        coverage, found = ModuleCoverage(trial), []
        for path in self._finding.modules:
            module = coverage.modules.get(path)
            if module and module.status in PASSING:
                found.append(module.evidence)
            else:
                verdicts = [
                    trial.verdict(key) for graph in coverage.graphs_of(path) for key in self._ops(graph)
                ]
                found += [one.evidence if one and not one.kind else None for one in verdicts] or [None]
        return weakest(list(filter(None, found))) if all(found) else None

    def cost(self, analysis: Analysis) -> Cost:
        """Returns what the place takes in the first of the finding's modules."""
        first = self._finding.modules[0]
        graphs = ModuleCoverage(analysis).graphs_of(first)
        ops = sum((self._ops(graph, first) for graph in graphs), Counter())
        accounts = [
            [one.memory for key in keys if (one := analysis.verdict(key)) and one.memory]
            for keys in (ops, [graph.test for unit in analysis.units for graph in unit.graphs])
        ]
        whole = analysis.modules[0].status in PASSING or self._finding.modules[0] == analysis.modules[0].path
        return Cost(
            ops=ops.total(),
            op_bytes=max((one.op_bytes for one in accounts[0]), default=None),
            peak_bytes=max((one.peak_bytes for one in accounts[1]), default=None) if whole else None,
        )

    def _ops(self, graph: ModuleGraph, module: str | None = None) -> Counter[Key | None]:
        """Counts a graph's ops in the place, by their tests. With `module`, only those within it."""
        return Counter(
            use.test
            for use in graph.ops
            for origin in use.origins
            if self._is_in_place(origin) and (module is None or is_within(origin.module, module))
        )

    def _holds(self, other: Finding) -> bool:
        return any(map(self._is_in_place, other.origins))

    def _is_in_place(self, origin: Origin) -> bool:
        if self._by_line:
            return (origin.module, origin.source) in self._lines
        return any(is_within(origin.module, path) for path in self._finding.modules)


def _describe(finding: Finding) -> str:
    op = finding.torch_op or finding.op
    return f"{finding.kind}{f' in {op}' if op and op != WHOLE_GRAPH else ''}: {finding.message}"
