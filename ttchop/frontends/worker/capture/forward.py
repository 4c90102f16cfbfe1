"""Runs the model's forward pass once, and gives each module call its key."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from ttchop.frontends.worker.capture import key_text
from ttchop.frontends.worker.capture.aten_log import AtenLog
from ttchop.frontends.worker.capture.load import ModelAndInputs, seed
from ttchop.frontends.worker.capture.snapshot import Snapshot
from ttchop.frontends.worker.capture.source import CodePosition, Sources, calling_position
from ttchop.frontends.worker.capture.tree import ExecutedCode, ModuleTree, collecting_code
from ttchop.frontends.worker.capture.user_file import user_code
from ttchop.frontends.worker.capture.weightless import HostCopies
from ttchop.records.capture import Call, Group
from ttchop.records.module_paths import ModulePath, relative_path
from ttchop_cache import digest, key_of
from ttchop_cache.digests import Key

_HOST_READ = "aten._local_scalar_dense."


@dataclass
class Recording:
    """All that is needed to make a module call again, for its export."""

    path: ModulePath
    before: Snapshot  # of (args, kwargs, module)
    after: Snapshot | None  # of the result, where numbers are to be compared
    outside: Snapshot  # of the model's tensors that it reached in some other way, as through a closure
    aten: str  # the listing of its ATen calls
    host_reads: int  # how many scalars it read, as with .item()
    autocast_dtype: Any  # None outside torch.autocast

    def autocast(self) -> Any:
        """Returns a context that casts on the XLA device as the call did on the CPU."""
        return torch.autocast("xla", self.autocast_dtype, enabled=self.autocast_dtype is not None)


@dataclass
class _RunningCall:
    """A module call that has not returned yet. `index` is its place in `ForwardCapture.calls`."""

    index: int
    executed: ExecutedCode = field(default_factory=dict)
    children: list[str] = field(default_factory=list)  # "path=key" of each call that it made


class ForwardCapture:
    """Runs a model once on the CPU, and collects its module calls, their keys and their recordings.

    `parts` go into every key. With `numbers`, every call gets a recording, as each has its own values to
    compare. Otherwise only the first call with each key does.
    """

    def __init__(
        self, loaded: ModelAndInputs, sources: Sources, parts: Mapping[str, str], numbers: bool
    ) -> None:
        self.loaded = loaded
        self.sources = sources
        self.tree = ModuleTree(loaded.model)
        self.host_copies = HostCopies()
        self.calls: list[Call] = []
        self.groups: dict[Key, Group] = {}
        self.executed: ExecutedCode = {}
        # By a tensor's id. A tensor that is not listed is an input.
        self.roles: dict[int, str] = {id(tensor): "constant" for tensor in loaded.model.buffers()}
        self.roles |= {id(tensor): "parameter" for tensor in loaded.model.parameters()}
        self._recordings: dict[int | Key, Recording] = {}  # by a call's index, and by its key
        self._parts = dict(parts)
        self._numbers = numbers
        self._log = AtenLog(self.host_copies if loaded.weightless else None)
        self._running: list[_RunningCall] = []
        self._source_lines: dict[tuple[int, int], str] = {}
        self._boundary: CodeType
        self._outermost_frame = sys._getframe()

    def run(self) -> None:
        """Runs the forward pass. Raises InputError if the model raises."""
        loaded = self.loaded
        given = (loaded.args, loaded.kwargs)
        if loaded.weightless:
            given = Snapshot(given).restore(lambda saved: self.host_copies.to_meta(saved.tensor))
        self._outermost_frame = sys._getframe()
        tracking_calls = self.tree.tracking_calls(self._record)
        with (
            user_code("the model's forward pass"),
            eager(),
            torch.no_grad(),
            tracking_calls as self._boundary,
            self._log,
        ):
            loaded.model(*given[0], **given[1])

    def recording(self, index: int) -> Recording:
        """Returns a call's own recording, or else that of the first call with its key."""
        return self._recordings.get(index) or self._recordings[self.calls[index].key]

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
            current = _RunningCall(len(self.calls))
            source = self._source_line(
                calling_position(sys._getframe(), self._boundary, self._outermost_frame)
            )
            caller_index = caller.index if caller else None
            self.calls.append(Call(path, Key(""), caller_index, source))  # the key is known once it returns
            before = log.guard(Snapshot((args, dict(kwargs), module)))
            inputs = key_text.listed_tensors((args, kwargs))
            given = [log.number(tensor) for tensor in inputs]
            parts = self._parts | {"inputs": key_text.outline((args, kwargs))} | _module_parts(module)
            autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
            start = len(log.entries)
        self._running.append(current)
        try:
            with collecting_code(current.executed):
                result = call()
        except BaseException:  # the caller may catch it, and go on without this call
            for index in range(current.index, len(self.calls)):
                self._recordings.pop(index, None)
            del self.calls[current.index :]
            if caller:
                caller.executed.update(current.executed)
            raise
        finally:
            self._running.pop()
            self.executed |= current.executed
        with log.paused():
            outputs = key_text.returned_tensors(result)
            aten, outer = self._aten_listing(start, given, outputs)
            parts |= {"outputs": key_text.outline(result), "aten": digest(aten.encode())}
            parts |= {"children": digest(" ".join(current.children).encode())}
            parts |= self._code_parts(current.executed, module, (args, kwargs))
            key = key_of(parts)
            self.calls[current.index] = Call(path, key, caller_index, source)
            if caller:
                caller.children.append(f"{relative_path(path, self.calls[caller.index].path)}={key}")
            if key not in self.groups or self._numbers:
                listed = key_text.listed_attributes(module)
                signature = key_text.signature(inputs, outputs, listed)
                self.groups.setdefault(key, Group(parts, signature, aten.encode()))
                after = log.guard(Snapshot(outputs)) if self._numbers else None
                outside = log.guard(Snapshot([one for one in outer if id(one) not in before.tensors]))
                recording = Recording(
                    path=path,
                    before=before,
                    after=after,
                    outside=outside,
                    aten=aten,
                    host_reads=aten.count(_HOST_READ),
                    autocast_dtype=autocast,
                )
                self._recordings[current.index] = self._recordings[key] = recording
        return result

    def _aten_listing(self, start: int, given: list[int], outputs: list[Any]) -> tuple[str, list[Any]]:
        """Returns the listing of a call's ATen ops, which begin at the entry `start`.

        Also returns the tensors that the call used from the model or from earlier ops.
        """
        log = self._log
        lines, local, outer = log.listing(start, len(log.entries), given)
        head, reached = [], []
        for number in outer:
            tensor = log.tensors[number]()
            role = self.roles.get(id(tensor), "input")
            literal = role == "input" and number not in given and number in log.values
            head.append(f"# %{local[number]} : {log.types[number]} {log.values[number] if literal else role}")
            if tensor is not None and not literal and (role != "input" or number in log.produced):
                reached.append(tensor)
        returned = (f"%{local.get(log.number(tensor), '?')}" for tensor in outputs)
        return "\n".join([*head, *lines, f"# returns {', '.join(returned)}", ""]), reached

    def _code_parts(self, executed: ExecutedCode, module: Any, arguments: object) -> dict[str, str]:
        """Returns the key parts for the code that a call executed."""
        found: dict[str, set[str]] = {}
        for code, _ in executed.values():
            if named := self.sources.identify(code):
                found.setdefault(named[0], set()).add(named[1])
        parts: dict[str, str] = {
            label: digest("".join(sorted(digests)).encode()) for label, digests in found.items()
        }
        if any(one.asks_device for code, _ in executed.values() for one in self.sources.functions(code)):
            # The branch for the XLA device did not run, so anything that it could read must count.
            parts["state"] = key_text.fingerprint(key_text.reachable_state(module, arguments), self.sources)
        return parts

    def _source_line(self, position: CodePosition | None) -> str | None:
        """Returns a position as file:line."""
        if position is None:
            return None
        key = id(position[0]), position[1]
        if key not in self._source_lines:
            self._source_lines[key] = self.sources.locate(self.sources.site(position))
        return self._source_lines[key]


def _module_parts(module: Any) -> dict[str, str]:
    """Returns the key parts for a module's class, listed attributes and weights."""
    return {
        "class": key_text.class_name(type(module)),
        "attributes": repr((key_text.listed_attributes(module), module.training)),
        "weights": key_text.outline({**module._parameters, **module._buffers}),
    }


@contextmanager
def eager() -> Iterator[None]:
    """Runs plain PyTorch from a known seed, with no compiler and no fused path that only the CPU has."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    seed()
    try:
        # Autograd's threads do not survive a fork, and a forward pass too may take gradients.
        with torch.compiler.set_stance("force_eager"), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
