"""Tracks where each op of an export came from: its module, source line and ATen call."""

import operator
import re
import threading
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from ttchop.frontends.worker.code.source import CodePosition, Sources
from ttchop.frontends.worker.tensors.key_text import dtype_name
from ttchop.ir.worker.graph import Op
from ttchop.records.export import ExportOrigin, Site
from ttchop.records.module_paths import ModulePath, absolute_path, relative_path
from ttchop.records.packing import pack
from ttchop.records.verdict import Argument, AtenCall

# Locations are long, and a search that starts with a letter is many times quicker than one with \b.
_TAG = re.compile(r"step(?<!\wstep)(\d+)\.\d+/")
_LOWERED = re.compile(r"\b(?:aten|xla)__(\w+)")


class TraceOrigin(NamedTuple):
    """An origin as the tracer sees it, with an absolute module path and a live code object."""

    path: ModulePath
    position: CodePosition | Site | None  # a site, if it was traced earlier
    aten: AtenCall | None = None
    backward: bool = False
    function: str = ""  # the torch function that was called, as aten::einsum, where `aten` is not known
    original: str = ""  # the op that the model called, if a backend has made `aten` of it

    @property
    def torch_op(self) -> str:
        return self.original or (self.aten.name if self.aten else self.function)


def rebased(origin: TraceOrigin, old: ModulePath, new: ModulePath) -> TraceOrigin:
    """Returns an origin within the module `old` as it is when the module `new` runs the same code."""
    return origin._replace(path=absolute_path(relative_path(origin.path, old), new))


def restored(record: ExportOrigin, base: ModulePath) -> TraceOrigin:
    """Undoes `OriginTable.record` for the module at `base`."""
    return TraceOrigin(absolute_path(record.module, base), record.site, record.aten, original=record.original)


def position_in(code: CodeType, positions: object) -> CodePosition:
    """Returns the first instruction with these lines and columns."""
    return code, next((2 * index for index, one in enumerate(code.co_positions()) if one == positions), 0)


def location_of(number: int) -> str:
    """Returns a location in MLIR that has the tag of this origin."""
    return f'loc("step{number}.0/")'


def number_in(location: str) -> int:
    """Returns the innermost tag in a location, or 0 if it has none."""
    tags = _TAG.findall(location)
    return int(tags[-1]) if tags else 0


class OriginTable:
    """The origins of one export, whose module is at `base`.

    Every call that torch makes adds an origin. Only those that an op, a fallback or an error points to are
    stored with the export, after those in `stored`.
    """

    def __init__(self, base: ModulePath, sources: Sources, stored: Sequence[ExportOrigin]) -> None:
        self.unknown = TraceOrigin(base, None)
        self._seen = [self.unknown]
        self.stored = list(stored)  # becomes Export.steps
        self._base = base
        self._sources = sources
        self._indexes = {pack(one): index for index, one in enumerate(stored)}
        self._lock = threading.Lock()

    def add(self, origin: TraceOrigin) -> int:
        """Adds an origin, and returns its number. A scope named step<number> tags ops with it."""
        with self._lock:  # the model may have threads
            self._seen.append(origin)
            return self.latest

    @property
    def latest(self) -> int:
        return len(self._seen) - 1

    def numbered(self, number: int) -> TraceOrigin:
        return self._seen[number]

    def origin_of(self, op: Op) -> TraceOrigin:
        """Returns the origin of an op, by the innermost tag in its location."""
        origin = self._seen[number_in(op.location)]
        if origin.aten is None and (lowered := _LOWERED.findall(op.location)):
            # torch-xla took the call before we could see its arguments.
            return origin._replace(aten=AtenCall(f"aten::{lowered[-1]}", "default", (Argument("other"),)))
        return origin

    def store(self, origin: TraceOrigin) -> int:
        """Returns an origin's index in `stored`, where it is added if it is new."""
        return self.store_record(self.record(origin))

    def record(self, origin: TraceOrigin, base: ModulePath | None = None) -> ExportOrigin:
        """Returns an origin as it is stored with the export, or with a trace of the module at `base`."""
        site = self._sources.site(origin.position) if isinstance(origin.position, tuple) else origin.position
        original = "" if origin.aten and origin.aten.name == origin.original else origin.original
        return ExportOrigin(relative_path(origin.path, base or self._base), site, origin.aten, original)

    def store_record(self, record: ExportOrigin) -> int:
        index = self._indexes.setdefault(pack(record), len(self.stored))
        if index == len(self.stored):
            self.stored.append(record)
        return index


def aten_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AtenCall:
    """Returns an ATen call as plain data, with each tensor's shape and dtype but no values."""
    return _call(aten_name(func), func._overloadname, args, kwargs)


def aten_name(func: Any) -> str:
    """Returns an ATen op's name. Where the model made a view, the copy is torch-xla's way to trace it."""
    name: str = func._schema.name
    return name.removesuffix("_copy") if torch.Tag.view_copy in func.tags else name


def function_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AtenCall | None:
    """Returns a call of a function of torch's, of an operator or of a tensor's method, which may be a name.

    It stands for a call that fails before it becomes an ATen op. Any other function gives None.
    """
    if isinstance(func, torch._ops.OpOverload):
        return aten_call(func, args, kwargs)
    name = func if isinstance(func, str) else getattr(func, "__name__", "")
    if func is getattr(operator, name, None) and args:
        reflected = "" if isinstance(args[0], torch.Tensor) else "r"
        func = name = f"__{reflected}{name.rstrip('_')}__"
        args = args[::-1] if reflected else args
    if isinstance(func, str) or func is getattr(torch.Tensor, name, None):
        return _call(f"Tensor.{name}", "", args, kwargs)
    for prefix, namespace in (("torch", torch), ("torch.nn.functional", torch.nn.functional)):
        if func is getattr(namespace, name, None):
            return _call(f"{prefix}.{name}", "", args, kwargs)
    return None


def _call(name: str, overload: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AtenCall:
    named = {key: _argument(value) for key, value in kwargs.items()}
    return AtenCall(name, overload, tuple(map(_argument, args)), named)


def _size(size: Any) -> int:
    """Returns a size, or for a symbolic one its value in this call. `int` would make dynamo guard on it."""
    return size if isinstance(size, int) else int(getattr(size.node, "hint", size) or 0)


def _argument(value: Any) -> Argument:
    if isinstance(value, torch.Tensor):
        return Argument("tensor", shape=tuple(map(_size, value.shape)), dtype=dtype_name(value))
    if isinstance(value, tuple | list):
        return Argument("list", items=tuple(map(_argument, value)))
    if value is None or isinstance(value, bool | int | str):
        return Argument("plain", value)
    if isinstance(value, float):
        return Argument("float", repr(value))
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return Argument("torch", str(value).removeprefix("torch."))
    return Argument("device" if isinstance(value, torch.device) else "other")
