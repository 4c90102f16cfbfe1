"""Shrinks a graph that fails, though its ops pass, to a short chain that fails in the same way."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ttchop.engine.caches.verdict_cache import VerdictCache
from ttchop.engine.context.loaded_model import LoadedModel
from ttchop.engine.context.settings import OutOfTimeError
from ttchop.engine.results.findings import Observation
from ttchop.errors import ToolError
from ttchop.frontends.messages import MakeSubgraph, Subgraph
from ttchop.records.cause import normalize_message
from ttchop.records.run import Finding
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop_cache import Store
from ttchop_cache.digests import Key


def can_shrink(finding: Finding, failure: Observation) -> bool:
    """Returns whether a finding is the failure of a whole graph, and of a kind that a part can show."""
    if failure.verdict and (failure.verdict.too_large or failure.verdict.crowded):
        return False  # its account says more than a part of it could
    # Wrong numbers need the module's real values, and each try of a hang would take the whole time limit.
    return (
        finding.fails and finding.op == WHOLE_GRAPH and not (finding.info.wrong_numbers or finding.info.hangs)
    )


def shrink(
    failure: Observation, worker: LoadedModel, verdicts: VerdictCache, store: Store, seconds: float
) -> Key | None:
    """Returns the test key of the smallest failing part that was found. No try starts after `seconds`."""
    assert failure.graph and failure.verdict
    text = (store.get_blob(failure.graph.graph.program.text) or b"").decode()
    wanted = failure.verdict.kind, normalize_message(failure.verdict.message)
    depth = failure.verdict.shown_at or verdicts.depth
    deadline = time.monotonic() + seconds
    best: Key | None = None

    def still_fails(lines: Sequence[int]) -> bool:
        nonlocal best
        if time.monotonic() >= deadline:
            raise OutOfTimeError
        part: Subgraph = worker.ask(MakeSubgraph(text, tuple(lines)), Subgraph)
        store.put_blob(part.text)
        key = verdicts.ask(part.program, depth)
        verdict = verdicts.verdict(key, log=False)
        if verdict is None:
            raise OutOfTimeError
        if (verdict.kind, normalize_message(verdict.message)) != wanted:
            return False
        best = key
        return True

    # The finding stands without a chain, so a part that the machine cannot test only ends the search.
    with suppress(OutOfTimeError, ToolError):
        minimise(sorted(line for op in failure.graph.graph.ops for line in op.lines), still_fails)
    return best


def minimise(items: list[int], still_fails: Callable[[Sequence[int]], bool]) -> list[int]:
    """Returns a part of `items` that still fails, by dropping ever smaller runs of them, from the end first.

    Each list for which `still_fails` returns True is shorter than the one before.
    """
    size = len(items) // 2
    while size:
        end = len(items)
        while end > 0:
            rest = items[: max(0, end - size)] + items[end:]
            if rest and still_fails(rest):
                items = rest
            end -= size
        size = min(size, len(items)) // 2 if size > 1 else 0
    return items
