"""The module tree, and which path is running."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from torch import nn

from ttchop.frontends.worker.capture.key_text import listed_attributes
from ttchop.records.capture import TreeNode
from ttchop.records.module_paths import ROOT, is_within

Around = Callable[[str, Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]
Ran = dict[int, tuple[CodeType, dict[str, Any]]]  # code that ran, with its globals, by id


class ModuleTree:
    def __init__(self, model: Any) -> None:
        self.nodes: list[TreeNode] = []
        self.modules: dict[str, Any] = {}
        self._paths: dict[int, list[str]] = {}
        self._add(model, ROOT, None, set())
        self.running: list[str] = []
        self._turns: list[Counter[int]] = [Counter()]

    def _add(self, module: Any, path: str, parent: str | None, above: set[int]) -> None:
        paths = self._paths.setdefault(id(module), [])
        plain = type(module).forward in (nn.Sequential.forward, nn.Module.forward)
        container = plain and "forward" not in vars(module) and bool(module._modules)
        twin = paths[0] if paths else None
        self.nodes.append(
            TreeNode(path, parent, type(module).__name__, container, twin, listed_attributes(module))
        )
        self.modules[path] = module
        paths.append(path)
        for name, child in module._modules.items():
            if child is not None and child is not module and id(child) not in above:
                inner = f"{path}.{name}" if parent else name + "_" * (name == ROOT)
                self._add(child, inner, path, above | {id(module)})

    def _path_of(self, module: Any) -> str:
        """A module with several paths runs under those within its caller, in turn."""
        paths = self._paths[id(module)]
        if len(paths) == 1 or not self.running:
            return paths[0]
        near = [path for path in paths if is_within(path, self.running[-1])] or paths[:1]
        near = [path for path in near if path.count(".") == min(one.count(".") for one in near)]
        self._turns[-1][id(module)] += 1
        return near[(self._turns[-1][id(module)] - 1) % len(near)]

    @contextmanager
    def watching(self, around: Around | None = None, first: str | None = None) -> Iterator[CodeType]:
        """Keep `running` up to date, and make each module call through `around`. Unlike a hook, this also
        covers the module's hooks. Yields the code that separates one module's frames from its caller's."""
        real = nn.Module._call_impl

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if id(module) not in self._paths:  # made on the fly: its ops are its caller's
                return real(module, *args, **kwargs)
            path = first if first and not self.running else self._path_of(module)
            self.running.append(path)
            self._turns.append(Counter())
            try:
                if around is None:
                    return real(module, *args, **kwargs)
                return around(path, module, args, kwargs, lambda: real(module, *args, **kwargs))
            finally:
                self.running.pop()
                self._turns.pop()

        nn.Module._call_impl = call
        try:
            yield call.__code__
        finally:
            nn.Module._call_impl = real


@contextmanager
def noting_code(ran: Ran | None) -> Iterator[None]:
    """Put each function that starts meanwhile into `ran`. With None, note nothing."""

    def note(frame: Any, event: str, argument: object) -> None:
        ran[id(frame.f_code)] = frame.f_code, frame.f_globals  # type: ignore[index]

    before = sys.gettrace()
    sys.settrace(None if ran is None else note)
    try:
        yield
    finally:
        sys.settrace(before)
