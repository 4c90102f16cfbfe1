"""The target of a build that uses a cluster. Its own machine needs the toolchain, but no card."""

import contextlib
from collections import Counter

from msgspec.structs import replace

from ttchop.errors import ToolError
from ttchop.pools.ray.connection import ClusterConnection
from ttchop.pools.ray.fingerprint import differences, fingerprint
from ttchop.pools.ray.messages import NodeTarget, Survey
from ttchop.records.options import Options
from ttchop.records.targets import Target
from ttchop.targets.resolve import resolve
from ttchop_cache import Store, key_of

_SURVEY_TIMEOUT = 300.0


def resolve_on_cluster(options: Options, address: str, store: Store) -> Target:
    """The cluster is asked only for what this machine cannot know: the facts of its cards."""
    if (
        options.target not in ("auto", "device")
        or options.harness
        or options.simulator
        or options.system_desc
    ):
        return resolve(options, store)
    mock = resolve(replace(options, target="mock"), store)
    with contextlib.closing(ClusterConnection(address, store)) as link:
        link.connect(Survey(replace(mock, name="device")))
        offers = link.receive(list[NodeTarget], _SURVEY_TIMEOUT)
    if options.target == "auto" and not any(offer.target for offer in offers):
        return mock
    return choose(mock, offers, options.arch)


def choose(ours: Target, offers: list[NodeTarget], arch: str | None) -> Target:
    """Of the cards that have our software, the commonest kind. The pool will refuse the others."""
    kinds: dict[str, Target] = {}
    cards: Counter[str] = Counter()
    problems = []
    for offer in offers:
        problem = _unlike(ours, offer.target, arch) if offer.target else offer.problem
        if offer.target and not problem:
            kind = key_of(fingerprint(offer.target))
            kinds[kind] = offer.target
            cards[kind] += 1
        else:
            problems.append(f"node {offer.node}: {problem}")
    if not kinds:
        said = list(dict.fromkeys(problems)) or ["no node declares the resource TTNPU"]
        raise ToolError("\n  ".join(["the Ray cluster has no card to use:", *said]))
    return replace(kinds[max(kinds, key=lambda kind: (cards[kind], kind))], plugin=ours.plugin)


def _unlike(ours: Target, theirs: Target, arch: str | None) -> str:
    if arch and theirs.arch != arch:
        return f"its cards are {theirs.arch}, not {arch}"
    # A variable counts even if one side lacks it. Other parts that one side lacks describe its card.
    variables = {name for name in (*ours.parts, *theirs.parts) if name.startswith("$")}
    return differences(ours.parts, theirs.parts, variables | (ours.parts.keys() & theirs.parts.keys()))
