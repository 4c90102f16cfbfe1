"""Looks in the lowered graphs for an op that fails only alone, to tell whether the compiler removed it."""

from collections.abc import Iterator

from ttchop.engine.results.visit import Visit
from ttchop.ir.locations import op_line
from ttchop.ir.lowering import Lowering
from ttchop.records.kinds import is_failure
from ttchop.records.run import Finding
from ttchop.records.verdict import Program, Verdict
from ttchop_cache import Store
from ttchop_cache.digests import Digest


def is_lowered_away(finding: Finding, visits: list[Visit], store: Store) -> bool | None:
    """Returns whether the op left nothing in the TTNN around it, or None if that does not show."""
    gone = list(_is_gone_at_each_use(finding, visits, store))
    return False if False in gone else True if gone and None not in gone else None


def _is_gone_at_each_use(finding: Finding, visits: list[Visit], store: Store) -> Iterator[bool | None]:
    for tested in (tested for visit in visits for tested in visit.graphs):
        uses = [one for one in tested.ops if one.key in finding.tests]
        if not uses or not tested.verdict or is_failure(tested.verdict.kind):
            continue
        whole = _lowering(tested.graph.program, tested.verdict, store)
        for use in uses:
            own = _own_op(use.op.program, use.verdict, store)
            for line in use.op.lines:
                landing = whole.landing(line) if whole else None
                # An op can lose its location and still be there, under a neighbour's.
                yield (landing.fate in ("fused", "folded") and own not in landing.ops) if landing else None


def _own_op(program: Program, verdict: Verdict | None, store: Store) -> str | None:
    """Returns the TTNN op that does an op's work when it is compiled alone."""
    lowering = verdict and _lowering(program, verdict, store)
    landing = lowering and lowering.landing(op_line(_text(program.text, store), program.op) or 0)
    return next(iter(landing.ops), None) if landing else None


def _lowering(program: Program, verdict: Verdict, store: Store) -> Lowering | None:
    return Lowering(_text(program.text, store), _text(verdict.ttnn, store)) if verdict.ttnn else None


def _text(blob: Digest, store: Store) -> str:
    return (store.get_blob(blob) or b"").decode(errors="replace")
