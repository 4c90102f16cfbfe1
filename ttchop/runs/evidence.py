"""Whether the absence of a failure shows that it is gone. Diffs and known failures both ask this."""

from functools import cached_property
from typing import NamedTuple

from ttchop.records.depths import Evidence, reaches, weakest
from ttchop.records.front_ends import ORIGINAL
from ttchop.records.module_paths import ROOT, is_within
from ttchop.records.run import FAILING, PASSING, Analysis, Finding, Module
from ttchop.records.verdict import WHOLE_GRAPH

# These arise in export, before any target sees the model.
EXPORT_KINDS = ("trace_error", "cpu_fallback")


class Claim(NamedTuple):
    """A failure that is said to be gone."""

    needs: Evidence | None  # the least evidence that would have shown it; None if an export would
    op: str | None = None
    torch_op: str | None = None
    whole: bool = False  # it takes the module's whole graph, so any other failure there hides it


def claim_of(finding: Finding) -> Claim:
    needs: Evidence | None
    if finding.kind in EXPORT_KINDS:
        needs = None
    elif finding.kind == "mismatch":
        needs = "export_matched" if finding.numbers and finding.numbers.level == "export" else "matched"
    elif finding.kind == "unsupported" or finding.stage in ("stablehlo", "ttir", "ttnn"):
        needs = "compiled"
    else:
        needs = "ran"
    return Claim(needs, finding.op, finding.torch_op, whole=finding.op == WHOLE_GRAPH)


class Proof:
    """What one analysis can vouch for."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.modules = {module.path: module for module in analysis.modules}

    @property
    def original(self) -> bool:
        return self.analysis.toolchain.front_end == ORIGINAL

    @property
    def ceiling(self) -> Evidence:
        """The strongest evidence that the target and depth allow."""
        if self.analysis.toolchain.target == "cpu":
            return "export_matched"
        if self.analysis.options.depth == "compile":
            return "compiled"
        computes = self.analysis.toolchain.target in ("device", "sim") and not self.original
        return "matched" if computes else "ran"

    def doubt(self, path: str, claim: Claim) -> str | None:
        """Why the module at `path` does not bear the claim out, or None if it does."""
        module = self.modules.get(path)
        if module is None:
            return "the module was removed"
        if not self.analysis.complete:
            return "the time budget ran out"
        if module.status == "skipped":
            return f"skipped: {module.note}" if module.note else "skipped"
        if module.status == "ir_export_failed":
            return "its export fails"
        if self.ceiling == "export_matched" and claim.needs != "export_matched":
            return "the cpu target runs no Tenstorrent code"
        if not reaches(self.ceiling, claim.needs):
            return "it was only compiled" if self.ceiling == "compiled" else "no numbers were compared"
        if claim.whole and module.status in FAILING:
            return "another failure hides it"
        return self._excuse(path, claim) or self._weakness(module, claim)

    def untraced_ancestors(self, path: str) -> list[str]:
        return [other for other in self._untraced if other != path and is_within(path, other)]

    def _excuse(self, path: str, claim: Claim) -> str | None:
        """A finding that fails nothing, and stands where the failure would."""
        for finding in self.analysis.findings:
            if finding.fails or not any(is_within(owner, path) for owner in finding.modules):
                continue
            names = {finding.op, finding.torch_op} - {None}
            same = claim.op in names or claim.torch_op in names
            if finding.kind == "cpu_fallback" and (same or claim.whole or path in finding.modules):
                return f"{finding.torch_op} runs on the host, which is allowed"
            if finding.kind == "inconclusive" and (same or claim.whole):
                return f"inconclusive: {finding.message}"
            if finding.kind == "isolated_only" and same:
                return "the op still fails alone"
        return None

    def _weakness(self, module: Module, claim: Claim) -> str | None:
        if module.status not in PASSING or reaches(module.evidence, claim.needs):
            return None
        # Another op may have held the module's evidence down while this one passed in full.
        if not claim.whole and reaches(self._op_evidence(module.path, claim.op), claim.needs):
            return None
        if module.evidence is None:
            return "it was not tested itself"
        return "it was only compiled" if module.evidence == "compiled" else "no numbers were compared"

    def _op_evidence(self, path: str, op: str | None) -> Evidence | None:
        found: list[Evidence] = []
        for unit in self.analysis.units:
            for use in (use for graph in unit.graphs for use in graph.ops if use.op == op):
                if any(origin.module == path for origin in use.origins):
                    test = self.analysis.tests.get(use.test or "")
                    if test is None or test.verdict.evidence is None:
                        return None
                    found.append(test.verdict.evidence)
        return weakest(found)

    @cached_property
    def _untraced(self) -> list[str]:
        return [module.path for module in self.analysis.modules if module.status == "ir_export_failed"]


class Witness:
    """A run that lacks a failure, held against the run that has it."""

    def __init__(self, silent: Analysis, failing: Analysis, paths: dict[str, str]) -> None:
        self._silent = Proof(silent)
        self._failing = Proof(failing)
        self._paths = paths  # the failing run's -> the silent run's

    def doubt(self, finding: Finding, owner: str) -> str | None:
        """None if the silent run would have shown `finding` in `owner`, a path of the failing run."""
        path = self._paths.get(owner)
        if path is None:
            return "the module was removed"
        untraced = {self._paths.get(other) for other in self._failing.untraced_ancestors(owner)}
        for ancestor in self._silent.untraced_ancestors(path):
            # Alone, a module may pass where it failed as part of its parent's graph.
            if ancestor not in untraced:
                return f"the export of {ancestor} fails"
        reason = self._silent.doubt(self._stand_in(owner, path), claim_of(finding))
        return reason or self._laxer(finding) or self._original(finding, path)

    def _stand_in(self, owner: str, path: str) -> str:
        """The module through which both runs tested this one."""
        if self._silent.analysis.options.root_only and self._failing.analysis.options.root_only:
            return ROOT
        if self._silent.original and self._failing.original:
            first = _first_of_group(self._silent.analysis, path)
            if self._paths.get(_first_of_group(self._failing.analysis, owner)) == first:
                return first
        return path

    def _laxer(self, finding: Finding) -> str | None:
        silent, failing = self._silent.analysis, self._failing.analysis
        if finding.backward and not silent.options.backward:
            return "the backward pass was not tested"
        if finding.kind == "mismatch" and _looser(silent, failing):
            return "the tolerance is looser"
        on_card = failing.toolchain.target in ("device", "sim") and claim_of(finding).needs == "ran"
        if finding.kind in ("crash", "timeout") and on_card and silent.toolchain.target == "mock":
            return "the mock card executes no kernels"
        return None

    def _original(self, finding: Finding, path: str) -> str | None:
        if not self._silent.original:
            return None
        if not self._failing.original:
            return "the original ttchop can pass a module without testing all of it"
        for other in self._silent.analysis.findings:
            if other.op is None and other.kind != "trace_error" and path in other.modules:
                return "the test run ended without a report"
        return None


def _looser(silent: Analysis, failing: Analysis) -> bool:
    now, then = silent.options, failing.options
    if now.pcc < then.pcc:
        return True
    if now.max_error is None or then.max_error is None:
        # The default depends on the dtype, so a bound that was set cannot be ranked against it.
        return now.max_error != then.max_error
    return now.max_error > then.max_error


def _first_of_group(analysis: Analysis, path: str) -> str:
    return next((unit.occurrences[0] for unit in analysis.units if path in unit.occurrences), path)
