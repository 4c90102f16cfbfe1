"""Lists a model's modules by path, and tracks which of them are running and what code they execute."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from torch import nn

from ttchop.frontends.worker.capture.key_text import listed_attributes
from ttchop.records.capture import TreeNode
from ttchop.records.module_paths import ROOT, ModulePath, is_within

CallWrapper = Callable[[ModulePath, Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]
ExecutedCode = dict[int, tuple[CodeType, dict[str, Any]]]  # code that ran, with its globals, by id


class ModuleTree:
    """A model's modules by path. A module that is registered in several places has several paths."""

    def __init__(self, model: Any) -> None:
        self.nodes: list[TreeNode] = []
        self.modules: dict[ModulePath, Any] = {}
        self._paths: dict[int, list[ModulePath]] = {}
        self._add(model, ROOT, None, set())
        self.running: list[ModulePath] = []  # the innermost is last
        self._call_counts: list[Counter[int]] = [Counter()]  # for each running module: its calls, by callee

    def _add(self, module: Any, path: ModulePath, parent: ModulePath | None, above: set[int]) -> None:
        paths = self._paths.setdefault(id(module), [])
        plain = type(module).forward in (nn.Sequential.forward, nn.Module.forward)
        container = plain and "forward" not in vars(module) and bool(module._modules)
        twin = paths[0] if paths else None
        self.nodes.append(
            TreeNode(
                path=path,
                parent=parent,
                class_name=type(module).__name__,
                container=container,
                twin=twin,
                parameters=listed_attributes(module),
            )
        )
        self.modules[path] = module
        paths.append(path)
        for name, child in module._modules.items():
            if child is not None and child is not module and id(child) not in above:
                self._add(child, _child_path(path, name), path, above | {id(module)})

    def _path_of(self, module: Any) -> ModulePath:
        """Returns the path under which a module's next call runs.

        A module with several paths takes the shallowest ones within its caller, each in turn.
        """
        paths = self._paths[id(module)]
        if len(paths) == 1 or not self.running:
            return paths[0]
        near = [path for path in paths if is_within(path, self.running[-1])] or paths[:1]
        near = [path for path in near if path.count(".") == min(one.count(".") for one in near)]
        self._call_counts[-1][id(module)] += 1
        return near[(self._call_counts[-1][id(module)] - 1) % len(near)]

    @contextmanager
    def tracking_calls(
        self, wrapper: CallWrapper | None = None, first: ModulePath | None = None
    ) -> Iterator[CodeType]:
        """Keeps `running` up to date, and makes each module call through `wrapper`.

        Unlike a hook, this also covers the module's own hooks. `first` is the path of the outermost call.
        Yields the code that separates one module's frames from its caller's.
        """
        real = nn.Module._call_impl

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if id(module) not in self._paths:  # a module made on the fly: its ops are its caller's
                return real(module, *args, **kwargs)
            path = first if first and not self.running else self._path_of(module)
            self.running.append(path)
            self._call_counts.append(Counter())
            try:
                if wrapper is None:
                    return real(module, *args, **kwargs)
                return wrapper(path, module, args, kwargs, lambda: real(module, *args, **kwargs))
            finally:
                self.running.pop()
                self._call_counts.pop()

        nn.Module._call_impl = call
        try:
            yield call.__code__
        finally:
            nn.Module._call_impl = real


def _child_path(parent: ModulePath, name: str) -> ModulePath:
    if parent != ROOT:
        return ModulePath(f"{parent}.{name}")
    return ModulePath(f"{name}_" if name == ROOT else name)  # no child may take the root's path


@contextmanager
def collecting_code(executed: ExecutedCode | None) -> Iterator[None]:
    """Puts each function that starts meanwhile into `executed`. With None, it suspends the collecting."""

    def collect(frame: Any, event: str, argument: object) -> None:
        executed[id(frame.f_code)] = frame.f_code, frame.f_globals  # type: ignore[index]

    before = sys.gettrace()
    sys.settrace(None if executed is None else collect)
    try:
        yield
    finally:
        sys.settrace(before)
