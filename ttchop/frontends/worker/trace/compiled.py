"""What the front ends that call a module through torch.compile share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop

from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.code.tree import collecting_code
from ttchop.frontends.worker.patches import prepare_dynamo
from ttchop.frontends.worker.tensors.reachable import tensors_in
from ttchop.frontends.worker.tensors.subclasses import is_subclass, is_wrapper
from ttchop.frontends.worker.trace.dynamo import CompiledTracer
from ttchop.frontends.worker.trace.lazy import LazyExport

_FORCE_DYNAMIC = "torchdynamo_force_dynamic"
_SUBCLASS_NOTE = (
    "The model has a weight of a subclass of Tensor, whose class torch.compile would ignore on a card. To get"
    f" the graph that was tested, set `{_FORCE_DYNAMIC} = True` on each module that holds it, at any depth."
)

prepare_dynamo()


class CompiledExport(LazyExport):
    """An export through torch.compile. A subclass gives the backend, which must end in torch-xla's bridge."""

    _tracer: CompiledTracer

    @classmethod
    def warm_up(cls) -> None:
        """Compiles a small module on the CPU, and forgets it."""
        with torch.no_grad():
            torch.compile(torch.nn.Softsign(), backend=aot_autograd(fw_compiler=nop))(torch.zeros(2))
        torch._dynamo.reset()

    def _prepare_backend(self) -> Callable[..., Any]:
        """Sets the process up for the backend, and returns it."""
        raise NotImplementedError

    def _make_tracer(self) -> CompiledTracer:
        return CompiledTracer(
            self._call.tree, self._call.path, self._origins, self._placeholders, self.executed
        )

    def _has_gradients(self) -> bool:
        # With gradients AOTAutograd makes another forward graph, which hands on what the backward one needs.
        return self._plan.training

    def _callable_for(self, module: Any) -> Callable[..., Any]:
        return partial(self._call_compiled, module)

    def _show_subclasses(self, root: Any) -> None:
        """Has dynamo take the weights that are of a subclass as inputs of its graph."""
        for module in filter(_ignored_classes, root.modules() if _ignored_classes(root) else ()):
            if not getattr(module, _FORCE_DYNAMIC, False):
                vars(module)[_FORCE_DYNAMIC] = True
                self._notes.append(_SUBCLASS_NOTE)

    def _call_compiled(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        with collecting_code(None):
            self._show_subclasses(self._call.module)
            backend = self._prepare_backend()
            compiled = torch.compile(module, backend=backend)
        # The stance also holds for the parts that the model has compiled itself.
        with (
            torch.compiler.set_stance("default", force_backend=backend),
            self._tracer.dynamo_breaks.watching(),
        ):
            return call_for_model(compiled, *args, **kwargs)


def _ignored_classes(module: Any) -> bool:
    """Returns whether dynamo would ignore the class of one of a module's tensors.

    It makes them attributes of its graph, and of those it heeds only a wrapper's class.
    """
    return any(is_subclass(tensor) and not is_wrapper(tensor) for tensor in tensors_in(module))
