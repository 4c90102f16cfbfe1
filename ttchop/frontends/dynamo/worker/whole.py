"""Exports through torch.compile with our backend, in one whole trace."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch_xla
from torch.utils._pytree import tree_map_only
from torch_xla.core import dynamo_bridge

from ttchop.frontends.dynamo.worker.backend import backend
from ttchop.frontends.dynamo.worker.decompositions import decomposition_table
from ttchop.frontends.dynamo.worker.eager import EAGER_REWRITES
from ttchop.frontends.dynamo.worker.multiply import multiply
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.trace.compiled import CompiledExport


class WholeExport(CompiledExport):
    """An export under the settings that Tenstorrent's plugin makes as it is imported."""

    rewrites: ClassVar = {**EAGER_REWRITES, torch.ops.aten.mul.Tensor: multiply}

    @classmethod
    def warm_up(cls) -> None:
        decomposition_table()
        super().warm_up()

    def _prepare_backend(self) -> Callable[..., Any]:
        return backend(_run, self._plan.training)


def _run(module: Any, *arguments: Any) -> Any:
    """Moves a graph's constants and arguments to the device, and hands it to torch-xla's bridge."""
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(constant := getattr(module, node.target, None), torch.Tensor):
            setattr(module, node.target, _on_device(constant))
    arguments = tree_map_only(torch.Tensor, _on_device, arguments)
    return call_for_model(dynamo_bridge.extract_compiled_graph(module, arguments), *arguments)


def _on_device(tensor: Any) -> Any:
    with torch._C.DisableTorchFunction():  # the tracer would look for the line of each weight's call
        is_there = tensor.is_xla
    return call_for_model(tensor.to, torch_xla.device()) if not is_there and tensor.is_cpu else tensor
