"""Words what --try-workarounds found, and writes workaround.py."""

import textwrap
from typing import NamedTuple

from ttchop.records.run import Analysis, Finding, WorkaroundSearch
from ttchop.records.workaround import Cost, Workaround
from ttchop.report import labels
from ttchop.text import count, one_line
from ttchop.workarounds.methods import METHODS, summary_of
from ttchop.workarounds.source import source_digest, source_of
from ttchop_cache import format_size

_OTHER_CODE = "it was tried with the code of another release of ttchop"
_USE = """\
# Copy this file beside your model, and apply it once the model is made:
#
#     import workaround
#     model = workaround.apply(model)
"""


class ShownWorkaround(NamedTuple):
    """A finding's workaround, as the reports give it."""

    summary: str
    verified: bool
    proof: str  # what was tested, or why that falls short
    cost: str
    limit: str
    code: str

    @property
    def standing(self) -> str:
        return "verified" if self.verified else "not verified"


def shown_workaround(finding: Finding, analysis: Analysis) -> ShownWorkaround | None:
    """Returns a finding's workaround, or None if it has none that this release can write."""
    search = analysis.workarounds
    found = search.found.get(finding.id) if search else None
    code = found and source_of(found.candidate)
    if not (search and found and code):
        return None
    doubt = _doubt(found)
    proof = f"The failure is gone with it, but {doubt}." if doubt else _proof(found, analysis)
    if found.others:
        proof += f" It was tested together with {count(found.others, 'other workaround')} of this run."
    limit = METHODS[found.candidate.method].limit
    return ShownWorkaround(summary_of(found.candidate), not doubt, proof, _cost(found), limit, code)


def workaround_file(finding: Finding, shown: ShownWorkaround) -> bytes:
    """Returns workaround.py: comments on its use, proof and cost, and then the code that was tried."""
    place = f" at {finding.source}" if finding.source else ""
    paragraphs = [
        f"A workaround for {finding.kind}{place}: {shown.summary}.",
        f"{shown.standing.capitalize()}. {shown.proof}",
        f"Cost: {shown.cost} {shown.limit}",
    ]
    title, *rest = (_comment(one) for one in paragraphs)
    # Users' text stays off the first two lines, where a comment can set the file's encoding.
    return "#\n".join(["# Written by ttchop.\n", title, _USE, *rest]).encode() + b"\n" + shown.code.encode()


def why_none(finding: Finding, search: WorkaroundSearch) -> str:
    """Says why the search has no workaround for a finding, or returns "" if it has one."""
    if finding.id in search.found:
        return ""
    tried = len(search.rejected.get(finding.id, ()))
    if search.stopped:
        return f"No workaround was found before {search.stopped}."
    return (
        f"No workaround was found among {count(tried, 'candidate')}." if tried else "No candidate suits it."
    )


def rejections(finding: Finding, analysis: Analysis) -> list[tuple[str, str]]:
    """Returns each candidate that did not help a finding, with the reason."""
    rejected = analysis.workarounds.rejected.get(finding.id, ()) if analysis.workarounds else ()
    return [(summary_of(one.candidate), one.reason) for one in rejected]


def all_verified(search: WorkaroundSearch) -> bool:
    return bool(search.found) and not any(map(_doubt, search.found.values()))


def outcome(analysis: Analysis) -> str:
    """Says how the model fares with all its workarounds, or returns "" if none were looked for."""
    if not (search := analysis.workarounds):
        return ""
    codes = {one.code for one in search.found.values()}
    doubted = {one.code for one in search.found.values() if _doubt(one)}
    applied = count(len(codes), "workaround") + (f" ({len(doubted)} not verified)" if doubted else "")
    if not codes:
        text = "No workaround was found."
    elif search.evidence:
        text = f"With {applied}, the model passes. Evidence: {search.evidence}."
    else:
        text = f"With {applied}, the model has {count(search.failures_left, 'failure')} left."
    if search.hidden:
        text += f" {count(len(search.hidden), 'failure')} had been hidden behind others."
    return f"{text} The search is unfinished, as {search.stopped}." if search.stopped else text


def _doubt(found: Workaround) -> str:
    """Returns why a workaround is not verified, or "". Its code is written anew, so it may differ."""
    return found.doubt or ("" if source_digest(found.candidate) == found.code else _OTHER_CODE)


def _comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(one_line(text), 108))


def _proof(found: Workaround, analysis: Analysis) -> str:
    equal = "It changes nothing in PyTorch."
    if numbers := found.comparison:
        error = f"to within {numbers.max_error:.2g} of the largest value" if numbers.max_error else "exactly"
        equal = f"In PyTorch, on the model's inputs, it equals the original {error}."
        equal += f" That shows little, as {numbers.weak}." if numbers.weak else ""
        equal += " Gradients were not compared." if analysis.options.backward else ""
    shown = labels.EVIDENCE[found.evidence] if found.evidence else ""
    what = "Its module still fails, but each of its ops" if found.ops_alone else "It"
    return f"{equal} {what} passed on {labels.device(analysis)} at depth {analysis.options.depth}: {shown}."


def _cost(found: Workaround) -> str:
    before, after = found.before, found.after
    if not after.ops:
        return "its ops were not counted."
    parts = [count(after.ops, "StableHLO op") + (f" in place of {before.ops:,}" if before.ops else "")]
    for name, what in (("op_bytes", "alone, the largest takes"), ("peak_bytes", "the model's peak is")):
        if size := _size(after, name):
            was = _size(before, name)
            parts.append(f"{what} {size} of DRAM" + (f", and was {was}" if was else ""))
    return "; ".join(parts) + "."


def _size(cost: Cost, name: str) -> str:
    return format_size(number) if (number := getattr(cost, name)) else ""
