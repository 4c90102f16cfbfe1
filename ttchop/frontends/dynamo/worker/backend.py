"""The backend for torch.compile: the order of its passes, and AOTAutograd's settings.

A pass whose pattern has several nodes must also say when the edge of a linked call could cut that pattern.
It gives two sets of places in the pattern for a tensor that crosses an edge: the tails, which the tensor
could be by what computes it, and the heads, which it could be by what uses it. No place may be in both.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode

from ttchop.frontends.dynamo.worker import aten_passes, rewrites
from ttchop.frontends.dynamo.worker.batched_matmul import bmm_seams, bmm_to_einsum
from ttchop.frontends.dynamo.worker.composites import insert_composites, topk_seams
from ttchop.frontends.dynamo.worker.decompositions import decomposition_table
from ttchop.frontends.dynamo.worker.rms_norm import fuse_rms_norms, rms_norm_seams
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.patches import Dynamo

# For dynamo's graph and for that of ATen ops. Each takes a node, and a test for nodes from beyond an edge.
SEAM_FINDERS = (rms_norm_seams, topk_seams)
ATEN_SEAM_FINDERS = (bmm_seams, aten_passes.as_strided_seams)


def backend(run: Callable[..., Any], training: bool) -> Callable[..., Any]:
    """Sets dynamo up as Tenstorrent's plugin does, and returns the backend.

    `run` is called with each finished graph and its arguments.
    """
    Dynamo.INLINE_LAYERS.set(False)  # the passes match torch's layers by type
    Dynamo.RECOMPUTE_VIEWS.set(True)
    return partial(_compile_graph, run, training)


def _compile_graph(
    run: Callable[..., Any],
    training: bool,
    module: Any,
    examples: list[Any],
    prepare: Callable[[Any], None] = lambda graph: None,
) -> Any:
    """Rewrites a graph from dynamo, and returns the function that AOTAutograd makes of it.

    `prepare` gets the graph of ATen ops before the passes do.
    """
    rewrites.clamp_slice_keys(module)
    rewrites.pools_to_means(module)
    rewrites.interpolations_to_matmuls(module)
    if not training:
        fuse_rms_norms(module)
    insert_composites(module)
    module.recompile()
    if fake_mode := detect_fake_mode(examples):
        fake_mode.allow_non_fake_inputs = True  # for the tensors that the model makes from literals
    trace = aot_autograd(
        fw_compiler=partial(_compile_aten_graph, run, prepare),
        decompositions=decomposition_table(),
        partition_fn=min_cut_rematerialization_partition,
    )
    return call_for_model(trace, module, examples)


def _compile_aten_graph(
    run: Callable[..., Any], prepare: Callable[[Any], None], module: Any, examples: list[Any]
) -> Callable[..., Any]:
    """Rewrites a forward or backward graph from AOTAutograd, and returns the function that runs it."""
    prepare(module.graph)
    aten_passes.clamp_slices(module.graph)
    bmm_to_einsum(module.graph)
    aten_passes.count_booleans_as_integers(module.graph)
    aten_passes.drop_needless_casts(module.graph)
    aten_passes.drop_bookkeeping(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    return make_boxed_func(partial(run, module))  # type: ignore[no-any-return]
