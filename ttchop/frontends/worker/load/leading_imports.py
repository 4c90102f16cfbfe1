"""Finds the imports of libraries that a model's file makes before any code of the user's has an effect.

They are the import statements at the top of the file, and at the top of the user's modules that those import,
in the order in which Python would run them. The list ends at the first statement that could change anything
outside its own module, or depend on it. No code is run to find them.
"""

import ast
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder

from ttchop.deps.ownership import owner
from ttchop.frontends.worker.load.user_file import has_relative_imports
from ttchop.frontends.worker.load.zoo import ZOO_PACKAGES, is_in_zoo


class _EndOfImportsError(Exception):
    """The next thing that Python would run is not known to be an import of a library."""


def leading_imports(path: str, read: Callable[[str], bytes]) -> list[str]:
    """Returns a statement for each imported name. The file's folder must be on `sys.path`."""
    search = _Search(read, is_in_zoo(path))
    try:
        # Any other file with relative imports is imported after its package's own code.
        if search.in_zoo or not has_relative_imports(read(path)):
            search.file(path)
    except (_EndOfImportsError, ImportError, OSError, SyntaxError, ValueError):
        pass  # the load reports an error in its place
    return search.statements


class _Search:
    """Collects import statements until it raises _EndOfImportsError."""

    def __init__(self, read: Callable[[str], bytes], in_zoo: bool) -> None:
        self.in_zoo = in_zoo  # the list then ends at the first import from the zoo, which no finder knows yet
        self.statements: list[str] = []
        self._read = read
        self._visited: set[str] = set()

    def file(self, path: str) -> None:
        if path in self._visited:
            return
        self._visited.add(path)
        for node in ast.parse(self._read(path)).body:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._import(alias.name, [], f"import {alias.name}")
            elif isinstance(node, ast.ImportFrom) and node.level:
                self._import_relative(node, path)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    self._import(node.module or "", [alias.name], f"from {node.module} import {alias.name}")
            elif not _is_inert(node):
                raise _EndOfImportsError

    def _import(self, module: str, names: list[str], statement: str) -> None:
        top, *rest = module.split(".")
        spec = importlib.util.find_spec(top)
        if spec is None or (self.in_zoo and top in ZOO_PACKAGES):
            raise _EndOfImportsError
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
        if top in sys.modules or not any(owner(str(place)) == "user" for place in places):
            self.statements.append(statement)
        else:
            self._submodules(self._module(spec), [*rest, *names])

    def _import_relative(self, node: ast.ImportFrom, path: str) -> None:
        if self.in_zoo:
            raise _EndOfImportsError
        for _ in range(node.level):
            path = os.path.dirname(path)
        for alias in node.names:
            self._submodules([path], [*filter(None, (node.module or "").split(".")), alias.name])

    def _submodules(self, folders: list[str], parts: list[str]) -> None:
        """Follows a dotted name below one of the user's packages. Its last part may be an attribute."""
        for part in parts:
            if part == "*" and folders:
                raise _EndOfImportsError
            if spec := PathFinder.find_spec(part, folders):
                folders = self._module(spec)
            else:
                return

    def _module(self, spec: ModuleSpec) -> list[str]:
        """Follows one of the user's modules, and returns the folders of its submodules."""
        if spec.origin and not spec.origin.endswith(".py"):
            raise _EndOfImportsError
        if spec.origin:
            self.file(spec.origin)
        return list(spec.submodule_search_locations or ())


def _is_inert(node: ast.stmt) -> bool:
    """Returns whether a statement is a docstring, or defines a function without running any code."""
    if isinstance(node, ast.FunctionDef):
        signature = [*ast.walk(node.args), *(ast.walk(node.returns) if node.returns else ())]
        evaluated = [part for part in signature if isinstance(part, ast.expr)]
        plain = all(isinstance(part, ast.Constant | ast.Name) for part in evaluated)
        return plain and not node.decorator_list and node.name != "__getattr__"
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
