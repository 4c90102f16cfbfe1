"""Decides whether a run tested a module well enough to have shown a given failure.

A failure that a run lacks counts as gone only if it did. Diffs and known failures both ask this.
"""

from functools import cached_property
from typing import NamedTuple

from ttchop.records.depths import Evidence, got_through_compiler, reaches, weakest
from ttchop.records.kinds import evidence_needed
from ttchop.records.module_paths import ROOT, ModulePath, is_within
from ttchop.records.options import Options
from ttchop.records.run import FAILING, PASSING, Analysis, Finding, Module
from ttchop.records.verdict import WHOLE_GRAPH


class Requirement(NamedTuple):
    """What a run must have tested to show one failure."""

    evidence: Evidence | None  # the least that would show it; None if an export would
    op: str | None = None
    torch_op: str | None = None
    whole_graph: bool = False  # it shows only in a whole graph, so any other failure there hides it


def requirement_of(finding: Finding, analysis: Analysis) -> Requirement:
    """Returns what another run must have tested to show a finding of `analysis`."""
    tests = [analysis.tests[key] for key in finding.tests if key in analysis.tests]
    depths = {test.verdict.shown_at for test in tests}
    while_compiling = finding.stage is not None and not got_through_compiler(finding.stage)
    evidence = evidence_needed(
        finding.kind,
        shown_at="compile" if while_compiling else depths.pop() if len(depths) == 1 else None,
        level=finding.numbers.level if finding.numbers else "device",
    )
    # Wrong numbers may be laid to one op, though only the whole graph's real values brought them out.
    tested = {test.program.op for test in tests}
    return Requirement(
        evidence, finding.op, finding.torch_op, finding.op == WHOLE_GRAPH or tested == {WHOLE_GRAPH}
    )


class ModuleCoverage:
    """Tells how well one analysis tested each of its modules."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.modules = {module.path: module for module in analysis.modules}

    def why_not_covered(self, path: ModulePath, required: Requirement) -> str | None:
        """Explains why the module could not have shown a failure, or returns None if it could have."""
        module = self.modules.get(path)
        if module is None:
            return "the module was removed"
        if not self.analysis.complete:
            return "the time budget ran out"
        if module.status == "skipped":
            return f"skipped: {module.note}" if module.note else "skipped"
        if module.status == "ir_export_failed":
            return "its export fails"
        strongest = self.analysis.target_info.strongest_evidence(self.analysis.options.depth)
        if strongest == "export_matched" and required.evidence != "export_matched":
            return "the cpu target runs no Tenstorrent code"
        if not reaches(strongest, required.evidence):
            return why_weak(strongest, required.evidence)
        if required.whole_graph and module.status in FAILING:
            return "another failure hides it"
        return self._why_masked(path, required) or self._why_pass_is_weak(module, required)

    def unexported_ancestors(self, path: ModulePath) -> list[ModulePath]:
        """Returns the modules above this one whose export failed."""
        return [other for other in self._unexported if other != path and is_within(path, other)]

    def _why_masked(self, path: ModulePath, required: Requirement) -> str | None:
        """Describes a finding that fails nothing and stands where the failure would, if there is one."""
        for finding in self.analysis.findings:
            if finding.fails or not any(is_within(owner, path) for owner in finding.modules):
                continue
            names = {finding.op, finding.torch_op} - {None}
            same_op = required.op in names or required.torch_op in names
            if finding.info.on_host and (same_op or required.whole_graph or path in finding.modules):
                return f"{finding.torch_op} runs on the host, which is allowed"
            if not finding.info.decided and (same_op or required.whole_graph):
                return f"inconclusive: {finding.message}"
            if finding.info.only_alone and same_op:
                return "the op still fails alone"
        return None

    def _why_pass_is_weak(self, module: Module, required: Requirement) -> str | None:
        """Explains how the pass of a module, or of the op in a module that fails, falls short, if it does."""
        if module.status in PASSING and reaches(module.evidence, required.evidence):
            return None
        op_evidence = None if required.whole_graph else self._op_evidence(module.path, required.op)
        if module.status not in PASSING:
            return (
                why_weak(op_evidence, required.evidence)
                if op_evidence and not reaches(op_evidence, required.evidence)
                else None
            )
        # Another op may have held the module's evidence down while this one passed in full.
        if reaches(op_evidence, required.evidence):
            return None
        return (
            "it was not tested itself"
            if module.evidence is None
            else why_weak(module.evidence, required.evidence)
        )

    def _op_evidence(self, path: ModulePath, op: str | None) -> Evidence | None:
        """Returns the weakest evidence among a module's tests of one op, or None if any of them has none."""
        found: list[Evidence] = []
        uses = (use for unit in self.analysis.units for graph in unit.graphs for use in graph.ops)
        for use in uses:
            if use.op == op and any(origin.module == path for origin in use.origins):
                test = self.analysis.tests.get(use.test) if use.test else None
                if test is None or test.verdict.evidence is None:
                    return None
                found.append(test.verdict.evidence)
        return weakest(found)

    @cached_property
    def _unexported(self) -> list[ModulePath]:
        return [module.path for module in self.analysis.modules if module.status == "ir_export_failed"]


class CrossRunCoverage:
    """Tells whether the analysis `checked` could have shown the findings of the analysis `failing`.

    `paths` maps the module paths of `failing` to those of `checked`.
    """

    def __init__(self, checked: Analysis, failing: Analysis, paths: dict[ModulePath, ModulePath]) -> None:
        self._checked, self._checked_coverage = checked, ModuleCoverage(checked)
        self._failing, self._failing_coverage = failing, ModuleCoverage(failing)
        self._paths = paths

    def why_not_covered(self, finding: Finding, owner: ModulePath) -> str | None:
        """Explains why the checked run could not have shown a finding, or returns None if it could have.

        `owner` is the module that has the finding, by its path in the failing run.
        """
        path = self._paths.get(owner)
        if path is None:
            return "the module was removed"
        unexported = {self._paths.get(other) for other in self._failing_coverage.unexported_ancestors(owner)}
        for ancestor in self._checked_coverage.unexported_ancestors(path):
            # Alone, a module may pass where it failed as part of its parent's graph.
            if ancestor not in unexported:
                return f"the export of {ancestor} fails"
        required = requirement_of(finding, self._failing)
        return (
            self._checked_coverage.why_not_covered(self._tested_through(owner, path), required)
            or self._why_less_strict(finding, required)
            or self._why_original_falls_short(path)
        )

    def _tested_through(self, owner: ModulePath, path: ModulePath) -> ModulePath:
        """Returns the module of the checked run through which both runs tested the one at `path`."""
        if self._checked.options.root_only and self._failing.options.root_only:
            return ROOT
        if self._checked.front_end_info.original and self._failing.front_end_info.original:
            # The original ttchop tests only the first occurrence of each unique module.
            first = _first_occurrence(self._checked, path)
            if self._paths.get(_first_occurrence(self._failing, owner)) == first:
                return first
        return path

    def _why_less_strict(self, finding: Finding, required: Requirement) -> str | None:
        """Names an option or a target of the checked run that would have let the finding through."""
        checked, failing = self._checked, self._failing
        if finding.backward and not checked.options.backward:
            return "the backward pass was not tested"
        if finding.info.wrong_numbers and _may_be_looser(checked.options, failing.options):
            return "the tolerance is looser"
        may_be_in_kernel = (
            finding.info.in_kernels and failing.target_info.executes_kernels and required.evidence == "ran"
        )
        if _has_too_large(failing, finding) and not any(
            test.verdict.memory for test in checked.tests.values()
        ):
            return "its memory was not counted"
        if may_be_in_kernel and not checked.target_info.executes_kernels:
            return "the mock card executes no kernels"
        return None

    def _why_original_falls_short(self, path: ModulePath) -> str | None:
        """Explains why the checked run shows too little, if the original ttchop made it."""
        if not self._checked.front_end_info.original:
            return None
        if not self._failing.front_end_info.original:
            return "the original ttchop can pass a module without testing all of it"
        for other in self._checked.findings:
            if other.op is None and not other.info.stops_export and path in other.modules:
                return "the test run ended without a report"
        return None


def why_weak(evidence: Evidence, needed: Evidence | None) -> str:
    """Says what a pass lacks of the evidence that is needed."""
    if evidence == "compiled":
        return "it was only compiled"
    return "no kernels were built" if needed == "ran" else "no numbers were compared"


def _has_too_large(analysis: Analysis, finding: Finding) -> bool:
    return any(key in analysis.tests and analysis.tests[key].verdict.too_large for key in finding.tests)


def _may_be_looser(checked: Options, failing: Options) -> bool:
    """Returns whether the tolerance of `checked` may accept numbers that the one of `failing` refused."""
    if checked.pcc < failing.pcc:
        return True
    if checked.max_error is None or failing.max_error is None:
        # The default depends on the dtype, so a bound that was set cannot be ranked against it.
        return checked.max_error != failing.max_error
    return checked.max_error > failing.max_error


def _first_occurrence(analysis: Analysis, path: ModulePath) -> ModulePath:
    return next((unit.occurrences[0] for unit in analysis.units if path in unit.occurrences), path)
