"""Resolves the target of a build that uses a cluster. This machine needs the toolchain, but no card."""

import contextlib
from collections import Counter

from msgspec.structs import replace

from ttchop.errors import TargetError
from ttchop.pools.ray.connection import ClusterConnection
from ttchop.pools.ray.fingerprint import differences, fingerprint
from ttchop.pools.ray.messages import ListTargets, NodeTarget
from ttchop.records.options import Options
from ttchop.records.targets import TARGETS, WITH_CARD, WITHOUT_CARD, Target, target_info
from ttchop.targets.resolve import for_depth, resolve
from ttchop_cache import Store, key_of
from ttchop_cache.digests import Key

_LIST_TIMEOUT = 300.0


def resolve_on_cluster(options: Options, address: str, store: Store) -> Target:
    """Returns the target for these options.

    The cluster is asked only for what this machine cannot know, which is the facts of its cards.
    """
    if not _depends_on_cards(options):
        return resolve(options, store)
    mock = resolve(replace(options, target=WITHOUT_CARD), store)
    with contextlib.closing(ClusterConnection(address, store)) as connection:
        connection.connect(ListTargets(replace(mock, name=WITH_CARD)))
        node_targets = connection.receive(list[NodeTarget], _LIST_TIMEOUT)
    if options.target == "auto" and not any(found.target for found in node_targets):
        return mock
    return for_depth(choose(mock, node_targets, options.arch), options, store)


def _depends_on_cards(options: Options) -> bool:
    """Returns whether the cluster's cards decide the target. A harness is resolved on this machine."""
    if options.harness or any(
        getattr(options, name) for info in TARGETS.values() for name in info.own_options
    ):
        return False
    return options.target == "auto" or target_info(options.target).uses_cards


def choose(ours: Target, node_targets: list[NodeTarget], arch: str | None) -> Target:
    """Returns the commonest kind of card among those with our software. The pool will refuse the others."""
    kinds: dict[Key, Target] = {}
    cards: Counter[Key] = Counter()
    problems = []
    for found in node_targets:
        problem = _mismatch(ours, found.target, arch) if found.target else found.problem
        if found.target and not problem:
            kind = key_of(fingerprint(found.target))
            kinds[kind] = found.target
            cards[kind] += 1
        else:
            problems.append(f"node {found.node}: {problem}")
    if not kinds:
        reasons = list(dict.fromkeys(problems)) or ["no node declares the resource TTNPU"]
        raise TargetError("\n  ".join(["the Ray cluster has no card to use:", *reasons]))
    return replace(kinds[max(kinds, key=lambda kind: (cards[kind], kind))], plugin=ours.plugin)


def _mismatch(ours: Target, theirs: Target, arch: str | None) -> str:
    """Describes why a node's card cannot be used, or returns an empty text if it can."""
    if arch and theirs.arch != arch:
        return f"its cards are {theirs.arch}, not {arch}"
    # A variable counts even if one side lacks it. Other parts that one side lacks describe its card.
    variables = {name for name in (*ours.parts, *theirs.parts) if name.startswith("$")}
    return differences(ours.parts, theirs.parts, variables | (ours.parts.keys() & theirs.parts.keys()))
