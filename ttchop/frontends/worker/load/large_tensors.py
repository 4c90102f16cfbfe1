"""Works out what an ATen call would allocate before it is made, and keeps large tensors off the host."""

import functools
import math
import os
import zipfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from ttchop.frontends.worker.blame import call_for_model, raise_for_model
from ttchop.frontends.worker.patches import Torch
from ttchop.frontends.worker.tensors.generators import seed
from ttchop.frontends.worker.tensors.modes import OpMode
from ttchop.frontends.worker.tensors.plain_calls import signature_of, tensors_of

_META = torch.device("meta")
_FEW_ELEMENTS = 1 << 24
_ALLOWANCE = 256 * 1024**2  # the same on every host, as it decides which values are known
# A model often reads small tensors on the host, and masks and positions of any usual size.
_SMALL_FLOATS, _SMALL_INTEGERS = 64 * 1024, 64 * 1024**2

Keywords = dict[str, Any]
_P = ParamSpec("_P")
_T = TypeVar("_T")


def bytes_in(tensors: list[Any]) -> int:
    return sum(one.numel() * one.element_size() for one in tensors if one.layout is torch.strided)


@functools.cache
def allocates(func: Any) -> bool:
    """Returns whether an op returns new tensors. Any other library's is not asked, as that runs its code."""
    return func.namespace == "aten" and not (func.is_view or func._schema.is_mutable)


def surely_small(args: tuple[Any, ...], kwargs: Keywords) -> bool:
    """Returns whether a call's results are small, as they have at most the product of all its sizes."""
    return _product((*args, *kwargs.values())) <= _FEW_ELEMENTS


def _product(value: Any) -> float:
    if isinstance(value, torch.Tensor):
        return max(int(value.numel()), 1)
    if isinstance(value, tuple | list):
        return math.prod(map(_product, value), start=1.0)
    return max(abs(value), 1) if isinstance(value, int | float) and math.isfinite(value) else 1


class Forecasts:
    """The tensors that ATen calls would make on the host. Layers repeat, so each answer is kept."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[Any]] = {}

    def of(self, func: Any, args: tuple[Any, ...], kwargs: Keywords) -> list[Any]:
        """Returns a call's new results as meta tensors, or none if they cannot be told or are elsewhere."""
        device, given = kwargs.get("device"), tensors_of((args, kwargs))
        if not allocates(func) or not (device.type == "cpu" if device else all(one.is_cpu for one in given)):
            return []
        if any(one.is_nested or type(one) not in (torch.Tensor, torch.nn.Parameter) for one in given):
            return []  # a subclass makes calls of its own
        key = func, signature_of((args, kwargs))
        if key not in self._known:
            try:
                self._known[key] = tensors_of(on_meta(func, args, kwargs))
            except Exception:  # its size depends on values, or the real call is about to fail too
                self._known[key] = []
        return self._known[key]


def on_meta(func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """Makes an ATen call with all its tensors on the meta device."""
    args, kwargs = tree_map_only(torch.Tensor, lambda one: one.to(_META), (args, kwargs))
    placed = any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments)
    return call_for_model(func, *args, **(kwargs | {"device": _META} if placed else kwargs))


class LargeOnMeta(OpMode):
    """Lets code make `allowance` bytes of tensors on the host. From then on, large ones are made on meta.

    Code that needs the values of such a tensor fails.
    """

    def __init__(self, allowance: int) -> None:
        super().__init__()
        self.diverted = False  # some tensor is on meta that should have been on the host
        self._allowance = allowance
        self._forecasts = Forecasts()

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        made = self._forecasts.of(func, args, kwargs)
        self._allowance -= bytes_in(made)
        if self._allowance < 0 and any(map(_is_large, made)):
            self.diverted = True
            return on_meta(func, args, kwargs)
        if made or not self.diverted or not any(one.is_meta for one in tensors_of((args, kwargs))):
            return call_for_model(func, *args, **kwargs)
        if func._schema.is_mutable and any(one.is_cpu for one in tensors_of((args[:1], kwargs.get("out")))):
            return self.write_unknown(args[0])
        return on_meta(func, args, kwargs)

    def write_unknown(self, target: Any) -> Any:
        """Stands for a call that writes values from meta into a tensor on the host."""
        raise_for_model(NotImplementedError("it needs the values of a tensor that has none"))


def sparing_memory(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Wraps a function so that, beyond an allowance, it makes large tensors on meta and maps checkpoints.

    If it fails that way, it may need their values, and is called again as it is.
    """

    @functools.wraps(function)
    def sparing(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        mode = LargeOnMeta(_ALLOWANCE)
        try:
            with mode, loading_checkpoints(lambda path, size: size > _ALLOWANCE):
                return function(*args, **kwargs)
        except Exception:
            if not mode.diverted:
                raise
        seed()
        return function(*args, **kwargs)

    return sparing


def _is_large(tensor: Any) -> bool:
    return bytes_in([tensor]) > (_SMALL_FLOATS if tensor.is_floating_point() else _SMALL_INTEGERS)


@contextmanager
def loading_checkpoints(wants_mapped: Callable[[str, int], bool]) -> Iterator[None]:
    """Gives `wants_mapped` the path and size of each file that `torch.load` is about to read whole.

    If that returns True, the file is mapped instead, which gives the same values and takes no memory.
    """
    real = Torch.LOAD.get()

    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        path = os.fspath(f) if isinstance(f, str | os.PathLike) else ""
        is_read = os.path.isfile(path) and not kwargs.get("mmap") and "meta" not in str(args or kwargs)
        if is_read and wants_mapped(path, os.path.getsize(path)) and zipfile.is_zipfile(path):
            kwargs["mmap"] = True
        return call_for_model(real, f, *args, **kwargs)

    with Torch.LOAD.replaced(load):
        yield
