"""Matches known failures with findings: which findings a ticket excuses, and which tickets no longer fit."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ttchop.records.cause import normalize_message
from ttchop.records.kinds import evidence_needed
from ttchop.records.module_paths import ROOT, ModulePath, is_within
from ttchop.records.options import KnownFailure
from ttchop.records.run import Analysis, Finding, KnownOutcome
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.runs.evidence import ModuleCoverage, Requirement


def match_known(analysis: Analysis | None, entries: Sequence[KnownFailure]) -> tuple[KnownOutcome, ...]:
    """Returns what became of each entry, in order.

    A finding is excused only if entries cover every module that it shows in, so a known failure that spreads
    fails the run.
    """
    if analysis is None or not entries:
        return tuple(KnownOutcome(entry, "not_tested") for entry in entries)
    failing = [finding for finding in analysis.findings if finding.fails]
    excused = [finding for finding in failing if _is_excused(finding, entries)]
    blocking = [finding for finding in failing if finding not in excused]
    coverage = ModuleCoverage(analysis)
    outcomes = []
    for entry in entries:
        own = tuple(
            found.id
            for found in excused
            if _matches_cause(entry, found) and _matches_any_module(entry, found)
        )
        other = tuple(found.id for found in blocking if _in_same_place(entry, found))
        if own:
            outcomes.append(KnownOutcome(entry, "fails", own))
        elif other:
            outcomes.append(KnownOutcome(entry, "differs", other))
        else:
            outcomes.append(KnownOutcome(entry, "passes" if _shown_gone(entry, coverage) else "not_tested"))
    return tuple(outcomes)


def _is_excused(finding: Finding, entries: Sequence[KnownFailure]) -> bool:
    """Returns whether, for each module of the finding, some entry matches both it and the cause."""
    fitting = [entry for entry in entries if _matches_cause(entry, finding)]
    return all(any(_matches_module(entry, path) for entry in fitting) for path in finding.modules or (ROOT,))


def _matches_cause(entry: KnownFailure, finding: Finding) -> bool:
    return (
        entry.kind in (None, finding.kind)
        and (entry.op is None or _matches_op(entry.op, finding))
        and (entry.message is None or _matches_message(entry.message, finding))
    )


def _matches_op(op: str, finding: Finding) -> bool:
    """Returns whether `op`, which may be a glob or lack a namespace, is the StableHLO or the torch op."""
    names = [name.replace("::", ".") for name in (finding.op, finding.torch_op) if name]
    pattern = op.replace("::", ".")
    return any(fnmatchcase(name, pattern) or fnmatchcase(name.partition(".")[2], pattern) for name in names)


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


def _shown_gone(entry: KnownFailure, coverage: ModuleCoverage) -> bool:
    """Returns whether the entry's modules were tested well enough to have shown its failure."""
    for finding in coverage.analysis.findings:
        may_hide_it = finding.info.stops_export or (not finding.fails and _in_same_place(entry, finding))
        if may_hide_it and _matches_any_module(entry, finding):
            return False
    paths = [path for path in coverage.modules if _matches_module(entry, path)]
    topmost = [path for path in paths if coverage.modules[path].parent not in paths]
    required = Requirement(
        evidence_needed(entry.kind), op=entry.op, torch_op=entry.op, whole_graph=entry.op == WHOLE_GRAPH
    )
    return bool(topmost) and not any(
        coverage.why_not_covered(path, required) or coverage.unexported_ancestors(path) for path in topmost
    )
