"""Shrink a graph that fails, though its ops pass, to a short chain that fails in the same way."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ttchop.build.findings import Fault
from ttchop.build.servers import ModelWorker
from ttchop.build.settings import OutOfTimeError
from ttchop.build.tester import Tester
from ttchop.build.walk import compiled
from ttchop.errors import ToolError
from ttchop.export.messages import Cut, Part
from ttchop.records.cause import gist
from ttchop_cache import Store


def shrink(fault: Fault, worker: ModelWorker, tester: Tester, store: Store, seconds: float) -> str | None:
    """The test key of the smallest failing part that was found. No try starts after `seconds`."""
    assert fault.graph and fault.verdict
    text = (store.get_blob(fault.graph.graph.program.text) or b"").decode()
    wanted, ran = (fault.verdict.kind, gist(fault.verdict.message)), compiled(fault.verdict)
    deadline = time.monotonic() + seconds
    best: str | None = None

    def still_fails(lines: Sequence[int]) -> bool:
        nonlocal best
        if time.monotonic() >= deadline:
            raise OutOfTimeError
        part: Part = worker.ask(Cut(text, tuple(lines)), Part)
        store.put_blob(part.text)
        key = tester.ask(part.program, "run" if ran else "compile")
        verdict = tester.verdict(key, log=False)
        if verdict is None:
            raise OutOfTimeError
        if (verdict.kind, gist(verdict.message)) != wanted:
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
