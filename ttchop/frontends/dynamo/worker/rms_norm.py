"""Finds RMS norms that are written out, and turns each into `F.rms_norm`.

Tenstorrent's backend knows five spellings, call for call and argument for argument. Any other stays written
out on a card, and so it does here. The patterns use methods, as under a mode dynamo records an operator so.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher
from torch.nn import functional

from ttchop.frontends.dynamo.worker.nodes import insert_call, replace_call, value_of
from ttchop.records.linking import Seams


def _mean_square(wide: Any, epsilon: Any) -> Any:
    return wide.pow(2).mean(-1, keepdim=True).add(epsilon)


def _by_rsqrt(wide: Any, epsilon: Any) -> Any:
    return wide.mul(torch.rsqrt(_mean_square(wide, epsilon)))


def _by_power(wide: Any, epsilon: Any) -> Any:
    return wide.mul(torch.pow(_mean_square(wide, epsilon), -0.5))


def _llama(x: Any, epsilon: Any, weight: Any, dtype: Any) -> Any:
    return weight.mul(_by_rsqrt(x.to(torch.float32), epsilon).to(dtype))


def _gpt_oss(x: Any, epsilon: Any, weight: Any, dtype: Any) -> Any:
    return weight.mul(_by_rsqrt(x.to(torch.float32), epsilon)).to(dtype)


def _gemma(x: Any, epsilon: Any, weight: Any) -> Any:
    return _by_rsqrt(x.float(), epsilon).mul(weight.float().add(1.0))


def _gemma4(x: Any, epsilon: Any, weight: Any) -> Any:
    return _by_power(x.float(), epsilon).mul(weight.float())


def _gemma4_without_weight(x: Any, epsilon: Any) -> Any:
    return _by_power(x.float(), epsilon)


def _one_plus(weight: Any) -> Any:
    return 1.0 + weight.float()


def _widened(weight: Any) -> Any:
    return weight.float()


# Each spelling, in the order in which they are tried, with what it makes of the weight.
_SPELLINGS = [
    (SubgraphMatcher(torch.fx.symbolic_trace(spelling).graph), scale)
    for spelling, scale in (
        (_llama, None),
        (_gpt_oss, None),
        (_gemma, _one_plus),
        (_gemma4, _widened),
        (_gemma4_without_weight, None),
    )
]
_INNER_EDGES = [
    (f"an RMS norm/{number} {inner.name}", inner, user)
    for number, (matcher, _) in enumerate(_SPELLINGS)
    for inner in matcher.pattern.nodes
    for user in inner.users
    if inner.op != "placeholder" and user.op != "output"
]


def rms_norm_seams(node: Any, is_beyond: Callable[[Any], bool]) -> Seams:
    """Returns the inner values of a written-out norm that a node could be."""

    def could_be(found: Any, wanted: Any) -> bool:
        if not isinstance(wanted, torch.fx.Node):
            return not isinstance(found, torch.fx.Node) and bool(found == wanted)
        if wanted.op == "placeholder" or not isinstance(found, torch.fx.Node):
            return bool(wanted.op == "placeholder")
        same_call = (found.op, found.target) == (wanted.op, wanted.target)
        return is_beyond(found) or (same_call and all(map(could_be, found.args, wanted.args)))

    seams = Seams()
    is_own, users = not is_beyond(node), [one for one in node.users if not is_beyond(one)]
    for place, inner, wanted in _INNER_EDGES:
        if is_own and could_be(node, inner):
            seams.tails.add(place)
        for user in users:
            takes_it = any(a is node and b is inner for a, b in zip(user.args, wanted.args, strict=False))
            if takes_it and could_be(user, wanted):
                seams.heads.add(place)
    return seams


def fuse_rms_norms(module: Any) -> None:
    """Replaces each written-out norm whose inner values nothing else uses.

    As on a card, the result has the dtype of `x`, and the weight's shape says which axes are normalized.
    """
    for matcher, scale in _SPELLINGS:
        for match in reversed(matcher.match(module.graph)):  # a norm's result may be a later one's input
            x, epsilon, *weights = match.placeholder_nodes
            weight = next(iter(weights), None)
            (last,) = match.returning_nodes
            shape = value_of(x).shape[-1:] if weight is None else value_of(weight).shape
            weight = insert_call(last, scale, weight) if scale else weight
            replace_call(
                last, "aten::rms_norm", functional.rms_norm, x, tuple(map(int, shape)), weight, epsilon
            )
            inner = {found for wanted, found in match.nodes_map.items() if wanted.op != "placeholder"}
            for node in sorted(inner - {last}, reverse=True):
                module.graph.erase_node(node)
