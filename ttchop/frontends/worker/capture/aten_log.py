"""Logs the ATen calls of the forward pass.

They are in the module key, where they catch what source cannot show: a changed global, hook or data file.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils.weak import TensorWeakRef

from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.code.source import CodePosition, innermost_position
from ttchop.frontends.worker.code.tree import ModuleTree, collecting_code
from ttchop.frontends.worker.tensors.key_text import tensor_bytes, tensor_type
from ttchop.frontends.worker.tensors.modes import OpMode, computes
from ttchop.frontends.worker.tensors.plain_calls import is_plain, tensors_of
from ttchop.frontends.worker.tensors.weightless import HostCopies
from ttchop.records.module_paths import ROOT, ModulePath
from ttchop_cache import digest


class SavedTensor:
    """A tensor's values as they were. `AtenLog` sets `copy` just before something overwrites the tensor."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.copy: Any = None

    @property
    def value(self) -> Any:
        return self.tensor if self.copy is None else self.copy


class ComputingCall(NamedTuple):
    """An ATen call that works out new values, by where it was made."""

    path: ModulePath
    torch_op: str
    position: CodePosition


class AtenEntry(NamedTuple):
    """One logged call."""

    text: str  # "aten.add.Tensor({}, {})"
    inputs: tuple[int, ...]  # tensor numbers
    outputs: tuple[int, ...]
    computing: ComputingCall | None


class AtenCalls(OpMode):
    """A dispatch mode that makes a pass's ATen calls, and finds their results again for a replay.

    For a model without weights, the calls are made through `host_copies`.
    """

    def __init__(self, host_copies: HostCopies | None) -> None:
        super().__init__()
        self._host_copies = host_copies
        self._results: list[list[TensorWeakRef]] = []  # by call
        self._paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Notes neither ATen calls nor executed code meanwhile, for ttchop's own work between the model's."""
        before, self._paused = self._paused, True
        try:
            with collecting_code(None):
                yield
        finally:
            self._paused = before

    def output(self, entry: int, place: int) -> Any:
        """Returns a tensor that a call returned, or None if there is none or it is gone."""
        outputs = self._results[entry] if entry < len(self._results) else []
        return outputs[place]() if place < len(outputs) else None

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused:
            return func(*args, **kwargs)
        result = self._call(func, args, kwargs)
        self._results.append(list(map(TensorWeakRef, tensors_of(result))))
        return result

    def on_wrapped_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._paused:
            self._results.append([])

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._host_copies:
            return self._host_copies.call(func, args, kwargs)
        return call_for_model(func, *args, **kwargs)


class AtenLog(AtenCalls):
    """Logs each ATen call, with its tensors numbered. An entry's index is its call's in a replay."""

    def __init__(self, tree: ModuleTree, host_copies: HostCopies | None) -> None:
        super().__init__(host_copies)
        self.entries: list[AtenEntry] = []
        self.types: list[str] = []  # by tensor number
        self.tensors: list[TensorWeakRef] = []
        self.values: dict[int, str] = {}  # by number: digests of the literals and scalars in a program
        # By number, for each tensor that a logged call returned: the entry, and the place among its outputs.
        self.produced: dict[int, tuple[int, int]] = {}
        self._tree = tree
        self._numbers: dict[int, int] = {}  # by id, which a later tensor may get too
        self._guarded: dict[int, weakref.WeakSet[SavedTensor]] = {}  # by storage

    def number(self, tensor: Any) -> int:
        """Returns a tensor's number, which it gets when it is first seen."""
        found = self._numbers.get(id(tensor))
        if found is None or self.tensors[found].ref() is not tensor:
            found = self._numbers[id(tensor)] = len(self.types)
            self.types.append(tensor_type(tensor))
            self.tensors.append(TensorWeakRef(tensor))
        return found

    def save(self, tensor: Any) -> SavedTensor:
        """Keeps a tensor's present values, by having it copied before any call overwrites it."""
        saved = SavedTensor(tensor)
        self._guarded.setdefault(_storage(tensor), weakref.WeakSet()).add(saved)
        return saved

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused:
            return func(*args, **kwargs)
        collect = sys.gettrace()
        sys.settrace(None)  # Python is several times slower while it collects the code that runs
        try:
            text, inputs = _format_call(func, args, kwargs)
            if not is_plain(func, inputs):
                sys.settrace(collect)
            return self._log_call(func, args, kwargs, text, inputs)
        finally:
            sys.settrace(collect)

    def _log_call(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], text: str, inputs: list[Any]
    ) -> Any:
        """Makes a call and logs it. `text` and `inputs` are what `_format_call` gave."""
        numbers = tuple(map(self.number, inputs))
        for number, tensor in zip(numbers, inputs, strict=True):
            literal = func is torch.ops.aten.lift_fresh.default
            if tensor.is_cpu and number not in self.produced and (literal or tensor.dim() == 0):
                self.values.setdefault(number, digest(bytes(tensor_bytes(tensor))))
        if func._schema.is_mutable:
            self._save_written(func, args, kwargs)
        result = self._call(func, args, kwargs)
        outputs = tensors_of(result)
        produced = tuple(map(self.number, outputs))
        for place, number in enumerate(produced):
            self.produced.setdefault(number, (len(self.entries), place))
        computing = None
        if outputs and computes(func, args, kwargs) and (position := innermost_position(sys._getframe())):
            computing = ComputingCall((self._tree.running or [ROOT])[-1], func._schema.name, position)
        self.entries.append(AtenEntry(text, numbers, produced, computing))
        return result

    def on_wrapped_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._paused:
            text, inputs = _format_call(func, args, kwargs)
            self.entries.append(AtenEntry(text, tuple(map(self.number, inputs)), (), None))

    def _save_written(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Copies the guarded tensors that share their storage with an argument that this call writes to."""
        written: list[Any] = []
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                _format_value(args[index] if index < len(args) else kwargs.get(argument.name), written)
        for tensor in written:
            copies: dict[int, Any] = {}
            for saved in self._guarded.pop(_storage(tensor), ()):
                if id(saved.tensor) not in copies:
                    copies[id(saved.tensor)] = saved.tensor.detach().clone()
                saved.copy = copies[id(saved.tensor)]

    def listing(self, start: int, end: int, given: list[int]) -> tuple[list[str], dict[int, int], list[int]]:
        """Returns a range of the entries as lines, with the tensors numbered anew, starting with `given`.

        Also returns the new numbers by the old, and the old numbers of the tensors that existed before the
        range.
        """
        local = {number: index for index, number in enumerate(dict.fromkeys(given))}
        outer = list(local)
        lines = []
        for entry in self.entries[start:end]:
            outer += [number for number in dict.fromkeys(entry.inputs) if number not in local]
            used = [f"%{local.setdefault(number, len(local))}" for number in entry.inputs]
            produced = ", ".join(f"%{local.setdefault(number, len(local))}" for number in entry.outputs)
            types = ", ".join(self.types[number] for number in entry.outputs)
            line = entry.text.format(*used)
            lines.append(f"{produced} = {line} : {types}" if produced else line)
        return lines, local, outer


def _format_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, list[Any]]:
    """Returns a call as a format string with "{}" for each tensor, and those tensors."""
    inputs: list[Any] = []
    words = [_format_value(value, inputs) for value in args]
    words += [f"{name}={_format_value(value, inputs)}" for name, value in kwargs.items()]
    return f"{func}({', '.join(words)})", inputs


def _format_value(value: Any, tensors: list[Any]) -> str:
    """Returns a value as a format string with "{}" for each tensor, and adds those to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "{}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(_format_value(item, tensors) for item in value)}]"
    if isinstance(value, torch.device):
        return "device"  # a model on meta must get the same key as on the CPU
    if isinstance(value, torch.Generator | torch.ScriptObject | torch.UntypedStorage):
        return type(value).__name__
    return repr(value).replace("{", "{{").replace("}", "}}")


def _storage(tensor: Any) -> int:
    """Returns an id that all views of one storage share."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, ValueError):  # sparse, or not initialised yet
        return id(tensor)
