"""Known failures: which findings a ticket excuses, and which tickets no longer fit."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ttchop.records.cause import normalize_message
from ttchop.records.depths import Evidence
from ttchop.records.module_paths import ROOT, is_within
from ttchop.records.options import KnownFailure
from ttchop.records.run import Analysis, Finding, KnownOutcome
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.runs.evidence import EXPORT_KINDS, Claim, Proof


def match_known(analysis: Analysis | None, entries: Sequence[KnownFailure]) -> tuple[KnownOutcome, ...]:
    """One outcome for each entry, in order.

    A finding is excused only if entries cover every module that it shows in, so a known failure
    that spreads fails the run.
    """
    if analysis is None or not entries:
        return tuple(KnownOutcome(entry, "not_tested") for entry in entries)
    failing = [finding for finding in analysis.findings if finding.fails]
    excused = [finding for finding in failing if _covered(finding, entries)]
    blocking = [finding for finding in failing if finding not in excused]
    proof = Proof(analysis)
    outcomes = []
    for entry in entries:
        own = tuple(found.id for found in excused if _describes(entry, found) and _touches(entry, found))
        other = tuple(found.id for found in blocking if _related(entry, found))
        if own:
            outcomes.append(KnownOutcome(entry, "fails", own))
        elif other:
            outcomes.append(KnownOutcome(entry, "differs", other))
        else:
            outcomes.append(KnownOutcome(entry, "passes" if _shown_gone(entry, proof) else "not_tested"))
    return tuple(outcomes)


def _covered(finding: Finding, entries: Sequence[KnownFailure]) -> bool:
    fitting = [entry for entry in entries if _describes(entry, finding)]
    return all(any(_holds(entry, path) for entry in fitting) for path in finding.modules or (ROOT,))


def _describes(entry: KnownFailure, finding: Finding) -> bool:
    return (
        entry.kind in (None, finding.kind)
        and (entry.op is None or _names(entry.op, finding))
        and (entry.message is None or _says(entry.message, finding))
    )


def _names(op: str, finding: Finding) -> bool:
    """`op` is a StableHLO or torch op, with or without its namespace."""
    names = [name.replace("::", ".") for name in (finding.op, finding.torch_op) if name]
    pattern = op.replace("::", ".")
    return any(fnmatchcase(name, pattern) or fnmatchcase(name.partition(".")[2], pattern) for name in names)


def _says(text: str, finding: Finding) -> bool:
    if text in finding.message:
        return True
    # Sizes and addresses may differ from those in the ticket, but noise alone describes nothing.
    wanted = normalize_message(text)
    return wanted.strip("N ") != "" and wanted in normalize_message(finding.message)


def _holds(entry: KnownFailure, path: str) -> bool:
    if entry.module is None or is_within(path, entry.module):
        return True
    pattern = entry.module.replace("[", "[[]")
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")


def _touches(entry: KnownFailure, finding: Finding) -> bool:
    return any(_holds(entry, path) for path in finding.modules or (ROOT,))


def _related(entry: KnownFailure, finding: Finding) -> bool:
    """Whether a finding that is not excused stands where the entry's failure should."""
    if entry.module is not None:
        return _touches(entry, finding)
    return entry.op is None or _names(entry.op, finding)


def _shown_gone(entry: KnownFailure, proof: Proof) -> bool:
    """Whether the entry's modules were tested well enough to have shown its failure."""
    for finding in proof.analysis.findings:
        unproven = finding.kind == "trace_error" or (not finding.fails and _related(entry, finding))
        if unproven and _touches(entry, finding):
            return False
    scope = [path for path in proof.modules if _holds(entry, path)]
    tops = [path for path in scope if proof.modules[path].parent not in scope]
    claim = Claim(_needs(entry), entry.op, entry.op, whole=entry.op == WHOLE_GRAPH)
    return bool(tops) and not any(proof.doubt(top, claim) or proof.untraced_ancestors(top) for top in tops)


def _needs(entry: KnownFailure) -> Evidence | None:
    if entry.kind in EXPORT_KINDS:
        return None
    if entry.kind == "mismatch":
        return "matched"
    return "compiled" if entry.kind == "unsupported" else "ran"
