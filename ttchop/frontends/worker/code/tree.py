"""Lists a model's modules by path, and tracks which of them are running and what code they execute."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any
from unittest.mock import patch

from torch import nn

from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.patches import Torch
from ttchop.frontends.worker.tensors.key_text import listed_attributes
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
        self._patches: list[Any] = []

    def _add(self, module: Any, path: ModulePath, parent: ModulePath | None, above: set[int]) -> None:
        paths = self._paths.setdefault(id(module), [])
        plain = type(module).forward in (nn.Sequential.forward, nn.Module.forward)
        own_code = not plain or "forward" in vars(module) or _has_own_call(type(module))
        container = not own_code and bool(module._modules)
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

    def paths_of(self, path: ModulePath) -> list[ModulePath]:
        """Returns all the paths of the module that is at this one."""
        return self._paths[id(self.modules[path])]

    def path_within(self, module: Any, caller: ModulePath) -> ModulePath | None:
        """Returns a module's shallowest path within its caller, else its first. None if it has no path."""
        return next(iter(self._nearest_paths(module, caller)), None)

    def _nearest_paths(self, module: Any, caller: ModulePath) -> list[ModulePath]:
        """Returns a module's shallowest paths within its caller, else its first path."""
        paths = self._paths.get(id(module), [])
        near = [path for path in paths if is_within(path, caller)] or paths[:1]
        return [path for path in near if path.count(".") == min(one.count(".") for one in near)]

    def _path_of(self, module: Any) -> ModulePath:
        """Returns the path under which a module's next call runs.

        A module with several paths takes the shallowest ones within its caller, each in turn.
        """
        paths = self._paths[id(module)]
        if len(paths) == 1 or not self.running:
            return paths[0]
        near = self._nearest_paths(module, self.running[-1])
        self._call_counts[-1][id(module)] += 1
        return near[(self._call_counts[-1][id(module)] - 1) % len(near)]

    @contextmanager
    def tracking_calls(self, wrapper: CallWrapper, first: ModulePath | None = None) -> Iterator[CodeType]:
        """Keeps `running` up to date, and makes each module call through `wrapper`.

        A call includes the module's hooks, and its class's own `__call__` if it has one. `first` is the path
        of the outermost call. Yields the code that separates one module's frames from its caller's.
        """
        in_own_call: list[int | None] = [None]  # for each running module: its id, if its `__call__` began it

        def tracked(real: Callable[..., Any], own_call: bool) -> Callable[..., Any]:
            def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
                make = partial(call_for_model, real, module, *args, **kwargs)
                begun = type(module).__call__ is not call if own_call else in_own_call[-1] == id(module)
                if begun or id(module) not in self._paths:  # the ops of one made on the fly are its caller's
                    return make()
                path = first if first and not self.running else self._path_of(module)
                self.running.append(path)
                self._call_counts.append(Counter())
                in_own_call.append(id(module) if own_call else None)
                try:
                    return wrapper(path, module, args, kwargs, make)
                finally:
                    self.running.pop()
                    self._call_counts.pop()
                    in_own_call.pop()

            return call

        call_impl = tracked(nn.Module._call_impl, own_call=False)
        modules = self.modules.values()
        self._patches = [Torch.MODULE_CALL.replaced(call_impl)]
        for kind in filter(_has_own_call, dict.fromkeys(map(type, modules))):
            self._patches.append(patch.object(kind, "__call__", tracked(kind.__call__, own_call=True)))
        # `Module.compile` has bound torch's own `_call_impl`.
        self._patches += [patch.object(one, "_compiled_call_impl", None) for one in modules if _compiled(one)]
        self._start_patches()
        try:
            yield call_impl.__code__
        finally:
            self._stop_patches()

    @contextmanager
    def untracked(self) -> Iterator[None]:
        """Suspends `tracking_calls`, so that the model's classes are its own and no call is running."""
        self._stop_patches()
        running, patches, self.running = self.running, self._patches, []
        try:
            yield
        finally:
            self.running, self._patches = running, patches
            self._start_patches()

    def _start_patches(self) -> None:
        for one in self._patches:
            one.start()

    def _stop_patches(self) -> None:
        for one in reversed(self._patches):
            one.stop()


def _has_own_call(kind: type) -> bool:
    return kind.__call__ is not nn.Module.__call__


def _compiled(module: Any) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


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
