"""Marks the operands and results of a composite, so that they are still known in the StableHLO."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ttchop.frontends.worker.blame import call_for_model
from ttchop.ir.worker.outlining import Edge

_ids = itertools.count()


@torch.library.custom_op("ttchop::composite_edge", mutates_args=())  # type: ignore[untyped-decorator]
def _edge(x: torch.Tensor, name: str, marker: str) -> torch.Tensor:
    if not x.is_xla:
        return x.clone()
    from ttchop.frontends.worker.trace.placeholders import custom_call  # here, as it needs torch-xla

    return custom_call(marker, [x], x)


_edge.register_fake(lambda x, name, marker: torch.empty_like(x))
_edge.register_autograd(lambda context, gradient: (gradient, None, None))


def composite(name: str, attributes: dict[str, Any], body: Callable[..., Any], *operands: Any) -> Any:
    """Returns `body(*operands)` as the composite `tenstorrent.NAME`. What is None is left out of it."""
    name, identity = f"tenstorrent.{name}", str(next(_ids))
    text = ", ".join(f"{key} = {_literal(value)}" for key, value in attributes.items() if value is not None)

    def marked(tensors: Any, are_operands: bool) -> list[Any]:
        edges = (Edge(identity, are_operands, place, name, text) for place in itertools.count())
        return [None if one is None else _edge(one, name, next(edges).marker) for one in tensors]

    results = call_for_model(body, *marked(operands, True))
    return tuple(marked(results, False)) if isinstance(results, tuple) else marked([results], False)[0]


def _literal(value: Any) -> str:
    """Returns an attribute's value in MLIR, with the type that torch-xla would give it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return f"dense<{list(value)}> : tensor<{len(value)}xi64>"
    if isinstance(value, str):
        return f'"{value}"'
    return f"{value:.17e} : f32" if isinstance(value, float) else f"{int(value)} : i64"
