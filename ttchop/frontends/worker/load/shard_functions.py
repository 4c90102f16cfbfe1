"""Asks a loader or a model's file how the model is sharded, as tt-xla's runner does."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch.nn.utils import parametrize

from ttchop.errors import InputError
from ttchop.frontends.worker.load.arguments import Arguments
from ttchop.frontends.worker.load.model_and_inputs import ModelAndInputs
from ttchop.frontends.worker.load.shard_data import DATA_AXIS, split_inputs
from ttchop.frontends.worker.load.shard_layout import Layout
from ttchop.frontends.worker.load.user_file import user_code

_MESH, _WEIGHTS, _OUTPUTS = "get_mesh_config", "load_shard_spec", "load_activation_shard_spec"
_ZOO_BASES = ("ForgeModel.", "ForgePrefillModel.")  # their methods stand for those that a loader lacks
_DEFAULTS = {"strategy": "fsdp", "batch_axis": "batch"}


class ShardFunctions:
    """The functions of a loader or a Python module that shard its model. It is true if it has any specs."""

    def __init__(self, holder: Any, arguments: Arguments) -> None:
        found = {name: getattr(holder, name, None) for name in (_MESH, _WEIGHTS, _OUTPUTS)}
        self._functions: dict[str, Callable[..., Any]] = {
            name: one
            for name, one in found.items()
            if callable(one) and not getattr(one, "__qualname__", "").startswith(_ZOO_BASES)
        }
        self._takes: Mapping[str, inspect.Parameter] = {}
        with suppress(KeyError, ValueError):
            self._takes = inspect.signature(self._functions[_WEIGHTS]).parameters
        self._keywords = {}
        for name in filter(self._takes.__contains__, _DEFAULTS):
            own = self._takes[name].default
            self._keywords[name] = arguments.text(name) or (
                _DEFAULTS[name] if own is inspect.Parameter.empty else own
            )

    def __bool__(self) -> bool:
        return _WEIGHTS in self._functions or _OUTPUTS in self._functions

    def layout(self, loaded: ModelAndInputs, chips: int) -> Layout:
        """Calls the functions in the runner's order."""
        layout = Layout("specs")
        shape, names = _mesh_config(self._call(_MESH, chips))
        if shape:  # to the compiler, a mesh of one axis is one row
            layout.mesh, layout.names = (shape[0] if len(shape) > 1 else 1, shape[-1]), names
        if self._keywords.get("batch_axis") == DATA_AXIS:
            layout.names = DATA_AXIS, "model"
            layout.tensors += split_inputs(loaded)
        # A parametrized weight is computed anew at each use, and only its original is on the chips.
        with parametrize.cached():
            specs = self._specs(_WEIGHTS, *self._arguments(loaded), **self._keywords)
            originals = _originals(loaded.model) if specs else {}
        layout.tensors += [(originals.get(id(key), key), spec) for key, spec in specs.items()]
        layout.outputs = dict(self._specs(_OUTPUTS, loaded.model))
        return layout

    def _arguments(self, loaded: ModelAndInputs) -> tuple[Any, ...]:
        """Returns what `load_shard_spec` is given: the model, the inputs, or both."""
        inputs = loaded.args, loaded.kwargs
        names = [name for name, one in self._takes.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
        if names[:2] == ["args", "kwargs"]:
            return inputs
        return (loaded.model, *inputs) if names[1:3] == ["args", "kwargs"] else (loaded.model,)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with user_code(f"{name}()"):
            return self._functions[name](*args, **kwargs) if name in self._functions else None

    def _specs(self, name: str, *args: Any, **kwargs: Any) -> Mapping[Any, Any]:
        specs = self._call(name, *args, **kwargs)
        if specs is not None and not isinstance(specs, Mapping):
            raise InputError(f"{name}() returned a {type(specs).__name__}, not a dict of specs or None")
        return specs or {}


def _mesh_config(config: Any) -> tuple[Any, Any]:
    """Returns the shape and the names that `get_mesh_config` gave. Both are () if it gave none."""
    match config:
        case None | (None, _):
            return (), ()
        case ([int()] | [int(), int()]) as shape, [*names] if len(names) == len(set(map(repr, names))) == len(
            shape
        ) and all(isinstance(name, str | None) for name in names):
            return tuple(shape), tuple(names)
    raise InputError(
        f"{_MESH}() returned {config!r}. It must return the sizes of one or two axes and a name of its own "
        'for each, as in (1, 8), ("batch", "model").'
    )


def _originals(model: Any) -> dict[int, Any]:
    """Returns the original of each parametrized tensor that has its shape, by the id of the cached value."""
    found = {}
    for module in filter(parametrize.is_parametrized, model.modules()):
        for name, steps in module.parametrizations.items():
            with user_code("a parametrization"):
                value = getattr(module, name)
            if steps.is_tensor and steps.original.shape == value.shape:
                found[id(value)] = steps.original
    return found
