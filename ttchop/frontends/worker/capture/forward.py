"""The pass itself: run the model once, and give each module call its key."""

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
from ttchop.frontends.worker.capture.source import Place, Sources, calling_place
from ttchop.frontends.worker.capture.tree import ModuleTree, Ran, noting_code
from ttchop.frontends.worker.capture.user_file import user_code
from ttchop.frontends.worker.capture.weightless import HostCopies
from ttchop.records.capture import Call, Group
from ttchop.records.module_paths import relative_path
from ttchop_cache import digest, key_of

_HOST_READ = "aten._local_scalar_dense."


@dataclass
class Recording:
    """What it takes to make a call again."""

    path: str
    before: Snapshot  # of (args, kwargs, module)
    after: Snapshot | None  # of the result, where numbers are to be compared
    outside: Snapshot  # of the model's tensors that it reached in some other way, as through a closure
    aten: str
    host_reads: int
    autocast_dtype: Any  # None outside torch.autocast

    def autocast(self) -> Any:
        return torch.autocast("xla", self.autocast_dtype, enabled=self.autocast_dtype is not None)


@dataclass
class _Open:
    index: int
    ran: Ran = field(default_factory=dict)
    children: list[str] = field(default_factory=list)


class ForwardCapture:
    """`parts` go into every key. With `numbers`, each call is recorded, and not just the first of a key."""

    def __init__(
        self, subject: ModelAndInputs, sources: Sources, parts: Mapping[str, str], numbers: bool
    ) -> None:
        self.subject = subject
        self.sources = sources
        self.tree = ModuleTree(subject.model)
        self.shadows = HostCopies()
        self.calls: list[Call] = []
        self.groups: dict[str, Group] = {}
        self.ran: Ran = {}
        self.roles: dict[int, str] = {id(tensor): "constant" for tensor in subject.model.buffers()}
        self.roles |= {id(tensor): "parameter" for tensor in subject.model.parameters()}
        self._recordings: dict[int | str, Recording] = {}
        self._parts = dict(parts)
        self._numbers = numbers
        self._log = AtenLog(self.shadows if subject.weightless else None)
        self._open: list[_Open] = []
        self._sources_of: dict[tuple[int, int], str] = {}
        self._boundary: CodeType
        self._top = sys._getframe()

    def run(self) -> None:
        subject = self.subject
        given = (subject.args, subject.kwargs)
        if subject.weightless:
            given = Snapshot(given).restore(lambda held: self.shadows.to_meta(held.tensor))
        self._top = sys._getframe()
        watching = self.tree.watching(self._record)
        with (
            user_code("the model's forward pass"),
            eager(),
            torch.no_grad(),
            watching as self._boundary,
            self._log,
        ):
            subject.model(*given[0], **given[1])

    def recording(self, index: int) -> Recording:
        return self._recordings.get(index) or self._recordings[self.calls[index].key]

    def _record(
        self, path: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]
    ) -> Any:
        log = self._log
        with log.paused():
            caller = self._open[-1] if self._open else None
            own = _Open(len(self.calls))
            source = self._source(calling_place(sys._getframe(), self._boundary, self._top))
            self.calls.append(Call(path, "", caller.index if caller else None, source))
            before = log.guard(Snapshot((args, dict(kwargs), module)))
            inputs = key_text.listed_tensors((args, kwargs))
            given = [log.number(tensor) for tensor in inputs]
            parts = self._parts | {"inputs": key_text.outline((args, kwargs))} | _module_parts(module)
            autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
            start = len(log.entries)
        self._open.append(own)
        try:
            with noting_code(own.ran):
                result = call()
        except BaseException:  # the caller may catch it, and go on without this call
            for index in range(own.index, len(self.calls)):
                self._recordings.pop(index, None)
            del self.calls[own.index :]
            if caller:
                caller.ran.update(own.ran)
            raise
        finally:
            self._open.pop()
            self.ran |= own.ran
        with log.paused():
            outputs = key_text.returned_tensors(result)
            aten, outer = self._aten(start, given, outputs)
            parts |= {"outputs": key_text.outline(result), "aten": digest(aten.encode())}
            parts |= {"children": digest(" ".join(own.children).encode())}
            parts |= self._code_parts(own.ran, module, (args, kwargs))
            key = key_of(parts)
            self.calls[own.index] = Call(path, key, caller.index if caller else None, source)
            if caller:
                caller.children.append(f"{relative_path(path, self.calls[caller.index].path)}={key}")
            if key not in self.groups or self._numbers:
                listed = key_text.listed_attributes(module)
                signature = key_text.signature(inputs, outputs, listed)
                self.groups.setdefault(key, Group(parts, signature, aten.encode()))
                after = log.guard(Snapshot(outputs)) if self._numbers else None
                outside = log.guard(Snapshot([one for one in outer if id(one) not in before.tensors]))
                recording = Recording(path, before, after, outside, aten, aten.count(_HOST_READ), autocast)
                self._recordings[own.index] = self._recordings[key] = recording
        return result

    def _aten(self, start: int, given: list[int], outputs: list[Any]) -> tuple[str, list[Any]]:
        """The call's listing, and the tensors of the model or of earlier ops that it used."""
        log = self._log
        lines, local, outer = log.listing(start, len(log.entries), given)
        head, reached = [], []
        for number in outer:
            tensor = log.tensors[number]()
            role = self.roles.get(id(tensor), "input")
            literal = role == "input" and number not in given and number in log.values
            head.append(f"# %{local[number]} : {log.types[number]} {log.values[number] if literal else role}")
            if tensor is not None and not literal and (role != "input" or number in log.made):
                reached.append(tensor)
        returned = (f"%{local.get(log.number(tensor), '?')}" for tensor in outputs)
        return "\n".join([*head, *lines, f"# returns {', '.join(returned)}", ""]), reached

    def _code_parts(self, ran: Ran, module: Any, arguments: object) -> dict[str, str]:
        found: dict[str, set[str]] = {}
        for code, _ in ran.values():
            if named := self.sources.identify(code):
                found.setdefault(named[0], set()).add(named[1])
        parts = {label: digest("".join(sorted(digests)).encode()) for label, digests in found.items()}
        if any(one.asks_device for code, _ in ran.values() for one in self.sources.functions(code)):
            # The branch for the XLA device did not run, so anything that it could read must count.
            parts["state"] = key_text.fingerprint(key_text.within_reach(module, arguments), self.sources)
        return parts

    def _source(self, place: Place | None) -> str | None:
        if place is None:
            return None
        key = id(place[0]), place[1]
        if key not in self._sources_of:
            self._sources_of[key] = self.sources.locate(self.sources.site(place))
        return self._sources_of[key]


def _module_parts(module: Any) -> dict[str, str]:
    return {
        "class": key_text.class_name(type(module)),
        "attributes": repr((key_text.listed_attributes(module), module.training)),
        "weights": key_text.outline({**module._parameters, **module._buffers}),
    }


@contextmanager
def eager() -> Iterator[None]:
    """Plain PyTorch from a known seed: no compiler, and no fused path that only the CPU has."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    seed()
    try:
        # Autograd's threads do not survive a fork, and a forward pass too may take gradients.
        with torch.compiler.set_stance("force_eager"), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
