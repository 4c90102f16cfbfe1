"""Tests the modules that an edit changed, ahead of the walk, so that their verdicts come first.

The walk starts at the root, whose graph takes longest. It then finds these exports and verdicts in the
caches, and nothing else of this step enters the result.
"""

from collections.abc import Iterator

from ttchop.engine.explain import part_digests
from ttchop.engine.findings import observations_of, unexplained
from ttchop.engine.visit import Visit
from ttchop.engine.walk import starting_calls
from ttchop.records.capture import FUNCTION_PART, Capture
from ttchop.records.depths import weakest
from ttchop.records.kinds import is_failure
from ttchop.records.options import Options
from ttchop.records.packing import unpack

_MOST_EDITED = 5  # the walk's own answer should not wait long for them
_OWN_PARTS = ("class", "attributes", "weights")


def edited_calls(before: bytes, capture: Capture, options: Options) -> list[int]:
    """Returns the calls below the walk's start whose own code or state has changed, the deepest first.

    `before` is what `explain.module_digests` gave for the last build. Calls with one key count once.
    """
    old = unpack(before, dict[str, dict[str, str]])
    now = {key: part_digests(group.parts) for key, group in capture.groups.items()}
    containers = {node.path for node in capture.nodes if node.container}
    depths = dict.fromkeys(starting_calls(capture, options.module), 0)
    first_calls: dict[str, int] = {}  # `before` has only these
    edited: dict[str, int] = {}  # by key
    for index, call in enumerate(capture.calls):  # callers come first
        is_first = first_calls.setdefault(call.path, index) == index
        if call.caller is not None and call.caller in depths:
            depths[index] = depths[call.caller] + 1
            if is_first and call.path not in containers and _is_edited(old.get(call.path), now[call.key]):
                edited.setdefault(call.key, index)
    return sorted(edited.values(), key=lambda index: -depths[index])[:_MOST_EDITED]


def _is_edited(old: dict[str, str] | None, now: dict[str, str]) -> bool:
    """Returns whether a call's key has changed by itself, and not through its inputs or callees."""
    if old is None:
        return True
    differing = {name for name in old.keys() | now.keys() if old.get(name) != now.get(name)}
    if any(name in _OWN_PARTS or name.startswith(FUNCTION_PART) for name in differing):
        return True
    return "aten" in differing and differing.isdisjoint(("inputs", "children"))  # as by a changed constant


def verdict_lines(visits: list[Visit], allow_fallback: bool) -> Iterator[str]:
    """Yields a line for each edited module that has all its verdicts."""
    for visit in visits:
        verdicts = [verdict for tested in visit.graphs for verdict in tested.verdicts]
        if all(verdicts):
            yield f"edited {visit.call.path}, alone: {_outcome(visit, allow_fallback)}"


def _outcome(visit: Visit, allow_fallback: bool) -> str:
    kinds = dict.fromkeys(one.kind for one in unexplained(observations_of([visit])))
    if failures := [kind for kind in kinds if is_failure(kind, allow_fallback)]:
        return f"failed ({', '.join(failures)})"
    shown = [tested.verdict.evidence if tested.verdict else None for tested in visit.graphs]
    evidence = weakest(list(filter(None, shown))) if all(shown) else None
    return f"passed ({evidence})" if evidence else "nothing was shown"
