"""Judges the memory of a call with several graphs, which are tested alone and share one chip."""

from msgspec.structs import replace

from ttchop.engine.results.visit import TestedGraph, Visit
from ttchop.records.export import SplitGraph
from ttchop.records.kinds import is_failure
from ttchop.records.memory import Memory, together
from ttchop.records.verdict import Test
from ttchop.targets.too_large import verdict_of_graphs
from ttchop_cache import key_of
from ttchop_cache.digests import Key


def count_together(visit: Visit, tests: dict[Key, Test]) -> TestedGraph | None:
    """Gives the fullest of a visit's graphs the account of them all, and fails it if that is too large.

    Returns the graph that it failed. The failure is a test of its own, which is added to `tests`. It is
    never stored, as it follows from verdicts that are.
    """
    counted = [
        (tested, tested.verdict.memory)
        for tested in visit.graphs
        if tested.verdict and tested.verdict.memory and tested.graph.tensors is not None
    ]
    if len(counted) < 2:
        return None
    index, memory = together([_with_new_cache(own, tested.graph) for tested, own in counted])
    fullest = counted[index][0]
    fullest.together = memory
    # A graph that is too large by itself has failed already, or else a card has shown the count to be wrong.
    if not memory.too_large or any(own.too_large for _, own in counted):
        return None
    for tested in (fullest, *(tested for tested, _ in counted)):
        if (alone := tested.verdict) and not is_failure(alone.kind):  # another failure must not be covered
            tested.alone = alone
            tested.key = key_of({"test": str(tested.key), "together": repr(memory)})
            tested.verdict = replace(
                verdict_of_graphs(memory, tested.graph.program.mesh),
                ttir=alone.ttir,
                ttnn=alone.ttnn,
                depth=alone.depth,
            )
            tests[tested.key] = Test(tested.graph.program, tested.verdict)
            return tested
    return None


def _with_new_cache(memory: Memory, graph: SplitGraph) -> tuple[Memory, list[int | None]]:
    """Returns a graph as `together` takes it. What it adds to the KV cache stays, as its arguments do."""
    made = (memory.results[place] for place, _ in graph.cache_results)
    numbers = [*(graph.tensors or ()), *(number for _, number in graph.cache_results)]
    return replace(memory, arguments=(*memory.arguments, *made)), numbers
