"""Loads the user's functions, and shows their errors as the user would see them. It needs no torch."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import partial
from types import ModuleType
from typing import Any

from ttchop.deps.ownership import owner
from ttchop.errors import InputError


def trace_of(error: BaseException) -> str:
    """Returns a traceback without ttchop's frames and those of torch's call machinery."""
    shown = traceback.TracebackException.from_exception(error)
    plumbing = ("_call_impl", "_wrapped_call_impl", "inner")
    shown.stack[:] = [
        frame
        for frame in shown.stack
        if (whose := owner(frame.filename)) != "ttchop"
        and not frame.filename.startswith("<frozen")
        and not (whose == "torch" and frame.name in plumbing)
    ]
    return "".join(shown.format()).rstrip()


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    """Turns any error of the user's code into an InputError that says what it was `doing`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{doing} failed:\n{trace_of(error)}") from error


def name_of(function: Callable[..., Any]) -> str:
    """Returns a function as messages name it, as in load_model()."""
    named = function.func if isinstance(function, partial) else function
    return f"{getattr(named, '__name__', 'the function')}()"


def load_function(spec: str) -> Callable[[], Any]:
    """Returns the function that `spec` names as /absolute/file.py::name."""
    path, _, name = spec.rpartition("::")
    with user_code(f"importing {os.path.basename(path)}"):
        module = import_file(path)
    function = getattr(module, name, None)
    if function is None:
        defined = [key for key, value in vars(module).items() if callable(value)]
        near = get_close_matches(name, defined, n=1)
        raise InputError(f"{path} has no function {name}." + (f" Did you mean {near[0]}?" if near else ""))
    if not callable(function):
        raise InputError(f"{name} in {path} is a {type(function).__name__}, not a function")
    return function  # type: ignore[no-any-return]


def put_folder_on_path(path: str) -> None:
    """Lets a file import its neighbours, as running it would."""
    if (folder := os.path.dirname(path)) not in sys.path:
        sys.path.insert(0, folder)


def import_file(path: str) -> ModuleType:
    """Imports a file once, with its folder first on the path, as running it would."""
    folder, file = os.path.split(path)
    put_folder_on_path(path)
    name = os.path.splitext(file)[0].replace(".", "_")
    if name == "__init__" or os.path.isfile(os.path.join(folder, "__init__.py")):
        name = _name_in_package(path) or name
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == path:
            return sys.modules[name]
        name += "_"  # a file called like a module that is already there, such as token.py
    if "." in name:
        return importlib.import_module(name)
    loader = importlib.machinery.SourceFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def has_relative_imports(source: bytes) -> bool:
    return any(line.lstrip().startswith(b"from .") for line in source.splitlines())


def _name_in_package(path: str) -> str | None:
    """Returns the dotted name of a file that has relative imports, or else None.

    It also puts the folder above the file's package on the path.
    """
    with open(path, "rb") as file:
        if not has_relative_imports(file.read()):
            return None
    folder, name = os.path.split(os.path.splitext(path)[0])
    parts = [name]
    while os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, name = os.path.split(folder)
        parts.insert(0, name)
    sys.path.append(folder)
    return ".".join(parts)
