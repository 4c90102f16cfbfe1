"""Tests the modules that an edit changed, ahead of the walk, so that their verdicts come first.

The walk starts at the root, whose graph takes longest. It then finds these exports and verdicts in the
caches, and nothing else of this step enters the result.
"""

from ttchop.engine.caches.explain import part_digests
from ttchop.engine.results.findings import observations_of, unexplained
from ttchop.engine.results.visit import Visit
from ttchop.engine.walk.walk import starting_calls
from ttchop.records.capture import FUNCTION_PART, Capture
from ttchop.records.depths import Evidence, reaches, weakest
from ttchop.records.kinds import is_failure
from ttchop.records.options import Options
from ttchop.records.packing import unpack
from ttchop_cache.digests import Key

_MOST_EDITED = 5  # the walk's own answer should not wait long for them
_MOST_KEYS = 8  # a module that is called in more ways is left to the walk
_OWN_PARTS = ("class", "attributes", "weights")


def edited_modules(before: bytes, capture: Capture, options: Options) -> list[list[int]]:
    """Returns the modules below the walk's start whose own code or state has changed, the deepest first.

    Each is given as one call for each of its keys, and modules with the same keys count once. `before` is
    what `explain.module_digests` gave for the last build.
    """
    old = unpack(before, dict[str, dict[str, str]])
    now = {key: part_digests(group.parts) for key, group in capture.groups.items()}
    containers = {node.path for node in capture.nodes if node.container}
    depths = dict.fromkeys(starting_calls(capture, options.module), 0)
    calls: dict[str, dict[Key, int]] = {}  # by path
    for index, call in enumerate(capture.calls):  # callers come first
        if call.caller is not None and call.caller in depths:
            depths[index] = depths[call.caller] + 1
        calls.setdefault(call.path, {}).setdefault(call.key, index)
    edited: dict[frozenset[Key], list[int]] = {}
    for path, by_key in calls.items():
        key, first = next(iter(by_key.items()))  # `before` has only this one
        wanted = depths.get(first) and path not in containers and len(by_key) <= _MOST_KEYS
        if wanted and _is_edited(old.get(path), now[key]):
            edited.setdefault(frozenset(by_key), list(by_key.values()))
    return sorted(edited.values(), key=lambda indexes: -depths[indexes[0]])[:_MOST_EDITED]


def _is_edited(old: dict[str, str] | None, now: dict[str, str]) -> bool:
    """Returns whether a call's key has changed by itself, and not through its inputs or callees."""
    if old is None:
        return True
    differing = {name for name in old.keys() | now.keys() if old.get(name) != now.get(name)}
    if any(name in _OWN_PARTS or name.startswith(FUNCTION_PART) for name in differing):
        return True
    return "aten" in differing and differing.isdisjoint(("inputs", "children"))  # as by a changed constant


def outcome_alone(visits: list[Visit], allow_fallback: bool, required: Evidence) -> str | None:
    """Returns what the visits of a module's calls show together, or None if a test lacks its verdict."""
    graphs = [tested for visit in visits for tested in visit.graphs]
    if not all(verdict for tested in graphs for verdict in tested.verdicts):
        return None
    kinds = dict.fromkeys(one.kind for one in unexplained(observations_of(visits)))
    if failures := [kind for kind in kinds if is_failure(kind, allow_fallback)]:
        return f"failed ({', '.join(failures)})"
    shown = [tested.verdict.evidence if tested.verdict else None for tested in graphs]
    evidence = weakest(list(filter(None, shown))) if all(shown) else None
    if evidence is None:
        return "nothing was shown"
    return f"{'passed' if reaches(evidence, required) else 'undecided'} ({evidence})"
