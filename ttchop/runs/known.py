"""Matches known failures with findings: which findings a ticket excuses, and which tickets no longer fit.

An entry is a pattern, and a later failure may match it by chance. So it excuses one cause, and none if it
matches several. Only the entries and the run count, so that every store gives the same answer.
"""

import json
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial

from ttchop.records.cause import normalize_message
from ttchop.records.depths import Evidence, reaches
from ttchop.records.kinds import KINDS, evidence_needed
from ttchop.records.module_paths import ROOT, ModulePath, is_within
from ttchop.records.options import KnownFailure
from ttchop.records.run import Analysis, Finding, KnownOutcome, ModelRun
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.runs.evidence import ModuleCoverage, Requirement

_MOST_NAMED = 5
_LONGEST_QUOTE = 60


def match_known(analysis: Analysis | None, entries: Sequence[KnownFailure]) -> tuple[KnownOutcome, ...]:
    """Returns what became of each entry, in order.

    A finding is excused only if entries cover every module that it shows in, so a known failure that spreads
    fails the run.
    """
    if analysis is None or not entries:
        return tuple(KnownOutcome(entry, "not_tested") for entry in entries)
    failing = [finding for finding in analysis.findings if finding.fails]
    covering = {finding.id: _covering(finding, entries) for finding in failing}
    covered = {entry: [one for one in failing if entry in covering[one.id]] for entry in entries}
    too_wide = {entry for entry in entries if len(_causes(entry, covered[entry])) > 1}
    excused = {name for name, its in covering.items() if its and too_wide.isdisjoint(its)}
    coverage = ModuleCoverage(analysis)
    outcomes = []
    for entry in entries:
        own = [one for one in covered[entry] if one.id in excused]
        other = [one for one in failing if one.id not in excused and _in_same_place(entry, one)]
        if entry in too_wide:
            outcomes.append(KnownOutcome(entry, "differs", _ids(covered[entry]), _too_wide(covered[entry])))
        elif own:
            outcomes.append(KnownOutcome(entry, "fails", _ids(own), _names_no_cause(entry, own[0])))
        elif other:
            outcomes.append(KnownOutcome(entry, "differs", _ids(other)))
        elif matching(entry, failing):
            outcomes.append(KnownOutcome(entry, "fails", note="narrower entries cover all that it matches"))
        elif reason := _why_not_shown_gone(entry, coverage):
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
        if name in findings
        and (not causes.get(known.entry) or _cause(known.entry, findings[name]) in causes[known.entry])
    }


def _ids(findings: Iterable[Finding]) -> tuple[str, ...]:
    return tuple(finding.id for finding in findings)


def _covering(finding: Finding, entries: Sequence[KnownFailure]) -> set[KnownFailure]:
    """Returns the narrowest entries that match a finding in each of its modules, or none if one has none."""
    fitting = [one for one in entries if _matches_cause(one, finding)]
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
    return finding.kind, finding.op, finding.torch_op, message


def _causes(entry: KnownFailure, findings: Iterable[Finding]) -> set[object]:
    """Returns the causes of the failures that an entry matches."""
    return {_cause(entry, finding) for finding in matching(entry, findings)}


def _too_wide(findings: list[Finding]) -> str:
    keys = list(dict.fromkeys(map(_keys_for, findings)))
    apart = "" if len(keys) == len(findings) else ", with a message to tell them apart"
    listed = "; ".join(keys[:_MOST_NAMED])
    return f"it matches several causes, so it excuses none. Give each an entry of its own ({listed}){apart}"


def _names_no_cause(entry: KnownFailure, finding: Finding) -> str:
    """Says what an entry excuses, if it would as well excuse any other failure in that one's place."""
    if entry.op or entry.message:
        return ""
    return f"it names no cause, and would excuse another in its place. Give it {_keys_for(finding)}"


def _keys_for(finding: Finding) -> str:
    """Returns the keys of an entry that stands for this finding's cause."""
    op = finding.torch_op or finding.op
    cause = f'op = "{op}"' if op else f"message = {json.dumps(finding.message[:_LONGEST_QUOTE])}"
    return f'kind = "{finding.kind}" and {cause}'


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


def _why_not_shown_gone(entry: KnownFailure, coverage: ModuleCoverage) -> str | None:
    """Explains why the run could not have shown the entry's failure, or returns None if it could have."""
    analysis = coverage.analysis
    paths = {path for path in coverage.modules if _matches_module(entry, path)}
    if not paths:
        return f"the model has no module {entry.module}"
    for failed in coverage.unexported:
        if any(is_within(path, failed) for path in paths):
            return f"the export of {failed} fails"
    tops = [module.path for module in analysis.modules if module.path in paths and module.parent not in paths]
    return next(filter(None, (_why_not_any(entry, path, coverage) for path in tops)), None)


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
