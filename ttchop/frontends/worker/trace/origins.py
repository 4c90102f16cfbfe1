"""Where each op of an export came from."""

import re
from typing import Any, NamedTuple

import msgspec
import torch

from ttchop.frontends.worker.capture.key_text import dtype_name
from ttchop.frontends.worker.capture.source import Place, Sources
from ttchop.ir.worker.graph import Op
from ttchop.records.export import Step
from ttchop.records.module_paths import relative_path
from ttchop.records.verdict import Argument, AtenCall

# Locations are long, and a search that starts with a letter is many times quicker than one with \b.
_TAG = re.compile(r"step(?<!\wstep)(\d+)\.\d+/")
_LOWERED = re.compile(r"\b(?:aten|xla)__(\w+)")


class Note(NamedTuple):
    path: str
    place: Place | None
    aten: AtenCall | None = None
    backward: bool = False


class Steps:
    """Notes are taken for every call that torch makes. Only those that something points to become steps."""

    def __init__(self, base: str, sources: Sources) -> None:
        self.notes = [Note(base, None)]
        self.kept = [Step()]
        self._base = base
        self._sources = sources
        self._indexes = {msgspec.msgpack.encode(Step()): 0}

    def add(self, note: Note) -> str:
        """Returns the name of the scope that puts the note into the locations of ops."""
        self.notes.append(note)
        return f"step{len(self.notes) - 1}"

    def note_of(self, op: Op) -> Note:
        tags = _TAG.findall(op.location)
        note = self.notes[int(tags[-1]) if tags else 0]
        if note.aten is None and (lowered := _LOWERED.findall(op.location)):
            # torch-xla took the call before we could see its arguments.
            return note._replace(aten=AtenCall(f"aten::{lowered[-1]}", "default", (Argument("other"),)))
        return note

    def keep(self, note: Note) -> int:
        site = self._sources.site(note.place) if note.place else None
        step = Step(relative_path(note.path, self._base), site, note.aten)
        index = self._indexes.setdefault(msgspec.msgpack.encode(step), len(self.kept))
        if index == len(self.kept):
            self.kept.append(step)
        return index


def aten_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AtenCall:
    name = func._schema.name
    if torch.Tag.view_copy in func.tags:
        name = name.removesuffix("_copy")  # the model made a view; the copy is torch-xla's way to trace it
    named = {key: _argument(value) for key, value in kwargs.items()}
    return AtenCall(name, func._overloadname, tuple(map(_argument, args)), named)


def _argument(value: Any) -> Argument:
    if isinstance(value, torch.Tensor):
        return Argument("tensor", shape=tuple(map(int, value.shape)), dtype=dtype_name(value))
    if isinstance(value, tuple | list):
        return Argument("list", items=tuple(map(_argument, value)))
    if value is None or isinstance(value, bool | int | str):
        return Argument("plain", value)
    if isinstance(value, float):
        return Argument("float", repr(value))
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return Argument("torch", str(value).removeprefix("torch."))
    return Argument("device" if isinstance(value, torch.device) else "other")
