"""Summaries of runs. The store keeps each as its run's label, so listing runs decodes none of them."""

import msgspec

from ttchop.records.depths import Evidence
from ttchop.records.run import Git, Run


class RunSummary(msgspec.Struct, frozen=True, kw_only=True):
    """What `ttchop runs` shows of a run. It is stored as JSON, so add fields only with defaults."""

    id: str
    created: str
    subject: str
    suite: bool = False
    models: tuple[str, ...] = ()
    passed: bool = False
    failures: int = 0  # findings that fail the run
    known: int = 0  # failing findings that a ticket excuses
    untested: int = 0  # models with no result, or with too little evidence
    evidence: Evidence | None = None
    targets: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    git: Git | None = None
    project: str = ""


def summarize(run: Run) -> RunSummary:
    """Returns the summary that the store keeps beside a run."""
    analyses = [model.analysis for model in run.models if model.analysis]
    failures = sum(len(model.blocking) for model in run.models)
    return RunSummary(
        id=run.id,
        created=run.created,
        subject=run.subject,
        suite=run.suite,
        models=tuple(model.name for model in run.models),
        passed=run.passed,
        failures=failures,
        known=sum(finding.fails for analysis in analyses for finding in analysis.findings) - failures,
        untested=sum(not model.decided for model in run.models),
        evidence=run.evidence,
        targets=tuple(dict.fromkeys(analysis.toolchain.target for analysis in analyses)),
        plugins=tuple(dict.fromkeys(analysis.toolchain.plugin for analysis in analyses)),
        git=run.git,
        project=run.project,
    )


def encode_summary(run: Run) -> str:
    return msgspec.json.encode(summarize(run)).decode()
