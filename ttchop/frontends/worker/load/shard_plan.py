"""Turns the tensor-parallel plan of a transformers model into a layout.

A plan says which weights are split, and where data is exchanged. The compiler works out the exchanges from
the weights. It needs to be told only where an output is gathered, as when a fused layer's is cut up next.
"""

from typing import Any, NamedTuple

from torch import nn

from ttchop.errors import InputError
from ttchop.frontends.worker.load.model_and_inputs import ModelAndInputs
from ttchop.frontends.worker.load.shard_layout import Layout
from ttchop.frontends.worker.tensors.reachable import tensors_by_place
from ttchop.records.module_paths import any_layer


class _Style(NamedTuple):
    """The dimensions that a style splits: that of a weight, and that of a bias or another vector."""

    weight: int | None = None
    vector: int | None = None
    gathers: bool = False


_COLUMNS, _GATHERED, _ROWS, _EXPERTS = _Style(-2, 0), _Style(-2, 0, True), _Style(-1), _Style(0, 0)
_WHOLE = _Style()
_STYLES = {
    **dict.fromkeys(("colwise", "unit_colwise"), _COLUMNS),
    # No spec can interleave the halves of a packed weight, so its output is gathered before it is cut up.
    **dict.fromkeys(("colwise_gather_output", "colwise_rep", "packed_colwise"), _GATHERED),
    **dict.fromkeys(
        ("rowwise", "unit_rowwise", "rowwise_split_input", "rowwise_rep", "packed_rowwise"), _ROWS
    ),
    **dict.fromkeys(("grouped_gemm", "moe_tp_experts"), _EXPERTS),
    "embedding_colwise": _Style(-1, gathers=True),
    # The compiler would gather a table that is split by its vocabulary, for each look-up.
    "embedding_rowwise": _WHOLE,
    # These split no weight.
    **dict.fromkeys(("replicated_with_grad_allreduce", "all_reduce", "sequence_parallel"), _WHOLE),
    **dict.fromkeys(("replicate", "mla_kv_a_proj", "local_params", "moe_identity_expert"), _WHOLE),
    **dict.fromkeys(("ep_router", "ep_dispatch_experts"), _WHOLE),
}


def planned_layout(loaded: ModelAndInputs) -> Layout | None:
    """Returns the layout of a model's plan, with its KV cache. None if the plan splits nothing."""
    model, layout = loaded.model, Layout("plan")
    plan = (getattr(model, "_tp_plan", None) or {}) | (getattr(model, "_ep_plan", None) or {})
    claims: dict[int, tuple[Any, set[int | None]]] = {}  # a tied weight has several
    for path, module in model.named_modules():
        own = _style(plan, path)
        for name, weight in module.named_parameters(path, recurse=False):
            style = own if own == _EXPERTS else _style(plan, name) or own or _WHOLE
            dimension = style.vector if weight.dim() == 1 else style.weight
            split = None if dimension is None or not weight.dim() else dimension % weight.dim()
            claims.setdefault(id(weight), (weight, set()))[1].add(split)
            if style.gathers:
                layout.optional.add(id(weight))
        # The results of the model's own head stay split, as they do under tt-xla's runner.
        if own and own.gathers and path not in (getattr(type(model), "_tp_plan", None) or ()):
            layout.outputs[module] = None
        if own == _COLUMNS and (heads := _heads(module, model.get_submodule(path.rpartition(".")[0]))):
            layout.heads[path] = heads
    for weight, (split, *others) in claims.values():
        if split is not None and not others:
            layout.tensors.append((weight, _along(split, weight)))
    if not layout.tensors:
        return None
    for place, tensor in tensors_by_place((loaded.args, loaded.kwargs)).items() if layout.heads else ():
        if place.endswith((".keys", ".values")) and tensor.dim() == 4:
            layout.tensors.append((tensor, _along(1, tensor)))
            layout.optional.add(id(tensor))
    return layout


def _style(plan: dict[str, str], path: str) -> _Style | None:
    """Returns the style that a plan gives a module or a weight, if it names it."""
    name = plan.get(path) or plan.get(any_layer(path))
    if name and name not in _STYLES:
        raise InputError(
            f"transformers' plan gives {path} the style {name!r}, which ttchop does not know. "
            "Load the model in a file that has a load_shard_spec(model), or give --parallel data."
        )
    return _STYLES[name] if name else None


def _heads(layer: Any, attention: Any) -> int | None:
    """Returns how many heads a layer's output has, if its parent is an attention."""
    width, count = (getattr(attention, name, None) for name in ("head_dim", "num_heads"))
    if not isinstance(layer, nn.Linear):
        return None
    if isinstance(width, int) and layer.out_features % width == 0:
        return int(layer.out_features // width)
    return count if isinstance(count, int) and layer.out_features % count == 0 else None


def _along(dimension: int, tensor: Any) -> tuple[str | None, ...]:
    return tuple("model" if one == dimension else None for one in range(tensor.dim()))
