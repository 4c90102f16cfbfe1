"""Why one run's silence about a failure that the other has proves nothing."""

from ttchop.records.run import ROOT, Analysis, Finding
from ttchop.runs.proof import Proof, claim_of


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
