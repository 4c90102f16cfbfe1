"""Has the habits of tt-xla's tt_torch that an export meets, and one example of each of its rewrites."""

import os

import torch
import torch_xla.runtime
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch_xla.core import dynamo_bridge
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder
from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call

DECOMPOSITIONS = {**core_aten_decompositions(), torch.ops.aten.fmax.default: torch.maximum}


class Overrides(torch.overrides.TorchFunctionMode):
    """It stays entered, so it stands in the stack of every op."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@torch.library.custom_op("tt::mark_argument_attributes", mutates_args=[])
def mark(tensor: torch.Tensor, argument_type: str) -> torch.Tensor:
    padded = tensor.reshape((1,) * (3 - tensor.dim()) + tensor.shape)
    role = {"ttcore.argument_type": argument_type}
    marked = stablehlo_custom_call(
        [padded], "tt.mark_argument", [padded.shape], [padded.dtype], frontend_attributes=role
    )
    return marked.reshape(tensor.shape)


def composite_gelu(x):
    builder = StableHLOCompositeBuilder("tenstorrent.gelu")
    return builder.mark_outputs(torch.nn.functional.gelu(builder.mark_inputs(x)))


def executor(module, weights):
    """Weights come first among a graph's arguments."""
    for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
        with module.graph.inserting_before(next(n for n in module.graph.nodes if n.op != "placeholder")):
            role = "parameter" if index < weights else "input"
            marker = module.graph.call_function(torch.ops.tt.mark_argument_attributes, (node, role))
        node.replace_all_uses_with(marker, lambda user, marker=marker: user is not marker)
    module.recompile()
    return make_boxed_func(lambda *args: dynamo_bridge.extract_compiled_graph(module, args)(*args))


@torch._dynamo.register_backend(name="tt")
def backend(module, examples, options=None):
    for node in module.graph.nodes:
        if node.target is torch.nn.functional.gelu and os.environ.get("TT_XLA_PLAIN_GELU") != "1":
            node.target = composite_gelu
    module.recompile()
    weights = len(list(module.parameters()))
    return aot_autograd(
        fw_compiler=lambda graph, _: executor(graph, weights),
        bw_compiler=lambda graph, _: executor(graph, 0),
        decompositions=DECOMPOSITIONS,
    )(module, examples)


Overrides().__enter__()
torch_xla.runtime.set_device_type("TT")
