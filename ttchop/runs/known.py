"""Matches known failures with findings: which findings a ticket excuses, and which tickets no longer fit.

An entry is a pattern, and a later failure may match it by chance. So an entry stands for the causes that it
matched at first, and excuses no other.
"""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial

from ttchop.records.cause import normalize_message
from ttchop.records.depths import Evidence, reaches
from ttchop.records.kinds import KINDS, evidence_needed
from ttchop.records.module_paths import ROOT, ModulePath, is_within
from ttchop.records.options import KnownFailure
from ttchop.records.run import Analysis, Finding, KnownOutcome, ModelRun
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.runs.cross_run import CrossRunCoverage, evidence_against
from ttchop.runs.evidence import ModuleCoverage, Requirement
from ttchop.text import some

_MOST_NAMED = 3
_FirstCauses = Mapping[KnownFailure, set[object]]


def match_known(
    analysis: Analysis | None,
    entries: Sequence[KnownFailure],
    firsts: Mapping[KnownFailure, Analysis] | None = None,
) -> tuple[KnownOutcome, ...]:
    """Returns what became of each entry, in order. `firsts` has the result in which each first matched.

    A finding is excused only if entries cover every module that it shows in, so a known failure that spreads
    fails the run.
    """
    if analysis is None or not entries:
        return tuple(KnownOutcome(entry, "not_tested") for entry in entries)
    firsts = firsts or {}
    causes = {entry: _causes(entry, first.findings) for entry, first in firsts.items()}
    failing = [finding for finding in analysis.findings if finding.fails]
    excusing = {finding.id: _excusing(finding, entries, causes) for finding in failing}
    coverage = ModuleCoverage(analysis)
    outcomes = []
    for entry in entries:
        own = [finding for finding in failing if entry in excusing[finding.id]]
        other = [one for one in failing if not excusing[one.id] and _in_same_place(entry, one)]
        note = _note(entry, own, [one for one in matching(entry, other) if _is_new(entry, one, causes)])
        if own:
            outcomes.append(KnownOutcome(entry, "fails", tuple(finding.id for finding in own), note))
        elif other:
            outcomes.append(KnownOutcome(entry, "differs", tuple(finding.id for finding in other), note))
        elif any(not _is_new(entry, finding, causes) for finding in matching(entry, failing)):
            outcomes.append(KnownOutcome(entry, "fails", note="narrower entries cover all that it matches"))
        elif reason := _why_not_shown_gone(entry, coverage, firsts.get(entry)):
            outcomes.append(KnownOutcome(entry, "not_tested", note=reason))
        else:
            outcomes.append(KnownOutcome(entry, "passes"))
    return tuple(outcomes)


def matching(entry: KnownFailure, findings: Iterable[Finding]) -> list[Finding]:
    """Returns the failures that an entry matches in at least one of their modules."""
    return [
        one
        for one in findings
        if one.fails and _matches_cause(entry, one) and _matches_any_module(entry, one)
    ]


def tickets_since(old: ModelRun, new: ModelRun) -> dict[str, str]:
    """Returns the new run's tickets by finding id, less those whose entry had other causes in the old run."""
    if old.analysis is None or new.analysis is None:
        return new.tickets
    causes = {known.entry: _causes(known.entry, old.analysis.findings) for known in old.known}
    findings = {finding.id: finding for finding in new.analysis.findings}
    return {
        name: known.entry.ticket
        for known in reversed(new.known)
        if known.state == "fails"
        for name in known.findings
        if name in findings and not _is_new(known.entry, findings[name], causes)
    }


def _excusing(finding: Finding, entries: Sequence[KnownFailure], causes: _FirstCauses) -> set[KnownFailure]:
    """Returns the narrowest entries that match a finding in each of its modules, or none if one has none."""
    fitting = [one for one in entries if _matches_cause(one, finding) and not _is_new(one, finding, causes)]
    chosen = set()
    for path in finding.modules or (ROOT,):
        here = [entry for entry in fitting if _matches_module(entry, path)]
        if not here:
            return set()
        narrowest = max(map(_narrowness, here))
        chosen |= {entry for entry in here if _narrowness(entry) == narrowest}
    return chosen


def _narrowness(entry: KnownFailure) -> tuple[bool, ...]:
    """Ranks entries by the keys that they set. A message says the most of a cause, and a module the least."""
    return tuple(value is not None for value in (entry.message, entry.op, entry.kind, entry.module))


def _cause(entry: KnownFailure, finding: Finding) -> object:
    """Returns what identifies a finding's cause. Where the entry gives a message, the rest of it may vary."""
    message = entry.message or normalize_message(finding.message)
    return finding.kind, finding.op, finding.torch_op, finding.backward, message


def _causes(entry: KnownFailure, findings: Iterable[Finding]) -> set[object]:
    """Returns the causes of the failures that an entry matches."""
    return {_cause(entry, finding) for finding in matching(entry, findings)}


def _is_new(entry: KnownFailure, finding: Finding, causes: _FirstCauses) -> bool:
    """Returns whether the entry stands for other causes than this finding's."""
    first = causes.get(entry)
    return _cause(entry, finding) not in first if first else False


def _note(entry: KnownFailure, own: list[Finding], new: list[Finding]) -> str:
    """Names the `new` causes that an entry matches and does not excuse, or its `own` if they are several."""

    def named(findings: list[Finding]) -> str:
        names = [f"{one.kind} in {one.torch_op or one.op or 'the export'}" for one in findings]
        return some(names, _MOST_NAMED)

    if new:
        return f"it was listed for another cause than {named(new)}, which needs an entry of its own"
    if (causes := len(_causes(entry, own))) > 1:
        return f"it covers {causes} different causes ({named(own)}). Give each an entry of its own"
    return ""


def _matches_cause(entry: KnownFailure, finding: Finding) -> bool:
    return (
        entry.kind in (None, finding.kind)
        and (entry.op is None or _matches_op(entry.op, finding))
        and (entry.message is None or _matches_message(entry.message, finding))
    )


def _matches_op(op: str, finding: Finding) -> bool:
    """Returns whether `op` is the finding's StableHLO or torch op."""
    return any(_names_op(op, name) for name in (finding.op, finding.torch_op) if name)


def _names_op(pattern: str, op: str) -> bool:
    """Returns whether a pattern, which may be a glob or lack a namespace, names an op."""
    pattern, op = pattern.replace("::", "."), op.replace("::", ".")
    return fnmatchcase(op, pattern) or fnmatchcase(op.partition(".")[2], pattern)


def _matches_message(text: str, finding: Finding) -> bool:
    if text in finding.message:
        return True
    # Sizes and addresses may differ from those in the ticket, but noise alone describes nothing.
    wanted = normalize_message(text)
    return wanted.strip("N ") != "" and wanted in normalize_message(finding.message)


def _matches_module(entry: KnownFailure, path: ModulePath) -> bool:
    """Returns whether a module is one that the entry names by path or glob, or lies below one."""
    if entry.module is None or is_within(path, entry.module):
        return True
    pattern = entry.module.replace("[", "[[]")
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")


def _matches_any_module(entry: KnownFailure, finding: Finding) -> bool:
    return any(_matches_module(entry, path) for path in finding.modules or (ROOT,))


def _in_same_place(entry: KnownFailure, finding: Finding) -> bool:
    """Returns whether a finding is in the entry's module or, if the entry names none, has its op."""
    if entry.module is not None:
        return _matches_any_module(entry, finding)
    return entry.op is None or _matches_op(entry.op, finding)


def _why_not_shown_gone(entry: KnownFailure, coverage: ModuleCoverage, first: Analysis | None) -> str | None:
    """Explains why the run could not have shown the entry's failure, or returns None if it could have."""
    analysis = coverage.analysis
    paths = {path for path in coverage.modules if _matches_module(entry, path)}
    if not paths:
        return f"the model has no module {entry.module}"
    for failed in coverage.unexported:
        if any(is_within(path, failed) for path in paths):
            return f"the export of {failed} fails"
    tops = [module.path for module in analysis.modules if module.path in paths and module.parent not in paths]
    reasons = (
        _why_not_as_at_first(entry, path, coverage, first) if first else _why_not_any(entry, path, coverage)
        for path in tops
    )
    return next(filter(None, reasons), None)


def _why_not_as_at_first(
    entry: KnownFailure, path: ModulePath, coverage: ModuleCoverage, first: Analysis
) -> str | None:
    """Explains why a module could not have shown the failures that the entry matched at first."""
    cross_run = CrossRunCoverage(coverage.analysis, first, {})
    for finding in matching(entry, first.findings):
        whole = any(first.tests[key].program.op == WHOLE_GRAPH for key in finding.tests if key in first.tests)
        required = _requirement(entry, path, coverage, evidence_against(finding, first), whole)
        if reason := coverage.why_not_covered(path, required) or cross_run.why_built_otherwise(
            finding, required
        ):
            return reason
    return None


def _why_not_any(entry: KnownFailure, path: ModulePath, coverage: ModuleCoverage) -> str | None:
    """Explains why a module could not have shown some failure that the entry can match."""
    # These may be laid to an op in a module, though only the model's whole graph shows them.
    whole = entry.kind is None or KINDS[entry.kind].lacks_memory or KINDS[entry.kind].wrong_numbers
    required = _requirement(entry, path, coverage, evidence_needed(entry.kind), whole)
    reason = coverage.why_not_covered(path, required)
    if reason and entry.kind is None and not reaches(coverage.analysis.evidence, required.evidence):
        return f"{reason}, and without a kind it may be for wrong numbers"
    return reason


def _requirement(
    entry: KnownFailure, path: ModulePath, coverage: ModuleCoverage, evidence: Evidence | None, whole: bool
) -> Requirement:
    """Returns what a run must have tested in a module. With `whole`, that includes the model's graph."""
    required = Requirement(evidence, whole_graph=True)
    if entry.op is not None:
        required = Requirement(
            evidence,
            is_op=partial(_names_op, entry.op),
            names_torch_op=entry.op.startswith("aten"),
            whole_graph=_names_op(entry.op, WHOLE_GRAPH),
        )
    graphs = coverage.graphs_of(path)
    if (
        not required.whole_graph
        and graphs
        and all(graph.ops and not required.uses(graph) for graph in graphs)
    ):
        # An op that no graph holds cannot fail in any way, at any depth.
        return required._replace(evidence=evidence and "compiled")
    return required._replace(whole_graph=True, shown_in=ROOT) if whole else required
