"""Shrinks a graph that fails, where no test of an op shows why, to a short chain that fails alike."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ttchop.engine.caches.verdict_cache import VerdictCache
from ttchop.engine.context.loaded_model import LoadedModel
from ttchop.engine.context.settings import OutOfTimeError
from ttchop.engine.results.findings import Observation
from ttchop.errors import ToolError
from ttchop.frontends.messages import MakeSubgraph, ShardingsAt, Subgraph
from ttchop.records.cause import normalize_message
from ttchop.records.machines import ONE_CHIP
from ttchop.records.run import Finding
from ttchop.records.sharding import Axes, OpSharding
from ttchop.records.verdict import WHOLE_GRAPH, Program
from ttchop_cache import Store
from ttchop_cache.digests import Key


def can_shrink(finding: Finding, failure: Observation) -> bool:
    """Returns whether a finding is the failure of a whole graph, and of a kind that a part can show."""
    if failure.verdict and (failure.verdict.too_large or failure.verdict.crowded):
        return False  # its account says more than a part of it could
    # On one chip, an op that is to blame has a test of its own.
    lacks_small_test = finding.op == WHOLE_GRAPH or _is_sharded(failure)
    # Wrong numbers need the module's real values, and each try of a hang would take the whole time limit.
    return finding.fails and lacks_small_test and not (finding.info.wrong_numbers or finding.info.hangs)


def shrink(
    failure: Observation, worker: LoadedModel, verdicts: VerdictCache, store: Store, seconds: float
) -> Key | None:
    """Returns the test key of the smallest failing part that was found. No try starts after `seconds`."""
    assert failure.graph and failure.verdict
    wanted = failure.verdict.kind, normalize_message(failure.verdict.message)
    depth = failure.verdict.shown_at or verdicts.depth
    deadline = time.monotonic() + seconds
    graph = _graph_of(failure, store)
    best: Key | None = None

    def still_fails(lines: Sequence[int]) -> bool:
        nonlocal best
        if time.monotonic() >= deadline:
            raise OutOfTimeError
        part: Subgraph = worker.ask(MakeSubgraph(*graph, tuple(lines)), Subgraph)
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
        lines = sorted(line for op in failure.graph.graph.ops for line in op.lines)
        near = windows(lines, failure.verdict.first_bad_line)
        minimise(next(filter(still_fails, near), lines), still_fails)
    return best


def shardings_at(
    failure: Observation, axes: Axes, worker: LoadedModel, store: Store
) -> tuple[OpSharding, ...]:
    """Returns the tensors of the op that a sharded graph's failure names, each with its spec."""
    if _is_sharded(failure) and failure.verdict and failure.op != WHOLE_GRAPH:
        with suppress(OutOfTimeError, ToolError):  # the finding stands without them
            request = ShardingsAt(*_graph_of(failure, store), failure.verdict.first_bad_line or 0, axes)
            return tuple(worker.ask(request, list[OpSharding]))
    return ()


def _is_sharded(failure: Observation) -> bool:
    return failure.graph is not None and failure.graph.graph.program.mesh != ONE_CHIP


def _graph_of(failure: Observation, store: Store) -> tuple[str, Program]:
    """Returns the graph that failed, as AboutGraph has it."""
    assert failure.graph
    exported = failure.visit.export.graphs[failure.visit.graphs.index(failure.graph)]
    return (store.get_blob(exported.program.text) or b"").decode(), failure.graph.graph.program


def windows(items: list[int], middle: int | None) -> Iterator[list[int]]:
    """Yields ever longer runs of `items` around one of them, from that one alone. None has them all."""
    if middle in items:
        place, reach = items.index(middle), 0
        while len(window := items[max(0, place - reach) : place + reach + 1]) < len(items):
            yield window
            reach = 4 * reach or 2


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
