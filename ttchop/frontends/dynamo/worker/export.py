"""Exports through torch.compile with our backend."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop

from ttchop.frontends.dynamo.worker.backend import compile_graph
from ttchop.frontends.dynamo.worker.decompositions import decomposition_table
from ttchop.frontends.dynamo.worker.eager import EAGER_REWRITES
from ttchop.frontends.dynamo.worker.multiply import multiply
from ttchop.frontends.worker.patches import Dynamo
from ttchop.frontends.worker.trace.compiled import CompiledExport


class DynamoExport(CompiledExport):
    """An export under the settings that Tenstorrent's plugin makes as it is imported."""

    rewrites: ClassVar = {**EAGER_REWRITES, torch.ops.aten.mul.Tensor: multiply}

    @classmethod
    def warm_up(cls) -> None:
        """Compiles a small module on the CPU and forgets it, so that no export pays for its caches."""
        backend = aot_autograd(fw_compiler=nop, decompositions=decomposition_table())
        with torch.no_grad():
            torch.compile(torch.nn.Softsign(), backend=backend)(torch.zeros(2))
        torch._dynamo.reset()

    def _prepare_backend(self) -> Callable[..., Any]:
        Dynamo.INLINE_LAYERS.set(False)  # the passes match torch's layers by type
        Dynamo.RECOMPUTE_VIEWS.set(True)
        return partial(compile_graph, training=self._plan.training)


EXPORTER = DynamoExport
