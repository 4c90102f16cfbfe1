"""The ATen calls of a pass. They catch what source cannot show: a changed global, hook or data file."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ttchop.frontends.worker.capture.key_text import tensor_bytes, tensor_type
from ttchop.frontends.worker.capture.modes import OpMode
from ttchop.frontends.worker.capture.snapshot import Held, Snapshot
from ttchop.frontends.worker.capture.tree import noting_code
from ttchop.frontends.worker.capture.weightless import HostCopies
from ttchop_cache import digest


class Entry(NamedTuple):
    text: str  # "aten.add.Tensor({}, {})"
    inputs: tuple[int, ...]  # tensor numbers
    outputs: tuple[int, ...]


class AtenLog(OpMode):
    def __init__(self, shadows: HostCopies | None) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.types: list[str] = []  # by tensor number
        self.tensors: list[weakref.ref[Any]] = []
        self.values: dict[int, str] = {}  # those that the export writes into the program
        self.made: set[int] = set()
        self._numbers = WeakIdKeyDictionary()
        self._shadows = shadows
        self._held: dict[int, weakref.WeakSet[Held]] = {}
        self._paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For our own work in the middle of the pass."""
        before, self._paused = self._paused, True
        try:
            with noting_code(None):
                yield
        finally:
            self._paused = before

    def number(self, tensor: Any) -> int:
        found: int | None = self._numbers.get(tensor)
        if found is None:
            found = self._numbers[tensor] = len(self.types)
            self.types.append(tensor_type(tensor))
            self.tensors.append(weakref.ref(tensor))
        return found

    def guard(self, snapshot: Snapshot) -> Snapshot:
        """Have its tensors saved before anything overwrites them."""
        for held in snapshot.tensors.values():
            self._held.setdefault(_storage(held.tensor), weakref.WeakSet()).add(held)
        return snapshot

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused:
            return func(*args, **kwargs)
        inputs: list[Any] = []
        words = [_word(value, inputs) for value in args]
        words += [f"{name}={_word(value, inputs)}" for name, value in kwargs.items()]
        numbers = tuple(map(self.number, inputs))
        for number, tensor in zip(numbers, inputs, strict=True):
            literal = func is torch.ops.aten.lift_fresh.default
            if tensor.is_cpu and number not in self.made and (literal or tensor.dim() == 0):
                self.values.setdefault(number, digest(bytes(tensor_bytes(tensor))))
        if func._schema.is_mutable:
            self._save_written(func, args, kwargs)
        result = self._shadows.call(func, args, kwargs) if self._shadows else func(*args, **kwargs)
        outputs: list[Any] = []
        _word(result, outputs)
        made = tuple(map(self.number, outputs))
        self.made.update(made)
        self.entries.append(Entry(f"{func}({', '.join(words)})", numbers, made))
        return result

    def _save_written(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        written: list[Any] = []
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                _word(args[index] if index < len(args) else kwargs.get(argument.name), written)
        for tensor in written:
            copies: dict[int, Any] = {}
            for held in self._held.pop(_storage(tensor), ()):
                if id(held.tensor) not in copies:
                    copies[id(held.tensor)] = held.tensor.detach().clone()
                held.saved = copies[id(held.tensor)]

    def listing(self, start: int, end: int, given: list[int]) -> tuple[list[str], dict[int, int], list[int]]:
        """Entries as lines, with tensors numbered anew from `given` on. Also that numbering, and the tensors
        that were there before."""
        local = {number: index for index, number in enumerate(dict.fromkeys(given))}
        outer = list(local)
        lines = []
        for entry in self.entries[start:end]:
            outer += [number for number in dict.fromkeys(entry.inputs) if number not in local]
            used = [f"%{local.setdefault(number, len(local))}" for number in entry.inputs]
            made = ", ".join(f"%{local.setdefault(number, len(local))}" for number in entry.outputs)
            types = ", ".join(self.types[number] for number in entry.outputs)
            line = entry.text.format(*used)
            lines.append(f"{made} = {line} : {types}" if made else line)
        return lines, local, outer


def _word(value: Any, tensors: list[Any]) -> str:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "{}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(_word(item, tensors) for item in value)}]"
    if isinstance(value, torch.device):
        return "device"  # a model on meta is the same model
    if isinstance(value, torch.Generator | torch.ScriptObject | torch.UntypedStorage):
        return type(value).__name__
    return repr(value).replace("{", "{{").replace("}", "}}")


def _storage(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, ValueError):  # sparse, or not initialised yet
        return id(tensor)
