"""Matches known failures with findings: which findings a ticket excuses, and which tickets no longer fit.

An entry is a pattern, and a later failure may match it by chance. So an entry stands for the causes that it
matched at first, and excuses no other.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial

from ttchop.records.cause import normalize_message
from ttchop.records.depths import reaches
from ttchop.records.kinds import KINDS, evidence_needed
from ttchop.records.module_paths import ROOT, ModulePath, is_within
from ttchop.records.options import KnownFailure, ModelSpec
from ttchop.records.run import Analysis, Finding, KnownOutcome, ModelRun
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.runs.evidence import ModuleCoverage, Requirement
from ttchop.text import some
from ttchop_cache import Store, key_of

_MOST_NAMED = 3


def judge_known(analysis: Analysis | None, spec: ModelSpec, store: Store | None) -> tuple[KnownOutcome, ...]:
    """Returns what became of a model's known failures. `store` remembers each entry's first causes."""
    first_causes = {}
    if analysis and store:
        for entry in spec.known:
            key = key_of({"model": f"{spec.name} {spec.subject}", "entry": repr(entry)})
            if stored := store.get("known", key, share=False):
                first_causes[entry] = stored.decode().split()
            elif causes := _causes(entry, analysis.findings):
                store.put("known", key, " ".join(causes).encode(), share=False)
    return match_known(analysis, spec.known, first_causes)


def match_known(
    analysis: Analysis | None,
    entries: Sequence[KnownFailure],
    first_causes: Mapping[KnownFailure, Collection[str]] | None = None,
) -> tuple[KnownOutcome, ...]:
    """Returns what became of each entry, in order. One that has `first_causes` excuses only those.

    A finding is excused only if entries cover every module that it shows in, so a known failure that spreads
    fails the run.
    """
    if analysis is None or not entries:
        return tuple(KnownOutcome(entry, "not_tested") for entry in entries)
    failing = [finding for finding in analysis.findings if finding.fails]
    excusing = {finding.id: _excusing(finding, entries, first_causes or {}) for finding in failing}
    coverage = ModuleCoverage(analysis)
    outcomes = []
    for entry in entries:
        own = [finding for finding in failing if entry in excusing[finding.id]]
        other = [one for one in failing if not excusing[one.id] and _in_same_place(entry, one)]
        new = [one for one in other if _matches(entry, one) and _is_new(entry, one, first_causes or {})]
        note = _note(entry, own, new)
        if own:
            outcomes.append(KnownOutcome(entry, "fails", tuple(finding.id for finding in own), note))
        elif other:
            outcomes.append(KnownOutcome(entry, "differs", tuple(finding.id for finding in other), note))
        elif any(_matches(entry, finding) for finding in failing):
            outcomes.append(KnownOutcome(entry, "fails", note="other entries cover all that it matches"))
        elif reason := _why_not_shown_gone(entry, coverage):
            outcomes.append(KnownOutcome(entry, "not_tested", note=reason))
        else:
            outcomes.append(KnownOutcome(entry, "passes"))
    return tuple(outcomes)


def tickets_since(old: ModelRun, new: ModelRun) -> dict[str, str]:
    """Returns the new run's tickets by finding id, less those whose entry had other causes in the old run."""
    if old.analysis is None or new.analysis is None:
        return new.tickets
    first_causes = {known.entry: _causes(known.entry, old.analysis.findings) for known in old.known}
    findings = {finding.id: finding for finding in new.analysis.findings}
    return {
        name: known.entry.ticket
        for known in reversed(new.known)
        if known.state == "fails"
        for name in known.findings
        if name in findings and not _is_new(known.entry, findings[name], first_causes)
    }


def _excusing(
    finding: Finding, entries: Sequence[KnownFailure], first_causes: Mapping[KnownFailure, Collection[str]]
) -> set[KnownFailure]:
    """Returns the narrowest entries that match a finding in each of its modules, or none if one has none."""
    fitting = [
        entry
        for entry in entries
        if _matches_cause(entry, finding) and not _is_new(entry, finding, first_causes)
    ]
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


def _cause(entry: KnownFailure, finding: Finding) -> str:
    """Returns a digest of a finding's cause. Where the entry gives a message, the rest of it may vary."""
    message = entry.message or normalize_message(finding.message)
    return key_of({"cause": repr((finding.kind, finding.op, finding.torch_op, finding.backward, message))})


def _causes(entry: KnownFailure, findings: Iterable[Finding]) -> list[str]:
    """Returns the causes of the failures that an entry matches."""
    return sorted({_cause(entry, one) for one in findings if one.fails and _matches(entry, one)})


def _is_new(
    entry: KnownFailure, finding: Finding, first_causes: Mapping[KnownFailure, Collection[str]]
) -> bool:
    """Returns whether the entry stands for other causes than this finding's."""
    first = first_causes.get(entry)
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


def _matches(entry: KnownFailure, finding: Finding) -> bool:
    return _matches_cause(entry, finding) and _matches_any_module(entry, finding)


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
    paths = {path for path in coverage.modules if _matches_module(entry, path)}
    if not paths:
        return f"the model has no module {entry.module}"
    for failed in coverage.unexported:
        if any(is_within(path, failed) for path in paths):
            return f"the export of {failed} fails"
    for module in coverage.analysis.modules:
        if module.path in paths and module.parent not in paths:
            required = _requirement(entry, module.path, coverage)
            if reason := coverage.why_not_covered(module.path, required):
                vague = entry.kind is None and not reaches(coverage.analysis.evidence, required.evidence)
                return f"{reason}, and without a kind it may be for wrong numbers" if vague else reason
    return None


def _requirement(entry: KnownFailure, path: ModulePath, coverage: ModuleCoverage) -> Requirement:
    """Returns what a run must have tested in a module to show any failure that the entry can match."""
    if entry.op is None:
        required = Requirement(evidence_needed(entry.kind), whole_graph=True)
    else:
        required = Requirement(
            evidence_needed(entry.kind),
            is_op=partial(_names_op, entry.op),
            names_torch_op=entry.op.startswith("aten"),
            whole_graph=_names_op(entry.op, WHOLE_GRAPH),
        )
    graphs = coverage.graphs_of(path)
    is_absent = all(
        graph.ops
        and not any(required.is_any(use.op, *(one.torch_op for one in use.origins)) for use in graph.ops)
        for graph in graphs
    )
    if graphs and is_absent and not required.whole_graph:
        # An op that no graph holds cannot fail in any way, at any depth.
        return required._replace(evidence=required.evidence and "compiled")
    if entry.kind is None or KINDS[entry.kind].lacks_memory or KINDS[entry.kind].wrong_numbers:
        # These may be laid to an op in a module, though only the model's whole graph shows them.
        return required._replace(whole_graph=True, shown_in=ROOT)
    return required
