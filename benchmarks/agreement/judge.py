"""Compares ttchop's result for one entry with the card's."""

import re
from typing import Literal, NamedTuple

from ttchop.compat.xla_config import Fields
from ttchop.records.cause import normalize_message
from ttchop.records.depths import reaches
from ttchop.records.run import Finding, ModelRun

Outcome = Literal["agreement", "false alarm", "miss", "other cause", "undecided", "not built"]

# What tells two failures of one kind apart: the op that the error names, and the memory that ran out.
_PARTICULARS = re.compile(r"\b(?:stablehlo|ttir|ttnn)\.(\w+)|\b(L1|DRAM)\b")
_QUOTED_WORDS = 4  # so many words in a row show that a reason quotes an error


class Judgement(NamedTuple):
    """How the two results compare, and what ttchop said."""

    outcome: Outcome
    said: str  # the kinds of its findings, or else how far it got
    detail: str = ""


def card_result(card: Fields) -> str:
    """Returns the card's result in short: its bringup_status, and the kind of failure that it describes."""
    if not card.fails:
        return "passes"
    return ", ".join(filter(None, (card.bringup_status, card.failure_kind))) or "fails"


def judge(card: Fields, model: ModelRun) -> Judgement:
    """Returns how a model's build compares with the card's record. A build with no verdict never agrees."""
    analysis = model.analysis
    if analysis is None:
        return Judgement("not built", "nothing", model.error or "")
    if failures := [finding for finding in analysis.findings if finding.fails]:
        if not card.fails:
            return _citing("false alarm", failures)
        if same := [finding for finding in failures if _has_same_cause(card, finding)]:
            return _citing("agreement", same)
        # The card's cause may be among the programs that a build which was cut short did not reach.
        return _citing("other cause" if analysis.finished else "undecided", failures)
    if not analysis.tested:
        return Judgement("not built", "nothing", model.error or analysis.why_incomplete)
    if undecided := [finding for finding in analysis.findings if not finding.info.decided]:
        return _citing("undecided", undecided)
    if not reaches(analysis.evidence, "fits"):
        return Judgement("undecided", analysis.evidence or "nothing", " ".join(analysis.notes))
    remarks = sorted({f"{finding.kind} in {finding.torch_op or finding.op}" for finding in analysis.findings})
    return Judgement("miss" if card.fails else "agreement", "passes", "; ".join(remarks))


def _citing(outcome: Outcome, findings: list[Finding]) -> Judgement:
    first = findings[0]
    more = f" (and {len(findings) - 1} more)" if findings[1:] else ""
    detail = f"{first.torch_op or first.op or 'the export'}{more}: {first.message}"
    return Judgement(outcome, ", ".join(sorted({finding.kind for finding in findings})), detail)


def _has_same_cause(card: Fields, finding: Finding) -> bool:
    """Returns whether a finding is of the card's kind or has its error, and has the same op and memory."""
    alike = finding.kind == card.failure_kind or bool(_phrases(card.reason) & _phrases(finding.message))
    particulars = set(_PARTICULARS.findall(f"{finding.op} {finding.message}"))
    return alike and particulars.issuperset(_PARTICULARS.findall(card.reason))


def _phrases(message: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w\w+", normalize_message(message))
    return {tuple(words[start : start + _QUOTED_WORDS]) for start in range(len(words) - _QUOTED_WORDS + 1)}
