"""Runs the model's forward pass once, and gives each module call its key."""

import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from ttchop.errors import InputError
from ttchop.frontends.worker.blame import fault_in
from ttchop.frontends.worker.capture.aten_log import AtenLog, ComputingCall, SavedTensor
from ttchop.frontends.worker.code.source import CodePosition, Sources, calling_position
from ttchop.frontends.worker.code.tree import ExecutedCode, ModuleTree, collecting_code
from ttchop.frontends.worker.load.model_and_inputs import ModelAndInputs
from ttchop.frontends.worker.load.user_file import user_code
from ttchop.frontends.worker.tensors import key_text
from ttchop.frontends.worker.tensors.reachable import tensors_by_place
from ttchop.frontends.worker.tensors.weightless import HostCopies
from ttchop.records.capture import Call, Group
from ttchop.records.module_paths import ModulePath, relative_path
from ttchop_cache import digest, key_of
from ttchop_cache.digests import Key


class CallAddress(Struct, frozen=True):
    """How to find a module call in a replay of the forward pass, with the tensors that it will use."""

    ordinal: int  # how many calls began before it, also those that raised
    path: ModulePath
    inputs: str  # the outline of its arguments
    model_tensors: tuple[int, ...]  # the ids of the parameters and buffers that it used
    earlier_results: tuple[tuple[int, int], ...]  # those of earlier ATen calls that it used: AtenCalls.output


class Recording(NamedTuple):
    """What the forward pass showed of one module call, besides its key."""

    address: CallAddress
    entries: slice  # of the ATen log
    results: dict[str, SavedTensor]  # by place in what it returned. Empty unless numbers are to be compared


@dataclass
class _RunningCall:
    """A module call that has not returned yet. `index` is its place in `ForwardCapture.calls`."""

    index: int
    executed: ExecutedCode = field(default_factory=dict)
    children: list[str] = field(default_factory=list)  # "path=key" of each call that it made


class ForwardCapture:
    """Runs a model once on the CPU, and collects its module calls, their keys and their recordings.

    `parts` go into every key. With `numbers`, each call's results are kept.
    """

    def __init__(
        self, loaded: ModelAndInputs, sources: Sources, parts: Mapping[str, str], numbers: bool
    ) -> None:
        self.tree = ModuleTree(loaded.model)
        self.host_copies = HostCopies()
        self.calls: list[Call] = []
        self.groups: dict[Key, Group] = {}
        self.recordings: dict[int, Recording] = {}  # by a call's index
        self._loaded = loaded
        self._sources = sources
        self._roles = loaded.roles()
        self._parts = dict(parts)
        self._numbers = numbers
        self._log = AtenLog(self.tree, self.host_copies if loaded.weightless else None)
        self._ordinals = itertools.count()
        self._running: list[_RunningCall] = []
        self._source_lines: dict[tuple[int, int], str] = {}
        self._boundary: CodeType

    def run(self) -> None:
        """Runs the forward pass. Raises InputError if the model raises, and ToolError for any other fault."""
        forward_pass = self._loaded.forward_pass(self.host_copies)
        tracking_calls = self.tree.tracking_calls(self._record)
        try:
            with user_code("the model's forward pass"), tracking_calls as self._boundary, self._log:
                forward_pass()
        except InputError as error:
            if fault := error.__cause__ and fault_in(error.__cause__):
                raise fault from None
            raise

    def computing_calls(self, index: int) -> list[ComputingCall]:
        """Returns the ATen calls with which a module call worked out values, each place once."""
        entries = self._log.entries[self.recordings[index].entries]
        return list(dict.fromkeys(entry.computing for entry in entries if entry.computing))

    def _record(
        self,
        path: ModulePath,
        module: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: Callable[[], Any],
    ) -> Any:
        """Makes one module call through `call`, and records it with its key. Returns the module's result."""
        log = self._log
        with log.paused():
            caller = self._running[-1] if self._running else None
            current, ordinal = _RunningCall(len(self.calls)), next(self._ordinals)
            source = self._source_line(calling_position(sys._getframe(), self._boundary))
            caller_index = caller.index if caller else None
            self.calls.append(Call(path, Key(""), caller_index, source))  # the key is known once it returns
            inputs = key_text.listed_tensors((args, kwargs))
            given = [log.number(tensor) for tensor in inputs]
            parts = self._parts | {"inputs": key_text.outline((args, kwargs))} | _module_parts(module)
            if dtype := autocast_dtype():
                parts["autocast"] = str(dtype)
            start = len(log.entries)
        self._running.append(current)
        try:
            with collecting_code(current.executed):
                result = call()
        except BaseException:  # the caller may catch it, and go on without this call
            del self.calls[current.index :]
            if caller:
                caller.executed.update(current.executed)
            raise
        finally:
            self._running.pop()
        with log.paused():
            outputs = key_text.listed_tensors(result)
            aten, outer = self._aten_listing(start, given, outputs)
            parts |= {"outputs": key_text.outline(result), "aten": digest(aten.encode())}
            parts |= {"children": digest(" ".join(current.children).encode())}
            parts |= self._code_parts(current.executed)
            key = key_of(parts)
            self.calls[current.index] = Call(path, key, caller_index, source)
            if caller:
                caller.children.append(f"{relative_path(path, self.calls[caller.index].path)}={key}")
            if key not in self.groups:
                returned = key_text.returned_tensors(result)
                signature = key_text.signature(inputs, returned, key_text.listed_attributes(module))
                self.groups[key] = Group(parts, signature, aten.encode())
            used = (id(log.tensors[number]()) for number in outer)
            address = CallAddress(
                ordinal=ordinal,
                path=path,
                inputs=parts["inputs"],
                model_tensors=tuple(one for one in used if one in self._roles),
                earlier_results=tuple(log.produced[number] for number in outer if number in log.produced),
            )
            results = self._saved_results(result) if self._numbers else {}
            self.recordings[current.index] = Recording(address, slice(start, len(log.entries)), results)
        return result

    def _saved_results(self, result: Any) -> dict[str, SavedTensor]:
        """Keeps the values of a call's results, each under the first place that has it."""
        places = {id(tensor): (place, tensor) for place, tensor in reversed(tensors_by_place(result).items())}
        return {place: self._log.save(tensor) for place, tensor in places.values()}

    def _aten_listing(self, start: int, given: list[int], outputs: list[Any]) -> tuple[str, list[int]]:
        """Returns the listing of a call's ATen ops, which begin at the entry `start`.

        Also returns the numbers of the tensors that it used from before, other than literals.
        """
        log = self._log
        lines, local, outer = log.listing(start, len(log.entries), given)
        head, used = [], []
        for number in outer:
            role = self._roles.get(id(log.tensors[number]()), "input")
            literal = role == "input" and number not in given and number in log.values
            head.append(f"# %{local[number]} : {log.types[number]} {log.values[number] if literal else role}")
            if not literal:
                used.append(number)
        returned = (f"%{local.get(log.number(tensor), '?')}" for tensor in outputs)
        return "\n".join([*head, *lines, f"# returns {', '.join(returned)}", ""]), used

    def _code_parts(self, executed: ExecutedCode) -> dict[str, str]:
        """Returns the key parts for the code that a call executed."""
        found: dict[str, set[str]] = {}
        for code, _ in executed.values():
            if named := self._sources.identify(code):
                found.setdefault(named[0], set()).add(named[1])
        return {label: digest("".join(sorted(digests)).encode()) for label, digests in found.items()}

    def _source_line(self, position: CodePosition | None) -> str | None:
        """Returns a position as file:line."""
        if position is None:
            return None
        key = id(position[0]), position[1]
        if key not in self._source_lines:
            self._source_lines[key] = self._sources.locate(self._sources.site(position))
        return self._source_lines[key]


def autocast_dtype() -> Any:
    """Returns the dtype to which torch.autocast now casts on the CPU, or None if it is off."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def _module_parts(module: Any) -> dict[str, str]:
    """Returns the key parts for a module's class, listed attributes and weights."""
    return {
        "class": key_text.class_name(type(module)),
        "attributes": repr((key_text.listed_attributes(module), module.training)),
        "weights": key_text.outline({**module._parameters, **module._buffers}),
    }
