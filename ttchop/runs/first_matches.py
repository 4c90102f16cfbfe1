"""Remembers in the store the failures that each known failure's entry matched at first."""

from collections.abc import Iterable

from msgspec.structs import replace

from ttchop.records.options import KnownFailure, ModelSpec
from ttchop.records.packing import pack, unpack_entry
from ttchop.records.run import Analysis, Finding, KnownOutcome, Provenance
from ttchop.runs.known import match_known, matching
from ttchop_cache import Store, key_of


def judge_known(analysis: Analysis | None, spec: ModelSpec, store: Store | None) -> tuple[KnownOutcome, ...]:
    """Returns what became of a model's known failures. Without a store, each entry is only a pattern."""
    firsts: dict[KnownFailure, Analysis] = {}
    if analysis and store:
        for entry in spec.known:
            key = key_of({"model": f"{spec.name} {spec.subject}", "entry": repr(entry)})
            if first := unpack_entry(store.get("known", key, share=False), Analysis):
                firsts[entry] = first
            elif found := matching(entry, analysis.findings):
                store.put("known", key, pack(_only(found, analysis)), share=False)
    return match_known(analysis, spec.known, firsts)


def _only(findings: Iterable[Finding], analysis: Analysis) -> Analysis:
    """Cuts an analysis down to some findings and how they were found, so that it is quick to read."""
    kept = tuple(replace(finding, trace="", origins=()) for finding in findings)
    tests = {key: analysis.tests[key] for finding in kept for key in finding.tests}
    return replace(
        analysis,
        findings=kept,
        tests={key: replace(test, verdict=replace(test.verdict, trace="")) for key, test in tests.items()},
        modules=(),
        units=(),
        untested=(),
        graph_breaks=(),
        provenance=Provenance(),
        snippets={},
    )
