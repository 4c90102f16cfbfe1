"""Loads the user's model and inputs, and prepares them for the forward pass."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule

from ttchop.errors import InputError
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.code.source import as_outermost
from ttchop.frontends.worker.load.skipped_draws import SkippedDraws
from ttchop.frontends.worker.load.user_file import name_of, user_code
from ttchop.frontends.worker.patches import Torch
from ttchop.frontends.worker.tensors.generators import seed
from ttchop.frontends.worker.tensors.reachable import Reachable, tensors_in
from ttchop.frontends.worker.tensors.weightless import HostCopies

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "fp32": "float32", "f32": "float32"}


@dataclass
class ModelAndInputs:
    """A model, with the arguments for its `forward`."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    weightless: bool  # it runs on the meta device
    skipped: SkippedDraws | None = None  # if some weights are unfilled, each pass needs this mode

    def roles(self) -> dict[int, str]:
        """Returns the role of each of the model's tensors, by its id. Any other tensor is an input."""
        buffers = {id(tensor): "constant" for tensor in self.model.buffers()}
        return buffers | {id(tensor): "parameter" for tensor in self.model.parameters()}

    def forward_pass(self, host_copies: HostCopies) -> Callable[[], object]:
        """Returns a function that calls the model on its inputs. Each process calls it once at most."""
        args, kwargs = self.args, self.kwargs
        if self.weightless:
            args, kwargs = Reachable((args, kwargs)).replace(host_copies.to_meta)

        def run() -> object:
            seed()
            with eager(), torch.no_grad():
                return as_outermost(lambda: call_for_model(self.model, *args, **kwargs))

        return run


@contextmanager
def eager() -> Iterator[None]:
    """Runs plain PyTorch, with no compiler and no fused path that only the CPU has."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            Torch.RUN_BACKWARD.replaced(_backward_in_this_thread),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


def _backward_in_this_thread(*args: Any, **kwargs: Any) -> Any:
    """Runs autograd's engine without its own threads. They do not survive a fork, and their code runs unseen.

    The switch is set for each run, as the model may turn it back, and `inference_mode(False)` does too.
    """
    with torch.autograd.set_multithreading_enabled(False):
        return call_for_model(torch.autograd.graph._engine_run_backward, *args, **kwargs)


def load_model_and_inputs(
    load: Callable[[], Any], get_inputs: Callable[[], Any], dtype: str | None, train: bool = False
) -> ModelAndInputs:
    """Calls two functions, puts the model in eval or training mode, and casts its floats to `dtype`."""
    cast = float_type(dtype) if dtype else None
    model = _model(_call(load), name_of(load))
    args, kwargs = _arguments(_call(get_inputs), model, name_of(get_inputs))
    tensors = [*itertools.chain(model.parameters(), model.buffers()), *tensors_in((args, kwargs))]
    devices = {tensor.device.type for tensor in tensors}
    if elsewhere := devices - {"cpu", "meta"}:
        raise InputError(
            f"the model or its inputs are on {min(elsewhere)}: leave them on the CPU, or on meta"
        )
    with user_code("preparing the model"):
        model.train() if train else model.eval()
        if cast:
            model.to(cast)
            args, kwargs = cast_floats((args, kwargs), cast)
    return ModelAndInputs(model, args, kwargs, "meta" in devices)


def _call(function: Callable[[], Any]) -> Any:
    seed()
    with user_code(name_of(function)):
        return function()


def float_type(name: str) -> Any:
    """Returns the dtype that --dtype names."""
    found = getattr(torch, _DTYPES.get(name, name.removeprefix("torch.")), None)
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise InputError(f"{name!r} is not a float dtype of torch: try bfloat16, float16 or float32")
    return found


def cast_floats(value: Any, dtype: Any) -> Any:
    """Casts the float tensors that a value holds, in place where it can."""
    return Reachable(value).replace(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def _model(model: Any, loader: str) -> Any:
    """Returns the module to capture, given what `loader` returned. Raises InputError if there is none."""
    if not isinstance(model, nn.Module):
        raise InputError(f"{loader} returned {_describe_type(model)}, not a torch.nn.Module")
    if isinstance(model, OptimizedModule) and not (model._forward_hooks or model._forward_pre_hooks):
        model = model._orig_mod  # what torch.compile wrapped
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError(
                f"{path or 'the model'} is TorchScript, which hides its calls: load it as Python"
            )
    return model


def _arguments(inputs: Any, model: Any, source: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the positional and keyword arguments for `forward`, given what `source` returned."""
    if inputs is None or isinstance(inputs, str | bytes):
        raise InputError(f"{source} returned {_describe_type(inputs)}, not a tensor, tuple, list or dict")
    spread: tuple[tuple[Any, ...], dict[str, Any]]
    if isinstance(inputs, Mapping):
        spread = (), dict(inputs)
        # The original ttchop ignored the keys. That is safe only if no key names a parameter: if one does,
        # another may be misspelt.
        if any(_accepts(model, (), {key: None}, "bind_partial") for key in inputs):
            return spread
        if _accepts(model, tuple(inputs.values()), {}):
            return tuple(inputs.values()), {}
    elif isinstance(inputs, tuple | list):
        spread = tuple(inputs), {}
    else:
        return (inputs,), {}
    # A forward that takes one list or one batch gets it whole.
    whole = not _accepts(model, *spread) and _accepts(model, (inputs,), {})
    return ((inputs,), {}) if whole else spread


def _accepts(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], how: str = "bind") -> bool:
    """Returns whether these arguments fit the signature of the model's `forward`."""
    only_own_call = type(model).forward is nn.Module.forward and "forward" not in vars(model)
    try:
        getattr(inspect.signature(model if only_own_call else model.forward), how)(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _describe_type(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
