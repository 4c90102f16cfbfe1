"""Shrink a graph that fails, though its ops pass, to a short chain that fails in the same way."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ttchop.engine.findings import Observation
from ttchop.engine.model_workers import ModelWorker
from ttchop.engine.settings import OutOfTimeError
from ttchop.engine.verdict_cache import VerdictCache
from ttchop.engine.walk import compiled
from ttchop.errors import ToolError
from ttchop.frontends.messages import MakeSubgraph, Subgraph
from ttchop.records.cause import normalize_message
from ttchop_cache import Store


def shrink(
    fault: Observation, worker: ModelWorker, tester: VerdictCache, store: Store, seconds: float
) -> str | None:
    """The test key of the smallest failing part that was found. No try starts after `seconds`."""
    assert fault.graph and fault.verdict
    text = (store.get_blob(fault.graph.graph.program.text) or b"").decode()
    wanted, ran = (fault.verdict.kind, normalize_message(fault.verdict.message)), compiled(fault.verdict)
    deadline = time.monotonic() + seconds
    best: str | None = None

    def still_fails(lines: Sequence[int]) -> bool:
        nonlocal best
        if time.monotonic() >= deadline:
            raise OutOfTimeError
        part: Subgraph = worker.ask(MakeSubgraph(text, tuple(lines)), Subgraph)
        store.put_blob(part.text)
        key = tester.ask(part.program, "run" if ran else "compile")
        verdict = tester.verdict(key, log=False)
        if verdict is None:
            raise OutOfTimeError
        if (verdict.kind, normalize_message(verdict.message)) != wanted:
            return False
        best = key
        return True

    # The finding stands without a chain, so a part that the machine cannot test only ends the search.
    with suppress(OutOfTimeError, ToolError):
        minimise(sorted(line for op in fault.graph.graph.ops for line in op.lines), still_fails)
    return best


def minimise(items: list[int], still_fails: Callable[[Sequence[int]], bool]) -> list[int]:
    """Drop ever smaller runs of items, from the end first. Each success is smaller than the one before."""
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
