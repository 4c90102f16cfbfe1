"""Decides whether a run shows that a failure is gone. Diffs and known failures both ask this.

That the run lacks the failure is not enough. It counts as gone only on all of this evidence:

1. The module in whose export it showed was exported again, alone or within a caller that passed.
2. The op is in those graphs if the model still calls it: it is not left to the host, or listed as untested.
3. Each test that could hold the failure passed, with the evidence that it needs. These are the op's own
   tests, or the whole graphs if it showed only there. On several chips they are always the whole graphs, as
   no op is tested alone.

runs/cross_run.py adds what follows from knowing the run that had the failure.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from ttchop.records.depths import Evidence, reaches, weakest
from ttchop.records.module_paths import ModulePath, is_within
from ttchop.records.run import PASSING, Analysis, Finding, Module, ModuleGraph, OpUse, UniqueModule, Untested

# Tells whether a finding or an untested call was in a module in the run that had the failure too.
WasThere = Callable[[Finding | Untested, ModulePath], bool]


class Requirement(NamedTuple):
    """What a run must have tested to show one failure."""

    evidence: Evidence | None  # the least that would show it; None if an export would
    is_op: Callable[[str], bool] = lambda name: False  # whether it is of this StableHLO or torch op
    names_torch_op: bool = False  # else any torch op may have led to it
    whole_graph: bool = False  # it may show only in a whole graph
    shown_in: ModulePath | None = None  # the module whose export shows it, if that is not its own
    backward: bool = False
    cut_out: str | None = None  # the --module of the build that showed it

    def is_any(self, *ops: str | None) -> bool:
        return any(self.is_op(op) for op in ops if op)

    def uses(self, graph: ModuleGraph) -> list[OpUse]:
        """Returns the ops of a graph that could have the failure."""
        return [use for use in graph.ops if self.is_any(use.op, *(one.torch_op for one in use.origins))]


class ModuleCoverage:
    """Tells how well one analysis tested each of its modules."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.modules = {module.path: module for module in analysis.modules}
        self._units = {unit.id: unit for unit in analysis.units}

    def why_not_covered(
        self, path: ModulePath, required: Requirement, was_there: WasThere = lambda *_: False
    ) -> str | None:
        """Explains why the module could not have shown a failure, or returns None if it could have."""
        owner, module = self.modules.get(path), self.modules.get(required.shown_in or path)
        if owner is None or module is None:
            return "the module was removed"
        if self.analysis.sharding and required.evidence:
            if self.analysis.options.module != required.cut_out:
                return "--module changes the shardings that reach it"
            required = required._replace(whole_graph=True)
        if not self.analysis.complete:
            return self.analysis.why_incomplete
        for one in (module,) if self.analysis.options.root_only else (owner, module):
            if one.status == "skipped":
                return f"skipped: {one.note}" if one.note else "skipped"
        if module.status == "ir_export_failed":
            return "its export fails" if module is owner else f"the export of {module.path} fails"
        strongest = self.analysis.target_info.strongest_evidence(self.analysis.options.depth)
        if strongest == "export_matched" and required.evidence != "export_matched":
            return why_not_on_cpu(bool(self.analysis.sharding))
        if not reaches(strongest, required.evidence):
            return why_weak(strongest, required.evidence)
        return next(self._doubts(path, required, was_there), None) or self._why_not_passed(module, required)

    def lineage(self, path: ModulePath) -> Iterator[Module]:
        """Yields a module, and then those above it."""
        module = self.modules.get(path)
        for _ in self.modules:  # a damaged run may have a loop
            if module is None:
                return
            yield module
            module = self.modules.get(module.parent) if module.parent else None

    def units_of(self, module: Module) -> list[UniqueModule]:
        return [self._units[name] for name in module.units if name in self._units]

    def graphs_of(self, path: ModulePath) -> list[ModuleGraph]:
        """Returns the graphs that hold a module's ops: for each of its calls its own, or else a caller's."""
        graphs: list[ModuleGraph] = []
        for module in self.lineage(path):
            units = self.units_of(module)
            graphs += [graph for unit in units for graph in unit.graphs]
            if units and all(unit.graphs or unit.fallbacks for unit in units):
                break
        return graphs

    def unexported_ancestors(self, path: ModulePath) -> list[ModulePath]:
        """Returns the modules above this one whose export failed."""
        return [other for other in self.unexported if other != path and is_within(path, other)]

    @cached_property
    def unexported(self) -> list[ModulePath]:
        """The modules whose export failed or timed out."""
        return [module.path for module in self.analysis.modules if module.status == "ir_export_failed"]

    def _doubts(self, path: ModulePath, required: Requirement, was_there: WasThere) -> Iterator[str]:
        """Describes each untested call and each finding that may stand where the failure would."""
        scope = (required.shown_in or path) if required.whole_graph else path
        # Whether an op of another name can take the failure with it, when it leaves the graph.
        by_any_op = required.evidence is not None and (required.whole_graph or not required.names_torch_op)
        for call in self.analysis.untested:
            same, inside = required.is_op(call.torch_op), is_within(call.module, scope)
            if (same and inside) or ((same or (inside and by_any_op)) and not was_there(call, call.module)):
                yield f"{call.torch_op} is untested: {call.reason}"
        for finding in self.analysis.findings:
            same, info = required.is_any(finding.op, finding.torch_op), finding.info
            for module in finding.modules:
                inside = is_within(module, scope)
                # The host may be given an op under the name of a part of it.
                in_its_place = info.on_host and (by_any_op or (module == path and required.evidence))
                undecided = required.whole_graph and not info.decided
                # An op that moved out of the module still counts, unless it is a failure in its new place.
                matters = (same and (inside or not finding.fails)) or (inside and (in_its_place or undecided))
                # Without programs to compare, the op's old finding may have taken over more of its calls.
                absorbs = same and module == path and self.analysis.tests.keys().isdisjoint(finding.tests)
                if absorbs or (matters and not was_there(finding, module)):
                    yield _in_the_way(finding)

    def _why_not_passed(self, module: Module, required: Requirement) -> str | None:
        """Explains how the tests that could hold a failure fall short of showing it gone, if they do."""
        if required.evidence is None:
            return None
        graphs = self.graphs_of(module.path)
        if required.backward and graphs and not any(graph.backward for graph in graphs):
            return "it has no backward graph"
        passed = module.status in PASSING
        if passed and reaches(module.evidence, required.evidence):
            return None
        # Another op may fail the module, or hold its evidence down, while these tests passed in full.
        wholes = [self.analysis.verdict(graph.test) for graph in graphs]
        if required.whole_graph:
            verdicts = wholes
            if not passed and (not wholes or any(verdict and verdict.kind for verdict in wholes)):
                return "another failure hides it"
        else:
            verdicts = [self.analysis.verdict(use.test) for graph in graphs for use in required.uses(graph)]
            verdicts = [one for one in verdicts if not (one and one.kind)]  # `_doubts` has weighed the others
            verdicts += [whole for graph, whole in zip(graphs, wholes, strict=True) if not graph.ops]
        if not verdicts and not passed:
            return None  # its graphs no longer hold the op
        shown = [verdict.evidence if verdict else None for verdict in verdicts] or [module.evidence]
        evidence = weakest(list(filter(None, shown))) if all(shown) else None
        if evidence is None:
            return "it was not tested itself"
        return None if reaches(evidence, required.evidence) else why_weak(evidence, required.evidence)


def _in_the_way(finding: Finding) -> str:
    """Says how a finding keeps another failure from showing."""
    if finding.info.on_host:
        return f"{finding.torch_op} runs on the host{'' if finding.fails else ', which is allowed'}"
    if not finding.info.decided:
        return f"inconclusive: {finding.message}"
    return "the op still fails alone" if finding.info.only_alone else "another failure hides it"


def why_not_on_cpu(sharded: bool) -> str:
    """Says what a pass on the cpu target lacks."""
    return f"the cpu target {'checks only the partitioning' if sharded else 'runs no Tenstorrent code'}"


def why_weak(evidence: Evidence, needed: Evidence | None) -> str:
    """Says what a pass lacks of the evidence that is needed."""
    if evidence == "compiled":
        return "it was only compiled"
    return "no kernels were built" if needed == "ran" else "no numbers were compared"
